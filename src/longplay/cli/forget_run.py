"""This module runs `longplay forget`."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from longplay.cli.display import as_json, say
from longplay.cli.text import counted
from longplay.config.plan import Plan
from longplay.files.id_list import read_ids
from longplay.streams.commands.forget import forget
from longplay.streams.commands.status import running_agents
from longplay.streams.namespace.topic_checks import NOT_PASSED_ON
from longplay.streams.namespace.topics import Topics

_IDS_SHOWN = 3


def run_forget(plan: Plan, users: Sequence[str], file: Path | None, json: bool) -> None:
    ids = dict.fromkeys([*users, *(read_ids(file) if file else ())])
    result = forget(plan, ids)
    odd = next((id for id in ids if re.search(r"[\s,;]", id) or not id.isprintable()), None)
    if odd:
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
    shown = ", ".join(map(repr, islice(ids, _IDS_SHOWN)))
    if len(ids) > _IDS_SHOWN:
        shown += " and others"
    print(f"Asked the workers to forget {counted(result.users, 'user')}: {shown}.")
    if result.expired_by:
        print(f"The records that still name them expire by {result.expired_by}.")
