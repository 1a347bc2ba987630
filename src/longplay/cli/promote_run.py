"""This module runs `longplay promote` and `longplay rollback`."""

from longplay.answer.rollout import rollout_answer
from longplay.cli.display import as_json, say
from longplay.cli.text import printable
from longplay.config.plan import Plan
from longplay.schemas.rollout import Rollout, share_text
from longplay.streams.commands.promote import Promoted, promote, rollback

_UNGUARDED = (
    "Warning: The workers have no [rollout] guardrails, so this ramp reaches everyone even if people come back less."
    " Restart them with guardrails = { listen_s_per_user = 0.02, days_per_user = 0.02 }, or margins of your own."
)


def run_promote(plan: Plan, policy: str, snapshot: str | None, share: float | None, ramp: bool, json: bool) -> None:
    _show(promote(plan, policy, snapshot, share, ramp), json)


def run_rollback(plan: Plan, json: bool) -> None:
    _show(rollback(plan), json)


def _show(promoted: Promoted, json: bool) -> None:
    live = promoted.live
    for warning in promoted.warnings:
        say(f"Warning: {warning}")
    if promoted.is_unguarded:
        say(_UNGUARDED)
    if json:
        print(as_json(live))
        return
    print(served_text(live.policy, live.snapshot, live.rollout, promoted.unpromoted, is_sure=not promoted.warnings))
    if live.rollout:
        print(printable(rollout_answer(live.rollout).statement.text))


def served_text(
    policy: str | None, snapshot: str | None, rollout: Rollout | None, unpromoted: str | None, is_sure: bool
) -> str:
    """Says what the servers serve. Unless it `is_sure`, some of them may be unable to serve what is promoted.

    >>> rollout = Rollout(id="r", policy="new", control="old", share=0.05, state="holding", step=0)
    >>> served_text("old", None, rollout, None, is_sure=True)
    'Servers now serve new to 5% of users, and old to the rest.'
    >>> served_text("old", "s", rollout, None, is_sure=True)
    'Servers now serve new to 5% of users, and old, pinned to snapshot s, to the rest.'
    """
    if policy is None:
        which = f", which in the workers' settings is {unpromoted}" if unpromoted else ""
        return f"Nothing is promoted, so servers serve their [serve] live{which}."
    serve = "Servers now serve" if is_sure else "Servers are asked to serve"
    pinned = f", pinned to snapshot {snapshot}" if snapshot else ""
    if rollout and 0 < rollout.share < 1:
        share = share_text(rollout.share)
        control = f"{rollout.control}{pinned}," if pinned else rollout.control
        return f"{serve} {rollout.policy} to {share} of users, and {control} to the rest."
    return f"{serve} {policy}{pinned}."
