"""The intake agent: from the input topics to the shards of the `events` log."""

import logging
import math
from collections import defaultdict

from longplay.agents.offsets import GroupOffsets
from longplay.agents.transport import Transport, raise_alert, resume_from
from longplay.config.plan import Plan
from longplay.monitor.input_alerts import registry_down, short_of_replicas, unread_path
from longplay.schemas.packed import Source
from longplay.schemas.packing import pack
from longplay.schemas.records import Fetch, Form, Record
from longplay.schemas.results import AlertKind
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.reader import RecordReader, decoder_of
from longplay.stages.intake.sharding import by_shard
from longplay.stages.intake.stage import INPUT_FORMS, IntakeStage, Probe
from longplay.state.storage import Pair
from longplay.streams.schema_registry import RegistryDown, SchemaRegistry
from longplay.streams.topics import TopicMetadata, Topics

log = logging.getLogger(__name__)

_PROBE_EVERY_S = 0.5


class IntakeAgent:
    """Writes to `events`, and commits later. A crash between the two repeats rows, which the join skips."""

    def __init__(self, plan: Plan, metadata: TopicMetadata, transport: Transport) -> None:
        self._settings, self._topics = plan.settings, Topics(plan)
        self._metadata, self._transport = metadata, transport
        decoder = decoder_of(plan)
        self._unread = decoder.unread if isinstance(decoder, RecordReader) else []
        self._schemas = None
        if isinstance(decoder, RecordReader) and plan.settings.intake.registry_url:
            decoder.load_format()
            self._schemas = decoder, SchemaRegistry(plan.settings.intake)
        self._waiting_for_schemas: dict[Source, type[RegistryDown]] = {}
        self._intake = IntakeStage(plan.settings.join, decoder, plan.raw_features, plan.settings.shadow.sample)
        self._offsets = GroupOffsets(transport, plan.settings.intake.start)
        self._broker_now_ms = self._probed_now_ms = NEVER_MS
        self._ends: list[list[int]] = []
        self._probed_s = -math.inf
        self._short_of_replicas: set[Source] = set()
        self._generation = -1

    async def take(self, fetch: Fetch) -> None:
        if fetch.generation != self._generation:  # some partitions may now be another worker's
            self._generation, self._short_of_replicas, self._waiting_for_schemas = fetch.generation, set(), {}
        partition = await self._offsets.of(fetch)
        start = await resume_from(self._transport, fetch, partition.next_offset)
        if start is None:
            return
        # On the wall clock even an empty pack matters: it moves the watermark, and its ack has the broker's time.
        if start < fetch.end or self._settings.join.clock == "wall":
            number, topic_id = self._topics.inputs.index(fetch.topic), self._metadata.ids[fetch.topic]
            source = Source(number, fetch.topic, topic_id, fetch.partition)
            records = [record for record in fetch.records if record.offset >= start]
            probe = await self._probe(source, fresh=any(record.form is Form.MARKER for record in records))
            if probe is None or not await self._has_schemas(source, records):
                self._transport.seek(fetch.topic, fetch.partition, start)
                return

            def packed() -> dict[int, list[Pair]]:
                packs: dict[int, list[Pair]] = defaultdict(list)
                for events in self._intake.pack(source, start, fetch.end, records, probe):
                    for shard, part in enumerate(by_shard(events, self._metadata.shards)):
                        packs[shard].append((None, pack(part)))
                return packs

            sent = await self._transport.scatter(self._topics.events, await self._transport.compute(packed))
            self._broker_now_ms, partition.next_offset = min(each.stamp_ms for each in sent), fetch.end
            if messages := [message for each in self._unread for message in each.take_messages()]:
                alert = unread_path(source, " ".join(messages), self._broker_now_ms)
                await raise_alert(self._transport, self._topics.public["alerts"], alert)
        await self._offsets.commit_if_due(fetch)

    async def finish(self) -> None:
        await self._offsets.commit_all()

    def standing(self) -> dict[AlertKind, bool]:
        return {
            "short_of_replicas": bool(self._short_of_replicas),
            "registry_down": bool(self._waiting_for_schemas),
            "unread_path": any(each.standing for each in self._unread),
        }

    async def _has_schemas(self, source: Source, records: list[Record]) -> bool:
        """Fetches those that are new. Until the registry answers, the partition waits, and so does its watermark."""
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

    async def _probe(self, source: Source, fresh: bool) -> Probe | None:
        """A marker needs `fresh` counts: a partition that was added before it was written must hold the watermark."""
        unknown = not self._ends or source.partition >= len(self._ends[source.input])
        if fresh or unknown or self._transport.seconds() - self._probed_s >= _PROBE_EVERY_S:
            now_ms, ends = self._broker_now_ms, await self._transport.probe(self._topics.inputs)
            if ends is None or source.partition >= len(ends[source.input]):
                return None
            self._probed_now_ms, self._ends, self._probed_s = now_ms, ends, self._transport.seconds()
        counts, ids = tuple(map(len, self._ends)), tuple(self._metadata.ids[topic] for topic in self._topics.inputs)
        # Until the broker has told its time, there is no watermark to hold.
        held = (
            self._settings.join.clock == "wall"
            and self._probed_now_ms > NEVER_MS
            and await self._is_short_of_replicas(source)
        )
        return Probe(self._probed_now_ms, counts, None if held else self._ends[source.input][source.partition], ids)

    async def _is_short_of_replicas(self, source: Source) -> bool:
        """Its leader then takes the records of producers with acks=1, and shows them to nobody."""
        in_sync, replicas = self._transport.replicas(source.topic, source.partition)
        needed = min(self._metadata.min_in_sync[source.topic], replicas)
        if in_sync < needed and source not in self._short_of_replicas:
            self._short_of_replicas.add(source)
            alert = short_of_replicas(source, in_sync, needed, self._broker_now_ms)
            await raise_alert(self._transport, self._topics.public["alerts"], alert)
        elif in_sync >= needed and source in self._short_of_replicas:
            self._short_of_replicas.remove(source)
            log.info("%s, partition %d, has enough in-sync replicas again.", source.topic, source.partition)
        return in_sync < needed
