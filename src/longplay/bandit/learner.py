"""Trains some policies together, so that those with equal models share them."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from longplay.bandit.policy import Policy, PolicyDefinition, PolicyState, Schedule, Tune, metric_model
from longplay.bandit.reward_model import ModelDefinition, ModelState, RewardModel
from longplay.bandit.snapshot import Snapshot
from longplay.features.hashing import FeatureBatch
from longplay.schemas.columns import Array, Floats, Objects


class LearnerState(Struct):
    policies: dict[str, PolicyState] = {}
    models: list[ModelState] = []


class Learner:
    """A new policy starts afresh, so it shares only a model that has learned nothing. Stored models never merge."""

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
        places: dict[int, int] = {}
        """From a stored model's old place to its new one. A model that no policy uses any more is dropped."""
        for name, definition in definitions.items():
            own = state.policies[name]
            stored = own.models
            own.models = {}
            for wanted in definition.models:
                old = stored.get(wanted.reward)
                if old is not None and old not in places:
                    places[old] = self._add(wanted, name, state.models[old])
                own.models[wanted.reward] = self._new(wanted, name) if old is None else places[old]
            models = {reward: self._models[place] for reward, place in own.models.items()}
            self.policies[name] = Policy(name, definition, schedule, models, own)
        declared = (own for name, own in state.policies.items() if not name.startswith(metric_model("")))
        self._of_policies = {place for own in declared for place in own.models.values()}

    def advance(self, time_ms: int, tune: Tune | None = None) -> tuple[list[Snapshot], list[int]]:
        """Returns the snapshots that were due to be cut by `time_ms`, and the time of each policy's next change."""
        cut: list[Snapshot] = []
        return cut, [policy.advance(time_ms, cut, tune) for policy in self.policies.values()]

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
        """Learn from impressions that all lie before the times that `advance` returned. A reward may be missing.

        A model that only evaluation uses learns from the `sampled` alone, so that its cost falls with the sample.
        """
        sources: dict[str, tuple[FeatureBatch, Array | slice]] = {"impressions": (shown, slice(None))}
        if streamed.any() and any(each.definition.learn_from == "streams" for each in self.policies.values()):
            sources["streams"] = _part(shown, streamed)
        if sampled is None or sampled.all():
            sources["sample"] = sources["impressions"]
        elif sampled.any():
            sources["sample"] = _part(shown, sampled)
        for place, model in enumerate(self._models):
            source = model.definition.learn_from if place in self._of_policies else "sample"
            if model.definition.reward in rewards and source in sources:
                batch, kept = sources[source]
                model.learn(batch, rewards[model.definition.reward][kept], None if named is None else named[kept])
        for policy in self.policies.values():
            known = [reward for reward in policy.definition.blend if reward in rewards]
            if known and policy.definition.learn_from in sources:
                batch, kept = sources[policy.definition.learn_from]
                policy.observe(batch, rewards[known[0]][kept], time_ms, weights[kept])

    def save(self) -> LearnerState:
        self._state.models = [model.save() for model in self._models]
        return self._state

    def _new(self, wanted: ModelDefinition, policy: str) -> int:
        for place, model in enumerate(self._models):
            if model.definition == wanted and not model.has_learned:
                return place
        return self._add(wanted, policy, ModelState())

    def _add(self, definition: ModelDefinition, policy: str, state: ModelState) -> int:
        self._models.append(RewardModel(definition, policy, self.key, state))
        return len(self._models) - 1


def _part(shown: FeatureBatch, wanted: Array) -> tuple[FeatureBatch, Array]:
    rows = np.flatnonzero(wanted)
    return shown.only(np.zeros_like(rows), rows), rows
