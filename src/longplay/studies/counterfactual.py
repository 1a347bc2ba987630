"""This module estimates what a model's policy would have earned on the test part.

It uses whole decisions, and the service's checks.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import structs

from longplay.schemas.alerts import LOST_ROWS
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.study import Evidence
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.propensities import rounding_of
from longplay.shadow.estimates.slates import Decisions, OpenSlates
from longplay.shadow.verdicts.checks.assumptions import Assumptions
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.rules import Claim
from longplay.studies.bootstrap import Bootstrap, Draws
from longplay.studies.intervals import ALPHA
from longplay.studies.lists import numbered
from longplay.studies.sample import Sample

_POLICY = "policy"
_BASELINE = "baseline"


class Counterfactual:
    """A counterfactual holds the off-policy estimates of one policy, and the checks on them.

    `probabilities` are the policy's, and perhaps next a baseline's, of each item of the `part`.
    """

    def __init__(self, part: Sample, users: Ints, probabilities: Sequence[Floats], metrics: dict[str, Floats]) -> None:
        self._metrics = list(metrics)
        evidence = ShadowEvidence.empty([_POLICY, _BASELINE][: len(probabilities)], self._metrics)
        is_evaluated = part.propensity > 0
        if is_evaluated.any():
            evidence.propensities.add(part.propensity[is_evaluated], part.candidates[is_evaluated])
        self._explores = not np.any((part.propensity == 1) & (part.candidates > 1))
        slots = _slots(part, users, probabilities, metrics, pairs=len(evidence.comparisons.pairs))
        decisions = OpenSlates([slots]).close() or Decisions.of_single_slots(slots)
        rows = decisions.observations
        self._rows = rows
        # The bootstrap resamples whole users, so it needs no check that their draws are fresh.
        evidence.count(decisions._replace(observations=structs.replace(rows, user_bucket=np.full(len(rows), -1))))
        self._assumptions = Assumptions(evidence, None)
        # On a uniformly random log this keeps a decision with the probability that the policy makes the same one
        # (Li et al. 2011). On any other, the rejection of the likelier ones makes it uniform first.
        least = _least_probability(part)
        self._kept = (np.random.default_rng(1).random(len(rows)) < rows.weights[:, 0] * least).astype(float)

    def replay(self, metric: str, bootstrap: Bootstrap) -> Draws:
        return self._mean(metric, self._kept, bootstrap)

    def snips(self, metric: str, bootstrap: Bootstrap) -> Draws:
        return self._mean(metric, self._rows.weights[:, 0], bootstrap)

    def evidence(self) -> Evidence:
        sums = self._assumptions.evidence.values.of(_POLICY, self._metrics[0])
        reason = self._assumptions.reason(_POLICY, sums)
        if not reason and not sums.n:
            reason = "No decision is whole."
        return Evidence(
            n=int(sums.n),
            ess=sums.ess,
            mean_weight=sums.w / max(sums.n, 1),
            replayed=int(self._kept.sum()),
            reason=reason,
        )

    @property
    def loss(self) -> str | None:
        """The reason to think that rows are lost, if any. A logger that explores too little has lost none."""
        finding = self._assumptions.findings.get(_POLICY)
        sums = self._assumptions.evidence.values.of(_POLICY, self._metrics[0])
        if finding is None or finding.kind is not LOST_ROWS:
            return None
        is_from_little_exploration = sums.w <= sums.n and not (self._explores and sums.w > sums.n / 2)
        return None if is_from_little_exploration else finding.reason

    def doubt(self, claim: Claim) -> str | None:
        """Says why a claim about the policy's lift over the baseline is held back."""
        finding = self._assumptions.doubt(_POLICY, _BASELINE, claim, ALPHA)
        return finding.reason if finding else None

    def _mean(self, metric: str, weights: Floats, bootstrap: Bootstrap) -> Draws:
        earned = weights * self._rows.metrics[:, self._metrics.index(metric)]
        return bootstrap.ratio(self._rows.user_bucket, earned, weights)


def _least_probability(part: Sample) -> float:
    """Returns the lowest probability with which the logger made a whole decision."""
    own_decisions = -1 - np.arange(len(part))
    decision = numbered(np.where(part.decision != 0, part.decision, own_decisions))
    logarithms = np.log(np.where(part.propensity > 0, part.propensity, 1))
    return math.exp(np.bincount(decision, logarithms).min(initial=0))


def _slots(
    part: Sample, users: Ints, probabilities: Sequence[Floats], metrics: dict[str, Floats], pairs: int
) -> Observations:
    """Returns an observation for each impression, with each policy's importance weight."""
    is_evaluated = part.propensity > 0
    weights = np.column_stack(probabilities) / np.where(is_evaluated, part.propensity, 1)[:, None]
    slots = Observations.of_weights(weights, np.column_stack(list(metrics.values())), pairs)
    slots.time_ms = part.time_ms
    slots.decision = part.decision
    slots.set_positions(part.position, part.cards)
    slots.is_evaluated = is_evaluated
    slots.user_bucket = users
    slots.rounding = rounding_of(part.propensity, part.candidates)
    return slots
