"""This module checks that a verdict on the average since a policy was added holds for the last week too."""

import math
from typing import NamedTuple, Self

from msgspec import Struct

from longplay.answer.numbers import lift_text
from longplay.schemas.alerts import STALE_VERDICT
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.summary import Verdict, verdict_at
from longplay.schemas.times import DAY_MS, NEVER_MS, WEEK_MS, rfc3339
from longplay.shadow.estimates.intervals import Mean, Paired
from longplay.shadow.verdicts.checks.finding import CONFIRMING_Z, Finding
from longplay.shadow.verdicts.rules import Claim

_CHANGED_Z = 2.0
_CHANGED_LATELY_Z = 3.0
"""The last few days are looked at in several spans, so a change there must be clearer."""
_FEWEST_EXPECTED = 100
_ENOUGH_EVIDENCE = 1000
"""So many impressions are evidence, however small a share of the traffic they have become."""


class Mark(Struct):
    """The evidence as it was at one time."""

    tables: NamedArray
    """A copy of `Comparisons.tables`."""
    sampled: int
    """How many impressions had been in `[shadow] sample`."""
    evaluated: int
    """How many of those had been evaluated."""


class Marks(Struct):
    """The daily copies of the evidence, from which that of the last days is found by subtraction."""

    by_time: dict[int, Mark]
    """The marks, which are a day apart. The first starts the last week."""

    @classmethod
    def starting_with(cls, mark: Mark) -> Self:
        return cls({NEVER_MS: mark})

    def is_due(self, time_ms: int) -> bool:
        return time_ms // DAY_MS > max(self.by_time) // DAY_MS

    def add(self, time_ms: int, mark: Mark) -> None:
        self.by_time[time_ms] = mark
        week_old = [at for at in self.by_time if at <= time_ms - WEEK_MS]
        start_ms = max(week_old, default=min(self.by_time))
        self.by_time = {at: each for at, each in self.by_time.items() if at >= start_ms}

    @property
    def week(self) -> Mark:
        """The mark that starts the last week."""
        return self.by_time[min(self.by_time)]

    @property
    def times_ms(self) -> list[int]:
        """The times that split the evidence into what came before and what is recent.

        The first two start about a week.
        """
        return sorted(self.by_time.keys() - {NEVER_MS})

    def evidence_stopped(self, sampled: int, evaluated: int) -> Finding | None:
        """Finds traffic of a day or more of which far less could be evaluated than before."""
        for time_ms in self.times_ms[:-1]:
            mark = self.by_time[time_ms]
            expected = (sampled - mark.sampled) * mark.evaluated / max(mark.sampled, 1)
            if expected >= _FEWEST_EXPECTED and evaluated - mark.evaluated < min(expected / 10, _ENOUGH_EVIDENCE):
                reason = (
                    f"The evidence is stale. Since {rfc3339(time_ms)[:10]} or before, few or no impressions have a"
                    " propensity and candidates. Log both again."
                )
                return Finding(STALE_VERDICT, reason, is_proven=True)
        return None


def no_recent_evidence(whole: Paired, week: Paired, impressions: int) -> Finding | None:
    """Finds that a week's traffic has given no evidence on a comparison. `impressions` is the traffic of that week."""
    if week.n or not whole.n or impressions < _FEWEST_EXPECTED / 5:
        return None
    reason = "None of the last week's impressions could judge it. Check their propensities, candidates and rewards."
    return Finding(STALE_VERDICT, reason, is_proven=True)


class BeforeAndSince(NamedTuple):
    """The evidence on one comparison, before and after a mark."""

    before: Paired
    recent: Paired
    since_ms: int
    is_week: bool

    def failure(self, claim: Claim, alpha: float) -> Finding | None:
        """Finds a lift that was above its limit, and is now surely below. `alpha` is that of its interval."""
        if not self._has_both:
            return None
        earlier, later = self.leads(claim)
        if earlier.z <= 0 or later.z > -CONFIRMING_Z or _verdict(self.recent, claim.limit, alpha) != "worse":
            return None
        reason = f"{self._lately(claim)}, which surely fails. Find what changed. A new name would judge it afresh."
        return Finding(STALE_VERDICT, reason, is_proven=_verdict(self.before, claim.limit, alpha) == "better")

    def doubt(self, claim: Claim) -> Finding | None:
        """Finds a lift that has moved against a claim, and no longer bears it out."""
        if self.fall_z(claim) <= (_CHANGED_Z if self.is_week else _CHANGED_LATELY_Z):
            return None
        _, later = self.leads(claim)
        # A policy that has got better is no fault, so its rejection is held back only once it seems to pass.
        if later.z >= claim.sign * CONFIRMING_Z:
            return None
        change = "worse" if claim.sign > 0 else "better"
        reason = f"{self._lately(claim)}, which is {change} than before. More traffic will tell."
        return Finding(STALE_VERDICT, reason, is_proven=False)

    def fall_z(self, claim: Claim) -> float:
        """Returns by how many standard errors the claim's lead has fallen."""
        if not self._has_both:
            return 0.0
        earlier, later = self.leads(claim)
        return (earlier.mean - later.mean) / math.sqrt(later.variance * (1 / earlier.n + 1 / later.n) + 1e-20)

    @property
    def _has_both(self) -> bool:
        return self.before.has_estimate and self.recent.has_estimate

    def leads(self, claim: Claim) -> tuple[Mean, Mean]:
        """Returns by how much the claim holds, before and since.

        Both get the greater variance, since few rows show too little.
        """
        earlier = self.before.mean_of(claim.lead)
        later = self.recent.mean_of(claim.lead)
        variance = max(earlier.variance, later.variance)
        return earlier._replace(variance=variance), later._replace(variance=variance)

    def _lately(self, claim: Claim) -> str:
        lift = lift_text(self.recent.value - self.recent.reference, self.recent.reference)
        return f"Since {rfc3339(self.since_ms)[:10]} its lift on {claim.metric} is {lift}"


def _verdict(paired: Paired, limit: float, alpha: float) -> Verdict:
    lift = paired.lift(alpha)
    assert lift is not None
    return verdict_at(lift.lower, lift.upper, limit * lift.reference)
