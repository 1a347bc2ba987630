"""The short commands that talk to Kafka."""

import time
from collections.abc import Sequence
from pathlib import Path

from longplay.cli.display import as_json, progress_bar, say, show_summary
from longplay.cli.rollout_tables import headline
from longplay.config.plan import Plan
from longplay.files import open_log
from longplay.schemas.errors import LongplayError
from longplay.schemas.rollout import Rollout, share_text
from longplay.schemas.times import Duration, rfc3339
from longplay.streams.promote import Live, promote, read_registry, rollback
from longplay.streams.publish import publish
from longplay.streams.rights import acls
from longplay.streams.status import ShardStatus, read_heartbeats, read_running, read_shards, read_status
from longplay.streams.topics import Topics, raise_errors

_STALE_S = 90
_LEVEL_MS = 5000
"""Shards report about once a second, and not at the same moment."""


def run_create(plan: Plan, json: bool) -> None:
    reports = Topics(plan).inspect(create=True)
    if json:
        print(as_json({"topics": list(reports.values())}))
    for report in reports.values():
        if not json:
            partitions = f"{report.partitions} partition{'s' * (report.partitions > 1)}"
            print(f"{'created' if report.created else 'exists '}  {report.name} ({partitions})")
        for warning in report.warnings:
            say(f"Warning: {warning}")
    raise_errors(reports)


def show_layout(plan: Plan, json: bool) -> None:
    topics, settings = Topics(plan), plan.settings.topics
    layout, replication = topics.layout(settings.shards), settings.replication
    if json:
        listed = [
            {"name": each.name, "partitions": each.partitions, "replication": replication, "config": each.config}
            for each in layout
        ]
        return print(as_json({"topics": listed, "acls": acls(topics)}))
    print(f"Topics, with {f'a replication factor of {replication}' if replication else 'the default replication'}:")
    for topic in layout:
        print(f"  {topic.name} ({topic.partitions} partition{'s' * (topic.partitions > 1)})")
        print(f"    {' '.join(f'{key}={value}' for key, value in topic.config.items())}")
    print("ACLs, for the user of the workers, servers and commands:")
    for acl in acls(topics):
        print(f"  {', '.join(acl.operations)} on {acl.resource} {acl.name} ({acl.pattern})")
    return print("Whoever makes the topics also needs Create on them. Nothing was created.")


def run_publish(plan: Plan, logs: Sequence[Path], more: bool, json: bool) -> None:
    with open_log(logs, plan, int(time.time() * 1000)) as log, progress_bar("Publish", len(log)) as progress:
        for text in log.warnings:
            say(f"Warning: {text}")
        result = publish(log, plan.settings, Topics(plan), more, progress)
    if result.late:
        say(
            f"Warning: {result.late:,} events are dated before the clock. Those over a window late become dead letters."
        )
    earlier = f" An earlier run had sent the first {result.already_sent:,}." if result.already_sent else ""
    print(as_json(result) if json else f"Sent {result.records:,} records.{earlier}")


def run_promote(plan: Plan, policy: str, snapshot: str | None, share: float | None, ramp: bool, json: bool) -> None:
    live, snapshots = promote(plan, policy, snapshot, share, ramp)
    if plan.policies[policy].blend and not snapshots:
        say(f"Warning: {policy} has no snapshot yet, and is uniform until it has. Check that a worker runs it.")
    _show_live(plan, live, json)


def run_rollback(plan: Plan, json: bool) -> None:
    _show_live(plan, rollback(plan), json)


def _show_live(plan: Plan, live: Live, json: bool) -> None:
    print(as_json(live) if json else _served(plan, live.policy, live.snapshot, live.rollout))
    if live.rollout and not json:
        print(headline(live.rollout))


def _served(plan: Plan, policy: str | None, snapshot: str | None, rollout: Rollout | None) -> str:
    if policy is None:
        here = f", which in these settings is {plan.live}" if plan.policies else ""
        return f"Nothing is promoted, so servers serve their [serve] live{here}."
    pinned = f", pinned to snapshot {snapshot}" if snapshot else ""
    if rollout and 0 < rollout.share < 1:
        share = share_text(rollout.share)
        return f"Servers now serve {rollout.policy} to {share} of users, and to the rest {policy}{pinned}."
    return f"Servers now serve {policy}{pinned}."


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
        print(_served(plan, policy, snapshot, status.summary.rollout))
        _show_shards(read_shards(plan))
        running = read_running(plan)
        for agent in sorted(running.policies.keys() - plan.learners.keys()):
            say(f"Warning: {agent} runs too, and these settings lack its policies. Name the workers' with --config.")
        heartbeats, now_ms = read_heartbeats(plan), time.time_ns() // 1_000_000
        if silence := heartbeats.silence(now_ms):
            say(f"Warning: {silence}")
        for kind in dict.fromkeys([*running.standing, *heartbeats.standing(now_ms)]):
            say(f"Warning: the alert {kind} stands. The dashboard and the alerts topic say what to do.")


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
