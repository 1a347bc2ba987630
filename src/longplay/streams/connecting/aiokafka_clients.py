"""These mends, made through aiokafka's internals, have its clients create no topic and try later when asked.

Each mend is made to one client, since a program that holds a `Decider` may have clients of its own.
"""

import asyncio
import math
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.protocol.produce import ProduceRequest

from longplay.streams.connecting.connection import TopicGone, hidden_topic, missing_topic
from longplay.streams.connecting.try_later import ThrottleWarning, means_try_later

_ASKS = 3
"""How often a topic is asked for before it counts as missing. The first answer may be to an earlier question."""
_PAUSE_S = 0.1


class MendedConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        mend_consumer(self)

    async def require_topic(self, topic: str) -> None:
        """Raises if the topic is missing, which would otherwise look like a quiet topic or a broker that is down."""
        await require_topic(self._client, topic)

    async def partition_numbers(self, topic: str) -> list[int]:
        return await partition_numbers(self._client, topic)


def mend_consumer(consumer: Any) -> None:
    """Mends a consumer that has not started, such as the one that Faust builds."""
    forbid_topic_creation(consumer._client)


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


def forbid_topic_creation(client: Any) -> None:
    """Keeps a client from creating the topics that it names, for which aiokafka has no option.

    Only its request for metadata is sent on what `_get_conn` returns.
    """
    connect = client._get_conn

    async def get_connection(*arguments: Any, **options: Any) -> _MetadataConnection | None:
        connection = await connect(*arguments, **options)
        return None if connection is None else _MetadataConnection(connection)

    client._get_conn = get_connection


def retry_when_asked(client: Any) -> None:
    """Has an idempotent producer send a batch again after every answer that means "try later".

    It cannot go on after a batch has failed, and aiokafka fails one on codes that would pass. It is told instead that
    the leader has moved. It then waits, and sends the batch again with its sequence number.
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


def mend_sequence_numbers(producer: AIOKafkaProducer) -> Any:
    """Has an idempotent producer go on from 0 after 2³¹ records to a partition, where aiokafka goes on from -2³¹.

    Returns the object that keeps the numbers.
    """
    manager = producer._txn_manager

    def increment(tp: TopicPartition, count: int) -> None:
        manager._sequence_numbers[tp] = (manager._sequence_numbers[tp] + count) % 2**31

    manager.increment_sequence_number = increment
    return manager


def keep_batches_without_a_leader(producer: AIOKafkaProducer) -> None:
    """Has an idempotent producer hold a batch for as long as its partition has no leader.

    aiokafka fails such a batch after `request_timeout_ms`. It cannot then be sent again, since failing has used up its
    sequence numbers. The caller must keep a deadline of its own, if it wants one.
    """
    producer._message_accumulator._batch_ttl = math.inf


async def require_topic(client: Any, topic: str) -> None:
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


async def partition_numbers(client: Any, topic: str) -> list[int]:
    await require_topic(client, topic)
    if numbers := client.cluster.partitions_for_topic(topic):
        return sorted(numbers)
    raise ConnectionError
