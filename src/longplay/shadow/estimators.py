"""What a policy would have earned, by each estimator, and whether that can be relied on."""

from collections.abc import Callable

from longplay.schemas.summary import Estimate
from longplay.shadow.sums import Sums

MIN_ESS = 100
MAX_WEIGHT_ERROR = 0.1


Estimator = Callable[[Sums], float | None]
"""An estimator returns None where there is no evidence."""


def ips(sums: Sums) -> float | None:
    return sums.wr / sums.n if sums.ww else None


def snips(sums: Sums) -> float | None:
    """
    >>> snips(Sums(n=2, w=4, ww=10, r=1, wr=1, wwr=1, wwrr=1))  # weights of 1 and 3, and only the first earned 1
    0.25
    """
    return sums.wr / sums.w if sums.ww else None


def control_variate(sums: Sums) -> float | None:
    """IPS, less the part of its error that goes with the mean weight's distance from 1."""
    if not sums.ww:
        return None
    mean_weight = sums.w / sums.n
    variance = sums.ww - mean_weight * sums.w
    if variance <= 1e-11 * sums.ww:  # weights that are all alike give no slope
        return snips(sums)
    return sums.wr / sums.n - (sums.wwr - mean_weight * sums.wr) / variance * (mean_weight - 1)


def direct(sums: Sums) -> float | None:
    return sums.predicted / sums.modelled if sums.modelled else None


def doubly_robust(sums: Sums) -> float | None:
    return (sums.predicted + sums.residual) / sums.modelled if sums.modelled else None


ESTIMATORS: dict[str, Estimator] = {
    "snips": snips,
    "ips": ips,
    "control_variate": control_variate,
    "direct": direct,
    "doubly_robust": doubly_robust,
}
"""By their fields in an `Estimate`."""


def unreliable_reason(sums: Sums) -> str | None:
    """Why no verdict may rest on these sums. The words are few, since a summary may hold them a thousand times."""
    if not sums.ww:
        return "The policy would never have shown any of the logged items. Let it explore, or give it a floor."
    if sums.ess < MIN_ESS:
        cure = "That takes more impressions." if sums.ess > sums.n / 20 else "A few low propensities decide it."
        return f"The effective sample size is {int(sums.ess)}, and a verdict needs {MIN_ESS}. {cure}"
    mean = sums.w / sums.n
    error = (max(sums.ww / sums.n - mean * mean, 0) / sums.n) ** 0.5
    if abs(mean - 1) <= max(MAX_WEIGHT_ERROR, 3 * error):
        return None
    cause = "are too low. Check how they are logged" if mean > 1 else "are too high, or the log explores too little"
    return f"The mean weight is {mean:.3g}, not 1: the propensities {cause}."


def estimate(sums: Sums, lower: float, upper: float, why_empty: str) -> Estimate:
    if not sums.n:
        return Estimate(n=0, reason=why_empty)
    if not sums.ww:
        return Estimate(n=int(sums.n), ess=0.0, mean_weight=0.0, reason=unreliable_reason(sums))
    values = {name: estimator(sums) for name, estimator in ESTIMATORS.items()}
    values |= {"ess": sums.ess, "mean_weight": sums.w / sums.n, "se": sums.se, "lower": lower, "upper": upper}
    shown = {name: value if name in ("snips", "ips") else rounded(value) for name, value in values.items()}
    return Estimate(n=int(sums.n), reason=unreliable_reason(sums), **shown)


def rounded(value: float | None) -> float | None:
    """To eight digits, which keeps the largest summary within a Kafka record."""
    return None if value is None else float(f"{value:.8g}")
