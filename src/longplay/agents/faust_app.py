"""A Faust app that hands one agent its fetches. Every use of Faust's and aiokafka's internals is in this file.

Faust spends some 200 µs on an event, and drops records that it had fetched when the group
rebalances. So a partition's whole fetch travels as one event, with the consumer's position before
and after it. An agent can then tell a dropped fetch from offsets that were never used, such as
those of an aborted transaction.
"""

import asyncio
import dataclasses
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import faust
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition, errors
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.offset import OffsetRequest
from faust.exceptions import ConsistencyError
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from longplay.config.settings import KafkaSettings
from longplay.schemas.records import FORM_HEADER, Fetch, Form, Record
from longplay.state.rocksdb import DamagedFolder, purge_table, table_errors, table_keys
from longplay.state.storage import Stored
from longplay.streams.connection import client_options, stop_consumer
from longplay.streams.topics import TOMBSTONES_S

T = TypeVar("T")

_TICK_S = 1.0
_DEBUGGING_REPLICA, _LATEST = -2, -1
_FORMS = {(FORM_HEADER, form.value): form for form in Form}
_CARRIER = ConsumerRecord("", 0, 2**62, 0, 0, None, None, None, 0, 0, ())
"""What carries a fetch through Faust. Its offset is one that Faust never drops as already read."""


@dataclasses.dataclass
class _Fetched:
    start: int
    end: int
    records: list[Any]
    seeks: int
    """How many seeks of its partition had been done."""
    more: bool


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    app: Any

    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        consumer = super()._create_worker_consumer(transport)
        consumer._isolation_level = "read_committed"
        consumer._fetch_max_wait_ms = 250  # a seek waits for the fetch that is under way
        if self.app.owner.large_fetches:
            consumer._fetch_min_bytes, consumer._max_partition_fetch_bytes = 2**20, 4 * 2**20
        return consumer

    async def _fetch_records(
        self, consumer: Any, active_partitions: Any, timeout: float | None = None, max_records: int | None = None
    ) -> Any:
        owner: FaustApp = self.app.owner
        subscriptions, active = consumer._subscription, set(active_partitions)  # the main thread changes Faust's set
        active -= owner.paused
        if owner.stopped or not active or subscriptions.reassignment_in_progress or not self.consumer.flow_active:
            await asyncio.sleep(0.05)
            return {}
        assignment = subscriptions.subscription and subscriptions.subscription.assignment
        states = {
            tp: state
            for tp in active
            if tp.topic in owner.inputs and assignment and (state := assignment.state_value(tp))
        }
        for tp in states.keys() & list(owner.wanted):
            seeks, offset = owner.wanted[tp]
            if owner.sought.get(tp) != seeks:
                consumer.seek(TopicPartition(*tp), offset)
                owner.sought[tp] = seeks

        # With no timeout this never yields to the loop, so nothing else can move a position in between.
        starts = {tp: state.position for tp, state in states.items() if state.has_valid_position}
        fetched = dict(await super()._fetch_records(consumer, active, 0, max_records))
        now = time.monotonic()
        for tp, start in starts.items():
            end, records = states[tp].position, fetched.pop(tp, [])
            if end != start or now - owner.ticked_s.get(tp, 0) >= _TICK_S:
                owner.ticked_s[tp] = now
                value = _Fetched(start, end, records, owner.sought.get(tp, 0), end < (states[tp].highwater or 0))
                fetched[tp] = [dataclasses.replace(_CARRIER, topic=tp.topic, partition=tp.partition, value=value)]
        if not fetched:
            waiter = consumer._fetcher._create_fetch_waiter()
            await asyncio.wait([waiter], timeout=_TICK_S / 5)
            waiter.cancel()
        return fetched


