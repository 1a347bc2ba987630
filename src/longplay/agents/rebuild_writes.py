"""What goes out when a rebuild takes effect: the learners' snapshots, and what status and the dashboard show."""

from collections.abc import Iterable

import msgspec

from longplay.schemas.summary import EstimateRecord
from longplay.stages.learn.stage import LearnState
from longplay.stages.processor import Output
from longplay.state.model_registry import ModelRegistry, deletion_records, snapshot_records, step_record
from longplay.state.restore_points import Writes
from longplay.state.storage import Pair
from longplay.streams.public import alert_records, public_records
from longplay.streams.topics import Topics


class LearnerWrites:
    """Of all that a learner emits in a rebuild, keeps its periods, and the rollback of a ramp that still runs."""

    def __init__(self, topics: Topics, registry: ModelRegistry) -> None:
        self._topics, self._registry = topics, registry
        self._ramp = registry.rollout.split.id if registry.rollout and registry.rollout.assignment else None
        self._periods: list[Pair] = []
        self._models: list[Pair] = []
        self._alerts: list[Pair] = []

    def add(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            periods = (record for record in output.monitor if isinstance(record, EstimateRecord))
            self._periods += [(None, msgspec.json.encode(record)) for record in periods]
            if steps := [step for step in output.ramp_steps if step.id == self._ramp]:
                self._models += map(step_record, steps)
                self._alerts += alert_records([alert for alert in output.alerts if alert.kind == "rolled_back"])

    def replace_snapshots(self, state: LearnState, policy: str, ring_size: int, since_ms: int) -> None:
        """Deletes those that were cut after `since_ms`, and publishes the rebuilt ones that are still to be served."""
        own, published = state.policies[policy], self._registry.ring(policy)
        snapshots = [each for each in (own.serving, *own.waiting) if each.number][-ring_size:]
        if not snapshots and any(label.cut_ms > since_ms for label in published.values()):
            # It has learned nothing else, and a server keeps what it serves until another comes.
            snapshots = [msgspec.structs.replace(own.serving, cut_ms=since_ms, effective_ms=since_ms)]
        since_ms = min([since_ms, *(each.cut_ms - 1 for each in snapshots)])
        # The deletions come first: a server drops any snapshot that is older than the one that it serves.
        for slot, label in published.items():
            self._models += deletion_records(label, slot) if label.cut_ms > since_ms else []
        kept = [slot for slot, label in published.items() if label.cut_ms <= since_ms]
        size = max([ring_size, *(slot + 1 for slot in published)])
        slots = [*(slot for slot in range(size) if slot not in kept), *kept]
        for snapshot, slot in zip(snapshots, slots, strict=False):
            self._models += snapshot_records(snapshot.for_serving(), slot)
        state.rings[policy] = [*slots[len(snapshots) :], *slots[: len(snapshots)]]

    def with_report(self, report: Output) -> Writes:
        topics = self._topics
        writes = [
            (topics.models, self._models),
            (topics.public["alerts"], self._alerts),
            (topics.history, self._periods),
        ]
        return [(topic, records) for topic, records in writes if records] + report_writes(topics, report)


def report_writes(topics: Topics, report: Output) -> Writes:
    return [(topics.public[topic], list(records)) for topic, records in public_records(report)]
