"""SASL and TLS, on listeners that really ask for them."""

import re
import ssl

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from harness.broker import Broker, free_port
from harness.cluster import Namespace
from harness.events import offered, stream, write_log
from harness.running import plan_of
from longplay import Decider, LongplayError
from longplay.streams.connecting.oauth import Tokens
from tests.support.intake import intake
from tests.support.services import LOGIN, StandInRegistry, TokenEndpoint

pytestmark = [pytest.mark.kafka, pytest.mark.long]
PASSWORD, KEY_PASSWORD, WRONG = "tr0ub4dor-sasl", "tr0ub4dor-key", "tr0ub4dor-wrong"
MODULES = "org.apache.kafka.common.security"


def pkcs8(certificate, password=None):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    lock = serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)


def without_key_usage(authority):
    """The authority's certificate as a plain `openssl req -x509` makes it."""
    whole = x509.load_pem_x509_certificate(authority.cert_pem.bytes())
    builder = x509.CertificateBuilder(
        issuer_name=whole.issuer,
        subject_name=whole.subject,
        public_key=whole.public_key(),
        serial_number=1,
        not_valid_before=whole.not_valid_before_utc,
        not_valid_after=whole.not_valid_after_utc,
        extensions=[each for each in whole.extensions if not isinstance(each.value, x509.KeyUsage)],
    )
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


@pytest.fixture
def strict(monkeypatch):
    """Certificates are checked as Python checks them from 3.13 on."""
    create = ssl.create_default_context

    def create_strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


@pytest.fixture(scope="module")
def listeners(java, tmp_path_factory):
    """The broker's plain address, and the variables that reach each secured listener."""
    folder, authority = tmp_path_factory.mktemp("secured"), trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.invalid")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    (folder / "plain-ca.pem").write_bytes(without_key_usage(authority))
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
    (folder / "server.pem").write_bytes(pkcs8(server) + server.cert_chain_pems[0].bytes())
    client.cert_chain_pems[0].write_to_path(folder / "client.pem")
    (folder / "client.key").write_bytes(pkcs8(client, KEY_PASSWORD))
    ports = {protocol: free_port() for protocol in ("SSL", "SASL_SSL", "SASL_PLAINTEXT")}
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "server.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "ca.pem",
        "listener.name.ssl.ssl.client.auth": "required",
        "listener.name.sasl_ssl.sasl.enabled.mechanisms": "SCRAM-SHA-512",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": f"{MODULES}.scram.ScramLoginModule required;",
        "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_plaintext.plain.sasl.jaas.config": (
            f'{MODULES}.plain.PlainLoginModule required user_longplay="{PASSWORD}";'
        ),
    }
    login, trust = {"sasl_username": "longplay", "sasl_password": PASSWORD}, {"ssl_ca_location": folder / "ca.pem"}
    own = {
        "ssl_certificate_location": folder / "client.pem",
        "ssl_key_location": folder / "client.key",
        "ssl_key_password": KEY_PASSWORD,
    }
    keys = {
        "SSL": trust | own,
        "SASL_SSL": trust | login | {"sasl_mechanism": "SCRAM-SHA-512"},
        "SASL_PLAINTEXT": login,
    }
    scram = ["--add-scram", f"SCRAM-SHA-512=[name=longplay,password={PASSWORD}]"]
    with Broker(folder, ports, properties, scram) as broker:
        for protocol, port in ports.items():
            keys[protocol] |= {"security_protocol": protocol, "bootstrap_servers": f"127.0.0.1:{port}"}
        yield broker.address, keys


@pytest.fixture
def secured(listeners, tmp_path):
    address, keys = listeners
    made = []

    def make(protocol, **changes):
        variables = {f"LONGPLAY_KAFKA__{key.upper()}": str(value) for key, value in (keys[protocol] | changes).items()}
        made.append(Namespace(address, tmp_path / protocol, 'join = {clock = "replay"}', variables))
        return made[-1]

    yield make
    for space in made:
        space.close()


