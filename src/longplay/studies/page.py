"""A study as one page that needs no network. Plotly reads markup in labels too, so all text is escaped for it."""

import textwrap
from html import escape
from importlib.resources import files
from itertools import pairwise
from string import Template
from typing import Any

import msgspec
from plotly.offline import get_plotlyjs

from longplay.agents.embedded.warnings import WARNING
from longplay.answer import study as words
from longplay.answer.numbers import blend_text
from longplay.schemas.goal import Goal, RelativeLift
from longplay.schemas.study import BASELINE, Study
from longplay.schemas.summary import verdict_at

_FEATURES_SHOWN = 10
_ROW_PX = 24
_LINE_PX = 15
_LABEL_CHARACTERS = 22
_BETTER = "#1a9e77"
_WORSE = "#d9622b"
_UNSURE = "#8a8f98"
_SIDES = {"better": _BETTER, "worse": _WORSE, "undecided": _UNSURE}
_VERDICTS = {"ship": _BETTER, "wait": "#c79a1e", "reject": _WORSE}
_COLOURS = "In the plots, green is an interval wholly above the baseline, and orange one wholly below it."


def study_html(study: Study) -> str:
    body = ["<h1>Which reward trains the best model?</h1>", '<div class="answer">']
    verdicts = [_tag("p", verdict.message) for verdict in study.verdicts.values()]
    body += [*([_tag("p", study.goal.message)] if study.goal else verdicts), "</div>"]
    body += [_tag("p", WARNING + text) for text in study.warnings]
    terms = (_tag("dt", term) + _tag("dd", meaning) for term, meaning in words.TERMS.items())
    body += [_tag("p", words.OWN_METRIC), "<dl>", *terms, "</dl>"]
    if study.goal:
        body += [_table(words.goal_grid(study.goal)), *(_tag("p", note) for note in words.goal_notes(study.goal))]
        body += ['<div class="plots">', *(_trade_off(study.goal, name) for name in study.goal.guardrails), "</div>"]
    body += map(_collapsed, words.segment_grids(study))
    body += ["<h2>Each metric by itself</h2>", *verdicts] if study.goal else []
    body += [_tag("p", text) for text in (words.introduction(study), _COLOURS, *study.notes)]
    for metric in study.verdicts:
        if grids := words.metric_grids(study, metric):
            keys = [key for key in words.HEADLINES if key in study.models[BASELINE].metrics[metric]]
            body += [_tag("h2", f"Metric {metric}"), '<div class="plots">']
            body += [*(_lift_plot(study, metric, key) for key in keys), "</div>", *map(_collapsed, grids)]
    body += map(_collapsed, words.evidence_grids(study))
    body += ["<h2>What each model relies on</h2>", _importance_plot(study)]
    groups = words.grouping_grid(study)
    body += [_tag("h2", groups.title), _table(groups)]
    if study.settings is not None:
        body += ["<h2>Settings</h2>", _tag("p", words.PASTE if study.settings else words.ALREADY_DECLARED)]
        body += [_tag("pre", study.settings)] if study.settings else []
    page = Template((files("longplay.studies") / "page.html").read_text(encoding="utf-8"))
    return page.substitute(body="\n".join(body), plotly=get_plotlyjs())


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _label(text: str) -> str:
    return escape(text, quote=False)


def _axis(texts: list[str]) -> dict[str, Any]:
    """An axis whose places are 0, 1 and so on. Its labels are wrapped, so that a long one leaves room for the plot."""
    wrapped = ["<br>".join(map(_label, textwrap.wrap(text, _LABEL_CHARACTERS))) for text in texts]
    return {"tickmode": "array", "tickvals": list(range(len(texts))), "ticktext": wrapped, "zeroline": False}


