"""The kernels of the default model, whose log odds are a sum of parts.

| part | what it adds up | how it is learned |
|---|---|---|
| The context | A weight for each of its features | AdaGrad, with a gain |
| The candidate's features | A weight for each | AdaGrad, with a gain |
| Its numbers | A weight for the narrow range in which each lies, so an effect may bend | AdaGrad, with a gain |
| The item | A weight for its id | AdaGrad, with a gain |
| The crosses | The vector of `bandit.crosses` | AdaGrad, with a gain |
| The position | A weight for each | AdaGrad |
| The terms | A constant, the item's exposure, the base score and history | A Kalman filter |

A gain multiplies its part, and the filter learns it along with the terms. An AdaGrad weight is its learning rate times
a sum of steps, so to learn a part's gain is to learn its rate. The filter sees each part as it was before the
impression was learned, so a part that only fits noise loses its gain.

Exposure is the logarithm of how much has been learned of an item. A log seldom shows what its ranker thought poor,
and this lets the model learn that such an item is not an average one.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from longplay.bandit.crosses import CANDIDATE_SIDE, CONTEXT_SIDE, cross, mixed, vector
from longplay.bandit.terms import BASE_SCORE, BASE_WEIGHT, FIRST_POSITION, POSITIONS, position_terms, terms_of
from longplay.features.batch import FeatureBatch, Keys, Singles
from longplay.features.scan import MAGNITUDE
from longplay.kernels.compiling import inlined, kernel, prefetch
from longplay.schemas.columns import Array, Floats, Ints

# The columns of a table of AdaGrad. One read from memory brings them all.
WEIGHT = 0
_SQUARES = 1  # the sum of squared gradients
_SUMMED = 2  # a cross's value in the vector that is being learned, and 0 between steps

# The places of the filter's coefficients. Those before the constant are the gains.
CONTEXT_GAIN = 0
FEATURE_GAIN = 1
RANGE_GAIN = 2
ITEM_GAIN = 3
CROSS_GAIN = 4
CONSTANT = 5
EXPOSURE = 6
FIRST_TERM = 7
_COEFFICIENTS = FIRST_TERM + FIRST_POSITION

_OWNERS = (ITEM_GAIN, FEATURE_GAIN, ITEM_GAIN, CONTEXT_GAIN, ITEM_GAIN, FEATURE_GAIN, ITEM_GAIN, RANGE_GAIN)
"""The part that owns a slot of the main effects, by the slot's last three bits. A slot can have only one gain."""

_FIRST_GAINS = 0.3, 0.3, 0.3, 0.3, 1.5
_LEAST_GAIN = 0.01
_MOST_GAIN = 10.0
_SMALL_VARIANCE = 0.05
"""This is the prior variance of the gains, of exposure and of the base score."""
_HISTORY_VARIANCE = 0.3
_DRIFT = 2e-7
"""Each impression adds this to the variance of each coefficient, so the filter never stops learning."""
_CONSTANT_DRIFT = 1e-5
_LEAST_CURVATURE = 1e-4
_EPS_FACTOR = 3.0
"""A gain can raise the rate, so the first steps may be smaller than `eps` alone would make them."""
_POSITION_RATE = 2.0
_RANGES_IN_A_DEVIATION = 4.0
_EXPOSURE_MEMORY = 1000


