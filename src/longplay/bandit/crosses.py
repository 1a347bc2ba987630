"""The vector that every model sees, and the compiled linear algebra on it.

Add a constant to the context and to the candidate, and take the product of each feature of one
with each of the other. That gives a bias, the features alone, and all crosses. Each is hashed to
one of 2**bits slots. The vector is divided by the root of its size, so that one learning rate
suits few features and many.
"""

import math
from typing import NamedTuple

import numpy as np

from longplay.features.batch import FeatureBatch, Keys
from longplay.kernels.compiling import inlined, kernel, prefetch
from longplay.schemas.columns import Array, Floats, Ints

_CONTEXT = np.uint64(0x9E3779B97F4A7C15)
_CANDIDATE = np.uint64(0xC2B2AE3D27D4EB4F)
_SLOTS_OF_KNOWN = 1024

# The columns of a logistic model's table. One read from memory brings all three.
WEIGHT = 0
SQUARES = 1  # AdaGrad's sum of squared gradients
_SUMMED = 2  # the slot's value in the vector that is being learned, and 0 between steps

_Span = tuple[int, int]
"""The start and the stop of some features in a batch."""


class PredictionRoom(NamedTuple):
    """The scratch arrays of `predict_into`, which describes them."""

    distinct: Array
    given: Floats
    places: Array
    known: Array


class ScoreMoments(NamedTuple):
    """The posterior of each candidate's probit score."""

    mean: Floats
    variance: Floats
    shared_variance: Floats
    """The part of the variance that comes from the context alone, and so is shared with the other candidates."""


@inlined
def _mixed(key: np.uint32, side: np.uint64) -> np.uint64:
    """Hashes a key to an odd 64-bit number that differs by side. The top bits of a product of two are a slot."""
    mixed = (np.uint64(key) + np.uint64(1)) * side
    return (mixed ^ (mixed >> np.uint64(32))) * side | np.uint64(1)


def vector(batch: FeatureBatch, impression: int, candidate: int, bits: int) -> tuple[Ints, Floats]:
    """Returns the slots and values of one candidate. A slot may come more than once."""
    context = batch.context.item(impression), batch.start.item(batch.first[impression])
    own = batch.start.item(candidate), batch.stop.item(candidate)
    size = (context[1] - context[0] + 1) * (own[1] - own[0] + 1)
    slots = np.empty(size, np.uint64)
    crossed = np.empty(size)
    _vector(batch.keys, batch.values, context, own, bits, slots, crossed)
    return slots.view(np.int64), crossed


@kernel
def _vector(keys: Keys, values: Floats, context: _Span, own: _Span, bits: int, slots: Array, crossed: Floats) -> None:
    _cross(keys, values, context, own, bits, slots, crossed)


def _arrays(batch: FeatureBatch) -> FeatureBatch:
    return batch._replace(position=None, history=None, scores=None, time_ms=None)


def _room_for_a_vector(batch: FeatureBatch) -> tuple[Array, Floats]:
    """Returns arrays that can hold the slots and the values of the batch's longest vector."""
    context_sizes = (batch.start[batch.first[:-1]] - batch.context + 1).repeat(np.diff(batch.first))
    candidate_sizes = batch.stop - batch.start + 1
    size = (context_sizes * candidate_sizes).max(initial=0)
    return np.empty(size, np.uint64), np.empty(size)


@inlined
def _cross(keys: Keys, values: Floats, context: _Span, own: _Span, bits: int, slots: Array, crossed: Floats) -> None:
    """Writes the vector of the features in two spans to the start of `slots` and `crossed`.

    It has a row for each feature of the context, and a column for each of the candidate. Number 0 is the constant.
    """
    rows = context[1] - context[0] + 1
    columns = own[1] - own[0] + 1
    shift = np.uint64(64 - bits)
    norm = 1 / np.sqrt(rows * columns)
    for j in range(columns):
        right = _mixed(keys[own[0] + j - 1], _CANDIDATE) if j else _CANDIDATE
        slots[j] = right
        crossed[j] = values[own[0] + j - 1] if j else 1.0
    for i in range(rows - 1, -1, -1):  # the first row comes last, since until then it holds the candidate's side
        left = _mixed(keys[context[0] + i - 1], _CONTEXT) if i else _CONTEXT
        value = values[context[0] + i - 1] if i else 1.0
        for j in range(columns):
            at = np.uint64(i * columns + j)
            slots[at] = (left * slots[j]) >> shift
            crossed[at] = value * crossed[j] * norm


