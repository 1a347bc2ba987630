"""The kernels of the default model, whose log odds are a sum of parts.

| part | what it adds up | how it is learned |
|---|---|---|
| The context's main effects | A weight for each feature of the context | AdaGrad |
| The candidate's main effects | A weight for each of its features, and for its id | AdaGrad |
| The crosses | The vector of `bandit.crosses` | AdaGrad |
| The position | A weight for each | AdaGrad |
| The terms | A constant, the base score and history | A Kalman filter |

The first three are each multiplied by a gain, which the filter learns along with the terms. An AdaGrad weight is its
learning rate times a sum of steps, so to learn a part's gain is to learn its rate. The filter sees each part as it was
before the impression was learned, so a part that only fits noise loses its gain.
"""

from typing import NamedTuple

import numpy as np

from longplay.bandit.crosses import CANDIDATE_SIDE, CONTEXT_SIDE, cross, mixed, vector
from longplay.bandit.terms import BASE_SCORE, BASE_WEIGHT, FIRST_POSITION, POSITIONS, position_terms, terms_of
from longplay.features.batch import FeatureBatch, Keys, Singles
from longplay.kernels.compiling import inlined, kernel, prefetch
from longplay.schemas.columns import Array, Floats, Ints

# The columns of a table of AdaGrad. One read from memory brings them all.
WEIGHT = 0
_SQUARES = 1  # the sum of squared gradients
_SUMMED = 2  # a cross's value in the vector that is being learned, and 0 between steps

# The places of the filter's coefficients.
CONTEXT_GAIN = 0
CANDIDATE_GAIN = 1
CROSS_GAIN = 2
CONSTANT = 3
FIRST_TERM = 4
_COEFFICIENTS = FIRST_TERM + FIRST_POSITION

TUNE = np.array([0.02, 10.0, 10.0, 1e-6, 1e-7, 0.3, 1.0, 0.05, 1.0, 0.3, 0.5, 1.0, 0.0, 0.0, 0.0, 0.0])


class Parameters(NamedTuple):
    """All that the model has learned, as views of one array."""

    crosses: Floats
    main_effects: Floats
    positions: Floats
    coefficients: Floats
    covariance: Floats
    prior: Floats
    """The variance of each coefficient before anything is learned."""

    @classmethod
    def within(cls, state: Floats) -> "Parameters":
        slots = (len(state) - size_of_state(0)) // 5
        shapes = _shapes(slots)
        parts = np.split(state, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
        return cls(*(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)))


def _shapes(slots: int) -> list[tuple[int, ...]]:
    return [(slots, 3), (slots, 2), (POSITIONS, 2), (_COEFFICIENTS,), (_COEFFICIENTS, _COEFFICIENTS), (_COEFFICIENTS,)]


def size_of_state(slots: int) -> int:
    return sum(int(np.prod(shape)) for shape in _shapes(slots))


def unlearned_state(bits: int) -> Floats:
    state = np.zeros(size_of_state(2**bits))
    parameters = Parameters.within(state)
    parameters.coefficients[:CONSTANT] = TUNE[9:12]
    parameters.coefficients[FIRST_TERM + BASE_SCORE] = BASE_WEIGHT
    parameters.prior[:] = TUNE[5]
    parameters.prior[:CONSTANT] = TUNE[7]
    parameters.prior[CONSTANT] = TUNE[6]
    parameters.prior[FIRST_TERM + BASE_SCORE] = 0.05
    np.fill_diagonal(parameters.covariance, parameters.prior)
    return state


@inlined
def _main_slot(key: np.uint32, side: np.uint64, bits: int) -> np.uint64:
    """The context has the odd slots and the candidates have the even ones, since each side has a gain of its own."""
    slot = mixed(key, side) >> np.uint64(64 - bits)
    return slot | np.uint64(1) if side == CONTEXT_SIDE else slot & ~np.uint64(1)


def with_gains(parameters: Parameters) -> Singles:
    """Returns the main effects, each times the gain of its side."""
    weights = parameters.main_effects[:, WEIGHT].astype(np.float32)
    weights[1::2] *= np.float32(parameters.coefficients[CONTEXT_GAIN])
    weights[::2] *= np.float32(parameters.coefficients[CANDIDATE_GAIN])
    return weights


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
    for impression in range(len(context)):
        shared = term_weights[positions[impression]] if positions[impression] >= 0 else 0.0
        if len(main_effects):
            for n in range(context[impression], start[first[impression]]):
                shared += main_effects[_main_slot(keys[n], CONTEXT_SIDE, bits)] * values[n]
        for candidate in range(np.uint64(first[impression]), np.uint64(first[impression + 1])):
            total = shared
            if len(main_effects):
                for n in range(np.uint64(start[candidate]), np.uint64(stop[candidate])):
                    total += main_effects[_main_slot(keys[n], CANDIDATE_SIDE, bits)] * values[n]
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
    parts = np.ones(FIRST_TERM)
    _add_up_main_effects(
        parameters.main_effects, bits, batch.keys, batch.values, 0, batch.start[0], batch.stop[0], parts
    )
    parts[CROSS_GAIN] = parameters.crosses[slots, WEIGHT] @ values
    logit = parameters.coefficients[:FIRST_TERM] @ parts
    return float(1 / (1 + np.exp(min(-logit, 700.0))))


