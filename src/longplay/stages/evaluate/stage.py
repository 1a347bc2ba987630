"""Shadow evaluation: what each policy would have earned on each metric, which is better, and what has drifted."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np
from msgspec import structs

from longplay.bandit.learner import Learner
from longplay.bandit.reward_model import Predictions
from longplay.config.plan import Plan
from longplay.features.hashing import FeatureBatch
from longplay.monitor.missing_inputs import MissingInputs
from longplay.schemas.columns import Floats
from longplay.schemas.migrations import metric_model
from longplay.schemas.monitor import MonitorRecord
from longplay.schemas.packed import Examples, Progress
from longplay.schemas.results import AlertKind
from longplay.schemas.summary import CellEstimates, Estimate, EstimateRecord, Logged, SummaryRecord
from longplay.schemas.times import NEVER_MS, period_end, rfc3339
from longplay.shadow.cells import MAX_REPORTED, CellSums
from longplay.shadow.sums import Sums, add_modelled, add_weighted
from longplay.shadow.values import Values, WeightedBatch
from longplay.shadow.verdicts import split_alpha
from longplay.stages.evaluate.goal import GoalEvaluator
from longplay.stages.evaluate.rollouts import RolloutEvaluator
from longplay.stages.evaluate.state import EvaluateState, Period
from longplay.stages.processor import Output

_JUST_ADDED = "No impression has closed since this policy or metric was added."


class EvaluateStage:
    def __init__(self, plan: Plan, agent: str, learner: Learner, missing: MissingInputs, state: EvaluateState) -> None:
        self._plan, self._agent, self._learner, self._missing, self._state = plan, agent, learner, missing, state
        self._policies = policies = {name: learner.policies[name] for name in plan.learners[agent]}
        self._settings, self._metrics = plan.settings.shadow, plan.metrics
        # Every agent reads the same examples, so one is enough for what is not about a policy of its own.
        self._sees_to_traffic = agent == "learn"
        state.follow(plan, list(policies))
        self.rebuilt: str | None = None
        self.goal = GoalEvaluator(plan, policies, state)
        self.rollouts = RolloutEvaluator(plan, agent, state.experiments)
        self._value_alpha, self._lift_alpha = split_alpha(
            self._settings.alpha, plan.learners.values(), len(plan.metrics)
        )

    def advance(self, time_ms: int, output: Output) -> int:
        """Close the period that is over by `time_ms`. Returns the next time at which one may be."""
        state, period = self._state, self._state.period
        if period and period.end_ms <= time_ms:
            output.monitor += self._period_records(period.end_ms, final=True)
            if period.values:
                names = list(self._policies), self._metrics
                output.alerts += state.value_drift.close_period(period.values.sums, *names, period.end_ms)
            fitted = [name for name, grouping in self._plan.groupings.items() if grouping.method.overfits]
            output.alerts += state.traffic_drift.close_period(period.end_ms, fitted)
            state.served.close_period()
            self.goal.close_period(period.end_ms)
            state.period, state.closed_ms = None, period.end_ms
        end_ms = period_end(time_ms, self._settings.period)
        if state.period is None:
            return end_ms
        state.period.end_ms = min(state.period.end_ms, end_ms)  # [shadow] period may have been shortened
        return state.period.end_ms

    def observe(self, examples: Examples, batch: FeatureBatch, output: Output) -> None:
        """Take in examples that all lie before the time that `advance` returned. No policy has learned them yet."""
        state, evaluable = self._state, examples.evaluable
        if not len(examples):
            return
        if state.period is None:
            end_ms = period_end(int(examples.time_ms[0]), self._settings.period)
            state.period = Period(max(end_ms - self._settings.period, state.closed_ms), end_ms)
        state.impressions += len(examples)
        metrics = self._metrics_of(examples)
        _add_unweighted(state.closed, metrics)
        if self._sees_to_traffic:
            candidates = examples.candidates(np.diff(batch.first))
            state.traffic_drift.add(examples.listen_s, examples.cells)
            state.traffic_drift.add_uniform(examples.listen_s, examples.propensity, candidates)
            state.served.add(examples.policy, metrics)
        if examples.assignments is not None:
            self.rollouts.observe(examples, metrics, output)
        if not evaluable.any():
            return
        state.period.values = state.period.values or Values.empty(len(self._policies), len(self._metrics))
        if not evaluable.all():
            examples = examples.where(evaluable)
            batch = FeatureBatch.of(examples.features)
        self._evaluate(examples, Predictions(batch, self._learner.key, examples.named), state.period.values)

    def summary(self, progress: Progress, standing: list[AlertKind]) -> SummaryRecord:
        state, metrics = self._state, self._metrics
        rows = zip(self._policies, self._estimates(state.verdicts.values, self._why_empty(progress)), strict=True)
        estimates = {policy: dict(zip(metrics, row, strict=True)) for policy, row in rows}
        return SummaryRecord(
            **structs.asdict(progress.counts),
            agent=self._agent,
            standing=standing,
            time=rfc3339(progress.until_ms) if progress.until_ms > NEVER_MS else None,
            listen_s=progress.listen_s,
            judged_share=state.evaluated / state.impressions if state.impressions else None,
            alpha=self._settings.alpha,
            means=self._means(state.closed),
            logged=self._means(state.logged),
            goal=self.goal.goal(estimates),
            policies=estimates,
            comparisons=state.verdicts.comparisons(self._lift_alpha),
            served=state.served.results(metrics, self._settings.alpha),
            cells={name: self._cell_estimates(sums) for name, sums in state.cells.items() if state.evaluated},
            segments=self.goal.segments(),
            slates=state.slates.results(),
            rollout=self.rollouts.report(),
            excluded=[each.public() for each in progress.excluded],
        )

    def open_period(self, progress: Progress) -> list[MonitorRecord]:
        return self._period_records(progress.until_ms, final=False)

    def _evaluate(self, examples: Examples, predictions: Predictions, period: Values) -> None:
        state, size, batch = self._state, len(examples), predictions.batch
        # A policy that cannot learn from these examples would be found worse for that alone, and lastingly.
        evaluated = [not self._awaited(policy.definition.blend) for policy in self._policies.values()]
        probabilities = [
            policy.probabilities(predictions, examples.scores) if is_evaluated else np.full(len(batch.start), np.nan)
            for policy, is_evaluated in zip(self._policies.values(), evaluated, strict=True)
        ]
        predicted = self._predicted(examples, predictions)
        weighted = WeightedBatch.of(
            probabilities, batch.first, examples.chosen, examples.propensity, self._metrics_of(examples)
        )
        weights, metrics = weighted.weights, weighted.metrics
        state.evaluated += size
        _add_unweighted(state.logged, metrics)
        state.verdicts.add(weighted)
        period.add(weights, metrics)
        for name, sums in state.cells.items():
            if name in examples.cells:
                sums.add(examples.cells[name], weights, metrics)
        state.slates.add(examples.decision, examples.position, examples.time_ms, weights, metrics)
        self.goal.observe(examples, weighted, predictions, predicted)
        for name, model in predicted.items() if self._settings.reward_models else ():
            m = self._metrics.index(name)
            for p, own in compress(enumerate(probabilities), evaluated):
                for values in state.verdicts.values, period:
                    add_modelled(values.sums[p, m], own, batch.first, weighted.shown, weights[p], metrics[m], model)

    def _predicted(self, examples: Examples, predictions: Predictions) -> dict[str, Floats]:
        """By metric, what its model expects of every candidate. Until a snapshot takes effect, that is its mean."""
        predicted = {}
        for name, sums in zip(self._metrics, map(Sums._make, self._state.logged.tolist()), strict=True):
            model = self._learner.policies.get(metric_model(name))
            if model is None or name not in examples.rewards:
                continue
            if model.serving.weights:
                predicted[name] = np.ascontiguousarray(model.serving.scores(predictions))
            else:
                earlier = np.cumsum(np.append(sums.r, examples.rewards[name][:-1]))
                means = earlier / np.maximum(sums.n + np.arange(len(examples)), 1)
                predicted[name] = means.repeat(np.diff(predictions.batch.first))
        return predicted

    def _awaited(self, rewards: Iterable[str]) -> list[str]:
        return [name for name in rewards if name in self._missing.rewards]

    def _metrics_of(self, examples: Examples) -> Floats:
        # Examples that were written before a reward was added do not have it.
        metrics = np.empty((len(self._metrics), len(examples)))
        for m, name in enumerate(self._metrics):
            metrics[m] = examples.rewards.get(name, np.nan)
        return metrics

    def _means(self, table: Floats) -> dict[str, Logged]:
        rows = zip(self._metrics, map(Sums._make, table.tolist()), strict=True)
        return {metric: Logged(int(sums.n), sums.logged) for metric, sums in rows}

    def _estimates(self, values: Values, why_empty: str) -> list[list[Estimate]]:
        estimates = values.estimates(self._value_alpha, why_empty)
        for policy, row in zip(self._policies.values(), estimates, strict=True):
            for metric, estimate in zip(self._metrics, row, strict=True):
                awaited = self._awaited([*policy.definition.blend, metric])
                if awaited and not estimate.n:
                    estimate.reason = (
                        f"It waits for the reward {awaited[0]}. Restart the agent reward with these settings."
                    )
        return estimates

    def _cell_estimates(self, sums: CellSums) -> dict[str, dict[str, CellEstimates]]:
        most = MAX_REPORTED // (len(self._state.cells) * len(self._policies) * len(self._metrics))
        return {
            policy: {metric: sums.estimates(p, m, most) for m, metric in enumerate(self._metrics)}
            for p, policy in enumerate(self._policies)
        }

    def _period_records(self, time_ms: int, final: bool) -> list[MonitorRecord]:
        period = self._state.period
        if period is None or period.values is None:
            return []
        when: dict[str, Any] = {"time": rfc3339(time_ms), "period": rfc3339(period.start_ms), "final": final}
        when["rebuilt"] = self.rebuilt
        estimates, sums = self._estimates(period.values, _JUST_ADDED), period.values.sums.tolist()
        return [
            EstimateRecord(**structs.asdict(each), **when, policy=policy, metric=metric, logged=Sums(*own).logged)
            for policy, *rows in zip(self._policies, estimates, sums, strict=True)
            for metric, each, own in zip(self._metrics, *rows, strict=True)
        ]

    def _why_empty(self, progress: Progress) -> str:
        if self._state.evaluated:
            return _JUST_ADDED
        if not progress.counts.impressions:
            outside = " outside the excluded ranges" * bool(progress.excluded)
            return f"No impression has closed{outside}. Each closes one window after it was shown."
        if self._settings.sample < 1:
            return "No impression in [shadow] sample has had a propensity and its candidates. Log both, or raise it."
        return "No impression has both a propensity and its candidates. Log both to judge policies."


def _add_unweighted(table: Floats, metrics: Floats) -> None:
    size = metrics.shape[1]
    add_weighted(table[None, None], np.zeros(size, np.int64), np.ones((1, size)), metrics)
