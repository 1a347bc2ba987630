"""This module writes a study's verdict on one metric: which reward trains the best model, or why none is named."""

from longplay.answer.leader_sentence import losses_clause
from longplay.answer.numbers import percent, study_lift_text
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
    lift = study_lift_text(lead) if lead.lift else "the 30 s model has 0"
    costs = losses_clause([f"{other} ({percent(loss.lift)})" for other, loss in losses.items()])
    return f"On {metric}, the best reward is {_quoted(label)}: {lift} in {HEADLINES[key]}{costs}."


def _quoted(label: str) -> str:
    return label if label.startswith("[") else f'"{label}"'
