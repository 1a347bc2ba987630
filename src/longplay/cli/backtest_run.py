"""This module runs `longplay backtest`."""

from collections.abc import Sequence
from pathlib import Path

from longplay.cli.display import progress_bar, say, show_summary
from longplay.config.plan import Plan
from longplay.library.backtesting import run_backtest
from longplay.schemas.errors import SettingsError
from longplay.shadow.estimates.replay import Replays


def run_backtest_command(
    plan: Plan, logs: Sequence[Path], out: Path | None, replay: bool, bootstrap: int | None, json: bool, details: bool
) -> None:
    replays = _replays(plan, resamples=bootstrap or 0) if replay or bootstrap else None
    show_summary(run_backtest(plan, logs, out, say, progress_bar, replays), json, details)
    if out:
        say(f"The report is in {out / 'report.html'}, and the rewards are in {out / 'rewards.jsonl'}.")


def _replays(plan: Plan, resamples: int) -> Replays:
    if plan.settings.shadow.sample < 1:
        raise SettingsError("A replay needs every impression's candidates. Remove [shadow] sample for this run.")
    fixed = {name: policy for name, policy in plan.policies.items() if not policy.tuned}
    replays = Replays(fixed, plan.schedule, plan.metrics, resamples)
    if len(fixed) < len(plan.policies):
        say('Policies with blend = "auto" are not replayed. To replay one, declare a policy with its weights.')
    return replays
