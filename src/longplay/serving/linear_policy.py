"""The quick path of one decision by the usual policy, which is ε-greedy on linear models.

A server often has only one decision at a time, and then making small arrays costs several times the arithmetic. So it
is worked out in two kernels that give the same numbers as a batch. They keep Python's lock: letting go of it wakes any
thread that waits, which also costs more than the arithmetic.
"""

from typing import Any, NamedTuple

import numpy as np

from longplay.bandit.additive import add_uncrossed
from longplay.bandit.crosses import predict_into, room_to_predict
from longplay.bandit.scorers import LinearScorer
from longplay.bandit.snapshot import Snapshot
from longplay.bandit.terms import FIRST_HISTORY, FIRST_POSITION, NO_HISTORY, NO_SCORES, Inputs, fill_terms
from longplay.features.batch import Singles, unpack_into
from longplay.features.scaler import scale_in_place
from longplay.kernels.compiling import exclusive_kernel
from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.lists import WORD_BYTES
from longplay.serving.asked import Asked
from longplay.serving.draws import Choice, epsilon_greedy

_MOST_FEATURES = 2**13
"""The size of the largest decision that is worked out alone. A larger one would keep Python's lock for too long."""
_room: tuple[Array, ...] = (
    np.empty(_MOST_FEATURES, np.uint32),
    np.empty((2, _MOST_FEATURES)),
    np.empty((6, _MOST_FEATURES + 1), np.int64),
    np.empty((_MOST_FEATURES, FIRST_POSITION), np.float32),
    *room_to_predict(_MOST_FEATURES),
)
"""The scratch arrays of `_add_scores`, from `keys` on. Threads can share them, since it keeps Python's lock."""


class _LinearModel(NamedTuple):
    inputs: Inputs
    arguments: tuple[Any, ...]
    """The arguments of `_add_scores` that are the same in every decision, from `moments` on."""


class LinearPolicy(NamedTuple):
    """All that the kernels need of a snapshot."""

    models: list[_LinearModel]
    epsilon: float
    floor: float
    base_score: str | None

    def choose(self, asked: Asked) -> list[Choice] | None:
        """Returns the choice of each slot, or None for a decision that needs the general path."""
        size = len(asked.features) // WORD_BYTES
        if size + 2 > _MOST_FEATURES or (self.base_score and not asked.scores):  # a model adds two words at most
            return None
        base_scores = NO_SCORES
        if self.base_score:
            base_scores = np.array([each.get(self.base_score) for each in asked.scores], float)
        history = asked.history
        values = NO_HISTORY if history is None else np.ascontiguousarray(history.values)
        scores = np.empty(size)
        scores.fill(0)  # `np.zeros` would let go of Python's lock
        count = 0
        for inputs, arguments in self.models:
            columns, scales = inputs.columns(history)
            features = inputs.context_words(history) + asked.features
            count = _add_scores(features, base_scores, values, columns, scales, scores, *arguments)
        epsilon = self.epsilon / asked.slots
        scratch = np.empty(count)
        chosen = []
        for slot, draw in enumerate(asked.draws):
            shown = asked.shown_in(slot)
            chosen.append(epsilon_greedy(scores, count - slot, epsilon, self.floor, draw, shown, scratch))
        return chosen


def linear_policy(snapshot: Snapshot) -> LinearPolicy | None:
    """Returns None for any other kind of policy. The result is kept on the snapshot, outside its stored fields."""
    kept = snapshot.__dict__
    if "linear_policy" not in kept:
        kept["linear_policy"] = _linear_policy(snapshot)
    found: LinearPolicy | None = kept["linear_policy"]
    return found


def _linear_policy(snapshot: Snapshot) -> LinearPolicy | None:
    rule = snapshot.rule
    if rule.plain_epsilon is None or not snapshot.weights:
        return None
    total = sum(snapshot.weights.values())
    models = []
    for reward, weight in sorted(snapshot.weights.items()):
        model = snapshot.models[reward]
        scorer = model.scorer
        inputs = model.inputs
        if not isinstance(scorer, LinearScorer) or inputs is None:
            return None
        arguments = (
            model.scaler.table,
            model.scaler.tail_table,
            inputs.score_scaler.table,
            inputs.score_scaler.tail_table,
            FIRST_POSITION + inputs.position if inputs.position >= 0 else -1,
            scorer.weights,
            scorer.main_effects,
            scorer.terms,
            float(scorer.intercept),
            scorer.logistic,
            scorer.bits,
            weight / total,
            *_room,
        )
        models.append(_LinearModel(inputs, arguments))
    return LinearPolicy(models=models, epsilon=rule.plain_epsilon, floor=float(rule.floor), base_score=rule.base_score)


@exclusive_kernel
def _add_scores(
    features: bytes,
    base_scores: Floats,
    history: Singles,
    columns: Ints,
    scales: Singles,
    scores: Floats,
    moments: Floats,
    tails: Floats,
    score_moments: Floats,
    score_tails: Floats,
    position_term: int,
    weights: Array,
    main_effects: Singles,
    term_weights: Floats,
    intercept: float,
    logistic: bool,
    bits: int,
    share: float,
    keys: Array,
    reals: Floats,
    spans: Ints,
    terms: Singles,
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
    positions = spans[5]
    sizes[0] = len(features)
    positions[0] = position_term
    count: int = unpack_into(features, sizes, keys, values, context, first, start, stop)
    scale_in_place(moments, tails, keys, values)
    fill_terms(score_moments, score_tails, base_scores, history, columns, scales, count, terms)
    predict_into(
        weights, intercept, bits, keys, values, context, first, start, stop, distinct, given, places, known, own
    )
    width = FIRST_HISTORY + len(columns)
    add_uncrossed(
        main_effects,
        bits,
        term_weights,
        width,
        keys,
        values,
        context,
        first,
        start,
        stop,
        terms,
        positions,
        logistic,
        own,
    )
    for n in range(count):
        scores[n] += share * own[n]
    return count
