"""Simulated logs whose truth is known, evaluated by the product's own verdicts and looked at again and again."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from longplay.schemas.summary import LOGGED
from longplay.shadow.values import WeightedBatch
from longplay.shadow.verdicts import Verdicts, split_alpha

ALPHA = 0.05
POLICIES, METRICS = ["a", "b"], ["metric"]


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


_UNEVEN, _FLAT = [0.4, 0.3, 0.2, 0.08, 0.02], [0.3] * 5
_FIRST, _LAST = [0.8, 0.05, 0.05, 0.05, 0.05], [0.05, 0.05, 0.05, 0.05, 0.8]

EQUAL = {
    "equal policies": World(_FLAT, _UNEVEN, _FIRST, [0.2] * 5),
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
    random, size = np.random.default_rng(seed), len(world.means)
    means, logging, a, b = map(np.array, world[:4])
    chosen = random.choice(size, impressions, p=logging)
    metric = (random.random(impressions) < means[chosen]).astype(float)
    propensity = logging.round(world.digits)[chosen]
    learned = np.linspace(0, 1, impressions)[:, None] if world.b_learns else np.ones((impressions, 1))
    probabilities = [np.tile(a, (impressions, 1)), a + learned * (b - a)]
    earned = {name: np.cumsum(each @ means) for name, each in zip(POLICIES, probabilities, strict=True)}

    verdicts, happened, found_at, start = Verdicts.empty(POLICIES, METRICS), Counter(), None, 0
    value_alpha, lift_alpha = split_alpha(ALPHA, [POLICIES], len(METRICS))
    for stop in np.geomspace(100, impressions, looks).round().astype(int).tolist():
        rows, first = slice(start, stop), size * np.arange(stop - start + 1)
        own = [each[rows].ravel() for each in probabilities]
        verdicts.add(WeightedBatch.of(own, first, chosen[rows], propensity[rows], metric[None, rows]))
        truth = {name: sums[stop - 1] / stop for name, sums in earned.items()} | {LOGGED: logging @ means}
        for name, (each,) in zip(POLICIES, verdicts.values.estimates(value_alpha, ""), strict=True):
            happened["value"] += not each.lower <= truth[name] <= each.upper
            happened["plain"] += abs(each.snips - truth[name]) > 1.96 * each.se
        for each in verdicts.comparisons(lift_alpha):
            lift = round(truth[each.policy] - truth[each.against], 9)
            happened["lift"] += not each.lower <= lift <= each.upper
            happened["wrong"] += (each.verdict == "better" and lift <= 0) or (each.verdict == "worse" and lift >= 0)
            if (each.policy, each.against, each.verdict) == ("b", "a", "better"):
                found_at = found_at or stop
        start = stop
    return Run(*(happened[what] > 0 for what in ("value", "lift", "wrong", "plain")), found_at)
