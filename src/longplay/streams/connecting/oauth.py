"""This module gets tokens for SASL/OAUTHBEARER. A process has one at a time, which all its connections share."""

import asyncio
import logging
import re
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote_plus, urlencode

import aiokafka.abc
import kafka.net.sasl.oauth
from aiokafka.conn import AIOKafkaConnection, OAuthAuthenticator
from aiokafka.errors import AuthenticationFailedError, KafkaConnectionError

from longplay.config.settings import KafkaSettings
from longplay.schemas.errors import BrokerDown, LongplayError
from longplay.schemas.setting_types import import_name
from longplay.streams.connecting.http_json import request_json
from longplay.streams.connecting.tls import context_trusting, distrust

log = logging.getLogger(__name__)

_RENEW_AT = 0.8
"""The share of a token's life after which the next connection asks for a new one."""
_RETRY_S = 1.0
_LAST_SECONDS = 1e11
"""An expiry above this is in milliseconds, as Amazon's signer gives it."""
_FUNCTION = "[kafka] sasl.oauthbearer.token.function"
_CA_SETTING = "[kafka] https.ca.location"


class _Token(NamedTuple):
    text: str
    expires_s: float
    """When the token expires, or 0 if that is not known. It is then used once."""


class Tokens:
    def __init__(self, settings: KafkaSettings, clock: Callable[[], float] = time.time) -> None:
        self._settings = settings
        self._clock = clock
        self._lock = threading.Lock()
        name = settings.sasl_oauthbearer_token_function
        self._function = import_name(name, _FUNCTION) if name else None
        self._token = _Token("", 0)
        self._renew_s = 0.0
        self._problem: LongplayError | None = None
        self._context = None if name else context_trusting(settings.https_ca_location, _CA_SETTING)
        self._logins = _logins(settings)
        self.extensions = settings.oauth_extensions

    def current(self) -> str:
        """Returns a valid token. One that cannot be renewed is used for as long as it is valid."""
        with self._lock:
            if self._clock() >= self._renew_s:
                self._renew()
            if self._problem and self._clock() >= self._token.expires_s:
                raise self._problem.with_traceback(None)
            return self._token.text

    def _renew(self) -> None:
        now_s = self._clock()
        try:
            self._token = self._call(self._function) if self._function else self._request(now_s)
            self._problem = None
            self._renew_s = now_s + _RENEW_AT * (self._token.expires_s - now_s)
        except LongplayError as problem:
            if self._token.text and not self._problem:
                log.warning("The token for Kafka was not renewed. %s", problem)
            self._problem = problem
            self._renew_s = self._clock() + _RETRY_S

    def _call(self, function: Callable[..., Any]) -> _Token:
        config = self._settings.sasl_oauthbearer_config
        try:
            result = function() if config is None else function(str(config))
        except Exception as error:
            kind = LongplayError if isinstance(error, TypeError) else BrokerDown
            cause = repr(error).replace(config, "***") if config else repr(error)
            raise kind(
                f"{_FUNCTION} failed with {cause[:300]}. Its one argument, if any, is sasl.oauthbearer.config."
            ) from None
        match result:
            case str(text) if _is_token(text):
                return _Token(text, 0)
            case (str(text), int(expiry) | float(expiry)) if _is_token(text):
                return _Token(text, expiry / 1000 if expiry > _LAST_SECONDS else expiry)
        raise LongplayError(f"{_FUNCTION} must return a token, or a token and its expiry in seconds since 1970.")

    def _request(self, now_s: float) -> _Token:
        settings = self._settings
        url = str(settings.sasl_oauthbearer_token_endpoint_url)
        scope = settings.sasl_oauthbearer_scope
        form = {"grant_type": "client_credentials"}
        if scope:
            form["scope"] = scope
        cure = "Check [kafka] sasl.oauthbearer.token.endpoint.url"
        try:
            status, answer = self._post(url, urlencode(form).encode())
        except OSError as error:
            if problem := distrust(error, _CA_SETTING):
                raise BrokerDown(f"The token endpoint {url} {problem}") from None
            raise BrokerDown(f"The token endpoint {url} does not answer ({error}). {cure}.") from None
        if status >= 500 or status == 429:
            raise BrokerDown(f"The token endpoint {url} answers with status {status}. Try again later.")
        if status != 200 or not _is_token(answer.get("access_token")):
            cause = f"status {status}, {str(answer.get('error', 'with no access_token'))[:100]}"
            raise LongplayError(f"{url} gave no token ({cause}). {cure}, client.id, client.secret and scope.")
        life_s = str(answer.get("expires_in"))  # endpoints write it as a whole number, a decimal or text
        is_known = re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", life_s)
        return _Token(answer["access_token"], now_s + float(life_s) if is_known else 0)

    def _post(self, url: str, form: bytes) -> tuple[int, dict[str, Any]]:
        """Tries each form of the login until one is not refused. One that gets a token is tried first from then on."""
        for login in self._logins:
            status, answer = request_json(url, login, form, self._context)
            if status not in (400, 401, 403):
                break
        if status == 200:
            self._logins.remove(login)
            self._logins.insert(0, login)
        return status, answer


def _logins(settings: KafkaSettings) -> list[tuple[str, str]]:
    """Returns the logins to try. RFC 6749 (2.3.1) has them form-encoded, but some endpoints take them only raw."""
    id = str(settings.sasl_oauthbearer_client_id)
    secret = str(settings.sasl_oauthbearer_client_secret)
    encoded = quote_plus(id), quote_plus(secret)
    return [encoded] if encoded == (id, secret) else [encoded, (id, secret)]


def _is_token(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch(r"[!-~]+", text) is not None


@lru_cache(16)
def tokens_for(settings: KafkaSettings) -> Tokens:
    return Tokens(settings)


class BlockingTokenProvider(kafka.net.sasl.oauth.AbstractTokenProvider):  # type: ignore[misc]
    """kafka-python's provider asks at once, since that library would report a missing token as a dead broker."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        tokens.current()

    def token(self) -> str:
        return self._tokens.current()

    def extensions(self) -> dict[str, str]:
        return self._tokens.extensions


class AsyncTokenProvider(aiokafka.abc.AbstractTokenProvider):  # type: ignore[misc]
    """aiokafka's provider raises that library's errors, since it tries again only after those."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def token(self) -> str:
        try:
            return await asyncio.to_thread(self._tokens.current)
        except LongplayError as problem:
            raise KafkaConnectionError(str(problem)) from problem

    def extensions(self) -> dict[str, str]:
        return self._tokens.extensions


class _StrictAuthenticator(OAuthAuthenticator):  # type: ignore[misc]
    async def step(self, payload: bytes | None) -> Any:
        if payload:
            raise AuthenticationFailedError(payload.decode(errors="replace")[:200])
        return await super().step(payload)


class StrictConnection(AIOKafkaConnection):  # type: ignore[misc]
    """This connection raises if its token is refused. aiokafka takes that answer, with no error code, for a login."""

    def authenticator_oauth(self) -> Any:
        return _StrictAuthenticator(sasl_oauth_token_provider=self._sasl_oauth_token_provider)