@kernel
def _add_up_main_effects(
    main_effects: Floats, bits: int, keys: Keys, values: Floats, context: int, start: int, stop: int, parts: Floats
) -> None:
    of_context = 0.0
    for n in range(context, start):
        of_context += main_effects[_main_slot(keys[n], CONTEXT_SIDE, bits), WEIGHT] * values[n]
    of_candidate = 0.0
    for n in range(start, stop):
        of_candidate += main_effects[_main_slot(keys[n], CANDIDATE_SIDE, bits), WEIGHT] * values[n]
    parts[CONTEXT_GAIN] = of_context
    parts[CANDIDATE_GAIN] = of_candidate


def learn(parameters: Parameters, shown: FeatureBatch, targets: Floats, bits: int, rate: float, eps: float) -> None:
    """Takes one step on the log loss of each impression, which has its shown candidate alone."""
    sizes = np.append((shown.start - shown.context + 1) * (shown.stop - shown.start + 1), 0)
    # These hold two vectors: that of the impression which is being learned, and that of the next.
    slots = np.empty((2, sizes.max()), np.uint64)
    values = np.empty((2, sizes.max()))
    terms = terms_of(shown)
    room = np.empty((2, FIRST_TERM + terms.shape[1]))
    positions = position_terms(shown) - FIRST_POSITION
    features = shown.keys, shown.values, shown.context, shown.start, shown.stop
    _learn(parameters, *features, terms, positions, sizes, targets, bits, rate, eps, slots, values, room, TUNE)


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
    room: Floats,
    tune: Floats,
) -> None:
    crosses = parameters.crosses
    main_effects = parameters.main_effects
    parts = room[0]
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
        _add_up_main_effects(main_effects, bits, keys, features, spans[0], spans[1], spans[2], parts)
        of_crosses = 0.0
        for n in range(sizes[impression]):
            of_crosses += crosses[slots[own, n], WEIGHT] * values[own, n]
            crosses[slots[own, n], _SUMMED] += values[own, n]  # crosses that collide are one, and take one step
        parts[CROSS_GAIN] = of_crosses
        parts[CONSTANT] = 1.0
        for term in range(terms.shape[1]):
            parts[FIRST_TERM + term] = terms[impression, term]
        position = positions[impression]
        logit = parameters.positions[position, WEIGHT] if position >= 0 else 0.0
        for n in range(len(parts)):
            logit += parameters.coefficients[n] * parts[n]
        predicted = 1 / (1 + np.exp(min(-logit, 700.0)))
        error = predicted - targets[impression]

        # 2. Take a step in each.
        _filter(parameters, parts, error, predicted * (1 - predicted), room[1], tune)
        if position >= 0:
            _step(parameters.positions, position, error, tune[8] * rate, tune[2] * eps)
        context_rate = rate / np.sqrt(max(starts[impression] - context[impression], 1))
        for n in range(context[impression], starts[impression]):
            slot = _main_slot(keys[n], CONTEXT_SIDE, bits)
            _step(main_effects, slot, error * features[n], context_rate, tune[2] * eps)
        feature_rate = rate / np.sqrt(stops[impression] - starts[impression]) * (1 - tune[12])
        for n in range(starts[impression], stops[impression]):
            slot = _main_slot(keys[n], CANDIDATE_SIDE, bits)
            own_rate = rate if n == starts[impression] else feature_rate
            _step(main_effects, slot, error * features[n], own_rate, tune[2] * eps)
        ahead = sizes[following]
        for n in range(sizes[impression]):
            if n < ahead:
                prefetch(crosses, slots[1 - own, n])
            slot = slots[own, n]
            gradient = error * crosses[slot, _SUMMED]
            crosses[slot, _SUMMED] = 0.0
            _step(crosses, slot, gradient, rate, eps)


@inlined
def _step(table: Floats, slot: int, gradient: float, rate: float, eps: float) -> None:
    table[slot, _SQUARES] += gradient * gradient
    table[slot, WEIGHT] -= rate * gradient / np.sqrt(table[slot, _SQUARES] + eps)


@inlined
def _filter(parameters: Parameters, parts: Floats, error: float, curvature: float, moved: Floats, tune: Floats) -> None:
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
    curvature = max(curvature, error * error * tune[13], 1e-4)
    damping = 1 / (1 + curvature * variance)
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
            covariance[n, n] += tune[3] if n < CONSTANT else tune[4]
    for gain in range(CONSTANT):
        coefficients[gain] = min(max(coefficients[gain], tune[0]), tune[1])
