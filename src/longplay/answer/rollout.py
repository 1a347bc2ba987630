"""This module builds what is shown about a rollout: its state, and what each arm has earned."""

from longplay.answer.labels import HARMFUL, ROLLOUT_STATES
from longplay.answer.model import Figure, RolloutAnswer, RolloutRow, Statement
from longplay.answer.numbers import relative_figure, time_text, value_figure
from longplay.schemas.rollout import ArmComparison, ArmValue, Look, Rollout, share_text

_PER_BUCKET = {"impressions": "impressions a bucket", "listen_s": "seconds a bucket"}
_ENOUGH_PAST_DAYS = 7


def rollout_answer(rollout: Rollout) -> RolloutAnswer:
    return RolloutAnswer(
        policy=rollout.policy,
        control=rollout.control,
        state=HARMFUL if rollout.harmed and rollout.share else ROLLOUT_STATES[rollout.state],
        statement=Statement(headline=_headline(rollout), sureness="", rest=rollout.message),
        rows=_rows(rollout) if rollout.look else [],
        measured=_measured(rollout, rollout.look) if rollout.look else None,
    )


def _headline(rollout: Rollout) -> str:
    users = f"{share_text(rollout.share)} of users"
    state = {
        "holding": f"holds at {users}",
        "ramping": f"is at step {rollout.step + 1} of its ramp, with {users}",
        "done": "is done",
        "rolled_back": f"rolled back at {time_text(rollout.rolled_back)}" if rollout.rolled_back else "has rolled back",
    }[rollout.state]
    return f"The rollout of {rollout.policy} against {rollout.control} {state}."


def _rows(rollout: Rollout) -> list[RolloutRow]:
    judged = [*rollout.metrics.items(), *rollout.per_user.items()]
    rows = [_row(metric, arms, is_harmed=metric in rollout.harmed) for metric, arms in judged]
    rows += [_row(_PER_BUCKET[name], arms, is_harmed=False) for name, arms in rollout.per_bucket.items()]
    return rows


def _row(name: str, arms: ArmComparison, is_harmed: bool) -> RolloutRow:
    return RolloutRow(
        name=name,
        treatment=_value(arms.treatment),
        control=_value(arms.control),
        lift=relative_figure(arms),
        tone="bad" if is_harmed else "neutral",
    )


def _value(arm: ArmValue) -> Figure:
    is_large = (arm.mean or 0) >= 100
    return value_figure(arm.mean, arm.lower, arm.upper, places=0 if is_large else None)


def _measured(rollout: Rollout, look: Look) -> str:
    users = f" They had about {look.users.treatment:,} and {look.users.control:,} users." if look.users else ""
    return (
        f"Measured at {share_text(look.share)} of users, up to {time_text(look.time)}:"
        f" {look.impressions['treatment']:,} impressions of {rollout.policy},"
        f" and {look.impressions['control']:,} of {rollout.control}.{users} {_past_text(look.past_days)}"
    )


def _past_text(days: float) -> str:
    if not days:
        return "There is no past of these users to adjust by, so the intervals are wider than they could be."
    if days < _ENOUGH_PAST_DAYS:
        amount = "under a day" if days < 1 else f"only {days:.1f} days"
        return f"The metrics are adjusted by {amount} of the users' own past. More would narrow the intervals."
    return f"The metrics are adjusted by {days:.0f} days of the users' own past."
