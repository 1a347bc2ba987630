"""Shadow evaluation: what each policy would have earned on each metric."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct, structs

from longplay.bandit.features import FeatureBatch
from longplay.bandit.policy import Policy
from longplay.schemas.monitor import MonitorRecord
from longplay.schemas.packed import Examples, Progress
from longplay.schemas.summary import EstimateRecord, Summary, SummaryRecord
from longplay.schemas.times import NEVER_MS, period_end, rfc3339
from longplay.shadow.estimators import WeightedSums
from longplay.stages.fold import Output
from longplay.stages.plan import Plan

SumsByPolicy = dict[str, dict[str, WeightedSums]]


class Period(Struct):
    start_ms: int
    end_ms: int
    sums: SumsByPolicy


class JudgeState(Struct):
    logged: dict[str, WeightedSums] = {}
    totals: SumsByPolicy = {}
    period: Period | None = None


class Judge:
    def __init__(self, plan: Plan, agent: str, policies: Mapping[str, Policy], state: JudgeState) -> None:
        self._plan, self._agent, self._policies, self._state = plan, agent, policies, state
        state.logged = {metric: state.logged.get(metric, WeightedSums()) for metric in plan.metrics}
        state.totals = self._sums(state.totals)
        if state.period:
            state.period.sums = self._sums(state.period.sums)

    def advance(self, time_ms: int, output: Output) -> int:
        """Close the period that is over by `time_ms`. Returns the next time at which one may be."""
        state = self._state
        if state.period and state.period.end_ms <= time_ms:
            output.monitor += self._period_records(state.period.end_ms, final=True)
            state.period = None
        return state.period.end_ms if state.period else period_end(time_ms, self._plan.settings.shadow.period)

    def observe(self, examples: Examples, batch: FeatureBatch, output: Output) -> None:
        """Take in examples that all lie before the time that `advance` returned. No policy has learned them yet."""
        state, judges, period_ms = self._state, examples.propensity > 0, self._plan.settings.shadow.period
        if not judges.any():
            return
        if state.period is None:
            end_ms = period_end(int(examples.time_ms[0]), period_ms)
            state.period = Period(end_ms - period_ms, end_ms, self._sums({}))
        if not judges.all():
            examples = examples.where(judges)
            batch = FeatureBatch.of(examples.features)
        shown = batch.first[:-1] + examples.chosen
        # Examples that were written before a reward was added do not have it.
        metrics = {name: examples.rewards[name] for name in self._plan.metrics if name in examples.rewards}
        for name, values in metrics.items():
            state.logged[name].add(np.ones(len(values)), values)
        for policy_name, policy in self._policies.items():
            weights = policy.probabilities(batch, examples.scores)[shown] / examples.propensity
            for name, values in metrics.items():
                state.totals[policy_name][name].add(weights, values)
                state.period.sums[policy_name][name].add(weights, values)

    def summary(self, progress: Progress) -> SummaryRecord:
        state = self._state
        return SummaryRecord(
            **structs.asdict(progress.counts),
            agent=self._agent,
            time=rfc3339(progress.until_ms) if progress.until_ms > NEVER_MS else None,
            listen_s=progress.listen_s,
            logged={metric: sums.logged() for metric, sums in state.logged.items()},
            policies={
                policy: {metric: sums.estimate(self._why_empty(metric, progress)) for metric, sums in by_metric.items()}
                for policy, by_metric in state.totals.items()
            },
        )

    def report(self, progress: Progress) -> list[MonitorRecord]:
        """The period that is still open, and the summary."""
        return [*self._period_records(progress.until_ms, final=False), self.summary(progress)]

    def _period_records(self, time_ms: int, final: bool) -> list[MonitorRecord]:
        period = self._state.period
        if period is None:
            return []
        return [
            EstimateRecord(
                **structs.asdict(sums.estimate(_JUST_ADDED)),
                time=rfc3339(time_ms),
                policy=policy,
                metric=metric,
                period=rfc3339(period.start_ms),
                final=final,
            )
            for policy, by_metric in period.sums.items()
            for metric, sums in by_metric.items()
        ]

    def _sums(self, old: SumsByPolicy) -> SumsByPolicy:
        return {
            policy: {metric: old.get(policy, {}).get(metric, WeightedSums()) for metric in self._plan.metrics}
            for policy in self._policies
        }

    def _why_empty(self, metric: str, progress: Progress) -> str:
        if self._state.logged[metric].logged().n:
            return _JUST_ADDED
        if not progress.counts.impressions:
            return "No impression has closed yet. Each closes one window after it was shown."
        return "No impression has both a propensity and its candidates. Log both to judge policies."


_JUST_ADDED = "No impression has closed since this policy was added."


def merge_summaries(records: Sequence[SummaryRecord]) -> Summary:
    """One summary with the policies of several agents. Its counts are those of the agent that is furthest behind."""
    behind = min(records, key=lambda record: record.impressions)
    fields = {name: getattr(behind, name) for name in Summary.__struct_fields__}
    fields["policies"] = {name: estimates for record in records for name, estimates in record.policies.items()}
    return Summary(**fields)