def predict(weights: Array, intercept: float, logistic: bool, batch: FeatureBatch) -> Floats:
    """Returns the product of the weights with every candidate's vector, plus the intercept. It builds no vector."""
    bits = len(weights).bit_length() - 1
    scores = np.empty(len(batch.start))
    room = room_to_predict(len(batch.keys))
    predict_into(
        weights,
        float(intercept),
        logistic,
        bits,
        batch.keys,
        batch.values,
        batch.context,
        batch.first,
        batch.start,
        batch.stop,
        room.distinct,
        room.given,
        room.places,
        room.known,
        scores,
    )
    return scores


def room_to_predict(features: int) -> PredictionRoom:
    size = features + 2
    return PredictionRoom(
        distinct=np.empty(size, np.uint64),
        given=np.empty(size),
        places=np.empty(size, np.uint64),
        known=np.zeros(_SLOTS_OF_KNOWN, np.uint64),
    )


@kernel
def predict_into(
    weights: Array,
    intercept: float,
    logistic: bool,
    bits: int,
    keys: Keys,
    values: Floats,
    context: Ints,
    first: Ints,
    start: Ints,
    stop: Ints,
    distinct: Array,
    given: Floats,
    places: Array,
    known: Array,
    scores: Floats,
) -> None:
    """Writes each candidate's prediction to `scores`.

    Candidates have many features in common, so each `distinct` one is crossed with the context once. `given` is what
    that gives, `places` has each feature's place among them, and `known` is a hash table of those.
    """
    shift = np.uint64(64 - bits)
    index = np.uint64  # a signed index would be checked for counting from the end
    for impression in range(len(context)):
        own = range(first[impression], first[impression + 1])
        origin = start[first[impression]]

        # 1. Find the distinct features of the candidates. The first is the constant.
        distinct[0] = _CANDIDATE
        count = index(1)
        for n in range(origin, stop[first[impression + 1] - 1]):
            right = _mixed(keys[index(n)], _CANDIDATE)
            distinct[count] = right
            slot = (right >> np.uint64(32)) % np.uint64(_SLOTS_OF_KNOWN)
            is_new = (known[slot] >= count) | (distinct[known[slot]] != right)  # a branch would often be mispredicted
            found = count if is_new else known[slot]
            places[index(n - origin)] = found
            known[slot] = found
            count += index(is_new)

        # 2. Cross each with the context. Adding to 0.0 makes a weight of single precision double.
        for place in range(count):
            given[place] = 0.0 + weights[(_CONTEXT * distinct[place]) >> shift]
        for n in range(context[impression], origin):
            left = _mixed(keys[n], _CONTEXT)
            value = values[n]
            for place in range(count):
                given[place] += weights[(left * distinct[place]) >> shift] * value

        # 3. Add up each candidate's features.
        for candidate in own:
            total = 0.0 + given[0]
            for n in range(start[candidate], stop[candidate]):
                total += given[places[index(n - origin)]] * values[index(n)]
            size = (origin - context[impression] + 1) * (stop[candidate] - start[candidate] + 1)
            raw = total / np.sqrt(size) + intercept
            if logistic:
                exponent = 700.0 if raw < -700 else -raw  # more would overflow
                scores[candidate] = 1 / (1 + np.exp(exponent))
            else:
                scores[candidate] = raw


def learn_logistic(table: Floats, batch: FeatureBatch, targets: Floats, bits: int, rate: float, eps: float) -> None:
    """Takes one AdaGrad step on the log loss of each impression's first candidate."""
    starts = batch.start[batch.first[:-1]]
    stops = batch.stop[batch.first[:-1]]
    sizes = np.append((starts - batch.context + 1) * (stops - starts + 1), 0)
    # These hold two vectors: that of the impression which is being learned, and that of the next.
    slots = np.empty((2, sizes.max()), np.uint64)
    values = np.empty((2, sizes.max()))
    _learn_logistic(
        table, batch.keys, batch.values, batch.context, starts, stops, sizes, targets, bits, rate, eps, slots, values
    )


