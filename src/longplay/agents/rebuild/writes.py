"""The records that go out when a rebuild takes effect: snapshots, and what `status` and the dashboard show."""

from collections.abc import Iterable

import msgspec

from longplay.config.agent_settings import AgentSettings
from longplay.monitor.rollout_alerts import HarmfulRollout, harm_alert, promoted_since_alert
from longplay.schemas.alerts import Alert
from longplay.schemas.rollout import RampStep
from longplay.schemas.summary import EstimateRecord
from longplay.stages.learn.stage import LearnState
from longplay.stages.processor import Output
from longplay.state.model_registry import (
    ModelRegistry,
    deletion_records,
    settings_record,
    snapshot_records,
    step_record,
)
from longplay.state.restore_points import Writes
from longplay.state.storage import Pair
from longplay.streams.namespace.topics import Topics
from longplay.streams.public import alert_records, public_records


class LearnerWrites:
    """The records that one learner sends when a rebuild takes effect.

    Of all that it emits during the rebuild, only its periods are kept, and what it finds against a served policy.
    """

    def __init__(self, topics: Topics, registry: ModelRegistry, now_ms: int) -> None:
        self._topics = topics
        self._registry = registry
        self._now_ms = now_ms
        self._periods: list[Pair] = []
        self._models: list[Pair] = []
        self.alerts: list[Alert] = []

    def add(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            periods = (record for record in output.monitor if isinstance(record, EstimateRecord))
            self._periods += [(None, msgspec.json.encode(record)) for record in periods]

    def judge_rollouts(self, harmful: Iterable[HarmfulRollout]) -> None:
        """Rolls back the ramp in force, even if it is done. What a person has promoted is for a person to end."""
        rollout = self._registry.rollout
        in_force = rollout.split.id if rollout and rollout.state != "rolled_back" else None
        for logged, evidence in harmful:
            if logged.id == in_force:
                if logged.ramp:
                    rollback = RampStep(
                        id=logged.id, step=logged.step, share=0.0, reason=evidence, time_ms=self._now_ms
                    )
                    self._models.append(step_record(rollback))
                self.alerts.append(harm_alert(logged, evidence, self._now_ms))
            elif any(each.policy == logged.policy for each in self._registry.arms):
                self.alerts.append(promoted_since_alert(logged, evidence, self._now_ms))

    def replace_snapshots(self, state: LearnState, policy: str, ring_size: int, since_ms: int) -> None:
        """Deletes the snapshots that were cut after `since_ms`, and publishes the rebuilt ones yet to be served."""
        own = state.policies[policy]
        published = self._registry.ring(policy)
        snapshots = [each for each in (own.serving, *own.waiting) if each.number][-ring_size:]
        if not snapshots and any(label.cut_ms > since_ms for label in published.values()):
            # It has learned nothing else, and a server keeps what it serves until another comes.
            snapshots = [msgspec.structs.replace(own.serving, cut_ms=since_ms, effective_ms=since_ms)]
        since_ms = min([since_ms, *(each.cut_ms - 1 for each in snapshots)])
        # The deletions come first: a server drops any snapshot that is older than the one that it serves.
        kept = []
        for ring_index, label in published.items():
            if label.cut_ms > since_ms:
                self._models += deletion_records(label, ring_index)
            else:
                kept.append(ring_index)
        size = max(ring_size, max(published, default=-1) + 1)
        free = [ring_index for ring_index in range(size) if ring_index not in kept]
        ring = free + kept
        for snapshot, ring_index in zip(snapshots, ring, strict=False):
            self._models += snapshot_records(snapshot.for_serving(), ring_index)
        state.rings[policy] = [*ring[len(snapshots) :], *ring[: len(snapshots)]]

    def own(self) -> Writes:
        """Returns the records that have been gathered, by topic."""
        topics = self._topics
        writes = [
            (topics.models, self._models),
            (topics.public["alerts"], list[Pair](alert_records(self.alerts))),
            (topics.history, self._periods),
        ]
        return [(topic, records) for topic, records in writes if records]


def agent_writes(topics: Topics, agent: str, report: Output) -> Writes:
    """Returns what any agent writes when it starts: its settings, to which a rebuild may have added, and its report."""
    settings = settings_record(AgentSettings.of(topics.plan, agent))
    reported: Writes = [(topics.public[topic], list(records)) for topic, records in public_records(report)]
    return [(topics.models, [settings]), *reported]
