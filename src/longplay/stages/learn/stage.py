"""Training the policies of one agent, and publishing their snapshots."""

from collections.abc import Iterable

import numpy as np

from longplay.bandit.learner import Learner, LearnerState
from longplay.bandit.policy import Tune
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.features.hashing import FeatureBatch
from longplay.schemas.packed import Examples
from longplay.stages.processor import Output


class LearnState(LearnerState):
    rings: dict[str, list[int]] = {}
    """By policy, the slots of its published snapshots, in the order in which they will be written again."""
    to_publish_again: list[str] = []
    """The policies whose published snapshots have an earlier exploration."""


class LearnStage:
    def __init__(self, plan: Plan, agent: str, key: bytes, state: LearnState) -> None:
        self._plan = plan
        self._state = state
        declared = {name: plan.policies[name] for name in plan.learners[agent]}
        self.learner = Learner(declared | plan.metric_models(agent), plan.schedule, key, state)
        state.rings = {name: ring for name, ring in state.rings.items() if name in declared}
        state.to_publish_again = [name for name in state.to_publish_again if name in declared]

    def change_explorations(self, policies: list[str]) -> None:
        """Their snapshots get the new exploration at once, and are published again with the next `advance`."""
        for name in policies:
            self.learner.policies[name].change_rule()
        self._state.to_publish_again = list(dict.fromkeys([*self._state.to_publish_again, *policies]))

    def advance(self, time_ms: int, tune: Tune, output: Output) -> list[int]:
        """Cut the snapshots that are due by `time_ms`. Returns the time of each policy's next change."""
        self.publish_again(self._state.to_publish_again, output)
        self._state.to_publish_again = []
        cut, due_ms = self.learner.advance(time_ms, tune)
        self._publish(cut, output)
        return due_ms

    def start_serving(self, time_ms: int, tune: Tune, output: Output) -> None:
        """Cut the first snapshot of a new namespace, from all that has been learned."""
        self._state.rings = {}
        cut = (policy.start_serving(time_ms, tune) for policy in self.learner.policies.values())
        self._publish(list(filter(None, cut)), output)

    def observe(self, examples: Examples, batch: FeatureBatch) -> None:
        """Learn from examples that all lie before the times that `advance` returned."""
        shown = batch.only(examples.chosen)
        streamed = examples.listen_s > 0
        time_ms = int(examples.time_ms[0])
        candidates = examples.candidates(np.diff(batch.first))
        weights = 1 / np.where(examples.propensity > 0, examples.propensity * candidates, 1)
        sampled = examples.dropped_candidates == 0
        self.learner.learn(shown, examples.rewards, streamed, time_ms, weights, sampled, examples.named)

    def _publish(self, cut: list[Snapshot], output: Output) -> None:
        declared = (snapshot for snapshot in cut if snapshot.policy in self._plan.policies)
        output.snapshots += [(snapshot.for_serving(), self._next_slot(snapshot)) for snapshot in declared]

    def publish_again(self, policies: Iterable[str], output: Output) -> None:
        """Each snapshot replaces itself in its slot. The newest goes first, so that no server goes back to another."""
        for name in policies:
            if newest_first := self.learner.policies[name].snapshots[::-1]:
                ring = self._ring(name, newest_first[0].number + 1)
                self._state.rings[name] = ring
                for snapshot, slot in zip(newest_first, reversed(ring), strict=False):
                    output.snapshots.append((snapshot.for_serving(), slot))

    def _next_slot(self, snapshot: Snapshot) -> int:
        """The oldest snapshot's slot. A ring never shrinks, since any slot may hold a snapshot that still waits."""
        ring = self._ring(snapshot.policy, snapshot.number)
        slot, *others = *range(len(ring), self._plan.ring(snapshot.policy)), *ring
        self._state.rings[snapshot.policy] = [*others, slot]
        return slot

    def _ring(self, policy: str, next_number: int) -> list[int]:
        """Where none is stored, a snapshot's number gives its slot."""
        size = self._plan.ring(policy)
        return self._state.rings.get(policy) or [(next_number + n) % size for n in range(size)]
