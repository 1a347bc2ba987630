"""The leaderboard in the terminal: for each metric the answer in words, and then what it rests on."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from longplay.schemas.summary import LOGGED, Comparison, Estimate, Observed, Summary
from longplay.shadow.answer import answer, comparison, ranking

_COLOURS = {"better": "bold green", "worse": "bold red", "undecided": "", "unreliable": "yellow"}


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def leaderboard(summary: Summary) -> Iterator[RenderableType]:
    unjudged: dict[str, dict[str, None]] = {}
    for metric, logged in summary.logged.items():
        ranked = ranking(summary, metric)
        for policy, estimate in ranked:
            if not estimate.n:
                unjudged.setdefault(estimate.reason or "", {})[policy] = None
        if ranked and logged.n:
            yield Text(answer(summary, metric), "bold")
            if reliable := [(policy, each) for policy, each in ranked if not each.reason]:
                yield _verdicts(summary, metric, reliable)
            if doubted := [(policy, each) for policy, each in ranked if each.n and each.reason]:
                yield from _doubts(metric, doubted)
        if summary.replay:
            yield _replayed(summary, metric)
        if summary.served:
            yield _served(summary, metric)
    for reason, policies in unjudged.items():
        yield f"No estimate for {', '.join(policies)}. {reason}"


def _verdicts(summary: Summary, metric: str, ranked: list[tuple[str, Estimate]]) -> Table:
    table = _table(metric, "SNIPS", "interval", "lift", "interval", "verdict")
    for policy, each in ranked:
        lift = comparison(summary, policy, LOGGED, metric)
        assert lift
        values = _number(each.snips), _interval(each), _number(lift.lift, "+#.3g"), _interval(lift, "+")
        table.add_row(policy, *values, Text(lift.verdict, _COLOURS[lift.verdict]))
    logged = summary.logged[metric]
    table.add_row("(as logged)", _number(logged.mean), style="dim")
    least = min(each.ess or 0 for _, each in ranked)
    table.caption = f"{logged.n:,} impressions. Each effective sample size is {int(least):,} or more.\n"
    return table


def _doubts(metric: str, doubted: list[tuple[str, Estimate]]) -> Iterator[RenderableType]:
    table = _table(f"unreliable on {metric}", "SNIPS", "IPS", "effective n", "mean weight", "n")
    reasons: dict[str, list[str]] = {}
    for policy, each in doubted:
        values = _number(each.snips, ".4g"), _number(each.ips, ".4g"), _number(each.ess, ",.0f")
        table.add_row(policy, *values, _number(each.mean_weight, ".3f"), f"{each.n:,}")
        reasons.setdefault(each.reason or "", []).append(policy)
    yield table
    yield Text("".join(f"{', '.join(names)}: {why}\n" for why, names in reasons.items()), _COLOURS["unreliable"])


def _served(summary: Summary, metric: str) -> Table:
    table = _table("served by", f"observed {metric}", "interval", "n")
    for name, by_metric in summary.served.items():
        if each := by_metric.get(metric):
            table.add_row(printable(name), _number(each.mean), _interval(each), f"{each.n:,}")
    return table


def _replayed(summary: Summary, metric: str) -> Table:
    results = {policy: by_metric[metric] for policy, by_metric in summary.replay.items()}
    bootstrapped = any(each.bootstrap_mean is not None for each in results.values())
    table = _table(f"replay of {metric}", "mean", "std. error", "kept", *["bootstrap", "spread"] * bootstrapped)
    for policy, each in sorted(results.items(), key=lambda item: -(item[1].mean or 0)):
        more = [_number(each.bootstrap_mean), _number(each.bootstrap_std)] * bootstrapped
        table.add_row(policy, _number(each.mean), _number(each.se), f"{each.kept:,}", *more)
    return table


def _table(first: str, *others: str) -> Table:
    """On a narrow screen text is folded. It is never cut, which would change a number."""
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, caption_justify="left", caption_style="dim")
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _interval(found: Estimate | Comparison | Observed, sign: str = "") -> str:
    return "-" if found.lower is None else f"{found.lower:{sign}#.3g} to {found.upper:{sign}#.3g}"


def _number(value: float | None, form: str = "#.4g") -> str:
    return "-" if value is None else format(value, form)
