"""An embedded pipeline that a simulation feeds, and whose snapshots it follows as a server would."""

from collections import deque

import msgspec

from longplay.agents.embedded.pipeline import Pipeline, StartingState
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.schemas.records import Form, Marker, Record
from longplay.serving.challengers import Share
from longplay.serving.pages import Known
from longplay.simulation.traffic import Events
from longplay.stages.processor import Output


class FollowedPipeline:
    """This feeds a pipeline, and keeps its snapshots until they are replaced.

    Visits must be served in order of time, while the watermark is at their time or at most a window later.
    """

    def __init__(self, plan: Plan, start: StartingState | None = None) -> None:
        self._plan = plan
        self.pipeline = Pipeline(plan, start=start, counts_late=False)
        self._offset = 0
        self._snapshots = {name: deque([Snapshot.unlearned(name, each.rule)]) for name, each in plan.policies.items()}
        """Each policy's snapshot in effect, followed by those that are not in effect yet."""
        if start:
            for snapshot, _ in start.snapshots:
                self._snapshots[snapshot.policy] = deque([snapshot])

    def feed(self, events: Events, now_ms: int) -> list[Output]:
        """Sends the events to the pipeline, and then moves its watermark to `now_ms`."""
        start = self._offset
        self._offset += len(events)
        records = [
            Record(offset=offset, stamp_ms=now_ms, value=value, form=form)
            for offset, (form, value) in enumerate(events, start)
        ]
        marker = msgspec.json.encode(Marker(now_ms))
        records.append(Record(offset=self._offset, stamp_ms=now_ms, value=marker, form=Form.MARKER))
        outputs = list(self.pipeline.feed(start, self._offset, records))
        for output in outputs:
            for snapshot, _ in output.snapshots:
                self._snapshots[snapshot.policy].append(snapshot)
        return outputs

    def advance(self, time_ms: int) -> None:
        """Drops the snapshots that have been replaced by then."""
        for snapshots in self._snapshots.values():
            while len(snapshots) > 1 and snapshots[1].effective_ms <= time_ms:
                snapshots.popleft()

    def in_effect(self, policy: str) -> Snapshot:
        return self._snapshots[policy][0]

    def challengers(self) -> list[Share]:
        """Returns the challengers that need no snapshot, or have one in effect."""
        return [
            Share(self.in_effect(name), share)
            for name, share in self._plan.settings.serve.challengers.items()
            if self.in_effect(name).number or not self._plan.policies[name].rule.needs_snapshots
        ]

    def known_at(self, policy: str, time_ms: int) -> Known:
        """Advances to that time, and returns what a server of this policy alone would fill a page from."""
        self.advance(time_ms)
        store = self.pipeline.feature_store
        return Known(
            time_ms=time_ms,
            snapshot=self.in_effect(policy),
            key=self.pipeline.key,
            store=store,
            is_behind=not store.has_catalogue,
        )
