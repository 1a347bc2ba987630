"""The work of `longplay exclude`, `rebuild` and `forget`."""

import re
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from msgspec import Struct

from longplay.agents.on_kafka.topic_log import run_with_log
from longplay.agents.rebuild.present import Present
from longplay.agents.rebuild.run import Rebuild
from longplay.cli.display import as_json, progress_bar, say
from longplay.config.plan import Plan
from longplay.files.id_list import read_ids
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.times import NEVER_MS, Duration, rfc3339
from longplay.state.checkpoint_log import Superseded
from longplay.state.folder import existing_signing_key, has_signing_key
from longplay.state.model_registry import ModelRegistry
from longplay.state.storage import TopicLog
from longplay.streams.connection import admin_client
from longplay.streams.forget import forget
from longplay.streams.status import running_agents
from longplay.streams.topic_checks import NOT_PASSED_ON, inspect_topics, metadata_of, raise_errors
from longplay.streams.topics import Topics

_ABOUT_NOW = Duration("5m")
_IDS_SHOWN = 3


class Rebuilt(Struct):
    impressions: int = 0
    streams: int = 0
    listen_s: float = 0.0
    """These three are what the range holds."""
    changed: bool = False


def run_rebuild(
    plan: Plan, times_ms: tuple[int, int] | None, json: bool, dry_run: bool = False, future: bool = False
) -> None:
    topics, result = Topics(plan), Rebuilt()
    raise_errors(reports := inspect_topics(topics))
    metadata = metadata_of(topics, reports)
    _check_groups(plan, topics)
    key = _workers_key(plan)
    if not dry_run:
        _check_stopped(plan)

    async def work(log: TopicLog) -> str:
        present = Present(log, plan, metadata.shards, key)
        await present.read(finish=not dry_run, may_add=times_ms is None)
        rebuild = Rebuild(log, plan, metadata, key, present, int(time.time() * 1000))
        if times_ms and rebuild.is_excluded(*times_ms):
            return "That range is excluded already."
        await rebuild.choose(times_ms)
        if times_ms and times_ms[1] > rebuild.now_ms + _ABOUT_NOW and not future:
            raise LongplayError(
                f"--to is {rfc3339(times_ms[1])}, which has yet to come. Nothing that is shown until then would be"
                " rewarded or learned from, and that cannot be undone. If you mean that, add --future."
            )
        if times_ms:
            result.impressions, result.streams, result.listen_s, is_closed = await rebuild.removal()
            span = f"from {rfc3339(times_ms[0])} up to {rfc3339(times_ms[1])}"
            if is_closed and not result.impressions:
                return f"There is nothing to take back {span}. Check the times, which are UTC unless they have a zone."
            say(
                f"This takes back {result.impressions:,} impressions, shown {span}, with {result.streams:,} streams and"
                f" {result.listen_s:,.0f} s of listening."
                + " Those that have yet to close go too, and get no reward."
                * (not is_closed)
            )
            _warn_of_pins(present.registry, times_ms[0])
        if dry_run:
            await rebuild.open()
            return "Nothing was changed."
        since = rfc3339(rebuild.start_ms) if rebuild.start_ms > NEVER_MS else "the first impression"
        say(f"Rebuilding from {since}. Until that is done, Ctrl-C changes nothing.")
        with progress_bar("Rebuild", rebuild.records) as progress:
            await rebuild.run(progress)
        _check_stopped(plan)
        await rebuild.commit()
        result.changed = True
        for alert in rebuild.alerts:
            say(f"Critical: {alert.message}")
        try:
            await present.replace()
        except Superseded:
            return "Done. A worker has just started, and takes up the result."
        return "Done. Servers have the rebuilt models and moments. Now start the workers."

    message = run_with_log(plan.settings.kafka, work, "Then run this again.")
    if json:
        say(message)
    print(as_json(result) if json else message)


def _check_stopped(plan: Plan) -> None:
    """A worker that was killed stays in its groups until its session times out."""
    agents = ["reward", *plan.learners]
    deadline = time.monotonic() + min(plan.settings.kafka.session_timeout_ms / 1000, 60) + 2
    while running := running_agents(plan, agents):
        if time.monotonic() > deadline:
            raise LongplayError(
                f"A worker still runs {', '.join(running)}, so nothing was changed. Stop the workers, with their"
                " standbys, and try again. Servers may go on."
            )
        time.sleep(0.5)


def _check_groups(plan: Plan, topics: Topics) -> None:
    """A group that is left out would keep what it has learned from the range, and yet list it as excluded."""
    with admin_client(plan.settings.kafka) as admin:
        logs = {name for name in admin.list_topics() if name.startswith(topics.checkpoint_log("learn-"))}
    if others := sorted(logs - set(map(topics.checkpoint_log, plan.learners))):
        raise SettingsError(
            f"These settings lack the worker group whose state is in {others[0]}, so nothing was changed. Name the"
            " workers' settings with --config or, if that group is gone for good, delete that topic."
        )


def _workers_key(plan: Plan) -> bytes:
    """Never a new one: the workers could not load what that has signed."""
    if not any(map(plan.pickles, plan.learners)):
        return b""
    if not has_signing_key(plan.settings.worker):
        raise SettingsError(
            "A policy has a stock river model, which must be signed with the workers' key. Set [worker] signing_key,"
            " here and on the workers, or name the folder that has theirs with --state-dir."
        )
    return existing_signing_key(plan.settings.worker)


def _warn_of_pins(registry: ModelRegistry, from_ms: int) -> None:
    for served in registry.arms:
        if (entry := registry.pinned(served) if served.snapshot else None) and entry.label.cut_ms > from_ms:
            say(
                f"Warning: the snapshot {entry.id} of {served.policy} is pinned, and keeps what it learned from them."
                " Promote the policy again afterwards."
            )


def run_forget(plan: Plan, users: Sequence[str], file: Path | None, json: bool) -> None:
    ids = dict.fromkeys([*users, *(read_ids(file) if file else ())])
    result = forget(plan, ids)
    if odd := next((id for id in ids if re.search(r"[\s,;]", id) or not id.isprintable()), None):
        say(f"Warning: {odd!r} is taken for one id, exactly so. If it is not one, run this again with the right ids.")
    if result.unlimited_topics:
        say(
            f"Warning: these topics may keep their records for ever: {', '.join(result.unlimited_topics)}. Set"
            " retention.ms on each or, if it is compacted, max.compaction.lag.ms."
        )
    if not result.reaches_new_namespaces:
        say(f"Warning: {Topics(plan).forgotten} is missing, or is denied to this user. {NOT_PASSED_ON}")
    if not running_agents(plan, ["reward"]):
        say("Warning: no worker runs reward. Start one within [topics] retention, or this request expires unread.")
    if json:
        print(as_json(result))
        return
    shown = ", ".join(map(repr, islice(ids, _IDS_SHOWN))) + " and others" * (len(ids) > _IDS_SHOWN)
    print(f"Asked the workers to forget {result.users:,} user{'s' * (result.users > 1)}: {shown}.")
    if result.expired_by:
        print(f"The records that still name them expire by {result.expired_by}.")
