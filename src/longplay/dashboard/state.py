"""This module keeps what the dashboard shows of the `monitor` and `alerts` topics: the newest of each thing."""

import math
import threading
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import msgspec

from longplay.config.plan import Plan
from longplay.monitor.critical_alerts import Raised
from longplay.schemas.alerts import Alert, AlertKind
from longplay.schemas.monitor import GroupsRecord, HealthRecord, ListeningRecord, MonitorRecord
from longplay.schemas.summary import EstimateRecord, Summary, SummaryRecord
from longplay.schemas.times import NEVER_MS, epoch_ms
from longplay.shadow.verdicts.merging import merge_summaries

MAX_POINTS = 200_000
"""The most periods that are kept, over all policies and metrics."""
MAX_PERIODS = 10_000
"""The most periods that are kept for one policy and metric."""
MAX_ALERTS = 500

R = TypeVar("R", SummaryRecord, GroupsRecord, ListeningRecord, HealthRecord)

_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "monitor": msgspec.json.Decoder(MonitorRecord),
    "alerts": msgspec.json.Decoder(Alert),
}


class Point(NamedTuple):
    """A point is one policy's estimate in one period, as the sums that let periods be pooled.

    The fields are in such an order that, of two points of one period, the later compares as the larger.
    """

    rebuilt_ms: int
    final: bool
    n: int
    weight: float
    earned: float
    squares: float
    """The sum of the squared weights."""
    logged: float


class Contents(NamedTuple):
    """The contents are a copy of all that a dashboard holds at one moment."""

    summary: Summary | None
    series: dict[tuple[str, str], dict[int, Point]]
    """The points by policy and metric, and then by the start of the period."""
    groups: dict[str, GroupsRecord]
    listening: dict[str, ListeningRecord]
    """The record of each grouping, and under "" that of all streams."""
    standing: list[AlertKind] | None
    """The kinds of the alerts whose cause has not gone. None if `reward` has not reported, and none is known."""
    raised: list[Raised]
    """The alerts, newest first."""
    first_impression: str | None
    last_impression: str | None
    """When the earliest and the latest impression were shown, as far as any learner knows."""

    @property
    def alerts(self) -> list[Alert]:
        return [each.alert for each in self.raised]


class Dashboard:
    """The dashboard collects records, which may come from any thread, in any order and any number of times.

    Its memory is bounded. Records of agents, policies, metrics and groupings that the plan does not have are dropped.
    """

    def __init__(self, plan: Plan, note: str | None = None) -> None:
        self.plan = plan
        self.note = note
        self._lock = threading.Lock()
        self._summaries: dict[str, SummaryRecord] = {}
        self._series: dict[tuple[str, str], dict[int, Point]] = {
            (policy, metric): {} for policy in plan.policies for metric in plan.metrics
        }
        self._periods = min(MAX_PERIODS, MAX_POINTS // max(len(self._series), 1))
        self._groups: dict[str, GroupsRecord] = {}
        self._listening: dict[str, ListeningRecord] = {}
        self._health: dict[str, HealthRecord] = {}
        self._alerts: dict[tuple[int, str], Raised] = {}

    def add(self, record: MonitorRecord | Alert, written_ms: int | None = None) -> None:
        """Adds a record. `written_ms` is the real time at which Kafka got it, by which some alerts end."""
        with self._lock:
            match record:
                case Alert():
                    self._alerts[time_ms(record.time), record.id] = Raised(record, written_ms or time_ms(record.time))
                    if len(self._alerts) > MAX_ALERTS:
                        del self._alerts[min(self._alerts)]
                case SummaryRecord() if record.agent in self.plan.learners:
                    _keep_newest(self._summaries, record.agent, record)
                case GroupsRecord() if record.grouping in self.plan.groupings:
                    _keep_newest(self._groups, record.grouping, record)
                case ListeningRecord() if record.grouping in (None, *self.plan.groupings):
                    _keep_newest(self._listening, record.grouping or "", record)
                case HealthRecord():
                    _keep_newest(self._health, "reward", record)
                case EstimateRecord() if (record.policy, record.metric) in self._series:
                    self._add_point(self._series[record.policy, record.metric], record)

    def add_json(self, topic: str, value: bytes | None, written_ms: int | None = None) -> None:
        """Adds a record of the topic "monitor" or "alerts". One that cannot be read, as of a newer kind, is ignored."""
        with suppress(ValueError, RecursionError):
            self.add(_DECODERS[topic].decode(value or b""), written_ms)

    def contents(self) -> Contents:
        with self._lock:
            summaries = [self._summaries[agent] for agent in self.plan.learners if agent in self._summaries]
            standing = [kind for each in self._health.values() for kind in each.standing]
            standing += [kind for each in summaries for kind in each.standing]
            summary = merge_summaries(summaries) if summaries else None
            latest = max(summaries, key=lambda each: time_ms(each.last_impression), default=None)
            return Contents(
                summary=summary,
                series={key: self._not_excluded(points, summary) for key, points in self._series.items()},
                groups=dict(self._groups),
                listening=dict(self._listening),
                standing=list(dict.fromkeys(standing)) if self._health or standing else None,
                raised=[self._alerts[key] for key in sorted(self._alerts, reverse=True)],
                first_impression=latest.first_impression if latest else None,
                last_impression=latest.last_impression if latest else None,
            )

    def _not_excluded(self, points: dict[int, Point], summary: Summary | None) -> dict[int, Point]:
        """Returns the points without those that an exclusion has made out of date.

        A period that has lost all its impressions gets no new record, so its old one must go.
        """
        points = dict(points)
        period_ms = self.plan.settings.shadow.period
        excluded = summary.excluded if summary else []
        for each in excluded:
            from_ms = time_ms(each.start)
            to_ms = time_ms(each.to)
            made_ms = time_ms(each.made)
            for start_ms in list(points):
                overlaps = from_ms - period_ms < start_ms < to_ms
                if overlaps and points[start_ms].rebuilt_ms < made_ms:
                    del points[start_ms]
        return points

    def _add_point(self, points: dict[int, Point], record: EstimateRecord) -> None:
        start_ms = time_ms(record.period)
        n = record.n
        weight = n * (record.mean_weight or 0)
        squares = weight * weight / record.ess if record.ess else 0
        logged_mean = math.nan if record.logged is None else record.logged
        point = Point(
            rebuilt_ms=time_ms(record.rebuilt),
            final=record.final,
            n=n,
            weight=weight,
            earned=n * (record.ips or 0),
            squares=squares,
            logged=n * logged_mean if n else 0,
        )
        points[start_ms] = max(point, points.get(start_ms, point))
        if len(points) > self._periods:
            for oldest in sorted(points)[: self._periods // 10]:
                del points[oldest]


def time_ms(time: str | None) -> int:
    return NEVER_MS if time is None else epoch_ms(datetime.fromisoformat(time))


def _keep_newest(records: dict[str, R], name: str, record: R) -> None:
    kept = records.get(name, record)
    if time_ms(record.time) >= time_ms(kept.time):
        records[name] = record
