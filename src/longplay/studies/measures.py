"""This module has a study's ranking measures, their bootstrap over users, its intervals, and its verdicts."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from longplay.answer import winner_sentence
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.goal import RelativeLift
from longplay.schemas.study import BASELINE, Measure, Verdict
from longplay.schemas.summary import rounded, verdict_at
from longplay.shadow.estimates.intervals import Lift
from longplay.shadow.verdicts.rules import Claim

RESAMPLES = 2000
MIN_USERS = 30
_MAX_BLOCKS = 2000
ALPHA = 0.05

Draws = Floats
"""A statistic on the test part as it is, and then on each resample."""
Found = dict[str, dict[str, dict[str, Draws]]]
"""The draws by model, metric and measure."""
Doubt = Callable[[str, Claim], str | None]
"""A function that says why a claim about a model's lift over the baseline is held back."""


class Bootstrap:
    """The bootstrap resamples users, in the same way for every model.

    Many users are divided into blocks, which are resampled whole.
    """

    def __init__(self, users: Ints) -> None:
        _, self.users = np.unique(users, return_inverse=True)
        blocks = min(int(self.users.max()) + 1, _MAX_BLOCKS)
        self._blocks = blocks
        resampled = np.random.default_rng(0).multinomial(blocks, np.full(blocks, 1 / blocks), RESAMPLES)
        self._weights = np.vstack([np.ones(blocks), resampled])

    def ratio(self, users: Ints, above: Floats, below: Floats) -> Draws:
        """Returns the draws of Σ above / Σ below, whose terms belong to these users."""
        return _divided(self._sum(users, above), self._sum(users, below))

    def _sum(self, users: Ints, terms: Floats) -> Draws:
        sums: Draws = self._weights @ np.bincount(users % self._blocks, terms, self._blocks)
        return sums


class Ranking:
    """A ranking puts each list of test impressions in the order of a model's scores. Ties share their places."""

    def __init__(self, lists: Ints, users: Ints, scores: Floats) -> None:
        """Each array has a value for every impression. `lists` and `users` count from 0."""
        self._lists = lists
        self._sizes = np.bincount(lists)
        self._owners = np.zeros(len(self._sizes), np.int64)
        self._owners[lists] = users
        order = np.lexsort((-scores, lists))
        place = np.arange(len(lists)) - (np.cumsum(self._sizes) - self._sizes)[lists[order]]
        tie = np.cumsum((place == 0) | (np.diff(scores[order], prepend=0) != 0)) - 1
        self._in_top: dict[int, Floats] = {}
        """For each k, every impression's chance of being in the top k of its list if ties are broken at random."""
        for k in (1, 5):
            share_of_tie = np.bincount(tie, place < k) / np.bincount(tie)
            self._in_top[k] = share_of_tie[tie][np.argsort(order)]

    def measures(self, metric: Floats, bootstrap: Bootstrap) -> dict[str, Draws]:
        """Returns precision, recall and F1, as means over the lists that have two impressions or more.

        Recall leaves out the lists that have nothing to find.
        """
        ranked = self._sizes > 1
        total = np.bincount(self._lists, metric)
        found = ranked & (total > 0)
        draws: dict[str, Draws] = {}
        for k, in_top in self._in_top.items():
            hits = np.bincount(self._lists, in_top * metric)
            precision = bootstrap.ratio(self._owners, ranked * hits / np.clip(self._sizes, 1, k), ranked.astype(float))
            recall = bootstrap.ratio(self._owners, found * hits / np.where(found, total, 1), found.astype(float))
            f1 = _divided(2 * precision * recall, precision + recall)
            draws |= {f"precision_at_{k}": precision, f"recall_at_{k}": recall, f"f1_at_{k}": f1}
        return draws


class Level(NamedTuple):
    """The confidence level says how many standard errors every interval of a study spans on each side."""

    errors: float

    @classmethod
    def over(cls, comparisons: int) -> Self:
        """Returns the level at which so many intervals all hold together, but for a chance of `ALPHA` (Bonferroni)."""
        return cls(NormalDist().inv_cdf(1 - ALPHA / 2 / max(comparisons, 1)))

    def lift(self, draws: Draws, baseline: Draws) -> Lift:
        """Returns the lift over the baseline.

        Its interval holds both as a difference and, divided by the reference, as a relative lift (Fieller's).
        """
        value = float(draws[0])
        reference = float(baseline[0])
        lift = value - reference
        half_width = self._half_width(draws - baseline)
        lower = lift - half_width
        upper = lift + half_width
        if reference > 0:
            least, greatest = self._ratios(draws, baseline)
            lower = min(lower, (least - 1) * reference)
            upper = max(upper, (greatest - 1) * reference)
        return Lift(lift=lift, lower=lower, upper=upper, reference=reference)

    def relative(self, draws: Draws, baseline: Draws) -> RelativeLift:
        lift = self.lift(draws, baseline)
        if not lift.reference > 0:
            return RelativeLift(relative=None, lower=None, upper=None)
        return RelativeLift(
            relative=known(lift.lift / lift.reference),
            lower=known(np.maximum(lift.lower / lift.reference, -1)),
            upper=known(lift.upper / lift.reference),
        )

    def traffic_needed(self, draws: Draws, baseline: Draws, claim: Claim) -> float:
        """Returns how many times the log would prove a claim, if the estimates stayed as they are."""
        lead = claim.sign * (draws - (1 + claim.limit) * baseline)
        if not lead[0] > 0:
            return math.inf
        half_width = max(self._half_width(lead), self._half_width(draws - baseline))
        return float(half_width / lead[0]) ** 2

    def measure(self, draws: Draws, baseline: Draws) -> Measure:
        lift = self.relative(draws, baseline)
        value = float(draws[0]) if np.isfinite(draws[0]) else None
        return Measure(value=value, lift=lift.relative, lower=lift.lower, upper=lift.upper)

    def side(self, draws: Draws, baseline: Draws) -> str:
        lift = self.lift(draws, baseline)
        return verdict_at(lift.lower, lift.upper)

    def _half_width(self, draws: Draws) -> float:
        return self.errors * float(draws[1:].std()) + 1e-9

    def _ratios(self, draws: Draws, baseline: Draws) -> tuple[float, float]:
        """Returns the least and greatest c at which `draws` − c × `baseline` may be 0. They solve a quadratic."""
        values = np.array([draws[0], baseline[0]])
        margins = np.outer(values, values) - self.errors**2 * np.cov(draws[1:], baseline[1:], bias=True)
        (own, mixed), (_, reference) = margins.tolist()
        root = math.sqrt(max(mixed * mixed - own * reference, 0))
        least = own / (mixed + root) if own > 0 and mixed + root > 0 else 0.0
        greatest = (mixed + root) / reference if reference > 0 else math.inf
        return least, greatest


def known(value: float) -> float | None:
    """Returns a value as it is reported: rounded, or None if it is not finite."""
    return rounded(float(value)) if np.isfinite(value) else None


def _divided(above: Floats, below: Floats) -> Floats:
    quotient: Floats = np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0)
    return quotient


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
