"""This module estimates the blends of a tuned policy that is a challenger.

Two blends hardly ever make the same page, so the log says nothing of one that was not served. The models propose: they
say how much more or less each blend would earn than the served one. The policy's measured lift then anchors that.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from longplay.bandit.snapshot import Blend
from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.named_arrays import NamedArray
from longplay.shadow.estimates.intervals import ROBUST_A, ROBUST_B, Paired
from longplay.shadow.tuning.blend_search import Estimated
from longplay.shadow.tuning.room import SURE_Z

_OWN, _SERVED, _START = range(3)
_MODEL_ERROR = 0.5
"""The share of itself by which a change that the models predict may be wrong. So the policy moves in steps."""


class ListsToFill(NamedTuple):
    """The candidates of some slots, with the models' scores."""

    first: Ints
    slots: Ints
    """How many slots are filled from each list. It is 0 for a list that does not count."""
    scores: Mapping[str, Floats]
    """The score of every candidate, by the rewards of the policy's models."""
    predicted: Floats
    """What the metrics' models expect, by metric of the goal and candidate."""


class Measured(NamedTuple):
    """The sums of a policy's verdict so far. Each has an entry for each metric of the goal."""

    n: Floats
    baseline: Floats
    lift: Floats
    squares: Floats
    """The sum of the squared deviations of the lift."""

    @classmethod
    def of(cls, evidence: list[Paired]) -> Self:
        sums = np.zeros((len(evidence), len(cls._fields)))
        for own, paired in zip(sums, evidence, strict=True):
            if paired.n:
                lift = paired.mean_of({ROBUST_A: 1, ROBUST_B: -1})
                own[:] = paired.n, paired.totals[ROBUST_B], lift.mean * paired.n, lift.variance * paired.n
        return cls(*sums.T)


class OwnTraffic(Struct):
    """The sums of one challenger. They fade as the tuner's others do."""

    predicted: NamedArray
    """What the models expect of each step, and of the served and the first blend on the same lists, by metric."""
    recent: NamedArray
    """The faded `Measured` of each metric."""
    read: NamedArray
    """The `Measured` at the last choice."""

    @classmethod
    def empty(cls, steps: Sequence[str], metrics: Sequence[str]) -> Self:
        return cls(
            predicted=NamedArray.zeros((3,), step=steps, goal_metric=metrics),
            recent=NamedArray.zeros((len(Measured._fields),), goal_metric=metrics),
            read=NamedArray.zeros((len(Measured._fields),), goal_metric=metrics),
        )

    def add(self, blends: Mapping[int, Blend], served: Blend, lists: ListsToFill) -> None:
        """`blends` are by step, and the first is where the policy started."""
        rewards = sorted(lists.scores)
        weights = np.array([[blend.get(name, 0.0) for name in rewards] for blend in (*blends.values(), served)], float)
        _add_expected(
            sums=self.predicted.array,
            steps=np.array(list(blends)),
            weights=weights,
            scores=np.array([lists.scores[name] for name in rewards]),
            predicted=lists.predicted,
            first=lists.first,
            slots=lists.slots,
            blended=np.empty(np.diff(lists.first).max()),
            expected=np.empty((len(weights), len(lists.predicted))),
        )

    @property
    def has_lift(self) -> bool:
        return bool((Measured(*self.recent.array.T).baseline > 0).all())

    def fade(self, factor: float) -> None:
        self.recent.array *= [factor**2 if name == "squares" else factor for name in Measured._fields]
        self.predicted.array *= factor

    def measure(self, evidence: list[Paired]) -> None:
        """Takes in what the verdict's evidence on each metric has gained since the last choice."""
        now = np.column_stack(Measured.of(evidence))
        has_started_again = now[:, :1] < self.read.array[:, :1]
        self.recent.array += np.where(has_started_again, now, now - self.read.array)
        self.read.array = now

    def lifts(self) -> Estimated:
        """Returns each step's lift over the baseline. Its `error` is the room that its uncertainty needs."""
        recent = Measured(*self.recent.array.T)
        served = 1 + recent.lift / recent.baseline
        change = self._over_served(_OWN) - 1
        standard_error = np.sqrt(np.maximum(recent.squares, 0)) / recent.baseline
        error = SURE_Z * standard_error + _MODEL_ERROR * abs(served * change)
        return Estimated(mean=served * (1 + change) - 1, error=error)

    def gains(self) -> Estimated:
        """Returns each step's gain over the first blend, as a share of what the served one earns."""
        gain = self._over_served(_OWN) - self._over_served(_START)
        return Estimated(mean=gain, error=_MODEL_ERROR * abs(gain))

    def _over_served(self, column: int) -> Floats:
        served = self.predicted.array[..., _SERVED]
        return np.asarray(self.predicted.array[..., column] / np.where(served > 0, served, np.nan))


@kernel
def _add_expected(
    sums: Floats,
    steps: Ints,
    weights: Floats,
    scores: Floats,
    predicted: Floats,
    first: Ints,
    slots: Ints,
    blended: Floats,
    expected: Floats,
) -> None:
    """Fills each list's slots by each blend, and adds what the models expect, discounted by slot as DCG is.

    `weights` has a row for each of `steps`, and then one for the served blend. `blended` and `expected` are scratch.
    """
    for i in range(len(slots)):
        if not slots[i]:
            continue
        count = first[i + 1] - first[i]
        for b in range(len(weights)):
            for n in range(count):
                blended[n] = 0.0
                for reward in range(len(scores)):
                    blended[n] += weights[b, reward] * scores[reward, first[i] + n]
            for m in range(len(predicted)):
                expected[b, m] = 0.0
            for slot in range(min(slots[i], count)):
                best = 0
                for n in range(count):
                    best = n if blended[n] > blended[best] else best
                blended[best] = -np.inf
                for m in range(len(predicted)):
                    expected[b, m] += predicted[m, first[i] + best] / np.log2(slot + 2.0)
        for b in range(len(steps)):
            for m in range(len(predicted)):
                sums[steps[b], m, _OWN] += expected[b, m]
                sums[steps[b], m, _SERVED] += expected[len(steps), m]
                sums[steps[b], m, _START] += expected[0, m]
