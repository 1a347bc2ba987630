"""The closed loop, embedded and in simulated time: decide, listen, join, reward, regroup, learn, compare."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from longplay.agents.embedded import Pipeline
from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.schemas.columns import Ints
from longplay.schemas.records import Form, Marker, Record
from longplay.schemas.times import LAST_MS, period_end
from longplay.serving.decide import Decision, decide
from longplay.simulation.traffic import START_MS, PendingEnd, Traffic
from longplay.simulation.worlds import Visits
from longplay.stages.intake.validation import Validator
from longplay.stages.processor import Output

_SLICE = 4096


class Step(NamedTuple):
    visits: Visits
    chosen: Ints
    events: list[tuple[Form, bytes]]
    """The events that happened before these visits, and since the last."""
    outputs: list[Output]


class Loop:
    """`live` is the policy that is served. With None, choices are uniform and nothing is learned."""

    def __init__(self, plan: Plan, traffic: Traffic, live: str | None) -> None:
        self._plan, self._traffic, self._live = plan, traffic, live
        self.pipeline = Pipeline(plan) if live else None
        self._validator, self._offset = Validator(plan.settings.join.window), 0
        self._snapshots = [Snapshot.unlearned(live, plan.policies[live].rule) if live else Snapshot("uniform", Rule())]
        self._playing: list[PendingEnd] = []

    def run(self, impressions: int, span_ms: int) -> Iterator[Step]:
        time_ms, start = self._traffic.times_ms(impressions, span_ms), 0
        shown: list[tuple[Form, bytes]] = []
        while start < impressions:
            now_ms = int(time_ms[start])
            step = self._step(now_ms, shown)
            while len(self._snapshots) > 1 and self._snapshots[1].effective_ms <= now_ms:
                del self._snapshots[0]
            stop = min(int(np.searchsorted(time_ms, self._next_change_ms(now_ms))), start + _SLICE)
            visits = self._traffic.visits(time_ms[start:stop], (time_ms[start:stop] - START_MS) / span_ms)
            chosen, shown = self._serve(visits)
            start = stop
            yield Step(visits, chosen, *step)
        visits = self._traffic.visits(time_ms[:0], np.empty(0))
        last_ms = max([int(time_ms[-1]), *(end_ms for end_ms, _ in self._playing)])
        events, outputs = self._step(last_ms + self._plan.settings.join.window + 1, shown)
        yield Step(visits, time_ms[:0], events, [*outputs, *(self.pipeline.report() if self.pipeline else ())])

    def _next_change_ms(self, now_ms: int) -> int:
        if self._live is None:
            return LAST_MS
        every_ms, lag_ms = self._plan.schedule
        return period_end(now_ms - lag_ms, self._plan.policies[self._live].snapshot_every or every_ms) + lag_ms

    def _serve(self, visits: Visits) -> tuple[Ints, list[tuple[Form, bytes]]]:
        decisions = list(
            map(Decision, map(self._validator.request, self._traffic.requests(visits)), visits.time_ms.tolist())
        )
        decide(decisions, self._snapshots[0], self.pipeline.key if self.pipeline else b"")
        items = [decision.served[0].item for decision in decisions]
        for end in self._traffic.stream_ends(visits, [f"{decision.request.id}-1" for decision in decisions], items):
            heapq.heappush(self._playing, end)
        return self._traffic.places(visits, items), [(Form.IMPRESSION, each.impressions[0]) for each in decisions]

    def _step(self, now_ms: int, events: list[tuple[Form, bytes]]) -> tuple[list[tuple[Form, bytes]], list[Output]]:
        """Send all that has happened before `now_ms`, and move the watermark there."""
        while self._playing and self._playing[0].time_ms < now_ms:
            events.append((Form.STREAM_END, heapq.heappop(self._playing).value))
        if self.pipeline is None:
            return events, []
        start, self._offset = self._offset, self._offset + len(events)
        records = [Record(offset, now_ms, value, form) for offset, (form, value) in enumerate(events, start)]
        records.append(Record(self._offset, now_ms, msgspec.json.encode(Marker(now_ms)), Form.MARKER))
        outputs = list(self.pipeline.feed(start, self._offset, records))
        self._snapshots += [each for output in outputs for each, _ in output.snapshots if each.policy == self._live]
        return events, outputs
