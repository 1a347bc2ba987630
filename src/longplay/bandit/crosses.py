"""The vector that every model sees, and the compiled linear algebra on it.

Add a constant to the context and to the candidate, and take the product of each feature of one
with each of the other. That gives a bias, the features alone, and all crosses. Each is hashed to
one of 2**bits slots. The vector is divided by the root of its size, so that one learning rate
suits few features and many.
"""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from longplay.features.hashing import FeatureBatch, Keys
from longplay.kernel import inlined, kernel, prefetch
from longplay.schemas.columns import Array, Floats, Ints

_CONTEXT, _CANDIDATE = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
_REMEMBERED = 256
WEIGHT, SQUARES, _SUMMED = range(3)
"""The columns of a logistic model's table. The last is 0 between steps. One read from memory brings all three."""


@inlined
def _spread(key: np.uint32, side: np.uint64) -> np.uint64:
    """An odd 64-bit number that differs by side. The top bits of a product of two are a cross's slot."""
    mixed = (np.uint64(key) + np.uint64(1)) * side
    return (mixed ^ (mixed >> np.uint64(32))) * side | np.uint64(1)


@kernel
def _side(batch: FeatureBatch, start: int, stop: int, side: np.uint64) -> tuple[npt.NDArray[np.uint64], Floats]:
    keys, values = np.empty(stop - start + 1, np.uint64), np.empty(stop - start + 1)
    keys[0], values[0] = side, 1.0
    for n in range(start, stop):
        keys[n - start + 1], values[n - start + 1] = _spread(batch.keys[n], side), batch.values[n]
    return keys, values


@kernel
def vector(batch: FeatureBatch, impression: int, candidate: int, bits: int) -> tuple[Ints, Floats]:
    """The slots and values of one candidate. A slot may come more than once."""
    context = batch.context[impression], batch.start[batch.first[impression]]
    own = batch.start[candidate], batch.stop[candidate]
    size = (context[1] - context[0] + 1) * (own[1] - own[0] + 1)
    slots, crossed = np.empty(size, np.uint64), np.empty(size)
    _cross(batch.keys, batch.values, context, own, bits, slots, crossed)
    return slots.view(np.int64), crossed


@inlined
def _cross(
    keys: Keys, values: Floats, context: tuple[int, int], own: tuple[int, int], bits: int, slots: Array, crossed: Floats
) -> None:
    """Writes the vector of the features in two spans to the start of `slots` and `crossed`."""
    down, across, shift = context[1] - context[0] + 1, own[1] - own[0] + 1, np.uint64(64 - bits)
    norm = 1 / np.sqrt(down * across)
    for j in range(across):
        right = _spread(keys[own[0] + j - 1], _CANDIDATE) if j else _CANDIDATE
        slots[j], crossed[j] = right, values[own[0] + j - 1] if j else 1.0
    for i in range(down - 1, -1, -1):  # the first row comes last, since until then it holds the candidate's side
        left = _spread(keys[context[0] + i - 1], _CONTEXT) if i else _CONTEXT
        value = values[context[0] + i - 1] if i else 1.0
        for j in range(across):
            at = np.uint64(i * across + j)
            slots[at], crossed[at] = (left * slots[j]) >> shift, value * crossed[j] * norm


@kernel
def dot(weights: Array, batch: FeatureBatch, bits: int) -> Floats:
    """The product of the weights with every candidate's vector, without building the vectors.

    Candidates have many features in common, so what each feature gives with this context is remembered.
    """
    products, shift, keys, values = np.empty(len(batch.start)), np.uint64(64 - bits), batch.keys, batch.values
    known, given = np.zeros(_REMEMBERED, np.uint64), np.empty(_REMEMBERED)
    for impression in range(len(batch.context)):
        left, left_values = _side(batch, batch.context[impression], batch.start[batch.first[impression]], _CONTEXT)
        known[:] = 0
        for candidate in range(batch.first[impression], batch.first[impression + 1]):
            start, stop, total = batch.start[candidate], batch.stop[candidate], 0.0
            for n in range(start - 1, stop):
                right = _CANDIDATE if n < start else _spread(keys[n], _CANDIDATE)
                place = (right >> np.uint64(32)) % np.uint64(_REMEMBERED)
                if known[place] != right:
                    crossed = 0.0
                    for i in range(len(left)):
                        crossed += weights[(left[i] * right) >> shift] * left_values[i]
                    known[place], given[place] = right, crossed
                total += given[place] if n < start else given[place] * values[n]
            products[candidate] = total / np.sqrt(len(left) * (stop - start + 1))
    return products


