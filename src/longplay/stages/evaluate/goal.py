"""Evaluation against the goal's baseline: the verdicts, the segments, and the weights of tuned policies."""

from collections.abc import Mapping

import numpy as np

from longplay.bandit.policy import Policy
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Blend
from longplay.config.plan import Plan
from longplay.schemas.columns import Floats
from longplay.schemas.goal import Goal, PolicyVerdict, Segments
from longplay.schemas.packed import Examples
from longplay.schemas.summary import LOGGED, Estimate
from longplay.shadow.doubly_robust import LoggedChoices, earned, earned_by_blends
from longplay.shadow.goal import GoalSettings, conclude
from longplay.shadow.lifts import Lifts
from longplay.shadow.tuning import Tuner
from longplay.shadow.values import WeightedBatch
from longplay.stages.evaluate.state import EvaluateState

Estimates = Mapping[str, Mapping[str, Estimate]]
"""By policy and metric."""


class GoalEvaluator:
    """It does nothing where the settings have neither a goal nor segments."""

    def __init__(self, plan: Plan, policies: Mapping[str, Policy], state: EvaluateState) -> None:
        self._plan, self._goal, self._policies = plan, plan.settings.goal, policies
        self._lifts: Lifts | None = None
        self._tuners: dict[str, Tuner] = {}
        if policies and (self._goal or plan.segments):
            baseline = self._goal.baseline if self._goal else LOGGED
            self._lifts = Lifts.empty(baseline, list(policies), plan.metrics, plan.segments)
            if state.lifts:
                # Tuned toward another goal it is another policy, for which its old weights cannot vouch.
                limits = self._goal.limits if self._goal else None
                self._lifts.take_over(state.lifts, [name for name, old in state.tuners.items() if old.limits != limits])
        for name, policy in policies.items():
            if self._goal and policy.definition.tuned:
                self._tuners[name] = Tuner(self._goal, policy.definition.blend, plan.proxies, state.tuners.get(name))
        state.lifts, state.tuners = self._lifts, {name: tuner.state for name, tuner in self._tuners.items()}

    def observe(
        self, examples: Examples, weighted: WeightedBatch, predictions: Predictions, predicted: Mapping[str, Floats]
    ) -> None:
        """`predicted` is what the model of each metric expects of every candidate."""
        if self._lifts:
            self._lifts.add(weighted, examples.propensity, examples.segments)
        goal = self._goal
        if not (goal and self._tuners and predicted.keys() >= goal.limits.keys()):
            return
        metrics = np.array([examples.rewards[name] for name in goal.limits])
        models = np.array([predicted[name] for name in goal.limits])
        logged, baseline = LoggedChoices(weighted.first, weighted.shown, examples.propensity, metrics, models), metrics
        if goal.baseline != LOGGED:
            baseline = earned(weighted.probabilities[list(self._policies).index(goal.baseline)], logged)
        for name, tuner in self._tuners.items():
            tuner.add_rewards(examples.rewards)
            snapshot = self._policies[name].serving
            if blends := tuner.blends(snapshot.models.keys()):
                values = earned_by_blends(snapshot, list(blends.values()), predictions, logged)
                tuner.add(zip(blends, values, strict=True), baseline)

    def close_period(self, end_ms: int) -> None:
        if self._lifts:
            self._lifts.close_period(end_ms)

    def tune(self, policy: str, time_ms: int) -> Blend:
        return self._tuners[policy].choose(time_ms, self._plan.settings.moments.half_life)

    def segments(self) -> Segments:
        alpha = self._plan.settings.shadow.alpha
        return self._lifts.segment_estimates(alpha, self._plan.min_propensity) if self._lifts else {}

    def goal(self, estimates: Estimates) -> Goal | None:
        goal, lifts = self._goal, self._lifts
        if goal is None:
            return None
        names = [name for name in self._policies if name != goal.baseline]
        verdicts = {name: self._verdict(goal, lifts, name, estimates) for name in names} if lifts else {}
        waiting = any(each.verdict == "wait" and not each.reason for each in verdicts.values())
        note = self._about_bound(lifts) if lifts and waiting else None
        return conclude(goal, verdicts, self._plan.settings.shadow.alpha, note)

    def _verdict(self, goal: GoalSettings, lifts: Lifts, name: str, estimates: Estimates) -> PolicyVerdict:
        plan = self._plan
        # Any wrong interval of any policy, in any group, counts against the one alpha.
        alpha = plan.settings.shadow.alpha / (len(plan.policies.keys() - {goal.baseline}) * len(goal.limits))
        compared = [estimates[own] for own in (name, goal.baseline) if own != LOGGED]
        reason = next(
            filter(None, (by_metric[metric].reason for by_metric in compared for metric in goal.limits)), None
        )
        verdict = lifts.verdict(goal, name, self._weights(name), alpha, plan.min_propensity, reason)
        verdict.tuning = self._tuners[name].report() if name in self._tuners else None
        return verdict

    def _weights(self, name: str) -> Blend:
        chosen = self._tuners[name].state.chosen if name in self._tuners else {}
        return chosen or self._policies[name].definition.weights

    def _about_bound(self, lifts: Lifts) -> str | None:
        bound, lowest = self._plan.min_propensity, f"{lifts.lowest_propensity:.3g}"
        if lifts.max_weight(bound) is not None or (bound is None and lifts.baseline == LOGGED):
            return None
        if bound is not None:
            return f"A propensity of {lowest} is below [shadow] min_propensity, so the intervals are wider. Lower that."
        return (
            "Verdicts on a rare goal come much sooner with [shadow] min_propensity: the lowest probability that the"
            f" logging policy can give any candidate. The lowest that was logged is {lowest}."
        )
