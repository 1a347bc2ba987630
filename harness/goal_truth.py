"""A policy and a baseline whose true values are known, watched until the goal has a verdict.

The log is uniform over ten candidates. Both are ε-greedy and never prefer the same one, which is the noisiest case.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from harness.single_slots import add_slots
from longplay.schemas.summary import LOGGED
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.goal import GoalSettings
from longplay.shadow.verdicts.judge import Alphas, Judge
from longplay.shadow.verdicts.rules import Claim

USERS = 50_000
CANDIDATES = 10
SAVED = 0.02
STREAMED = 0.3
MARGIN = 0.05
ALPHA = 0.05
_POLICY, _BASELINE = 0.01 + 0.9 * np.eye(CANDIDATES)[:2]


class Case(NamedTuple):
    saved: float
    """The policy's true relative lift on saves."""
    streamed: float
    baseline: str = "baseline"
    min_propensity: float | None = 0.1
    logged_propensity: float = 0.1
    is_known_uniform: bool = True
    """If not, the log is judged as any uneven one is, whose weights have no bound but by `min_propensity`."""

    @property
    def goal(self) -> GoalSettings:
        return GoalSettings("saved", {"streamed": MARGIN}, self.baseline)

    def rates(self) -> np.ndarray:
        """By metric and candidate. Only the policy's favourite differs, by just what gives the true lifts."""
        own = _POLICY[0]
        other = 1 / CANDIDATES if self.baseline == LOGGED else _BASELINE[0]
        rates = np.repeat([[SAVED], [STREAMED]], CANDIDATES, axis=1)
        rates[:, 0] *= [1 + lift / (own - (1 + lift) * other) for lift in (self.saved, self.streamed)]
        return rates


def looks(case: Case, impressions: int, count: int, seed: int) -> Iterator[Judge]:
    random = np.random.default_rng(seed)
    size = impressions // count
    rates = case.rates()
    evidence = ShadowEvidence.empty(["policy", "baseline"], ["saved", "streamed"], case.baseline)
    evidence.propensities.is_uniform = case.is_known_uniform
    probabilities = [np.tile(each, (size, 1)) for each in (_POLICY, _BASELINE)]
    propensity = np.full(size, case.logged_propensity)
    alphas = Alphas(value=ALPHA / 4, goal=ALPHA / 2, other=ALPHA / 6)
    for _ in range(count):
        chosen = random.integers(CANDIDATES, size=size)
        metrics = 1.0 * (random.random((2, size)) < rates[:, chosen])
        add_slots(evidence, probabilities, chosen, propensity, metrics.T, users=random.integers(USERS, size=size))
        yield Judge(evidence, case.goal, alphas, case.min_propensity)


def first_shown(case: Case, impressions: int, count: int, seed: int) -> tuple[float, float]:
    """After how many impressions the lift on saves was first surely above 0, and the verdict first `ship`.

    A lift that any check doubts is not yet found.
    """
    found = np.inf
    for look, judge in enumerate(looks(case, impressions, count, seed), 1):
        n = look * (impressions // count)
        verdict = judge.policy_verdict("policy")
        is_sure = (verdict.lifts["saved"].lower or 0) > 0 and (verdict.held or not verdict.reason)
        if is_sure and not judge.assumptions.doubt("policy", case.baseline, Claim("saved", 0, 1), ALPHA / 2):
            found = min(found, n)
        if verdict.verdict == "ship":
            return found, n
    return found, np.inf
