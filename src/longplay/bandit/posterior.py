"""The kernels of the probit model, which has an independent Gaussian for each weight.

Its weights are those of the crosses, followed by those of the terms.
"""

import math
from typing import NamedTuple

import numpy as np

from longplay.bandit.crosses import cross
from longplay.bandit.terms import BASE_SCORE, BASE_WEIGHT, TERMS, position_terms, terms_of
from longplay.features.batch import FeatureBatch, Keys, Singles
from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Array, Floats, Ints

_BASE_WEIGHT = BASE_WEIGHT / 1.7
"""A probit is about 1.7 times as steep as a logistic curve."""


class ScoreMoments(NamedTuple):
    """The posterior of each candidate's probit score."""

    mean: Floats
    variance: Floats
    shared_variance: Floats
    """The part of the variance that comes from the context and the position, and so is shared with the others."""


class _BatchArrays(NamedTuple):
    """What the kernels read of a `FeatureBatch`."""

    keys: Keys
    values: Floats
    context: Ints
    first: Ints
    start: Ints
    stop: Ints
    terms: Singles
    positions: Ints

    @classmethod
    def of(cls, batch: FeatureBatch) -> "_BatchArrays":
        return cls(
            keys=batch.keys,
            values=batch.values,
            context=batch.context,
            first=batch.first,
            start=batch.start,
            stop=batch.stop,
            terms=terms_of(batch),
            positions=position_terms(batch),
        )


def bits_of(weights: Floats) -> int:
    """The number of terms is odd. The weights that releases up to 0.2 stored are those of the crosses alone."""
    size = weights.shape[1]
    return int(size - TERMS if size % 2 else size).bit_length() - 1


def _room_for_a_vector(batch: FeatureBatch) -> tuple[Array, Floats]:
    """Returns arrays that can hold the slots and the values of the batch's longest vector."""
    context_sizes = (batch.start[batch.first[:-1]] - batch.context + 1).repeat(np.diff(batch.first))
    candidate_sizes = batch.stop - batch.start + 1
    size = (context_sizes * candidate_sizes).max(initial=0) + TERMS
    return np.empty(size, np.uint64), np.empty(size)


@inlined
def _vector(
    batch: _BatchArrays, impression: int, candidate: int, bits: int, slots: Array, values: Floats
) -> tuple[int, int]:
    """Writes a candidate's crosses, and then its terms. Returns the number of the crosses, and of both together."""
    context = batch.context[impression], batch.start[batch.first[impression]]
    own = batch.start[candidate], batch.stop[candidate]
    cross(batch.keys, batch.values, context, own, bits, slots, values)
    crosses = (context[1] - context[0] + 1) * (own[1] - own[0] + 1)
    size = crosses
    for term in range(batch.terms.shape[1]):
        if batch.terms[candidate, term]:
            slots[size] = (1 << bits) + term
            values[size] = batch.terms[candidate, term]
            size += 1
    if batch.positions[impression] >= 0:
        slots[size] = (1 << bits) + batch.positions[impression]
        values[size] = 1.0
        size += 1
    return crosses, size


@inlined
def _base(batch: _BatchArrays, candidate: int) -> float:
    return _BASE_WEIGHT * float(batch.terms[candidate, BASE_SCORE]) if batch.terms.shape[1] else 0.0


def moments(weights: Floats, batch: FeatureBatch) -> ScoreMoments:
    """Returns the moments of each candidate's score, from the means and the variances of the weights."""
    slots, values = _room_for_a_vector(batch)
    found = np.zeros((3, len(batch.start)))
    _moments(weights[0], weights[1], _BatchArrays.of(batch), bits_of(weights), slots, values, found)
    return ScoreMoments(mean=found[0], variance=found[1], shared_variance=found[2])


@kernel
def _moments(
    means: Floats, variances: Floats, batch: _BatchArrays, bits: int, slots: Array, values: Floats, found: Floats
) -> None:
    for impression in range(len(batch.context)):
        for candidate in range(batch.first[impression], batch.first[impression + 1]):
            crosses, size = _vector(batch, impression, candidate, bits, slots, values)
            columns = batch.stop[candidate] - batch.start[candidate] + 1
            mean = _base(batch, candidate)
            variance = 0.0
            for n in range(np.uint64(size)):
                mean += means[slots[n]] * values[n]
                variance += variances[slots[n]] * values[n] ** 2
            shared_variance = 0.0
            for n in range(0, crosses, columns):  # the crosses with the candidate's constant
                shared_variance += variances[slots[n]] * values[n] ** 2
            if batch.positions[impression] >= 0:
                shared_variance += variances[slots[size - 1]]
            found[0, candidate] = mean
            found[1, candidate] = variance
            found[2, candidate] = shared_variance


@inlined
def _truncated_gaussian(margin: float) -> tuple[float, float]:
    """Returns how far a standard Gaussian's mean rises, and by what share its variance falls, given x > -margin."""
    margin = max(margin, -30.0)
    rise = math.sqrt(2 / math.pi) * math.exp(-margin * margin / 2) / math.erfc(-margin / math.sqrt(2))
    return rise, rise * (rise + margin)


def learn(weights: Floats, shown: FeatureBatch, targets: Floats) -> None:
    """Makes one update for each impression's first candidate. A target between 0 and 1 mixes the two updates."""
    slots, values = _room_for_a_vector(shown)
    summed = np.zeros(weights.shape[1])
    batch = _BatchArrays.of(shown)
    _learn(weights[0], weights[1], batch, targets, bits_of(weights), slots, values, summed)


def drift(weights: Floats, prior_variance: float, kept: float) -> None:
    """Lets each true weight keep a share of its value, and draw the rest anew. One that is long unseen gets its prior.

    >>> weights = np.array([[2.0], [0.0]])
    >>> drift(weights, prior_variance=1.0, kept=0.5)
    >>> weights.tolist()
    [[1.0], [0.75]]
    """
    weights[0] *= kept
    weights[1] -= prior_variance
    weights[1] *= kept**2
    weights[1] += prior_variance


@kernel
def _learn(
    means: Floats,
    variances: Floats,
    batch: _BatchArrays,
    targets: Floats,
    bits: int,
    slots: Array,
    values: Floats,
    summed: Floats,
) -> None:
    for impression, target in enumerate(targets):
        _, size = _vector(batch, impression, batch.first[impression], bits, slots, values)
        variance = 0.0
        mean = _base(batch, batch.first[impression])
        for n in range(size):
            summed[slots[n]] += values[n]  # features that collide are one feature
        for n in range(size):
            values[n] = summed[slots[n]]
            summed[slots[n]] = 0.0
            variance += variances[slots[n]] * values[n] * values[n]
            mean += means[slots[n]] * values[n]
        spread = math.sqrt(1 + variance)
        margin = mean / spread
        success_step, success_shrink = _truncated_gaussian(margin)
        failure_step, failure_shrink = _truncated_gaussian(-margin)
        step = target * success_step - (1 - target) * failure_step
        shrink = target * success_shrink + (1 - target) * failure_shrink
        for n, slot in enumerate(slots[:size]):
            means[slot] += values[n] * variances[slot] / spread * step
            variances[slot] *= 1 - (values[n] / spread) ** 2 * variances[slot] * shrink
