"""The leaderboard in the terminal: for each metric the answer in words, and then what it rests on."""

from collections.abc import Iterator

from rich.text import Text

from longplay.answer.checks import CHECK_TITLES
from longplay.answer.leader_sentence import leader_sentence, ranking
from longplay.answer.numbers import lift_interval, lift_text
from longplay.cli.text import Row, decimals, number, paragraph, printable, table
from longplay.schemas.summary import LOGGED, Estimate, Observed, Summary

_COLOURS = {"better": "bold green", "worse": "bold red", "undecided": "", "unreliable": "yellow"}
_EXPLAINED = "passed", "not_run"
_TRY_A_STUDY = "`longplay study LOG` needs no propensities. It finds which reward trains the best model on a log."


def leaderboard(summary: Summary, width: int) -> Iterator[Text]:
    """Paragraphs and tables, as lines. An empty line follows each."""
    unevaluated: dict[str, dict[str, None]] = {}
    for metric, logged in summary.logged.items():
        ranked = list(ranking(summary, metric).items())
        for policy, estimate in ranked:
            if not estimate.n:
                unevaluated.setdefault(estimate.reason or "", {})[policy] = None
        if ranked and logged.n:
            yield from paragraph(leader_sentence(summary, metric), width, "bold")
            if reliable := [(policy, each) for policy, each in ranked if not each.reason]:
                yield from table(_verdicts(summary, metric, reliable), width)
                yield from _held_back(summary, metric, [policy for policy, _ in reliable[1:]], width)
            if unreliable := [(policy, each) for policy, each in ranked if each.n and each.reason]:
                yield from _unreliable(metric, unreliable, width)
        if summary.replay:
            yield from table(_replayed(summary, metric), width)
    for reason, policies in unevaluated.items():
        yield from paragraph(f"No estimate for {', '.join(policies)}. {reason}", width)
    if summary.judged_share == 0 and summary.means:
        rows = ((metric, number(each.mean, ".3g"), f"{each.n:,}") for metric, each in summary.means.items())
        yield from table([("what really happened", "mean", "n"), *rows], width)
        yield from paragraph(_TRY_A_STUDY, width)
    if summary.served:
        yield from table(_served(summary), width)


def _verdicts(summary: Summary, metric: str, ranked: list[tuple[str, Estimate]]) -> Iterator[Row]:
    logged = summary.logged[metric].mean
    lifts = [found for policy, _ in ranked if (found := summary.comparison(policy, LOGGED, metric))]
    _, best = ranked[0]
    form = f".{decimals(max(best.snips or 0, logged or 0), 3)}f"
    yield metric, "SNIPS", "interval", "lift", "interval", "verdict", "ESS"
    for (policy, each), lift in zip(ranked, lifts, strict=True):
        values = number(each.snips, form), _interval(each, form)
        gains = lift_text(lift.lift, lift.reference), lift_interval(lift.lower, lift.upper, lift.reference)
        yield policy, *values, *gains, Text(lift.verdict, _COLOURS[lift.verdict]), _brief(int(each.ess or 0))
    yield Text("(logged)", "dim"), Text(number(logged, form), "dim"), *[""] * 5


def _held_back(summary: Summary, metric: str, policies: list[str], width: int) -> Iterator[Text]:
    for policy in policies:
        if (found := summary.comparison(policy, LOGGED, metric)) and found.reason:
            yield from paragraph(f"{policy}: {found.reason}", width, _COLOURS["unreliable"])


def check_notes(summary: Summary, width: int) -> Iterator[Text]:
    """What is known of the verdicts' assumptions, if there are verdicts. A failed check has given its reason above."""
    if not summary.judged_share:
        return
    notes = [
        f"{CHECK_TITLES[name]}: {check.state.replace('_', ' ')}."
        + f" {check.message}" * (check.state in _EXPLAINED and bool(check.message))
        for name, check in summary.checks.items()
    ]
    if notes:
        yield from paragraph(f"Checks. {' '.join(notes)}", width)


def _unreliable(metric: str, unreliable: list[tuple[str, Estimate]], width: int) -> Iterator[Text]:
    rows: list[Row] = [(f"unreliable on {metric}", "SNIPS", "IPS", "ESS", "mean weight", "n")]
    reasons: dict[str, list[str]] = {}
    for policy, each in unreliable:
        values = number(each.snips), number(each.ips), number(each.ess and int(each.ess), ",.0f")
        rows.append((policy, *values, number(each.mean_weight), f"{each.n:,}"))
        reasons.setdefault(each.reason or "", []).append(policy)
    yield from table(rows, width)
    for why, names in reasons.items():
        yield from paragraph(f"{', '.join(names)}: {why}", width, _COLOURS["unreliable"])


def _served(summary: Summary) -> Iterator[Row]:
    yield "really served by", "metric", "observed", "interval", "n"
    for metric in summary.logged:
        results = {name: by_metric[metric] for name, by_metric in summary.served.items() if metric in by_metric}
        form = f".{decimals(max((each.mean or 0 for each in results.values()), default=0), 3)}f"
        for name, each in results.items():
            yield printable(name), metric, number(each.mean, form), _interval(each, form), f"{each.n:,}"


def _replayed(summary: Summary, metric: str) -> Iterator[Row]:
    results = {policy: by_metric[metric] for policy, by_metric in summary.replay.items()}
    bootstrapped = any(each.bootstrap_mean is not None for each in results.values())
    form = f".{decimals(max(each.mean or 0 for each in results.values()), 4)}f"
    yield f"replay of {metric}", "mean", "std. error", "kept", *["bootstrap", "spread"] * bootstrapped
    for policy, each in sorted(results.items(), key=lambda item: -(item[1].mean or 0)):
        more = [number(each.bootstrap_mean, form), number(each.bootstrap_std, form)] * bootstrapped
        yield policy, number(each.mean, form), number(each.se, form), f"{each.kept:,}", *more


def _brief(count: float) -> str:
    """
    >>> _brief(950.7), _brief(24_411), _brief(999_999), _brief(12_300_000)
    ('951', '24k', '1000k', '12M')
    """
    unit, size = ("M", 10**6) if count >= 10**7 else ("k", 1000) if count >= 10_000 else ("", 1)
    return f"{count / size:.0f}{unit}"


def _interval(found: Estimate | Observed, form: str) -> str:
    return "-" if found.lower is None else f"{found.lower:{form}} to {found.upper:{form}}"
