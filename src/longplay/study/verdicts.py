"""Which reward won on a metric, if any did."""

from longplay.study.measures import Draws, measure, surely_better
from longplay.study.results import BASELINE, Verdict
from longplay.study.words import HEADLINES, interval


def verdict(metric: str, found: dict[str, dict[str, Draws]], labels: dict[str, str], metrics: int) -> Verdict:
    """`found` has each model's measures on this metric, which is one of so many `metrics`.

    The greedy policy's value decides where there is one: it is unbiased, and near to what the service would run.
    The proportional policy's never does, since it also rises with the mere contrast of a model's predictions.
    """
    baseline, comparisons = found[BASELINE], (len(found) - 1) * metrics
    key = next((key for key in ("greedy_snips", "precision_at_1") if key in baseline), None)
    if key is None:
        return Verdict(None, None, f"On {metric}, this log cannot name a winner.")
    draws = {name: each[key] for name, each in found.items() if key in each}
    better = [name for name in draws if surely_better(draws[name], baseline[key], comparisons)]
    if not better:
        return Verdict(key, None, f"On {metric}, nothing beat the 30 s baseline in {HEADLINES[key]}.")
    name = max(better, key=lambda name: draws[name][0])
    lift = measure(draws[name], baseline[key])
    lead = interval(lift) if lift.lift else "the baseline has 0"
    return Verdict(key, name, f"On {metric}, the best reward is {_quoted(labels[name])}: {lead} in {HEADLINES[key]}.")


def _quoted(label: str) -> str:
    return label if label.startswith("[") else f'"{label}"'
