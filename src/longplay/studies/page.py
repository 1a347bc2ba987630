"""This module draws a study as one page that needs no network."""

import re
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from string import Template

import msgspec
from plotly.offline import get_plotlyjs

from longplay.agents.embedded.warnings import WARNING
from longplay.answer.model import (
    GoalAnswer,
    HeadToHeadAnswer,
    SegmentRow,
    StudyAnswer,
    TextTable,
)
from longplay.answer.numbers import one_line
from longplay.answer.study import study_answer
from longplay.schemas.study import Study
from longplay.studies.plots import Plot, importance_plot, lift_plot, trade_off_plot

_COMMAND = re.compile(r"`(longplay [^`]*)`")
_ABOUT_COLOURS = "In the plots, green is an interval wholly above the 30 s model, and orange one wholly below it."
_TERMS = {
    "Reward": "what a model is trained to predict. Each row is one model. A name in brackets is from your settings.",
    "Metric": "the reward that every model is then judged on.",
    "Lift": "how much more a model earns than the one that is trained on streams of 30 s, as a share of that.",
    "Precision at 1": "take the item that the model ranks first among those that a user was really shown, in one"
    " decision or shelf if the log has those. This is the mean of the metric on those items. Recall is their share of"
    " all that the items earned. F1 joins the two.",
    "Random": "the paper's control: a reward for streams longer than one threshold, which was drawn at random.",
    "Greedy": "the policy that always shows the candidate with the model's highest score.",
    "Proportional": "the policy that shows each candidate with a chance in proportion to its score.",
    "SNIPS and replay": "two estimates of what a policy would have earned, from impressions that another policy chose.",
}


def study_html(study: Study) -> str:
    page = Template((files("longplay.studies") / "page.html").read_text(encoding="utf-8"))
    return page.substitute(body="\n".join(_body(study, study_answer(study))), plotly=get_plotlyjs())


def _body(study: Study, answer: StudyAnswer) -> Iterator[str]:
    yield "<h1>What this log says of your policies and rewards</h1>"
    if answer.goal:
        yield _answer_box([answer.goal.statement.text])
    yield _paragraphs(WARNING + text for text in study.warnings)
    if answer.goal:
        yield from _goal_section(answer.goal)
    for feature, rows in answer.segments.tables.items():
        yield _collapsed(_segment_table(feature, rows, answer.segments.reference))
    if answer.head_to_head:
        yield from _head_to_head_section(answer.head_to_head, is_headline=not answer.goal)
    yield from _reward_sections(answer, study.notes)
    yield "<h2>What each model relies on</h2>"
    importance = importance_plot({study.models[name].label: shares for name, shares in answer.importance.items()})
    yield _figure(importance) if importance else "<p>No model found a feature to split on.</p>"
    yield _tag("h2", answer.groupings.title)
    yield _table(answer.groupings)
    if answer.about_settings:
        yield "<h2>Settings</h2>"
        yield _tag("p", answer.about_settings)
    if study.settings:
        yield _tag("pre", study.settings)


def _answer_box(texts: list[str], is_headline: bool = True) -> str:
    """Sets an answer apart. With a goal, only the goal's is a headline."""
    return f'<div class="{"answer" if is_headline else "finding"}">{_paragraphs(texts)}</div>'


def _head_to_head_section(answer: HeadToHeadAnswer, is_headline: bool) -> Iterator[str]:
    first, *others = answer.metrics
    yield '<section id="head-to-head">'
    yield _tag("h2", answer.title)
    yield _answer_box(answer.messages, is_headline)
    yield _paragraphs(answer.notes)
    for table in first.tables:
        yield _tag("h3", table.title)
        yield _table(table)
    yield _side_by_side(lift_plot(plot) for metric in answer.metrics for plot in metric.plots)
    yield from (_collapsed(table) for metric in others for table in metric.tables)
    yield "</section>"


def _goal_section(goal: GoalAnswer) -> Iterator[str]:
    if not goal.rows:
        yield _paragraphs(goal.notes)
        return
    rows = []
    for row in goal.rows:
        lifts = [one_line(row.lifts[metric].figure) for metric in goal.metrics]
        rows.append([row.policy, row.verdict.text, *lifts, row.blend])
    yield _tag("h3", f"Each policy's lift over {goal.baseline}")
    yield _table(TextTable(title="The goal", headings=["policy", "verdict", *goal.metrics, "blend"], rows=rows))
    yield _paragraphs(goal.notes)
    yield _side_by_side(trade_off_plot(goal, guardrail) for guardrail in goal.guardrails)


def _segment_table(feature: str, rows: list[SegmentRow], reference: str) -> TextTable:
    return TextTable(
        title=f"By {feature}: each policy's value, and its lift over {reference}",
        headings=[feature, "policy", "metric", "value", "lift", "n"],
        rows=[
            [row.segment, row.policy, row.metric, row.value or "-", one_line(row.lift), f"{row.n:,}"] for row in rows
        ],
    )


def _reward_sections(answer: StudyAnswer, notes: list[str]) -> Iterator[str]:
    yield '<h2 id="rewards">Which reward trains the best model?</h2>'
    yield _answer_box(answer.verdicts, is_headline=not answer.goal)
    if answer.caution:
        yield _tag("p", answer.caution)
    yield _definitions(_TERMS)
    yield _paragraphs([answer.introduction, _ABOUT_COLOURS, *notes])
    for section in answer.metrics:
        yield _tag("h2", f"Metric {section.metric}")
        yield _side_by_side(lift_plot(plot) for plot in section.plots)
        for table in section.tables:
            yield _collapsed(table)
    if answer.evidence:
        yield _collapsed(answer.evidence)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _paragraphs(texts: Iterable[str]) -> str:
    """Returns a paragraph for each text, with the commands that it names in backticks set as code."""
    marked = (_COMMAND.sub(r"<code>\1</code>", escape(text)) for text in texts)
    return "\n".join(f"<p>{html}</p>" for html in marked)


def _definitions(meanings: dict[str, str]) -> str:
    items = "\n".join(_tag("dt", term) + _tag("dd", meaning) for term, meaning in meanings.items())
    return f"<dl>{items}</dl>"


def _table(table: TextTable) -> str:
    """Returns a table. On a phone each row is stacked under its name, and each cell shows its `data-label`."""
    headings = "".join(_tag("th", heading) for heading in table.headings)
    rows = "".join(_table_row(table.headings, row) for row in table.rows)
    return f'<div class="wide"><table><thead><tr>{headings}</tr></thead><tbody>{rows}</tbody></table></div>'


def _table_row(headings: list[str], cells: list[str]) -> str:
    labelled = zip(headings, cells, strict=True)
    drawn = [f'<td data-label="{escape(heading)}">{escape(cell)}</td>' for heading, cell in labelled]
    return f"<tr>{''.join(drawn)}</tr>"


def _collapsed(table: TextTable) -> str:
    return f"<details>{_tag('summary', table.title)}{_table(table)}</details>"


def _side_by_side(plots: Iterable[Plot]) -> str:
    return f'<div class="plots">{"".join(map(_figure, plots))}</div>'


def _figure(plot: Plot) -> str:
    figure = escape(msgspec.json.encode({"data": plot.traces, "layout": plot.layout}).decode())
    return f'<figure>{_tag("figcaption", plot.caption)}<div data-figure="{figure}"></div></figure>'
