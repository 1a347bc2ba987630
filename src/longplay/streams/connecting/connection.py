"""This module connects to Kafka, reads topics for the commands, and explains Kafka's errors.

Commands read and manage topics with kafka-python. All that is sent goes through aiokafka, in `producer.py`. The two
libraries take the same options.
"""

import asyncio
import ssl
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError, TopicAuthorizationFailedError, UnknownTopicOrPartitionError

from longplay.config.settings import KafkaSettings
from longplay.schemas.errors import BrokerDown, LongplayError, MissingTopic, SettingsError
from longplay.streams.connecting.tls import context_trusting, distrust
from longplay.streams.connecting.try_later import is_throttle, means_try_later, throttle_text

T = TypeVar("T")

GIVE_UP_AFTER_S = 120
"""How long a command or a `Client` tries to send a record."""
_CONNECT_TIMEOUT_MS = 5000
_FIRST_WAIT_MS = 1000
_READ_TIMEOUT_S = 30
_CA_SETTING = "[kafka] ssl.ca.location"
_RIGHTS = {
    "GroupAuthorizationFailedError": "the right Read on the namespace's consumer groups",
    "TopicAuthorizationFailedError": "the rights Read and Write on the namespace's topics, and Create to make them",
    "ClusterAuthorizationFailedError": "the right Write on the namespace's topics, or IdempotentWrite on the cluster",
}


class TopicGone(BrokerDown):
    """A topic is missing under a running client. Its work can go on once the topic has been created."""


def client_options(settings: KafkaSettings, blocking: bool = False) -> dict[str, Any]:
    """Returns the options of a client of aiokafka or, if `blocking`, of kafka-python."""
    options: dict[str, Any] = {
        "bootstrap_servers": settings.servers,
        "client_id": "longplay",
        "security_protocol": settings.protocol,
    }
    if settings.protocol.endswith("SSL"):
        options["ssl_context"] = _ssl_context(settings)
    if settings.protocol.startswith("SASL"):
        options["sasl_mechanism"] = settings.sasl_mechanism
        options["sasl_plain_username"] = settings.sasl_username
        options["sasl_plain_password"] = settings.sasl_password
    if settings.uses_tokens:
        from longplay.streams.connecting import oauth

        provider = oauth.BlockingTokenProvider if blocking else oauth.AsyncTokenProvider
        options["sasl_oauth_token_provider"] = provider(oauth.tokens_for(settings))
    return options


@contextmanager
def _connected(kind: Any, settings: KafkaSettings, **options: Any) -> Iterator[Any]:
    """Opens a client of kafka-python, whose errors become ours."""
    try:
        client = kind(**client_options(settings, blocking=True), bootstrap_timeout_ms=_CONNECT_TIMEOUT_MS, **options)
    except KafkaError as error:
        refusal = run_blocking(login_refusal(settings))
        raise explained(refusal or error, settings) from None
    try:
        with closing(client):
            yield client
    except KafkaError as error:
        raise explained(error, settings) from None


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end, on another thread if the caller's runs a loop already, as a notebook's does."""
    if not _is_in_event_loop():
        return asyncio.run(work)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def login_refusal(settings: KafkaSettings) -> Exception | None:
    """Returns the error of a refused login or certificate, if any. Both libraries' clients take one for an outage."""
    if settings.protocol == "PLAINTEXT":
        return None
    from aiokafka.conn import collect_hosts

    from longplay.streams.connecting.oauth import StrictConnection

    options = client_options(settings) | {"request_timeout_ms": _CONNECT_TIMEOUT_MS}
    for host, port, _ in collect_hosts(options.pop("bootstrap_servers")):
        try:
            with closing(StrictConnection(host, port, **options)) as connection:  # only a bare one tells
                await connection.connect()
        except Exception as error:
            if _is_refusal(error) or distrust(error, _CA_SETTING) or isinstance(error.__cause__, LongplayError):
                return error
    return None


def _is_refusal(error: Exception) -> bool:
    return "Authentication" in type(error).__name__ or "Sasl" in type(error).__name__


def admin_client(settings: KafkaSettings) -> Any:
    return _connected(KafkaAdminClient, settings)


@contextmanager
def reading_client(settings: KafkaSettings) -> Iterator[Any]:
    """Opens a consumer that reports a missing topic, and never creates one by naming it."""
    with _connected(KafkaConsumer, settings, auto_offset_reset="earliest", enable_auto_commit=False) as consumer:
        # kafka-python takes this as an option, and never passes it on to what asks for metadata.
        consumer._cluster.config["allow_auto_create_topics"] = False
        consumer.beginning_offsets = partial(_offsets, consumer.beginning_offsets, settings)
        consumer.end_offsets = partial(_offsets, consumer.end_offsets, settings)
        yield consumer


def _offsets(ask: Callable[..., Any], settings: KafkaSettings, partitions: Collection[TopicPartition]) -> Any:
    """Asks for offsets, and after a second whether the topics exist. A consumer would wait a minute for them."""
    try:
        return ask(partitions, _FIRST_WAIT_MS)
    except KafkaTimeoutError:
        with suppress(BrokerDown):
            require_topics(settings, *sorted({partition.topic for partition in partitions}))
        return ask(partitions)


async def stop_consumer(consumer: Any) -> None:
    """Stops a consumer. While a broker is down, aiokafka's own `stop` ends half way with a `CancelledError`."""
    await asyncio.gather(consumer.stop(), return_exceptions=True)
    await consumer._client.close()


