"""Does through aiokafka's internals what it does not offer, or gets wrong."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition, errors
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord

_DEBUGGING_REPLICA = -2
_READ_UNCOMMITTED = 0
_LATEST = -1
_RETRY_S = 0.1


async def check_group(consumer: Any) -> None:
    """Raises the consumer group's error, if it has one.

    aiokafka holds that error, and does nothing more, until it is asked for it. Faust never asks.
    """
    try:
        consumer._coordinator.check_errors()
    except errors.KafkaError as error:
        if _coordinator_is_moving(error):
            raise errors.GroupCoordinatorNotAvailableError from error
        raise
    if not consumer.assignment():
        with consumer._subscription.fetch_context():
            pass  # a member that has nothing to fetch would otherwise count as stuck, and leave for good


async def committed_offset(coordinator: Any, topic: str, partition: int, topic_id: str = "") -> int | None:
    """Returns the group's committed offset of a partition, or None if it has none.

    aiokafka overlooks an error of the whole answer, and so reports no offset while the coordinator moves.

    An offset that was committed with another topic id is of a topic that has been deleted, and gives 0.
    """
    while True:
        await coordinator.ensure_coordinator_known()
        try:
            answer = await coordinator._send_req(OffsetFetchRequest(coordinator.group_id, [(topic, [partition])]))
            if answer.error_code:
                raise errors.for_code(answer.error_code)(coordinator.group_id)
            rows = [row for _, partitions in answer.topics for row in partitions]
            [(_, offset, committed_id, error_code)] = rows
            if error_code:
                raise errors.for_code(error_code)(coordinator.group_id)
            if committed_id and committed_id != topic_id:
                return 0
            return None if offset < 0 else int(offset)
        except errors.KafkaError as error:
            if not (error.retriable or _coordinator_is_moving(error)):
                raise
            coordinator.coordinator_dead()
            await asyncio.sleep(_RETRY_S)


def _coordinator_is_moving(error: Exception) -> bool:
    """Returns whether an error says that the group's coordinator is moving.

    It goes by the text, since aiokafka wraps these in a bare error wherever it does not expect them.
    """
    return re.search("LoadInProgress|NotCoordinator|CoordinatorNotAvailable", repr(error)) is not None


async def log_end_offsets(consumer: AIOKafkaConsumer, tps: Sequence[TopicPartition]) -> dict[TopicPartition, int]:
    """Returns where the leaders' logs end.

    A consumer is only told the high watermark, which a stalled follower holds back. Kafka's protocol has a replica id
    for asking this. A broker that does not know it gives the high watermark, or -1.
    """
    client = consumer._client
    ends = dict.fromkeys(tps, -1)
    by_leader: dict[int, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for tp in tps:
        leader = client.cluster.leader_for_partition(tp)
        if leader in (None, -1):
            raise errors.LeaderNotAvailableError
        by_leader[leader][tp.topic].append((tp.partition, _LATEST))
    requests = [
        client.send(leader, OffsetRequest(_DEBUGGING_REPLICA, _READ_UNCOMMITTED, list(topics.items())))
        for leader, topics in by_leader.items()
    ]
    for answer in await asyncio.gather(*requests):
        for topic, partitions in answer.topics:
            for partition, error_code, _, offset in partitions:
                if not error_code:
                    ends[TopicPartition(topic, partition)] = offset
    return ends


def replica_counts(producer: AIOKafkaProducer, topic: str, partition: int) -> tuple[int, int]:
    """Returns how many replicas are in sync, and how many there are, by the producer's last metadata."""
    known = producer.client.cluster._partitions.get(topic, {}).get(partition)
    return (len(known.isr), len(known.replicas)) if known else (0, 1)


def read_committed(consumer: AIOKafkaConsumer) -> None:
    """Makes a consumer that has not started skip aborted transactions.

    Compaction may leave a transaction's marker as a batch with no record (KAFKA-7467), on which aiokafka then raises.
    That is mended for the whole process, since each fetch builds its own `PartitionRecords`.
    """
    consumer._isolation_level = "read_committed"
    PartitionRecords._contains_abort_marker = staticmethod(_is_abort_marker)


def _is_abort_marker(control_batch: Any) -> bool:
    """Returns whether a control batch aborts its transaction.

    An empty one aborts nothing: the records of its transaction were removed before it was.
    """
    record = next(control_batch, None)
    return record is not None and bool(ControlRecord.parse(record.key) == ABORT_MARKER)
