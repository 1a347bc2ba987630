"""Scores the candidates of each decision once, and chooses one for each of its slots.

A server often has only one decision at a time, and then making small arrays costs several times the arithmetic. So the
usual policy, which is ε-greedy on linear models, is worked out in two kernels that give the same numbers. They keep
Python's lock: letting go of it wakes any thread that waits, which also costs more than the arithmetic.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from longplay.bandit.additive import add_uncrossed
from longplay.bandit.crosses import predict_into, room_to_predict
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.reward_model import FrozenModel, Predictions
from longplay.bandit.scorers import LinearScorer
from longplay.bandit.snapshot import Snapshot
from longplay.bandit.terms import FIRST_HISTORY, FIRST_POSITION, NO_HISTORY, NO_SCORES, Inputs, fill_terms
from longplay.features.batch import FeatureBatch, Singles, unpack_into
from longplay.features.hashing import hash_candidate, without_candidate
from longplay.features.scaler import Scaler, scale_in_place
from longplay.kernels.compiling import exclusive_kernel
from longplay.schemas.columns import Array, Floats, Ints, objects, offsets_of
from longplay.schemas.events import SentScores
from longplay.schemas.history import History
from longplay.schemas.impressions import ScoreLists
from longplay.schemas.lists import WORD_BYTES
from longplay.serving.draws import UNDRAWN, Choice, epsilon_greedy, pick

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


class Asked(Struct, gc=False):
    """What a snapshot needs to fill some slots of one decision."""

    features: bytes
    """The hashed context and candidates."""
    draws: list[float]
    """A number between 0 and 1 for each slot. There is only one if the snapshot `scores_each_slot`."""
    slots: int = 1
    """How many slots the whole decision has. They share ε."""
    position: int = 1
    """The position of the first of those slots."""
    scores: SentScores = ()
    history: History | None = None
    named: bytes = b""
    """The packed `NamedImpression`, if the snapshot `needs_names`."""
    shown: list[int] | None = None
    """The place that another policy has drawn in each of those slots. Only their probabilities are then wanted."""

    def shown_in(self, slot: int) -> int:
        return UNDRAWN if self.shown is None else self.shown[slot]


def choose(snapshot: Snapshot, asked: Sequence[Asked], key: bytes) -> list[list[Choice]]:
    """Returns the choice of each slot of each decision."""
    if len(asked) == 1:
        alone = _alone(snapshot, asked[0])
        if alone:
            return [alone]
    named = objects([each.named for each in asked]) if snapshot.needs_names else None
    rule = snapshot.acting_rule
    choices = snapshot.choices(Predictions(_batch(asked, rule), key, named))
    chosen: list[list[Choice]] = [[] for _ in asked]
    unfinished = list(zip(asked, chosen, strict=True))
    while True:
        if any(each.slots > 1 for each, _ in unfinished):
            choices = choices.among(None, choices.first, np.array([each.slots for each, _ in unfinished]))
        probabilities = rule(choices)
        edges = choices.first.tolist()
        is_left = np.ones(edges[-1], bool)
        for row, (each, own) in enumerate(unfinished):
            slot = len(own)
            place, propensity = pick(probabilities, edges[row], edges[row + 1], each.draws[slot], each.shown_in(slot))
            own.append((place, propensity))
            if len(own) < len(each.draws):
                is_left[edges[row] + place] = False
            else:
                is_left[edges[row] : edges[row + 1]] = False
        unfinished = [(each, own) for each, own in unfinished if len(own) < len(each.draws)]
        if not unfinished:
            return chosen
        choices = choices.among(is_left, np.unique(offsets_of(is_left)[choices.first]), None)


def _batch(asked: Sequence[Asked], rule: Rule) -> FeatureBatch:
    """Either all decisions have a history, or none has."""
    histories = [each.history for each in asked if each.history is not None]
    assert len(histories) in (0, len(asked))
    return FeatureBatch.of([each.features for each in asked])._replace(
        position=np.array([each.position for each in asked]),
        history=History.concat(histories) if histories else None,
        scores=ScoreLists.of([each.scores for each in asked]) if rule.sent_score else None,
    )


def load_kernels() -> None:
    """Loads the default model's kernels, so that a ready server does not stop to compile for its first snapshot."""
    inputs = Inputs(history=True, base_score=None, score_scaler=Scaler.empty(slots=1))
    model = FrozenModel(Scaler.empty(), HashedRegressor(bits=4).freeze(), inputs)
    try_out(Snapshot("", Rule(EpsilonGreedy()), models={"": model}, weights={"": 1}), b"")
    without_candidate(hash_candidate("", {}), 0)


def try_out(snapshot: Snapshot, key: bytes) -> None:
    """Chooses with a snapshot alone and in a batch, so that no decision waits while it is unpickled or compiled."""
    history = History(names=[], values=np.empty((1, 0), np.float32), first=np.arange(2), user_cluster=np.array([-1]))
    asked = Asked(features=hash_candidate("", {}), draws=[0.0], history=history)
    for decisions in 1, 2:
        choose(snapshot, [asked] * decisions, key)


def _alone(snapshot: Snapshot, asked: Asked) -> list[Choice] | None:
    """Makes one decision by the quick path. Returns None unless the policy is ε-greedy on linear models."""
    epsilon = snapshot.rule.plain_epsilon
    weights = snapshot.weights
    size = len(asked.features) // WORD_BYTES
    if epsilon is None or not weights or size + 2 > _MOST_FEATURES:  # a model adds two words at most
        return None
    scores = np.empty(size)
    total = sum(weights.values())
    count = 0
    scores.fill(0)  # `np.zeros` would let go of Python's lock
    base_score = snapshot.rule.base_score
    base_scores = np.array([each.get(base_score) for each in asked.scores], float) if base_score else NO_SCORES
    history = NO_HISTORY if asked.history is None else np.ascontiguousarray(asked.history.values)
    for reward, weight in sorted(weights.items()):
        model = snapshot.models[reward]
        scorer = model.scorer
        inputs = model.inputs
        if not isinstance(scorer, LinearScorer) or inputs is None or (base_score and not len(base_scores)):
            return None
        columns, scales = inputs.columns(asked.history)
        count = _add_scores(
            inputs.context_words(asked.history) + asked.features,
            model.scaler.table,
            model.scaler.tail_table,
            inputs.score_scaler.table,
            inputs.score_scaler.tail_table,
            base_scores,
            history,
            columns,
            scales,
            FIRST_POSITION + inputs.position if inputs.position >= 0 else -1,
            scorer.weights,
            scorer.main_effects,
            scorer.terms,
            float(scorer.intercept),
            scorer.logistic,
            scorer.bits,
            weight / total,
            scores,
            *_room,
        )
    floor = float(snapshot.rule.floor)
    probabilities = np.empty(count)
    return [
        epsilon_greedy(scores, count - slot, epsilon / asked.slots, floor, draw, asked.shown_in(slot), probabilities)
        for slot, draw in enumerate(asked.draws)
    ]


@exclusive_kernel
def _add_scores(
    features: bytes,
    moments: Floats,
    tails: Floats,
    score_moments: Floats,
    score_tails: Floats,
    base_scores: Floats,
    history: Singles,
    columns: Ints,
    scales: Singles,
    position_term: int,
    weights: Array,
    main_effects: Singles,
    term_weights: Floats,
    intercept: float,
    logistic: bool,
    bits: int,
    share: float,
    scores: Floats,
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
