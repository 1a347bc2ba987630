"""This module runs `longplay status`."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from longplay.cli.display import say, show_critical, show_summary, when_and_where
from longplay.cli.promote_run import served_text
from longplay.config.plan import Plan
from longplay.monitor.critical_alerts import Raised, active_critical_alerts
from longplay.monitor.heartbeats import Heartbeats
from longplay.schemas.alerts import Alert
from longplay.schemas.errors import LongplayError
from longplay.schemas.rollout import Rollout
from longplay.schemas.times import Duration, rfc3339
from longplay.state.model_registry import ModelRegistry
from longplay.streams.commands.running_system import read_registry
from longplay.streams.commands.status import (
    ShardStatus,
    Status,
    agents_at_work,
    heartbeats_of,
    read_alerts,
    read_beats,
    read_monitor,
    read_shards,
)
from longplay.streams.namespace.topics import Topics

_STALE_S = 90
_LEVEL_MS = 10_000
"""Shards whose watermarks are this close count as level. They report every few seconds, and not at one moment."""


class _Health(NamedTuple):
    standing: list[str]
    """The kinds of the alerts whose cause has not gone."""
    raised: list[Raised]
    warnings: list[str]


def run_status(plan: Plan, json: bool, details: bool) -> None:
    """Shows the running system. With `json` it needs only the topic `monitor`, and says what else it could not read."""
    now_ms = time.time_ns() // 1_000_000
    registry = _checked_registry(plan, json)
    health, status = _read_agents(plan, registry, now_ms, json)
    served = [each.policy for each in registry.arms] if registry else []
    if status is None:
        show_critical(active_critical_alerts(health.raised, health.standing, None, served, now_ms), json)
        topic = Topics(plan).public["monitor"]
        cure = 'Start `longplay worker`, or wait until its log says "learn: running".'
        raise LongplayError(f"{topic} has no summary yet. {cure}")
    summary = status.summary
    is_stale = now_ms - status.written_ms > 1000 * _STALE_S
    if registry:
        summary.rollout = registry.rollout.report(summary.rollout, is_stale) if registry.rollout else None
    summary.critical_alerts = active_critical_alerts(health.raised, health.standing, summary.rollout, served, now_ms)

    show_critical(summary.critical_alerts, json)
    for agent in status.silent:
        say(f"Warning: {agent} has written no summary, so its policies are missing. Start `longplay worker {agent}`.")
    if is_stale:
        say(f"Warning: this was written at {rfc3339(status.written_ms)}. Check that the workers are running.")
    show_summary(summary, json, details)
    if registry and not json:
        _show_served(registry, summary.rollout, health)
        window_ms = registry.agents["reward"].window_ms if "reward" in registry.agents else plan.settings.join.window
        _show_shards(read_shards(plan, window_ms))
    for warning in health.warnings:
        say(f"Warning: {warning}")


def _checked_registry(plan: Plan, json: bool) -> ModelRegistry | None:
    """Reads the registry, and checks that the workers write to the topics that these settings name."""
    try:
        registry = read_registry(plan)
    except LongplayError as error:
        if not json:
            raise
        say(f'Warning: "rollout" is as the workers know it, and a command may have changed it since. {error}')
        return None
    if "learn" in registry.agents:
        registry.agents["learn"].require_same(plan, ["[topics] monitor", "[topics] alerts"])
    return registry


def _read_agents(plan: Plan, registry: ModelRegistry | None, now_ms: int, json: bool) -> tuple[_Health, Status | None]:
    """Returns the agents' health, and the summary of the learners of these settings and of any other that runs."""
    try:
        beats = read_beats(plan)
        raised = read_alerts(plan)
    except LongplayError as error:
        if not json:
            raise
        warning = f"alerts, and whether the workers are running, were not checked. {error}"
        return _Health(standing=[], raised=[], warnings=[warning]), read_monitor(plan, list(plan.learners)).status
    at_work = agents_at_work(beats, registry) if registry else []
    learners = list(dict.fromkeys([*plan.learners, *(agent for agent in at_work if agent.startswith("learn"))]))
    monitor = read_monitor(plan, learners)
    heartbeats = heartbeats_of(beats, list(dict.fromkeys([*plan.agents, *learners])))
    return _health(heartbeats, monitor.standing, raised, now_ms), monitor.status


def _health(heartbeats: Heartbeats, reported: list[str], raised: list[Raised], now_ms: int) -> _Health:
    standing = list(dict.fromkeys([*reported, *heartbeats.standing(now_ms)]))
    latest: dict[str, Alert] = {each.alert.kind: each.alert for each in raised}
    silence = heartbeats.silence(now_ms)
    warnings = [silence] if silence else []
    for kind in standing:
        alert = latest.get(kind)
        cure = f"At {when_and_where(alert)}: {alert.message}" if alert else "The workers' logs say what to do."
        warnings.append(f"the alert {kind} stands. {cure}")
    return _Health(standing=standing, raised=raised, warnings=warnings)


def _show_served(registry: ModelRegistry, rollout: Rollout | None, health: _Health) -> None:
    policy, snapshot = registry.served.name if registry.served else (None, None)
    is_sure = "policy_not_served" not in health.standing
    print(served_text(policy, snapshot, rollout, registry.workers_live, is_sure))


def _show_shards(shards: Sequence[ShardStatus]) -> None:
    if len(shards) <= 1:
        return
    for number, shard in enumerate(shards):
        watermark = "no watermark yet" if shard.watermark_ms is None else f"watermark {rfc3339(shard.watermark_ms)}"
        print(f"Shard {number}: {watermark}, {shard.open_impressions:,} open impressions, {shard.lag:,} records of lag")
    times_ms = [shard.watermark_ms or 0 for shard in shards]
    slowest_ms = min(times_ms)
    gap_ms = max(times_ms) - slowest_ms
    if gap_ms > _LEVEL_MS:
        behind = f", {Duration(gap_ms // 1000 * 1000)} behind the leading shard" if slowest_ms else ""
        print(f"Shard {times_ms.index(slowest_ms)} holds the watermark back{behind}.")
