"""Finds the critical alerts that are active now, from those that were raised and what agents and promotions say."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from longplay.schemas.alerts import (
    KINDS,
    ROLLED_BACK,
    ROLLOUT_HARMS,
    SAMPLE_RATIO_MISMATCH,
    WRONG_ARM,
    Alert,
    Ends,
    Kind,
)
from longplay.schemas.rollout import Rollout
from longplay.schemas.times import DAY_MS


class Raised(NamedTuple):
    """A record of the topic `alerts`."""

    alert: Alert
    written_ms: int
    """The real time at which it was written. In a replay, the alert's own time is not the real time."""


def active_critical_alerts(
    raised: Sequence[Raised], standing: Collection[str], rollout: Rollout | None, served: Collection[str], now_ms: int
) -> list[Alert]:
    """Returns the latest active alert of each critical kind. Those about what users get come first.

    `served` names the policies that users get. A cause may last for longer than the record of its alert is kept.
    That alert is still active, and gets a shorter message.
    """
    newest_first = sorted(raised, key=lambda each: each.written_ms, reverse=True)
    alerts = [each.alert for each in newest_first]
    of_the_last_day = [each.alert for each in newest_first if now_ms - each.written_ms < DAY_MS]

    active = [_latest(alerts, ROLLOUT_HARMS, about=served)]
    if rollout:
        active += _of_rollout(alerts, rollout, now_ms)
    for kind in _critical_kinds(Ends.WITH_CAUSE):
        if kind.name in standing:
            message = "The log of the process that raised it says what to do."
            active.append(_latest(alerts, kind) or kind.alert(now_ms, message, time_in_id=False))
    for kind in _critical_kinds(Ends.AFTER_A_DAY):
        active.append(_latest(of_the_last_day, kind))
    return [alert for alert in active if alert]


def _of_rollout(alerts: list[Alert], rollout: Rollout, now_ms: int) -> list[Alert | None]:
    """Returns the latest alert of each kind that can be active in the rollout's present state."""
    active: list[Alert | None] = []
    if rollout.state == "holding" and rollout.harmed:
        recorded = _latest(alerts, ROLLOUT_HARMS, about=[rollout.id])
        active.append(recorded or ROLLOUT_HARMS.alert(now_ms, rollout.message, time_in_id=False))
    if rollout.state in ("holding", "ramping"):
        active.append(_latest(alerts, WRONG_ARM, about=[rollout.id]))
        if rollout.look and rollout.look.users and rollout.look.users.mismatch is not None:
            active.append(_latest(alerts, SAMPLE_RATIO_MISMATCH, about=[rollout.id]))
    if rollout.state == "rolled_back":
        active.append(_latest(alerts, ROLLED_BACK, about=[rollout.id]))
    return active


def _critical_kinds(ends: Ends) -> list[Kind]:
    return [kind for kind in KINDS.values() if kind.severity == "critical" and kind.ends is ends]


def _latest(newest_first: list[Alert], kind: Kind, about: Collection[str] | None = None) -> Alert | None:
    for alert in newest_first:
        if alert.kind == kind.name and (about is None or alert.subject in about):
            return alert
    return None
