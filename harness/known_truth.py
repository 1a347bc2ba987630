"""Simulated logs whose truth is known, evaluated by the product's own verdicts and looked at again and again."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from harness.single_slots import add_slots
from longplay.schemas.summary import LOGGED
from longplay.shadow.estimates.intervals import Bounds
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.judge import Alphas, Judge

ALPHA = 0.05
POLICIES = ["a", "b"]
METRICS = ["metric"]


class World(NamedTuple):
    """Every impression has the same candidates. The metric is 1 with the probability in `means`, and otherwise 0."""

    means: list[float]
    logging: list[float]
    a: list[float]
    b: list[float]
    b_learns: bool = False
    """Then it starts as `a`, and turns steadily into `b`."""
    digits: int = 17
    """Of the logged propensities."""
    has_bound: bool = True
    """Whether `min_propensity` is set."""


_UNEVEN = [0.4, 0.3, 0.2, 0.08, 0.02]
_FLAT = [0.3] * 5
_FIRST = [0.8, 0.05, 0.05, 0.05, 0.05]
_LAST = [0.05, 0.05, 0.05, 0.05, 0.8]

EQUAL = {
    "equal policies": World(_FLAT, _UNEVEN, _FIRST, [0.2] * 5),
    "equal, with no bound": World(_FLAT, _UNEVEN, _FIRST, [0.2] * 5, has_bound=False),
    "equal, a uniform log of two": World([0.3] * 2, [0.5] * 2, [0.95, 0.05], [0.05, 0.95]),
    "equal, weights up to 800": World(_FLAT, [0.4, 0.3, 0.2, 0.099, 0.001], _FIRST, _LAST),
    "equal, a metric of 1%": World([0.01] * 5, [0.2] * 5, _FIRST, _LAST),
    "equal, 1/3 logged as 0.33": World([0.3] * 3, [1 / 3] * 3, [1 / 3] * 3, [0.4, 0.3, 0.3], digits=2),
}
"""Both policies and the logged one have one value."""
UNEQUAL = {
    "a lift of 0.02, 90% agreement": World([0.3, 0.5, 0.3], [1 / 3] * 3, [0.8, 0.1, 0.1], [0.7, 0.2, 0.1]),
    "a policy that learns": World([0.2, 0.2, 0.3, 0.3, 0.6], _UNEVEN, _FIRST, _LAST, b_learns=True),
}
"""The policy b is better than a."""


class Run(NamedTuple):
    """Whether each thing happened at any look."""

    value_missed: bool
    lift_missed: bool
    wrong_verdict: bool
    plain_missed: bool
    """SNIPS ± 1.96 standard errors, for comparison."""
    found_at: int | None
    """How many impressions it took to call b better than a."""


def watch(world: World, impressions: int, looks: int, seed: int) -> Run:
    random = np.random.default_rng(seed)
    means, logging, a, b = map(np.array, world[:4])
    chosen = random.choice(len(means), impressions, p=logging)
    metric = (random.random(impressions) < means[chosen]).astype(float)
    propensity = logging.round(world.digits)[chosen]
    learned = np.linspace(0, 1, impressions)[:, None] if world.b_learns else np.ones((impressions, 1))
    probabilities = [np.tile(a, (impressions, 1)), a + learned * (b - a)]
    earned = {name: np.cumsum(each @ means) for name, each in zip(POLICIES, probabilities, strict=True)}

    evidence = ShadowEvidence.empty(POLICIES, METRICS)
    happened = Counter()
    found_at = None
    start = 0
    alphas = Alphas.split(ALPHA, [POLICIES], len(METRICS), None)
    for stop in np.geomspace(100, impressions, looks).round().astype(int).tolist():
        rows = slice(start, stop)
        add_slots(evidence, [each[rows] for each in probabilities], chosen[rows], propensity[rows], metric[rows, None])
        judge = Judge(evidence, None, alphas, logging.min() if world.has_bound else None)
        truth = {name: sums[stop - 1] / stop for name, sums in earned.items()} | {LOGGED: logging @ means}
        for name in POLICIES:
            each = judge.estimates[name]["metric"]
            happened["value"] += not each.lower <= truth[name] <= each.upper
            happened["plain"] += abs(each.snips - truth[name]) > 1.96 * each.se
        for each in judge.comparisons():
            lift = round(truth[each.policy] - truth[each.against], 9)
            happened["lift"] += not each.lower <= lift <= each.upper
            happened["wrong"] += (each.verdict == "better" and lift <= 0) or (each.verdict == "worse" and lift >= 0)
            if (each.policy, each.against, each.verdict) == ("b", "a", "better"):
                found_at = found_at or stop
        start = stop
    return Run(*(happened[what] > 0 for what in ("value", "lift", "wrong", "plain")), found_at)


def misses_alone(seed: int, impressions: int = 200_000, looks: int = 400) -> bool:
    """Whether one lift between equal policies, on a uniform log of ten, ever misses with all of `ALPHA` to itself."""
    random = np.random.default_rng(seed)
    evidence = ShadowEvidence.empty(POLICIES, METRICS)
    policies = 0.01 + 0.9 * np.eye(10)[:2]
    for size in np.diff(np.geomspace(100, impressions, looks).astype(int), prepend=0).tolist():
        probabilities = [np.tile(each, (size, 1)) for each in policies]
        metric = 1.0 * (random.random((size, 1)) < 0.3)
        add_slots(evidence, probabilities, random.integers(10, size=size), np.full(size, 0.1), metric)
        lift = evidence.comparisons.paired("b", "a", "metric", Bounds.of_both(10)).lift(ALPHA)
        if not lift.lower <= 0 <= lift.upper:
            return True
    return False
