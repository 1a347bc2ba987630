"""This module draws a study as one page that needs no network.

Plotly reads markup in labels too, so all text is escaped for it.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from itertools import cycle, pairwise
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
_LEGEND_CHARACTERS = 32
_LEGEND_ROW_PX = 20
_SYMBOLS = "circle", "square", "diamond", "triangle-up", "cross", "x", "star", "triangle-down", "hourglass", "bowtie"
_COMMAND = re.compile(r"`(longplay [^`]*)`")
_COLOURS: dict[Tone, str] = {"good": "#1a9e77", "bad": "#d9622b", "doubt": "#c79a1e", "neutral": "#8a8f98"}
_ABOUT_COLOURS = "In the plots, green is an interval wholly above the 30 s model, and orange one wholly below it."
_ABOUT_IMPORTANCE = (
    "Each feature's share of what the model learned (the gain of all its splits). history.item is the paper's card"
    " affinity, and history.genre would be its genre affinity."
)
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
    yield _importance_plot({study.models[name].label: shares for name, shares in answer.importance.items()})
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
        rows.append([row.policy, row.verdict.text, *lifts, row.blend])
    yield _tag("h3", f"Each policy's lift over {goal.baseline}")
    yield _table(TextTable(title="The goal", headings=["policy", "verdict", *goal.metrics, "blend"], rows=rows))
    yield _paragraphs(goal.notes)
    yield _side_by_side(_trade_off_plot(goal, guardrail) for guardrail in goal.guardrails)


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
        yield _side_by_side(_lift_plot(plot) for plot in section.plots)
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


def _side_by_side(figures: Iterable[str]) -> str:
    return f'<div class="plots">{"".join(figures)}</div>'


def _figure(caption: str, traces: list[dict[str, Any]], layout: dict[str, Any]) -> str:
    figure = escape(msgspec.json.encode({"data": traces, "layout": layout}).decode())
    return f'<figure>{_tag("figcaption", caption)}<div data-figure="{figure}"></div></figure>'


def _label(text: str) -> str:
    return escape(text, quote=False)


def _wrapped(text: str, characters: int) -> str:
    return "<br>".join(map(_label, textwrap.wrap(text, characters)))


def _axis(texts: list[str]) -> dict[str, Any]:
    """Returns an axis with these labels at 0, 1 and so on. They are wrapped, so that they leave room for the plot."""
    wrapped = [_wrapped(text, _LABEL_CHARACTERS) for text in texts]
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
            "showlegend": False,
            "hoverinfo": "text",
        }
    ]
    # Names stand in a legend, since beside points that are near each other they would overlap.
    plotted = [row for row in goal.rows if row.is_reliable]
    for row, symbol in zip(plotted, cycle([*_SYMBOLS, *(f"{each}-open" for each in _SYMBOLS)])):
        x = row.lifts[guardrail.metric].bar
        y = row.lifts[goal.metric].bar
        colour = _COLOURS[row.verdict.tone]
        trace = {
            "x": [x.lift],
            "y": [y.lift],
            "error_x": _error_bar(x, colour),
            "error_y": _error_bar(y, colour),
            "name": _wrapped(f"{row.policy}: {row.verdict.text}", _LEGEND_CHARACTERS),
            "text": _label(row.policy),
            "hovertext": f"{_label(row.policy)}<br>{_label(row.blend)}",
            "hoverinfo": "text",
            "mode": "markers",
            "marker": {"color": colour, "size": 14 if row.policy == goal.leader else 10, "symbol": symbol},
        }
        traces.append(trace)
    legend_lines = sum(1 + trace["name"].count("<br>") for trace in traces[1:])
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
        "height": 340 + _LEGEND_ROW_PX * legend_lines,
        "showlegend": True,
        "legend": {"x": 0, "y": 1, "yanchor": "bottom", "maxheight": 0.9},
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
    columns = _axis(names) | {"showgrid": False, "tickangle": -90}
    layout = {"height": 190 + _height_px(rows), "xaxis": columns, "yaxis": rows}
    return _figure(_ABOUT_IMPORTANCE, [heat_map], layout)
