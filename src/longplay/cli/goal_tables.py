"""The goal, the segments and the slates in the terminal."""

from collections.abc import Iterator

from rich.text import Text

from longplay.answer.goal_sentence import best_first
from longplay.answer.numbers import blend_text, interval, lift_interval, lift_text, percent
from longplay.cli.text import Row, decimals, number, paragraph, printable, table
from longplay.schemas.goal import Goal, Segments, Slates
from longplay.schemas.summary import LOGGED
from longplay.shadow.verdicts.goal import GoalSettings

_COLOURS = {"ship": "bold green", "wait": "yellow", "reject": "bold red"}
_ONE_SLOT = (
    "Verdicts are about whole slates. The figure for one slot alone credits a good item in every slot that it could"
    " have filled, and decides nothing."
)


def goal_tables(goal: Goal, width: int) -> Iterator[Text]:
    """The answer is one line however long, so that a program can take it as the first."""
    yield from (Text(goal.message, "bold"), Text())
    judged = {name: goal.policies[name] for name in best_first(goal) if goal.policies[name].n}
    has_recent = any(lift.recent is not None for each in judged.values() for lift in each.lifts.values())
    rows: list[Row] = [("the goal", "verdict", "metric", "lift", "interval", *["last week"] * has_recent)]
    for name, each in judged.items():
        start: Row = name, Text(each.verdict, _COLOURS[each.verdict])
        for metric, lift in each.lifts.items():
            rows.append((*start, metric, percent(lift.relative), interval(lift), *[percent(lift.recent)] * has_recent))
            start = "", ""
    if judged:
        yield from table(rows, width)
    for name, each in goal.policies.items():
        notes = [each.reason if judged and each.reason and each.reason not in goal.message else None]
        if each.tuning:
            notes += [
                f"Its weights are {blend_text(each.blend)}."
                if len(each.blend) != 1
                else f"It ranks by {blend_text(each.blend)} alone.",
                None if (each.tuning.note or "") in goal.message else each.tuning.note,
            ]
        if any(notes):
            yield from paragraph(f"{name}: {' '.join(filter(None, notes))}", width)
    if goal.note:
        yield from paragraph(goal.note, width)


def segment_tables(segments: Segments, goal: Goal | None, width: int) -> Iterator[Text]:
    """With a goal they show its leading policy on its metrics, and otherwise all."""
    leader = best_first(goal)[:1] if goal else []
    against = "the logged traffic" if goal is None or goal.baseline == LOGGED else goal.baseline
    for feature, by_value in segments.items():
        found = [
            (value, policy, metric, each)
            for value, by_policy in by_value.items()
            for policy, by_metric in by_policy.items()
            for metric, each in by_metric.items()
            if goal is None or (policy in leader and metric in GoalSettings.of(goal).limits)
        ]
        rows: list[Row] = [(f"by {printable(feature)}", "policy", "metric", "value", "lift", "interval", "n")]
        for value, policy, metric, each in found:
            lift = lift_text(each.lift, each.reference)
            bounds = lift_interval(each.lower, each.upper, each.reference)
            snips = number(each.snips, f".{decimals(each.snips or 0, 3)}f")
            rows.append((printable(value), policy, metric, snips, lift, bounds, f"{each.n:,}"))
        if found:
            yield from table(rows, width)
    if any(segments.values()):
        yield from paragraph(f"A segment's lift is over {against} there. It describes, and decides nothing.", width)


def slate_table(slates: Slates, width: int) -> Iterator[Text]:
    rows: list[Row] = [("whole slates", "metric", "SNIPS", "logged", "ESS", "one slot alone", "")]
    for metric, logged in slates.logged.items():
        for policy, by_metric in slates.policies.items():
            if (each := by_metric.get(metric)) is None:
                continue  # its agent has yet to be restarted with this metric
            figures = (
                number(each.snips, ".3g"),
                number(logged, ".3g"),
                f"{int(each.ess):,}",
                number(each.per_slot, ".3g"),
            )
            rows.append((policy, metric, *figures, Text("unreliable" if each.reason else "", "yellow")))
    if slates.n:
        yield from table(rows, width)
        yield from paragraph(_ONE_SLOT, width)
    if slates.incomplete:
        yield from paragraph(
            f"{slates.incomplete:,} decisions are not counted as slates. Each slot needs a propensity, candidates and a"
            " position, and positions must count up from 0 or 1.",
            width,
        )
