"""The flags of `longplay backtest`."""

from pathlib import Path
from typing import Annotated

import typer

from longplay.cli.options import Config, Json, Logs, planned


def backtest(
    logs: Logs,
    config: Config = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder for the results and the report.")] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Also replay each policy, which needs a uniformly random log.")
    ] = False,
    bootstrap: Annotated[
        int | None, typer.Option(metavar="N", min=2, max=1000, help="Like --replay, and on N resamples of the log too.")
    ] = None,
    json: Json = False,
) -> None:
    """Run the whole pipeline on files, with no broker."""
    with planned(config) as plan:
        from longplay.cli.display import progress_bar, say, show_summary
        from longplay.library.backtesting import run_backtest
        from longplay.shadow.replay import Replays

        replays = Replays(plan.policies, plan.schedule, plan.metrics, bootstrap or 0) if replay or bootstrap else None
        show_summary(run_backtest(plan, logs, out, say, progress_bar, replays), json)
        if out:
            say(f"The report is in {out / 'report.html'}, and the rewards are in {out / 'rewards.jsonl'}.")
