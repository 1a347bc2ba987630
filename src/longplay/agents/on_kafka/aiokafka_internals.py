"""What aiokafka does not offer, or gets wrong, done through its internals."""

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
_LATEST = -1
_RETRY_S = 0.1


async def check_group(consumer: Any) -> None:
    """aiokafka holds a group's error, and does nothing more, until it is asked for it. Faust never asks."""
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
    """aiokafka overlooks an error of the whole answer, and so reports no offset while the coordinator moves.

    An offset that was committed with another topic id is of a topic that has been deleted, and gives 0.
    """
    while True:
        await coordinator.ensure_coordinator_known()
        try:
            answer = await coordinator._send_req(OffsetFetchRequest(coordinator.group_id, [(topic, [partition])]))
            rows = [row for _, partitions in answer.topics for row in partitions]
            if code := answer.error_code or next(code for *_, code in rows):
                raise errors.for_code(code)(coordinator.group_id)
            [(_, offset, committed_id, _)] = rows
            if committed_id and committed_id != topic_id:
                return 0
            return None if offset < 0 else int(offset)
        except errors.KafkaError as error:
            if not (error.retriable or _coordinator_is_moving(error)):
                raise
            coordinator.coordinator_dead()
            await asyncio.sleep(_RETRY_S)


def _coordinator_is_moving(error: Exception) -> bool:
    """By its text, since aiokafka wraps these in a bare error wherever it does not expect them."""
    return re.search("LoadInProgress|NotCoordinator|CoordinatorNotAvailable", repr(error)) is not None


async def log_end_offsets(consumer: AIOKafkaConsumer, tps: Sequence[TopicPartition]) -> dict[TopicPartition, int]:
    """Where the leaders' logs end. A consumer is only told the high watermark, which a stalled follower holds back.

    Kafka's protocol has a replica id for asking this. A broker that does not know it gives the high watermark, or -1.
    """
    client = consumer._client
    ends = dict.fromkeys(tps, -1)
    asked: dict[int | None, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for tp in tps:
        asked[client.cluster.leader_for_partition(tp)][tp.topic].append((tp.partition, _LATEST))
    if asked.keys() & {None, -1}:
        raise errors.LeaderNotAvailableError
    requests = {node: OffsetRequest(_DEBUGGING_REPLICA, 0, list(topics.items())) for node, topics in asked.items()}
    for answer in await asyncio.gather(*map(client.send, requests, requests.values())):
        for topic, partitions in answer.topics:
            ends.update((TopicPartition(topic, number), offset) for number, code, _, offset in partitions if not code)
    return ends


def replica_counts(producer: AIOKafkaProducer, topic: str, partition: int) -> tuple[int, int]:
    """How many replicas are in sync, and how many there are, by the producer's last metadata."""
    known = producer.client.cluster._partitions.get(topic, {}).get(partition)
    return (len(known.isr), len(known.replicas)) if known else (0, 1)


def read_committed(consumer: AIOKafkaConsumer) -> None:
    """Has a consumer that has not started skip aborted transactions.

    Compaction may leave a transaction's marker as a batch with no record (KAFKA-7467), on which aiokafka then raises.
    That is mended for the whole process, since each fetch builds its own `PartitionRecords`.
    """
    consumer._isolation_level = "read_committed"
    PartitionRecords._contains_abort_marker = staticmethod(_is_abort_marker)


def _is_abort_marker(control_batch: Any) -> bool:
    """An empty one aborts nothing: the records of its transaction were removed before it was."""
    record = next(control_batch, None)
    return record is not None and bool(ControlRecord.parse(record.key) == ABORT_MARKER)
