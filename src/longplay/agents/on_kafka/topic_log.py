"""The `TopicLog` of a real Kafka cluster."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TypeVar

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from longplay.config.settings import KafkaSettings
from longplay.schemas.errors import LongplayError
from longplay.state.checkpoint_log import Superseded
from longplay.state.storage import Pair, Sent, Stored
from longplay.streams.connecting.aiokafka_clients import MendedConsumer
from longplay.streams.connecting.connection import client_options, explained, stop_consumer
from longplay.streams.sending.outbox import OutgoingRecord
from longplay.streams.sending.producer import Producer

T = TypeVar("T")


class KafkaLog:
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        options = client_options(settings)
        # Being idempotent, it goes on trying while the broker is down, and neither repeats nor reorders.
        self._producer = Producer(idempotent=True, **options)
        self._offset_reader = MendedConsumer(**options)

    async def start(self) -> None:
        await asyncio.gather(self._producer.start(), self._offset_reader.start())

    async def stop(self) -> None:
        await asyncio.gather(self._producer.stop(), stop_consumer(self._offset_reader))

    async def append(self, topic: str, records: Sequence[Pair], partition: int = 0) -> Sent:
        sent = await self._producer.append(topic, partition, [OutgoingRecord(key, value) for key, value in records])
        assert sent is not None, "there must be a record to append"
        return sent

    async def read(self, topic: str, start: int, end: int, partition: int = 0) -> AsyncGenerator[list[Stored]]:
        tp = TopicPartition(topic, partition)
        consumer = MendedConsumer(**client_options(self._settings), auto_offset_reset="earliest")
        try:
            await consumer.start()
            consumer.assign([tp])
            consumer.seek(tp, start)
            while await consumer.position(tp) < end:
                await consumer.require_topic(topic)
                fetched = (await consumer.getmany(timeout_ms=500)).get(tp, [])
                records = [Stored(each.offset, each.key, each.value) for each in fetched if each.offset < end]
                if records:
                    yield records
        finally:
            await stop_consumer(consumer)

    async def bounds(self, topic: str, partition: int) -> tuple[int, int]:
        tp = TopicPartition(topic, partition)
        await self._offset_reader.require_topic(topic)
        starts = await self._offset_reader.beginning_offsets([tp])
        ends = await self._offset_reader.end_offsets([tp])
        return starts[tp], ends[tp]

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)


def run_with_log(settings: KafkaSettings, work: Callable[[KafkaLog], Awaitable[T]], cure: str) -> T:
    """Runs `work` with a started `KafkaLog`, for a command, which has no event loop.

    Kafka's errors become a `LongplayError`, in which `cure` follows the explanation.
    """

    async def run() -> T:
        log = KafkaLog(settings)
        try:
            await log.start()
            return await work(log)
        finally:
            await log.stop()

    try:
        return asyncio.run(run())
    except Superseded:
        raise LongplayError(
            "Another command or a worker wrote to this namespace at the same time. Stop it, and run this again."
        ) from None
    except (KafkaError, ConnectionError, TimeoutError) as error:
        raise LongplayError(f"{explained(error, settings)} {cure}") from None
