"""The vector of crosses that linear models see, and its compiled product with their weights.

Add a constant to the context and to the candidate, and take the product of each feature of one
with each of the other. That gives a bias, the features alone, and all crosses. Each is hashed to
one of 2**bits slots. The vector is divided by the root of its size, so that one learning rate
suits few features and many.
"""

from typing import NamedTuple

import numpy as np

from longplay.features.batch import FeatureBatch, Keys
from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.columns import Array, Floats, Ints

CONTEXT_SIDE = np.uint64(0x9E3779B97F4A7C15)
CANDIDATE_SIDE = np.uint64(0xC2B2AE3D27D4EB4F)
_SLOTS_OF_KNOWN = 1024

_Span = tuple[int, int]
"""The start and the stop of some features in a batch."""


class PredictionRoom(NamedTuple):
    """The scratch arrays of `predict_into`, which describes them."""

    distinct: Array
    given: Floats
    places: Array
    known: Array


@inlined
def mixed(key: np.uint32, side: np.uint64) -> np.uint64:
    """Hashes a key to an odd 64-bit number that differs by side. The top bits of a product of two are a slot."""
    product = (np.uint64(key) + np.uint64(1)) * side
    return (product ^ (product >> np.uint64(32))) * side | np.uint64(1)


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
    cross(keys, values, context, own, bits, slots, crossed)


@inlined
def cross(keys: Keys, values: Floats, context: _Span, own: _Span, bits: int, slots: Array, crossed: Floats) -> None:
    """Writes the vector of the features in two spans to the start of `slots` and `crossed`.

    It has a row for each feature of the context, and a column for each of the candidate. Number 0 is the constant.
    """
    rows = context[1] - context[0] + 1
    columns = own[1] - own[0] + 1
    shift = np.uint64(64 - bits)
    norm = 1 / np.sqrt(rows * columns)
    for j in range(columns):
        right = mixed(keys[own[0] + j - 1], CANDIDATE_SIDE) if j else CANDIDATE_SIDE
        slots[j] = right
        crossed[j] = values[own[0] + j - 1] if j else 1.0
    for i in range(rows - 1, -1, -1):  # the first row comes last, since until then it holds the candidate's side
        left = mixed(keys[context[0] + i - 1], CONTEXT_SIDE) if i else CONTEXT_SIDE
        value = values[context[0] + i - 1] if i else 1.0
        for j in range(columns):
            at = np.uint64(i * columns + j)
            slots[at] = (left * slots[j]) >> shift
            crossed[at] = value * crossed[j] * norm


def predict(weights: Array, intercept: float, batch: FeatureBatch) -> Floats:
    """Returns the product of the weights with every candidate's vector, plus the intercept. It builds no vector."""
    bits = len(weights).bit_length() - 1
    scores = np.empty(len(batch.start))
    room = room_to_predict(len(batch.keys))
    predict_into(
        weights,
        float(intercept),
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
        distinct[0] = CANDIDATE_SIDE
        count = index(1)
        for n in range(origin, stop[first[impression + 1] - 1]):
            right = mixed(keys[index(n)], CANDIDATE_SIDE)
            distinct[count] = right
            slot = (right >> np.uint64(32)) % np.uint64(_SLOTS_OF_KNOWN)
            is_new = (known[slot] >= count) | (distinct[known[slot]] != right)  # a branch would often be mispredicted
            found = count if is_new else known[slot]
            places[index(n - origin)] = found
            known[slot] = found
            count += index(is_new)

        # 2. Cross each with the context. Adding to 0.0 makes a weight of single precision double.
        for place in range(count):
            given[place] = 0.0 + weights[(CONTEXT_SIDE * distinct[place]) >> shift]
        for n in range(context[impression], origin):
            left = mixed(keys[n], CONTEXT_SIDE)
            value = values[n]
            for place in range(count):
                given[place] += weights[(left * distinct[place]) >> shift] * value

        # 3. Add up each candidate's features.
        for candidate in own:
            total = 0.0 + given[0]
            for n in range(start[candidate], stop[candidate]):
                total += given[places[index(n - origin)]] * values[index(n)]
            size = (origin - context[impression] + 1) * (stop[candidate] - start[candidate] + 1)
            scores[candidate] = total / np.sqrt(size) + intercept
