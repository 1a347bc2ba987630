"""The vector that every model sees, and the compiled linear algebra on it.

Add a constant to the context and to the candidate, and take the product of each feature of one
with each of the other. That gives a bias, the features alone, and all crosses. Each is hashed to
one of 2**bits slots. The vector is divided by the root of its size, so that one learning rate
suits few features and many.
"""

import math

import numpy as np

from longplay.features.hashing import FeatureBatch, Keys
from longplay.kernels.compiling import inlined, kernel, prefetch
from longplay.schemas.columns import Array, Floats, Ints

_CONTEXT = np.uint64(0x9E3779B97F4A7C15)
_CANDIDATE = np.uint64(0xC2B2AE3D27D4EB4F)
_SLOTS_OF_KNOWN = 1024
WEIGHT, SQUARES, _SUMMED = range(3)
"""The columns of a logistic model's table. The last is 0 between steps. One read from memory brings all three."""


@inlined
def _spread(key: np.uint32, side: np.uint64) -> np.uint64:
    """An odd 64-bit number that differs by side. The top bits of a product of two are a cross's slot."""
    mixed = (np.uint64(key) + np.uint64(1)) * side
    return (mixed ^ (mixed >> np.uint64(32))) * side | np.uint64(1)


def vector(batch: FeatureBatch, impression: int, candidate: int, bits: int) -> tuple[Ints, Floats]:
    """The slots and values of one candidate. A slot may come more than once."""
    context = batch.context.item(impression), batch.start.item(batch.first[impression])
    own = batch.start.item(candidate), batch.stop.item(candidate)
    size = (context[1] - context[0] + 1) * (own[1] - own[0] + 1)
    slots = np.empty(size, np.uint64)
    crossed = np.empty(size)
    _vector(batch.keys, batch.values, context, own, bits, slots, crossed)
    return slots.view(np.int64), crossed


@kernel
def _vector(
    keys: Keys, values: Floats, context: tuple[int, int], own: tuple[int, int], bits: int, slots: Array, crossed: Floats
) -> None:
    _cross(keys, values, context, own, bits, slots, crossed)


def _room_for_a_vector(batch: FeatureBatch) -> tuple[Array, Floats]:
    """For the slots and the values of the batch's longest."""
    down = (batch.start[batch.first[:-1]] - batch.context + 1).repeat(np.diff(batch.first))
    size = (down * (batch.stop - batch.start + 1)).max(initial=0)
    return np.empty(size, np.uint64), np.empty(size)


@inlined
def _cross(
    keys: Keys, values: Floats, context: tuple[int, int], own: tuple[int, int], bits: int, slots: Array, crossed: Floats
) -> None:
    """Writes the vector of the features in two spans to the start of `slots` and `crossed`."""
    down = context[1] - context[0] + 1
    across = own[1] - own[0] + 1
    shift = np.uint64(64 - bits)
    norm = 1 / np.sqrt(down * across)
    for j in range(across):
        right = _spread(keys[own[0] + j - 1], _CANDIDATE) if j else _CANDIDATE
        slots[j] = right
        crossed[j] = values[own[0] + j - 1] if j else 1.0
    for i in range(down - 1, -1, -1):  # the first row comes last, since until then it holds the candidate's side
        left = _spread(keys[context[0] + i - 1], _CONTEXT) if i else _CONTEXT
        value = values[context[0] + i - 1] if i else 1.0
        for j in range(across):
            at = np.uint64(i * across + j)
            slots[at] = (left * slots[j]) >> shift
            crossed[at] = value * crossed[j] * norm


def predict(weights: Array, intercept: float, logistic: bool, batch: FeatureBatch) -> Floats:
    """The product of the weights with every candidate's vector, plus the intercept. It builds no vector."""
    bits = len(weights).bit_length() - 1
    scores = np.empty(len(batch.start))
    predict_into(weights, float(intercept), logistic, bits, *batch, *room_to_predict(len(batch.keys)), scores)
    return scores