def test_every_command_works_through_each_secured_listener(secured):
    spaces = [secured(protocol).create() for protocol in ("SSL", "SASL_SSL", "SASL_PLAINTEXT")]
    workers = [space.worker() for space in spaces]
    for space in spaces:
        space.do("publish", write_log(space.folder / "log.jsonl", stream("a", 0, 45)))
        space.do("promote", "engaged")
    for space, worker in zip(spaces, workers, strict=True):
        space.wait_for_status(impressions=1, streams=1)
        assert worker.end() == 0
        assert "tr0ub4dor" not in worker.log


def test_a_decider_follows_and_logs_through_a_secured_listener(secured, monkeypatch):
    space = secured("SASL_SSL").create()
    space.do("promote", "engaged")
    for name, value in space.variables.items():
        monkeypatch.setenv(name, value)
    with Decider() as decider:
        [shown] = decider.decide(user=1, candidates=offered("a"))
    assert (shown["policy"], space.values("impressions")) == ("engaged", [shown])


def test_a_wrong_password_ends_a_command_and_a_worker_and_is_never_shown(secured):
    plain, scram = (secured(protocol, sasl_password=WRONG) for protocol in ("SASL_PLAINTEXT", "SASL_SSL"))
    workers, server = [plain.worker(), scram.worker()], plain.server()
    result = scram.attempt("topics", "create")
    assert [result.exit_code, *(worker.end(None) for worker in workers)] == [1, 1, 1]
    server.wait_for_log("Listening")
    assert server.get("/readyz")[0] == 503
    for text in result.output, server.get("/readyz")[1], *(process.log for process in [*workers, server]):
        assert "refused the login" in text
        assert "tr0ub4dor" not in text


def test_a_broker_that_another_authority_signed_is_not_trusted(secured, listeners):
    other = listeners[1]["SSL"]["ssl_ca_location"].with_name("other-ca.pem")
    result = secured("SASL_SSL", ssl_ca_location=other).attempt("topics", "create")
    assert result.exit_code == 1
    assert "ssl.ca.location" in result.output
    assert "is not trusted" in result.output


@pytest.mark.usefixtures("strict")
@pytest.mark.parametrize("protocol", ["SSL", "SASL_SSL"])
def test_a_brokers_authority_that_lacks_a_key_usage_is_named_with_the_cure(secured, listeners, protocol):
    plain = listeners[1]["SSL"]["ssl_ca_location"].with_name("plain-ca.pem")
    result = secured(protocol, ssl_ca_location=plain).attempt("topics", "create")
    assert result.exit_code == 1
    assert re.search(r"-addext keyUsage=critical,keyCertSign.* ssl.ca.location", " ".join(result.output.split()))


@pytest.mark.usefixtures("strict")
def test_the_token_endpoint_and_the_registry_give_the_same_cure(tmp_path):
    authority, path = trustme.CA(), tmp_path / "ca.pem"
    with TokenEndpoint(100).with_tls(authority) as endpoint, StandInRegistry().with_tls(authority) as registry:
        text = f"""
            [kafka]
            "security.protocol" = "SASL_SSL"
            "sasl.mechanism" = "OAUTHBEARER"
            "sasl.oauthbearer.token.endpoint.url" = "{endpoint.url}"
            "sasl.oauthbearer.client.id" = "{LOGIN[0]}"
            "sasl.oauthbearer.client.secret" = "{LOGIN[1]}"
            "https.ca.location" = "{path}"
            [intake]
            format = "avro"
            registry_url = "{registry.url}"
            registry_username = "{LOGIN[0]}"
            registry_password = "{LOGIN[1]}"
            registry_ca_location = "{path}"
        """
        requests = {
            "https.ca.location": lambda: Tokens(plan_of(text).settings.kafka).current(),
            "registry_ca_location": lambda: intake(text, [b"\0\0\0\0\1"]).dead_letters,
        }
        for setting, request in requests.items():
            path.write_bytes(without_key_usage(authority))
            with pytest.raises(LongplayError, match=f"-addext keyUsage=critical,keyCertSign.* {setting}"):
                request()
            authority.cert_pem.write_to_path(path)
            assert request()


def test_a_wrong_key_password_names_the_setting_and_not_its_value(secured):
    result = secured("SSL", ssl_key_password=WRONG).attempt("status")
    assert result.exit_code == 2
    assert "ssl.key.password" in result.output
    assert "tr0ub4dor" not in result.output
