"""A server's dashboard: the topics that feed it, and what the server knows beside them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from longplay.config.plan import Plan
from longplay.dashboard.present import ServerStatus
from longplay.dashboard.state import Dashboard
from longplay.monitor.heartbeats import RECENT_BEATS, Heartbeats
from longplay.schemas.times import NEVER_MS
from longplay.serving.decision_service import DecisionService, now_ms
from longplay.streams.commands.status import RECENT_RECORDS
from longplay.streams.namespace.topics import Topics

_RECONNECT_WITHIN_MS = 60_000
"""How long after an outage of Kafka a silent worker is still taken to be reconnecting."""


class LiveDashboard:
    """Feeds a `Dashboard` from the topics, and reports the server's own state to it."""

    def __init__(self, plan: Plan, decisions: DecisionService, not_ready: Callable[[], str | None]) -> None:
        self.dashboard = Dashboard(plan)
        self._heartbeats = Heartbeats(plan.agents)
        self._decisions = decisions
        self._not_ready = not_ready
        self._unread = set[str]()
        self._has_reached_all_topics = False
        self._kafka_down_ms = NEVER_MS
        topics = Topics(plan)
        add_json = self.dashboard.add_json
        # Recent records are enough: `monitor` repeats all that is current, and `history` has the older periods.
        self._follow(topics.public["monitor"], lambda record: add_json("monitor", record.value), RECENT_RECORDS)
        self._follow(topics.history, lambda record: add_json("monitor", record.value), None)
        self._follow(
            topics.public["alerts"], lambda record: add_json("alerts", record.value, record.timestamp), RECENT_RECORDS
        )
        self._follow(
            topics.heartbeats, lambda record: self._heartbeats.add(record.timestamp, record.value), RECENT_BEATS
        )

    def status(self) -> ServerStatus:
        decisions = self._decisions
        time_ms = now_ms()
        problem = next(iter(decisions.kafka_thread.problems.copy().values()), None)
        starting = self._not_ready()
        if not starting and self._unread:
            starting = problem or "reading the results"
        rollout = decisions.serving.rollout
        serving = decisions.policy
        challengers = {each.snapshot.policy: each.share for each in decisions.serving.challengers(time_ms)}
        challengers.pop(serving, None)
        return ServerStatus(
            now_ms=time_ms,
            standing=self._heartbeats.standing(time_ms) + decisions.active_alerts(),
            serving=serving,
            pinned=decisions.serving.pinned,
            challengers=challengers,
            rollout=rollout.report if rollout else None,
            starting=starting,
            kafka_problem=problem,
            # Without Kafka there is no telling whether the workers run.
            silence=None if starting or problem else self._heartbeats.silence(time_ms),
            is_kafka_just_back=time_ms - self._kafka_down_ms < _RECONNECT_WITHIN_MS,
        )

    def _follow(self, topic: str, add: Callable[[Any], None], last: int | None) -> None:
        self._unread.add(topic)
        self._decisions.kafka_thread.follow(topic, partial(self._take, topic, add), last)

    def _take(self, topic: str, add: Callable[[Any], None], records: Sequence[Any], caught_up: bool) -> None:
        # A topic's problem is cleared only after its next fetch is taken, so this sees the end of every outage.
        # A server that waits for its topics to be made has had no outage.
        if not self._decisions.kafka_thread.problems:
            self._has_reached_all_topics = self._has_reached_all_topics or not self._unread
        elif self._has_reached_all_topics:
            self._kafka_down_ms = now_ms()
        for record in records:
            add(record)
        if caught_up:
            self._unread.discard(topic)
