"""Explains a policy's score of a card: by the models that it blends, and by the features that moved it."""

import logging
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from longplay.bandit.attribution import Attribution, Effort, attribute, shelf_means
from longplay.bandit.reward_model import FrozenModel, Predictions
from longplay.bandit.scorers import LinearScorer, NamedScorer, PickledScorer, ProbitScorer, TreeScorer
from longplay.bandit.snapshot import Snapshot
from longplay.bandit.withholding import ITEM, HashedWithholding, NamedWithholding, ScoredShelves, Withholding
from longplay.schemas.columns import Floats, Ints

log = logging.getLogger(__name__)

BASELINE = "baseline"
OTHER = "other"
MOST_REASONS = 5

_EFFORTS = {
    LinearScorer: Effort(slowness=1, references=32),
    ProbitScorer: Effort(slowness=2, references=32),
    TreeScorer: Effort(slowness=5, references=32),
    PickledScorer: Effort(slowness=100, references=8),
    NamedScorer: Effort(slowness=100, references=8),
}
_ROUNDING = 1e-12
"""An effect that is smaller than this share of the score is no reason."""
_UNRANKED = 1e100
"""`Choices` puts a score that is no finite number this far out."""


class Explanation(Struct, gc=False):
    """Why a policy gave a card its score."""

    score: float | None
    """The number that the policy ranked by. It is null if the card had none, and there are then no parts or reasons."""
    parts: dict[str, float]
    """Each blended model's part of the score, by its reward. They add up to the score."""
    reasons: dict[str, float]
    """The features that moved the score most, largest first, and then `other` and `baseline`. They add up to it too."""


class _Summand(NamedTuple):
    """One summand of the score. The arrays are by card, and `weight` is not in them yet."""

    name: str
    weight: float
    scores: Floats
    attribution: Attribution


def explain(snapshot: Snapshot, shelves: ScoredShelves, cards: Ints, key: bytes) -> list[Explanation]:
    """Explains some candidates, which are numbered through all the shelves. `key` is the signing key."""
    if not len(cards):
        return []
    predictions = Predictions(shelves.batch, key, shelves.named)
    scores = snapshot.acting_rule.explore.ranks_by(snapshot.choices(predictions))
    parts = _parts(snapshot, shelves, predictions, scores, cards, key)
    blend = _blended(parts, len(cards))
    names = list(blend.effects)
    effects = np.array(list(blend.effects.values())).reshape(len(names), len(cards)).T
    strongest = np.argsort(-np.abs(effects), axis=1, kind="stable")[:, :MOST_REASONS]
    by_card = zip(
        scores[cards].tolist(),
        np.array([part.weight * part.scores for part in parts]).reshape(len(parts), len(cards)).T.tolist(),
        blend.baseline.tolist(),
        strongest.tolist(),
        np.take_along_axis(effects, strongest, axis=1).tolist(),
        strict=True,
    )
    part_names = [part.name for part in parts]
    explanations = []
    for score, own_parts, baseline, numbers, values in by_card:
        if abs(score) >= _UNRANKED:
            explanations.append(Explanation(score=None, parts={}, reasons={}))
            continue
        least = _ROUNDING * max(abs(score), abs(baseline))
        reasons = {names[number]: value for number, value in zip(numbers, values, strict=True) if abs(value) > least}
        other = score - baseline - sum(reasons.values())
        reasons[OTHER] = other if abs(other) > least else 0.0
        reasons[BASELINE] = baseline
        explanations.append(
            Explanation(score=score, parts=dict(zip(part_names, own_parts, strict=True)), reasons=reasons)
        )
    return explanations