class _Consumer(driver.Consumer):
    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would report the agents as stuck, since they do not acknowledge events to it."""


class _FaustTransport(driver.Transport):
    Consumer = _Consumer


class _App(faust.App):
    owner: "FaustApp"

    def _new_transport(self) -> _FaustTransport:
        return _FaustTransport(self.conf.broker_consumer, self)


class FaustTable:
    """One partition of a Faust table in RocksDB, which Faust restores from its changelog and keeps warm on a standby.

    `table[key] = value` would write RocksDB before Kafka, so the checkpoint log writes Kafka itself.
    """

    def __init__(self, table: Any, topic: str, partition: int, folder: Path) -> None:
        self._table, self._tp, self._folder = table, TP(topic, partition), folder
        self._path: Path = table.data.partition_path(partition)
        # After so long it may have missed tombstones, and would keep what they delete.
        if time.time() - max((file.stat().st_mtime for file in self._path.glob("*")), default=0) > TOMBSTONES_S:
            shutil.rmtree(self._path, ignore_errors=True)
        if self._path.exists():
            iter(self)  # reads every block, so that damage is found before Faust meets it

    def delete(self) -> None:
        """Only for a partition of which this worker is neither the owner nor the standby."""
        if (opened := self._table.data._dbs.pop(self._tp.partition, None)) is not None:
            with table_errors(self._folder):
                opened.close()
        shutil.rmtree(self._path, ignore_errors=True)

    def purge(self) -> None:
        if (opened := self._table.data._dbs.get(self._tp.partition)) is not None:
            purge_table(opened, self._folder)

    def next_offset(self) -> int:
        with table_errors(self._folder):
            applied: int | None = self._table.persisted_offset(self._tp)
        return 0 if applied is None else applied + 1

    def apply(self, records: Sequence[Stored], next_offset: int) -> None:
        messages = [
            SimpleNamespace(tp=self._tp, partition=self._tp.partition, offset=next_offset - 1, key=key, value=value)
            for _, key, value in records
        ]
        with table_errors(self._folder):
            self._table.apply_changelog_batch([SimpleNamespace(message=message) for message in messages])
            self._table.data.set_persisted_offset(self._tp, next_offset - 1)

    def get(self, key: bytes) -> bytes | None:
        with table_errors(self._folder):
            value: bytes | None = self._table.data._db_for_partition(self._tp.partition).get(key)
        return value

    def __iter__(self) -> Iterator[bytes]:
        with table_errors(self._folder):
            keys = table_keys(self._table.data._db_for_partition(self._tp.partition))
        return (key for key in keys if key != self._table.data.offset_key)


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
        self.inputs, self.stopped, self._folder, self.large_fetches = inputs, False, folder, large_fetches
        self.paused: frozenset[Any] = frozenset()
        self.wanted: dict[Any, tuple[int, int]] = {}
        """By partition, the number and the offset of the last seek that was asked for."""
        self.sought: dict[Any, int] = {}
        self.ticked_s: dict[Any, float] = {}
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
            broker_max_poll_interval=3600,  # the join waits for a regrouping that is late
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
        outcomes = failure, asyncio.ensure_future(self._app.start()), asyncio.ensure_future(self._watch_group())
        while not self._app.crashed:  # asked first, since a crash makes the others fail for lack of the consumer
            for outcome in outcomes:
                if outcome.done():
                    outcome.result()
            await asyncio.wait([failure], timeout=0.5)
        cause = self._app.crash_reason or RuntimeError("Faust has stopped")
        if isinstance(cause, ConsistencyError):
            raise DamagedFolder(self._folder, "it holds more of the journal than Kafka does")
        if type(cause) is Exception:  # RocksDB's, from Faust's own use of the table
            with table_errors(self._folder):
                raise cause
        raise cause

    async def stop(self) -> None:
        """Leave the group, so that another worker need not wait for the session to time out."""
        self.stopped = True
        if self._app.consumer._thread._consumer:
            await self._in_thread(stop_consumer)

    @property
    def ready(self) -> bool:
        """Whether it has joined the group and restored its table. A standby is ready too."""
        member = self._coordinator and self._coordinator.generation > 0
        return bool(member and self._app.tables.recovery.completed.is_set() and not self._app.rebalancing)

    @property
    def _coordinator(self) -> Any:
        """None until the consumer has started."""
        consumer = self._app.consumer._thread._consumer
        return consumer and consumer._coordinator

    def seek(self, topic: str, partition: int, offset: int) -> None:
        """Asks the consumer's own thread to seek. Fetches from before the seek are dropped."""
        tp = TP(topic, partition)
        self.wanted[tp] = self.wanted.get(tp, (0, 0))[0] + 1, offset

    def pause(self, topic: str, partition: int, paused: bool) -> None:
        """Faust's own pause would end with the next rebalance."""
        if paused != ((tp := TP(topic, partition)) in self.paused):
            self.paused ^= {tp}

    def assigned(self) -> tuple[set[int], set[int]]:
        """The numbers of the partitions that this worker owns, and of those of which it is the standby."""
        owned, standby = self._app.assignor.assigned_actives(), self._app.assignor.assigned_standbys()
        return {tp.partition for tp in owned}, {tp.partition for tp in standby}

    async def committed(self, topic: str, partition: int) -> int | None:
        return await self._in_thread(lambda consumer: _committed(consumer._coordinator, topic, partition))

    async def commit(self, topic: str, partition: int, offset: int) -> None:
        await self._in_thread(lambda consumer: consumer.commit({TopicPartition(topic, partition): offset}))

    async def _watch_group(self) -> None:
        while not self.stopped:
            if self._coordinator:
                await self._in_thread(_check_group)
            await asyncio.sleep(_TICK_S / 2)

    def _fetch(self, message: Any) -> Fetch | None:
        """None if a seek has been asked for since it was fetched."""
        fetched: _Fetched = message.value
        if fetched.seeks != self.wanted.get(message.tp, (0, 0))[0]:
            return None
        records = [_record(record) for record in fetched.records]
        offsets = fetched.start, fetched.end
        return Fetch(message.topic, message.partition, *offsets, records, message.generation_id, fetched.more)

    async def _in_thread(self, call: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
        thread = self._app.consumer._thread
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call(thread._consumer), thread.thread_loop))


