"""This module gives a study's verdict on each metric: which model wins, if any."""

from collections.abc import Callable

import numpy as np

from longplay.answer import winner_sentence
from longplay.schemas.study import BASELINE, Verdict
from longplay.shadow.verdicts.rules import Claim
from longplay.studies.bootstrap import Draws
from longplay.studies.intervals import Level

Found = dict[str, dict[str, dict[str, Draws]]]
"""The draws by model, metric and measure."""
Doubt = Callable[[str, Claim], str | None]
"""A function that says why a claim about a model's lift over the baseline is held back."""


def are_tied(metric: str, key: str, found: Found) -> bool:
    """Returns whether every model has the baseline's value, in every resample."""
    baseline = found[BASELINE][metric][key]
    for by_metric in found.values():
        draws = by_metric[metric].get(key)
        if draws is None or not np.allclose(draws, baseline, rtol=1e-9, atol=0, equal_nan=True):
            return False
    return True


def verdict(metric: str, key: str | None, found: Found, labels: dict[str, str], level: Level, doubt: Doubt) -> Verdict:
    """Names the winner in the measure `key`, if any, and each other metric on which that surely loses."""
    if key is None:
        return Verdict(measure=None, winner=None, message=winner_sentence.cannot_measure(metric))
    if are_tied(metric, key, found):
        return Verdict(measure=key, winner=None, message=winner_sentence.all_tied(metric, key))
    baseline = found[BASELINE]
    draws = {name: each[metric][key] for name, each in found.items() if key in each[metric]}
    better = [name for name in draws if level.side(draws[name], baseline[metric][key]) == "better"]
    if not better:
        return Verdict(measure=key, winner=None, message=winner_sentence.none_better(metric, key))
    leader = max(better, key=lambda name: draws[name][0])
    if reason := doubt(leader, Claim(metric=metric, limit=0.0, sign=1)):
        return Verdict(measure=key, winner=None, message=winner_sentence.in_doubt(metric, labels[leader], reason))
    lead = level.measure(draws[leader], baseline[metric][key])
    losses = {
        other: level.measure(own[key], baseline[other][key])
        for other, own in found[leader].items()
        if level.side(own[key], baseline[other][key]) == "worse"
    }
    return Verdict(measure=key, winner=leader, message=winner_sentence.wins(metric, key, labels[leader], lead, losses))