def mean_effects(snapshot: Snapshot, shelves: ScoredShelves, cards: Ints, key: bytes) -> dict[str, float]:
    """Returns how far each name moves the scores of these cards, up or down, and under `OTHER` all the rest."""
    predictions = Predictions(shelves.batch, key, shelves.named)
    scores = snapshot.acting_rule.explore.ranks_by(snapshot.choices(predictions))
    cards = cards[np.abs(scores[cards]) < _UNRANKED]
    if not len(cards):
        return {}
    blend = _blended(_parts(snapshot, shelves, predictions, scores, cards, key), len(cards))
    effects = np.array([*blend.effects.values(), scores[cards] - blend.baseline])
    effects[-1] -= effects[:-1].sum(axis=0)
    sizes = np.abs(effects).mean(axis=1).tolist()
    least = _ROUNDING * np.abs(scores[cards]).max()
    return {name: size for name, size in zip([*blend.effects, OTHER], sizes, strict=True) if size > least}


def _parts(
    snapshot: Snapshot, shelves: ScoredShelves, predictions: Predictions, scores: Floats, cards: Ints, key: bytes
) -> list[_Summand]:
    """`scores` are what the policy ranks all the candidates by."""
    rule = snapshot.acting_rule
    first = shelves.batch.first
    if rule.scores or rule.explore.needs == {"items"}:
        name = f"scores.{rule.scores}" if rule.scores else ITEM
        return [_Summand(name=name, weight=1.0, scores=scores[cards], attribution=_all_to(name, scores, first, cards))]
    total = sum(snapshot.weights.values())
    is_belief = "spread" in rule.explore.needs
    parts = []
    for reward, weight in sorted(snapshot.weights.items()):
        model = snapshot.models[reward]
        own = scores if is_belief else predictions.of(model)
        attribution = _attribution(model, shelves, own, cards, key, is_belief)
        parts.append(_Summand(name=reward, weight=weight / total, scores=own[cards], attribution=attribution))
    return parts


def _attribution(
    model: FrozenModel, shelves: ScoredShelves, scores: Floats, cards: Ints, key: bytes, is_belief: bool
) -> Attribution:
    """With `is_belief`, the policy ranks by a probit model's mean score, and not by its probability."""
    scorer = model.scorer
    first = shelves.batch.first
    withholding: Withholding
    if isinstance(scorer, NamedScorer):
        if scorer.holds_bandit(key) or shelves.named is None or not all(shelves.named):
            return _all_to(ITEM, scores, first, cards)  # a bandit knows nothing of a candidate but its id
        withholding = NamedWithholding.of(model, shelves.batch, shelves.named, key)
    elif isinstance(scorer, ProbitScorer) and is_belief:
        withholding = HashedWithholding.of(model, shelves, lambda batch: scorer.belief(batch)[0])
    else:
        withholding = HashedWithholding.of(model, shelves, lambda batch: scorer.score(batch, key))
    is_river = isinstance(scorer, NamedScorer | PickledScorer)
    is_probability = scorer.logistic if isinstance(scorer, LinearScorer) else not (is_river or is_belief)
    try:
        return attribute(withholding, cards, _EFFORTS[type(scorer)], is_probability)
    except Exception as error:
        if not is_river:
            raise
        # It has scored the candidates as they are, so this must fail neither a page nor a learner.
        log.debug("A river model cannot score without some of its features: %r", error)
        return _all_to(OTHER, scores, first, cards)._replace(effects={})


def _all_to(name: str, scores: Floats, first: Ints, cards: Ints) -> Attribution:
    """Puts each card's whole lead over the mean of its shelf down to one name."""
    baseline = shelf_means(scores, first, np.abs(scores) < _UNRANKED)[cards]
    return Attribution(baseline=baseline, effects={name: scores[cards] - baseline})


def _blended(parts: list[_Summand], cards: int) -> Attribution:
    baseline = np.zeros(cards)
    effects: dict[str, Floats] = {}
    for part in parts:
        baseline += part.weight * part.attribution.baseline
        for name, effect in part.attribution.effects.items():
            effects[name] = effects.get(name, 0.0) + part.weight * effect
    return Attribution(baseline=baseline, effects=effects)
