"""aiokafka's consumer and producer, mended through their internals to create no topic and to try later when asked.

Each mend is made to one client, since a program that holds a `Decider` may have clients of its own.
"""

import asyncio
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.protocol.produce import ProduceRequest

from longplay.schemas.errors import BrokerDown
from longplay.streams.connection import hidden_topic, missing_topic
from longplay.streams.try_later import ThrottleWarning, means_try_later

_ASKS = 3
"""How often a topic is asked for before it counts as missing. The first answer may be to an earlier question."""
_PAUSE_S = 0.1
_CHECK_EVERY_S = 1.0


class TopicGone(BrokerDown):
    """A topic is missing under a running client. Its work can go on once the topic has been created."""


class MendedConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        mend_consumer(self)

    async def require_topic(self, topic: str) -> None:
        """Without this, a missing topic looks like a quiet one, or like a broker that is down."""
        await _require_topic(self._client, topic)

    async def partition_numbers(self, topic: str) -> list[int]:
        return await _partition_numbers(self._client, topic)


class MendedProducer(AIOKafkaProducer):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _forbid_topic_creation(self.client)
        if options.get("enable_idempotence"):  # any other can be given the failed batch again
            _retry_when_asked(self.client)

    async def partitions_for(self, topic: str) -> Any:
        await _require_topic(self.client, topic)
        return await super().partitions_for(topic)

    async def partition_numbers(self, topic: str) -> list[int]:
        return await _partition_numbers(self.client, topic)

    async def deliver(self, batch: Any, topic: str, partition: int) -> Any:
        """Sends a batch and returns its receipt. aiokafka alone would take a deleted topic for a lost leader."""
        await _require_topic(self.client, topic)
        receipt = await self.send_batch(batch, topic, partition=partition)
        try:
            while True:
                await asyncio.wait([receipt], timeout=_CHECK_EVERY_S)
                if receipt.done():
                    return receipt.result()
                await _require_topic(self.client, topic)
        finally:
            receipt.cancel()


def mend_consumer(consumer: Any) -> None:
    """Mends a consumer that has not started, such as the one that Faust builds."""
    _forbid_topic_creation(consumer._client)


class _MetadataConnection:
    """A connection as aiokafka uses it to ask for metadata, which by default also asks to create what is missing."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    async def send(self, request: Any) -> Any:
        request._allow_auto_topic_creation = False
        answer = await self._connection.send(request)
        if any(code == errors.UnknownTopicOrPartitionError.errno for code, *_ in answer.topics):
            await asyncio.sleep(_PAUSE_S)  # aiokafka asks again at once, for as long as the topic is missing
        return answer


def _forbid_topic_creation(client: Any) -> None:
    """aiokafka has no option for this. Only its request for metadata is sent on what `_get_conn` returns."""
    connect = client._get_conn

    async def get_connection(*arguments: Any, **options: Any) -> _MetadataConnection | None:
        connection = await connect(*arguments, **options)
        return None if connection is None else _MetadataConnection(connection)

    client._get_conn = get_connection


def _retry_when_asked(client: Any) -> None:
    """An idempotent producer cannot go on after a batch has failed, and aiokafka fails one on codes that would pass.

    It is told instead that the leader has moved. It then waits, and sends the batch again with its sequence number.
    """
    send = client.send
    warning = ThrottleWarning()

    async def send_request(node: Any, request: Any, **options: Any) -> Any:
        answer = await send(node, request, **options)
        if isinstance(request, ProduceRequest):
            for topic, partitions in answer.topics:
                for place, (number, code, *rest) in enumerate(partitions):
                    if means_try_later(code) and not errors.for_code(code).retriable:
                        warning.note(topic, code)
                        partitions[place] = (number, errors.NotLeaderForPartitionError.errno, *rest)
        return answer

    client.send = send_request


async def _require_topic(client: Any, topic: str) -> None:
    """Raises if the brokers say that the topic is missing or hidden. It asks only about one that is not known."""
    asked = 0
    while not client.cluster.partitions_for_topic(topic):
        if asked == _ASKS and topic in client.cluster.unauthorized_topics:
            raise hidden_topic(topic)
        if asked == _ASKS:
            raise TopicGone(str(missing_topic(topic)))
        client.add_topic(topic)
        if not await client.force_metadata_update():
            return  # no broker answers, which the caller's own request will find
        asked += 1


async def _partition_numbers(client: Any, topic: str) -> list[int]:
    await _require_topic(client, topic)
    if numbers := client.cluster.partitions_for_topic(topic):
        return sorted(numbers)
    raise ConnectionError
