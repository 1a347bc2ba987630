"""OAUTHBEARER, on a real broker that closes each connection when its token expires."""

import json
import time

import pytest
import trustme

from harness.broker import Broker, free_port
from harness.cluster import Namespace
from harness.events import offered, stream, write_log
from harness.running import plan_of
from longplay import Decider, LongplayError
from longplay.schemas.errors import BrokerDown, SettingsError
from longplay.streams.connecting.oauth import Tokens
from tests.support.services import LOGIN, TokenEndpoint

LIFE_S = 8
MECHANISM = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "OAUTHBEARER"}
FUNCTION = {"sasl.oauthbearer.token.function": "tests.support.services:token_as_amazon_gives_it"}


def credentials(endpoint):
    keys = {"method": "oidc", "token.endpoint.url": endpoint.url, "client.id": LOGIN[0], "client.secret": LOGIN[1]}
    keys |= {"scope": "kafka read", "extensions": "logicalCluster=a, identityPoolId=b"}
    return {f"sasl.oauthbearer.{key}": value for key, value in keys.items()}


def section(keys):
    return "[kafka]\n" + "".join(f'"{key}" = "{value}"\n' for key, value in keys.items())


def kafka_settings(keys):
    return plan_of(section(MECHANISM | keys)).settings.kafka


@pytest.fixture(scope="module")
def listener(java, tmp_path_factory):
    port, login = free_port(), "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
    properties = {
        "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.sasl_plaintext.oauthbearer.connections.max.reauth.ms": 3_600_000,
        "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config": (
            f'{login} required unsecuredLoginStringClaim_sub="broker";'
        ),
    }
    with Broker(tmp_path_factory.mktemp("oauth"), {"SASL_PLAINTEXT": port}, properties) as broker:
        yield broker.address, {"LONGPLAY_KAFKA__BOOTSTRAP_SERVERS": f"127.0.0.1:{port}"}


def namespace(listener, folder, keys):
    return Namespace(listener[0], folder, f'join.clock = "replay"\n{section(MECHANISM | keys)}', listener[1])


@pytest.mark.kafka
@pytest.mark.long
def test_a_worker_and_a_decider_outlive_their_tokens_and_an_outage_of_the_endpoint(listener, tmp_path, monkeypatch):
    with TokenEndpoint(LIFE_S) as endpoint, namespace(listener, tmp_path, credentials(endpoint)).create() as space:
        worker = space.worker()
        space.do("promote", "engaged")
        for name, value in space.variables.items():
            monkeypatch.setenv(name, value)
        with Decider(space.config) as decider:
            worker.wait_until_ready()
            endpoint.stop()
            worker.wait_for_log("The token for Kafka was not renewed")
            time.sleep(LIFE_S / 2)
            endpoint.start()
            time.sleep(1.5)  # this process has failed to get a token too, and asks once a second
            space.do("publish", write_log(tmp_path / "log.jsonl", stream("a", 0, 45)))
            space.wait_for_status(impressions=1, streams=1)
            [shown] = decider.decide(user=1, candidates=offered("a"))
        assert shown in [json.loads(value) for _, value in space.read("impressions")]
        assert worker.end() == 0
        assert "tr0ub4dor" not in worker.log
        assert endpoint.forms[0] == {"grant_type": ["client_credentials"], "scope": ["kafka read"]}


@pytest.mark.kafka
@pytest.mark.long
def test_a_function_gives_the_token_and_an_expired_one_is_named(listener, tmp_path):
    with namespace(listener, tmp_path / "good", FUNCTION | {"sasl.oauthbearer.config": 60}) as space:
        assert "created" in space.do("topics", "create").output
    with namespace(listener, tmp_path / "bad", FUNCTION | {"sasl.oauthbearer.config": -5}) as space:
        result = space.attempt("topics", "create")
    assert result.exit_code == 1
    assert "refused the token" in result.output


