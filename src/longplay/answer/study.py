"""A study as sentences and tables of text, which the terminal and the page both show."""

from typing import NamedTuple

from longplay.answer.numbers import blend_text, lift_text
from longplay.schemas.goal import Goal, RelativeLift, SegmentEstimate
from longplay.schemas.study import BASELINE, POLICY, RANKING, Evidence, Measure, Study

MEASURES = {
    **{key: key.replace("_", " ").replace("f1", "F1") for key in RANKING},
    "replay": "proportional, replay",
    "snips": "proportional, SNIPS",
    "greedy_snips": "greedy, SNIPS",
}
HEADLINES = {
    "precision_at_1": "precision at 1",
    "snips": "the proportional policy's value",
    "greedy_snips": "the greedy policy's value",
}
TERMS = {
    "Reward": "what a model is trained to predict. Each row is one model. A name in brackets is from your settings.",
    "Metric": "the reward that every model is then judged on.",
    "Lift": "how much more a model earns than the baseline, as a share of the baseline's value.",
    "Precision at 1": "take the item that the model ranks first among those that a user was really shown, in one"
    " decision if the log has slates. This is the mean of the metric on those items. Recall is their share of all that"
    " the items earned."
    " F1 joins the two.",
    "Random": "the paper's control: a reward for streams longer than one threshold, which was drawn at random.",
    "Greedy": "the policy that always shows the candidate with the model's highest score.",
    "Proportional": "the policy that shows each candidate with a chance in proportion to its score.",
    "SNIPS and replay": "two estimates of what a policy would have earned, from impressions that another policy chose.",
}
OWN_METRIC = (
    "A model tends to win on the metric that is its own reward, so that alone says little. Choose by the metric that"
    " you care about, and look at what the winner costs on the others."
)
PASTE = "To run the winners in shadow on live traffic, add this to the settings:"
ALREADY_DECLARED = "The settings already run a policy on each winner."


class Grid(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:+z.1%}"


def interval(measure: Measure | None) -> str:
    """
    >>> interval(Measure(0.5, 0.25, -0.01, 0.4))
    '+25.0% (-1.0, +40.0)'
    """
    if measure is None or measure.lift is None:
        return "-"
    if measure.lower is None:
        return f"{percent(measure.lift)} (too few)"
    if measure.upper is None:
        return f"{percent(measure.lift)} ({100 * measure.lower:+.1f} or more)"
    return f"{percent(measure.lift)} ({100 * measure.lower:+.1f}, {100 * measure.upper:+.1f})"


def introduction(study: Study) -> str:
    ranked = "two or more of those" if study.lists == "users" else "the slots of a decision"
    return (
        f"Trained on {study.train_impressions:,} impressions, and tested on the {study.test_impressions:,} from"
        f" {study.test_from} on. {study.ranked_users:,} users have {ranked} to rank. Left out:"
        f" {study.duplicates:,} duplicates and {study.dead_letters:,} dead letters. The baseline's row has its values,"
        " and each other row its lift over them. In one measure, it is 95% sure that all the intervals hold."
    )


def goal_grid(goal: Goal) -> Grid:
    rows = [
        [name, blend_text(each.blend), each.verdict, *map(_relative, each.lifts.values())]
        for name, each in goal.policies.items()
    ]
    return Grid("The goal", ["policy", "blend", "verdict", goal.metric, *goal.guardrails], rows)


def goal_notes(goal: Goal) -> list[str]:
    own = (
        (name, note) for name, each in goal.policies.items() for note in (each.reason, each.tuning and each.tuning.note)
    )
    return [*filter(None, [goal.note]), *(f"{name}: {note}" for name, note in own if note)]


def segment_grids(study: Study) -> list[Grid]:
    return [
        Grid(
            f"By {feature}: each policy's value, and its lift over the baseline",
            [feature, "policy", "metric", "value", "lift", "from", "to", "n"],
            [
                [value, policy, metric, _number(each.snips), *_segment_lift(each), f"{each.n:,}"]
                for value, by_policy in by_value.items()
                for policy, by_metric in by_policy.items()
                for metric, each in by_metric.items()
            ],
        )
        for feature, by_value in study.segments.items()
    ]


def _segment_lift(each: SegmentEstimate) -> list[str]:
    return [lift_text(difference, each.reference) for difference in (each.lift, each.lower, each.upper)]


def _relative(lift: RelativeLift) -> str:
    return interval(Measure(value=None, lift=lift.relative, lower=lift.lower, upper=lift.upper))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def lifts(study: Study, metric: str, title: str, keys: tuple[str, ...]) -> list[Grid]:
    """One table, or none if the log does not allow these measures."""
    if not any(key in model.metrics[metric] for model in study.models.values() for key in keys):
        return []
    rows = _rows(study, [(metric, key) for key in keys])
    return [Grid(f"Metric {metric}: {title}", ["reward", *(MEASURES[key] for key in keys)], rows)]


def metric_grids(study: Study, metric: str) -> list[Grid]:
    whose = "user's" if study.lists == "users" else "decision's"
    return [
        *lifts(study, metric, f"each {whose} top pick", RANKING[::2]),
        *lifts(study, metric, f"each {whose} top five", RANKING[1::2]),
        *lifts(study, metric, "expected value of each model's policies", POLICY),
    ]


def deciding_grids(study: Study) -> list[Grid]:
    """Every metric side by side, in the measure that names its winner."""
    grids = []
    for key, headline in HEADLINES.items():
        if metrics := [metric for metric, verdict in study.verdicts.items() if verdict.measure == key]:
            rows = _rows(study, [(metric, key) for metric in metrics])
            grids.append(Grid(f"What decides: {headline}, on each metric", ["reward", *metrics], rows))
    return grids


def evidence_grids(study: Study) -> list[Grid]:
    rows = [
        [model.label, f"{first.n:,}", f"{first.replayed:,}", *_weights(first), *_weights(model.evidence["greedy"])]
        for model in study.models.values()
        if (first := model.evidence.get("proportional"))
    ]
    headings = ["reward", "n", "replayed", "effective n", "mean weight", "greedy: effective n", "mean weight"]
    return [Grid("What replay and SNIPS rest on", headings, rows)] if rows else []


def grouping_grid(study: Study) -> Grid:
    rows = [
        [fit.label, f"{fit.users} × {fit.items}", _share(fit.explained), _share(fit.explained_frozen)]
        for fit in study.groupings.values()
    ]
    headings = ["grouping", "clusters", "by running means", "by the training part's means"]
    return Grid("Variance of log listening time that the groups explain in the test part", headings, rows)


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:z.1%}"


def _weights(evidence: Evidence) -> tuple[str, str]:
    return f"{evidence.ess:,.0f}", f"{evidence.mean_weight:.3f}"


def _rows(study: Study, columns: list[tuple[str, str]]) -> list[list[str]]:
    return [
        [model.label, *(_cell(name, model.metrics[metric].get(key)) for metric, key in columns)]
        for name, model in study.models.items()
    ]


def _cell(model: str, measure: Measure | None) -> str:
    return _value(measure) if model == BASELINE else interval(measure)


def _value(measure: Measure | None) -> str:
    return "-" if measure is None or measure.value is None else f"{measure.value:.4g}"
