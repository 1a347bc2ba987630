"""The off-policy estimators of what a policy would have earned, and the test of whether there is enough evidence."""

from collections.abc import Callable

from longplay.schemas.summary import Estimate, rounded
from longplay.shadow.estimates.intervals import value_bounds
from longplay.shadow.estimates.sums import Sums

MIN_ESS = 100
_MAKE_IT_A_CHALLENGER = "Make it one of [serve] challengers."
SELDOM_LOGGED = f"Random exploration seldom shows a policy's whole slate. {_MAKE_IT_A_CHALLENGER}"
_MORE = "That takes more impressions."


Estimator = Callable[[Sums], float | None]
"""A function from sums to a value. It returns None where there is no evidence."""


def ips(sums: Sums) -> float | None:
    """Returns the inverse propensity score, Σ wr / n."""
    return sums.wr / sums.n if sums.ww else None


def snips(sums: Sums) -> float | None:
    """Returns the self-normalised inverse propensity score, Σ wr / Σ w.

    >>> snips(Sums(n=2, w=4, ww=10, r=1, wr=1, wwr=1, wwrr=1))  # weights of 1 and 3, and only the first earned 1
    0.25
    """
    return sums.wr / sums.w if sums.ww else None


def control_variate(sums: Sums) -> float | None:
    """Returns IPS, less the part of its error that goes with the mean weight's distance from 1."""
    if not sums.ww:
        return None
    mean_weight = sums.w / sums.n
    variance = sums.ww - mean_weight * sums.w
    if variance <= 1e-11 * sums.ww:  # weights that are all alike give no slope
        return snips(sums)
    return sums.wr / sums.n - (sums.wwr - mean_weight * sums.wr) / variance * (mean_weight - 1)


def direct(sums: Sums) -> float | None:
    """Returns the mean of what the reward model predicts of the policy's choices."""
    return sums.predicted / sums.modelled if sums.modelled else None


def doubly_robust(sums: Sums) -> float | None:
    """Returns the direct estimate, corrected by the model's weighted error on the logged items."""
    return (sums.predicted + sums.residual) / sums.modelled if sums.modelled else None


ESTIMATORS: dict[str, Estimator] = {
    "snips": snips,
    "ips": ips,
    "control_variate": control_variate,
    "direct": direct,
    "doubly_robust": doubly_robust,
}
"""The estimators, by their fields in an `Estimate`."""


def lacks_overlap(sums: Sums) -> bool:
    """Returns whether the log tells less of a policy than a twentieth of the traffic would, if it were served that."""
    return bool(sums.n) and sums.ess <= sums.n / 20


def too_little_evidence(sums: Sums, of_slates: bool = False, is_served: bool = False) -> str | None:
    """Returns why no verdict may rest on these sums. `is_served` says that the policy has its own share of the log.

    The words are few, since a summary may hold them a thousand times.
    """
    if not (sums.ww or is_served):
        shown = "slates" if of_slates else "items"
        return f"The policy would never have shown any of the logged {shown}. {_MAKE_IT_A_CHALLENGER}"
    if sums.ess >= MIN_ESS:
        return None
    cure = _MORE
    if lacks_overlap(sums) and not is_served:
        cure = SELDOM_LOGGED if of_slates else "A few low propensities decide it."
    return f"The effective sample size is {int(sums.ess)}, and a verdict needs {MIN_ESS}. {cure}"


def advises_a_challenger(reason: str | None) -> bool:
    """Returns whether the cure that a reason gives is to make the policy a challenger.

    >>> advises_a_challenger(SELDOM_LOGGED), advises_a_challenger("The baseline has earned no challengers_beaten.")
    (True, False)
    """
    return reason is not None and reason.endswith(_MAKE_IT_A_CHALLENGER)


def estimate(sums: Sums, weight_bound: float, alpha: float, reason: str | None) -> Estimate:
    """Returns every estimate of a policy's value, with its interval.

    `reason` says why there is no estimate, or why it is unreliable. `alpha` is for this interval alone.
    """
    if not sums.n:
        return Estimate(n=0, reason=reason)
    if not sums.ww:
        return Estimate(n=int(sums.n), ess=0.0, mean_weight=0.0, reason=reason)
    lower, upper = value_bounds(sums, weight_bound, alpha)
    values = {name: estimator(sums) for name, estimator in ESTIMATORS.items()}
    values |= {"ess": sums.ess, "mean_weight": sums.w / sums.n, "se": sums.se, "lower": lower, "upper": upper}
    shown = {name: value if name in ("snips", "ips") else rounded(value) for name, value in values.items()}
    return Estimate(n=int(sums.n), reason=reason, **shown)
