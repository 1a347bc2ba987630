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
from longplay.shadow.tuning.blend_search import FEWEST_EVENTS, BlendSearch, Estimated
from longplay.shadow.tuning.own_traffic import OwnTraffic, RankedLists
from longplay.shadow.tuning.room import SURE_Z, Measured, room_to_prove
from longplay.shadow.verdicts.goal import GoalSettings

_N, _BASELINE, _LIFT, _GAIN, _N_SQUARED, _LIFT_SQUARED, _GAIN_SQUARED, _SUMS = range(8)
"""The sums of a step.

The lift is over the baseline, and the gain over the first blend. The squares fade twice as fast as the rest.
"""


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
    measured: NamedArray | None = None
    """The sums of its verdict at the last choice, or None if that rests on too little to steer by."""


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
                state.measured = None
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
        self._margins = -np.array(list(goal.limits.values()))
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

    def add_own_traffic(self, blends: Mapping[int, Blend], served: Blend, lists: RankedLists) -> None:
        """Adds what the models expect of each of `blends`, on lists that the policy was a challenger for."""
        self._own_traffic().add(blends, served, lists)

    def choose(
        self, time_ms: int, half_life_ms: int, measured: Measured | None = None, is_challenger: bool = False
    ) -> Blend:
        """Fades the estimates to this time, and returns the best blend. `measured` are the sums of its verdict."""
        state = self.state
        fade = 0.5 ** (max(time_ms - self.state.time_ms, 0) / half_life_ms)
        state.sums.array[..., :_N_SQUARED] *= fade
        state.sums.array[..., _N_SQUARED:] *= fade**2
        state.earned.array *= fade
        state.measured = None
        if measured:
            state.measured = NamedArray({"goal_metric": list(state.limits)}, np.column_stack(measured))
        if not is_challenger:
            state.own_traffic = None
        elif measured:
            self._own_traffic().measure(measured, fade)
        else:
            self._own_traffic()
        totals = zip(state.earned.labels("reward"), state.earned.array.tolist(), strict=True)
        state.means = {name: earned / count for name, (count, earned) in totals if earned > 1e-9}
        self._blends = [self._search.blend(step, state.means) for step in self._search.steps]
        best = self.report().chosen
        state.chosen = best.blend if best else state.start
        state.time_ms = time_ms
        return state.chosen

    def report(self) -> Tuning:
        if self.state.own_traffic:
            return self._as_challenger(self.state.own_traffic)
        start = self.state.sums.array[0, 0]
        if not start[_N]:
            return Tuning("It keeps its first weights until its models have scored impressions with propensities.")
        if start[_BASELINE] < FEWEST_EVENTS:
            return Tuning(self._search.too_few_events())
        lifts = self._estimated(_LIFT, _LIFT_SQUARED)
        gains = self._estimated(_GAIN, _GAIN_SQUARED)
        room = SURE_Z * lifts.error
        if measured := self._measured():
            sums = np.moveaxis(self.state.sums.array, -1, 0)
            n = np.where(np.isnan(lifts.mean), np.nan, sums[_N])
            variance = (lifts.error * sums[_BASELINE]) ** 2 / np.where(n > 0, sums[_N_SQUARED], np.nan)
            room = np.fmax(room, room_to_prove(measured, self._margins, sums[_BASELINE] / n, variance, n, self._alpha))
        return self._search.choose(lifts._replace(error=room), gains, self.state.means)

    def _as_challenger(self, own: OwnTraffic) -> Tuning:
        measured = self._measured()
        if measured is None or not measured.baseline.all():
            return Tuning("It keeps its first weights until its own share of the traffic has given it a lift.")
        lifts = own.lifts()
        n = measured.n
        to_prove = room_to_prove(measured, self._margins, measured.baseline / n, measured.squares / n, n, self._alpha)
        return self._search.choose(lifts._replace(error=np.fmax(lifts.error, to_prove)), own.gains(), self.state.means)

    def _measured(self) -> Measured | None:
        return Measured(*self.state.measured.array.T) if self.state.measured else None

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
