"""This module builds the tables and plots that hold a study's policies against what a team has."""

from longplay.answer.goal_sentence import best_first, in_goal_order
from longplay.answer.head_to_head_sentence import ranker_label
from longplay.answer.labels import VERDICTS
from longplay.answer.model import Bar, HeadToHeadAnswer, LiftPlot, LiftPoint, StudyMetric, TextTable
from longplay.answer.numbers import study_lift_text, value_text
from longplay.answer.winner_sentence import HEADLINES
from longplay.schemas.goal import Goal
from longplay.schemas.study import DECLARED, POPULARITY, HeadToHead, RankerLift, RankerResult


def head_to_head_answer(found: HeadToHead, goal: Goal | None) -> HeadToHeadAnswer:
    """Builds the answer. With a goal, the policies that it judges come first, in its order."""
    judged = [DECLARED + name for name in best_first(goal)] if goal else []
    return HeadToHeadAnswer(
        title="Would it beat what you have?",
        messages=_messages(found, goal) if goal and judged else found.messages,
        notes=found.notes,
        metrics=[_metric(found, metric, judged) for metric in found.rankers[POPULARITY].values],
    )


def _messages(found: HeadToHead, goal: Goal) -> list[str]:
    """Returns the messages in the goal's order. That of a rejected policy starts by saying so, and not with a yes."""
    policies = [key.removeprefix(DECLARED) for key in found.rankers if key.startswith(DECLARED)]
    messages = dict(zip(policies, found.messages, strict=True))
    for name, policy in goal.policies.items():
        if policy.verdict == "reject":
            messages[name] = f"{name}: the goal rejects it. {messages[name].partition('. ')[2]}"
    return [messages[name] for name in in_goal_order(goal, policies)]


def _metric(found: HeadToHead, metric: str, first: list[str]) -> StudyMetric:
    by_value = sorted(found.rankers, key=lambda key: -(found.rankers[key].values[metric] or 0))
    rankers = {key: found.rankers[key] for key in [*first, *by_value]}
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
    return VERDICTS[lift.verdict].text if lift.reason else study_lift_text(lift)


def _point(key: str, lift: RankerLift) -> LiftPoint:
    if lift.reason or lift.lift is None or lift.lower is None:
        return LiftPoint(model=ranker_label(key), text="-", bar=None, tone="neutral")
    return LiftPoint(
        model=ranker_label(key),
        text=study_lift_text(lift),
        bar=Bar(lift=lift.lift, lower=lift.lower, upper=lift.upper),
        tone=VERDICTS[lift.verdict].tone,
    )
