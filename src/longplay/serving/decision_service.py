"""Makes decisions from the live policy, and logs them to Kafka. `Decider` and `longplay serve` both use it."""

import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec import Raw

from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.monitor.missing_inputs import MissingScores
from longplay.schemas.alerts import FEATURES_BEHIND, MISSING_SCORES, POLICY_NOT_SERVED, STALE_SNAPSHOT, AlertKind
from longplay.schemas.pages import PageAnswer
from longplay.schemas.records import Form
from longplay.schemas.standing import Standing
from longplay.serving.challengers import Share, shares_of
from longplay.serving.choosing import load_kernels
from longplay.serving.decide import Decision, decide
from longplay.serving.live_policy import LivePolicy
from longplay.serving.live_store import LiveStore, load_store_kernels
from longplay.serving.moments import LiveMoments
from longplay.serving.pages import Known, decide_page, load_page_kernels
from longplay.serving.server_alerts import ServerAlerts
from longplay.state.folder import existing_signing_key
from longplay.streams.namespace.topics import Topics
from longplay.streams.sending.kafka_thread import KafkaThread
from longplay.streams.sending.outbox import Outbox
from longplay.validation.candidate_sets import CandidateSet
from longplay.validation.page_requests import CheckedPageRequest, validate_page_request
from longplay.validation.rejected import Rejected
from longplay.validation.requests import validate_request

log = logging.getLogger(__name__)

T = TypeVar("T")

