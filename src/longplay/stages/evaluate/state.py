"""All that shadow evaluation remembers, and how that follows a change of the settings."""

from msgspec import Struct, field

from longplay.config.plan import Plan
from longplay.schemas.columns import Floats
from longplay.schemas.summary import LOGGED
from longplay.schemas.times import NEVER_MS
from longplay.shadow.drift.served import ServedDrift
from longplay.shadow.drift.traffic import Blocks, TrafficDrift, ValueDrift
from longplay.shadow.estimates.cells import MAX_TABLES, CellSums
from longplay.shadow.estimates.served import ServedResults
from longplay.shadow.estimates.sums import copy_by_name, no_sums
from longplay.shadow.estimates.values import Values
from longplay.shadow.rollouts.experiment import Experiment
from longplay.shadow.tuning.tuner import TunerState
from longplay.shadow.verdicts.checks.alerts import CheckAlerts
from longplay.shadow.verdicts.comparisons import Comparisons
from longplay.shadow.verdicts.evidence import ShadowEvidence


class Period(Struct):
    start_ms: int
    end_ms: int
    values: Values | None = None
    """Of single slots. None until an impression can be evaluated."""


class EvaluateState(Struct):
    """Tables by policy or metric follow the names in `evidence`."""

    evidence: ShadowEvidence = field(default_factory=lambda: ShadowEvidence.empty([], []))
    check_alerts: CheckAlerts = field(default_factory=CheckAlerts)
    evaluated: Floats = field(default_factory=lambda: no_sums(0), name="logged")
    """By metric, the sums of the impressions that were evaluated."""
    closed: Floats = field(default_factory=lambda: no_sums(0))
    """The same of all impressions."""
    period: Period | None = None
    closed_ms: int = NEVER_MS
    """Where the last period ended. The next starts no earlier, even if [shadow] period has been lengthened."""
    earlier_periods: Values = field(default_factory=lambda: Values.empty(0, 0))
    cells: dict[str, CellSums] = {}
    served: ServedResults = field(default_factory=ServedResults)
    tuners: dict[str, TunerState] = {}
    """By tuned policy."""
    experiments: dict[str, Experiment] = {}
    """By the id of the promotion."""
    served_drift: ServedDrift = field(default_factory=ServedDrift)
    value_drift: ValueDrift = field(default_factory=lambda: ValueDrift.empty(0, 0), name="value_watch")
    traffic_drift: TrafficDrift = field(default_factory=lambda: TrafficDrift(Blocks.empty(1, 1)), name="traffic_watch")
    changed_ms: dict[str, int] = {}
    """By policy, from when servers have had its last change of exploration."""

    def follow(self, plan: Plan, names: list[str]) -> None:
        """Keep what the settings still name, and start the rest afresh."""
        policies = self.evidence.policies, names
        metrics = self.evidence.metrics, plan.metrics
        shapes = {name: each.method.shape for name, each in plan.groupings.items()}
        estimates = len(names) * len(plan.metrics)
        self._follow_goal(plan, names)
        self.evaluated = copy_by_name(self.evaluated, no_sums(len(plan.metrics)), metrics)
        stored_metrics = metrics[0][: len(self.closed)]  # release 0.1 stored no `closed`
        self.closed = copy_by_name(self.closed, no_sums(len(plan.metrics)), (stored_metrics, plan.metrics))
        self.earlier_periods = self.earlier_periods.renamed(policies, metrics)
        if self.period and self.period.values:
            self.period.values = self.period.values.renamed(policies, metrics)
        old = self.cells
        self.cells = {}
        for name in list(shapes)[: MAX_TABLES // estimates if estimates else 0]:
            self.cells[name] = CellSums.empty(*shapes[name], len(names), len(plan.metrics))
            if name in old:
                self.cells[name].take_over(old[name], policies, metrics)
        self.served.rename(metrics)
        self.value_drift.rename(policies, metrics)
        self.traffic_drift.rename(shapes)

    def start_again(self, plan: Plan, policies: list[str], served_from_ms: int) -> None:
        """Drops the evidence on policies whose exploration has changed. `follow` then adds them as it adds new ones."""
        self.follow(plan, [name for name in self.evidence.policies if name not in policies])
        self.changed_ms |= dict.fromkeys(policies, served_from_ms)
        for experiment in self.experiments.values():
            if {experiment.logged.policy, experiment.logged.control} & set(policies):
                experiment.start_step_again(served_from_ms)

    def per_slot(self) -> Values:
        """The values of single slots, over all periods."""
        if self.period is None or self.period.values is None:
            return self.earlier_periods
        return Values(self.earlier_periods.sums + self.period.values.sums)

    def _follow_goal(self, plan: Plan, names: list[str]) -> None:
        goal = plan.settings.goal
        baseline = goal.baseline if goal and goal.baseline in names else LOGGED
        # Tuned toward another goal it is another policy, for which its old weights cannot vouch.
        target = goal and (goal.limits, goal.baseline)
        afresh = [name for name, tuner in self.tuners.items() if (tuner.limits, tuner.baseline) != target]
        self.evidence.follow(Comparisons.empty(names, plan.metrics, baseline, plan.segments if names else []), afresh)
