"""The function `estimate`, which says what one policy would have earned on a logged table."""

from numbers import Real
from typing import Any

import numpy as np
from msgspec import structs

from longplay.library.arguments import Column, check_rows, numbers
from longplay.schemas.columns import Floats
from longplay.schemas.errors import LongplayError
from longplay.schemas.events import MIN_PROPENSITY, RULES
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.propensities import LoggedPropensities, rounding_of
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.judge import Alphas, Judge

_FIELDS = "n", "snips", "ips", "control_variate", "ess", "mean_weight", "se", "lower", "upper", "reason"


def estimate(
    metric: Column, *, propensity: Column | float, chance: Column | float, alpha: float = 0.05
) -> dict[str, Any]:
    """Estimates a policy's value, and its lift over the policy that made the log. Give the rows in order of time.

    For each impression, `metric` is what it earned, `propensity` the logging policy's chance of showing its item, and
    `chance` the same for the policy to evaluate. Either may be one number for all rows. Each of the two intervals
    misses with a probability of `alpha` at most.

    >>> estimate([1, 0], propensity=[0.5, 0.25], chance=[0.5, 0.75])["snips"]
    0.25
    """
    check_rows(metric=metric)
    propensity = _for_each_row(propensity, len(metric))
    chance = _for_each_row(chance, len(metric))
    check_rows(metric=metric, propensity=propensity, chance=chance)
    if not (isinstance(alpha, Real) and 0 < float(alpha) <= 0.5):
        raise LongplayError(f"alpha is {alpha!r}. It must be a number above 0 and at most 0.5.")
    earned = numbers("metric", metric, 0, 1, "Each must be from 0 to 1, which the intervals rely on.")
    logged = numbers("propensity", propensity, MIN_PROPENSITY, 1, RULES["propensity"])
    probabilities = numbers("chance", chance, 0, 1, "Each must be from 0 to 1.")
    evidence = _evidence(earned, logged, probabilities)
    judge = Judge(evidence, None, Alphas(value=alpha, goal=alpha, other=alpha), None)
    value = judge.estimates["policy"]["metric"]
    [lift] = judge.comparisons()
    return {field: structs.asdict(value)[field] for field in _FIELDS} | {
        "reason": (value.reason or lift.reason) if value.n else "There are no rows.",
        "lift": lift.lift,
        "lift_lower": lift.lower,
        "lift_upper": lift.upper,
        "verdict": lift.verdict,
    }


def _evidence(earned: Floats, logged: Floats, probabilities: Floats) -> ShadowEvidence:
    """Returns the sums of shadow evaluation for one policy, named "policy", on one metric, named "metric"."""
    evidence = ShadowEvidence.empty(["policy"], ["metric"])
    rows = Observations.of_weights((probabilities / logged)[:, None], earned[:, None].copy(), pairs=1)
    rows.rounding = rounding_of(logged, np.zeros(len(logged), np.int64))
    evidence.add(rows)
    evidence.propensities = LoggedPropensities(lowest=float(logged.min(initial=1)), is_uniform=False)
    return evidence


def _for_each_row(value: Column | float, rows: int) -> Column:
    return np.full(rows, value) if isinstance(value, int | float | np.number) else value
