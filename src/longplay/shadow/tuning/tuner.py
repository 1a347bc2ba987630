"""This module keeps estimates of the blends that a tuned policy tries, and chooses its weights by them.

In shadow the estimates are doubly robust. Those of a challenger are in `own_traffic`.
Each impression is evaluated before any model has learned from it, and counts only for later choices.
"""

from collections.abc import Collection, Iterable, Mapping, Set

import numpy as np
from msgspec import Struct, structs

from longplay.bandit.snapshot import Blend
from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Floats, add_in_order
from longplay.schemas.goal import Tuning
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.times import NEVER_MS
from longplay.shadow.estimates.estimators import MIN_ESS
from longplay.shadow.tuning.blend_search import FEWEST_EVENTS, BlendSearch, Estimated
from longplay.shadow.tuning.own_traffic import ListsToFill, OwnTraffic
from longplay.shadow.tuning.room import SURE_Z, room_to_prove
from longplay.shadow.verdicts.checks.assumptions import Assumptions
from longplay.shadow.verdicts.goal import GoalSettings
from longplay.shadow.verdicts.rules import Claim

_N, _BASELINE, _LIFT, _GAIN, _N_SQUARED, _LIFT_SQUARED, _GAIN_SQUARED, _SUMS = range(8)
"""The sums of a step.

The lift is over the baseline, and the gain over the first blend. The squares fade twice as fast as the rest.
"""
_CHEAP = 0.1
"""A blend is cheap if it loses at most this share of a margin, beside the first blend."""


class TunerState(Struct):
    """The estimates of one tuned policy. They fade with a half-life, since models and tastes change."""

    start: Blend
    baseline: str
    limits: dict[str, float]
    sums: NamedArray
    """The sums of each step of the search on each metric of the goal."""
    earned: NamedArray
    """A count and a sum for each reward."""
    means: dict[str, float] = {}
    """The mean of each reward, as of the last choice. The means turn shares into weights."""
    chosen: Blend = {}
    time_ms: int = NEVER_MS
    own_traffic: OwnTraffic | None = None
    """It has this while it is a challenger."""
    room: dict[str, float] = {}
    """How far within each guardrail its verdict needed it to be, at the last choice."""


