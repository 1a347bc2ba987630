"""A server, a `Decider` or a `Client` talks to Kafka on a thread of its own, so that no call waits for a broker."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from longplay.config.settings import KafkaSettings
from longplay.schemas.errors import LongplayError
from longplay.streams.connecting.aiokafka_clients import MendedConsumer
from longplay.streams.connecting.connection import TopicGone, client_options, explained, login_refusal, stop_consumer
from longplay.streams.namespace.topic_ids import topic_ids
from longplay.streams.sending.outbox import Outbox
from longplay.streams.sending.producer import Producer
from longplay.streams.sending.sender import Sender

log = logging.getLogger(__name__)

Take = Callable[[Sequence[Any], bool], None]
"""This function gets some records, or none each half second, and whether all that was there at the start has come."""

_RETRY_S = 1.0
_PROBE_EVERY_S = 2.0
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


class _ExecutorUntilExit(ThreadPoolExecutor):
    """An event loop resolves host names and logs in through its executor, which Python stops before `atexit`.

    What is flushed at a program's end may yet need a connection, so this one then runs the work itself.
    """

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        try:
            return super().submit(work, *arguments, **named)
        except RuntimeError:
            done: Future[Any] = Future()
            done.set_result(work(*arguments, **named))
            return done


class KafkaThread:
    """This thread runs jobs that read and write topics, and retries each for as long as it runs.

    `meanwhile` is logged with the first problem, and says what that means for the user.
    """

    def __init__(
        self, settings: KafkaSettings, meanwhile: str = "Decisions go on, and their impressions wait."
    ) -> None:
        self._meanwhile = meanwhile
        self._settings = settings
        self._options: dict[str, Any] = client_options(settings) | {"request_timeout_ms": _TIMEOUT_MS}
        self.problems: dict[str, str] = {}
        """Why a topic cannot be reached just now."""
        self.other_problems: dict[str, str] = {}
        """The same for the topics that no decision needs."""
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_ExecutorUntilExit())
        self._senders: list[Sender] = []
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
        """Reads a topic from its start, or from `last` records before the end of each partition.

        If the topic is deleted and made again, it calls `made_again`, and reads the new one in the same way.
        """
        followed = _FollowedTopic(topic=topic, take=take, last=last, made_again=made_again)
        self._run(self._keep_trying(topic, partial(self._follow, followed), needed))

    def send(self, topic: str, outbox: Outbox, needed: bool = True) -> None:
        """Sends what is in the outbox, and whatever is added to it later."""
        sender = Sender(topic, outbox)
        self._senders.append(sender)
        self._run(self._keep_trying(topic, partial(self._send, topic, sender), needed, sender.note_failure))

    def hurry(self) -> None:
        """Sends what the outboxes hold without waiting for fuller batches."""
        for sender in self._senders:
            self._loop.call_soon_threadsafe(sender.hurry.set)

    def repeat(self, call: Callable[[], None]) -> None:
        """Calls a function every half second, on the thread that follows the topics, whether Kafka answers or not."""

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

    async def _keep_trying(
        self,
        topic: str,
        job: Callable[[], Awaitable[None]],
        needed: bool,
        on_failure: Callable[[Exception, LongplayError], None] | None = None,
    ) -> None:
        while True:
            try:
                await job()
            except Exception as error:
                problem = await self._explained(error)
                if needed:
                    self._report(topic, problem)
                else:
                    self.other_problems[topic] = str(problem)
                if on_failure:
                    on_failure(error, problem)
            await asyncio.sleep(_RETRY_S)

    async def _explained(self, error: Exception) -> LongplayError:
        if isinstance(error, KafkaError | OSError):
            return explained(await login_refusal(self._settings) or error, self._settings)
        return error if isinstance(error, LongplayError) else LongplayError(repr(error))

    def _run(self, job: Coroutine[Any, Any, None]) -> None:
        self._loop.call_soon_threadsafe(lambda: self._jobs.append(self._loop.create_task(job)))

    def _report(self, topic: str, problem: LongplayError) -> None:
        """Logs only the first problem of an outage, and each missing topic, since that has a cure of its own."""
        if not self.problems:
            log.warning("%s %s", problem, self._meanwhile)
        elif isinstance(problem, TopicGone) and self.problems.get(topic) != str(problem):
            log.warning("%s", problem)
        self.problems[topic] = str(problem)

    def _works(self, topic: str) -> None:
        self.other_problems.pop(topic, None)
        if self.problems.pop(topic, None) and not self.problems:
            log.info("Kafka answers again.")

    async def _follow(self, followed: _FollowedTopic) -> None:
        """Reads the topic until it is made again, since its partitions may then be others."""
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
        producer = Producer(idempotent=False, **self._options)
        try:
            await producer.start()
            await producer.partition_numbers(topic)  # a missing topic is reported before there is anything to send
            while True:
                more = await sender.send_batch(producer)
                self._works(topic)
                if not more:
                    await sender.linger()
        finally:
            await producer.stop()


async def _cancel(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=1)
