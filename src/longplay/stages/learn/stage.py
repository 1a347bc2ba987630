"""Training the policies of one agent, and cutting their snapshots."""

import numpy as np
from msgspec import Struct

from longplay.bandit.policy import Policy, PolicyState
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.features.hashing import FeatureBatch
from longplay.schemas.packed import Examples
from longplay.stages.processor import Output


class LearnState(Struct):
    policies: dict[str, PolicyState] = {}
    rings: dict[str, list[int]] = {}
    """By policy, the slots of its published snapshots, in the order in which they will be written again."""


class LearnStage:
    def __init__(self, plan: Plan, agent: str, key: bytes, state: LearnState) -> None:
        self._plan, self._state = plan, state
        self.policies = {
            name: Policy(name, plan.policies[name], plan.schedule, key, state.policies.get(name))
            for name in plan.learners[agent]
        }
        state.rings = {name: ring for name, ring in state.rings.items() if name in self.policies}

    def advance(self, time_ms: int, output: Output) -> list[int]:
        """Cut the snapshots that are due by `time_ms`. Returns the time of each policy's next change."""
        cut: list[Snapshot] = []
        due_ms = [policy.advance(time_ms, cut) for policy in self.policies.values()]
        output.snapshots += [(snapshot, self._next_slot(snapshot)) for snapshot in cut]
        return due_ms

    def observe(self, examples: Examples, batch: FeatureBatch) -> None:
        """Learn from examples that all lie before the times that `advance` returned."""
        shown, streamed, time_ms = batch.only(examples.chosen), examples.listen_s > 0, int(examples.time_ms[0])
        weights = 1 / np.where(examples.propensity > 0, examples.propensity * np.diff(batch.first), 1)
        for policy in self.policies.values():
            rewards = examples.rewards.get(policy.definition.reward or "")
            if rewards is None:
                continue
            if policy.definition.learn_from == "impressions":
                policy.learn(shown, rewards, time_ms, weights)
            elif streamed.any():
                streams = FeatureBatch.of(examples.features[streamed]).only(examples.chosen[streamed])
                policy.learn(streams, rewards[streamed], time_ms, weights[streamed])

    def save(self) -> None:
        self._state.policies = {name: policy.save() for name, policy in self.policies.items()}

    def _next_slot(self, snapshot: Snapshot) -> int:
        """The oldest snapshot's slot. A ring never shrinks, since any slot may hold a snapshot that still waits."""
        size = self._plan.ring(snapshot.policy)
        ring = self._state.rings.get(snapshot.policy) or [(snapshot.number + n) % size for n in range(size)]
        slot, *others = *range(len(ring), size), *ring
        self._state.rings[snapshot.policy] = [*others, slot]
        return slot
