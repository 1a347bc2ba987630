"""The closed loop, embedded and in simulated time: decide, listen, join, reward, regroup, learn, compare."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from longplay.agents.embedded.pipeline import Pipeline, StartingState
from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.features.store.single import SingleLookUp
from longplay.schemas.columns import Ints
from longplay.schemas.records import Form, Marker, Record
from longplay.schemas.rollout import RampStep
from longplay.schemas.times import LAST_MS, period_end
from longplay.serving.challengers import Share
from longplay.serving.decide import Decision, decide
from longplay.serving.live_store import fill
from longplay.serving.rollouts import Arms
from longplay.simulation.traffic import START_MS, Events, Playing, Traffic
from longplay.simulation.worlds import Visits
from longplay.stages.processor import Output
from longplay.state.promotions import Promotion, RolloutInForce, Served, Split, in_force, served_outside_rollout
from longplay.validation.requests import validate_request

_MAX_VISITS_PER_STEP = 4096


class Step(NamedTuple):
    """One turn of the loop: the pipeline takes the events so far, and then a batch of visits is served."""

    visits: Visits
    chosen: Ints
    """For each visit, the place of the shown playlist among its candidates."""
    events: Events
    """The events that happened before these visits, and since the last."""
    outputs: list[Output]
    """What the pipeline made of those events, and of the stream ends up to the last of these visits."""


def feed_until(pipeline: Pipeline, start: int, events: Events, now_ms: int) -> list[Output]:
    """Sends the events to the pipeline from offset `start` on, and then moves its watermark to `now_ms`."""
    end = start + len(events)
    records = [
        Record(offset=offset, stamp_ms=now_ms, value=value, form=form)
        for offset, (form, value) in enumerate(events, start)
    ]
    marker = msgspec.json.encode(Marker(now_ms))
    records.append(Record(offset=end, stamp_ms=now_ms, value=marker, form=Form.MARKER))
    return list(pipeline.feed(start, end, records))


def servable_challengers(plan: Plan, in_effect: Mapping[str, Snapshot]) -> list[Share]:
    """Returns the challengers that need no snapshot, or have one. `in_effect` has each policy's snapshot."""
    return [
        Share(in_effect[name], share)
        for name, share in plan.settings.serve.challengers.items()
        if in_effect[name].number or not plan.policies[name].rule.needs_snapshots
    ]


