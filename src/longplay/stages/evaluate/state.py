"""All that shadow evaluation remembers, and how that follows a change of the settings."""

from collections.abc import Collection, Sequence

from msgspec import Struct, field

from longplay.config.plan import Plan
from longplay.schemas.named_arrays import Label, NamedArray, named_arrays_in
from longplay.schemas.summary import LOGGED
from longplay.schemas.times import NEVER_MS
from longplay.shadow.drift.served import ServedDrift
from longplay.shadow.drift.traffic import Blocks, TrafficDrift, ValueDrift
from longplay.shadow.estimates.cells import MAX_TABLES, CellSums
from longplay.shadow.estimates.segments import SegmentSums
from longplay.shadow.estimates.served import ServedResults, most_served_policies
from longplay.shadow.estimates.sums import no_sums
from longplay.shadow.estimates.values import Values
from longplay.shadow.rollouts.experiment import Experiment
from longplay.shadow.rollouts.past import UserPast
from longplay.shadow.tuning.tuner import TunerState
from longplay.shadow.verdicts.challengers import MixtureEvidence
from longplay.shadow.verdicts.checks.alerts import CheckAlerts
from longplay.shadow.verdicts.comparisons import compared_pairs
from longplay.shadow.verdicts.evidence import ShadowEvidence


class Period(Struct):
    """One `[shadow] period`, which is still open."""

    start_ms: int
    end_ms: int
    values: Values | None = None
    """The sums of its single slots, or None until an impression can be evaluated."""
    mixed: list[str] = []
    """The policies that were judged on their own share of the traffic when it began."""


class EvaluateState(Struct):
    """The state of the evaluate stage. `follow` relabels every `NamedArray` in it, wherever that is held."""

    evidence: ShadowEvidence = field(default_factory=lambda: ShadowEvidence.empty([], []))
    mixtures: MixtureEvidence | None = None
    """The evidence on challengers, or None while there are none."""
    rejected_challengers: list[str] = []
    """Those that have raised their alert, and are still served."""
    check_alerts: CheckAlerts = field(default_factory=CheckAlerts)
    evaluated: NamedArray = field(default_factory=lambda: no_sums(metric=[]), name="logged")
    """The sums of the impressions that were evaluated, by metric."""
    closed: NamedArray = field(default_factory=lambda: no_sums(metric=[]))
    """The sums of all impressions, by metric."""
    period: Period | None = None
    closed_ms: int = NEVER_MS
    """Where the last period ended. The next starts no earlier, even if [shadow] period has been lengthened."""
    earlier_periods: Values = field(default_factory=lambda: Values.empty([], []))
    """The sums of single slots in all the periods that have closed."""
    cells: dict[str, CellSums] = {}
    """The sums by co-cluster, for each grouping."""
    served: ServedResults = field(default_factory=ServedResults)
    tuners: dict[str, TunerState] = {}
    """The state of each tuned policy's search."""
    experiments: dict[str, Experiment] = {}
    """The comparison of each recent rollout's arms, by the id of its promotion."""
    user_past: UserPast = field(default_factory=UserPast)
    served_drift: ServedDrift = field(default_factory=ServedDrift)
    value_drift: ValueDrift = field(default_factory=ValueDrift, name="value_watch")
    traffic_drift: TrafficDrift = field(default_factory=lambda: TrafficDrift(Blocks.empty(1, 1)), name="traffic_watch")
    changed_ms: dict[str, int] = {}
    """The time from which servers have had each policy's last change of exploration."""

    @property
    def all_evidence(self) -> list[ShadowEvidence]:
        return [self.evidence, self.mixtures.evidence] if self.mixtures else [self.evidence]

    def follow(self, plan: Plan, policies: list[str]) -> None:
        """Keeps what the settings still name, and starts the rest afresh. `policies` are those of this agent."""
        goal = plan.settings.goal
        metrics = plan.metrics
        baseline = goal.baseline if goal and goal.baseline in policies else LOGGED
        features = plan.segments if policies else []
        shapes = {name: grouping.method.shape for name, grouping in plan.groupings.items()}
        # Tuned toward another goal it is another policy, for which its old weights cannot vouch.
        target = (goal.limits, goal.baseline) if goal else None
        retuned = {name for name, tuner in self.tuners.items() if (tuner.limits, tuner.baseline) != target}

        # 1. Count the decisions that wait for more slots, if their columns are about to mean something else.
        for evidence in self.all_evidence:
            comparisons = evidence.comparisons
            if (
                retuned
                or comparisons.policies != policies
                or comparisons.metrics != metrics
                or comparisons.baseline != baseline
                or list(comparisons.segments) != list(features)
            ):
                evidence.count(evidence.open_slates.close())

        # 2. Add and drop whole tables and series. A segment's sums are of lifts over one baseline.
        for evidence in self.all_evidence:
            comparisons = evidence.comparisons
            kept = comparisons.segments if comparisons.baseline == baseline else {}
            comparisons.segments = {name: kept.get(name) or SegmentSums.empty(policies, metrics) for name in features}
            comparisons.baseline = baseline
            comparisons.policies = policies
        if self.mixtures:
            self.mixtures.keep_only(policies)
        self.rejected_challengers = [name for name in self.rejected_challengers if name in policies]
        self._keep_cells(shapes, policies, metrics)
        self.value_drift.keep_only(policies, metrics)
        self.traffic_drift.keep_only(shapes)

        # 3. Give every table its new labels.
        pairs = compared_pairs(policies, len(metrics), baseline)
        labels: dict[str, Sequence[Label]] = {
            "policy": policies,
            "compared_policy": policies,
            "pair": pairs,
            "metric": metrics,
            "served_policy": self.served.policies[: most_served_policies(len(metrics))],
        }
        afresh: dict[str, Collection[Label]] = {
            "compared_policy": retuned,
            "pair": {pair for pair in pairs if retuned.intersection(pair)},
        }
        for table in named_arrays_in(self):
            table.follow(labels, afresh)

    def start_again(self, plan: Plan, policies: list[str], served_from_ms: int) -> None:
        """Drops the evidence on policies whose exploration has changed. `follow` then adds them as it adds new ones."""
        self.follow(plan, [name for name in self.evidence.policies if name not in policies])
        self.changed_ms |= dict.fromkeys(policies, served_from_ms)
        for experiment in self.experiments.values():
            if {experiment.logged.policy, experiment.logged.control} & set(policies):
                experiment.start_step_again(served_from_ms)

    def per_slot(self) -> Values:
        """Returns the values of single slots, over all periods."""
        if self.period is None or self.period.values is None:
            return self.earlier_periods
        earlier = self.earlier_periods.sums
        return Values(earlier.with_array(earlier.array + self.period.values.sums.array))

    def _keep_cells(self, shapes: dict[str, tuple[int, int]], policies: list[str], metrics: list[str]) -> None:
        """Gives sums by co-cluster to as many groupings as fit. One with the same name and shape keeps its own."""
        estimates = len(policies) * len(metrics)
        room = MAX_TABLES // estimates if estimates else 0
        old = self.cells
        self.cells = {}
        for name, shape in list(shapes.items())[:room]:
            is_same = name in old and old[name].shape == shape
            self.cells[name] = old[name] if is_same else CellSums.empty(shape, policies, metrics)
