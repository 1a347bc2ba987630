"""The closed loop, embedded and in simulated time: decide, listen, join, reward, regroup, learn, compare."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from longplay.agents.embedded.pipeline import Pipeline, StartingState
from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.schemas.columns import Ints
from longplay.schemas.records import Form, Marker, Record
from longplay.schemas.rollout import RampStep
from longplay.schemas.times import LAST_MS, period_end
from longplay.serving.decide import Decision, decide
from longplay.serving.rollouts import Arms
from longplay.simulation.traffic import START_MS, PendingEnd, Traffic
from longplay.simulation.worlds import Visits
from longplay.stages.processor import Output
from longplay.state.promotions import Promotion, RolloutInForce, Served, Split, in_force, served_outside_rollout
from longplay.validation.requests import validate_request

_SLICE = 4096


class Step(NamedTuple):
    visits: Visits
    chosen: Ints
    events: list[tuple[Form, bytes]]
    """The events that happened before these visits, and since the last."""
    outputs: list[Output]


class Loop:
    """`live` is the policy that is served. With None, choices are uniform and nothing is learned."""

    def __init__(self, plan: Plan, traffic: Traffic, live: str | None, start: StartingState | None = None) -> None:
        self._plan = plan
        self._traffic = traffic
        self._live = live
        self.pipeline = Pipeline(plan, start=start) if live else None
        self._offset = 0
        self._snapshots = {name: [Snapshot.unlearned(name, policy.rule)] for name, policy in plan.policies.items()}
        self._snapshots |= {snapshot.policy: [snapshot] for snapshot, _ in (start.snapshots if start else ())}
        self._playing: list[PendingEnd] = []
        self._promotions: list[Promotion] = []
        self._ramp_steps: list[RampStep] = []

    @property
    def rollout(self) -> RolloutInForce | None:
        return in_force(self._promotions, self._ramp_steps)

    def roll_out(self, policy: str, share: float, ramp: bool, salt: str) -> None:
        """As `longplay promote` does, with `live` as the control."""
        assert self._live
        control = Served.unpromoted(self._plan, self._live)
        split = Split(id=salt, salt=salt, control=control, share=share, ramp=ramp)
        self._promotions = [
            Promotion(number=1, policy=policy, rule=self._plan.policies[policy].rule, snapshot=None, split=split)
        ]

    def run(self, impressions: int, span_ms: int, after_ms: int = 0) -> Iterator[Step]:
        """`after_ms` is how old the world is already."""
        time_ms = self._traffic.times_ms(impressions, span_ms) + after_ms
        start = 0
        shown: list[tuple[Form, bytes]] = []
        while start < impressions:
            now_ms = int(time_ms[start])
            step = self._step(now_ms, shown)
            for snapshots in self._snapshots.values():
                while len(snapshots) > 1 and snapshots[1].effective_ms <= now_ms:
                    del snapshots[0]
            arms = self._arms()
            stop = min(int(np.searchsorted(time_ms, self._next_change_ms(arms, now_ms))), start + _SLICE)
            visits = self._traffic.visits(time_ms[start:stop], (time_ms[start:stop] - START_MS) / (after_ms + span_ms))
            chosen, shown = self._serve(visits, arms)
            start = stop
            yield Step(visits, chosen, *step)
        visits = self._traffic.visits(time_ms[:0], np.empty(0))
        last_ms = max([int(time_ms[-1]), *(end_ms for end_ms, _ in self._playing)])
        events, outputs = self._step(last_ms + self._plan.settings.join.window + 1, shown)
        yield Step(
            visits=visits,
            chosen=time_ms[:0],
            events=events,
            outputs=[*outputs, *(self.pipeline.report() if self.pipeline else ())],
        )

    def _arms(self) -> Arms:
        if self._live is None:
            return Arms(Snapshot("uniform", Rule()))
        served = served_outside_rollout(self._promotions, rollout := self.rollout)
        arms = Arms(self._snapshots[served.policy if served else self._live][0])
        if rollout and rollout.assignment:
            return Arms(arms.control, self._snapshots[rollout.treatment.policy][0], rollout.assignment)
        return arms

    def _next_change_ms(self, arms: Arms, now_ms: int) -> int:
        if self._live is None:
            return LAST_MS
        every_ms, lag_ms = self._plan.schedule
        served = [self._plan.policies[each.policy] for each in (arms.control, arms.treatment) if each]
        return min(period_end(now_ms - lag_ms, policy.snapshot_every or every_ms) for policy in served) + lag_ms

    def _serve(self, visits: Visits, arms: Arms) -> tuple[Ints, list[tuple[Form, bytes]]]:
        decisions = list(map(Decision, map(validate_request, self._traffic.requests(visits)), visits.time_ms.tolist()))
        for own, snapshot, assignment in arms.split(decisions):
            decide(own, snapshot, self.pipeline.key if self.pipeline else b"", assignment)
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
        start = self._offset
        self._offset = self._offset + len(events)
        records = [
            Record(offset=offset, stamp_ms=now_ms, value=value, form=form)
            for offset, (form, value) in enumerate(events, start)
        ]
        records.append(
            Record(offset=self._offset, stamp_ms=now_ms, value=msgspec.json.encode(Marker(now_ms)), form=Form.MARKER)
        )
        outputs = list(self.pipeline.feed(start, self._offset, records))
        outputs += [learner.ramp(None) for learner in self.pipeline.learners.values()]
        for output in outputs:
            self._ramp_steps += output.ramp_steps
            for snapshot, _ in output.snapshots:
                self._snapshots[snapshot.policy].append(snapshot)
        return events, outputs
