"""A challenger and a live ranker whose true values are known, watched for 28 days until the goal has a verdict.

The ranker does not explore. The two never prefer the same item or make the same shelf, which is the noisiest case.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from longplay.schemas.columns import Categories
from longplay.schemas.mixture import MixedPolicy
from longplay.schemas.packed import Examples
from longplay.shadow.estimates.mixture_weights import MixtureWeights
from longplay.shadow.estimates.sums import add_unweighted
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.goal import GoalSettings
from longplay.shadow.verdicts.judge import Alphas, Judge
from longplay.simulation.home.world import LOOKED_AT
from longplay.stages.evaluate.challengers import ChallengerEvaluator
from longplay.stages.evaluate.state import EvaluateState

POLICIES = ["ranker", "challenger"]
METRICS = ["saved", "streamed"]
USERS = 50_000
SPAN_MS = 28 * 86_400_000
ALPHA = 0.05
SAVES = GoalSettings("saved", {"streamed": 0.05}, "ranker")
STREAMS = GoalSettings("streamed", {}, "ranker")


class Case(NamedTuple):
    goal: GoalSettings
    saved: float = 0.0
    """The challenger's true relative lift on saves, with its exploration."""
    streamed: float = 0.0
    slots: int = 1
    """One of 50 candidates is streamed 30% of the time. A shelf's first card is 20%, and the later ones less."""
    share: float = 0.1
    lost: float = 0.0
    """The share of the ranker's played decisions that never reach the log."""


def _mixture(case: Case, of_ranker: float, of_challenger: float):
    return MixedPolicy("ranker", 1 - case.share, of_ranker), MixedPolicy("challenger", case.share, of_challenger)


def _draw(case: Case, random, size: int):
    """Returns the mixtures of so many decisions, and their metrics by decision, slot and metric."""
    by_challenger = random.random(size) < case.share
    lifts = np.array([case.saved, case.streamed])
    if case.slots == 1:
        same = 0.1 / 50  # the challenger explores one time in ten, and so at times shows the ranker's item
        differs = by_challenger & (random.random(size) >= same)
        rates = np.array([0.02, 0.3]) * np.where(differs[:, None], 1 + lifts / (1 - same), 1)[:, None]
        values = [_mixture(case, 1, same), _mixture(case, 0, 0.9)]
    else:
        differs = by_challenger
        eagerness = random.lognormal(-0.125, 0.5, size).clip(max=3)
        by_slot = eagerness[:, None] * LOOKED_AT[: case.slots]
        rates = by_slot[..., None] * np.array([0.02, 0.2]) * np.where(differs[:, None], 1 + lifts, 1)[:, None]
        values = [_mixture(case, 1, 0), _mixture(case, 0, 0.9)]
    metrics = 1.0 * (random.random(rates.shape) < rates)
    is_kept = differs | ~metrics.any(axis=(1, 2)) | (random.random(size) >= case.lost)
    return Categories(differs[is_kept].astype(np.int32), values), metrics[is_kept]


def looks(case: Case, decisions: int, count: int, seed: int) -> Iterator[Judge]:
    random = np.random.default_rng(seed)
    state = EvaluateState(evidence=ShadowEvidence.empty(POLICIES, METRICS, "ranker"))
    state.closed.follow({"metric": METRICS})
    evaluator = ChallengerEvaluator(dict.fromkeys(POLICIES), state)
    alphas = Alphas.split(ALPHA, [POLICIES], len(METRICS), case.goal)
    size = decisions // count
    for look in range(count):
        mixtures, metrics = _draw(case, random, size)
        kept = len(metrics)
        numbers = look * size + np.arange(kept)
        of_slot = np.arange(kept).repeat(case.slots)
        examples = structs.replace(
            Examples.none(0, None),
            time_ms=(numbers * (SPAN_MS // decisions))[of_slot],
            decision=(numbers + 1)[of_slot] * (case.slots > 1),
            position=np.tile(np.arange(case.slots) + 1, kept),
            user_hashes=random.integers(USERS, size=kept)[of_slot],
            mixtures=mixtures[of_slot],
        )
        by_slot = metrics.reshape(-1, len(METRICS))
        evaluator.observe(examples, by_slot, MixtureWeights.of(examples.mixtures, POLICIES))
        add_unweighted(state.closed.array, by_slot)
        evidence = state.mixtures.evidence
        evidence.advance(int(examples.time_ms[-1]) + 10_001)
        yield Judge(evidence, case.goal, alphas, None)


def first_verdict(case: Case, decisions: int, count: int, seed: int, wanted: str = "ship") -> float:
    """Returns after how many decisions the challenger first had this verdict, or infinity."""
    for look, judge in enumerate(looks(case, decisions, count, seed), 1):
        if judge.policy_verdict("challenger").verdict == wanted:
            return look * (decisions // count)
    return np.inf
