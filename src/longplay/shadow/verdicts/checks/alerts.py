"""This module says when the checks are due, and raises an alert for each fault that they prove."""

from msgspec import Struct

from longplay.schemas.alerts import LOST_ROWS, MISSING_SLOTS, REPEATED_DRAWS, STALE_VERDICT, Alert, AlertKind, Kind
from longplay.schemas.standing import Standing
from longplay.schemas.times import HOUR_MS, period_end
from longplay.shadow.verdicts.checks.finding import Finding

_CHECKED = REPEATED_DRAWS, LOST_ROWS, MISSING_SLOTS, STALE_VERDICT
_SOONEST_MS = 1000
_LATEST_MS = 3 * HOUR_MS
_POLICIES_NAMED = 5
_AFTER_THE_CURE = " Then take the faulty time back with `longplay exclude`, or give the policies new names."


class CheckAlerts(Struct):
    """The schedule of the checks, and the faults that have raised their alerts."""

    first_ms: int | None = None
    """When the first impression was shown."""
    due_ms: int | None = None
    """When the next check is due, or None until an impression has come since the last."""
    active: list[tuple[AlertKind, str]] = []
    """The kind and the policy of each fault that was proven, and is still at least in doubt."""

    def next_due_ms(self, time_ms: int) -> int:
        """Returns when the checks are due if an impression is shown at that time. A young log is checked more often."""
        age_ms = 0 if self.first_ms is None else time_ms - self.first_ms
        return self.due_ms or min(time_ms + max(age_ms // 5, _SOONEST_MS), period_end(time_ms, _LATEST_MS))

    def observe(self, time_ms: int) -> None:
        self.due_ms = self.next_due_ms(time_ms)
        if self.first_ms is None:
            self.first_ms = time_ms

    def check(self, findings: list[tuple[str, Finding]], agent: str, time_ms: int) -> list[Alert]:
        """Returns the alerts of newly proven faults.

        `findings` each come with their policy. Faults of one kind that begin together share an alert.
        """
        found = {(finding.kind.name, policy): finding for policy, finding in reversed(findings)}
        new = sorted(key for key, finding in found.items() if finding.is_proven and key not in self.active)
        self.active = [*(key for key in self.active if key in found), *new]
        self.due_ms = None
        alerts = []
        for kind in _CHECKED:
            policies = [policy for own, policy in new if own == kind.name]
            if policies:
                message = _message(kind, policies, found[kind.name, policies[0]].reason)
                alerts.append(kind.alert(time_ms, message, about=agent))
        return alerts

    def standing(self) -> Standing:
        active = {kind for kind, _ in self.active}
        return Standing({kind: kind.name in active for kind in _CHECKED})


def _message(kind: Kind, policies: list[str], reason: str) -> str:
    named = ", ".join(policies[:_POLICIES_NAMED])
    if len(policies) > _POLICIES_NAMED:
        named += " and others"
    message = f"The verdict on {named} is held back. {reason}"
    return message if kind is STALE_VERDICT else message + _AFTER_THE_CURE
