"""Trains some policies together, so that those with equal models share them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from longplay.bandit.policy import Policy, PolicyDefinition, PolicyState, Schedule, Tune, metric_model
from longplay.bandit.reward_model import ModelDefinition, ModelState, RewardModel
from longplay.bandit.snapshot import Snapshot
from longplay.features.batch import FeatureBatch
from longplay.schemas.columns import Array, Floats, Objects


class LearnerState(Struct):
    """The stored state of a learner. Each policy names its models by their places in `models`."""

    policies: dict[str, PolicyState] = {}
    models: list[ModelState] = []


class _Subset(NamedTuple):
    """Some of a batch's impressions: their features, and their rows in the batch."""

    features: FeatureBatch
    rows: Array | slice


class Learner:
    """A learner trains each distinct model of some policies once.

    A new policy starts afresh, so it shares only a model that has learned nothing. Stored models never merge.
    """

    def __init__(
        self, definitions: Mapping[str, PolicyDefinition], schedule: Schedule, key: bytes, state: LearnerState
    ) -> None:
        self.key = key
        self._state = state
        self._models: list[RewardModel] = []
        self.policies: dict[str, Policy] = {}
        state.policies = {
            name: state.policies.get(name) or PolicyState.new(name, definition.rule)
            for name, definition in definitions.items()
        }
        # This maps a stored model's old place to its new one. A model that no policy uses any more is dropped.
        new_places: dict[int, int] = {}
        for name, definition in definitions.items():
            own = state.policies[name]
            stored = own.models
            own.models = {}
            for wanted in definition.models:
                old = stored.get(wanted.reward)
                if old is None:
                    own.models[wanted.reward] = self._unlearned_model(wanted, name)
                    continue
                if old not in new_places:
                    new_places[old] = self._add_model(wanted, name, state.models[old])
                own.models[wanted.reward] = new_places[old]
            models = {reward: self._models[place] for reward, place in own.models.items()}
            self.policies[name] = Policy(name, definition, schedule, models, own)
        self._used_by_policies: set[int] = set()
        """The places of the models that a declared policy uses. Only evaluation uses the others."""
        for name, own in state.policies.items():
            if not name.startswith(metric_model("")):
                self._used_by_policies.update(own.models.values())

    def advance(self, time_ms: int, tune: Tune | None = None) -> tuple[list[Snapshot], list[int]]:
        """Returns the snapshots that were due to be cut by `time_ms`, and the time of each policy's next change."""
        cut: list[Snapshot] = []
        next_changes_ms = [policy.advance(time_ms, cut, tune) for policy in self.policies.values()]
        return cut, next_changes_ms

    def learn(
        self,
        shown: FeatureBatch,
        rewards: Mapping[str, Floats],
        streamed: Array,
        time_ms: int,
        weights: Floats,
        sampled: Array | None = None,
        named: Objects | None = None,
    ) -> None:
        """Learns from impressions that all lie before the times that `advance` returned. A reward may be missing.

        A model that only evaluation uses learns from the `sampled` alone, so that its cost falls with the sample.
        """
        subsets = self._subsets(shown, streamed, sampled)
        for place, model in enumerate(self._models):
            reward = model.definition.reward
            source = model.definition.learn_from if place in self._used_by_policies else "sample"
            if reward in rewards and source in subsets:
                features, rows = subsets[source]
                model.learn(features, rewards[reward][rows], None if named is None else named[rows])
        for policy in self.policies.values():
            known = [reward for reward in policy.definition.blend if reward in rewards]
            if known and policy.definition.learn_from in subsets:
                features, rows = subsets[policy.definition.learn_from]
                policy.observe(features, rewards[known[0]][rows], time_ms, weights[rows])

    def _subsets(self, shown: FeatureBatch, streamed: Array, sampled: Array | None) -> dict[str, _Subset]:
        """Returns what a model may learn from: all "impressions", the "streams" and the "sample".

        One that is empty, or that is sure to go unused, is left out.
        """
        subsets = {"impressions": _Subset(features=shown, rows=slice(None))}
        if streamed.any() and any(each.definition.learn_from == "streams" for each in self.policies.values()):
            subsets["streams"] = _subset(shown, streamed)
        if sampled is None or sampled.all():
            subsets["sample"] = subsets["impressions"]
        elif sampled.any():
            subsets["sample"] = _subset(shown, sampled)
        return subsets

    def save(self) -> LearnerState:
        self._state.models = [model.save() for model in self._models]
        return self._state

    def _unlearned_model(self, wanted: ModelDefinition, policy: str) -> int:
        """Returns the place of a model of this definition that has learned nothing, which it adds if need be."""
        for place, model in enumerate(self._models):
            if model.definition == wanted and not model.has_learned:
                return place
        return self._add_model(wanted, policy, ModelState())

    def _add_model(self, definition: ModelDefinition, policy: str, state: ModelState) -> int:
        self._models.append(RewardModel(definition, policy, self.key, state))
        return len(self._models) - 1


def _subset(shown: FeatureBatch, wanted: Array) -> _Subset:
    rows = np.flatnonzero(wanted)
    return _Subset(features=shown.only(np.zeros_like(rows), rows), rows=rows)
