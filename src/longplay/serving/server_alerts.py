"""The alerts of a deciding process: each goes to its log and to Kafka, once for each cause."""

import itertools
import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Mapping, Sequence

import msgspec

from longplay.monitor.heartbeats import BEAT_EVERY_S
from longplay.monitor.kafka_alerts import promotions_lost
from longplay.monitor.logs import log_alert
from longplay.schemas.alerts import (
    DATA_LOST,
    FEATURES_BEHIND,
    POLICY_NOT_SERVED,
    STALE_SNAPSHOT,
    Alert,
    AlertKind,
    Kind,
)
from longplay.schemas.monitor import Heartbeat
from longplay.schemas.standing import Latch, Standing
from longplay.schemas.times import rfc3339
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.kafka_thread import KafkaThread
from longplay.streams.sending.outbox import Outbox

log = logging.getLogger(__name__)

_REPORT_EVERY_S = 60


class ServerAlerts:
    """Raises a server's alerts, and watches the outbox `impressions` for losses.

    Any thread may call `add` and `report_failed_challenger`. The rest is called on Kafka's thread.
    """

    def __init__(self, topics: Topics, kafka_thread: KafkaThread, impressions: Outbox) -> None:
        self._topics = topics
        self._kafka_thread = kafka_thread
        self._impressions = impressions
        self._name = f"server-{secrets.token_hex(4)}"
        self._server = f"{socket.gethostname()} (process {os.getpid()})"
        self._numbers = itertools.count()
        self._outbox = Outbox(2**20)
        self.stale = Latch()
        self.features_behind = Latch()
        self._behind_reported_s = -math.inf
        self._failure_reported_s = -math.inf
        self._not_served: list[str] = []
        self._heartbeats: Outbox | None = None
        self._beat_s = -math.inf
        self._beat_kinds: list[AlertKind] = []
        self._is_dropping = False
        self._overflowed_reported = 0
        self._refused_reported = 0
        self._refused_reported_s = -math.inf
        self._own_refused_reported = 0
        kafka_thread.send(topics.public["alerts"], self._outbox)

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox.waiting) or self._impressions.refused > self._refused_reported

    def add(self, kind: Kind, message: str, time_ms: int) -> None:
        self._raise(kind.alert(time_ms, message, about=f"{self._name}-{next(self._numbers)}"))

    def report_lost_promotions(self, time_ms: int) -> None:
        self._raise(promotions_lost(self._topics.models, self._name, time_ms))

    def report_not_served(self, problems: Mapping[str, str], time_ms: int) -> None:
        """Raises an alert for each policy that has newly got a problem. `problems` holds all the present ones."""
        for policy, message in problems.items():
            if policy not in self._not_served:
                self.add(POLICY_NOT_SERVED, message, time_ms)
        self._not_served = list(problems)
        self._beat()

    def report_failed_challenger(self, challengers: Sequence[str], error: Exception, time_ms: int) -> None:
        """Raises an alert on a request that the live policy had to decide alone, and at most one a minute."""
        if time.monotonic() > self._failure_reported_s + _REPORT_EVERY_S:
            self._failure_reported_s = time.monotonic()
            log.error("A challenger failed on a request.", exc_info=error)
            message = (
                f"A request failed with the challengers ({', '.join(challengers)}), so the live policy decided it"
                " alone. The server's log has the error. Mend the challenger's model, or remove it."
            )
            self.add(POLICY_NOT_SERVED, message, time_ms)

    def report_features(self, is_behind: bool, complete_until_ms: int, time_ms: int) -> None:
        """Raises an alert when decisions begin to be stamped as behind, and at most one a minute."""
        if self.features_behind.update(is_behind) and time.monotonic() > self._behind_reported_s + _REPORT_EVERY_S:
            message = (
                f"A server has the catalogue and history only up to {rfc3339(complete_until_ms)}, so it stamps its"
                " decisions as behind. Check that the workers run and keep up, or raise [learn] delay."
            )
            self.add(FEATURES_BEHIND, message, time_ms)
            self._behind_reported_s = time.monotonic()
        self._beat()

    def report_stale(self, policies: Sequence[str], time_ms: int) -> None:
        if self.stale.update(bool(policies)):
            message = (
                f"A snapshot of {policies[0]} did not reach a server by the time when it should have taken effect, so"
                " an older one was served. Check that the workers run and keep up, or raise [learn] delay."
            )
            self.add(STALE_SNAPSHOT, message, time_ms)

    def report_unlogged(self, time_ms: int, at_once: bool) -> None:
        """Reports impressions that were lost. Refused ones are reported once a minute, or `at_once`."""
        self._report_overflowed(time_ms)
        if at_once or time.monotonic() > self._refused_reported_s + _REPORT_EVERY_S:
            self._report_refused(time_ms)
        self.report_refused_alerts()

    def report_refused_alerts(self) -> None:
        if count := self._outbox.refused - self._own_refused_reported:
            log.error("%d alerts are in this log alone. %s", count, self._outbox.refusal)
            self._own_refused_reported += count

    def _report_refused(self, time_ms: int) -> None:
        if count := self._impressions.refused - self._refused_reported:
            message = (
                f"{count:,} impressions were served but not logged, and their stream ends will be dead letters."
                f" {self._impressions.refusal}"
            )
            self.add(DATA_LOST, message, time_ms)
            self._refused_reported += count
            self._refused_reported_s = time.monotonic()

    def _report_overflowed(self, time_ms: int) -> None:
        """Logs that the buffer is full, and raises one alert with the whole count once Kafka takes records again."""
        outbox = self._impressions
        count = outbox.overflowed - self._overflowed_reported
        if count and (self._kafka_thread.problems or outbox.size > outbox.limit / 2):
            if not self._is_dropping:
                log.error("The buffer is full, so impressions are no longer logged. Decisions go on.")
            self._is_dropping = True
        elif count:
            self._overflowed_reported += count
            self._is_dropping = False
            message = (
                f"{count:,} impressions were served but not logged: Kafka did not take them, and the buffer was full."
                " Their stream ends will be dead letters. To last through a longer outage, raise [serve] buffer_mb."
            )
            self.add(DATA_LOST, message, time_ms)

    def _beat(self) -> None:
        """Writes a heartbeat if one is due. A server does so only while `status` has something to learn from them."""
        causes = {POLICY_NOT_SERVED: bool(self._not_served), FEATURES_BEHIND: self.features_behind.standing}
        standing = Standing(causes).active
        is_due = bool(standing) and time.monotonic() - self._beat_s >= BEAT_EVERY_S
        if standing == self._beat_kinds and not is_due:
            return
        self._beat_kinds = standing
        if self._heartbeats is None:
            self._heartbeats = Outbox(2**10)
            self._kafka_thread.send(self._topics.heartbeats, self._heartbeats, needed=False)
        self._heartbeats.add([msgspec.json.encode(Heartbeat(agent="serve", worker=self._name, standing=standing))])
        self._beat_s = time.monotonic()

    def _raise(self, alert: Alert) -> None:
        alert.server = self._server
        log_alert(alert)
        self._outbox.add([msgspec.json.encode(alert)], alert.id.encode())