class Parameters(NamedTuple):
    """All that the model has learned, as views of one array."""

    crosses: Floats
    main_effects: Floats
    positions: Floats
    coefficients: Floats
    covariance: Floats
    prior: Floats
    """The variance of each coefficient before anything is learned."""
    usual_exposure: Floats
    """The mean exposure of the latest shown items, and how many that is of."""

    @classmethod
    def within(cls, state: Floats) -> "Parameters":
        size_of_a_slot = _size(1) - _size(0)
        shapes = _shapes((len(state) - _size(0)) // size_of_a_slot)
        edges = pairwise(accumulate(map(math.prod, shapes), initial=0))
        return cls(*(state[start:stop].reshape(shape) for (start, stop), shape in zip(edges, shapes, strict=True)))


def _shapes(slots: int) -> list[tuple[int, ...]]:
    """Returns the shape of each field of `Parameters`. They are part of the stored format."""
    filter_shapes = [(_COEFFICIENTS,), (_COEFFICIENTS, _COEFFICIENTS), (_COEFFICIENTS,)]
    return [(slots, 3), (slots, 2), (POSITIONS, 2), *filter_shapes, (2,)]


def _size(slots: int) -> int:
    return sum(map(math.prod, _shapes(slots)))


def unlearned_state(bits: int) -> Floats:
    state = np.zeros(_size(2**bits))
    parameters = Parameters.within(state)
    parameters.coefficients[:CONSTANT] = _FIRST_GAINS
    parameters.coefficients[FIRST_TERM + BASE_SCORE] = BASE_WEIGHT
    parameters.prior[:] = _HISTORY_VARIANCE
    parameters.prior[: FIRST_TERM + BASE_SCORE + 1] = _SMALL_VARIANCE
    parameters.prior[CONSTANT] = 1.0
    np.fill_diagonal(parameters.covariance, parameters.prior)
    return state


def state_of_crosses(crosses: Floats) -> Floats:
    """Returns a state that predicts as these crosses alone do. Its other parts have yet to earn their gains."""
    state = unlearned_state(len(crosses).bit_length() - 1)
    parameters = Parameters.within(state)
    parameters.crosses[:] = crosses
    parameters.coefficients[:CONSTANT] = _LEAST_GAIN
    parameters.coefficients[CROSS_GAIN] = 1.0
    return state


@inlined
def _item_slot(key: np.uint32, shift: np.uint64) -> np.uint64:
    return (mixed(key, CANDIDATE_SIDE) >> shift) & ~np.uint64(0b001)


@inlined
def _feature_slot(key: np.uint32, shift: np.uint64) -> np.uint64:
    return (mixed(key, CANDIDATE_SIDE) >> shift) & ~np.uint64(0b010) | np.uint64(0b001)


@inlined
def _context_slot(key: np.uint32, shift: np.uint64) -> np.uint64:
    return (mixed(key, CONTEXT_SIDE) >> shift) & ~np.uint64(0b100) | np.uint64(0b011)


@inlined
def _range_slot(key: np.uint32, value: float, shift: np.uint64) -> np.uint64:
    """A scaled value is within six standard deviations. Beyond eight, which only river's interface has, all are one."""
    number = np.uint64((min(max(value, -8.0), 8.0) + 8) * _RANGES_IN_A_DEVIATION)
    return (mixed(key, CANDIDATE_SIDE) * (number * CONTEXT_SIDE | np.uint64(1)) >> shift) | np.uint64(0b111)


def with_gains(parameters: Parameters) -> tuple[Singles, Singles]:
    """Returns the crosses and the main effects, each times its gain. An item's includes what its exposure is worth."""
    crosses = np.empty(len(parameters.crosses), np.float32)
    main_effects = np.empty(len(parameters.main_effects), np.float32)
    _with_gains(parameters, crosses, main_effects)
    return crosses, main_effects


def constant_of(parameters: Parameters) -> float:
    """Returns the log odds of a candidate of which nothing is known."""
    coefficients = parameters.coefficients
    return float(coefficients[CONSTANT] - coefficients[EXPOSURE] * parameters.usual_exposure[0])


@kernel
def _with_gains(parameters: Parameters, crosses: Singles, weights: Singles) -> None:
    main_effects = parameters.main_effects
    coefficients = parameters.coefficients
    gain = np.float32(coefficients[CROSS_GAIN])
    for slot in range(len(crosses)):
        crosses[slot] = np.float32(parameters.crosses[slot, WEIGHT]) * gain
    for slot in range(len(weights)):
        weight = 0.0
        if main_effects[slot, _SQUARES]:
            owner = _OWNERS[slot & 0b111]
            weight = coefficients[owner] * main_effects[slot, WEIGHT]
            if owner == ITEM_GAIN:
                weight += coefficients[EXPOSURE] * np.log1p(main_effects[slot, _SQUARES])
        weights[slot] = weight


@kernel
def add_uncrossed(
    main_effects: Singles,
    bits: int,
    term_weights: Floats,
    width: int,
    keys: Keys,
    values: Floats,
    context: Ints,
    first: Ints,
    start: Ints,
    stop: Ints,
    terms: Singles,
    positions: Ints,
    logistic: bool,
    scores: Floats,
) -> None:
    """Adds the main effects, the first `width` terms and the position to `scores`, and then applies the link."""
    shift = np.uint64(64 - bits)
    for impression in range(len(context)):
        shared = term_weights[positions[impression]] if positions[impression] >= 0 else 0.0
        if len(main_effects):
            for n in range(context[impression], start[first[impression]]):
                shared += main_effects[_context_slot(keys[n], shift)] * values[n]
        for candidate in range(np.uint64(first[impression]), np.uint64(first[impression + 1])):
            total = shared
            if len(main_effects):
                total += main_effects[_item_slot(keys[start[candidate]], shift)]
                for n in range(np.uint64(start[candidate] + 1), np.uint64(stop[candidate])):
                    total += main_effects[_feature_slot(keys[n], shift)] * values[n]
                    if keys[n] & MAGNITUDE:
                        total += main_effects[_range_slot(keys[n], values[n], shift)]
            for term in range(width):
                total += term_weights[term] * terms[candidate, term]
            raw = scores[candidate] + total
            if logistic:
                exponent = 700.0 if raw < -700 else -raw  # more would overflow
                raw = 1 / (1 + np.exp(exponent))
            scores[candidate] = raw


def predict_one(parameters: Parameters, batch: FeatureBatch, bits: int) -> float:
    """Predicts for a lone candidate with no terms, without the cost of freezing the model."""
    slots, values = vector(batch, 0, 0, bits)
    parts = np.empty(FIRST_TERM)
    spans = 0, batch.start.item(0), batch.stop.item(0)
    _add_up_main_effects(parameters, bits, batch.keys, batch.values, spans, parts)
    parts[CROSS_GAIN] = parameters.crosses[slots, WEIGHT] @ values
    logit = float(parameters.coefficients[:FIRST_TERM] @ parts)
    return float(1 / (1 + np.exp(min(-logit, 700.0))))


@kernel
def _add_up_main_effects(
    parameters: Parameters, bits: int, keys: Keys, values: Floats, spans: tuple[int, int, int], parts: Floats
) -> None:
    """Fills in the `parts` before the terms, but for the crosses.

    `spans` says where the context starts, where the candidate does, and where that stops.
    """
    context, start, stop = spans
    table = parameters.main_effects
    shift = np.uint64(64 - bits)
    of_context = 0.0
    for n in range(context, start):
        of_context += table[_context_slot(keys[n], shift), WEIGHT] * values[n]
    of_features = 0.0
    of_ranges = 0.0
    for n in range(start + 1, stop):
        of_features += table[_feature_slot(keys[n], shift), WEIGHT] * values[n]
        if keys[n] & MAGNITUDE:
            of_ranges += table[_range_slot(keys[n], values[n], shift), WEIGHT]
    item = _item_slot(keys[start], shift)
    parts[CONTEXT_GAIN] = of_context
    parts[FEATURE_GAIN] = of_features
    parts[RANGE_GAIN] = of_ranges
    parts[ITEM_GAIN] = table[item, WEIGHT]
    parts[CONSTANT] = 1.0
    parts[EXPOSURE] = np.log1p(table[item, _SQUARES]) - parameters.usual_exposure[0]


def learn(parameters: Parameters, shown: FeatureBatch, targets: Floats, bits: int, rate: float, eps: float) -> None:
    """Takes one step on the log loss of each impression, which has its shown candidate alone."""
    sizes = np.append((shown.start - shown.context + 1) * (shown.stop - shown.start + 1), 0)
    # These hold two vectors: that of the impression which is being learned, and that of the next.
    slots = np.empty((2, sizes.max()), np.uint64)
    values = np.empty((2, sizes.max()))
    terms = terms_of(shown)
    parts, moved = np.empty((2, FIRST_TERM + terms.shape[1]))
    positions = position_terms(shown) - FIRST_POSITION
    examples = shown.keys, shown.values, shown.context, shown.start, shown.stop, terms, positions, sizes, targets
    _learn(parameters, *examples, bits, rate, _EPS_FACTOR * eps, slots, values, parts, moved)


@kernel
def _learn(
    parameters: Parameters,
    keys: Keys,
    features: Floats,
    context: Ints,
    starts: Ints,
    stops: Ints,
    terms: Singles,
    positions: Ints,
    sizes: Ints,
    targets: Floats,
    bits: int,
    rate: float,
    eps: float,
    slots: Array,
    values: Floats,
    parts: Floats,
    moved: Floats,
) -> None:
    crosses = parameters.crosses
    # Waiting for memory is much of a step, so the next impression's rows are fetched during this one's update.
    for impression in range(-1, len(targets)):  # the first round only looks ahead
        own = impression & 1
        following = impression + 1
        if following < len(targets):
            context_span = context[following], starts[following]
            candidate_span = starts[following], stops[following]
            cross(keys, features, context_span, candidate_span, bits, slots[1 - own], values[1 - own])
        if impression < 0:
            continue

        # 1. Add up each part, and predict.
        spans = context[impression], starts[impression], stops[impression]
        _add_up_main_effects(parameters, bits, keys, features, spans, parts)
        of_crosses = 0.0
        for n in range(sizes[impression]):
            of_crosses += crosses[slots[own, n], WEIGHT] * values[own, n]
            crosses[slots[own, n], _SUMMED] += values[own, n]  # crosses that collide are one, and take one step
        parts[CROSS_GAIN] = of_crosses
        for term in range(terms.shape[1]):
            parts[FIRST_TERM + term] = terms[impression, term]
        position = positions[impression]
        logit = parameters.positions[position, WEIGHT] if position >= 0 else 0.0
        for n in range(len(parts)):
            logit += parameters.coefficients[n] * parts[n]
        predicted = 1 / (1 + np.exp(min(-logit, 700.0)))
        error = predicted - targets[impression]

        # 2. Take a step in each.
        _filter(parameters, parts, error, max(predicted * (1 - predicted), _LEAST_CURVATURE), moved)
        _step_main_effects(parameters.main_effects, bits, keys, features, spans, error, rate, eps)
        if position >= 0:
            _step(parameters.positions, position, error, _POSITION_RATE * rate, eps)
        ahead = sizes[following]
        for n in range(sizes[impression]):
            if n < ahead:
                prefetch(crosses, slots[1 - own, n])
            slot = slots[own, n]
            gradient = error * crosses[slot, _SUMMED]
            crosses[slot, _SUMMED] = 0.0
            _step(crosses, slot, gradient, rate, eps)
        usual = parameters.usual_exposure
        usual[1] = min(usual[1] + 1, _EXPOSURE_MEMORY)
        usual[0] += parts[EXPOSURE] / usual[1]


@inlined
def _step(table: Floats, slot: int | np.uint64, gradient: float, rate: float, eps: float) -> None:
    table[slot, _SQUARES] += gradient * gradient
    table[slot, WEIGHT] -= rate * gradient / np.sqrt(table[slot, _SQUARES] + eps)


@inlined
def _step_main_effects(
    table: Floats,
    bits: int,
    keys: Keys,
    values: Floats,
    spans: tuple[int, int, int],
    error: float,
    rate: float,
    eps: float,
) -> None:
    """The more features a side has, the smaller is the step of each. The id's is always whole."""
    context, start, stop = spans
    shift = np.uint64(64 - bits)
    context_rate = rate / np.sqrt(max(start - context, 1))
    for n in range(context, start):
        _step(table, _context_slot(keys[n], shift), error * values[n], context_rate, eps)
    _step(table, _item_slot(keys[start], shift), error, rate, eps)
    feature_rate = rate / np.sqrt(stop - start)
    for n in range(start + 1, stop):
        _step(table, _feature_slot(keys[n], shift), error * values[n], feature_rate, eps)
        if keys[n] & MAGNITUDE:
            _step(table, _range_slot(keys[n], values[n], shift), error, feature_rate, eps)


@inlined
def _filter(parameters: Parameters, parts: Floats, error: float, curvature: float, moved: Floats) -> None:
    """Takes one step of an extended Kalman filter. `moved` is scratch space, for the covariance times the parts."""
    covariance = parameters.covariance
    coefficients = parameters.coefficients
    size = len(parts)
    for n in range(size):
        moved[n] = 0.0
    for row in range(size):
        part = parts[row]
        if part:
            for n in range(size):
                moved[n] += covariance[row, n] * part
    variance = 0.0
    for n in range(size):
        variance += parts[n] * moved[n]
    damping = 1 / (1 + curvature * max(variance, 0.0))
    root = np.sqrt(curvature * damping)
    for n in range(size):
        coefficients[n] -= error * damping * moved[n]
        moved[n] *= root
    for row in range(size):
        factor = moved[row]
        for n in range(size):
            covariance[row, n] -= factor * moved[n]
    for n in range(size):
        if covariance[n, n] < parameters.prior[n]:
            covariance[n, n] += _CONSTANT_DRIFT if n == CONSTANT else _DRIFT
    for gain in range(CONSTANT):
        coefficients[gain] = min(max(coefficients[gain], _LEAST_GAIN), _MOST_GAIN)