@kernel
def predict(weights: Array, intercept: float, logistic: bool, bits: int, *fields: Any) -> Floats:
    """A batch comes as its `fields`, since numba is slow to tell the type of a named tuple."""
    raw = dot(weights, FeatureBatch(*fields), bits) + intercept
    return 1 / (1 + np.exp(np.minimum(-raw, 700.0))) if logistic else raw


@kernel
def learn_logistic(table: Floats, batch: FeatureBatch, targets: Floats, bits: int, rate: float, eps: float) -> None:
    """One AdaGrad step on the log loss of each impression's first candidate."""
    keys, features, context, first, start, stop = batch
    starts, stops = start[first[:-1]], stop[first[:-1]]
    sizes = np.append((starts - context + 1) * (stops - starts + 1), 0)
    # Waiting for memory is much of a step, so the next impression's rows are fetched during this one's update.
    slots, values = np.empty((2, sizes.max()), np.uint64), np.empty((2, sizes.max()))
    for impression in range(-1, len(targets)):  # the first round only looks ahead
        own, following, logit = impression & 1, impression + 1, 0.0
        if following < len(targets):
            spans = (context[following], starts[following]), (starts[following], stops[following])
            _cross(keys, features, spans[0], spans[1], bits, slots[1 - own], values[1 - own])
        if impression < 0:
            continue
        for n in range(sizes[impression]):
            logit += table[slots[own, n], WEIGHT] * values[own, n]
            table[slots[own, n], _SUMMED] += values[own, n]  # features that collide are one feature, and take one step
        error, ahead = 1 / (1 + np.exp(-logit)) - targets[impression], sizes[following]
        for n in range(sizes[impression]):
            if n < ahead:
                prefetch(table, slots[1 - own, n])
            slot = slots[own, n]
            gradient, table[slot, _SUMMED] = error * table[slot, _SUMMED], 0.0
            table[slot, SQUARES] += gradient * gradient
            table[slot, WEIGHT] -= rate * gradient / np.sqrt(table[slot, SQUARES] + eps)


@kernel
def moments(means: Floats, variances: Floats, batch: FeatureBatch, bits: int) -> Floats:
    """Each candidate's mean score, its variance, and the part of that which it shares with the other candidates."""
    found = np.zeros((3, len(batch.start)))
    for impression in range(len(batch.context)):
        for candidate in range(batch.first[impression], batch.first[impression + 1]):
            slots, values = vector(batch, impression, candidate, bits)
            across = batch.stop[candidate] - batch.start[candidate] + 1
            for n in range(len(slots)):
                found[0, candidate] += means[slots[n]] * values[n]
                found[1, candidate] += variances[slots[n]] * values[n] ** 2
                if n % across == 0:
                    found[2, candidate] += variances[slots[n]] * values[n] ** 2
    return found


@kernel
def _truncated_gaussian(margin: float) -> tuple[float, float]:
    """How far a standard Gaussian's mean rises, and by what share its variance falls, once it is above -margin."""
    margin = max(margin, -30.0)
    rise = math.sqrt(2 / math.pi) * math.exp(-margin * margin / 2) / math.erfc(-margin / math.sqrt(2))
    return rise, rise * (rise + margin)


@kernel
def learn_probit(means: Floats, variances: Floats, batch: FeatureBatch, targets: Floats, bits: int) -> None:
    """One update for each impression's first candidate. A target between 0 and 1 mixes the two updates."""
    summed = np.zeros(len(means))
    for impression, target in enumerate(targets):
        slots, values = vector(batch, impression, batch.first[impression], bits)
        for n in range(len(slots)):
            summed[slots[n]] += values[n]
        for n in range(len(slots)):
            values[n], summed[slots[n]] = summed[slots[n]], 0.0
        spread = math.sqrt(1 + np.sum(variances[slots] * values * values))
        margin = np.sum(means[slots] * values) / spread
        (up, sure_up), (down, sure_down) = _truncated_gaussian(margin), _truncated_gaussian(-margin)
        step, sure = target * up - (1 - target) * down, target * sure_up + (1 - target) * sure_down
        for n, slot in enumerate(slots):
            means[slot] += values[n] * variances[slot] / spread * step
            variances[slot] *= 1 - (values[n] / spread) ** 2 * variances[slot] * sure
