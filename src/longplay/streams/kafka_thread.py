"""A deciding process's connection to Kafka. It has a thread of its own, so that no decision ever waits for a broker."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from longplay.config.settings import KafkaSettings
from longplay.schemas.errors import LongplayError
from longplay.schemas.records import FORM_HEADER, Form
from longplay.streams.aiokafka_clients import MendedConsumer, MendedProducer, TopicGone
from longplay.streams.connection import client_options, explained, login_refusal, stop_consumer
from longplay.streams.outbox import Outbox
from longplay.streams.sender import Sender
from longplay.streams.topic_ids import topic_ids

log = logging.getLogger(__name__)

Take = Callable[[Sequence[Any], bool], None]
"""Gets some records, or none each half second, and whether all that was there at the start has now come."""

_RETRY_S = 1.0
_PROBE_EVERY_S = 2.0
_LINGER_S = 0.02
_TIMEOUT_MS = 5000


@dataclass
class _FollowedTopic:
    """How far a topic has been followed. It outlasts each connection."""

    topic: str
    take: Take
    last: int | None
    made_again: Callable[[], None]
    topic_id: str | None = None
    places: dict[TopicPartition, int] = field(default_factory=dict)

    async def is_made_again(self, client: Any) -> bool:
        before = self.topic_id
        self.topic_id = (await topic_ids(client, [self.topic])).get(self.topic, before)
        if before in (None, self.topic_id):
            return False
        log.warning("%s was deleted and made again, so it is read afresh.", self.topic)
        self.places.clear()
        self.made_again()
        return True


class KafkaThread:
    """Runs jobs that read and write topics, and retries each for as long as the thread runs."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._options = client_options(settings) | {"request_timeout_ms": _TIMEOUT_MS}
        self.problems: dict[str, str] = {}
        """Why a topic cannot be reached just now."""
        self.other_problems: dict[str, str] = {}
        """The same for the topics that no decision needs."""
        self._loop = asyncio.new_event_loop()
        self._jobs: list[asyncio.Task[None]] = []
        self._thread = threading.Thread(target=self._loop.run_forever, name="longplay-kafka", daemon=True)
        self._thread.start()

    def follow(
        self,
        topic: str,
        take: Take,
        last: int | None = None,
        needed: bool = True,
        made_again: Callable[[], None] = lambda: None,
    ) -> None:
        """Read a topic from its start, or from `last` records before the end of each partition.

        If the topic is deleted and made again, it calls `made_again`, and reads the new one in the same way.
        """
        self._start(topic, partial(self._follow, _FollowedTopic(topic, take, last, made_again)), needed)

    def send(self, topic: str, outbox: Outbox, form: Form | None = None, needed: bool = True) -> None:
        headers = [(FORM_HEADER, form.value)] if form else []
        self._start(topic, partial(self._send, topic, Sender(topic, outbox, headers)), needed)

    def repeat(self, call: Callable[[], None]) -> None:
        """Calls it every half second, on the thread that follows the topics, whether Kafka answers or not."""

        async def forever() -> None:
            while True:
                await asyncio.sleep(0.5)
                call()

        self._run(forever())

    def close(self) -> None:
        async def cancel() -> None:
            # The jobs first, which need their clients' own tasks in order to close them.
            await _cancel(self._jobs)
            await _cancel([task for task in asyncio.all_tasks() if task is not asyncio.current_task()])

        asyncio.run_coroutine_threadsafe(cancel(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start(self, topic: str, job: Callable[[], Awaitable[None]], needed: bool = True) -> None:
        report = self._report if needed else self.other_problems.__setitem__

        async def keep_trying() -> None:
            while True:
                try:
                    await job()
                except (KafkaError, OSError) as error:
                    report(topic, str(explained(await login_refusal(self._settings) or error, self._settings)))
                except TopicGone as error:
                    if needed and self.problems and self.problems.get(topic) != str(error):
                        log.warning("%s", error)  # `report` logs only the first problem, and this has its own cure
                    report(topic, str(error))
                except Exception as error:
                    report(topic, str(error) if isinstance(error, LongplayError) else repr(error))
                await asyncio.sleep(_RETRY_S)

        self._run(keep_trying())

    def _run(self, job: Coroutine[Any, Any, None]) -> None:
        self._loop.call_soon_threadsafe(lambda: self._jobs.append(self._loop.create_task(job)))

    def _report(self, topic: str, problem: str) -> None:
        if not self.problems:
            log.warning("%s Decisions go on, and their impressions wait.", problem)
        self.problems[topic] = problem

    def _works(self, topic: str) -> None:
        self.other_problems.pop(topic, None)
        if self.problems.pop(topic, None) and not self.problems:
            log.info("Kafka answers again.")

    async def _follow(self, followed: _FollowedTopic) -> None:
        """Returns if the topic is made again, since its partitions may then be others."""
        topic = followed.topic
        last = followed.last
        places = followed.places
        consumer = MendedConsumer(**self._options, auto_offset_reset="earliest")
        try:
            await consumer.start()
            partitions = [TopicPartition(topic, number) for number in await consumer.partition_numbers(topic)]
            await followed.is_made_again(consumer._client)
            consumer.assign(partitions)
            starts = await consumer.beginning_offsets(partitions)
            ends = await consumer.end_offsets(partitions)
            for partition, end in ends.items():
                consumer.seek(partition, places.get(partition, max(starts[partition], end - last if last else 0)))
            probed_s = time.monotonic()
            while True:
                if time.monotonic() - probed_s > _PROBE_EVERY_S:
                    if await followed.is_made_again(consumer._client):
                        return
                    await consumer.end_offsets(partitions)  # to a fetch, a dead broker looks like a quiet topic
                    probed_s = time.monotonic()
                fetched = await consumer.getmany(timeout_ms=500, max_records=200)
                await consumer.require_topic(topic)
                places.update({partition: await consumer.position(partition) for partition in partitions})
                records = [record for part in fetched.values() for record in part]
                followed.take(records, all(places[partition] >= end for partition, end in ends.items()))
                self._works(topic)
        finally:
            await stop_consumer(consumer)

    async def _send(self, topic: str, sender: Sender) -> None:
        producer = MendedProducer(**self._options, acks="all")
        try:
            await producer.start()
            numbers = await producer.partition_numbers(topic)
            while True:
                more = await sender.send_batch(producer, numbers)
                self._works(topic)
                if not more:
                    await asyncio.sleep(_LINGER_S)
        finally:
            await producer.stop()


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=1)
