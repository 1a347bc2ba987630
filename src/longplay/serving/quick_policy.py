"""The quick path of one decision by a policy that ranks by linear models, or by the candidates' own scores.

A server often has only one decision at a time, and then making small arrays costs several times the arithmetic. So one
kernel scores it and, under ε-greedy, another draws. Both give the same numbers as a batch. They keep Python's lock:
letting go of it wakes any thread that waits, which also costs more than the arithmetic.
"""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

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


class QuickPolicy(Struct, gc=False):
    """All that the kernels need of a snapshot."""

    models: list[_LinearModel]
    """This is empty for a policy that ranks by the candidates' own scores."""
    sent_score: str | None
    epsilon: float | None
    """This is None for any rule but the usual one."""
    floor: float

    def scores(self, asked: Asked) -> Floats | None:
        """Returns each candidate's score, or None for a decision that needs the general path."""
        sent = NO_SCORES
        if self.sent_score:
            if not asked.scores:
                return None
            sent = np.array([each.get(self.sent_score) for each in asked.scores], float)
            if not self.models:
                return sent
        size = len(asked.features) // WORD_BYTES
        if size + 2 > _MOST_FEATURES:  # a model adds two words at most
            return None
        history = asked.history
        values = NO_HISTORY if history is None else np.ascontiguousarray(history.values)
        scores = np.empty(size)
        scores.fill(0)  # `np.zeros` would let go of Python's lock
        count = 0
        for inputs, arguments in self.models:
            columns, scales = inputs.columns(history)
            features = inputs.context_words(history) + asked.features
            count = _add_scores(features, sent, values, columns, scales, scores, *arguments)
        return scores[:count]

    def choose(self, scores: Floats, asked: Asked) -> list[Choice]:
        """Returns the choice of each slot by the usual rule. It uses `scores` up."""
        assert self.epsilon is not None
        epsilon = self.epsilon / asked.slots
        count = len(scores)
        scratch = np.empty(count)
        chosen = []
        for slot, draw in enumerate(asked.draws):
            shown = asked.shown_in(slot)
            chosen.append(epsilon_greedy(scores, count - slot, epsilon, self.floor, draw, shown, scratch))
        return chosen


def quick_policy(snapshot: Snapshot) -> QuickPolicy | None:
    """Returns None for any other kind of policy. The result is kept on the snapshot, outside its stored fields."""
    kept = snapshot.__dict__
    if "quick_policy" not in kept:
        kept["quick_policy"] = _quick_policy(snapshot)
    found: QuickPolicy | None = kept["quick_policy"]
    return found


def _quick_policy(snapshot: Snapshot) -> QuickPolicy | None:
    rule = snapshot.acting_rule
    models = [] if rule.scores else _linear_models(snapshot)
    if rule.explore.needs != {"scores"} or not (rule.scores or models):
        return None
    return QuickPolicy(models=models, sent_score=rule.sent_score, epsilon=rule.plain_epsilon, floor=float(rule.floor))


def _linear_models(snapshot: Snapshot) -> list[_LinearModel]:
    """Returns the models that it ranks by, or none unless all are linear."""
    total = sum(snapshot.weights.values())
    models = []
    for reward, weight in sorted(snapshot.weights.items()):
        model = snapshot.models[reward]
        scorer = model.scorer
        inputs = model.inputs
        if not isinstance(scorer, LinearScorer) or inputs is None:
            return []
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
    return models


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
