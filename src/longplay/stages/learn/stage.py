"""Training the policies of one agent, and publishing their snapshots."""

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


class LearnStage:
    def __init__(self, plan: Plan, agent: str, key: bytes, state: LearnState) -> None:
        self._plan, self._state = plan, state
        declared = {name: plan.policies[name] for name in plan.learners[agent]}
        self.learner = Learner(declared | plan.metric_models(agent), plan.schedule, key, state)
        state.rings = {name: ring for name, ring in state.rings.items() if name in declared}

    def advance(self, time_ms: int, tune: Tune, output: Output) -> list[int]:
        """Cut the snapshots that are due by `time_ms`. Returns the time of each policy's next change."""
        cut, due_ms = self.learner.advance(time_ms, tune)
        self._publish(cut, output)
        return due_ms

    def start_serving(self, time_ms: int, tune: Tune, output: Output) -> None:
        """Cut the first snapshot of a new namespace, from all that has been learned."""
        self._state.rings = {}
        cut = (policy.start_serving(time_ms, tune) for policy in self.learner.policies.values())
        self._publish(list(filter(None, cut)), output)

    def publish_again(self, output: Output) -> None:
        """Publishes the snapshots that are in effect, and those that have yet to take effect."""
        for policy in self._state.policies.values():
            self._publish([each for each in (policy.serving, *policy.waiting) if each.number], output)

    def observe(self, examples: Examples, batch: FeatureBatch) -> None:
        """Learn from examples that all lie before the times that `advance` returned."""
        shown, streamed, time_ms = batch.only(examples.chosen), examples.listen_s > 0, int(examples.time_ms[0])
        candidates = examples.candidates(np.diff(batch.first))
        weights = 1 / np.where(examples.propensity > 0, examples.propensity * candidates, 1)
        sampled = examples.dropped_candidates == 0
        self.learner.learn(shown, examples.rewards, streamed, time_ms, weights, sampled, examples.named)

    def _publish(self, cut: list[Snapshot], output: Output) -> None:
        declared = (snapshot for snapshot in cut if snapshot.policy in self._plan.policies)
        output.snapshots += [(snapshot.for_serving(), self._next_slot(snapshot)) for snapshot in declared]

    def _next_slot(self, snapshot: Snapshot) -> int:
        """The oldest snapshot's slot. A ring never shrinks, since any slot may hold a snapshot that still waits."""
        size = self._plan.ring(snapshot.policy)
        ring = self._state.rings.get(snapshot.policy) or [(snapshot.number + n) % size for n in range(size)]
        slot, *others = *range(len(ring), size), *ring
        self._state.rings[snapshot.policy] = [*others, slot]
        return slot
