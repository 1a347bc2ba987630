"""The goal in a learning agent: the weights of its tuned policies, and the verdicts on its policies."""

import math
from collections.abc import Mapping

import numpy as np

from longplay.bandit.policy import Policy
from longplay.bandit.snapshot import Blend
from longplay.config.plan import Plan
from longplay.schemas.goal import Goal, PolicyVerdict
from longplay.schemas.summary import LOGGED
from longplay.shadow.tuning.doubly_robust import LoggedChoices, earned, earned_by_blends
from longplay.shadow.tuning.tuner import Tuner
from longplay.shadow.verdicts.goal import conclude
from longplay.shadow.verdicts.judge import Judge
from longplay.stages.evaluate.scoring import ScoredExamples
from longplay.stages.evaluate.state import EvaluateState


class GoalEvaluator:
    """Tunes an agent's policies toward the goal, and judges them by it. With no goal it does nothing."""

    def __init__(self, plan: Plan, policies: Mapping[str, Policy], state: EvaluateState) -> None:
        self._plan = plan
        self._goal = plan.settings.goal
        self._policies = policies
        self._tuners: dict[str, Tuner] = {}
        for name, policy in policies.items():
            if self._goal and policy.definition.tuned:
                self._tuners[name] = Tuner(self._goal, policy.definition.blend, plan.proxies, state.tuners.get(name))
        state.tuners = {name: tuner.state for name, tuner in self._tuners.items()}

    def observe(self, scored: ScoredExamples) -> None:
        """Adds examples to the estimates of each tuned policy's blends.

        Tuning judges each slot by itself, and only proposes. Its choice is then judged as any policy is.
        """
        goal = self._goal
        examples = scored.examples
        if not (goal and self._tuners and scored.predicted.keys() >= goal.limits.keys()):
            return
        metrics = np.where(examples.counted, [examples.rewards[name] for name in goal.limits], np.nan)
        models = np.array([scored.predicted[name] for name in goal.limits])
        logged = LoggedChoices(
            first=scored.offered.first,
            shown=scored.offered.shown,
            propensity=scored.propensity,
            metrics=metrics,
            predicted=models,
        )
        baseline = metrics
        if goal.baseline != LOGGED:
            by_policy = dict(zip(self._policies, scored.probabilities, strict=True))
            baseline = earned(by_policy[goal.baseline], logged)
        for name, tuner in self._tuners.items():
            tuner.add_rewards(examples.rewards)
            snapshot = self._policies[name].serving
            if blends := tuner.blends(snapshot.models.keys()):
                values = earned_by_blends(snapshot, list(blends.values()), scored.predictions, logged)
                tuner.add(zip(blends, values, strict=True), baseline)

    def tune(self, policy: str, time_ms: int) -> Blend:
        """Chooses the weights of a tuned policy for its snapshot of that time."""
        return self._tuners[policy].choose(time_ms, self._plan.settings.moments.half_life)

    def goal(self, judge: Judge) -> Goal | None:
        """Returns the verdict on each policy, and the answer that follows from those."""
        goal = self._goal
        if goal is None:
            return None
        verdicts = {name: self._verdict(judge, name) for name in self._policies if name != goal.baseline}
        waiting = any(each.verdict == "wait" and not each.reason for each in verdicts.values())
        note = self._note_on_bound(judge) if waiting else None
        return conclude(goal, verdicts, self._plan.settings.shadow.alpha, note)

    def _verdict(self, judge: Judge, name: str) -> PolicyVerdict:
        verdict = judge.policy_verdict(name)
        verdict.blend = self._policies[name].definition.weights
        if tuner := self._tuners.get(name):
            verdict.tuning = tuner.report()
            if tuner.state.chosen:
                verdict.blend = tuner.state.chosen
        return verdict

    def _note_on_bound(self, judge: Judge) -> str | None:
        """Returns a note on why the intervals are wide, if the bound on the weights is the cause."""
        bound = self._plan.min_propensity
        lowest = f"{judge.evidence.propensities.lowest:.3g}"
        slots = judge.evidence.slates.most_slots
        if slots > 1:
            return (
                f"Decisions of up to {slots} slots can have heavy weights, so the intervals are wide. If most have one"
                " slot, give those a namespace of their own."
            )
        if judge.assumptions.weight_bound < math.inf:
            return None
        if bound is not None:
            return f"A propensity of {lowest} is below [shadow] min_propensity, so the intervals are wider. Lower that."
        if judge.evidence.comparisons.baseline == LOGGED:
            return None
        return (
            "Verdicts on a rare goal come much sooner with [shadow] min_propensity: the lowest probability that the"
            f" logging policy can give any candidate. The lowest that was logged is {lowest}."
        )
