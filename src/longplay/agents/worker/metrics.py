"""A worker's Prometheus metrics. Every label's values come from the settings or from a fixed list."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, get_args

import msgspec
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from longplay.agents.worker.meter import Meter
from longplay.config.plan import Plan
from longplay.schemas.alerts import KINDS
from longplay.schemas.results import Cause
from longplay.schemas.rollout import Arm, ArmValue, Rollout, Wait
from longplay.schemas.standing import Standing
from longplay.schemas.summary import SummaryRecord

_COUNTS = {
    "impressions": ("longplay_closed_impressions", "Impressions that have closed."),
    "streams": ("longplay_streams", "Closed impressions that were played."),
    "duplicates": ("longplay_duplicate_events", "Events that were dropped as duplicates."),
    "late": ("longplay_late_events", "Events that reached Kafka over the grace after their own time."),
    "skipped": ("longplay_skipped_impressions", "Impressions kept from learners while stream ends were stalled."),
}
_ESTIMATES = {
    "snips": ("longplay_policy_value", "What a policy would have earned on a metric, by SNIPS."),
    "lower": ("longplay_policy_value_lower", "The lower end of the interval on that value."),
    "upper": ("longplay_policy_value_upper", "The upper end of the interval on that value."),
    "ess": ("longplay_policy_effective_samples", "The effective sample size behind that value."),
}


class _IntervalGauges(NamedTuple):
    """The gauges of a value, and of the two ends of its interval."""

    value: GaugeMetricFamily
    lower: GaugeMetricFamily
    upper: GaugeMetricFamily

    def add(self, labels: list[str], value: float | None, lower: float | None, upper: float | None) -> None:
        _add(self.value, labels, value)
        _add(self.lower, labels, lower)
        _add(self.upper, labels, upper)


class Metrics:
    """A Prometheus collector that reads the agents' meters at each scrape."""

    def __init__(self, plan: Plan) -> None:
        self.meters: list[Meter] = []
        self.registry = CollectorRegistry()
        self._is_on_wall_clock = plan.settings.join.clock == "wall"
        self.broker_up = Gauge("longplay_broker_up", "Whether Kafka answers.", registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        # A standby has no gauges, so that no stale value is reported beside its successor's.
        active = [meter for meter in self.meters if meter.active]
        yield from self._counters()
        yield from self._progress(active)
        yield from self._shards(active)
        summaries = [msgspec.json.decode(meter.summary, type=SummaryRecord) for meter in active if meter.summary]
        yield from _estimates(summaries)
        yield from _rollouts([summary.rollout for summary in summaries if summary.rollout])

    def _counters(self) -> Iterator[Metric]:
        """Yields the counters. Each starts at 0, since increase() misses the step with which a series appears."""
        fetched = _counter("longplay_records_fetched", "Records fetched from an agent's input.", "agent", "input")
        alerts = _counter("longplay_alerts", "Records written to the alerts topic.", "kind")
        letters = _counter("longplay_dead_letters", "Events that could not be used.", "cause")
        counts = {field: _counter(name, meaning) for field, (name, meaning) in _COUNTS.items()}
        for kind in KINDS:
            alerts.add_metric([kind], sum(meter.alerts[kind] for meter in self.meters))
        for meter in self.meters:
            for input in dict.fromkeys(meter.inputs.values()):
                fetched.add_metric([meter.name, input], meter.fetched[input])
            if meter.name == "reward":
                for cause in get_args(Cause):
                    letters.add_metric([cause], meter.counts[cause])
                for field, family in counts.items():
                    family.add_metric([], meter.counts[field])
        yield from (fetched, alerts, letters, *counts.values())

    def _progress(self, active: list[Meter]) -> Iterator[Metric]:
        last = _gauge("longplay_last_fetch_timestamp_seconds", "When an agent last finished a fetch.", "agent")
        lag = _gauge("longplay_lag_records", "Records of its input that an agent has yet to take.", "agent", "input")
        age = _gauge("longplay_clock_age_seconds", "How far an agent's clock is behind the real time.", "agent")
        waiting = _gauge("longplay_open_impressions", "Impressions that wait for their window to end.")
        standing = _gauge("longplay_alert_standing", "1 while the cause of an alert lasts.", "kind")
        for meter in self.meters:
            _add(last, [meter.name], meter.fetched_at_s)
        for meter in active:
            lags: Counter[str] = Counter()
            for (input, _), records in meter.lags().items():
                lags[input] += records
            for input, records in lags.items():
                lag.add_metric([meter.name, input], records)
            _add(age, [meter.name], self._age_s(meter.watermark_ms))
            if meter.shards:
                waiting.add_metric([], sum(shard.open_impressions for shard in meter.shards.values()))
        for kind, is_active in Standing.of(*(meter.standing for meter in active)).items():
            standing.add_metric([kind.name], is_active)
        yield from (last, lag, age, waiting, standing)

    def _shards(self, active: list[Meter]) -> Iterator[Metric]:
        lag = _gauge(
            "longplay_shard_lag_records", "Records of one shard of an input that are unread.", "input", "shard"
        )
        age = _gauge("longplay_shard_clock_age_seconds", "How far a shard's clock is behind the real time.", "shard")
        waiting = _gauge("longplay_shard_open_impressions", "Impressions that wait in a shard.", "shard")
        for meter in active:
            for (input, number), records in meter.lags().items():
                if input in ("events", "outcomes", "rewarded"):
                    lag.add_metric([input, str(number)], records)
            for number, shard in meter.shards.items():
                _add(age, [str(number)], self._age_s(shard.watermark_ms))
                waiting.add_metric([str(number)], shard.open_impressions)
        yield from (lag, age, waiting)

    def _age_s(self, watermark_ms: int | None) -> float | None:
        return time.time() - watermark_ms / 1000 if self._is_on_wall_clock and watermark_ms is not None else None


def _estimates(summaries: list[SummaryRecord]) -> Iterator[Metric]:
    logged = _gauge("longplay_logged_value", "What the logged policy earned on a metric.", "agent", "metric")
    families = {field: _gauge(name, meaning, "policy", "metric") for field, (name, meaning) in _ESTIMATES.items()}
    for summary in summaries:
        for metric, each in summary.logged.items():
            _add(logged, [summary.agent, metric], each.mean)
        for policy, by_metric in summary.policies.items():
            for metric, estimate in by_metric.items():
                for field, family in families.items():
                    _add(family, [policy, metric], getattr(estimate, field))
    yield from (logged, *families.values())


def _rollouts(rollouts: list[Rollout]) -> Iterator[Metric]:
    """Yields the gauges of each learner's latest rollout.

    Whether a command has ended it since is among the servers' metrics.
    """
    waiting = _gauge("longplay_rollout_waiting", "1 for what a ramp waits for.", "policy", "cause")
    harmed = _gauge("longplay_rollout_harmed", "1 if a metric is surely past its limit.", "policy", "metric")
    values = _with_interval("longplay_rollout_value", "What an arm earned on a metric.", "policy", "metric", "arm")
    lifts = _with_interval("longplay_rollout_lift", "The relative lift over the control.", "policy", "metric")
    users = _gauge("longplay_rollout_users", "How many users an arm has had in this step.", "policy", "arm")
    past = _gauge("longplay_rollout_past_seconds", "How much of the users' past the lifts are adjusted by.", "policy")
    for rollout in rollouts:
        if look := rollout.look:
            past.add_metric([rollout.policy], look.past_days * 86_400)
            if look.users:
                users.add_metric([rollout.policy, "treatment"], look.users.treatment)
                users.add_metric([rollout.policy, "control"], look.users.control)
        for cause in get_args(Wait):
            waiting.add_metric([rollout.policy, cause], cause == rollout.waiting_for)
        for metric, each in (rollout.per_user | rollout.metrics).items():
            labels = [rollout.policy, metric]
            harmed.add_metric(labels, metric in rollout.harmed)
            lifts.add(labels, each.relative, each.lower, each.upper)
            for arm in get_args(Arm):
                earned: ArmValue = getattr(each, arm)
                values.add([*labels, arm], earned.mean, earned.lower, earned.upper)
    yield from (waiting, harmed, users, past, *values, *lifts)


def _with_interval(name: str, meaning: str, *labels: str) -> _IntervalGauges:
    return _IntervalGauges(
        value=_gauge(name, meaning, *labels),
        lower=_gauge(f"{name}_lower", f"The lower end of the interval on {name}.", *labels),
        upper=_gauge(f"{name}_upper", f"The upper end of the interval on {name}.", *labels),
    )


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(name, meaning, labels=labels)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, meaning, labels=labels)


def _add(family: GaugeMetricFamily, labels: list[str], value: float | None) -> None:
    if value is not None:
        family.add_metric(labels, value)
