"""This module describes a study's plots to Plotly, which reads markup in labels too. So all text is escaped."""

import textwrap
from html import escape
from itertools import cycle, pairwise
from typing import Any, NamedTuple

from longplay.answer.model import (
    Bar,
    GoalAnswer,
    Guardrail,
    LiftPlot,
    Tone,
)

_FEATURES_SHOWN = 10
_ROW_PX = 24
_LINE_PX = 15
_LABEL_CHARACTERS = 22
_LEGEND_CHARACTERS = 32
_LEGEND_ROW_PX = 20
_SYMBOLS = "circle", "square", "diamond", "triangle-up", "cross", "x", "star", "triangle-down", "hourglass", "bowtie"
_COLOURS: dict[Tone, str] = {"good": "#1a9e77", "bad": "#d9622b", "doubt": "#c79a1e", "neutral": "#8a8f98"}
_ABOUT_IMPORTANCE = (
    "Each feature's share of what the model learned (the gain of all its splits). history.item is the paper's card"
    " affinity, and history.genre would be its genre affinity."
)


class Plot(NamedTuple):
    """A figure in Plotly's own form, and the caption to set above it."""

    caption: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any]


def lift_plot(plot: LiftPlot) -> Plot:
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
    return Plot(caption=plot.title, traces=traces, layout=layout)


def trade_off_plot(goal: GoalAnswer, guardrail: Guardrail) -> Plot:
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
    return Plot(caption=caption, traces=traces, layout=layout)


def _lift_axis(metric: str) -> dict[str, Any]:
    return {"title": {"text": _label(metric)}, "tickformat": "+.1~%", "dtick": None}


def _error_bar(bar: Bar, colour: str) -> dict[str, Any]:
    """Returns Plotly's error bar for an interval. A side that has no bound gets no length."""
    lift = bar.lift or 0
    below = 0 if bar.lower is None else lift - bar.lower
    above = 0 if bar.upper is None else bar.upper - lift
    return {"array": [above], "arrayminus": [below], "width": 0, "color": colour}


def importance_plot(models: dict[str, dict[str, float]]) -> Plot | None:
    """Plots the shares of the features, which are by a model's label. Returns None if there is no feature."""
    totals: dict[str, float] = {}
    for shares in models.values():
        for name, share in shares.items():
            totals[name] = totals.get(name, 0) + share
    names = sorted(totals, key=lambda name: -totals[name])[:_FEATURES_SHOWN]
    if not names:
        return None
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
    return Plot(caption=_ABOUT_IMPORTANCE, traces=[heat_map], layout=layout)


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
