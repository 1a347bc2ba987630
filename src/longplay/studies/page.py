"""This module draws a study as one page that needs no network.

Plotly reads markup in labels too, so all text is escaped for it.
"""

import textwrap
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from itertools import pairwise
from string import Template
from typing import Any

import msgspec
from plotly.offline import get_plotlyjs

from longplay.agents.embedded.warnings import WARNING
from longplay.answer.model import (
    Bar,
    GoalAnswer,
    Guardrail,
    HeadToHeadAnswer,
    LiftPlot,
    SegmentRow,
    StudyAnswer,
    TextTable,
    Tone,
)
from longplay.answer.numbers import one_line
from longplay.answer.study import study_answer
from longplay.schemas.study import Study

_FEATURES_SHOWN = 10
_ROW_PX = 24
_LINE_PX = 15
_LABEL_CHARACTERS = 22
_COLOURS: dict[Tone, str] = {"good": "#1a9e77", "bad": "#d9622b", "doubt": "#c79a1e", "neutral": "#8a8f98"}
_ABOUT_COLOURS = "In the plots, green is an interval wholly above the baseline, and orange one wholly below it."
_OWN_METRIC = (
    "A model tends to win on the metric that is its own reward, so that alone says little. Choose by the metric that"
    " you care about, and look at what the winner costs on the others."
)
_ABOUT_IMPORTANCE = (
    "Each feature's share of what the model learned (the gain of all its splits). history.item is the paper's card"
    " affinity, and history.genre would be its genre affinity."
)
_TERMS = {
    "Reward": "what a model is trained to predict. Each row is one model. A name in brackets is from your settings.",
    "Metric": "the reward that every model is then judged on.",
    "Lift": "how much more a model earns than the baseline, as a share of the baseline's value.",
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
        yield _collapsed(_segment_table(feature, rows))
    if answer.head_to_head:
        yield from _head_to_head_section(answer.head_to_head)
    yield from _reward_sections(answer, study.notes)
    yield "<h2>What each model relies on</h2>"
    yield _importance_plot({study.models[name].label: shares for name, shares in answer.importance.items()})
    yield _tag("h2", answer.groupings.title)
    yield _table(answer.groupings)
    if answer.about_settings:
        yield "<h2>Settings</h2>"
        yield _tag("p", answer.about_settings)
    if study.settings:
        yield _tag("pre", study.settings)


def _answer_box(texts: list[str]) -> str:
    return f'<div class="answer">{_paragraphs(texts)}</div>'


def _head_to_head_section(answer: HeadToHeadAnswer) -> Iterator[str]:
    first, *others = answer.metrics
    yield '<section id="head-to-head">'
    yield _tag("h2", answer.title)
    yield _answer_box(answer.messages)
    yield _paragraphs(answer.notes)
    for table in first.tables:
        yield _tag("h3", table.title)
        yield _table(table)
    yield _side_by_side(_lift_plot(plot) for metric in answer.metrics for plot in metric.plots)
    yield from (_collapsed(table) for metric in others for table in metric.tables)
    yield "</section>"


def _goal_section(goal: GoalAnswer) -> Iterator[str]:
    if not goal.rows:
        yield _paragraphs(goal.notes)
        return
    rows = []
    for row in goal.rows:
        lifts = [one_line(row.lifts[metric].figure) for metric in goal.metrics]
        rows.append([row.policy, row.blend, row.verdict.text, *lifts])
    yield _table(TextTable(title="The goal", headings=["policy", "blend", "verdict", *goal.metrics], rows=rows))
    yield _paragraphs(goal.notes)
    yield _side_by_side(_trade_off_plot(goal, guardrail) for guardrail in goal.guardrails)


def _segment_table(feature: str, rows: list[SegmentRow]) -> TextTable:
    return TextTable(
        title=f"By {feature}: each policy's value, and its lift over the baseline",
        headings=[feature, "policy", "metric", "value", "lift", "n"],
        rows=[
            [row.segment, row.policy, row.metric, row.value or "-", one_line(row.lift), f"{row.n:,}"] for row in rows
        ],
    )


def _reward_sections(answer: StudyAnswer, notes: list[str]) -> Iterator[str]:
    yield '<h2 id="rewards">Which reward trains the best model?</h2>'
    yield _answer_box(answer.verdicts)
    yield _tag("p", _OWN_METRIC)
    yield _definitions(_TERMS)
    yield _paragraphs([answer.introduction, _ABOUT_COLOURS, *notes])
    for section in answer.metrics:
        yield _tag("h2", f"Metric {section.metric}")
        yield _side_by_side(_lift_plot(plot) for plot in section.plots)
        for table in section.tables:
            yield _collapsed(table)
    if answer.evidence:
        yield _collapsed(answer.evidence)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n".join(_tag("p", text) for text in texts)


def _definitions(meanings: dict[str, str]) -> str:
    items = "\n".join(_tag("dt", term) + _tag("dd", meaning) for term, meaning in meanings.items())
    return f"<dl>{items}</dl>"


def _table(table: TextTable) -> str:
    rows = [_table_row("th", table.headings), *(_table_row("td", row) for row in table.rows)]
    return f'<div class="wide"><table>{"".join(rows)}</table></div>'


def _table_row(cell_tag: str, cells: list[str]) -> str:
    return f"<tr>{''.join(_tag(cell_tag, cell) for cell in cells)}</tr>"


def _collapsed(table: TextTable) -> str:
    return f"<details>{_tag('summary', table.title)}{_table(table)}</details>"


def _side_by_side(figures: Iterable[str]) -> str:
    return f'<div class="plots">{"".join(figures)}</div>'


def _figure(caption: str, traces: list[dict[str, Any]], layout: dict[str, Any]) -> str:
    figure = escape(msgspec.json.encode({"data": traces, "layout": layout}).decode())
    return f'<figure>{_tag("figcaption", caption)}<div class="wide"><div data-figure="{figure}"></div></div></figure>'


def _label(text: str) -> str:
    return escape(text, quote=False)


def _axis(texts: list[str]) -> dict[str, Any]:
    """Returns an axis with these labels at 0, 1 and so on. They are wrapped, so that they leave room for the plot."""
    wrapped = ["<br>".join(map(_label, textwrap.wrap(text, _LABEL_CHARACTERS))) for text in texts]
    return {"tickmode": "array", "tickvals": list(range(len(texts))), "ticktext": wrapped, "zeroline": False}


def _height_px(axis: dict[str, Any]) -> int:
    """Returns the height that an axis needs. Rows are evenly spaced, so the neighbours with the most lines decide."""
    breaks: list[int] = [text.count("<br>") for text in axis["ticktext"]]
    most_breaks = max(above + below for above, below in pairwise([0, *breaks, 0]))
    return len(breaks) * (_ROW_PX + _LINE_PX * most_breaks // 2)


def _lift_plot(plot: LiftPlot) -> str:
    traces = []
    for row, point in enumerate(plot.points):
        if point.bar is None:
            continue
        colour = _COLOURS[point.tone]
        trace = {
            "x": [point.bar.lift],
            "y": [row],
            "mode": "markers",
            "marker": {"color": colour, "size": 9},
            "error_x": _error_bar(point.bar, colour),
            "text": f"{_label(point.model)}<br>{point.text}",
            "hoverinfo": "text",
        }
        traces.append(trace)
    rows = _axis([point.model for point in plot.points]) | {"range": [len(plot.points) - 0.5, -0.5]}
    layout = {
        "height": 50 + _height_px(rows),
        "xaxis": {"tickformat": "+.1~%", "rangemode": "tozero", "tickangle": 0, "nticks": 4},
        "yaxis": rows,
    }
    return _figure(plot.title, traces, layout)


def _trade_off_plot(goal: GoalAnswer, guardrail: Guardrail) -> str:
    """Plots each policy on the test part, and the blends that tuning tried on the training part."""
    tried = [point for row in goal.rows for point in row.tried]
    traces: list[dict[str, Any]] = [
        {
            "x": [point.lifts[guardrail.metric] for point in tried],
            "y": [point.lifts[goal.metric] for point in tried],
            "text": [_label(point.blend) for point in tried],
            "mode": "markers",
            "marker": {"color": _COLOURS["neutral"], "size": 5},
            "hoverinfo": "text",
        }
    ]
    for row in goal.rows:
        if not row.is_reliable:
            continue
        x = row.lifts[guardrail.metric].bar
        y = row.lifts[goal.metric].bar
        colour = _COLOURS[row.verdict.tone]
        trace = {
            "x": [x.lift],
            "y": [y.lift],
            "error_x": _error_bar(x, colour),
            "error_y": _error_bar(y, colour),
            "text": _label(row.policy),
            "textposition": "top right",
            "hovertext": _label(row.blend),
            "mode": "markers+text",
            "marker": {"color": colour, "size": 10},
        }
        traces.append(trace)
    limit_line = {
        "type": "line",
        "x0": guardrail.limit,
        "x1": guardrail.limit,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": _COLOURS["bad"], "dash": "dash"},
    }
    layout = {
        "xaxis": _lift_axis(guardrail.metric),
        "yaxis": _lift_axis(goal.metric),
        "height": 340,
        "shapes": [limit_line],
    }
    caption = f"Lift on {goal.metric} against lift on {guardrail.metric}. The dashed line is the guardrail."
    if tried:
        caption += " Grey dots are the blends that were tried on the training part."
    return _figure(caption, traces, layout)


def _lift_axis(metric: str) -> dict[str, Any]:
    return {"title": {"text": _label(metric)}, "tickformat": "+.1~%", "dtick": None}


def _error_bar(bar: Bar, colour: str) -> dict[str, Any]:
    """Returns Plotly's error bar for an interval. A side that has no bound gets no length."""
    lift = bar.lift or 0
    below = 0 if bar.lower is None else lift - bar.lower
    above = 0 if bar.upper is None else bar.upper - lift
    return {"array": [above], "arrayminus": [below], "width": 0, "color": colour}


def _importance_plot(models: dict[str, dict[str, float]]) -> str:
    """Plots the shares of the features, which are by a model's label."""
    totals: dict[str, float] = {}
    for shares in models.values():
        for name, share in shares.items():
            totals[name] = totals.get(name, 0) + share
    names = sorted(totals, key=lambda name: -totals[name])[:_FEATURES_SHOWN]
    if not names:
        return "<p>No model found a feature to split on.</p>"
    heat_map = {
        "type": "heatmap",
        "z": [[shares.get(name, 0) for name in names] for shares in models.values()],
        "zmin": 0,
        "colorscale": [[0, "#f3f7fc"], [1, "#6fa3e3"]],
        "textfont": {"color": "#111"},
        "showscale": False,
        "texttemplate": "%{z:.0%}",
        "hoverinfo": "skip",
        "xgap": 2,
        "ygap": 2,
    }
    rows = _axis(list(models)) | {"showgrid": False, "autorange": "reversed"}
    columns = _axis(names) | {"showgrid": False, "tickangle": -45}
    layout = {"height": 160 + _height_px(rows), "xaxis": columns, "yaxis": rows}
    return _figure(_ABOUT_IMPORTANCE, [heat_map], layout)
