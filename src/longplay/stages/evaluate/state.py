"""All that shadow evaluation remembers, and how that follows a change of the settings."""

import numpy as np
from msgspec import Struct, field

from longplay.config.plan import Plan
from longplay.schemas.columns import Floats
from longplay.schemas.times import NEVER_MS
from longplay.shadow.cells import MAX_TABLES, CellSums
from longplay.shadow.drift_alerts import Blocks, TrafficDrift, ValueDrift
from longplay.shadow.experiment import Experiment
from longplay.shadow.lifts import Lifts
from longplay.shadow.served import ServedResults
from longplay.shadow.slates import SlateSums
from longplay.shadow.sums import Sums, copy_by_name
from longplay.shadow.tuning import TunerState
from longplay.shadow.values import Values
from longplay.shadow.verdicts import Verdicts


class Period(Struct):
    start_ms: int
    end_ms: int
    values: Values | None = None
    """None until an impression can be evaluated."""


class EvaluateState(Struct):
    """Tables by policy or metric follow the names in `verdicts`."""

    impressions: int = 0
    evaluated: int = field(default=0, name="judged")
    verdicts: Verdicts = field(default_factory=lambda: Verdicts.empty([], []))
    logged: Floats = field(default_factory=lambda: np.zeros((0, len(Sums._fields))))
    """By metric, the sums of the impressions that were evaluated."""
    closed: Floats = field(default_factory=lambda: np.zeros((0, len(Sums._fields))))
    """The same of all impressions."""
    period: Period | None = None
    closed_ms: int = NEVER_MS
    """Where the last period ended. The next starts no earlier, even if [shadow] period has been lengthened."""
    cells: dict[str, CellSums] = {}
    served: ServedResults = field(default_factory=ServedResults)
    lifts: Lifts | None = None
    tuners: dict[str, TunerState] = {}
    """By tuned policy."""
    experiments: dict[str, Experiment] = {}
    """By the id of the promotion."""
    slates: SlateSums = field(default_factory=lambda: SlateSums.empty([], []))
    value_drift: ValueDrift = field(default_factory=lambda: ValueDrift.empty(0, 0), name="value_watch")
    traffic_drift: TrafficDrift = field(default_factory=lambda: TrafficDrift(Blocks.empty(1, 1)), name="traffic_watch")

    def follow(self, plan: Plan, names: list[str]) -> None:
        """Keep what the settings still name, and start the rest afresh."""
        policies, metrics = (self.verdicts.policies, names), (self.verdicts.metrics, plan.metrics)
        shapes = {name: each.method.shape for name, each in plan.groupings.items()}
        estimates = len(names) * len(plan.metrics)
        self.verdicts = self.verdicts.renamed(names, plan.metrics)
        self.logged, self.closed = (
            copy_by_name(old, np.zeros((len(plan.metrics), len(Sums._fields))), (metrics[0][: len(old)], metrics[1]))
            for old in (self.logged, self.closed)  # release 0.1 stored no `closed`
        )
        if self.period and self.period.values:
            self.period.values = self.period.values.renamed(policies, metrics)
        old, self.cells = self.cells, {}
        for name in list(shapes)[: MAX_TABLES // estimates if estimates else 0]:
            self.cells[name] = CellSums.empty(*shapes[name], len(names), len(plan.metrics))
            if name in old:
                self.cells[name].take_over(old[name], policies, metrics)
        self.slates = self.slates.renamed(names, plan.metrics)
        self.served.rename(metrics)
        self.value_drift.rename(policies, metrics)
        self.traffic_drift.rename(shapes)
