"""Scores the candidates of each decision once, and chooses one for each of its slots."""

from collections.abc import Sequence

import numpy as np

from longplay.bandit.choices import Choices
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.hashed import HashedRegressor
from longplay.bandit.reward_model import FrozenModel, Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.bandit.terms import Inputs
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, without_candidate
from longplay.features.scaler import Scaler
from longplay.schemas.columns import objects, offsets_of
from longplay.schemas.history import History
from longplay.schemas.impressions import ScoreLists
from longplay.serving.asked import Asked
from longplay.serving.draws import Choice, pick
from longplay.serving.quick_policy import quick_policy


def choose(snapshot: Snapshot, asked: Sequence[Asked], key: bytes) -> list[list[Choice]]:
    """Returns the choice of each slot of each decision."""
    quick = quick_policy(snapshot) if len(asked) == 1 else None
    if quick and (scores := quick.scores(asked[0])) is not None:
        if quick.epsilon is not None:
            return [quick.choose(scores, asked[0])]
        return _drawn(snapshot.acting_rule, Choices(scores, np.array([0, len(scores)])), asked)
    named = objects([each.named for each in asked]) if snapshot.needs_names else None
    rule = snapshot.acting_rule
    return _drawn(rule, snapshot.choices(Predictions(_batch(asked, rule), key, named)), asked)


def _drawn(rule: Rule, choices: Choices, asked: Sequence[Asked]) -> list[list[Choice]]:
    """Draws the first slot of every decision, then the second from the candidates that are left, and so on."""
    if len(asked) == 1 and asked[0].slots == 1:
        [alone] = asked
        return [[pick(rule(choices), 0, len(choices.scores), alone.draws[0], alone.shown_in(0))]]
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
