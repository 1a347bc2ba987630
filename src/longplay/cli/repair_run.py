"""This module runs `longplay exclude` and `longplay rebuild`."""

import time

from msgspec import Struct

from longplay.agents.on_kafka.topic_log import run_with_log
from longplay.agents.rebuild.present import Present
from longplay.agents.rebuild.run import Rebuild, Removal
from longplay.cli.display import as_json, progress_bar, say
from longplay.config.plan import Plan
from longplay.schemas.errors import LongplayError, SettingsError
from longplay.schemas.times import NEVER_MS, Duration, rfc3339
from longplay.state.checkpoint_log import Superseded
from longplay.state.folder import existing_signing_key, has_signing_key
from longplay.state.model_registry import ModelRegistry
from longplay.state.storage import TopicLog
from longplay.streams.commands.status import running_agents
from longplay.streams.connecting.connection import admin_client
from longplay.streams.namespace.topic_checks import inspect_topics, metadata_of, raise_errors
from longplay.streams.namespace.topics import Topics

_ABOUT_NOW = Duration("5m")


class Rebuilt(Struct):
    """The document that `--json` prints. Its counts are of what the excluded range holds."""

    impressions: int = 0
    streams: int = 0
    listen_s: float = 0.0
    changed: bool = False


def run_rebuild(
    plan: Plan, times_ms: tuple[int, int] | None, json: bool, dry_run: bool = False, future: bool = False
) -> None:
    """Rebuilds the state from a restore point. `times_ms` are the start and the end of a range to exclude, if any."""
    topics = Topics(plan)
    result = Rebuilt()
    reports = inspect_topics(topics)
    raise_errors(reports)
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
        if times_ms:
            from_ms, to_ms = times_ms
            if not future:
                _check_past(to_ms, rebuild.now_ms)
            removal = await rebuild.removal()
            result.impressions = removal.impressions
            result.streams = removal.streams
            result.listen_s = removal.listen_s
            span = f"from {rfc3339(from_ms)} up to {rfc3339(to_ms)}"
            if removal.is_closed and not removal.impressions:
                return f"There is nothing to take back {span}. Check the times, which are UTC unless they have a zone."
            say(_removal_text(removal, span))
            _warn_of_pins(present.registry, from_ms)
        if dry_run:
            await rebuild.open()
            return "Nothing was changed."
        message = await _run_and_commit(plan, rebuild, present)
        result.changed = True
        return message

    message = run_with_log(plan.settings.kafka, work, "Then run this again.")
    if json:
        say(message)
    print(as_json(result) if json else message)


async def _run_and_commit(plan: Plan, rebuild: Rebuild, present: Present) -> str:
    """Runs the rebuild, puts its result in force, and returns the message for the user."""
    since = rfc3339(rebuild.start_ms) if rebuild.start_ms > NEVER_MS else "the first impression"
    say(f"Rebuilding from {since}. Until that is done, Ctrl-C changes nothing.")
    with progress_bar("Rebuild", rebuild.records) as progress:
        await rebuild.run(progress)
    _check_stopped(plan)
    await rebuild.commit()
    for alert in rebuild.alerts:
        say(f"Critical: {alert.message}")
    try:
        await present.replace()
    except Superseded:
        return "Done. A worker has just started, and takes up the result."
    return "Done. Servers have the rebuilt models and moments. Now start the workers."


def _removal_text(removal: Removal, span: str) -> str:
    text = (
        f"This takes back {removal.impressions:,} impressions, shown {span}, with {removal.streams:,} streams and"
        f" {removal.listen_s:,.0f} s of listening."
    )
    if not removal.is_closed:
        text += " Those that have yet to close go too, and get no reward."
    return text


def _check_past(to_ms: int, now_ms: int) -> None:
    if to_ms > now_ms + _ABOUT_NOW:
        raise LongplayError(
            f"--to is {rfc3339(to_ms)}, which has yet to come. Nothing that is shown until then would be"
            " rewarded or learned from, and that cannot be undone. If you mean that, add --future."
        )


def _check_stopped(plan: Plan) -> None:
    """Fails if a worker runs. It waits first, since one that was killed stays in its groups for a session timeout."""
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
    """Fails if the settings lack a worker group that has state.

    That group would keep what it has learned from the range, and yet list it as excluded.
    """
    with admin_client(plan.settings.kafka) as admin:
        logs = {name for name in admin.list_topics() if name.startswith(topics.checkpoint_log("learn-"))}
    if others := sorted(logs - set(map(topics.checkpoint_log, plan.learners))):
        raise SettingsError(
            f"These settings lack the worker group whose state is in {others[0]}, so nothing was changed. Name the"
            " workers' settings with --config or, if that group is gone for good, delete that topic."
        )


def _workers_key(plan: Plan) -> bytes:
    """Returns the workers' signing key. It never makes a new one, since they could not load what that has signed."""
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
        entry = registry.pinned(served) if served.snapshot else None
        if entry and entry.label.cut_ms > from_ms:
            say(
                f"Warning: the snapshot {entry.id} of {served.policy} is pinned, and keeps what it learned from them."
                " Promote the policy again afterwards."
            )
