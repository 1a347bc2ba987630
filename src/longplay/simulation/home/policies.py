"""Lets a plan's policies fill pages in this process, just as a server would."""

from collections import deque
from collections.abc import Iterable

from longplay.agents.embedded.pipeline import Pipeline
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.serving.pages import DecidedPage, Known, decide_page
from longplay.simulation.loop import feed_until, servable_challengers
from longplay.simulation.traffic import Events
from longplay.stages.processor import Output
from longplay.validation.page_requests import CheckedPageRequest


class PagePolicies:
    """This follows a pipeline's snapshots, and decides with the snapshot, catalogue and history of a page's time.

    Pages must come in order of time, and the pipeline's watermark must be at that time or at most a window later.
    """

    def __init__(self, plan: Plan, pipeline: Pipeline) -> None:
        self._plan = plan
        self._pipeline = pipeline
        self._offset = 0
        self._snapshots = {name: deque([Snapshot.unlearned(name, each.rule)]) for name, each in plan.policies.items()}
        """Each policy's snapshot in effect, followed by those that are not in effect yet."""

    def feed(self, events: Events, now_ms: int) -> list[Output]:
        """Sends the events to the pipeline, moves its watermark to `now_ms`, and follows its snapshots."""
        outputs = feed_until(self._pipeline, self._offset, events, now_ms)
        self._offset += len(events)
        self.follow(outputs)
        return outputs

    def follow(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            for snapshot, _ in output.snapshots:
                self._snapshots[snapshot.policy].append(snapshot)

    def advance(self, time_ms: int) -> None:
        """Drops the snapshots that have been replaced by then."""
        for snapshots in self._snapshots.values():
            while len(snapshots) > 1 and snapshots[1].effective_ms <= time_ms:
                snapshots.popleft()

    def decide(self, policy: str, request: CheckedPageRequest, time_ms: int, explores: bool = True) -> DecidedPage:
        self.advance(time_ms)
        snapshot = self._snapshots[policy][0]
        return decide_page(request, self._known(snapshot if explores else snapshot.without_exploration(), time_ms))

    def serve(self, live: str, request: CheckedPageRequest, time_ms: int) -> DecidedPage:
        """Decides with the live policy, or with one of the challengers."""
        self.advance(time_ms)
        in_effect = {name: snapshots[0] for name, snapshots in self._snapshots.items()}
        known = self._known(in_effect[live], time_ms)
        return decide_page(request, known._replace(challengers=servable_challengers(self._plan, in_effect)))

    def _known(self, snapshot: Snapshot, time_ms: int) -> Known:
        store = self._pipeline.feature_store
        return Known(
            time_ms=time_ms, snapshot=snapshot, key=self._pipeline.key, store=store, is_behind=not store.has_catalogue
        )