async def _check_group(consumer: Any) -> None:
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


async def _committed(coordinator: Any, topic: str, partition: int) -> int | None:
    """aiokafka overlooks an error of the whole answer, and so reports no offset while the coordinator moves."""
    while True:
        await coordinator.ensure_coordinator_known()
        try:
            answer = await coordinator._send_req(OffsetFetchRequest(coordinator.group_id, [(topic, [partition])]))
            rows = [row for _, partitions in answer.topics for row in partitions]
            if code := answer.error_code or next(code for *_, code in rows):
                raise errors.for_code(code)(coordinator.group_id)
            [(_, offset, _, _)] = rows
            return None if offset < 0 else int(offset)
        except errors.KafkaError as error:
            if not (error.retriable or _coordinator_is_moving(error)):
                raise
            coordinator.coordinator_dead()
            await asyncio.sleep(_TICK_S / 10)


def _coordinator_is_moving(error: Exception) -> bool:
    """By its text, since aiokafka wraps these in a bare error wherever it does not expect them."""
    return re.search("LoadInProgress|NotCoordinator|CoordinatorNotAvailable", repr(error)) is not None


async def log_end_offsets(consumer: AIOKafkaConsumer, tps: Sequence[TopicPartition]) -> dict[TopicPartition, int]:
    """Where the leaders' logs end. A consumer is only told the high watermark, which a stalled follower holds back.

    Kafka's protocol has a replica id for asking this. A broker that does not know it gives the high watermark, or -1.
    """
    client, ends = consumer._client, dict.fromkeys(tps, -1)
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


def mend_sequence_numbers(producer: AIOKafkaProducer) -> None:
    """After 2³¹ records to a partition an idempotent producer must go on from 0. aiokafka goes on from -2³¹."""
    manager = producer._txn_manager

    def increment(tp: TopicPartition, count: int) -> None:
        manager._sequence_numbers[tp] = (manager._sequence_numbers[tp] + count) % 2**31

    manager.increment_sequence_number = increment


def _record(record: Any) -> Record:
    form = next(filter(None, map(_FORMS.get, record.headers)), None) if record.headers else None
    return Record(record.offset, record.timestamp, record.value, form)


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
