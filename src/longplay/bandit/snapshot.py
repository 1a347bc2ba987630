"""A policy at one moment. The same object is scored in shadow, published and served."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
from msgspec import Struct, structs

from longplay.bandit.choices import Choices, ItemRecord
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.items import ItemTable
from longplay.bandit.reward_model import FrozenModel, Predictions
from longplay.bandit.scorers import NamedScorer, PickledScorer, ProbitScorer
from longplay.schemas.columns import Floats
from longplay.schemas.times import NEVER_MS, rfc3339

Blend = dict[str, float]
"""The weight of each reward."""


class Snapshot(Struct, dict=True):
    """A snapshot holds what a policy learned from the impressions shown before `cut_ms`. It never changes."""

    stored_as: ClassVar[str] = "snapshot"

    policy: str
    rule: Rule
    number: int = 0
    """A policy's snapshots count up from 1."""
    cut_ms: int = NEVER_MS
    effective_ms: int = NEVER_MS
    models: dict[str, FrozenModel] = {}
    """The model of each reward."""
    weights: Blend = {}
    """The weights of the models whose predictions it ranks by."""
    items: ItemTable | None = None

    @classmethod
    def unlearned(cls, policy: str, rule: Rule) -> "Snapshot":
        """Returns what a policy serves before its first snapshot. That is uniform, unless it has scores to go by."""
        return cls(policy=policy, rule=rule.until_learned)

    @cached_property
    def id(self) -> str | None:
        return rfc3339(self.cut_ms) if self.number else None

    @cached_property
    def needs_names(self) -> bool:
        return any(isinstance(model.scorer, NamedScorer) for model in self.models.values())

    @property
    def is_signed(self) -> bool:
        """Whether it takes the signing key to load. A stock linear model is frozen as plain weights, and does not."""
        return any(isinstance(model.scorer, NamedScorer | PickledScorer) for model in self.models.values())

    def with_weights(self, weights: Blend) -> "Snapshot":
        return structs.replace(self, weights=weights)

    def without_exploration(self) -> "Snapshot":
        return structs.replace(self, rule=structs.replace(self.rule, explore=EpsilonGreedy(epsilon=0), floor=0))

    def for_serving(self) -> "Snapshot":
        """Returns a copy without the models that have no weight, which only a tuned policy's evaluation needs."""
        return structs.replace(self, models={reward: self.models[reward] for reward in self.weights})

    def scores(self, predictions: Predictions) -> Floats:
        if not self.weights:
            return np.zeros(len(predictions.batch.start))
        return blended(self.weights, lambda reward: predictions.of(self.models[reward]))

    @property
    def acting_rule(self) -> Rule:
        """The rule that it follows. While no model is ready, a policy with a base score still ranks by that."""
        return self.rule.until_learned if self.rule.base_score and not self.weights else self.rule

    @cached_property
    def scores_each_slot(self) -> bool:
        """Whether the candidates that are left must be scored again for each slot of a slate."""
        return any(self.models[reward].scores_each_slot for reward in self.weights)

    def choices(self, predictions: Predictions) -> Choices:
        """Returns what its rule goes by. A candidate that lacks the score which the rule ranks by comes last."""
        batch = predictions.batch
        rule = self.acting_rule
        items = self.items.record(batch) if self.items else ItemRecord()
        if "spread" in rule.explore.needs and self.weights:
            [model] = self.models.values()
            assert isinstance(model.scorer, ProbitScorer)
            scores, spread = model.scorer.belief(model.prepared(batch))
            return Choices(scores, batch.first, spread, items)
        scores = batch.score(rule.scores) if rule.scores else self.scores(predictions)
        return Choices(scores, batch.first, items=items)

    def probabilities(self, predictions: Predictions) -> Floats:
        """Returns the probability of every candidate that is on offer."""
        choices = self.choices(predictions)
        offers = predictions.offers
        if offers and (offers.slots is not None or offers.offered.candidates is not None):
            choices = choices.among(offers.offered.candidates, offers.offered.first, offers.slots)
        return self.acting_rule(choices)


def blended(weights: Blend, predictions: Callable[[str], Floats]) -> Floats:
    """Returns the weighted mean of the predictions of some rewards.

    >>> blended({"a": 1, "b": 3}, {"a": np.array([0.5]), "b": np.array([0.1])}.get).round(6)
    array([0.2])
    """
    if len(weights) == 1:
        [reward] = weights
        return predictions(reward)
    total = sum(weights.values())
    return np.asarray(sum(weight / total * predictions(reward) for reward, weight in sorted(weights.items())))


def in_order_of_effect(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    """Returns the snapshots that will ever be in effect. They must be given in the order of their cuts.

    The newest whose time has come is in effect. So once the delay is shortened, a new one overtakes some that wait.
    """
    kept: list[Snapshot] = []
    for snapshot in reversed(snapshots):
        if not kept or snapshot.effective_ms < kept[-1].effective_ms:
            kept.append(snapshot)
    return kept[::-1]