class Tuner:
    """Estimates the blends of one policy's `BlendSearch`, and chooses among them."""

    def __init__(
        self, goal: GoalSettings, blend: Blend, proxies: Collection[str], old: TunerState | None, alpha: float
    ) -> None:
        """`alpha` is that of each interval of the verdict."""
        search = BlendSearch(goal, blend, proxies)
        steps = [repr(tuple(step)) for step in search.steps]
        metrics = list(goal.limits)
        rewards = list(blend)
        if old and old.start == search.start and old.baseline == goal.baseline:
            state = structs.replace(
                old, limits=goal.limits, start=search.start, sums=old.sums.copy(), earned=old.earned.copy()
            )
            state.sums.follow({"step": steps, "goal_metric": metrics})
            state.earned.follow({"reward": rewards})
            if old.limits != goal.limits or old.sums.labels("step") != steps:
                state.own_traffic = None
                state.room = {}
        else:
            state = TunerState(
                start=search.start,
                baseline=goal.baseline,
                limits=goal.limits,
                sums=NamedArray.zeros((_SUMS,), step=steps, goal_metric=metrics),
                earned=NamedArray.zeros((2,), reward=rewards),
            )
        self.state = state
        self._alpha = alpha
        self._goal = goal
        self._search = search
        self._blends = [search.blend(step, state.means) for step in search.steps]

    def blends(self, known: Set[str]) -> dict[int, Blend]:
        """Returns the blends that can be tried with models of the `known` rewards, by step.

        The start is first, or there are none.
        """
        usable = {step: blend for step, blend in enumerate(self._blends) if blend and blend.keys() <= known}
        return usable if 0 in usable else {}

    def add_rewards(self, rewards: Mapping[str, Floats]) -> None:
        for name in self.state.earned.labels("reward"):
            if name in rewards:
                terms = np.column_stack([np.ones(len(rewards[name])), rewards[name]])
                earned = self.state.earned.at(reward=name)
                earned[:] = add_in_order(earned, terms)

    def add(self, tried: Iterable[tuple[int, Floats]], baseline: Floats) -> None:
        """Adds what each of `blends`, and the baseline, earn. Those are by metric of the goal and impression."""
        start = None
        for step, values in tried:
            start = values if start is None else start
            _add(self.state.sums.array[step], values, start, baseline)

    def add_own_traffic(self, blends: Mapping[int, Blend], served: Blend, lists: ListsToFill) -> None:
        """Adds what the models expect of each of `blends`, on lists that the policy was a challenger for."""
        self._own_traffic().add(blends, served, lists)

    def follow_verdict(self, policy: str, assumptions: Assumptions) -> None:
        """Reads the evidence of the policy's verdict, for the next choice."""
        state = self.state
        goal = self._goal
        evidence = assumptions.evidence
        is_challenger = evidence.mixture_bounds is not None
        state.own_traffic = self._own_traffic() if is_challenger else None
        if state.own_traffic and evidence.values.of(policy, goal.metric).ess >= MIN_ESS:
            state.own_traffic.measure([assumptions.paired(policy, goal.baseline, metric) for metric in goal.limits])
        state.room = {}
        if is_challenger or not evidence.slates.has_slates:  # random exploration gives slates no verdict to steer by
            seen = 0.0 if is_challenger else state.sums.array.item(0, 0, _N)
            for metric, margin in goal.guardrails.items():
                claim = Claim(metric=metric, limit=-margin, sign=1)
                state.room[metric] = room_to_prove(assumptions, policy, goal.baseline, claim, self._alpha, seen)

    def choose(self, time_ms: int, half_life_ms: int) -> Blend:
        """Fades the estimates to this time, and returns the best blend."""
        state = self.state
        fade = 0.5 ** (max(time_ms - self.state.time_ms, 0) / half_life_ms)
        state.sums.array[..., :_N_SQUARED] *= fade
        state.sums.array[..., _N_SQUARED:] *= fade**2
        state.earned.array *= fade
        if state.own_traffic:
            state.own_traffic.fade(fade)
        totals = zip(state.earned.labels("reward"), state.earned.array.tolist(), strict=True)
        state.means = {name: earned / count for name, (count, earned) in totals if earned > 1e-9}
        self._blends = [self._search.blend(step, state.means) for step in self._search.steps]
        best = self.report().chosen
        state.chosen = best.blend if best else state.start
        state.time_ms = time_ms
        return state.chosen

    def report(self) -> Tuning:
        own = self.state.own_traffic
        start = self.state.sums.array[0, 0]
        if own and own.has_lift:
            return self._best(own.lifts(), own.gains())
        if own:
            return Tuning("It keeps its first weights until its own share of the traffic has given it a lift.")
        if not start[_N]:
            return Tuning("It keeps its first weights until its models have scored impressions with propensities.")
        if start[_BASELINE] < FEWEST_EVENTS:
            return Tuning(self._search.too_few_events())
        lifts = self._estimated(_LIFT, _LIFT_SQUARED)
        return self._best(lifts._replace(error=SURE_Z * lifts.error), self._estimated(_GAIN, _GAIN_SQUARED))

    def _best(self, lifts: Estimated, gains: Estimated) -> Tuning:
        """Chooses among the blends that surely keep the guardrails, and leave the verdict the room that it needs.

        The goal must be proved too. So while there is no such room, it still takes what costs next to nothing.
        """
        limits = np.array(list(self._goal.limits.values()))
        needed = np.maximum(lifts.error, [self.state.room.get(metric, 0.0) for metric in self._goal.limits])
        room = lifts.mean - limits
        is_cheap = (gains.mean - gains.error >= _CHEAP * limits) & (room + lifts.error > 0)
        needed = np.where(is_cheap, np.minimum(needed, room - 1e-9), needed)
        return self._search.choose(lifts._replace(error=needed), gains, self.state.means)

    def _own_traffic(self) -> OwnTraffic:
        state = self.state
        if state.own_traffic is None:
            state.own_traffic = OwnTraffic.empty(state.sums.labels("step"), list(state.limits))
        return state.own_traffic

    def _estimated(self, total: int, squared: int) -> Estimated:
        sums = np.moveaxis(self.state.sums.array, -1, 0)
        known = (sums[_BASELINE] > 0) & (sums[_BASELINE, :, :1] >= FEWEST_EVENTS)
        n = np.where(known, sums[_N], np.nan)
        baseline = np.where(known, sums[_BASELINE], np.nan)
        variance = np.maximum(sums[squared] - (sums[total] / n) ** 2 * sums[_N_SQUARED], 0)
        return Estimated(mean=sums[total] / baseline, error=np.sqrt(variance) / baseline)


@kernel
def _add(sums: Floats, values: Floats, start: Floats, baseline: Floats) -> None:
    for m in range(len(sums)):
        for i in range(values.shape[1]):
            lift = values[m, i] - baseline[m, i]
            gain = values[m, i] - start[m, i]
            if not np.isnan(lift):
                for k, term in enumerate((1.0, baseline[m, i], lift, gain, 1.0, lift * lift, gain * gain)):
                    sums[m, k] += term
