"""Asks the broker for what intake needs before it may advance a watermark: the time, and where each input ends.

The time is taken first, so whatever lies past those ends was written after it. A probe also gets the partition counts,
and the topics' ids, which show a topic that was made again. A probe that fails advances nothing.
"""

import logging
import math
from collections.abc import Collection

from longplay.agents.commit.transport import Transport, raise_alert
from longplay.monitor.kafka_alerts import short_of_replicas
from longplay.schemas.packed import Source
from longplay.schemas.records import CATALOGUE_INPUTS, INPUT_FORMS
from longplay.schemas.times import NEVER_MS
from longplay.stages.intake.stage import Probe
from longplay.streams.namespace.topics import TopicMetadata, Topics

log = logging.getLogger(__name__)

_PROBE_EVERY_S = 0.5
_LONGEST_EXTRAPOLATION_S = 10.0


class BrokerClock:
    """The broker's time, as the last write gave it.

    For some seconds after a write it runs on, by the slower of this machine's two clocks.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._stamp_ms = NEVER_MS
        self._set_at_ms = 0
        self._set_at_s = 0.0

    def set(self, stamp_ms: int) -> None:
        self._stamp_ms = stamp_ms
        self._set_at_ms = self._transport.now_ms()
        self._set_at_s = self._transport.seconds()

    def now_ms(self) -> int:
        """Returns the broker's time, or NEVER_MS before the first write."""
        if self._stamp_ms == NEVER_MS:
            return NEVER_MS
        passed_s = min(self._transport.seconds() - self._set_at_s, _LONGEST_EXTRAPOLATION_S)
        passed_ms = min(self._transport.now_ms() - self._set_at_ms, int(1000 * passed_s))
        return self._stamp_ms + max(passed_ms, 0)


class InputProbes:
    """The broker's last answer about the input topics, which all of a worker's partitions share."""

    def __init__(self, topics: Topics, metadata: TopicMetadata, transport: Transport) -> None:
        self._topics = topics
        self._inputs = topics.all_inputs
        self._metadata = metadata
        self._transport = transport
        self.clock = BrokerClock(transport)
        self.short_of_replicas: set[Source] = set()
        self._now_ms = NEVER_MS
        self._ends: list[list[int]] = []
        """Each partition's end offset, by the number of its input. The second has none if both kinds share a topic."""
        self._asked_s = -math.inf

    async def renew(self, sources: Collection[Source], fresh: bool = False) -> bool:
        """Asks the broker, unless the last answer is recent and has all these. Returns False if it does not answer.

        A marker needs `fresh` counts: a partition that was added before it was written must hold the watermark.
        """
        # An answer's age counts from the question. A process may be paused in between, while a topic is made again.
        asked_s = self._transport.seconds()
        if not fresh and asked_s - self._asked_s < _PROBE_EVERY_S and _has_all(self._ends, sources):
            return True
        now_ms = self.clock.now_ms()
        answer = await self._transport.probe(list(self._inputs))
        if answer is None:
            return False
        by_input = dict(zip(self._inputs.values(), answer, strict=True))
        ends = [by_input.get(number, []) for number in range(len(INPUT_FORMS))]
        if not _has_all(ends, sources):
            return False
        self._now_ms = now_ms
        self._ends = ends
        self._asked_s = asked_s
        return True

    async def of(self, source: Source) -> Probe:
        """Returns what the last answer says of one partition. Call `renew` first."""
        # Until the broker has told its time, there is no watermark to hold.
        is_held = (
            self._topics.plan.settings.join.clock == "wall"
            and self._now_ms > NEVER_MS
            and await self._is_short_of_replicas(source)
        )
        ids = {number: self._metadata.ids[topic] for topic, number in self._inputs.items()}
        return Probe(
            now_ms=self._now_ms,
            partitions=tuple(_counted_partitions(number, ends) for number, ends in enumerate(self._ends)),
            end_offset=None if is_held else self._ends[source.input][source.partition],
            topic_ids=tuple(ids.get(number, "") for number in range(len(INPUT_FORMS))),
        )

    async def _is_short_of_replicas(self, source: Source) -> bool:
        """Returns whether a partition has too few in-sync replicas, and raises an alert when that begins.

        Its leader then takes the records of producers with acks=1, and shows them to nobody.
        """
        in_sync, replicas = self._transport.replicas(source.topic, source.partition)
        needed = min(self._metadata.min_in_sync[source.topic], replicas)
        if in_sync < needed and source not in self.short_of_replicas:
            self.short_of_replicas.add(source)
            alert = short_of_replicas(source, in_sync, needed, self.clock.now_ms())
            await raise_alert(self._transport, self._topics.public["alerts"], alert)
        elif in_sync >= needed and source in self.short_of_replicas:
            self.short_of_replicas.remove(source)
            log.info("%s, partition %d, has enough in-sync replicas again.", source.topic, source.partition)
        return in_sync < needed


def _counted_partitions(input: int, ends: list[int]) -> int:
    """Returns how many of an input's partitions hold back the join. An unused catalogue does not, and needs no marker.

    Whatever is written to it later comes after every watermark that goes with this count.
    """
    return 0 if input in CATALOGUE_INPUTS and not any(ends) else len(ends)


def _has_all(ends: list[list[int]], sources: Collection[Source]) -> bool:
    return all(source.partition < len(ends[source.input]) for source in sources)