@kernel
def _learn_logistic(
    table: Floats,
    keys: Keys,
    features: Floats,
    context: Ints,
    starts: Ints,
    stops: Ints,
    sizes: Ints,
    targets: Floats,
    bits: int,
    rate: float,
    eps: float,
    slots: Array,
    values: Floats,
) -> None:
    # Waiting for memory is much of a step, so the next impression's rows are fetched during this one's update.
    for impression in range(-1, len(targets)):  # the first round only looks ahead
        own = impression & 1
        following = impression + 1
        logit = 0.0
        if following < len(targets):
            context_span = context[following], starts[following]
            candidate_span = starts[following], stops[following]
            _cross(keys, features, context_span, candidate_span, bits, slots[1 - own], values[1 - own])
        if impression < 0:
            continue
        for n in range(sizes[impression]):
            logit += table[slots[own, n], WEIGHT] * values[own, n]
            table[slots[own, n], _SUMMED] += values[own, n]  # features that collide are one feature, and take one step
        error = 1 / (1 + np.exp(-logit)) - targets[impression]
        ahead = sizes[following]
        for n in range(sizes[impression]):
            if n < ahead:
                prefetch(table, slots[1 - own, n])
            slot = slots[own, n]
            gradient = error * table[slot, _SUMMED]
            table[slot, _SUMMED] = 0.0
            table[slot, SQUARES] += gradient * gradient
            table[slot, WEIGHT] -= rate * gradient / np.sqrt(table[slot, SQUARES] + eps)


def moments(means: Floats, variances: Floats, batch: FeatureBatch, bits: int) -> ScoreMoments:
    """Returns the moments of each candidate's score, from the means and the variances of the weights."""
    slots, values = _room_for_a_vector(batch)
    found = np.zeros((3, len(batch.start)))
    _moments(means, variances, _arrays(batch), bits, slots, values, found)
    return ScoreMoments(mean=found[0], variance=found[1], shared_variance=found[2])


@kernel
def _moments(
    means: Floats, variances: Floats, batch: FeatureBatch, bits: int, slots: Array, values: Floats, found: Floats
) -> None:
    for impression in range(len(batch.context)):
        context = batch.context[impression], batch.start[batch.first[impression]]
        for candidate in range(batch.first[impression], batch.first[impression + 1]):
            own = batch.start[candidate], batch.stop[candidate]
            _cross(batch.keys, batch.values, context, own, bits, slots, values)
            columns = own[1] - own[0] + 1
            for n in range((context[1] - context[0] + 1) * columns):
                found[0, candidate] += means[slots[n]] * values[n]
                found[1, candidate] += variances[slots[n]] * values[n] ** 2
                if n % columns == 0:  # a cross with the candidate's constant
                    found[2, candidate] += variances[slots[n]] * values[n] ** 2


@inlined
def _truncated_gaussian(margin: float) -> tuple[float, float]:
    """Returns how far a standard Gaussian's mean rises, and by what share its variance falls, given x > -margin."""
    margin = max(margin, -30.0)
    rise = math.sqrt(2 / math.pi) * math.exp(-margin * margin / 2) / math.erfc(-margin / math.sqrt(2))
    return rise, rise * (rise + margin)


def learn_probit(means: Floats, variances: Floats, batch: FeatureBatch, targets: Floats, bits: int) -> None:
    """Makes one update for each impression's first candidate. A target between 0 and 1 mixes the two updates."""
    slots, values = _room_for_a_vector(batch)
    summed = np.zeros(len(means))
    _learn_probit(means, variances, _arrays(batch), targets, bits, slots, values, summed)


@kernel
def _learn_probit(
    means: Floats,
    variances: Floats,
    batch: FeatureBatch,
    targets: Floats,
    bits: int,
    slots: Array,
    values: Floats,
    summed: Floats,
) -> None:
    for impression, target in enumerate(targets):
        own = batch.start[batch.first[impression]], batch.stop[batch.first[impression]]
        _cross(batch.keys, batch.values, (batch.context[impression], own[0]), own, bits, slots, values)
        size = (own[0] - batch.context[impression] + 1) * (own[1] - own[0] + 1)
        variance = 0.0
        mean = 0.0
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
