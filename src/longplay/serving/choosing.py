"""Chooses a candidate for one slot of each decision.

A server often has only one decision at a time, and then making small arrays costs several times the arithmetic. So the
usual policy, which is ε-greedy on linear models, is worked out in two kernels that give the same numbers. They keep
Python's lock: letting go of it wakes any thread that waits, which also costs more than the arithmetic.
"""

from collections.abc import Sequence

import numpy as np

from longplay.bandit.choices import epsilon_greedy_probability, greedy_in_place
from longplay.bandit.crosses import predict_into, room_to_predict
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.reward_model import FrozenModel, Predictions
from longplay.bandit.scorers import LinearScorer
from longplay.bandit.snapshot import Snapshot
from longplay.features.batch import FeatureBatch, unpack_into
from longplay.features.hashing import hash_candidate, without_candidate
from longplay.features.scaler import Scaler, scale_in_place
from longplay.kernels.compiling import exclusive_kernel, kernel
from longplay.schemas.columns import Array, Floats, Ints, Objects
from longplay.schemas.events import SentScores
from longplay.schemas.lists import WORD_BYTES

Choice = tuple[int, float]
"""The place of a candidate, and the probability that it had."""

_MOST_FEATURES = 2**13
"""The size of the largest decision that is worked out alone. A larger one would keep Python's lock for too long."""
_room = (
    np.empty(_MOST_FEATURES, np.uint32),
    np.empty((2, _MOST_FEATURES)),
    np.empty((5, _MOST_FEATURES + 1), np.int64),
    *room_to_predict(_MOST_FEATURES),
)
"""The scratch arrays of `_add_scores`, from `keys` on. Threads can share them, since it keeps Python's lock."""


def choose(
    snapshot: Snapshot,
    features: Sequence[bytes],
    draws: Sequence[float],
    key: bytes,
    scores: Sequence[SentScores] | None,
    named: Objects | None,
) -> list[Choice]:
    """Returns the choice of each decision.

    `draws` are uniform between 0 and 1. `scores` and `named` are the columns that some policies need.
    """
    if len(features) == 1:
        choice = _alone(snapshot, features[0], draws[0])
        if choice:
            return [choice]
    batch = FeatureBatch.of(features)
    edges = batch.first.tolist()
    own_scores = _scores_named(snapshot.rule.scores, scores, edges) if snapshot.rule.scores and scores else None
    probabilities = snapshot.probabilities(Predictions(batch, key, named), own_scores)
    return [_draw(probabilities, edges[row], edges[row + 1], draw) for row, draw in enumerate(draws)]


def _scores_named(name: str, scores: Sequence[SentScores], edges: list[int]) -> Floats:
    """Returns each candidate's score of that name, or NaN. `edges` say where each decision's candidates start."""
    found = np.full(edges[-1], np.nan)
    for start, own in zip(edges, scores, strict=False):
        found[start : start + len(own)] = [candidate.get(name) for candidate in own]
    return found


def load_kernels() -> None:
    """Loads the default model's kernels, so that a ready server does not stop to compile for its first snapshot."""
    model = FrozenModel(Scaler.empty(), HashedRegressor(bits=4).freeze())
    try_out(Snapshot("", Rule(EpsilonGreedy()), models={"": model}, weights={"": 1}), b"")
    without_candidate(hash_candidate("", {}), 0)


def try_out(snapshot: Snapshot, key: bytes) -> None:
    """Chooses with a snapshot alone and in a batch, so that no decision waits while it is unpickled or compiled."""
    for decisions in 1, 2:
        choose(snapshot, [hash_candidate("", {})] * decisions, [0.0] * decisions, key, None, None)


def _alone(snapshot: Snapshot, features: bytes, draw: float) -> Choice | None:
    """Makes one choice by the quick path. Returns None unless the policy is ε-greedy on linear models."""
    epsilon = snapshot.rule.plain_epsilon
    weights = snapshot.weights
    size = len(features) // WORD_BYTES
    if epsilon is None or not weights or size > _MOST_FEATURES:
        return None
    scores = np.empty(size)
    total = sum(weights.values())
    count = 0
    scores.fill(0)  # `np.zeros` would let go of Python's lock
    for reward, weight in sorted(weights.items()):
        model = snapshot.models[reward]
        scorer = model.scorer
        if not isinstance(scorer, LinearScorer):
            return None
        bits = len(scorer.weights).bit_length() - 1
        count = _add_scores(
            features,
            model.scaler.table,
            scorer.weights,
            float(scorer.intercept),
            scorer.logistic,
            bits,
            weight / total,
            scores,
            *_room,
        )
    return _epsilon_greedy(scores, count, epsilon, float(snapshot.rule.floor), draw)


@exclusive_kernel
def _add_scores(
    features: bytes,
    moments: Floats,
    weights: Array,
    intercept: float,
    logistic: bool,
    bits: int,
    share: float,
    scores: Floats,
    keys: Array,
    reals: Floats,
    spans: Ints,
    distinct: Array,
    given: Floats,
    places: Array,
    known: Array,
) -> int:
    """Adds one model's share to `scores`, and returns the number of candidates."""
    size = len(features) // WORD_BYTES
    keys = keys[:size]
    values = reals[0, :size]
    own = reals[1]
    sizes = spans[0, :1]
    context = spans[1, :1]
    first = spans[2, :2]
    start = spans[3]
    stop = spans[4]
    sizes[0] = len(features)
    count: int = unpack_into(features, sizes, keys, values, context, first, start, stop)
    scale_in_place(moments, keys, values)
    predict_into(
        weights,
        intercept,
        logistic,
        bits,
        keys,
        values,
        context,
        first,
        start,
        stop,
        distinct,
        given,
        places,
        known,
        own,
    )
    for n in range(count):
        scores[n] += share * own[n]
    return count


@exclusive_kernel
def _epsilon_greedy(scores: Floats, count: int, epsilon: float, floor: float, draw: float) -> Choice:
    """Replaces the first `count` scores by their probabilities, and draws one candidate."""
    greedy_in_place(scores, 0, count)
    for n in range(count):
        scores[n] = epsilon_greedy_probability(scores[n], count, epsilon, floor)
    return _draw(scores, 0, count, draw)


@kernel
def _draw(probabilities: Floats, start: int, stop: int, left: float) -> Choice:
    """Picks the candidate in whose share of the probability the uniform draw `left` falls.

    Whatever the rounding, the probability that it returns is above 0 and at most 1.
    """
    place = 0
    propensity = 1.0
    for n in range(start, stop):
        if probabilities[n] > 0 and left >= 0 and stop - start > 1:
            place = n - start
            propensity = probabilities[n] if probabilities[n] < 1 else 1.0
        left -= probabilities[n]
    return place, propensity