def _height_px(rows: dict[str, Any]) -> int:
    """Rows are evenly spaced, so the two neighbours with the most lines decide."""
    breaks: list[int] = [text.count("<br>") for text in rows["ticktext"]]
    return len(breaks) * (_ROW_PX + _LINE_PX * max(map(sum, pairwise([0, *breaks, 0]))) // 2)


def _table(grid: words.Grid) -> str:
    rows = [[_tag("th", heading) for heading in grid.headings], *([_tag("td", c) for c in row] for row in grid.rows)]
    return f'<div class="wide"><table>{"".join("<tr>" + "".join(row) + "</tr>" for row in rows)}</table></div>'


def _collapsed(grid: words.Grid) -> str:
    return f"<details>{_tag('summary', grid.title)}{_table(grid)}</details>"


def _figure(caption: str, data: list[dict[str, Any]], layout: dict[str, Any]) -> str:
    figure = escape(msgspec.json.encode({"data": data, "layout": layout}).decode())
    return f'<figure>{_tag("figcaption", caption)}<div class="wide"><div data-figure="{figure}"></div></div></figure>'


def _lift_plot(study: Study, metric: str, key: str) -> str:
    models = [model for name, model in study.models.items() if name != BASELINE]
    data = []
    for row, model in enumerate(models):
        each = model.metrics[metric].get(key)
        if each is None or each.lift is None or each.lower is None:
            continue
        colour = _SIDES[verdict_at(each.lower, each.upper)]
        bar = _bar(RelativeLift(each.lift, each.lower, each.upper), colour)
        point = {"x": [each.lift], "y": [row], "mode": "markers", "marker": {"color": colour, "size": 9}}
        text = f"{_label(model.label)}<br>{words.interval(each)}"
        data.append(point | {"error_x": bar, "text": text, "hoverinfo": "text"})
    rows = _axis([model.label for model in models]) | {"range": [len(models) - 0.5, -0.5]}
    layout = {
        "height": 50 + _height_px(rows),
        "xaxis": {"tickformat": "+.1~%", "rangemode": "tozero", "tickangle": 0, "nticks": 4},
        "yaxis": rows,
    }
    return _figure(f"Lift in {words.HEADLINES[key]}", data, layout)


def _trade_off(goal: Goal, guardrail: str) -> str:
    """Each policy on the test part, and the blends that tuning tried on the training part."""
    tried = [blend for each in goal.policies.values() if each.tuning for blend in each.tuning.tried]
    data: list[dict[str, Any]] = [
        {
            "x": [each.lifts[guardrail] for each in tried],
            "y": [each.lifts[goal.metric] for each in tried],
            "text": [_label(blend_text(each.blend)) for each in tried],
            "mode": "markers",
            "marker": {"color": _UNSURE, "size": 5},
            "hoverinfo": "text",
        }
    ]
    for name, each in goal.policies.items():
        x = each.lifts[guardrail]
        y = each.lifts[goal.metric]
        colour = _VERDICTS[each.verdict]
        point = {"x": [x.relative], "y": [y.relative], "error_x": _bar(x, colour), "error_y": _bar(y, colour)}
        text = {"text": _label(name), "textposition": "top right", "hovertext": _label(blend_text(each.blend))}
        if each.held or not each.reason:
            data.append(point | text | {"mode": "markers+text", "marker": {"color": colour, "size": 10}})
    limit = -goal.guardrails[guardrail]
    line = {"type": "line", "x0": limit, "x1": limit, "yref": "paper", "y0": 0, "y1": 1}
    axes = {
        axis: {"title": {"text": _label(metric)}, "tickformat": "+.1~%", "dtick": None}
        for axis, metric in (("xaxis", guardrail), ("yaxis", goal.metric))
    }
    caption = f"Lift on {goal.metric} against lift on {guardrail}. The dashed line is the guardrail."
    caption += " Grey dots are the blends that were tried on the training part." * bool(tried)
    return _figure(
        caption, data, axes | {"height": 340, "shapes": [line | {"line": {"color": _WORSE, "dash": "dash"}}]}
    )


def _bar(lift: RelativeLift, colour: str) -> dict[str, Any]:
    """A side that has no bound gets no bar."""
    relative = lift.relative or 0
    lower, upper = (relative if each is None else each for each in (lift.lower, lift.upper))
    return {"array": [upper - relative], "arrayminus": [relative - lower], "width": 0, "color": colour}


def _importance_plot(study: Study) -> str:
    models = list(study.models.values())
    totals = dict[str, float]()
    for model in models:
        for name, share in model.importance.items():
            totals[name] = totals.get(name, 0) + share
    names = sorted(totals, key=lambda name: -totals[name])[:_FEATURES_SHOWN]
    if not names:
        return "<p>No model found a feature to split on.</p>"
    heat = {
        "type": "heatmap",
        "z": [[model.importance.get(name, 0) for name in names] for model in models],
        "zmin": 0,
        "colorscale": [[0, "#f3f7fc"], [1, "#6fa3e3"]],
        "textfont": {"color": "#111"},
        "showscale": False,
        "texttemplate": "%{z:.0%}",
        "hoverinfo": "skip",
        "xgap": 2,
        "ygap": 2,
    }
    rows = _axis([model.label for model in models]) | {"showgrid": False, "autorange": "reversed"}
    layout = {"height": 160 + _height_px(rows), "xaxis": _axis(names) | {"showgrid": False}, "yaxis": rows}
    return _figure("Each feature's share of what the model learned (the gain of all its splits)", [heat], layout)
