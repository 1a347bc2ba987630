"""This module trains the policies of one agent, and publishes their snapshots."""

from collections.abc import Iterable

import numpy as np

from longplay.bandit.learner import Learner, LearnerState
from longplay.bandit.policy import Tune
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.features.offers import Offers, named_by_impression
from longplay.schemas.packed import Examples
from longplay.stages.processor import Output


class LearnState(LearnerState):
    """The state of the models and policies, and of their published snapshots."""

    rings: dict[str, list[int]] = {}
    """The ring indexes of each policy's published snapshots, in the order in which they will be written again."""
    to_publish_again: list[str] = []
    """The policies whose published snapshots have an earlier exploration."""


class LearnStage:
    """Trains one agent's models. Each policy's snapshots take turns in a ring of keys in the model registry."""

    def __init__(self, plan: Plan, agent: str, key: bytes, state: LearnState) -> None:
        self._plan = plan
        self._state = state
        declared = {name: plan.policies[name] for name in plan.learners[agent]}
        self.learner = Learner(declared | plan.metric_models(agent), plan.schedule, key, state)
        state.rings = {name: ring for name, ring in state.rings.items() if name in declared}
        state.to_publish_again = [name for name in state.to_publish_again if name in declared]

    def change_explorations(self, policies: list[str]) -> None:
        """Gives these policies' snapshots the new exploration at once. The next `advance` publishes them again."""
        for name in policies:
            self.learner.policies[name].change_rule()
        self._state.to_publish_again = list(dict.fromkeys([*self._state.to_publish_again, *policies]))

    def advance(self, time_ms: int, tune: Tune, output: Output) -> list[int]:
        """Cuts the snapshots that are due by `time_ms`. Returns the time of each policy's next change."""
        self.publish_again(self._state.to_publish_again, output)
        self._state.to_publish_again = []
        cut, due_ms = self.learner.advance(time_ms, tune)
        self._publish(cut, output)
        return due_ms

    def start_serving(self, time_ms: int, tune: Tune, output: Output) -> None:
        """Cuts the first snapshot of a new namespace, from all that has been learned."""
        self._state.rings = {}
        cut = [policy.start_serving(time_ms, tune) for policy in self.learner.policies.values()]
        self._publish([snapshot for snapshot in cut if snapshot], output)

    def observe(self, examples: Examples, offers: Offers) -> None:
        """Learns from the examples that were seen. They all lie before the times that `advance` returned."""
        shown = offers.shown
        candidates = examples.candidates(offers.set_sizes)
        if examples.is_unseen is not None:
            seen = np.flatnonzero(~examples.is_unseen)
            if not len(seen):
                return
            shown = shown.only(np.zeros_like(seen), seen)
            candidates = candidates[seen]
            examples = examples.where(seen)
        streamed = examples.listen_s > 0
        time_ms = int(examples.time_ms[0])
        weights = 1 / np.where(examples.propensity > 0, examples.propensity * candidates, 1)
        sampled = examples.dropped_candidates == 0
        self.learner.learn(shown, examples.rewards, streamed, time_ms, weights, sampled, named_by_impression(examples))

    def _publish(self, cut: list[Snapshot], output: Output) -> None:
        for snapshot in cut:
            if snapshot.policy in self._plan.policies:  # a metric's model is never served
                output.snapshots.append((snapshot.for_serving(), self._next_ring_index(snapshot)))

    def publish_again(self, policies: Iterable[str], output: Output) -> None:
        """Publishes each snapshot again at its own ring index, newest first, so that no server goes back to another."""
        for name in policies:
            if newest_first := self.learner.policies[name].snapshots[::-1]:
                ring = self._ring(name, newest_first[0].number + 1)
                self._state.rings[name] = ring
                for snapshot, ring_index in zip(newest_first, reversed(ring), strict=False):
                    output.snapshots.append((snapshot.for_serving(), ring_index))

    def _next_ring_index(self, snapshot: Snapshot) -> int:
        """Takes a ring index that is still unused or, if there is none, that of the oldest snapshot.

        The plan makes a ring larger when more snapshots must be kept at once. Unused indexes come first, since until
        they are filled the oldest snapshot may still be needed. A ring never shrinks, since any index may hold a
        snapshot that still waits.
        """
        ring = self._ring(snapshot.policy, snapshot.number)
        unused = list(range(len(ring), self._plan.ring(snapshot.policy)))
        ring_index, *others = unused + ring
        self._state.rings[snapshot.policy] = [*others, ring_index]
        return ring_index

    def _ring(self, policy: str, next_number: int) -> list[int]:
        """Returns a policy's ring indexes, the next to be written first.

        Where none is stored, a snapshot's number gives its ring index.
        """
        size = self._plan.ring(policy)
        return self._state.rings.get(policy) or [(next_number + n) % size for n in range(size)]
