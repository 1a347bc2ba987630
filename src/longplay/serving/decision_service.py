"""Decisions from the live policy, logged to Kafka. `Decider` and `longplay serve` are its two fronts."""

import itertools
import logging
import math
import secrets
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from longplay.config.plan import Plan
from longplay.monitor.heartbeats import BEAT_EVERY_S
from longplay.monitor.input_alerts import promotions_lost
from longplay.monitor.logs import log_alert
from longplay.monitor.missing_inputs import MissingScores
from longplay.schemas.monitor import Heartbeat
from longplay.schemas.records import Form
from longplay.schemas.results import Alert, AlertKind
from longplay.schemas.times import rfc3339
from longplay.serving.choosing import load_kernels
from longplay.serving.decide import Decision, decide
from longplay.serving.live_policy import LivePolicy
from longplay.serving.moments import LiveMoments
from longplay.stages.intake.request_validation import validate_request
from longplay.state.folder import existing_signing_key
from longplay.streams.kafka_thread import KafkaThread
from longplay.streams.outbox import Outbox
from longplay.streams.topics import Topics

log = logging.getLogger(__name__)

START_WITHIN_S = _FLUSH_WITHIN_S = 10
_REPORT_EVERY_S = 60


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class DecisionService:
    def __init__(self, plan: Plan) -> None:
        settings, topics = plan.settings, Topics(plan)
        self.serving = LivePolicy(plan, topics.models, partial(existing_signing_key, settings.worker))
        self.outbox, self._alerts = Outbox(int(settings.serve.buffer_mb * 2**20)), Outbox(2**20)
        self.caught_up = threading.Event()
        self._topics = topics
        self._not_served: list[str] = []
        """The policies for which the alert policy_not_served is active."""
        self._heartbeats: Outbox | None = None
        self._beat_s = -math.inf
        self.stale = self._closed = self._dropping = False
        self._overflowed_reported = self._refused_reported = self._alerts_refused_reported = 0
        self._reported_s, self._closing, self._alert_numbers = -math.inf, False, itertools.count()
        self._name, self._logged_ms = secrets.token_hex(4), 0
        self._id_start, self._id_ends = secrets.token_hex(12), itertools.count()
        self._missing_scores: dict[str, MissingScores] = {}
        self._scores_lock = threading.Lock()
        self.answer([self.read(b'{"user": 0, "candidates": [{"id": 0}], "log": false}')])
        load_kernels()
        self.kafka_thread = KafkaThread(settings.kafka)
        self.kafka_thread.follow(topics.models, self._take, made_again=self._drop_promotions)
        self.kafka_thread.send(topics.inputs[0], self.outbox, Form.IMPRESSION)
        self.kafka_thread.send(topics.public["alerts"], self._alerts)
        self.kafka_thread.repeat(self._watch)
        self.moments = LiveMoments(topics.clusters, self.kafka_thread)

    @property
    def unlogged(self) -> int:
        """How many impressions did not fit the outbox, were refused by the topic, or still waited at the end."""
        return self.outbox.overflowed + self.outbox.refused + self._closed * len(self.outbox.waiting)

    @property
    def policy(self) -> str:
        return self.serving.at(now_ms()).policy

    def standing(self) -> list[AlertKind]:
        control, treatment, _ = self.serving.arms(now_ms())
        missing = (self._missing_scores.get(each.policy) for each in (control, treatment) if each and each.rule.scores)
        standing: list[AlertKind] = ["policy_not_served"] if self.serving.problems else []
        return [*standing, "missing_scores"] if any(each and each.share.standing for each in missing) else standing

    def read(self, body: bytes) -> Decision:
        """Validates a request, and gives it an id if it has none. Raises `Rejected`."""
        request = validate_request(body)
        request.id = request.id or f"{self._id_start}{next(self._id_ends):08x}"
        return Decision(request)

    def answer(self, decisions: Sequence[Decision]) -> None:
        """Fill in their impressions. Each request's `log` then says whether those were taken for logging."""
        time_ms = now_ms()
        for decision in decisions:
            decision.time_ms = time_ms
        for own, snapshot, assignment in self.serving.arms(time_ms).split(decisions):
            decide(own, snapshot, self.serving.key, assignment)
            if snapshot.rule.scores:
                self._check_scores(snapshot.policy, snapshot.rule.scores, own, time_ms)
        for decision in decisions:
            if decision.request.log and self.outbox.add(decision.impressions):
                self._logged_ms = time_ms
            else:
                decision.request.log = False

    def wait_for_start(self) -> None:
        deadline = time.monotonic() + START_WITHIN_S
        for started in self.caught_up, self.outbox.topic_checked:
            while not (started.wait(0.05) or self.kafka_thread.problems or time.monotonic() > deadline):
                pass

    def close(self) -> None:
        deadline = time.monotonic() + _FLUSH_WITHIN_S
        self._closing = True
        while time.monotonic() < deadline and (
            self.outbox.waiting or self.outbox.refused > self._refused_reported or self._alerts.waiting
        ):
            time.sleep(0.02)
        self.kafka_thread.close()
        self._closed = True
        self._report_refused_alerts()
        if self.unlogged:
            log.error("%d impressions could not be logged, because Kafka did not take them.", self.unlogged)

    def _check_scores(self, policy: str, name: str, decisions: Sequence[Decision], time_ms: int) -> None:
        candidate_sets = [decision.request.candidate_set for decision in decisions]
        scores = [each.scores for each in candidate_sets if len(each.ids) > 1]
        with self._scores_lock:
            message = self._missing_scores.setdefault(policy, MissingScores()).observe(policy, name, scores, time_ms)
        if message:
            self._alert("missing_scores", "warning", message, time_ms)

    def _take(self, records: Sequence[Any], caught_up: bool) -> None:
        self.serving.take(records, caught_up, now_ms())
        if caught_up:
            self._report_not_served()
            self.caught_up.set()

    def _drop_promotions(self) -> None:
        if self.serving.drop_promotions():
            self._raise(promotions_lost(self._topics.models, f"server-{self._name}", now_ms()))

    def _report_not_served(self) -> None:
        problems = self.serving.problems
        for policy, message in problems.items():
            if policy not in self._not_served:
                self._alert("policy_not_served", "critical", message, now_ms())
        has_changed = bool(problems) != bool(self._not_served)
        self._not_served = list(problems)
        if has_changed or (problems and time.monotonic() - self._beat_s >= BEAT_EVERY_S):
            self._beat(["policy_not_served"] if problems else [])

    def _beat(self, standing: list[AlertKind]) -> None:
        """A server writes heartbeats only while `status` has something to learn from them."""
        if self._heartbeats is None:
            self._heartbeats = Outbox(2**10)
            self.kafka_thread.send(self._topics.heartbeats, self._heartbeats, needed=False)
        self._heartbeats.add([msgspec.json.encode(Heartbeat("serve", self._name, standing))])
        self._beat_s = time.monotonic()

    def _watch(self) -> None:
        time_ms, logged_ms, self._logged_ms = now_ms(), self._logged_ms, 0
        if logged_ms:
            self.serving.expect_snapshot(logged_ms)
        stale = self.serving.stale(time_ms)
        was_stale, self.stale = self.stale, bool(stale)
        if self.stale and not was_stale:
            message = (
                f"A snapshot of {stale[0]} did not reach a server by the time when it should"
                " have taken effect, so an older one was served. Check that the workers run and keep up, or raise"
                " [learn] delay."
            )
            self._alert("stale_snapshot", "warning", message, time_ms)
        self._report_overflowed(time_ms)
        if self._closing or time.monotonic() > self._reported_s + _REPORT_EVERY_S:
            self._report_refused(time_ms)
        self._report_refused_alerts()

    def _report_refused(self, time_ms: int) -> None:
        if count := self.outbox.refused - self._refused_reported:
            message = (
                f"{count:,} impressions were served but not logged, and their stream ends will be dead letters."
                f" {self.outbox.refusal}"
            )
            self._alert("data_lost", "critical", message, time_ms)
            self._refused_reported, self._reported_s = self._refused_reported + count, time.monotonic()

    def _report_refused_alerts(self) -> None:
        if count := self._alerts.refused - self._alerts_refused_reported:
            log.error("%d alerts are in this log alone. %s", count, self._alerts.refusal)
            self._alerts_refused_reported += count

    def _report_overflowed(self, time_ms: int) -> None:
        count = self.outbox.overflowed - self._overflowed_reported
        if count and (self.kafka_thread.problems or self.outbox.size > self.outbox.limit / 2):
            if not self._dropping:
                log.error("The buffer is full, so impressions are no longer logged. Decisions go on.")
            self._dropping = True
        elif count:
            self._overflowed_reported, self._dropping = self._overflowed_reported + count, False
            message = (
                f"{count:,} impressions were served but not logged: Kafka did not take them, and the buffer was full."
                " Their stream ends will be dead letters. To last through a longer outage, raise [serve] buffer_mb."
            )
            self._alert("data_lost", "critical", message, time_ms)

    def _alert(self, kind: AlertKind, severity: Any, message: str, time_ms: int) -> None:
        id = f"{kind}/server-{self._name}-{next(self._alert_numbers)}/{time_ms}"
        self._raise(Alert(id, rfc3339(time_ms), kind, severity, message))

    def _raise(self, alert: Alert) -> None:
        log_alert(alert)
        self._alerts.add([msgspec.json.encode(alert)], alert.id.encode())