START_WITHIN_S = 10
_FEATURES_WITHIN_S = 300
_FLUSH_WITHIN_S = 10


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class DecisionService:
    """Follows the snapshots and features, decides, and buffers impressions. Any thread may `read` and `answer`."""

    def __init__(self, plan: Plan) -> None:
        settings = plan.settings
        topics = Topics(plan)
        self._topics = topics
        self.serving = LivePolicy(plan, topics.models, partial(existing_signing_key, settings.worker))
        self.features = LiveStore(topics.features, settings.join.clock == "wall")
        self.outbox = Outbox(int(settings.serve.buffer_mb * 2**20), Form.IMPRESSION)
        self.caught_up = threading.Event()
        self._closing = False
        self._closed = False
        self._logged_ms = 0
        self._id_start = secrets.token_hex(12)
        self._id_ends = itertools.count()
        self._missing_scores: dict[str, MissingScores] = {}
        self._scores_lock = threading.Lock()
        self.answer([self.read(b'{"user": 0, "candidates": [{"id": 0}], "log": false}')])
        self.features.behind_decisions = 0
        load_kernels()
        load_store_kernels()
        load_page_kernels()
        self.kafka_thread = KafkaThread(settings.kafka)
        self._alerts = ServerAlerts(topics, self.kafka_thread, self.outbox)
        self.kafka_thread.follow(topics.models, self._take, made_again=self._drop_promotions)
        self.features.live.follow(self.kafka_thread, needed=True)
        self.kafka_thread.send(topics.inputs[0], self.outbox)
        self.kafka_thread.repeat(self._watch)
        self.moments = LiveMoments(topics.clusters, self.kafka_thread)

    @property
    def stale(self) -> bool:
        return self._alerts.stale.standing

    @property
    def features_behind(self) -> bool:
        return self._alerts.features_behind.standing

    @property
    def unlogged(self) -> int:
        """How many impressions did not fit the outbox, were refused by the topic, or still waited at the end."""
        never_sent = len(self.outbox.waiting) if self._closed else 0
        return self.outbox.overflowed + self.outbox.refused + never_sent

    @property
    def policy(self) -> str:
        return self.serving.at(now_ms()).policy

    def active_alerts(self) -> list[AlertKind]:
        """Returns the kinds of this server's own alerts whose cause lasts."""
        standing = {
            POLICY_NOT_SERVED: bool(self.serving.problems),
            MISSING_SCORES: self._served_policy_lacks_scores(),
            STALE_SNAPSHOT: self.stale,
            FEATURES_BEHIND: self.features_behind,
        }
        return Standing(standing).active

    def read(self, body: bytes) -> Decision:
        """Validates a request, and gives it an id if it has none. Raises `Rejected`."""
        request = validate_request(body)
        request.id = request.id or self._new_id()
        return Decision(request)

    def read_page(self, body: bytes) -> CheckedPageRequest:
        """Does the same for a page."""
        request = validate_page_request(body)
        request.id = request.id or self._new_id()
        return request

    def answer_page(self, request: CheckedPageRequest) -> PageAnswer:
        """Decides a page, and logs it if asked to. If its rules cannot hold it raises `Rejected`, and logs nothing."""
        time_ms = now_ms()
        store, is_behind = self.features.for_page(time_ms)
        snapshot, assignment = self.serving.arms(time_ms).of(request.user)
        known = Known(
            time_ms=time_ms,
            snapshot=snapshot,
            key=self.serving.key,
            store=store,
            is_behind=is_behind,
            rollout=assignment,
        )
        answer, record = self._with_challengers(
            lambda challengers: decide_page(request, known._replace(challengers=challengers)),
            snapshot,
            (shelf.candidate_set for shelf in request.shelves),
            time_ms,
        )
        if not request.log:
            answer.record = Raw(record)
        elif self.outbox.add([record]):
            answer.logged = True
            self._logged_ms = time_ms
        return answer

    def answer(self, decisions: Sequence[Decision]) -> None:
        """Fills in the impressions of each decision. Its request's `log` then says whether they will be logged.

        If one is too large with the catalogue's features, it raises `Rejected`, and nothing is logged.
        """
        time_ms = now_ms()
        for decision in decisions:
            decision.time_ms = time_ms
        self.features.fill(decisions, time_ms)
        serving = self.serving
        alone = serving.served_alone(time_ms)
        if alone and not alone.rule.sent_score:
            decide(decisions, alone, serving.key)
        else:
            for own, snapshot, assignment in serving.arms(time_ms).split(decisions):
                sent = (decision.request.candidate_set for decision in own)
                self._with_challengers(partial(decide, own, snapshot, serving.key, assignment), snapshot, sent, time_ms)
        for decision in decisions:
            if decision.request.log and self.outbox.add(decision.impressions):
                self._logged_ms = time_ms
            else:
                decision.request.log = False

    def wait_for_start(self) -> None:
        """Waits until each topic is read and checked, or Kafka fails on it, or the time is up."""
        deadline = time.monotonic() + START_WITHIN_S
        awaited = {
            self._topics.models: self.caught_up,
            self._topics.inputs[0]: self.outbox.topic_checked,
            self._topics.features: self.features.live.caught_up,
        }
        for topic, started in awaited.items():
            while not (started.wait(0.05) or topic in self.kafka_thread.problems or time.monotonic() > deadline):
                pass

    def wait_for_features(self) -> None:
        """Waits on for a large feature store, for as long as its records keep coming."""
        live = self.features.live
        deadline = time.monotonic() + _FEATURES_WITHIN_S
        records = 0
        while live.records > records and live.topic not in self.kafka_thread.problems and time.monotonic() < deadline:
            records = live.records
            if live.caught_up.wait(START_WITHIN_S):
                return
        if not live.caught_up.is_set():
            log.warning("The catalogue and history are not read yet. Until they are, decisions are stamped as behind.")

    def close(self) -> None:
        deadline = time.monotonic() + _FLUSH_WITHIN_S
        self._closing = True
        while time.monotonic() < deadline and (self.outbox.waiting or self._alerts.has_unsent):
            time.sleep(0.02)
        self.kafka_thread.close()
        self._closed = True
        self._alerts.report_refused_alerts()
        if self.unlogged:
            log.error("%d impressions could not be logged, because Kafka did not take them.", self.unlogged)

    def _with_challengers(
        self, make: Callable[[Sequence[Share]], T], live: Snapshot, sent: Iterable[CandidateSet], time_ms: int
    ) -> T:
        """Returns the decision that `make` gives with the challengers or, if that fails, without them.

        Every policy scores every request, whichever one serves it. So the failure says nothing of the draw.
        """
        challengers = self.serving.challengers(time_ms)
        try:
            made = make(challengers)
        except Exception as error:  # a stock river model may raise anything
            if not challengers or isinstance(error, Rejected):
                raise
            made = make(())
            self._alerts.report_failed_challenger([each.snapshot.policy for each in challengers], error, time_ms)
        if challengers:
            sent = list(sent)
            for each in shares_of(live, challengers)[1:]:
                self._check_scores(each.snapshot, sent, time_ms)
        self._check_scores(live, sent, time_ms)
        return made

    def _served_policy_lacks_scores(self) -> bool:
        time_ms = now_ms()
        arms = self.serving.arms(time_ms)
        for snapshot in arms.control, arms.treatment, *(each.snapshot for each in self.serving.challengers(time_ms)):
            if snapshot and snapshot.rule.sent_score:
                missing = self._missing_scores.get(snapshot.policy)
                if missing and missing.share.standing:
                    return True
        return False

    def _new_id(self) -> str:
        return f"{self._id_start}{next(self._id_ends):08x}"

    def _check_scores(self, snapshot: Snapshot, candidate_sets: Iterable[CandidateSet], time_ms: int) -> None:
        policy = snapshot.policy
        name = snapshot.rule.sent_score
        if not name:
            return
        scores = [each.scores for each in candidate_sets if len(each.ids) > 1]
        with self._scores_lock:
            message = self._missing_scores.setdefault(policy, MissingScores()).observe(policy, name, scores, time_ms)
        if message:
            self._alerts.add(MISSING_SCORES, message, time_ms)

    def _take(self, records: Sequence[Any], caught_up: bool) -> None:
        self.serving.take(records, caught_up, now_ms())
        if caught_up:
            self._alerts.report_not_served(self.serving.problems, now_ms())
            self.caught_up.set()

    def _drop_promotions(self) -> None:
        if self.serving.drop_promotions():
            self._alerts.report_lost_promotions(now_ms())

    def _watch(self) -> None:
        """Raises the alerts on what is late, and on unlogged impressions. Kafka's thread calls it repeatedly."""
        time_ms = now_ms()
        logged_ms = self._logged_ms
        self._logged_ms = 0
        if logged_ms:
            self.serving.expect_snapshot(logged_ms)
        self._alerts.report_stale(self.serving.stale(time_ms), time_ms)
        complete_until_ms = self.features.live.latest.complete_until_ms
        self._alerts.report_features(self.features.is_overdue(), complete_until_ms, time_ms)
        self._alerts.report_unlogged(time_ms, at_once=self._closing)