def room_to_predict(features: int) -> tuple[Array, Floats, Array, Array]:
    size = features + 2
    return np.empty(size, np.uint64), np.empty(size), np.empty(size, np.uint64), np.zeros(_SLOTS_OF_KNOWN, np.uint64)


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
    """Candidates have many features in common, so each `distinct` one is crossed with the context once.

    `given` is what that gives, `places` has each feature's place among them, and `known` is a hash table of those.
    """
    shift = np.uint64(64 - bits)
    index = np.uint64  # a signed index would be checked for counting from the end
    for impression in range(len(context)):
        own = range(first[impression], first[impression + 1])
        origin = start[first[impression]]
        distinct[0], count = _CANDIDATE, index(1)
        for n in range(origin, stop[first[impression + 1] - 1]):
            right = distinct[count] = _spread(keys[index(n)], _CANDIDATE)
            slot = (right >> np.uint64(32)) % np.uint64(_SLOTS_OF_KNOWN)
            is_new = (known[slot] >= count) | (distinct[known[slot]] != right)  # a branch would often be mispredicted
            places[index(n - origin)] = known[slot] = count if is_new else known[slot]
            count += index(is_new)
        for place in range(count):
            given[place] = 0.0 + weights[(_CONTEXT * distinct[place]) >> shift]
        for n in range(context[impression], origin):
            left = _spread(keys[n], _CONTEXT)
            value = values[n]
            for place in range(count):
                given[place] += weights[(left * distinct[place]) >> shift] * value
        for candidate in own:
            total = 0.0 + given[0]
            for n in range(start[candidate], stop[candidate]):
                total += given[places[index(n - origin)]] * values[index(n)]
            size = (origin - context[impression] + 1) * (stop[candidate] - start[candidate] + 1)
            raw = total / np.sqrt(size) + intercept
            scores[candidate] = 1 / (1 + np.exp(700.0 if raw < -700 else -raw)) if logistic else raw


def learn_logistic(table: Floats, batch: FeatureBatch, targets: Floats, bits: int, rate: float, eps: float) -> None:
    """One AdaGrad step on the log loss of each impression's first candidate."""
    keys, features, context, first, start, stop = batch
    starts = start[first[:-1]]
    stops = stop[first[:-1]]
    sizes = np.append((starts - context + 1) * (stops - starts + 1), 0)
    room = np.empty((2, sizes.max()), np.uint64), np.empty((2, sizes.max()))
    _learn_logistic(table, keys, features, context, starts, stops, sizes, targets, bits, rate, eps, *room)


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
            spans = (context[following], starts[following]), (starts[following], stops[following])
            _cross(keys, features, spans[0], spans[1], bits, slots[1 - own], values[1 - own])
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


def moments(means: Floats, variances: Floats, batch: FeatureBatch, bits: int) -> Floats:
    """Each candidate's mean score, its variance, and the part of that which it shares with the other candidates."""
    _moments(means, variances, batch, bits, *_room_for_a_vector(batch), found := np.zeros((3, len(batch.start))))
    return found


@kernel
def _moments(
    means: Floats, variances: Floats, batch: FeatureBatch, bits: int, slots: Array, values: Floats, found: Floats
) -> None:
    for impression in range(len(batch.context)):
        context = batch.context[impression], batch.start[batch.first[impression]]
        for candidate in range(batch.first[impression], batch.first[impression + 1]):
            own = batch.start[candidate], batch.stop[candidate]
            _cross(batch.keys, batch.values, context, own, bits, slots, values)
            across = own[1] - own[0] + 1
            for n in range((context[1] - context[0] + 1) * across):
                found[0, candidate] += means[slots[n]] * values[n]
                found[1, candidate] += variances[slots[n]] * values[n] ** 2
                if n % across == 0:
                    found[2, candidate] += variances[slots[n]] * values[n] ** 2


@inlined
def _truncated_gaussian(margin: float) -> tuple[float, float]:
    """How far a standard Gaussian's mean rises, and by what share its variance falls, once it is above -margin."""
    margin = max(margin, -30.0)
    rise = math.sqrt(2 / math.pi) * math.exp(-margin * margin / 2) / math.erfc(-margin / math.sqrt(2))
    return rise, rise * (rise + margin)


def learn_probit(means: Floats, variances: Floats, batch: FeatureBatch, targets: Floats, bits: int) -> None:
    """One update for each impression's first candidate. A target between 0 and 1 mixes the two updates."""
    _learn_probit(means, variances, batch, targets, bits, *_room_for_a_vector(batch), np.zeros(len(means)))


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
            summed[slots[n]] += values[n]
        for n in range(size):
            values[n] = summed[slots[n]]
            summed[slots[n]] = 0.0
            variance = variance + variances[slots[n]] * values[n] * values[n]
            mean = mean + means[slots[n]] * values[n]
        spread = math.sqrt(1 + variance)
        margin = mean / spread
        up, sure_up = _truncated_gaussian(margin)
        down, sure_down = _truncated_gaussian(-margin)
        step = target * up - (1 - target) * down
        sure = target * sure_up + (1 - target) * sure_down
        for n, slot in enumerate(slots[:size]):
            means[slot] += values[n] * variances[slot] / spread * step
            variances[slot] *= 1 - (values[n] / spread) ** 2 * variances[slot] * sure