def test_a_token_is_renewed_at_four_fifths_of_its_life_and_used_to_its_end_if_that_fails():
    now_s = [0.0]
    with TokenEndpoint(100) as endpoint:
        tokens, seen = Tokens(kafka_settings(credentials(endpoint)), lambda: now_s[0]), []
        for now_s[0] in 0, 79, 80:
            seen.append(tokens.current())
    assert (seen[0] == seen[1] != seen[2], len(endpoint.forms)) == (True, 2)
    assert tokens.extensions == {"logicalCluster": "a", "identityPoolId": "b"}
    now_s[0] = 179
    assert tokens.current() == seen[2]
    now_s[0] = 180
    with pytest.raises(BrokerDown, match="does not answer"):
        tokens.current()


def test_a_wrong_secret_is_no_outage_and_is_never_shown():
    with TokenEndpoint(100) as endpoint, pytest.raises(LongplayError, match="status 401, invalid_client") as refusal:
        Tokens(kafka_settings(credentials(endpoint) | {"sasl.oauthbearer.client.secret": "tr0ub4dor"})).current()
    assert refusal.type is LongplayError
    assert "tr0ub4dor" not in str(refusal.value)


@pytest.mark.parametrize(
    "expected", [("my%3Aapp", "a%2Bb+c%2F%3D%25"), ("my:app", "a+b c/=%")], ids=["as RFC 6749 has it", "as it is"]
)
def test_a_secret_with_signs_is_sent_in_the_form_that_the_endpoint_takes(expected):
    now_s = [0.0]
    keys = {"sasl.oauthbearer.client.id": "my:app", "sasl.oauthbearer.client.secret": "a+b c/=%"}
    with TokenEndpoint(100) as endpoint:
        endpoint.login = expected
        tokens = Tokens(kafka_settings(credentials(endpoint) | keys), lambda: now_s[0])
        first = tokens.current()
        refusals = len(endpoint.requests) - 1
        now_s[0] = 200
        assert tokens.current() != first
    assert refusals == (":" in expected[0]), "the standard's form is tried first"
    assert len(endpoint.requests) == refusals + 2, "the form that worked is kept"


@pytest.mark.parametrize(
    ("life", "requests"), [(3600, 1), (3600.0, 1), (3599.5, 1), ("3600", 1), ("3600.0", 1), ("inf", 2), ("nan", 2)]
)
def test_a_token_is_kept_for_its_life_however_that_number_is_written(life, requests):
    now_s = [0.0]
    with TokenEndpoint(life) as endpoint:
        tokens = Tokens(kafka_settings(credentials(endpoint)), lambda: now_s[0])
        for now_s[0] in 0, 2800:
            tokens.current()
    assert len(endpoint.requests) == requests


def test_an_endpoint_with_a_private_authority_is_trusted_once_that_is_named(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with TokenEndpoint(100).with_tls(authority) as endpoint:
        with pytest.raises(BrokerDown, match=r"is not trusted .* Name .* as \[kafka\] https.ca.location"):
            Tokens(kafka_settings(credentials(endpoint))).current()
        assert Tokens(kafka_settings(credentials(endpoint) | {"https.ca.location": tmp_path / "ca.pem"})).current()
        with pytest.raises(SettingsError, match=r"https\.ca\.location cannot be loaded"):
            Tokens(kafka_settings(credentials(endpoint) | {"https.ca.location": tmp_path / "absent.pem"}))


def test_an_expiry_in_milliseconds_is_not_taken_for_seconds():
    now_s = [time.time()]
    tokens = Tokens(kafka_settings(FUNCTION | {"sasl.oauthbearer.config": 100}), lambda: now_s[0])
    first = tokens.current()
    assert tokens.current() == first
    now_s[0] += 90
    assert tokens.current() != first


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "needs either"),
        (FUNCTION | {"sasl.oauthbearer.client.id": "a"}, "needs either"),
        (FUNCTION | {"sasl.mechanism": "PLAIN"}, "has no effect"),
        (FUNCTION | {"https.ca.location": "ca.pem"}, "has no effect"),
        (FUNCTION | {"sasl.oauthbearer.extensions": "pool"}, "must be pairs"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, words):
    with pytest.raises(SettingsError, match=words):
        kafka_settings(keys)
