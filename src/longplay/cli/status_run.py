"""`longplay status`."""

import time
from collections.abc import Sequence

from longplay.cli.display import say, show_summary
from longplay.cli.promote_run import served_text
from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError
from longplay.schemas.times import Duration, rfc3339
from longplay.streams.promote import read_registry
from longplay.streams.status import (
    Running,
    ShardStatus,
    read_heartbeats,
    read_last_alerts,
    read_running,
    read_shards,
    read_status,
)

_STALE_S = 90
_LEVEL_MS = 5000
"""Shards report about once a second, and not at the same moment."""


def run_status(plan: Plan, json: bool) -> None:
    status = read_status(plan)
    for agent in status.silent:
        say(f"Warning: {agent} has written no summary, so its policies are missing. Start `longplay worker {agent}`.")
    if stale := time.time() - status.written_ms / 1000 > _STALE_S:
        say(f"Warning: this was written at {rfc3339(status.written_ms)}. Check that the workers are running.")
    try:
        registry = read_registry(plan)
    except LongplayError as error:
        if not json:
            raise
        say(f'Warning: "rollout" is as the workers know it, and a command may have changed it since. {error}')
    else:
        status.summary.rollout = registry.rollout.report(status.summary.rollout, stale) if registry.rollout else None
    show_summary(status.summary, json)
    if not json:
        policy, snapshot = registry.served.name if registry.served else (None, None)
        print(served_text(plan, policy, snapshot, status.summary.rollout))
        _show_shards(read_shards(plan))
    try:
        _warn_of_workers(plan, None if json else read_running(plan))
    except LongplayError as error:
        if not json:
            raise
        say(f"Warning: whether the workers are running was not checked. {error}")


def _warn_of_workers(plan: Plan, running: Running | None) -> None:
    for agent in sorted(running.policies.keys() - plan.learners.keys()) if running else ():
        say(f"Warning: {agent} runs too, and these settings lack its policies. Name the workers' with --config.")
    heartbeats, now_ms = read_heartbeats(plan), time.time_ns() // 1_000_000
    if silence := heartbeats.silence(now_ms):
        say(f"Warning: {silence}")
    kinds = dict.fromkeys([*(running.standing if running else ()), *heartbeats.standing(now_ms)])
    alerts = read_last_alerts(plan) if kinds else {}
    for kind in kinds:
        alert = alerts.get(kind)
        cure = f"At {alert.time}: {alert.message}" if alert else "The workers' logs say what to do."
        say(f"Warning: the alert {kind} stands. {cure}")


def _show_shards(shards: Sequence[ShardStatus]) -> None:
    if len(shards) <= 1:
        return
    for number, (watermark_ms, open_impressions, lag) in enumerate(shards):
        watermark = "no watermark yet" if watermark_ms is None else f"watermark {rfc3339(watermark_ms)}"
        print(f"Shard {number}: {watermark}, {open_impressions:,} open impressions, {lag:,} records of lag")
    times_ms = [shard.watermark_ms or 0 for shard in shards]
    if (gap_ms := max(times_ms) - min(times_ms)) > _LEVEL_MS:
        by = f", {Duration(gap_ms // 1000 * 1000)} behind the leading shard" if min(times_ms) else ""
        print(f"Shard {times_ms.index(min(times_ms))} holds the watermark back{by}.")
