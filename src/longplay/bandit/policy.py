"""One policy: when its snapshots are cut from its models, and when each takes effect."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from longplay.bandit.exploration import Rule
from longplay.bandit.items import ItemTable
from longplay.bandit.models import FeatureForm
from longplay.bandit.reward_model import LearnFrom, ModelDefinition, Predictions, RewardModel, named_errors
from longplay.bandit.snapshot import Blend, Snapshot, in_order_of_effect
from longplay.features.batch import FeatureBatch
from longplay.schemas.columns import Floats
from longplay.schemas.setting_types import SettingsTable
from longplay.schemas.times import Duration, period_end

Tune = Callable[[str, int], Blend]
"""A function that gives the weights of a tuned policy, from its name and the time of the snapshot."""


def metric_model(metric: str) -> str:
    """Returns the name under which a learner stores the model of a metric. No policy's name has a space."""
    return f"model of {metric}"


class PolicyDefinition(Struct, frozen=True):
    """A policy as the settings declare it."""

    blend: Blend
    """Each reward that it learns, with its weight. It is empty for a policy that learns nothing."""
    model: str | None
    """The name of its model, or None if it needs none."""
    params: SettingsTable
    rule: Rule
    learn_from: LearnFrom = "impressions"
    snapshot_every: Duration | None = None
    tuned: bool = False
    """Whether its weights are chosen anew at each snapshot. `blend` is then where they start."""
    features: FeatureForm = "hashed"
    history: bool = True
    """Whether its models see the user's history and cluster."""

    @property
    def weights(self) -> Blend:
        """The blend without the rewards that have no weight."""
        return {reward: weight for reward, weight in self.blend.items() if weight}

    @property
    def models(self) -> list[ModelDefinition]:
        """The definition of the model of each reward that it learns."""
        if not self.model:
            return []
        return [
            ModelDefinition(
                reward=reward,
                model=self.model,
                params=self.params,
                learn_from=self.learn_from,
                features=self.features,
                history=self.history,
                base_score=self.rule.base_score,
            )
            for reward in self.blend
        ]


class Schedule(NamedTuple):
    """The timing of snapshots: how often they are cut, and how long each waits to take effect."""

    every_ms: int
    lag_ms: int
    """The time from a snapshot's cut to the moment when it could really be serving."""


class PolicyState(Struct):
    """The stored state of a policy: its snapshot in effect, those that wait, and its counts by item."""

    serving: Snapshot
    models: dict[str, int] = {}
    """By reward, the place of its model among those of the `Learner`."""
    items: ItemTable | None = None
    cut_ms: int | None = None
    """The time of the next cut. It is None while nothing new has been learned."""
    waiting: list[Snapshot] = []

    @classmethod
    def new(cls, name: str, rule: Rule) -> "PolicyState":
        items = ItemTable.empty() if "items" in rule.explore.needs else None
        return cls(serving=Snapshot.unlearned(name, rule), items=items)


class Policy:
    """A policy cuts snapshots of its models on a schedule, and puts each in effect when its time comes."""

    def __init__(
        self,
        name: str,
        definition: PolicyDefinition,
        schedule: Schedule,
        models: Mapping[str, RewardModel],
        state: PolicyState,
    ) -> None:
        self.name = name
        self.definition = definition
        self._models = models
        self._state = state
        self._every_ms = definition.snapshot_every or schedule.every_ms
        self._lag_ms = schedule.lag_ms
        state.waiting = in_order_of_effect(state.waiting)

    @property
    def serving(self) -> Snapshot:
        """The snapshot in effect."""
        return self._state.serving

    @property
    def snapshots(self) -> list[Snapshot]:
        """The snapshots that are in effect or wait, oldest first. What a policy starts with is not one."""
        return [each for each in (self._state.serving, *self._state.waiting) if each.number]

    def change_rule(self) -> None:
        """Gives its snapshots the exploration of its definition. What they have learned stays."""
        state = self._state
        rule = self.definition.rule
        state.serving = structs.replace(state.serving, rule=rule if state.serving.number else rule.until_learned)
        state.waiting = [structs.replace(each, rule=rule) for each in state.waiting]

    def advance(self, time_ms: int, cut: list[Snapshot], tune: Tune | None) -> int:
        """Cuts and activates the snapshots that are due by `time_ms`. Returns the next time at which one may be.

        A new snapshot is appended to `cut`. The time must not go back.
        """
        state = self._state
        if state.cut_ms is not None and state.cut_ms <= time_ms:
            snapshot = self._snapshot(state.cut_ms, tune)
            cut.append(snapshot)
            state.waiting = in_order_of_effect([*state.waiting, snapshot])
            state.cut_ms = None
        while state.waiting and state.waiting[0].effective_ms <= time_ms:
            state.serving = state.waiting.pop(0)
        cut_ms = period_end(time_ms, self._every_ms)
        if state.cut_ms is not None:
            cut_ms = min(state.cut_ms, cut_ms)  # snapshot_every may have been shortened
            state.cut_ms = cut_ms
        return min(cut_ms, state.waiting[0].effective_ms) if state.waiting else cut_ms

    def start_serving(self, time_ms: int, tune: Tune) -> Snapshot | None:
        """Replaces its snapshots with one that is in effect at once. Returns it, or None if nothing is learned."""
        state = self._state
        if state.cut_ms is None and not (state.waiting or state.serving.number):
            return None
        state.serving = structs.replace(self._snapshot(time_ms, tune), number=1, effective_ms=time_ms)
        state.waiting = []
        state.cut_ms = None
        return state.serving

    def probabilities(self, predictions: Predictions) -> Floats:
        """Returns the probability of every candidate under the snapshot in effect."""
        with named_errors(self.name, self.definition.model):
            return self.serving.probabilities(predictions)

    def observe(self, shown: FeatureBatch, rewards: Floats, time_ms: int, weights: Floats) -> None:
        """Takes note of impressions that its models have learned, which lie in the period that holds `time_ms`.

        `weights` are 1 / (K × propensity). Only EXP3 uses them: one weight of a thousand would throw a model far off.
        """
        state = self._state
        if state.items:
            # On its own traffic no weight of EXP3 is above 1/ε. On another policy's, that is the cap.
            most = 1 / getattr(self.definition.rule.explore, "epsilon", 1)
            state.items.learn(shown, rewards, np.minimum(weights, most))
        if state.cut_ms is None:
            state.cut_ms = period_end(time_ms, self._every_ms)

    def _snapshot(self, cut_ms: int, tune: Tune | None) -> Snapshot:
        state = self._state
        blend = tune(self.name, cut_ms) if tune and self.definition.tuned else self.definition.blend
        latest = state.waiting[-1] if state.waiting else state.serving
        models = {reward: model.freeze() for reward, model in self._models.items() if model.is_ready}
        weights = {reward: weight for reward, weight in blend.items() if weight and reward in models}
        items = state.items.freeze() if state.items else None
        return Snapshot(
            policy=self.name,
            rule=self.definition.rule,
            number=latest.number + 1,
            cut_ms=cut_ms,
            effective_ms=cut_ms + self._lag_ms,
            models=models,
            weights=weights,
            items=items,
        )
