"""The closed loop, embedded and in simulated time: decide, listen, join, reward, regroup, learn, compare."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longplay.agents.embedded.pipeline import StartingState
from longplay.bandit.exploration import Rule
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.features.store.single import SingleLookUp
from longplay.schemas.columns import Ints
from longplay.schemas.records import Form
from longplay.schemas.rollout import RampStep
from longplay.schemas.times import LAST_MS, period_end
from longplay.serving.decide import Decision, decide
from longplay.serving.live_store import fill
from longplay.serving.rollouts import Arms
from longplay.simulation.followed_pipeline import FollowedPipeline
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


class Loop:
    """A loop serves simulated traffic, and feeds the events to an embedded pipeline, whose snapshots it then serves.

    `live` is the policy that is served, beside the challengers. With None, choices are uniform and nothing is learned.
    """

    def __init__(self, plan: Plan, traffic: Traffic, live: str | None, start: StartingState | None = None) -> None:
        self._plan = plan
        self._traffic = traffic
        self._live = live
        self._followed = FollowedPipeline(plan, start) if live else None
        self.pipeline = self._followed.pipeline if self._followed else None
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
            arms = self._arms_at(now_ms)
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

    def _arms_at(self, now_ms: int) -> Arms:
        if self._live is None or self._followed is None:
            return Arms(Snapshot("uniform", Rule()))
        self._followed.advance(now_ms)
        rollout = self.rollout
        served = served_outside_rollout(self._promotions, rollout)
        control = self._followed.in_effect(served.policy if served else self._live)
        if rollout and rollout.assignment:
            treatment = self._followed.in_effect(rollout.treatment.policy)
            return Arms(control, treatment, rollout.assignment)
        return Arms(control)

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
        challengers = self._followed.challengers() if self._followed else []
        for arm_decisions, snapshot, assignment in arms.split(decisions):
            decide(arm_decisions, snapshot, key, assignment, challengers)
        items = [decision.served[0].item for decision in decisions]
        impression_ids = [f"{decision.request.id}-1" for decision in decisions]
        self._playing.start(self._traffic.stream_ends(visits, impression_ids, items))
        shown = [(Form.IMPRESSION, decision.impressions[0]) for decision in decisions]
        return self._traffic.places(visits, items), shown

    def _feed(self, events: Events, now_ms: int) -> list[Output]:
        """Sends the events to the pipeline, moves its watermark to `now_ms`, and keeps the steps of its ramps."""
        if self._followed is None:
            return []
        outputs = self._followed.feed(events, now_ms)
        outputs += [learner.ramp(None) for learner in self._followed.pipeline.learners.values()]
        for output in outputs:
            self._ramp_steps += output.ramp_steps
        return outputs