class Loop:
    """A loop serves simulated traffic, and feeds the events to an embedded pipeline, whose snapshots it then serves.

    `live` is the policy that is served, beside the challengers. With None, choices are uniform and nothing is learned.
    """

    def __init__(self, plan: Plan, traffic: Traffic, live: str | None, start: StartingState | None = None) -> None:
        self._plan = plan
        self._traffic = traffic
        self._live = live
        self.pipeline = Pipeline(plan, start=start, counts_late=False) if live else None
        self._offset = 0
        self._snapshots = {name: [Snapshot.unlearned(name, policy.rule)] for name, policy in plan.policies.items()}
        """Each policy's snapshot in effect, followed by those that are not in effect yet."""
        if start:
            for snapshot, _ in start.snapshots:
                self._snapshots[snapshot.policy] = [snapshot]
        self._playing = Playing()
        self._promotions: list[Promotion] = []
        self._ramp_steps: list[RampStep] = []

    @property
    def rollout(self) -> RolloutInForce | None:
        return in_force(self._promotions, self._ramp_steps)

    def roll_out(self, policy: str, share: float, ramp: bool, salt: str) -> None:
        """Starts a rollout as `longplay promote` does, with `live` as the control."""
        assert self._live
        control = Served.unpromoted(self._plan, self._live)
        split = Split(id=salt, salt=salt, control=control, share=share, ramp=ramp)
        self._promotions = [
            Promotion(number=1, policy=policy, rule=self._plan.policies[policy].rule, snapshot=None, split=split)
        ]

    def run(self, impressions: int, span_ms: int, after_ms: int = 0) -> Iterator[Step]:
        """Serves so many visits over `span_ms`. `after_ms` is how old the world is already.

        The last step has no visits. It ends every play, and closes every window.
        """
        time_ms = self._traffic.times_ms(impressions, span_ms) + after_ms
        start = 0
        shown: Events = []
        fed_ahead: Events = []
        while start < impressions:
            now_ms = int(time_ms[start])
            ends = self._playing.ends_before(now_ms)
            events = shown + fed_ahead + ends
            outputs = self._feed(shown + ends, now_ms)
            self._drop_replaced_snapshots(now_ms)
            arms = self._arms()
            next_change = int(np.searchsorted(time_ms, self._next_change_ms(arms, now_ms)))
            stop = min(next_change, start + _MAX_VISITS_PER_STEP)
            age = (time_ms[start:stop] - START_MS) / (after_ms + span_ms)
            visits = self._traffic.visits(time_ms[start:stop], age)
            if self.pipeline:
                # A server has each play before it counts. So must these visits, which are served ahead of their time.
                fed_ahead = self._playing.ends_before(int(time_ms[stop - 1]))
                outputs += self._feed(fed_ahead, int(time_ms[stop - 1]))
            chosen, shown = self._serve(visits, arms)
            start = stop
            yield Step(visits=visits, chosen=chosen, events=events, outputs=outputs)
        yield self._last_step(shown, fed_ahead, last_visit_ms=int(time_ms[-1]))

    def _last_step(self, shown: Events, fed_ahead: Events, last_visit_ms: int) -> Step:
        no_rows = np.empty(0, np.int64)
        visits = self._traffic.visits(no_rows, np.empty(0))
        last_event_ms = max(last_visit_ms, self._playing.last_end_ms)
        closed_ms = last_event_ms + self._plan.settings.join.window + 1
        ends = self._playing.ends_before(closed_ms)
        outputs = self._feed(shown + ends, closed_ms)
        if self.pipeline:
            outputs.extend(self.pipeline.report())
        return Step(visits=visits, chosen=no_rows, events=shown + fed_ahead + ends, outputs=outputs)

    def _drop_replaced_snapshots(self, now_ms: int) -> None:
        for snapshots in self._snapshots.values():
            while len(snapshots) > 1 and snapshots[1].effective_ms <= now_ms:
                del snapshots[0]

    def _arms(self) -> Arms:
        if self._live is None:
            return Arms(Snapshot("uniform", Rule()))
        rollout = self.rollout
        served = served_outside_rollout(self._promotions, rollout)
        control = self._snapshots[served.policy if served else self._live][0]
        if rollout and rollout.assignment:
            treatment = self._snapshots[rollout.treatment.policy][0]
            return Arms(control, treatment, rollout.assignment)
        return Arms(control)

    def _challengers(self) -> list[Share]:
        if self._live is None:
            return []
        return servable_challengers(self._plan, {name: snapshots[0] for name, snapshots in self._snapshots.items()})

    def _next_change_ms(self, arms: Arms, now_ms: int) -> int:
        """Returns the time at which a served policy's next snapshot takes effect, or else when a window has passed."""
        if self._live is None:
            return LAST_MS
        every_ms, lag_ms = self._plan.schedule
        names = [each.policy for each in (arms.control, arms.treatment) if each]
        served = [self._plan.policies[name] for name in (*names, *self._plan.settings.serve.challengers)]
        cut_ms = min(period_end(now_ms - lag_ms, policy.snapshot_every or every_ms) for policy in served)
        return min(cut_ms + lag_ms, now_ms + self._plan.settings.join.window)

    def _serve(self, visits: Visits, arms: Arms) -> tuple[Ints, Events]:
        """Makes a decision for each visit, and starts its play. Returns the chosen places, and the impressions."""
        requests = self._traffic.requests(visits)
        decisions = [
            Decision(validate_request(request), time_ms)
            for request, time_ms in zip(requests, visits.time_ms.tolist(), strict=True)
        ]
        if self.pipeline:
            look_up = SingleLookUp(self.pipeline.feature_store)
            for decision in decisions:
                fill(decision, look_up, decision.time_ms)
        key = self.pipeline.key if self.pipeline else b""
        for arm_decisions, snapshot, assignment in arms.split(decisions):
            decide(arm_decisions, snapshot, key, assignment, self._challengers())
        items = [decision.served[0].item for decision in decisions]
        impression_ids = [f"{decision.request.id}-1" for decision in decisions]
        self._playing.start(self._traffic.stream_ends(visits, impression_ids, items))
        shown = [(Form.IMPRESSION, decision.impressions[0]) for decision in decisions]
        return self._traffic.places(visits, items), shown

    def _feed(self, events: Events, now_ms: int) -> list[Output]:
        """Sends the events to the pipeline, moves its watermark to `now_ms`, and keeps its snapshots and ramp steps."""
        if self.pipeline is None:
            return []
        outputs = feed_until(self.pipeline, self._offset, events, now_ms)
        self._offset += len(events)
        outputs += [learner.ramp(None) for learner in self.pipeline.learners.values()]
        for output in outputs:
            self._ramp_steps += output.ramp_steps
            for snapshot, _ in output.snapshots:
                self._snapshots[snapshot.policy].append(snapshot)
        return outputs
