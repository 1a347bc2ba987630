"""This module runs `longplay backfill`."""

import time
from collections.abc import Sequence
from pathlib import Path

from longplay.agents.embedded.backfill import LearnedHistory, install_in_kafka, learn_history
from longplay.cli.display import as_json, progress_bar, say
from longplay.cli.text import printable
from longplay.config.plan import Plan
from longplay.files import open_log
from longplay.schemas.times import rfc3339
from longplay.state.folder import signing_key
from longplay.streams.commands.backfill_catalogue import SentCatalogue, send_catalogue
from longplay.streams.commands.backfill_checks import check_unused
from longplay.streams.namespace.topic_checks import inspect_topics, metadata_of, raise_errors
from longplay.streams.namespace.topics import Topics


def run_backfill(plan: Plan, logs: Sequence[Path], json: bool) -> None:
    topics = Topics(plan)
    reports = inspect_topics(topics)
    raise_errors(reports)
    check_unused(plan)
    key = signing_key(plan.settings.worker) if any(map(plan.pickles, plan.learners)) else b""
    with open_log(logs, plan, int(time.time() * 1000)) as log, progress_bar("Backfill", len(log)) as progress:
        history = learn_history(log, plan, key, progress)
        check_unused(plan)  # again, since learning may have taken hours
        catalogue = send_catalogue(log, topics)
    for message in history.warnings:
        say(message)
    for text in catalogue.warnings:
        say(f"Warning: {text}")
    install_in_kafka(plan, metadata_of(topics, reports), history.state)
    _show(plan, history, catalogue, json)


def _show(plan: Plan, history: LearnedHistory, catalogue: SentCatalogue, json: bool) -> None:
    summary = history.summary
    until = rfc3339(history.state.reward.history_until_ms)
    snapshots = {snapshot.policy: snapshot.id for snapshot, _ in history.state.snapshots}
    for name, policy in plan.policies.items():
        if policy.blend and name not in snapshots:
            say(
                f"Warning: {name} has learned nothing from this history, and is uniform until it has from live traffic."
            )
    if json:
        document = {
            "impressions": summary.impressions,
            "unfinished": summary.open_impressions,
            "dead_letters": summary.dead_letters,
            "until": until,
            "snapshots": snapshots,
            "items": catalogue.items,
            "users": catalogue.users,
            "kept": catalogue.kept,
        }
        print(as_json(document))
        return
    print(f"Learned from {summary.impressions:,} impressions, shown before {until}.")
    if summary.open_impressions:
        print(f"{summary.open_impressions:,} later ones are left out, since their window is not over.")
    if catalogue.items or catalogue.users:
        print(f"Sent {catalogue.items:,} items and {catalogue.users:,} users to the catalogue.")
    if catalogue.kept:
        print(
            f"The topics had {catalogue.kept:,} of the log's items and users already, and keep their versions. To"
            " replace those, run `longplay publish` with --items or --users."
        )
    if history.features:
        listed = history.features.listed
        print(printable(f"The history has {listed}. Live impressions must carry the same, unless the catalogue does."))
    print(f"Trained: {', '.join(snapshots) or 'no policy'}. Now start the workers.")
