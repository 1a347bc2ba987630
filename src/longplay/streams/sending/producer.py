"""The producer through which every record goes to Kafka.

Workers call `append` and wait for it, as do commands, through `command_producer`. A process that must not wait puts its
records in an `Outbox`, from which a `Sender` takes them to `write_batch`.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.default_records import DefaultRecordBatch

from longplay.config.settings import KafkaSettings
from longplay.state.storage import Sent
from longplay.streams.connecting import aiokafka_clients
from longplay.streams.connecting.connection import GIVE_UP_AFTER_S, client_options, explained, run_blocking
from longplay.streams.sending.outbox import OutgoingRecord

# While a broker is away, aiokafka logs many times a second. A program that has set up no logging sees only our line.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())

BATCH_BYTES = 900_000
_CHECK_TOPIC_EVERY_S = 1.0
_STOP_WITHIN_S = 1.0


class InvalidRecordError(errors.BrokerResponseError):  # type: ignore[misc]
    """aiokafka lacks this code, and reports it as an unknown error, which may pass."""

    errno = 87
    message = "INVALID_RECORD"


errors.kafka_errors.setdefault(InvalidRecordError.errno, InvalidRecordError)

_NEEDS_KEY = "Check that its cleanup.policy is delete: a compacted topic takes no record without a key."
CURES = {
    errors.MessageSizeTooLargeError: "Raise its max.message.bytes to 1000000.",
    errors.RecordListTooLargeError: "Raise its segment.bytes to 1000000 or more.",
    errors.InvalidTimestampError: "Check this machine's clock, or set its message.timestamp.type=LogAppendTime.",
    errors.CorruptRecordException: _NEEDS_KEY,
    InvalidRecordError: _NEEDS_KEY,
}
"""The cure of each refusal, which is an error that the same batch would get again."""
REFUSALS = tuple(CURES)


class Receipt(NamedTuple):
    offset: int
    records: int
    stamp_ms: int


class Producer(AIOKafkaProducer):  # type: ignore[misc]
    """This producer writes whole batches, splits those that a topic refuses, and never creates a topic.

    If it is `idempotent`, it tries each batch again for `give_up_after_s`, and neither repeats nor reorders records.
    Otherwise a failure raises, and the caller may send the batch again elsewhere. Other options are aiokafka's.
    """

    def __init__(
        self, *, idempotent: bool, give_up_after_s: float = math.inf, compress: bool = False, **options: Any
    ) -> None:
        super().__init__(acks="all", enable_idempotence=idempotent, **options)
        self.batch_bytes: dict[str, int] = defaultdict(lambda: BATCH_BYTES)
        """How large a batch may be, by topic."""
        self._give_up_after_s = give_up_after_s
        # aiokafka's lz4 is fixed at level 9, which takes longer than all the rest of sending.
        self._codec = DefaultRecordBatch.CODEC_ZSTD if compress else DefaultRecordBatch.CODEC_NONE
        self._turns: dict[TopicPartition, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._sequence_numbers = None
        aiokafka_clients.forbid_topic_creation(self.client)
        if idempotent:
            aiokafka_clients.retry_when_asked(self.client)
            self._sequence_numbers = aiokafka_clients.mend_sequence_numbers(self)
        if idempotent and give_up_after_s < math.inf:  # with no deadline it could wait in silence for ever
            aiokafka_clients.keep_batches_without_a_leader(self)

    async def partition_numbers(self, topic: str) -> list[int]:
        return await aiokafka_clients.partition_numbers(self.client, topic)

    async def available_partitions(self, topic: str) -> list[int]:
        """Returns the partitions that have a leader, or all of them if none has."""
        numbers = await self.partition_numbers(topic)
        with_leader = self.client.cluster.available_partitions_for_topic(topic)
        return sorted(with_leader) if with_leader else numbers

    async def partitions_for(self, topic: str) -> Any:
        await aiokafka_clients.require_topic(self.client, topic)
        return await super().partitions_for(topic)

    async def append(
        self,
        topic: str,
        partition: int,
        records: Sequence[OutgoingRecord],
        on_too_large: Callable[[int], None] | None = None,
    ) -> Sent | None:
        """Writes the records in order, and returns where they went, or None if none was written.

        Each batch is acknowledged before the next leaves, so a failure never leaves a hole. With `on_too_large`, a
        record that is too large for the topic is no failure: that function gets its index, and the rest go on.
        """
        receipts = []
        done = 0
        while done < len(records):
            try:
                receipts.append(await self.write_batch(topic, partition, records[done:]))
                done += receipts[-1].records
            except errors.MessageSizeTooLargeError:
                if on_too_large is None:
                    raise
                on_too_large(done)
                done += 1
        if not receipts:
            return None
        last = receipts[-1]
        return Sent(first=receipts[0].offset, end=last.offset + last.records, stamp_ms=last.stamp_ms)

    async def write_batch(self, topic: str, partition: int, records: Sequence[OutgoingRecord]) -> Receipt:
        """Writes as many of the first records as fit one batch.

        A refused batch is halved until it is taken. So one of `REFUSALS` is raised only for the first record alone.
        """
        place = TopicPartition(topic, partition)
        async with self._turns[place]:  # a refused batch gives its sequence numbers back, so no other may have any
            while True:
                batch = self._build_batch(records, self.batch_bytes[topic])
                count = batch.record_count()
                size = batch.size()
                try:
                    written = await self._deliver(batch, place)
                    return Receipt(offset=written.offset, records=count, stamp_ms=written.timestamp)
                except REFUSALS:
                    if self._sequence_numbers:
                        self._sequence_numbers.increment_sequence_number(place, -count)
                    if count == 1:
                        raise
                    self.batch_bytes[topic] = size // 2

    def _build_batch(self, records: Sequence[OutgoingRecord], most_bytes: int) -> BatchBuilder:
        batch = BatchBuilder(most_bytes, self._codec)
        for record in records:
            if not batch.append(timestamp=None, key=record.key, value=record.value, headers=record.headers):
                break
        return batch

    async def _deliver(self, batch: BatchBuilder, place: TopicPartition) -> Any:
        """Sends a batch and waits for its receipt. aiokafka alone would take a deleted topic for a lost leader."""
        deadline_s = time.monotonic() + self._give_up_after_s
        await aiokafka_clients.require_topic(self.client, place.topic)
        receipt = await self.send_batch(batch, place.topic, partition=place.partition)
        try:
            while True:
                await asyncio.wait([receipt], timeout=_CHECK_TOPIC_EVERY_S)
                if receipt.done():
                    return receipt.result()
                await aiokafka_clients.require_topic(self.client, place.topic)
                if time.monotonic() > deadline_s:
                    raise errors.KafkaTimeoutError
        finally:
            receipt.cancel()


@asynccontextmanager
async def command_producer(settings: KafkaSettings, compress: bool = False) -> AsyncIterator[Producer]:
    """Opens a producer for a command. It gives a batch up after two minutes, and its errors become ours."""
    producer = Producer(idempotent=True, give_up_after_s=GIVE_UP_AFTER_S, compress=compress, **client_options(settings))
    try:
        await asyncio.wait_for(producer.start(), GIVE_UP_AFTER_S)
        yield producer
    except (errors.KafkaError, ConnectionError, TimeoutError) as error:
        raise explained(error, settings) from None
    finally:
        with suppress(TimeoutError):  # `stop` would wait without end for a batch that has been given up
            await asyncio.wait_for(producer.stop(), _STOP_WITHIN_S)
        await producer.client.close()


def write_in_order(settings: KafkaSettings, records: Sequence[tuple[str, OutgoingRecord]]) -> None:
    """Writes each record to the first partition of its topic, and the next only when that is done."""

    async def write() -> None:
        async with command_producer(settings) as producer:
            for topic, record in records:
                await producer.append(topic, 0, [record])

    run_blocking(write())
