"""The intake agent: validates the input topics, and writes their events to the shards of `events`."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from longplay.agents.commit.offsets import GroupOffsets
from longplay.agents.commit.transport import Transport, raise_alert, resume_from
from longplay.agents.intake.probes import InputProbes
from longplay.config.agent_settings import AgentSettings
from longplay.config.plan import Plan
from longplay.decoding.reader import RecordReader, decoder_of
from longplay.monitor.kafka_alerts import registry_down, unread_path
from longplay.schemas.alerts import REGISTRY_DOWN, SHORT_OF_REPLICAS, UNREAD_PATH
from longplay.schemas.packed import Events, ForgetRequest, ShardOutcomes, Source
from longplay.schemas.packing import pack, unpack
from longplay.schemas.records import INPUT_FORMS, Fetch, Form, Record
from longplay.schemas.standing import Standing
from longplay.stages.intake.sharding import by_shard
from longplay.stages.intake.stage import IdleSource, IntakeStage
from longplay.state.model_registry import settings_record
from longplay.state.storage import Pair
from longplay.streams.namespace.topics import TopicMetadata, Topics
from longplay.streams.registry.schema_registry import RegistryDown, SchemaRegistry

log = logging.getLogger(__name__)

_QUIET_PACK_EVERY_S = 0.9
"""How often the watermarks of idle partitions are sent while others have traffic. Each has a fetch once a second."""
_IDLE_PACK_EVERY_S = 5.0
"""How often those watermarks are sent while all partitions are idle."""


class IntakeAgent:
    """The agent `intake`. It writes to `events` and commits later, so a crash repeats rows, which the join skips."""

    def __init__(self, plan: Plan, metadata: TopicMetadata, transport: Transport) -> None:
        self._settings = plan.settings
        self._topics = Topics(plan)
        self._inputs = self._topics.all_inputs
        self._metadata = metadata
        self._transport = transport
        self._own_settings = AgentSettings.of(plan, "intake")
        decoder = decoder_of(plan)
        self._unread = decoder.unread if isinstance(decoder, RecordReader) else []
        self._schemas = None
        if isinstance(decoder, RecordReader) and plan.settings.intake.registry_url:
            decoder.load_format()
            self._schemas = decoder, SchemaRegistry(plan.settings.intake)
        self._waiting_for_schemas: dict[Source, type[RegistryDown]] = {}
        self._intake = IntakeStage(plan.settings.join, decoder, plan.wanted_columns, plan.settings.shadow.sample)
        catalogue = self._topics.items, self._topics.users
        self._offsets = GroupOffsets(transport, plan.settings.intake.start, read_whole=catalogue)
        # A snapshot has only [learn] delay to reach the servers, and waits for the watermark.
        delay_s = plan.settings.learn.delay / 1000
        self._idle_pack_every_s = min(max(delay_s / 4, _QUIET_PACK_EVERY_S), _IDLE_PACK_EVERY_S)
        self._probes = InputProbes(self._topics, metadata, transport)
        self._packed_until: dict[Source, int] = {}
        """For each partition that this worker has, the offset below which all is in `events`."""
        self._has_traffic = False
        self._has_passed_on_requests = False
        self._advanced_s = -math.inf
        self._generation = -1

    async def take(self, fetch: Fetch) -> None:
        if fetch.generation != self._generation:
            await self._begin_generation(fetch.generation)
        partition = await self._offsets.of(fetch)
        start = await resume_from(self._transport, fetch, partition.next_offset)
        if start is None:
            return
        source = Source(
            input=self._inputs[fetch.topic],
            topic=fetch.topic,
            topic_id=self._metadata.ids[fetch.topic],
            partition=fetch.partition,
        )
        is_first_partition = source.input == 0 and source.partition == 0
        if is_first_partition and partition.committed_offset < 0 and not self._has_passed_on_requests:
            await self._pass_on_forget_requests()
        is_on_wall_clock = self._settings.join.clock == "wall"
        if is_on_wall_clock and self._packed_until.get(source) == fetch.end:
            await self._advance_idle_partitions()
        elif start < fetch.end or is_on_wall_clock:
            if not await self._pack(source, start, fetch):
                self._transport.seek(fetch.topic, fetch.partition, start)
                return
            partition.next_offset = fetch.end
        self._packed_until[source] = partition.next_offset
        await self._offsets.commit_if_due(fetch)

    async def _begin_generation(self, generation: int) -> None:
        """Forgets its partitions, since some may now be another worker's, and publishes the settings."""
        self._generation = generation
        self._probes.short_of_replicas.clear()
        self._waiting_for_schemas = {}
        self._packed_until = {}
        await self._transport.append(self._topics.models, [settings_record(self._own_settings)])

    async def _pack(self, source: Source, start: int, fetch: Fetch) -> bool:
        """Validates a fetch's records from `start` on, and writes them to `events`.

        Returns False if the broker or the schema registry does not answer.
        """
        records = [record for record in fetch.records if record.offset >= start]
        if not await self._probes.renew([source], fresh=any(record.form is Form.MARKER for record in records)):
            return False
        probe = await self._probes.of(source)
        if not await self._has_schemas(source, records):
            return False
        await self._write(lambda: self._intake.pack(source, start, fetch.end, records, probe))
        self._has_traffic = True
        messages = []
        for unread in self._unread:
            messages += unread.take_messages()
        if messages:
            alert = unread_path(source, " ".join(messages), self._probes.clock.now_ms())
            await raise_alert(self._transport, self._topics.public["alerts"], alert)
        return True

    async def _advance_idle_partitions(self) -> None:
        """Sends the watermarks of idle partitions, which on the wall clock must still move. One pack has them all."""
        every_s = _QUIET_PACK_EVERY_S if self._has_traffic else self._idle_pack_every_s
        if self._transport.seconds() - self._advanced_s < every_s:
            return
        if not await self._probes.renew(self._packed_until):
            return
        idle = [IdleSource(source, end, await self._probes.of(source)) for source, end in self._packed_until.items()]
        await self._write(lambda: [self._intake.pack_idle(idle)])
        self._advanced_s = self._transport.seconds()
        self._has_traffic = False

    async def _write(self, make_packs: Callable[[], Iterable[Events]]) -> None:
        """Makes the packs off the event loop, and writes each shard's part. The write also sets the broker's time."""

        def by_partition() -> dict[int, list[Pair]]:
            packs: dict[int, list[Pair]] = defaultdict(list)
            for events in make_packs():
                for shard, part in enumerate(by_shard(events, self._metadata.shards)):
                    packs[shard].append((None, pack(part)))
            return packs

        sent = await self._transport.scatter(self._topics.events, await self._transport.compute(by_partition))
        self._probes.clock.set(min(each.stamp_ms for each in sent))

    async def _pass_on_forget_requests(self) -> None:
        """Copies the stored requests to forget users to the outcomes of shard 0.

        It is called before the first pack of an input, which may name users whom another namespace has forgotten.
        """
        self._has_passed_on_requests = True
        topic = self._topics.forgotten
        if topic not in self._metadata.ids:
            return
        earliest, end = await self._transport.bounds(topic, 0)
        async for records in self._transport.read(topic, earliest, end):
            for offset, _, value in records:
                request = unpack(value, ForgetRequest, f"Offset {offset} of {topic}")
                record = pack(ShardOutcomes.asking(request.under(self._settings.join.window)))
                await self._transport.append(self._topics.outcomes(0), [(None, record)])

    async def finish(self) -> None:
        await self._offsets.commit_all()

    def standing(self) -> Standing:
        return Standing(
            {
                SHORT_OF_REPLICAS: bool(self._probes.short_of_replicas),
                REGISTRY_DOWN: bool(self._waiting_for_schemas),
                UNREAD_PATH: any(each.standing for each in self._unread),
            }
        )

    async def _has_schemas(self, source: Source, records: list[Record]) -> bool:
        """Fetches the schemas that are new to it, and returns False if the registry does not answer.

        Until it answers, the partition waits, and so does its watermark.
        """
        if self._schemas is None:
            return True
        reader, registry = self._schemas
        form = INPUT_FORMS[source.input]
        if reader.lacks(records, form):
            try:
                await self._transport.compute(lambda: registry.supply(reader, records, source.topic, form))
            except RegistryDown as problem:
                if type(problem) not in self._waiting_for_schemas.values():
                    alert = registry_down(str(problem), self._transport.now_ms())
                    await raise_alert(self._transport, self._topics.public["alerts"], alert)
                self._waiting_for_schemas[source] = type(problem)
                return False
        if records:  # an empty fetch may come before the one that was asked for again
            if self._waiting_for_schemas.keys() == {source}:
                log.info("The schema registry answers again.")
            self._waiting_for_schemas.pop(source, None)
        return True