def explained(error: Exception, settings: KafkaSettings) -> LongplayError:
    """Returns either client library's error, with what to do about it."""
    name = type(error).__name__
    place = f"Kafka at {settings.bootstrap_servers}"
    if isinstance(error.__cause__, LongplayError):  # there was no token to log in with
        return error.__cause__
    if problem := distrust(error, _CA_SETTING):
        return BrokerDown(f"{place} {problem}")
    if _is_refusal(error) and settings.uses_tokens:
        return LongplayError(f"{place} refused the token. Check sasl.mechanism and sasl.oauthbearer.*, and its log.")
    if _is_refusal(error):
        return LongplayError(f"{place} refused the login. Check sasl.mechanism, sasl.username and sasl.password.")
    if "Authorization" in name:
        rights = _RIGHTS.get(name, "the rights on the namespace's topics and groups")
        return LongplayError(f"{place} denied access ({error}). Grant this user {rights}.")
    if name == "InvalidSessionTimeoutError":
        return SettingsError(
            f"{place} refused [kafka] session.timeout.ms = {settings.session_timeout_ms}. Choose one from the broker's"
            " group.min.session.timeout.ms to its group.max.session.timeout.ms, by default 6000 to 1800000."
        )
    if name == "MessageSizeTooLargeError":
        return LongplayError(f"{place} refused a record as too large. Raise the topic's max.message.bytes to 1000000.")
    code = None if isinstance(error, OSError) else getattr(error, "errno", None)
    if code and is_throttle(code):
        return BrokerDown(f"{place} {throttle_text(code)}")
    passing = getattr(error, "retriable", False) or means_try_later(code)
    if passing or isinstance(error, OSError) or "Timeout" in name or "Connection" in name:
        return BrokerDown(
            f"{place} does not answer ({name}). Check that it is running, and [kafka] bootstrap.servers,"
            " security.protocol and ssl.ca.location."
        )
    return LongplayError(f"{place} failed: {error}")


def hidden_topic(topic: str) -> LongplayError:
    return LongplayError(
        f"Kafka denied access to the topic {topic}. Check the namespace, or grant this user the right Describe on its"
        " topics. Workers also need Read, Write and DescribeConfigs."
    )


def missing_topic(topic: str) -> MissingTopic:
    return MissingTopic(
        f"The topic {topic} does not exist. Check the namespace, or run `longplay topics create` with these settings."
    )


def missing_topics(admin: Any, topics: Sequence[str]) -> list[str]:
    """Returns the topics that do not exist. It asks by name, since a list of all leaves out the hidden ones."""
    found = {each["name"]: each.get("error_code") for each in admin.describe_topics(list(topics))}
    if hidden := [topic for topic in topics if found[topic] == TopicAuthorizationFailedError.errno]:
        raise hidden_topic(hidden[0])
    return [topic for topic in topics if found[topic] == UnknownTopicOrPartitionError.errno]


def require_topics(settings: KafkaSettings, *topics: str) -> None:
    with admin_client(settings) as admin:
        if missing := missing_topics(admin, topics):
            raise missing_topic(missing[0])


def oldest_first(consumer: Any, partition: TopicPartition) -> Iterator[list[Any]]:
    """Yields all that a partition holds now, in batches."""
    stop = consumer.end_offsets([partition])[partition]
    consumer.assign([partition])
    consumer.seek_to_beginning(partition)
    while consumer.position(partition) < stop:
        yield _poll(consumer, partition)


def _poll(consumer: Any, partition: TopicPartition) -> list[Any]:
    """Returns the next records, or none if the next offsets hold only transactions' markers and empty batches."""
    before = consumer.position(partition)
    deadline = time.monotonic() + _READ_TIMEOUT_S
    while time.monotonic() < deadline:
        # A poll that passes only such offsets waits out its timeout, so that is short.
        records: list[Any] = consumer.poll(timeout_ms=200, max_records=10_000).get(partition, [])
        if consumer.position(partition) != before:
            return records
    raise BrokerDown(f"Kafka stopped answering while {partition.topic} was read. Try again.")


def newest_first(consumer: Any, partition: TopicPartition, limit: int) -> Iterator[Any]:
    """Yields the records of the last `limit` offsets of a partition, backwards."""
    earliest = consumer.beginning_offsets([partition])[partition]
    stop = consumer.end_offsets([partition])[partition]
    earliest = max(earliest, stop - limit)
    size = 4
    consumer.assign([partition])
    while stop > earliest:
        start = max(stop - size, earliest)
        records = []
        consumer.seek(partition, start)
        while consumer.position(partition) < stop:
            records += _poll(consumer, partition)
        yield from reversed([record for record in records if record.offset < stop])
        stop = start
        size = min(size * 4, 4096)


def _ssl_context(settings: KafkaSettings) -> ssl.SSLContext:
    context = context_trusting(settings.ssl_ca_location, _CA_SETTING)
    if settings.ssl_certificate_location:
        password = settings.ssl_key_password or ""  # with None, OpenSSL would ask on the terminal
        try:
            context.load_cert_chain(settings.ssl_certificate_location, settings.ssl_key_location, password)
        except OSError as error:
            raise SettingsError(
                "[kafka] ssl.certificate.location, with ssl.key.location and ssl.key.password, cannot be loaded:"
                f" {error.strerror}. Name files in PEM."
            ) from None
    return context
