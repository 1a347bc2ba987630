"""A Faust app that hands one agent its fetches, through Faust's internals.

Faust spends some 200 µs on an event, and drops records that it had fetched when the group
rebalances. So a partition's whole fetch travels as one event, with the consumer's position before
and after it. An agent can then tell a dropped fetch from offsets that were never used, such as
those of an aborted transaction.
"""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import faust
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from faust.exceptions import ConsistencyError
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from longplay.agents.on_kafka.aiokafka_internals import check_group, committed_offset, read_committed
from longplay.agents.on_kafka.faust_table import FaustTable
from longplay.config.settings import KafkaSettings
from longplay.schemas.records import FORM_HEADER, Fetch, Form, Record
from longplay.state.rocksdb import DamagedFolder, table_errors
from longplay.streams.connecting.aiokafka_clients import mend_consumer
from longplay.streams.connecting.connection import client_options, stop_consumer

T = TypeVar("T")

_TICK_S = 1.0
"""A partition with no new records gets an empty fetch this often."""
_FORMS = {(FORM_HEADER, form.value): form for form in Form}
_CARRIER = ConsumerRecord(
    topic="",
    partition=0,
    offset=2**62,
    timestamp=0,
    timestamp_type=0,
    key=None,
    value=None,
    checksum=None,
    serialized_key_size=0,
    serialized_value_size=0,
    headers=(),
)
"""The record that carries a fetch through Faust as its value. Faust never drops its offset as already read."""


class _Seek(NamedTuple):
    """A request to seek. The requests of a partition are numbered from 1."""

    number: int
    offset: int


@dataclasses.dataclass
class _Fetched:
    """One partition's fetch, as the consumer's thread hands it to the agent's."""

    start: int
    end: int
    records: list[Any]
    seeks: int
    """The number of the last seek of its partition that had been done, or 0."""
    more: bool


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    app: Any

    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        consumer = super()._create_worker_consumer(transport)
        mend_consumer(consumer)
        read_committed(consumer)
        consumer._fetch_max_wait_ms = 250  # a seek waits for the fetch that is under way
        if self.app.owner.large_fetches:
            consumer._fetch_min_bytes = 2**20
            consumer._max_partition_fetch_bytes = 4 * 2**20
        return consumer

    async def _fetch_records(
        self, consumer: Any, active_partitions: Any, timeout: float | None = None, max_records: int | None = None
    ) -> Any:
        """Fetches, and returns each input partition's records inside one carrier. A changelog's pass as they are."""
        owner: FaustApp = self.app.owner
        is_rebalancing = consumer._subscription.reassignment_in_progress
        active = set(active_partitions)  # the main thread changes Faust's set
        active -= owner.paused
        if owner.stopped or not active or is_rebalancing or not self.consumer.flow_active:
            await asyncio.sleep(0.05)
            return {}
        states = _partition_states(consumer, [tp for tp in active if tp.topic in owner.inputs])
        for tp in states:
            seek = owner.seeks_asked.get(tp)
            if seek is not None and owner.seeks_done.get(tp) != seek.number:
                consumer.seek(TopicPartition(tp.topic, tp.partition), seek.offset)
                owner.seeks_done[tp] = seek.number

        # With no timeout this never yields to the loop, so nothing else can move a position in between.
        starts = {tp: state.position for tp, state in states.items() if state.has_valid_position}
        fetched = dict(await super()._fetch_records(consumer, active, 0, max_records))
        now = time.monotonic()
        for tp, start in starts.items():
            end = states[tp].position
            records = fetched.pop(tp, [])
            if end != start or now - owner.ticked_s.get(tp, 0) >= _TICK_S:
                owner.ticked_s[tp] = now
                value = _Fetched(
                    start=start,
                    end=end,
                    records=records,
                    seeks=owner.seeks_done.get(tp, 0),
                    more=end < (states[tp].highwater or 0),
                )
                fetched[tp] = [dataclasses.replace(_CARRIER, topic=tp.topic, partition=tp.partition, value=value)]
        if not fetched:
            waiter = consumer._fetcher._create_fetch_waiter()
            await asyncio.wait([waiter], timeout=_TICK_S / 5)
            waiter.cancel()
        return fetched


