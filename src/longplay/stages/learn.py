"""The learn stage: score each example in shadow with the snapshot of its time, and only then learn from it."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct, structs

from longplay.bandit.features import FeatureBatch
from longplay.bandit.policy import Policy, PolicyState
from longplay.schemas.packed import Examples, Progress
from longplay.schemas.results import Counts, EstimateRecord, ListenTime, MonitorRecord, Summary, SummaryRecord
from longplay.schemas.times import NEVER_MS, period_end, rfc3339
from longplay.shadow.estimators import WeightedSums
from longplay.stages.fold import Output
from longplay.stages.plan import Definitions, Plan, check_definitions

SumsByPolicy = dict[str, dict[str, WeightedSums]]


class Period(Struct):
    start_ms: int
    end_ms: int
    sums: SumsByPolicy


class LearnState(Struct):
    definitions: Definitions
    progress: Progress
    examples: int = 0
    """The number of the next example. Those below it are repeats."""
    policies: dict[str, PolicyState] = {}
    logged: dict[str, WeightedSums] = {}
    totals: SumsByPolicy = {}
    period: Period | None = None


class LearnStage:
    """The fold over the `examples` log, for the policies of one agent. `key` signs pickled models."""

    def __init__(self, plan: Plan, agent: str, key: bytes, state: LearnState | None = None) -> None:
        definitions = plan.learn_definitions(agent)
        state = state or LearnState(definitions, Progress(-1, NEVER_MS, Counts(), ListenTime(None, None)))
        check_definitions(state.definitions, definitions)
        self._plan, self._agent, self.state = plan, agent, state
        self.policies = {
            name: Policy(name, plan.policies[name], plan.schedule, key, state.policies.get(name))
            for name in plan.learners[agent]
        }
        state.definitions = definitions
        state.logged = {metric: state.logged.get(metric, WeightedSums()) for metric in plan.metrics}
        state.totals = self._sums(state.totals)
        if state.period:
            state.period.sums = self._sums(state.period.sums)

    def step(self, offset: int, record: Examples) -> Iterator[Output]:
        state = self.state
        start = max(state.examples - record.first, 0)
        state.examples = max(state.examples, record.first + len(record))
        while start < len(record):
            time_ms = int(record.time_ms[start])
            yield from self._close_period(time_ms)
            period_end_ms = (
                state.period.end_ms if state.period else period_end(time_ms, self._plan.settings.shadow.period)
            )
            change_ms = min([period_end_ms, *(policy.advance(time_ms) for policy in self.policies.values())])
            stop = int(np.searchsorted(record.time_ms, change_ms))
            examples = record.rows(start, stop)
            batch = FeatureBatch.of(examples.features)
            self._judge(examples, batch, period_end_ms)
            self._learn(examples, batch, time_ms)
            start = stop
        if record.progress and record.progress.offset > state.progress.offset:
            state.progress = record.progress
            yield from self._close_period(record.progress.until_ms)
            for policy in self.policies.values():
                policy.advance(record.progress.until_ms)

    def save(self) -> LearnState:
        self.state.policies = {name: policy.save() for name, policy in self.policies.items()}
        return self.state

    def summary(self) -> SummaryRecord:
        state, progress = self.state, self.state.progress
        return SummaryRecord(
            **structs.asdict(progress.counts),
            agent=self._agent,
            time=rfc3339(progress.until_ms) if progress.until_ms > NEVER_MS else None,
            listen_s=progress.listen_s,
            logged={metric: sums.logged() for metric, sums in state.logged.items()},
            policies={
                policy: {metric: sums.estimate(self._why_empty(metric)) for metric, sums in by_metric.items()}
                for policy, by_metric in state.totals.items()
            },
        )

    def report(self) -> Output:
        """The summary, and the period that is still open."""
        return Output(monitor=[*self._period_records(final=False), self.summary()])

    def _judge(self, examples: Examples, batch: FeatureBatch, period_end_ms: int) -> None:
        state, judges = self.state, examples.propensity > 0
        if not judges.any():
            return
        if state.period is None:
            state.period = Period(period_end_ms - self._plan.settings.shadow.period, period_end_ms, self._sums({}))
        if not judges.all():
            batch = FeatureBatch.of(examples.features[judges])
        shown, propensity = batch.first[:-1] + examples.chosen[judges], examples.propensity[judges]
        # Examples that were written before a reward was added do not have it.
        metrics = {name: examples.rewards[name][judges] for name in self._plan.metrics if name in examples.rewards}
        for name, values in metrics.items():
            state.logged[name].add(np.ones(len(values)), values)
        for policy_name, policy in self.policies.items():
            weights = policy.probabilities(batch)[shown] / propensity
            for name, values in metrics.items():
                state.totals[policy_name][name].add(weights, values)
                state.period.sums[policy_name][name].add(weights, values)

    def _learn(self, examples: Examples, batch: FeatureBatch, time_ms: int) -> None:
        shown = batch.only(examples.chosen)
        for policy in self.policies.values():
            if policy.definition.reward in examples.rewards:
                policy.learn(shown, examples.rewards[policy.definition.reward], time_ms)

    def _close_period(self, time_ms: int) -> Iterator[Output]:
        if self.state.period and self.state.period.end_ms <= time_ms:
            records, self.state.period = self._period_records(final=True), None
            yield Output(monitor=records)

    def _period_records(self, final: bool) -> list[MonitorRecord]:
        period = self.state.period
        if period is None:
            return []
        start, time = rfc3339(period.start_ms), rfc3339(period.end_ms if final else self.state.progress.until_ms)
        return [
            EstimateRecord(
                **structs.asdict(sums.estimate(self._why_empty(metric))),
                time=time,
                policy=policy,
                metric=metric,
                period=start,
                final=final,
            )
            for policy, by_metric in period.sums.items()
            for metric, sums in by_metric.items()
        ]

    def _sums(self, old: SumsByPolicy) -> SumsByPolicy:
        return {
            policy: {metric: old.get(policy, {}).get(metric, WeightedSums()) for metric in self._plan.metrics}
            for policy in self.policies
        }

    def _why_empty(self, metric: str) -> str:
        if not self.state.examples:
            return "No impression has closed yet. Each closes one window after it was shown."
        if self.state.logged[metric].logged().n:
            return "No impression has closed since this policy was added."
        return "No impression has both a propensity and its candidates. Log both to judge policies."


def merge_summaries(records: Sequence[SummaryRecord]) -> Summary:
    """One summary with the policies of several agents. Its counts are those of the agent that is furthest behind."""
    behind = min(records, key=lambda record: record.impressions)
    fields = {name: getattr(behind, name) for name in Summary.__struct_fields__}
    fields["policies"] = {name: estimates for record in records for name, estimates in record.policies.items()}
    return Summary(**fields)
