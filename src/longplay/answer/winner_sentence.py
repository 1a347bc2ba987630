"""This module writes a study's verdict on one metric: which reward trains the best model, or why none is named."""

from longplay.answer.leader_sentence import losses_clause
from longplay.answer.numbers import one_line, percent, relative_figure
from longplay.schemas.goal import RelativeLift
from longplay.schemas.study import Measure

HEADLINES = {
    "precision_at_1": "precision at 1",
    "snips": "the proportional policy's value",
    "greedy_snips": "the greedy policy's value",
}
"""The measures that are plotted, by their key, as a sentence names them."""


def cannot_measure(metric: str) -> str:
    return f"On {metric}, this log cannot name a winner."


def all_tied(metric: str, key: str) -> str:
    return f"On {metric}, this log cannot tell the rewards apart: all have the same {HEADLINES[key]}."


def none_better(metric: str, key: str) -> str:
    return f"On {metric}, nothing beat the 30 s model in {HEADLINES[key]}."


def in_doubt(metric: str, label: str, reason: str) -> str:
    return f"On {metric}, {_quoted(label)} leads, but that is in doubt. {reason}"


def wins(metric: str, key: str, label: str, lead: Measure, losses: dict[str, Measure]) -> str:
    """Names the winner, and its lift on each of the metrics in `losses`, on which it surely loses."""
    lift = measure_text(lead) if lead.lift else "the 30 s model has 0"
    costs = losses_clause([f"{other} ({percent(loss.lift)})" for other, loss in losses.items()])
    return f"On {metric}, the best reward is {_quoted(label)}: {lift} in {HEADLINES[key]}{costs}."


def measure_text(measure: Measure) -> str:
    """Returns a measure's lift with its interval.

    >>> measure_text(Measure(value=0.5, lift=0.25, lower=-0.01, upper=0.4))
    '+25% (−1.0% to +40%)'
    """
    return one_line(relative_figure(RelativeLift(relative=measure.lift, lower=measure.lower, upper=measure.upper)))


def _quoted(label: str) -> str:
    return label if label.startswith("[") else f'"{label}"'
