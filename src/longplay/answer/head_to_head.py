"""This module builds the tables and plots that hold a study's policies against what a team has."""

from longplay.answer.head_to_head_sentence import ranker_label, ranker_lift_text
from longplay.answer.labels import VERDICTS
from longplay.answer.model import Bar, HeadToHeadAnswer, LiftPlot, LiftPoint, StudyMetric, TextTable
from longplay.answer.numbers import value_text
from longplay.answer.winner_sentence import HEADLINES
from longplay.schemas.study import POPULARITY, HeadToHead, RankerLift, RankerResult


def head_to_head_answer(found: HeadToHead) -> HeadToHeadAnswer:
    return HeadToHeadAnswer(
        title="Would it beat what you have?",
        messages=found.messages,
        notes=found.notes,
        metrics=[_metric(found, metric) for metric in found.rankers[POPULARITY].values],
    )


def _metric(found: HeadToHead, metric: str) -> StudyMetric:
    rankers = dict(sorted(found.rankers.items(), key=lambda pair: -(pair[1].values[metric] or 0)))
    rivals = [key for key in found.rankers if any(key in each.lifts for each in rankers.values())]
    rows = [
        [ranker_label(key), value_text(each.values[metric]) or "-", *(_cell(each, rival, metric) for rival in rivals)]
        for key, each in rankers.items()
    ]
    table = TextTable(
        title=f"The rankers on {metric}, in {HEADLINES[found.measure]}",
        headings=["ranker", "value", *(f"over {ranker_label(rival)}" for rival in rivals)],
        rows=rows,
    )
    plots = []
    for rival in rivals:
        points = [_point(key, each.lifts[rival][metric]) for key, each in rankers.items() if rival in each.lifts]
        plots.append(LiftPlot(title=f"Lift on {metric} over {ranker_label(rival)}", points=points))
    return StudyMetric(metric=metric, plots=plots, tables=[table])


def _cell(ranker: RankerResult, rival: str, metric: str) -> str:
    if rival not in ranker.lifts:
        return ""
    lift = ranker.lifts[rival][metric]
    return VERDICTS[lift.verdict].text if lift.reason else ranker_lift_text(lift)


def _point(key: str, lift: RankerLift) -> LiftPoint:
    if lift.reason or lift.lift is None or lift.lower is None:
        return LiftPoint(model=ranker_label(key), text="-", bar=None, tone="neutral")
    return LiftPoint(
        model=ranker_label(key),
        text=ranker_lift_text(lift),
        bar=Bar(lift=lift.lift, lower=lift.lower, upper=lift.upper),
        tone=VERDICTS[lift.verdict].tone,
    )
