"""This module says how things stand now: what is served, what is wrong, and what is yet to come."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

from longplay.answer.model import RolloutAnswer
from longplay.answer.numbers import setting_text, time_text
from longplay.answer.rollout import rollout_answer
from longplay.config.plan import Plan
from longplay.dashboard.alert_rows import AlertRow, alert_rows
from longplay.dashboard.state import Contents, time_ms
from longplay.monitor.critical_alerts import active_critical_alerts
from longplay.schemas.alerts import KINDS, Alert, AlertKind, Ends, Severity
from longplay.schemas.rollout import Rollout, share_text
from longplay.schemas.times import Duration, rfc3339

_MINUTE_MS = 60_000
_BEHIND_MS = 10 * _MINUTE_MS
_QUIET_MS = _MINUTE_MS
"""The traffic counts as stopped once the watermark is this far past the last impression."""
_MAY_BE_STALE = "What is below may be out of date."


class ServerStatus(NamedTuple):
    """The status holds what a server knows and the topics do not."""

    now_ms: int
    standing: Sequence[AlertKind] = ()
    """The active alerts of the server itself, and those that the heartbeats tell of."""
    serving: str | None = None
    pinned: str | None = None
    challengers: Mapping[str, float] = MappingProxyType({})
    """The share of the requests that each challenger really gets."""
    rollout: Callable[[Rollout | None, bool], Rollout] | None = None
    """A function that gives the rollout in force, from what was last measured and whether that is behind."""
    starting: str | None = None
    """Why the server has not read the topics yet. Until it has, an empty dashboard means nothing."""
    kafka_problem: str | None = None
    silence: str | None = None
    """A sentence that says which agents do not run."""
    is_kafka_just_back: bool = False
    """Whether an outage has ended so lately that running workers may still be silent."""


class Notice(Struct):
    """A notice tells of one thing that is wrong."""

    severity: Severity
    title: str
    message: str | None
    is_on_top: bool = True
    """Whether it stands above the answer. Every notice is in the card on health."""


class PresentState(Struct):
    """How things stand now, as the page shows it."""

    serving: str | None
    served: str | None
    """All that the server serves, in words."""
    rollout: RolloutAnswer | None
    is_starting: bool
    is_down: bool
    """Whether an outage keeps the results from being renewed. The first notice then tells of it."""
    has_reports: bool
    """Whether the agents have said which alerts are active. Until they have, the lack of a notice means nothing."""
    notices: list[Notice]
    impressions_up_to: str | None
    first_results: str | None
    """A sentence that says when the first impressions will have closed."""
    alerts: list[AlertRow]


def present(plan: Plan, contents: Contents, server: ServerStatus | None) -> PresentState:
    """Returns how things stand. A server knows more of that than the records do."""
    rollout = contents.summary.rollout if contents.summary else None
    rows = alert_rows(contents.alerts)
    outage = None
    notices = []
    if server:
        outage = _outage(server)
        behind = _behind(plan, contents, server.now_ms)
        rollout = server.rollout(rollout, bool(behind or server.silence)) if server.rollout else None
        if first := outage or behind or _no_traffic(plan, contents):
            notices.append(first)
    notices += _alert_notices(contents, rows, server, rollout)
    return PresentState(
        serving=server.serving if server else None,
        served=_served(server, rollout) if server else None,
        rollout=rollout_answer(rollout) if rollout else None,
        is_starting=bool(server and server.starting),
        is_down=outage is not None,
        has_reports=contents.standing is not None,
        notices=sorted(notices, key=lambda notice: notice is not outage and notice.severity != "critical"),
        impressions_up_to=_impressions_up_to(contents),
        first_results=_first_results(plan, contents) if server else None,
        alerts=rows,
    )


def _outage(server: ServerStatus) -> Notice | None:
    if server.starting:
        return Notice("critical", "This server is not ready", server.starting[0].upper() + server.starting[1:])
    if server.kafka_problem:
        return Notice("critical", "Trouble with Kafka", f"{server.kafka_problem} Decisions go on. {_MAY_BE_STALE}")
    if server.silence and server.is_kafka_just_back:
        message = f"The workers reconnect by themselves, which can take a minute. {_MAY_BE_STALE}"
        return Notice("warning", "Kafka answers again", message)
    if server.silence:
        return Notice("critical", "Workers are missing", f"{server.silence} {_MAY_BE_STALE}")
    return None


def _watermark_ms(plan: Plan, contents: Contents) -> int | None:
    """Returns the time up to which events have been taken in, if that follows the real time."""
    summary = contents.summary
    join = plan.settings.join
    if summary is None or summary.time is None or join.clock != "wall":
        return None
    return time_ms(summary.time) + join.window


def _behind(plan: Plan, contents: Contents, now_ms: int) -> Notice | None:
    """Tells of results that are much older than the window explains."""
    watermark_ms = _watermark_ms(plan, contents)
    if watermark_ms is None:
        return None
    behind_ms = now_ms - watermark_ms - plan.settings.join.grace
    if behind_ms <= _BEHIND_MS:
        return None
    behind = Duration(behind_ms // _MINUTE_MS * _MINUTE_MS)
    message = f"They are {behind} older than they should be. Check that the workers keep up."
    return Notice("critical", "Results are behind", message)


def _no_traffic(plan: Plan, contents: Contents) -> Notice | None:
    """Tells of traffic that has stopped. It goes by the watermark, so that slow workers are not mistaken for that."""
    watermark_ms = _watermark_ms(plan, contents)
    last = contents.last_impression
    if watermark_ms is None or last is None or watermark_ms - time_ms(last) < _QUIET_MS:
        return None
    message = "The workers run, and get no impressions. If you expect traffic, check what sends or logs them."
    return Notice("warning", f"No impression since {time_text(last)}", message)


def _alert_notices(
    contents: Contents, rows: list[AlertRow], server: ServerStatus | None, rollout: Rollout | None
) -> list[Notice]:
    """Returns a notice for each active alert. The critical ones are those that `longplay status` leads with."""
    standing = dict.fromkeys([*(contents.standing or ()), *(server.standing if server else ())])
    served = [server.serving] if server and server.serving else []
    if rollout and rollout.share:
        served.append(rollout.policy)
    now_ms = server.now_ms if server else 0  # in a report, no alert ends by its age
    critical = active_critical_alerts(contents.raised, standing, rollout, served, now_ms)
    notices = [Notice("critical", KINDS[alert.kind].title, _alert_message(alert, rows)) for alert in critical]
    for kind in standing:
        if KINDS[kind].severity == "warning":
            alert = next((each for each in contents.alerts if each.kind == kind), None)
            message = _alert_message(alert, rows) if alert else None
            notices.append(Notice("warning", KINDS[kind].title, message, is_on_top=False))
    return notices


def _alert_message(alert: Alert, rows: list[AlertRow]) -> str:
    """Adds when and by whom an alert was raised, unless its record is no longer kept."""
    alike = (each for each in rows if (each.alert.kind, each.alert.message) == (alert.kind, alert.message))
    row = next(alike, None)
    if row is None:
        return alert.message
    time = time_text(alert.time)
    by = f" by {', '.join(row.servers)}" if row.servers else ""
    if KINDS[alert.kind].ends is Ends.WITH_CAUSE:
        return f"It has lasted since {time}, when this was reported{by}: {alert.message}"
    return f"This was reported at {time}{by}: {alert.message}"


def _served(server: ServerStatus, rollout: Rollout | None) -> str | None:
    if server.serving is None:
        return None
    text = f"serving {server.serving}"
    if server.pinned:
        text += f", pinned to snapshot {server.pinned}"
    if rollout and 0 < rollout.share < 1:
        text += f" and, to {share_text(rollout.share)}, {rollout.policy}"
    if server.challengers:
        shares = ", ".join(f"{name} ({setting_text(share)})" for name, share in server.challengers.items())
        text += f" · {'challengers' if len(server.challengers) > 1 else 'challenger'} {shares}"
    return text


def _impressions_up_to(contents: Contents) -> str | None:
    """Returns the time of the latest impression that can be in the results."""
    summary = contents.summary
    if summary is None or summary.time is None or not summary.impressions:
        return None
    return time_text(min(summary.time, contents.last_impression or summary.time, key=time_ms))


def _first_results(plan: Plan, contents: Contents) -> str | None:
    summary = contents.summary
    first = contents.first_impression
    join = plan.settings.join
    if summary is None or summary.impressions or not summary.open_impressions or join.clock != "wall":
        return None
    waiting = f"Impressions are coming in, and each waits {join.window} for its plays."
    if first is None or time_ms(first) < time_ms(summary.time):  # the first ones were excluded
        return waiting
    due_ms = time_ms(first) + join.window + join.grace
    return f"{waiting} The first results are due by {time_text(rfc3339(due_ms + _MINUTE_MS))}."