def _partition_states(consumer: Any, partitions: list[Any]) -> dict[Any, Any]:
    """Returns aiokafka's state of each of these partitions that is assigned to the consumer."""
    subscription = consumer._subscription.subscription
    if not (subscription and subscription.assignment):
        return {}
    states = {tp: subscription.assignment.state_value(tp) for tp in partitions}
    return {tp: state for tp, state in states.items() if state}


class _Consumer(driver.Consumer):
    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Does nothing. Faust would report the agents as stuck, since they do not acknowledge events to it."""


class _FaustTransport(driver.Transport):
    Consumer = _Consumer


class _App(faust.App):
    owner: "FaustApp"

    def _new_transport(self) -> _FaustTransport:
        return _FaustTransport(self.conf.broker_consumer, self)


class FaustApp:
    """The Faust app of one consumer group. Create it on the event loop that will run it.

    With `large_fetches` the broker waits up to a quarter of a second for a megabyte, where it would send what it has.
    """

    def __init__(
        self,
        group: str,
        inputs: Sequence[str],
        settings: KafkaSettings,
        folder: Path,
        stateful: bool,
        large_fetches: bool = False,
    ) -> None:
        self.inputs = inputs
        self.stopped = False
        self._folder = folder
        self.large_fetches = large_fetches
        self.topic_ids: Mapping[str, str] = {}
        """The topics' ids as they were at the start. Each goes with the offsets that are committed for its topic."""
        self.paused: frozenset[Any] = frozenset()
        self.seeks_asked: dict[Any, _Seek] = {}
        """The last seek that the agent has asked for, by partition."""
        self.seeks_done: dict[Any, int] = {}
        """The number of the last seek that the consumer's thread has done, by partition."""
        self.ticked_s: dict[Any, float] = {}
        """The time of the last fetch that was handed on, by partition."""
        session_s = settings.session_timeout_ms / 1000
        self._app: Any = _App(
            group,
            env={},  # bare variables such as BROKER_URL would override these arguments
            broker=[f"kafka://{server}" for server in settings.servers],
            broker_credentials=_credentials(settings),
            broker_client_id="longplay",
            broker_session_timeout=session_s,
            broker_heartbeat_interval=min(session_s / 6, 1),
            broker_request_timeout=max(90, session_s),
            broker_max_poll_records=10_000,
            broker_max_poll_interval=3600,  # `reward` waits for a regrouping that is late
            consumer_metadata_max_age_ms=5000,  # how soon added partitions are read
            store="rocksdb://",
            datadir=str(folder),
            stream_buffer_maxsize=4,
            stream_wait_empty=False,
            table_standby_replicas=int(stateful),
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
            loop=asyncio.get_running_loop(),
        )
        self._app.owner = self

    def tables(self, topic: str, partitions: int, name: str = "journal") -> list[FaustTable]:
        """Declares a table whose changelog is `topic`, and returns its partitions."""
        changelog = self._app.topic(
            topic, partitions=partitions, key_serializer="raw", value_serializer="raw", acks=False
        )
        table = self._app.Table(
            name,
            partitions=partitions,
            changelog_topic=changelog,
            recovery_buffer_size=16,
            standby_buffer_size=1,
            options={"write_buffer_size": 16 * 2**20, "block_cache_size": 16 * 2**20},
        )
        return [FaustTable(table, topic, partition, self._folder) for partition in range(partitions)]

    async def run(self, take: Callable[[Fetch], Awaitable[None]]) -> None:
        """Runs until it fails. Faust would skip an event whose agent raised, but here the error is raised."""
        failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def agent(stream: Any) -> None:
            async for event in stream.events():
                try:
                    if not failure.done() and (fetch := self._fetch(event.message)):
                        await take(fetch)
                except Exception as error:
                    failure.set_exception(error)

        source = self._app.topic(*self.inputs, acks=False, key_serializer="raw", value_serializer="raw")
        self._app.agent(source, name="agent")(agent)
        self._app.finalize()
        watched = [failure, asyncio.ensure_future(self._app.start()), asyncio.ensure_future(self._watch_group())]
        while not self._app.crashed:  # asked first, since a crash makes the others fail for lack of the consumer
            for future in watched:
                if future.done():
                    future.result()  # raises if it has failed
            await asyncio.wait([failure], timeout=0.5)
        cause = self._app.crash_reason or RuntimeError("Faust has stopped")
        if isinstance(cause, ConsistencyError):
            raise DamagedFolder(self._folder, "it holds more of the journal than Kafka does")
        if type(cause) is Exception:  # RocksDB's, from Faust's own use of the table
            with table_errors(self._folder):
                raise cause
        raise cause

    async def stop(self) -> None:
        """Leaves the group, so that another worker need not wait for the session to time out."""
        self.stopped = True
        if self._app.consumer._thread._consumer:
            await self._in_thread(stop_consumer)

    @property
    def ready(self) -> bool:
        """Whether it has joined the group and restored its table. A standby is ready too."""
        has_joined = self._coordinator and self._coordinator.generation > 0
        return bool(has_joined and self._app.tables.recovery.completed.is_set() and not self._app.rebalancing)

    @property
    def _coordinator(self) -> Any:
        """The consumer's group coordinator, or None until the consumer has started."""
        consumer = self._app.consumer._thread._consumer
        return consumer._coordinator if consumer else None

    def seek(self, topic: str, partition: int, offset: int) -> None:
        """Asks the consumer's own thread to seek. Fetches from before the seek are dropped."""
        tp = TP(topic, partition)
        self.seeks_asked[tp] = _Seek(number=self._last_seek_number(tp) + 1, offset=offset)

    def pause(self, topic: str, partition: int, paused: bool) -> None:
        """Stops or resumes a partition's fetches. Faust's own pause would end with the next rebalance."""
        tp = TP(topic, partition)
        # The set is replaced, and never changed, since the consumer's thread reads it.
        self.paused = self.paused | {tp} if paused else self.paused - {tp}

    def assigned(self) -> tuple[set[int], set[int]]:
        """Returns the numbers of the partitions that this worker owns, and of those of which it is the standby."""
        owned = self._app.assignor.assigned_actives()
        standby = self._app.assignor.assigned_standbys()
        return {tp.partition for tp in owned}, {tp.partition for tp in standby}

    async def committed(self, topic: str, partition: int) -> int | None:
        topic_id = self.topic_ids.get(topic, "")
        return await self._in_thread(
            lambda consumer: committed_offset(consumer._coordinator, topic, partition, topic_id)
        )

    async def commit(self, topic: str, partition: int, offset: int) -> None:
        offsets = {TopicPartition(topic, partition): (offset, self.topic_ids.get(topic, ""))}
        await self._in_thread(lambda consumer: consumer.commit(offsets))

    async def _watch_group(self) -> None:
        while not self.stopped:
            if self._coordinator:
                await self._in_thread(check_group)
            await asyncio.sleep(_TICK_S / 2)

    def _last_seek_number(self, tp: TP) -> int:
        seek = self.seeks_asked.get(tp)
        return 0 if seek is None else seek.number

    def _fetch(self, message: Any) -> Fetch | None:
        """Returns the fetch that a message carries, or None if a seek has been asked for since it was fetched."""
        fetched: _Fetched = message.value
        if fetched.seeks != self._last_seek_number(message.tp):
            return None
        return Fetch(
            topic=message.topic,
            partition=message.partition,
            start=fetched.start,
            end=fetched.end,
            records=[_record(record) for record in fetched.records],
            generation=message.generation_id,
            more=fetched.more,
        )

    async def _in_thread(self, call: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
        thread = self._app.consumer._thread
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(thread._consumer), thread.thread_loop))


def _record(record: Any) -> Record:
    form = None
    for header in record.headers:
        if header in _FORMS:
            form = _FORMS[header]
            break
    return Record(offset=record.offset, stamp_ms=record.timestamp, value=record.value, form=form, key=record.key)


def _credentials(settings: KafkaSettings) -> Any:
    options = client_options(settings)
    context = options.get("ssl_context")
    if settings.uses_tokens:
        return faust.auth.OAuthCredentials(oauth_cb=options["sasl_oauth_token_provider"], ssl_context=context)
    if settings.protocol.startswith("SASL"):
        return faust.SASLCredentials(
            username=settings.sasl_username,
            password=settings.sasl_password,
            mechanism=settings.sasl_mechanism,
            ssl_context=context,
        )
    return faust.SSLCredentials(context) if context else None
