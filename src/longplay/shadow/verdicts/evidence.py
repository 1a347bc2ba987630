"""All that the verdicts rest on: sums over whole decisions, and what the checks of those need."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Self

from msgspec import Struct, field

from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.summary import LOGGED
from longplay.shadow.estimates.mixture_weights import MixtureBounds
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.propensities import LoggedPropensities
from longplay.shadow.estimates.slate_values import SlateValues
from longplay.shadow.estimates.slates import Decisions, OpenSlates
from longplay.shadow.estimates.sums import add_unweighted, no_sums
from longplay.shadow.estimates.values import Values
from longplay.shadow.verdicts.checks.fresh_draws import FreshDraws
from longplay.shadow.verdicts.checks.still_true import Mark, Marks
from longplay.shadow.verdicts.checks.whole_log import WholeLog
from longplay.shadow.verdicts.comparisons import Comparisons


class ShadowEvidence(Struct):
    """The sums of the policies of one learning agent. All its tables have the same policies and metrics."""

    comparisons: Comparisons
    values: Values
    logged: NamedArray
    """The sums of what really happened, by metric."""
    slates: SlateValues
    fresh_draws: FreshDraws
    whole_log: WholeLog
    marks: Marks
    propensities: LoggedPropensities = field(default_factory=LoggedPropensities)
    open_slates: OpenSlates = field(default_factory=OpenSlates)
    impressions: int = 0
    sampled: int = 0
    """How many of the impressions are in `[shadow] sample`."""
    evaluated: int = 0
    """How many of those have a propensity and candidates."""
    limited: int = 0
    """How many of those are left out, since their account is over the cap on one account's impressions."""
    mixture_bounds: MixtureBounds | None = None
    """It has these if its weights are those that the servers logged, and not those of shadow snapshots."""

    @classmethod
    def empty(
        cls, policies: list[str], metrics: list[str], baseline: str = LOGGED, segments: Sequence[str] = ()
    ) -> Self:
        comparisons = Comparisons.empty(policies, metrics, baseline, segments)
        return cls(
            comparisons=comparisons,
            values=Values.empty(policies, metrics),
            logged=no_sums(metric=metrics),
            slates=SlateValues.empty(policies, metrics),
            fresh_draws=FreshDraws.empty(policies),
            whole_log=WholeLog.empty(policies),
            marks=Marks.starting_with(Mark(tables=comparisons.tables.copy(), sampled=0, evaluated=0)),
        )

    @property
    def policies(self) -> list[str]:
        return self.comparisons.policies

    @property
    def metrics(self) -> list[str]:
        return self.comparisons.metrics

    def add(self, slots: Observations) -> None:
        """Takes in slots, and counts the decisions that they show to be complete."""
        self.count(self.open_slates.add(slots))

    def advance(self, time_ms: int) -> None:
        """Counts the decisions that are over, and sets the day's mark. All earlier impressions have been added."""
        self.count(self.open_slates.close(time_ms))
        if self.marks.is_due(time_ms):
            mark = Mark(tables=self.comparisons.tables.copy(), sampled=self.sampled, evaluated=self.evaluated)
            self.marks.add(time_ms, mark)

    def as_it_stands(self) -> "ShadowEvidence":
        """Returns the evidence, for reading only, with the decisions that may get more slots counted as they are."""
        if not self.open_slates.waiting:
            return self
        only_read = self.marks, self.open_slates.waiting
        closed = deepcopy(self, {id(each): each for each in only_read})
        closed.count(closed.open_slates.close())
        return closed

    def count(self, decisions: Decisions | None) -> None:
        """Adds whole decisions to every sum."""
        if decisions is None:
            return
        rows = decisions.observations
        self.values.add(rows)
        add_unweighted(self.logged.array, rows.metrics)
        self.comparisons.add(rows)
        self.slates.add(decisions)
        self.fresh_draws.add(rows.user_bucket, rows.weights)
        self.whole_log.add(decisions)
