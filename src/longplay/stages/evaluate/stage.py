"""Shadow evaluation: what each policy would have earned on each metric, which is better, and what has drifted."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from msgspec import structs

from longplay.bandit.learner import Learner
from longplay.bandit.policy import metric_model
from longplay.bandit.reward_model import Predictions
from longplay.config.plan import Plan
from longplay.features.offers import Offers
from longplay.monitor.missing_inputs import MissingInputs
from longplay.schemas.alerts import AlertKind
from longplay.schemas.columns import Floats
from longplay.schemas.monitor import MonitorRecord
from longplay.schemas.named_arrays import NamedArray
from longplay.schemas.packed import Examples, Progress
from longplay.schemas.summary import CellEstimates, Estimate, EstimateRecord, Logged, SummaryRecord
from longplay.schemas.times import NEVER_MS, period_end, rfc3339
from longplay.shadow.estimates.cells import MAX_REPORTED, CellSums
from longplay.shadow.estimates.estimators import estimate, too_little_evidence
from longplay.shadow.estimates.mixture_weights import MixtureWeights
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.estimates.sums import SumColumns, Sums, add_unweighted
from longplay.shadow.estimates.values import Values
from longplay.shadow.verdicts.checks.whole_log import LARGEST_ALLOWANCE, mean_weight_reason
from longplay.shadow.verdicts.evidence import ShadowEvidence
from longplay.shadow.verdicts.judge import Alphas, Judge
from longplay.shadow.verdicts.judges import Judges
from longplay.stages.evaluate.challengers import ChallengerEvaluator
from longplay.stages.evaluate.goal import GoalEvaluator
from longplay.stages.evaluate.input_doubts import InputDoubts
from longplay.stages.evaluate.rollouts import RolloutEvaluator
from longplay.stages.evaluate.scoring import ScoredExamples, earlier_means, metrics_of, observations_of, unevaluated
from longplay.stages.evaluate.state import EvaluateState, Period
from longplay.stages.processor import Output

_JUST_ADDED = "No impression has closed since this policy or metric was added or changed."


class EvaluateStage:
    """Adds examples to the evidence on one agent's policies, and reports estimates, verdicts and alerts."""

    def __init__(self, plan: Plan, agent: str, learner: Learner, missing: MissingInputs, state: EvaluateState) -> None:
        self._plan = plan
        self._agent = agent
        self._learner = learner
        self._missing = missing
        self._state = state
        policies = {name: learner.policies[name] for name in plan.learners[agent]}
        self._policies = policies
        self._settings = plan.settings.shadow
        self._metrics = plan.metrics
        # Every agent reads the same examples, so one is enough for what is not about a policy of its own.
        self._watches_traffic = agent == "learn"
        state.follow(plan, list(policies))
        state.changed_ms = {name: time_ms for name, time_ms in state.changed_ms.items() if name in policies}
        self.rebuilt: str | None = None
        self._alphas = Alphas.split(self._settings.alpha, plan.learners.values(), len(plan.metrics), plan.settings.goal)
        self._challengers = ChallengerEvaluator(policies, state)
        self.goal = GoalEvaluator(plan, policies, state, self._challengers, self._alphas.goal)
        self.doubts = InputDoubts(plan, state.served_drift)
        self.rollouts = RolloutEvaluator(plan, agent, state, self.doubts)

    def advance(self, time_ms: int, output: Output) -> int:
        """Closes the period and runs the checks, if due by `time_ms`. Returns when they may next be due."""
        return min(self._advance_period(time_ms, output), self._advance_checks(time_ms, output))

    def observe(self, examples: Examples, offers: Offers, output: Output) -> None:
        """Takes in examples that all lie before the time that `advance` returned. No policy has learned them yet."""
        state = self._state
        if not len(examples):
            return
        if state.period is None:
            end_ms = period_end(int(examples.time_ms[0]), self._settings.period)
            start_ms = max(end_ms - self._settings.period, state.closed_ms)
            state.period = Period(start_ms=start_ms, end_ms=end_ms, mixed=self._challengers.judged)
        state.check_alerts.observe(int(examples.time_ms[0]))
        metrics = metrics_of(examples, self._metrics)
        mixtures = None if examples.mixtures is None else MixtureWeights.of(examples.mixtures, list(self._policies))
        self._challengers.observe(examples, metrics, mixtures)
        add_unweighted(state.closed.array, metrics)
        if self._watches_traffic:
            candidates = examples.candidates(offers.set_sizes)
            state.traffic_drift.add(examples.listen_s, examples.cells)
            state.traffic_drift.add_uniform(examples.listen_s, examples.propensity, candidates)
            state.served.add(examples.policy, metrics, examples.is_later_slot)
        self.doubts.observe(examples)
        self.rollouts.observe(examples, metrics.T, output)
        self._gather_evidence(examples, offers, mixtures, state.period)

    def summary(self, progress: Progress, standing: list[AlertKind]) -> SummaryRecord:
        state = self._state
        judges = self._judges(ShadowEvidence.as_it_stands)
        evidence = judges.shadow.evidence
        for policy, by_metric in judges.estimates.items():
            for metric, each in by_metric.items():
                self._explain_absence(each, policy, metric, self._why_empty(progress))
        goal = self.goal.goal(judges, list(self._policies))
        return SummaryRecord(
            **structs.asdict(progress.counts),
            agent=self._agent,
            standing=standing,
            first_impression=rfc3339(progress.shown_ms[0]) if progress.shown_ms else None,
            last_impression=rfc3339(progress.shown_ms[1]) if progress.shown_ms else None,
            time=rfc3339(progress.until_ms) if progress.until_ms > NEVER_MS else None,
            listen_s=progress.listen_s,
            judged_share=evidence.evaluated / evidence.impressions if evidence.impressions else None,
            alpha=self._settings.alpha,
            means=self._means(state.closed),
            logged=self._means(evidence.logged),
            goal=goal,
            policies=judges.estimates,
            comparisons=judges.comparisons(),
            checks=judges.checks(self._plan.has_users) if self._policies else {},
            served=state.served.results(self._settings.alpha),
            cells={name: self._cell_estimates(sums) for name, sums in state.cells.items() if evidence.evaluated},
            segments=judges.segments(),
            slates=judges.slates(state.per_slot()),
            rollout=self.rollouts.report(),
            excluded=[each.public() for each in progress.excluded],
        )

    def open_period(self, progress: Progress) -> list[MonitorRecord]:
        """Returns the estimates of the period that is still open."""
        return self._period_records(progress.until_ms, final=False)

    def _advance_period(self, time_ms: int, output: Output) -> int:
        state = self._state
        period = state.period
        if period and period.end_ms <= time_ms:
            self._close_period(period, output)
        end_ms = period_end(time_ms, self._settings.period)
        if state.period is None:
            return end_ms
        state.period.end_ms = min(state.period.end_ms, end_ms)  # [shadow] period may have been shortened
        return state.period.end_ms

    def _close_period(self, period: Period, output: Output) -> None:
        """Reports the period's estimates, and looks for drift."""
        state = self._state
        output.monitor += self._period_records(period.end_ms, final=True)
        if period.values:
            output.alerts += state.value_drift.close_period(period.values.sums, period.end_ms)
        fitted = [name for name, grouping in self._plan.groupings.items() if grouping.method.overfits]
        output.alerts += state.traffic_drift.close_period(period.end_ms, fitted)
        state.served.close_period()
        self.doubts.close_period(period.end_ms)
        state.earlier_periods = state.per_slot()
        state.period = None
        state.closed_ms = period.end_ms

    def _advance_checks(self, time_ms: int, output: Output) -> int:
        alerts = self._state.check_alerts
        due_ms = alerts.due_ms
        if due_ms is not None and due_ms <= time_ms:
            for evidence in self._state.all_evidence:
                evidence.advance(due_ms)
            judges = self._judges(lambda evidence: evidence)
            output.alerts += alerts.check(judges.findings(), self._agent, due_ms)
            output.alerts += self._challengers.check(partial(self.goal.goal, judges), due_ms)
        return alerts.next_due_ms(time_ms)

    def _judges(self, read: Callable[[ShadowEvidence], ShadowEvidence]) -> Judges:
        def judge(evidence: ShadowEvidence) -> Judge:
            return Judge(read(evidence), self._plan.settings.goal, self._alphas, self._plan.min_propensity)

        mixtures = self._state.mixtures
        return Judges(judge(self._state.evidence), judge(mixtures.evidence) if mixtures else None, mixtures)

    def _gather_evidence(
        self, examples: Examples, offers: Offers, mixtures: MixtureWeights | None, period: Period
    ) -> None:
        """Adds the examples that can be evaluated, and the gaps that the others leave in their decisions."""
        evidence = self._state.evidence
        evaluable = examples.evaluable
        is_sampled = examples.dropped_candidates == 0
        evidence.impressions += len(examples)
        evidence.sampled += int(is_sampled.sum())
        if evaluable.all():
            evidence.add(self._evaluate(examples, offers, mixtures, period))
            return
        parts: list[Observations] = []
        if evaluable.any():
            own = examples.where(evaluable)
            own_mixtures = None if mixtures is None else mixtures.where(evaluable)
            parts.append(self._evaluate(own, Offers(own), own_mixtures, period))
        is_gap = is_sampled & ~evaluable & (examples.decision != 0)
        if is_gap.any():
            parts.append(unevaluated(examples.where(is_gap), evidence.comparisons))
        if parts:
            rows = np.concatenate([np.flatnonzero(evaluable), np.flatnonzero(is_gap)])
            evidence.add(Observations.concat(parts)[np.argsort(rows)])

    def _evaluate(
        self, examples: Examples, offers: Offers, mixtures: MixtureWeights | None, period: Period
    ) -> Observations:
        """Adds examples to all the sums of single slots, and returns their observations."""
        state = self._state
        evidence = state.evidence
        metrics = metrics_of(examples, self._metrics)
        earlier = SumColumns.of(state.evaluated.array)
        means = earlier_means(metrics, counts=earlier.n, totals=earlier.r)
        scored = self._scored(examples, offers, mixtures, means)
        rows = observations_of(scored, metrics, means, evidence.comparisons, self._settings.reward_models)
        add_unweighted(state.evaluated.array, metrics)
        evidence.evaluated += len(rows)
        evidence.limited += int(np.sum(~rows.is_counted))
        evidence.propensities.add(examples.propensity, np.diff(scored.offered.first))
        counted = self._challengers.as_served(rows, scored.mixtures, period.mixed)
        if examples.limited is not None:
            counted = structs.replace(counted, metrics=np.where(rows.is_counted[:, None], metrics, np.nan))
        period.values = period.values or Values.empty(evidence.policies, evidence.metrics)
        period.values.add(counted)
        for name, sums in state.cells.items():
            if name in examples.cells:
                sums.add(examples.cells[name], counted.weights, counted.metrics)
        self.goal.observe(scored)
        return rows

    def _scored(
        self, examples: Examples, offers: Offers, mixtures: MixtureWeights | None, means: Floats
    ) -> ScoredExamples:
        """Asks each policy for its probabilities, and each metric's model for its predictions."""
        predictions = Predictions.of_offers(offers, self._learner.key)
        offered = offers.offered
        probabilities = np.empty((len(self._policies), offered.first[-1]))
        for own, policy in zip(probabilities, self._policies.values(), strict=True):
            # A policy that cannot learn from these examples would be found worse for that alone, and lastingly.
            is_waiting = self._awaited(policy.definition.blend)
            own[:] = np.nan if is_waiting else policy.probabilities(predictions)
        predicted = {}
        for m, name in enumerate(self._metrics):
            model = self._learner.policies.get(metric_model(name))
            if model is None or name not in examples.rewards:
                continue
            if model.serving.weights:
                predicted[name] = np.ascontiguousarray(predictions.on_offer(model.serving.scores(predictions)))
            else:  # no snapshot has taken effect yet
                predicted[name] = means[:, m].repeat(np.diff(offered.first))
        return ScoredExamples(
            examples=examples,
            offered=offered,
            predictions=predictions,
            probabilities=probabilities,
            predicted=predicted,
            mixtures=mixtures,
        )

    def _awaited(self, rewards: Iterable[str]) -> list[str]:
        """Returns those of the rewards that the examples do not have yet."""
        return [name for name in rewards if name in self._missing.rewards]

    def _means(self, table: NamedArray) -> dict[str, Logged]:
        by_metric = {metric: Sums.of(table.at(metric=metric)) for metric in self._metrics}
        return {metric: Logged(int(sums.n), sums.logged) for metric, sums in by_metric.items()}

    def _explain_absence(self, found: Estimate, policy: str, metric: str, why_empty: str) -> None:
        """Gives an estimate that rests on nothing its reason."""
        if found.n:
            return
        found.reason = found.reason or why_empty
        if awaited := self._awaited([*self._policies[policy].definition.blend, metric]):
            found.reason = f"It waits for the reward {awaited[0]}. Restart the agent reward with these settings."

    def _cell_estimates(self, sums: CellSums) -> dict[str, dict[str, CellEstimates]]:
        most = MAX_REPORTED // (len(self._state.cells) * len(self._policies) * len(self._metrics))
        return {
            policy: {metric: sums.estimates(policy, metric, most) for metric in self._metrics}
            for policy in self._policies
        }

    def _period_records(self, time_ms: int, final: bool) -> list[MonitorRecord]:
        period = self._state.period
        if period is None or period.values is None:
            return []
        time = rfc3339(time_ms)
        start = rfc3339(period.start_ms)
        weight_bound = self._state.evidence.propensities.weight_bound(self._plan.min_propensity)
        mixed = {*period.mixed, *self._challengers.judged}
        records: list[MonitorRecord] = []
        for policy in self._policies:
            for metric in self._metrics:
                sums = period.values.of(policy, metric)
                reason = None
                if sums.n and policy in mixed:
                    reason = too_little_evidence(sums, is_served=True)
                elif sums.n:
                    reason = too_little_evidence(sums) or mean_weight_reason(
                        sums, LARGEST_ALLOWANCE, weight_at_lowest_propensity=1
                    )
                found = estimate(
                    sums, self._challengers.highest_weight(policy) or weight_bound, self._alphas.value, reason
                )
                self._explain_absence(found, policy, metric, _JUST_ADDED)
                records.append(
                    EstimateRecord(
                        **structs.asdict(found),
                        time=time,
                        period=start,
                        final=final,
                        rebuilt=self.rebuilt,
                        policy=policy,
                        metric=metric,
                        logged=sums.logged,
                    )
                )
        return records

    def _why_empty(self, progress: Progress) -> str:
        """Returns why an estimate has no impressions."""
        if self._state.evidence.evaluated:
            return _JUST_ADDED
        if not progress.counts.impressions:
            outside = " outside the excluded ranges" if progress.excluded else ""
            return f"No impression has closed{outside}. Each closes one window after it was shown."
        if self._settings.sample < 1:
            return "No impression in [shadow] sample has had a propensity and its candidates. Log both, or raise it."
        return "No impression has both a propensity and its candidates. Log both to judge policies."
