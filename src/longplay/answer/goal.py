"""This module builds the answer to the goal, and its segments. A summary and a study have both."""

from longplay.answer.goal_sentence import baseline_name, best_first, has_reliable_lifts, in_goal_order, more_needed
from longplay.answer.labels import GOAL_VERDICTS, NO_VERDICT
from longplay.answer.model import (
    Badge,
    Bar,
    BlendPoint,
    GoalAnswer,
    GoalLift,
    GoalRow,
    Guardrail,
    SegmentRow,
    SegmentsAnswer,
    Statement,
)
from longplay.answer.numbers import blend_text, difference_figure, percent, relative_figure, setting_text, value_text
from longplay.schemas.goal import Challenger, Goal, PolicyVerdict, RelativeLift, Segments, TriedBlend


def goal_answer(goal: Goal) -> GoalAnswer:
    ranked = best_first(goal)
    rows = [_row(goal, name) for name in ranked if goal.policies[name].n]
    guardrails = [
        Guardrail(metric=metric, heading=f"{metric} (may fall {setting_text(margin)})", limit=goal.limits[metric])
        for metric, margin in goal.guardrails.items()
    ]
    notes = []
    for name in ranked:
        if sentences := _unsaid(goal.policies[name], goal.message, has_table=bool(rows)):
            notes.append(f"{name}: {' '.join(sentences)}")
    if goal.note:
        notes.append(goal.note)
    return GoalAnswer(
        statement=Statement.of(goal.message),
        leader=ranked[0] if ranked else None,
        metric=goal.metric,
        guardrails=guardrails,
        baseline=baseline_name(goal),
        rows=rows,
        notes=notes,
    )


def verdict_badge(policy: PolicyVerdict) -> Badge:
    return NO_VERDICT if policy.needs_change else GOAL_VERDICTS[policy.verdict]


def _row(goal: Goal, name: str) -> GoalRow:
    policy = goal.policies[name]
    tuning = policy.tuning
    challenger = policy.challenger
    return GoalRow(
        policy=name,
        blend=blend_text(policy.blend),
        verdict=verdict_badge(policy),
        more_needed=more_needed(goal, policy),
        served=f"challenger, with {setting_text(challenger.share)} of requests" if challenger else None,
        lifts={metric: _lift(lift) for metric, lift in policy.lifts.items()},
        is_reliable=has_reliable_lifts(policy),
        tried=[_blend_point(tried) for tried in tuning.tried] if tuning else [],
        chosen=_blend_point(tuning.chosen) if tuning and tuning.chosen else None,
    )


def _lift(lift: RelativeLift) -> GoalLift:
    return GoalLift(
        figure=relative_figure(lift),
        last_week=None if lift.recent is None else percent(lift.recent),
        bar=Bar(lift=lift.relative, lower=lift.lower, upper=lift.upper),
    )


def _blend_point(tried: TriedBlend) -> BlendPoint:
    texts = {metric: percent(lift) for metric, lift in tried.lifts.items()}
    return BlendPoint(blend=blend_text(tried.blend), lifts=tried.lifts, lift_texts=texts)


def _unsaid(policy: PolicyVerdict, message: str, has_table: bool) -> list[str]:
    """Returns the sentences about a policy that the goal's message does not have."""
    sentences = []
    if has_table and policy.reason and policy.reason not in message:
        sentences.append(policy.reason)
    if has_table and policy.advice and policy.advice not in message:
        sentences.append(policy.advice)
    if policy.challenger:
        sentences.append(_challenger_text(policy.challenger))
        if policy.verdict == "reject":
            sentences.append("It is served until you take it out of [serve] challengers.")
    if policy.tuning:
        blend = blend_text(policy.blend)
        sentences.append(f"It ranks by {blend} alone." if len(policy.blend) == 1 else f"Its weights are {blend}.")
        if policy.tuning.note and policy.tuning.note not in (message + " ".join(sentences)):
            sentences.append(policy.tuning.note)
    return sentences


def _challenger_text(challenger: Challenger) -> str:
    text = f"It is judged as a challenger, with {setting_text(challenger.share)} of the requests."
    costs = [f"{percent(-cost)} {metric}" for metric, cost in challenger.exploration_cost.items() if abs(cost) >= 0.001]
    return f"{text} By the models, its exploration gives it {' and '.join(costs)}." if costs else text


def segments_answer(segments: Segments, goal: Goal | None) -> SegmentsAnswer:
    tables: dict[str, list[SegmentRow]] = {}
    for feature, by_segment in segments.items():
        for segment, by_policy in by_segment.items():
            for policy in in_goal_order(goal, by_policy):
                for metric, estimate in by_policy[policy].items():
                    row = SegmentRow(
                        segment=segment,
                        policy=policy,
                        metric=metric,
                        value=value_text(estimate.snips),
                        lift=difference_figure(estimate),
                        n=estimate.n,
                    )
                    tables.setdefault(feature, []).append(row)
    reference = baseline_name(goal)
    note = f"A segment's lift is over {reference} there. It describes, and decides nothing."
    return SegmentsAnswer(tables=tables, reference=reference, note=note)
