"""Keeps doubly robust estimates of the blends that a tuned policy tries, and chooses its weights by them.

Each impression is evaluated before any model has learned from it, and counts only for later choices.
"""

from collections.abc import Collection, Iterable, Mapping, Set

import numpy as np
from msgspec import Struct

from longplay.bandit.snapshot import Blend
from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Floats, add_in_order
from longplay.schemas.goal import Tuning
from longplay.schemas.times import NEVER_MS
from longplay.shadow.estimates.sums import copy_by_name
from longplay.shadow.tuning.blend_search import FEWEST_EVENTS, BlendSearch, Estimated
from longplay.shadow.verdicts.goal import GoalSettings

_N, _BASELINE, _LIFT, _GAIN, _N_SQUARED, _LIFT_SQUARED, _GAIN_SQUARED, _SUMS = range(8)
"""The lift is over the baseline, and the gain over the first blend. The squares fade twice as fast as the rest."""


class TunerState(Struct):
    """Estimates and means fade with a half-life, since models and tastes change."""

    start: Blend
    baseline: str
    limits: dict[str, float]
    steps: list[str]
    sums: Floats
    """By step and metric of `limits`."""
    rewards: list[str]
    earned: Floats
    """By reward, a count and a sum."""
    means: dict[str, float] = {}
    """Of each reward, as of the last choice. They turn shares into weights."""
    chosen: Blend = {}
    time_ms: int = NEVER_MS


class Tuner:
    """Its first arguments are those of a `BlendSearch`."""

    def __init__(self, goal: GoalSettings, blend: Blend, proxies: Collection[str], old: TunerState | None) -> None:
        self._search = search = BlendSearch(goal, blend, proxies)
        names = [repr(tuple(step)) for step in search.steps]
        metrics = list(goal.limits)
        rewards = list(blend)
        sums = np.zeros((len(names), len(metrics), _SUMS))
        earned = np.zeros((len(rewards), 2))
        self.state = state = TunerState(
            start=search.start,
            baseline=goal.baseline,
            limits=goal.limits,
            steps=names,
            sums=sums,
            rewards=rewards,
            earned=earned,
        )
        if old and (old.start, old.baseline) == (state.start, state.baseline):
            copy_by_name(old.sums, sums, (old.steps, names), (list(old.limits), metrics))
            copy_by_name(old.earned, earned, (old.rewards, rewards))
            state.means = old.means
            state.chosen = old.chosen
            state.time_ms = old.time_ms
        self._blends = [search.blend(step, state.means) for step in search.steps]

    def blends(self, known: Set[str]) -> dict[int, Blend]:
        """By step, the blends that can be tried with models of the `known` rewards. The start is first, or none is."""
        usable = {step: blend for step, blend in enumerate(self._blends) if blend and blend.keys() <= known}
        return usable if 0 in usable else {}

    def add_rewards(self, rewards: Mapping[str, Floats]) -> None:
        for place, name in enumerate(self.state.rewards):
            if name in rewards:
                terms = np.column_stack([np.ones(len(rewards[name])), rewards[name]])
                self.state.earned[place] = add_in_order(self.state.earned[place], terms)

    def add(self, tried: Iterable[tuple[int, Floats]], baseline: Floats) -> None:
        """Add what each of `blends`, and the baseline, earn. Those are by metric of the goal and impression."""
        start = None
        for step, values in tried:
            start = values if start is None else start
            _add(self.state.sums[step], values, start, baseline)

    def choose(self, time_ms: int, half_life_ms: int) -> Blend:
        state = self.state
        fade = 0.5 ** (max(time_ms - self.state.time_ms, 0) / half_life_ms)
        state.sums[..., :_N_SQUARED] *= fade
        state.sums[..., _N_SQUARED:] *= fade**2
        state.earned *= fade
        totals = zip(state.rewards, state.earned.tolist(), strict=True)
        state.means = {name: earned / count for name, (count, earned) in totals if earned > 1e-9}
        self._blends = [self._search.blend(step, state.means) for step in self._search.steps]
        best = self.report().chosen
        state.chosen = best.blend if best else state.start
        state.time_ms = time_ms
        return state.chosen

    def report(self) -> Tuning:
        start = self.state.sums[0, 0]
        if not start[_N]:
            return Tuning("It keeps its first weights until its models have scored impressions with propensities.")
        if start[_BASELINE] < FEWEST_EVENTS:
            return Tuning(self._search.too_few_events())
        lifts = self._estimated(_LIFT, _LIFT_SQUARED)
        gains = self._estimated(_GAIN, _GAIN_SQUARED)
        return self._search.choose(lifts, gains, self.state.means)

    def _estimated(self, total: int, squared: int) -> Estimated:
        sums = np.moveaxis(self.state.sums, -1, 0)
        known = (sums[_BASELINE] > 0) & (sums[_BASELINE, :, :1] >= FEWEST_EVENTS)
        n, baseline = (np.where(known, each, np.nan) for each in (sums[_N], sums[_BASELINE]))
        variance = np.maximum(sums[squared] - (sums[total] / n) ** 2 * sums[_N_SQUARED], 0)
        return Estimated(sums[total] / baseline, np.sqrt(variance) / baseline)


@kernel
def _add(sums: Floats, values: Floats, start: Floats, baseline: Floats) -> None:
    for m in range(len(sums)):
        for i in range(values.shape[1]):
            lift = values[m, i] - baseline[m, i]
            gain = values[m, i] - start[m, i]
            if not np.isnan(lift):
                for k, term in enumerate((1.0, baseline[m, i], lift, gain, 1.0, lift * lift, gain * gain)):
                    sums[m, k] += term
