"""This module writes lifts, values, intervals and blends as text."""

import math
from collections.abc import Mapping
from datetime import datetime

from longplay.answer.model import Figure
from longplay.schemas.goal import RelativeLift, SegmentEstimate
from longplay.schemas.rollout import ArmComparison
from longplay.schemas.study import Measure, RankerLift
from longplay.schemas.summary import Comparison

_LEAST_REFERENCE = 2e-6
"""A smaller reference may be 0, since some estimates are rounded to six places."""


def percent(share: float | None) -> str:
    """Returns a relative lift with its sign. From 10% on it has no decimal.

    >>> percent(0.553), percent(-0.025), percent(-0.00001), percent(12.5)
    ('+55%', '−2.5%', '+0.0%', '+1,250%')
    """
    if share is None:
        return "unknown"
    places = 1 if abs(share) < 0.0995 else 0
    return f"{share:+z,.{places}%}".replace("-", "−")


def percent_range(lower: float, upper: float | None) -> str:
    """Returns the interval of a relative lift. An `upper` of None is no bound.

    >>> percent_range(-0.01, 0.4), percent_range(-0.01, None)
    ('−1.0% to +40%', '−1.0% or more')
    """
    if upper is None:
        return f"{percent(lower)} or more"
    return f"{percent(lower)} to {percent(upper)}"


def interval(lift: RelativeLift | ArmComparison) -> str:
    """Returns the interval of a relative lift for use in a sentence, which also says if there is none."""
    if lift.lower is None:
        return "no bounds"
    return percent_range(lift.lower, lift.upper)


def relative_lift(difference: float, reference: float | None) -> float | None:
    """Returns a difference as a share of the value that it is measured from, or None if that value is 0."""
    if reference is None or reference < _LEAST_REFERENCE:
        return None
    return max(difference / reference, -1)


def lift_text(difference: float | None, reference: float | None) -> str:
    """Returns a difference as a percentage of the value that it is measured from, or in points if that value is 0.

    >>> lift_text(0.02, 0.4), lift_text(-0.5, 0.4), lift_text(0.02, 0)
    ('+5.0%', '−100%', '+2.0 points')
    """
    if difference is None:
        return "-"
    share = relative_lift(difference, reference)
    if share is None:
        return percent(difference).replace("%", " points")
    return percent(share)


def lift_interval(lower: float | None, upper: float | None, reference: float | None) -> str:
    """Returns the interval of a difference, with each end as `lift_text` gives it.

    No difference can be over 1, so an `upper` of 1 is no bound.

    >>> lift_interval(0.02, 0.04, 0.4), lift_interval(0.02, 1, 0.4)
    ('+5.0% to +10%', '+5.0% or more')
    """
    if lower is None:
        return "-"
    if upper == 1:
        return f"{lift_text(lower, reference)} or more"
    return f"{lift_text(lower, reference)} to {lift_text(upper, reference)}"


def setting_text(share: float) -> str:
    """Returns a share that comes from the settings, such as a guardrail's margin, with all its digits.

    >>> setting_text(0.05), setting_text(1 - 0.0001)
    ('5%', '99.99%')
    """
    return f"{100 * share:.10g}%"


def proportion(part: float, whole: float = 1) -> str | None:
    """Returns a part of the traffic to three digits, or to as many more as tell it from the whole.

    >>> proportion(0.5), proportion(1, 3), proportion(0.9999), proportion(1), proportion(0.00002), proportion(0, 0)
    ('50%', '33.3%', '99.99%', '100%', '0.002%', None)
    """
    if not whole:
        return None
    share = part / whole
    places = decimals(100 * share, 3) if share < 0.01 else 1 + (share < 0.1)
    while share < 1 and round(100 * share, places) == 100:
        places += 1
    return f"{100 * share:.{places}f}".rstrip("0").rstrip(".") + "%"


def time_text(time: str) -> str:
    """Returns a record's time, which is in UTC, to the minute.

    >>> time_text("2026-01-02T03:04:05.678Z")
    '2026-01-02 03:04 UTC'
    """
    return f"{datetime.fromisoformat(time):%Y-%m-%d %H:%M} UTC"


def decimals(value: float, digits: int) -> int:
    """Returns how many decimal places show that many digits of `value`. A value of 1 or more gets as many places.

    >>> decimals(0.244, 3), decimals(0.00351, 3), decimals(0, 3)
    (3, 5, 3)
    """
    return min(digits - 1 - math.floor(math.log10(min(value or 0.5, 0.5))), 9)


def blend_text(blend: Mapping[str, float]) -> str:
    """Returns a blend as a weighted sum of rewards. The weight of a lone reward changes nothing, and is left out.

    >>> blend_text({"stream_30s": 1, "saved": 1.5}), blend_text({"saved": 2})
    ('1 × stream_30s + 1.5 × saved', 'saved')
    """
    if len(blend) == 1:
        return next(iter(blend))
    return " + ".join(f"{weight:g} × {name}" for name, weight in blend.items())


def value_text(value: float | None, places: int | None = None) -> str | None:
    """Returns a value to so many decimal places, or else to three digits. Whole digits are never rounded away.

    >>> value_text(0.4), value_text(0.003514), value_text(12.34), value_text(1234.5), value_text(0.003514, places=3)
    ('0.400', '0.00351', '12.3', '1,234', '0.004')
    """
    if value is None:
        return None
    if places is None:
        places = decimals(abs(value), 3) if abs(value) < 1 else max(3 - len(str(int(abs(value)))), 0)
    return f"{value:z,.{places}f}".replace("-", "−")


def value_figure(value: float | None, lower: float | None, upper: float | None, places: int | None = None) -> Figure:
    bounds = None if lower is None else f"{value_text(lower, places)} to {value_text(upper, places)}"
    return Figure(text=value_text(value, places), interval=bounds)


def relative_figure(lift: RelativeLift | ArmComparison) -> Figure:
    return Figure(
        text=None if lift.relative is None else percent(lift.relative),
        interval=None if lift.lower is None else percent_range(lift.lower, lift.upper),
    )


def difference_figure(found: Comparison | SegmentEstimate) -> Figure:
    """Returns the figure of a lift that is reported as a difference of values. It reads as a relative lift too."""
    return Figure(
        text=None if found.lift is None else lift_text(found.lift, found.reference),
        interval=None if found.lower is None else lift_interval(found.lower, found.upper, found.reference),
    )


def one_line(lift: Figure) -> str:
    """Returns a lift and its interval as one text, for a study's tables and sentences.

    >>> one_line(Figure("+25%", "−1.0% to +40%")), one_line(Figure("+25%", None)), one_line(Figure(None, None))
    ('+25% (−1.0% to +40%)', '+25% (too few)', '-')
    """
    if lift.text is None:
        return "-"
    return f"{lift.text} ({lift.interval or 'too few'})"


def study_lift_text(found: Measure | RankerLift) -> str:
    """Returns a model's or a ranker's lift with its interval.

    >>> study_lift_text(Measure(value=0.5, lift=0.25, lower=-0.01, upper=0.4))
    '+25% (−1.0% to +40%)'
    """
    return one_line(relative_figure(RelativeLift(relative=found.lift, lower=found.lower, upper=found.upper)))
