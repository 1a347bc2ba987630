"""This module builds the whole answer from a study's result."""

from longplay.answer.goal import goal_answer, segments_answer
from longplay.answer.goal_sentence import best_first
from longplay.answer.head_to_head import head_to_head_answer
from longplay.answer.labels import VERDICTS
from longplay.answer.model import Bar, LiftPlot, LiftPoint, StudyAnswer, StudyMetric, TextTable
from longplay.answer.numbers import study_lift_text
from longplay.answer.winner_sentence import HEADLINES
from longplay.schemas.history import MEASURES
from longplay.schemas.study import BASELINE, POLICY, Evidence, Measure, Study
from longplay.schemas.summary import verdict_at

_TOP_PICK = ("precision_at_1", "recall_at_1", "f1_at_1")
_TOP_FIVE = ("precision_at_5", "recall_at_5", "f1_at_5")
_MEASURE_HEADINGS = {
    "precision_at_1": "precision at 1",
    "precision_at_5": "precision at 5",
    "recall_at_1": "recall at 1",
    "recall_at_5": "recall at 5",
    "f1_at_1": "F1 at 1",
    "f1_at_5": "F1 at 5",
    "replay": "proportional, replay",
    "snips": "proportional, SNIPS",
    "greedy_snips": "greedy, SNIPS",
}
_TO_RANK = {"users": "two or more of those", "decisions": "the slots of a decision", "shelves": "the cards of a shelf"}
_WHOSE = {"users": "user's", "decisions": "decision's", "shelves": "shelf's"}
_OWN_METRIC = (
    "A model tends to win on the metric that is its own reward, so that alone says little. Choose by the metric that"
    " you care about, and look at what the winner costs on the others."
)


def study_answer(study: Study) -> StudyAnswer:
    metrics = [_metric(study, metric) for metric in study.verdicts]
    return StudyAnswer(
        goal=goal_answer(study.goal) if study.goal else None,
        segments=segments_answer(study.segments, study.goal),
        head_to_head=head_to_head_answer(study.head_to_head, study.goal) if study.head_to_head else None,
        verdicts=[verdict.message for verdict in study.verdicts.values()],
        caution=_OWN_METRIC if any(verdict.winner for verdict in study.verdicts.values()) else None,
        introduction=_introduction(study),
        deciding=_deciding_tables(study),
        metrics=[metric for metric in metrics if metric.tables],
        evidence=_evidence_table(study),
        importance={name: _by_type(model.importance) for name, model in study.models.items()},
        groupings=_grouping_table(study),
        about_settings=_about_settings(study),
    )


def _introduction(study: Study) -> str:
    ranked = _TO_RANK[study.lists]
    return (
        f"Trained on {study.train_impressions:,} impressions, and tested on the {study.test_impressions:,} from"
        f" {study.test_from} on. {study.ranked_users:,} users have {ranked} to rank. Left out:"
        f" {study.duplicates:,} duplicates and {study.dead_letters:,} dead letters. The 30 s model's row has its"
        " values, and each other row its lift over them. In one measure, it is 95% sure that all the intervals hold."
    )


def _about_settings(study: Study) -> str | None:
    """Introduces the settings, which are for the goal's leading policy or, with none, for each metric's winner."""
    if study.settings is None:
        return None
    if not (study.goal and study.goal.policies):
        if study.settings:
            return "To run the winners in shadow on live traffic, add this to the settings:"
        return "The settings already run a policy on each winner."
    leader = best_first(study.goal)[0]
    unproved = "" if study.goal.recommended else "No policy has met the goal so far. "
    if study.settings:
        return f"{unproved}To run the blend of {leader} in shadow on live traffic, add this to the settings:"
    return f"{unproved}The settings already declare {leader}, so live traffic would judge it in shadow."


