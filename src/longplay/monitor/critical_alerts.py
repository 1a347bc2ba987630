"""Which critical alerts are active now, from those that were raised and from what agents and promotions say."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, get_args

from longplay.monitor.rollout_alerts import subject_of
from longplay.schemas.results import Alert, AlertKind
from longplay.schemas.rollout import Rollout
from longplay.schemas.times import Duration, rfc3339

LOSS_IS_NEWS_FOR = Duration("1d")
"""Nothing ends `data_lost`, so time has to."""
_LASTING: tuple[AlertKind, ...] = (
    "policy_not_served",
    "stream_ends_stalled",
    "shard_behind",
    "short_of_replicas",
    "registry_down",
)
"""These are critical, and may last for longer than their record is kept."""


class Raised(NamedTuple):
    alert: Alert
    written_ms: int
    """By the real time, which an alert's own time is not in a replay."""


def active_critical_alerts(
    raised: Sequence[Raised], standing: Collection[str], rollout: Rollout | None, served: Collection[str], now_ms: int
) -> list[Alert]:
    """The latest of each kind, with those about what users get first. `served` names the policies that users get.

    One whose record is no longer among those `raised` is still active, and gets a shorter message.
    """
    latest = sorted(raised, key=lambda each: each.written_ms, reverse=True)

    def find(kind: AlertKind, subjects: Iterable[str] | None = None) -> Alert | None:
        wanted = None if subjects is None else set(subjects)
        alerts = (each.alert for each in latest if each.alert.kind == kind)
        return next((alert for alert in alerts if wanted is None or subject_of(alert) in wanted), None)

    def unrecorded(kind: AlertKind, message: str) -> Alert:
        return Alert(id=kind, time=rfc3339(now_ms), kind=kind, severity="critical", message=message)

    active = [find("rollout_harms", served)]
    if rollout and rollout.state == "holding" and rollout.harmed:
        active.append(find("rollout_harms", [rollout.id]) or unrecorded("rollout_harms", rollout.message))
    if rollout and rollout.state in ("holding", "ramping"):
        active.append(find("wrong_arm", [rollout.id]))
    if rollout and rollout.state == "rolled_back":
        active.append(find("rolled_back", [rollout.id]))
    for kind in get_args(AlertKind):
        if kind in standing and (alert := find(kind)):
            active.append(alert if alert.severity == "critical" else None)
        elif kind in standing and kind in _LASTING:
            active.append(unrecorded(kind, "The log of the process that raised it says what to do."))
    recent = (each.alert for each in latest if now_ms - each.written_ms < LOSS_IS_NEWS_FOR)
    active.append(next((alert for alert in recent if alert.kind == "data_lost"), None))
    return [alert for alert in active if alert]
