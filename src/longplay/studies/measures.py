"""Ranking measures and off-policy estimates, their bootstrap over users, and the verdict on each metric."""

from statistics import NormalDist

import numpy as np

from longplay.schemas.columns import Floats, Ints
from longplay.shadow.estimators import unreliable_reason
from longplay.shadow.sums import Sums
from longplay.studies.results import BASELINE, Evidence, Measure, Verdict
from longplay.studies.words import HEADLINES, interval, percent

RESAMPLES = 2000
MIN_USERS = 30
_MAX_BLOCKS = 2000
ALPHA = 0.05

Draws = Floats
"""A statistic on the test part as it is, and then on each resample."""
Found = dict[str, dict[str, dict[str, Draws]]]
"""By model, metric and measure."""


class Bootstrap:
    """Resamples users, in the same way for every model. Many users are dealt into blocks, which are resampled whole."""

    def __init__(self, users: Ints) -> None:
        _, self.users = np.unique(users, return_inverse=True)
        self._blocks = blocks = min(int(self.users.max()) + 1, _MAX_BLOCKS)
        resampled = np.random.default_rng(0).multinomial(blocks, np.full(blocks, 1 / blocks), RESAMPLES)
        self._weights = np.vstack([np.ones(blocks), resampled])

    def ratio(self, users: Ints, above: Floats, below: Floats) -> Draws:
        """Σ above / Σ below, whose terms belong to these users."""
        sums = (self._weights @ np.bincount(users % self._blocks, terms, self._blocks) for terms in (above, below))
        return _divided(*sums)


class Ranking:
    """Each user's test impressions in the order of a model's scores. Tied scores share their places."""

    def __init__(self, users: Ints, scores: Floats) -> None:
        self._users, self._sizes = users, np.bincount(users)
        order = np.lexsort((-scores, users))
        place = np.arange(len(users)) - (np.cumsum(self._sizes) - self._sizes)[users[order]]
        tie = np.cumsum((place == 0) | (np.diff(scores[order], prepend=0) != 0)) - 1
        self._in_top = {k: (np.bincount(tie, place < k) / np.bincount(tie))[tie][np.argsort(order)] for k in (1, 5)}

    def measures(self, metric: Floats, bootstrap: Bootstrap) -> dict[str, Draws]:
        """Means over the users who have two impressions or more. Recall leaves out those with nothing to find."""
        everyone, ranked, total = np.arange(len(self._sizes)), self._sizes > 1, np.bincount(self._users, metric)
        found = ranked & (total > 0)
        draws: dict[str, Draws] = {}
        for k, in_top in self._in_top.items():
            hits = np.bincount(self._users, in_top * metric)
            precision = bootstrap.ratio(everyone, ranked * hits / np.clip(self._sizes, 1, k), ranked.astype(float))
            recall = bootstrap.ratio(everyone, found * hits / np.where(found, total, 1), found.astype(float))
            f1 = _divided(2 * precision * recall, precision + recall)
            draws |= {f"precision_at_{k}": precision, f"recall_at_{k}": recall, f"f1_at_{k}": f1}
        return draws


class Counterfactual:
    """Estimates the value of a policy from its `probabilities` of the logged items, and their `propensities`."""

    def __init__(self, users: Ints, probabilities: Floats, propensities: Floats) -> None:
        self._users, self._weights = users, probabilities / propensities
        # On a uniformly random log this keeps an impression with the probability that the policy shows the same item
        # (Li et al. 2011). On any other, the rejection of the likelier items makes it uniform first.
        self._kept = (np.random.default_rng(1).random(len(users)) < self._weights * propensities.min()).astype(float)

    def replay(self, metric: Floats, bootstrap: Bootstrap) -> Draws:
        return bootstrap.ratio(self._users, self._kept * metric, self._kept)

    def snips(self, metric: Floats, bootstrap: Bootstrap) -> Draws:
        return bootstrap.ratio(self._users, self._weights * metric, self._weights)

    def evidence(self) -> Evidence:
        sums = Sums(len(self._weights), float(self._weights.sum()), float(np.sum(self._weights**2)), 0, 0, 0, 0)
        return Evidence(len(self._weights), sums.ess, sums.w / sums.n, int(self._kept.sum()), unreliable_reason(sums))


def measure(draws: Draws, baseline: Draws) -> Measure:
    lifts = _divided(draws, baseline) - 1
    bounds = np.quantile(lifts[1:], [ALPHA / 2, 1 - ALPHA / 2])
    return Measure(*(float(value) if np.isfinite(value) else None for value in (draws[0], lifts[0], *bounds)))


def surely_better(draws: Draws, baseline: Draws, comparisons: int) -> bool:
    """Whether the lead is beyond chance, with the error split over all comparisons (Bonferroni)."""
    lead = draws - baseline
    return bool(lead[0] > NormalDist().inv_cdf(1 - ALPHA / 2 / comparisons) * lead[1:].std() + 1e-9)


def _divided(above: Floats, below: Floats) -> Floats:
    quotient: Floats = np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0)
    return quotient


def are_tied(metric: str, key: str, found: Found) -> bool:
    """Whether every model has the baseline's value, in every resample."""
    baseline = found[BASELINE][metric][key]
    return all(
        key in each[metric] and np.allclose(each[metric][key], baseline, 1e-9, 0, True) for each in found.values()
    )


def verdict(metric: str, key: str | None, found: Found, labels: dict[str, str]) -> Verdict:
    """Names the winner in the measure `key`, if any, and each other metric on which that surely loses."""
    baseline, comparisons = found[BASELINE], (len(found) - 1) * len(found[BASELINE])
    if key is None:
        return Verdict(None, None, f"On {metric}, this log cannot name a winner.")
    if are_tied(metric, key, found):
        return Verdict(
            key, None, f"On {metric}, this log cannot tell the rewards apart: all have the same {HEADLINES[key]}."
        )
    draws = {name: each[metric][key] for name, each in found.items() if key in each[metric]}
    better = [name for name in draws if surely_better(draws[name], baseline[metric][key], comparisons)]
    if not better:
        return Verdict(key, None, f"On {metric}, nothing beat the 30 s baseline in {HEADLINES[key]}.")
    name = max(better, key=lambda name: draws[name][0])
    lift = measure(draws[name], baseline[metric][key])
    lead = interval(lift) if lift.lift else "the baseline has 0"
    losses = [
        f"{other} ({percent(measure(own[key], baseline[other][key]).lift)})"
        for other, own in found[name].items()
        if surely_better(baseline[other][key], own[key], comparisons)
    ]
    price = f"; it surely loses on {' and on '.join(losses)}" if losses else ""
    message = f"On {metric}, the best reward is {_quoted(labels[name])}: {lead} in {HEADLINES[key]}{price}."
    return Verdict(key, name, message)


def _quoted(label: str) -> str:
    return label if label.startswith("[") else f'"{label}"'