def _metric(study: Study, metric: str) -> StudyMetric:
    """Builds a metric's plots and tables. Those of measures that the log does not allow are left out."""
    whose = _WHOSE[study.lists]
    keys_by_title = {
        f"each {whose} top pick": _TOP_PICK,
        f"each {whose} top five": _TOP_FIVE,
        "expected value of each model's policies": POLICY,
    }
    tables = []
    for title, keys in keys_by_title.items():
        if any(model.metrics[metric].keys() & keys for model in study.models.values()):
            headings = ["reward", *(_MEASURE_HEADINGS[key] for key in keys)]
            rows = _rows(study, [(metric, key) for key in keys])
            tables.append(TextTable(title=f"Metric {metric}: {title}", headings=headings, rows=rows))
    plots = [_plot(study, metric, key) for key in HEADLINES if key in study.models[BASELINE].metrics[metric]]
    return StudyMetric(metric=metric, plots=plots, tables=tables)


def _plot(study: Study, metric: str, key: str) -> LiftPlot:
    points = [
        _point(model.label, model.metrics[metric].get(key)) for name, model in study.models.items() if name != BASELINE
    ]
    return LiftPlot(title=f"Lift in {HEADLINES[key]}", points=points)


def _point(label: str, measure: Measure | None) -> LiftPoint:
    if measure is None or measure.lift is None or measure.lower is None:
        return LiftPoint(model=label, text="-", bar=None, tone="neutral")
    return LiftPoint(
        model=label,
        text=study_lift_text(measure),
        bar=Bar(lift=measure.lift, lower=measure.lower, upper=measure.upper),
        tone=VERDICTS[verdict_at(measure.lower, measure.upper)].tone,
    )


def _deciding_tables(study: Study) -> list[TextTable]:
    tables = []
    for key, headline in HEADLINES.items():
        if metrics := [metric for metric, verdict in study.verdicts.items() if verdict.measure == key]:
            title = f"What decides: {headline}, on each metric"
            rows = _rows(study, [(metric, key) for metric in metrics])
            tables.append(TextTable(title=title, headings=["reward", *metrics], rows=rows))
    return tables


def _rows(study: Study, columns: list[tuple[str, str]]) -> list[list[str]]:
    """Returns a row for each model. A column is a metric and the key of a measure."""
    rows = []
    for name, model in study.models.items():
        cells = [_cell(name, model.metrics[metric].get(key)) for metric, key in columns]
        rows.append([model.label, *cells])
    return rows


def _cell(model: str, measure: Measure | None) -> str:
    """Returns the 30 s model's value, or another model's lift over that."""
    if measure is None:
        return "-"
    if model != BASELINE:
        return study_lift_text(measure)
    return "-" if measure.value is None else f"{measure.value:.4g}"


def _evidence_table(study: Study) -> TextTable | None:
    rows = []
    for model in study.models.values():
        if proportional := model.evidence.get("proportional"):
            counts = [f"{proportional.n:,}", f"{proportional.replayed:,}"]
            rows.append([model.label, *counts, *_weights(proportional), *_weights(model.evidence["greedy"])])
    headings = ["reward", "n", "replayed", "effective n", "mean weight", "greedy: effective n", "mean weight"]
    return TextTable(title="What replay and SNIPS rest on", headings=headings, rows=rows) if rows else None


def _weights(evidence: Evidence) -> list[str]:
    return [f"{evidence.ess:,.0f}", f"{evidence.mean_weight:.3f}"]


def _by_type(importance: dict[str, float]) -> dict[str, float]:
    """Adds up the measures of each affinity, the recent ones apart, as the paper's figure 3 does.

    >>> _by_type({"history.genre.time": 0.5, "history.genre.share": 0.25, "history.genre.recent_time": 0.25})
    {'history.genre': 0.75, 'history.genre, recent': 0.25}
    """
    shares: dict[str, float] = {}
    for name, share in importance.items():
        affinity, _, measure = name.rpartition(".")
        kind = name
        if affinity.startswith("history.") and measure in MEASURES:
            kind = f"{affinity}, recent" if measure.startswith("recent") else affinity
        shares[kind] = shares.get(kind, 0) + share
    return shares


def _grouping_table(study: Study) -> TextTable:
    rows = [
        [fit.label, f"{fit.users} × {fit.items}", _explained(fit.explained), _explained(fit.explained_frozen)]
        for fit in study.groupings.values()
    ]
    return TextTable(
        title="Variance of log listening time that the groups explain in the test part",
        headings=["grouping", "clusters", "by running means", "by the training part's means"],
        rows=rows,
    )


def _explained(share: float | None) -> str:
    return "-" if share is None else f"{share:z.1%}"
