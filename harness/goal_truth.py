"""A policy and a baseline whose true values are known, watched until the goal has a verdict.

The log is uniform over ten candidates. Both are ε-greedy and never prefer the same one, which is the noisiest case.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longplay.schemas.summary import LOGGED
from longplay.shadow.goal import GoalSettings
from longplay.shadow.lifts import Lifts
from longplay.shadow.values import WeightedBatch

CANDIDATES, SAVED, STREAMED, MARGIN, ALPHA = 10, 0.02, 0.3, 0.05, 0.05
_POLICY, _BASELINE = 0.01 + 0.9 * np.eye(CANDIDATES)[:2]


class Case(NamedTuple):
    saved: float
    """The policy's true relative lift on saves."""
    streamed: float
    baseline: str = "baseline"
    min_propensity: float | None = 0.1
    logged_propensity: float = 0.1

    @property
    def goal(self) -> GoalSettings:
        return GoalSettings("saved", {"streamed": MARGIN}, self.baseline)

    def rates(self) -> np.ndarray:
        """By metric and candidate. Only the policy's favourite differs, by just what gives the true lifts."""
        own, other = _POLICY[0], 1 / CANDIDATES if self.baseline == LOGGED else _BASELINE[0]
        rates = np.repeat([[SAVED], [STREAMED]], CANDIDATES, axis=1)
        rates[:, 0] *= [1 + lift / (own - (1 + lift) * other) for lift in (self.saved, self.streamed)]
        return rates


def looks(case: Case, impressions: int, count: int, seed: int) -> Iterator[Lifts]:
    random, size, rates = np.random.default_rng(seed), impressions // count, case.rates()
    lifts = Lifts.empty(case.baseline, ["policy", "baseline"], ["saved", "streamed"], [])
    probabilities, first = [np.tile(each, size) for each in (_POLICY, _BASELINE)], CANDIDATES * np.arange(size + 1)
    propensity = np.full(size, case.logged_propensity)
    for _ in range(count):
        chosen = random.integers(CANDIDATES, size=size)
        metrics = 1.0 * (random.random((2, size)) < rates[:, chosen])
        lifts.add(
            WeightedBatch.of(probabilities, first, chosen, propensity, np.ascontiguousarray(metrics)), propensity, {}
        )
        yield lifts


def verdict(case: Case, lifts: Lifts):
    return lifts.verdict(case.goal, "policy", {}, ALPHA / 2, case.min_propensity)


def first_shown(case: Case, impressions: int, count: int, seed: int) -> tuple[float, float]:
    """After how many impressions the lift on saves was first surely above 0, and the verdict first `ship`."""
    found = np.inf
    for look, lifts in enumerate(looks(case, impressions, count, seed), 1):
        # Neither can hold unless its own limit is ruled out, which is far quicker to check.
        saved, streamed = (
            lifts.evidence("policy", name, ALPHA / 2, case.min_propensity).progress(np.array([1 + limit]), 1)[0] >= 1
            for name, limit in case.goal.limits.items()
        )
        if saved and (streamed or found == np.inf):
            now, n = verdict(case, lifts), look * (impressions // count)
            found = min(found, n) if now.lifts["saved"].lower > 0 else found
            if now.verdict == "ship":
                return found, n
    return found, np.inf
