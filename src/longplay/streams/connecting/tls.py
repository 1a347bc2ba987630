"""This module says whom a TLS client trusts, and what to do when it refuses a broker's or a service's certificate."""

import ssl
from pathlib import Path
from urllib.error import URLError

from longplay.schemas.errors import SettingsError

# These are OpenSSL's codes for why a certificate failed its verification.
_OUT_OF_DATE = 9, 10
_OTHER_NAME = 62, 64
_NO_KEY_IDENTIFIER = 85, 86
_LOOSE_AUTHORITY = 81, 89, 92
_STRICT = "Python 3.13 and later hold certificates to RFC 5280."


def context_trusting(ca_location: Path | None, setting: str) -> ssl.SSLContext:
    """Returns a client's context that trusts the authorities in this file or, with none, the system's."""
    try:
        return ssl.create_default_context(cafile=ca_location)
    except OSError as error:
        raise SettingsError(f"{setting} cannot be loaded: {error.strerror}. Name a file in PEM.") from None


def distrust(error: Exception, setting: str) -> str | None:
    """If the error is a refused certificate, returns the cause and the cure, to follow the server's name."""
    cause = error.reason if isinstance(error, URLError) else error
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return None
    return f"is not trusted ({cause.verify_message.rstrip('.')}). {_cure(cause.verify_code, setting)}"


def _cure(code: int, setting: str) -> str:
    if code in _OUT_OF_DATE:
        return f"Check this machine's clock, and the dates of the server's certificate and of those in {setting}."
    if code in _OTHER_NAME:
        return "Reach the server by a name that its certificate has, or add this one to its subjectAltName."
    if code in _NO_KEY_IDENTIFIER:
        return (
            f"{_STRICT} Issue the server's certificate again with authorityKeyIdentifier=keyid, from an authority"
            f" whose certificate has subjectKeyIdentifier=hash, and name that as {setting}."
        )
    if code in _LOOSE_AUTHORITY:
        return (
            f"{_STRICT} Make the authority's certificate again with the same key and subject, so that the server's"
            " stays valid: `openssl req -x509 -key CA.key -subj SUBJECT -days DAYS -addext"
            f" keyUsage=critical,keyCertSign,cRLSign -out ca.pem`. Name that file as {setting}."
        )
    return f"Name the certificate of the authority that signed the server's as {setting}."
