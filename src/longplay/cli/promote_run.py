"""`longplay promote` and `longplay rollback`."""

from longplay.cli.display import as_json, say
from longplay.cli.rollout_tables import headline
from longplay.config.plan import Plan
from longplay.schemas.rollout import Rollout, share_text
from longplay.streams.promote import Live, promote, rollback


def run_promote(plan: Plan, policy: str, snapshot: str | None, share: float | None, ramp: bool, json: bool) -> None:
    live, snapshots = promote(plan, policy, snapshot, share, ramp)
    if plan.policies[policy].blend and not snapshots:
        say(f"Warning: {policy} has no snapshot yet, and is uniform until it has. Check that a worker runs it.")
    _show_live(plan, live, json)


def run_rollback(plan: Plan, json: bool) -> None:
    _show_live(plan, rollback(plan), json)


def _show_live(plan: Plan, live: Live, json: bool) -> None:
    print(as_json(live) if json else served_text(plan, live.policy, live.snapshot, live.rollout))
    if live.rollout and not json:
        print(headline(live.rollout))


def served_text(plan: Plan, policy: str | None, snapshot: str | None, rollout: Rollout | None) -> str:
    if policy is None:
        here = f", which in these settings is {plan.live}" if plan.policies else ""
        return f"Nothing is promoted, so servers serve their [serve] live{here}."
    pinned = f", pinned to snapshot {snapshot}" if snapshot else ""
    if rollout and 0 < rollout.share < 1:
        share = share_text(rollout.share)
        return f"Servers now serve {rollout.policy} to {share} of users, and to the rest {policy}{pinned}."
    return f"Servers now serve {policy}{pinned}."
