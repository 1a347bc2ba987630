"""The goal in a learning agent: the weights of its tuned policies, and the verdicts on its policies."""

import math
from collections.abc import Mapping

import numpy as np

from longplay.bandit.policy import Policy
from longplay.bandit.snapshot import Blend
from longplay.config.plan import Plan
from longplay.schemas.columns import Floats
from longplay.schemas.goal import Goal, PolicyVerdict
from longplay.schemas.summary import LOGGED
from longplay.shadow.estimates.estimators import advises_a_challenger
from longplay.shadow.tuning.doubly_robust import LoggedChoices, earned, earned_by_blends
from longplay.shadow.tuning.own_traffic import ListsToFill
from longplay.shadow.tuning.tuner import Tuner
from longplay.shadow.verdicts.checks.assumptions import Assumptions
from longplay.shadow.verdicts.goal import GoalSettings, conclude
from longplay.shadow.verdicts.judge import Judge
from longplay.shadow.verdicts.judges import Judges
from longplay.shadow.verdicts.rules import hold_until_tuned
from longplay.stages.evaluate.challengers import ChallengerEvaluator
from longplay.stages.evaluate.scoring import ScoredExamples
from longplay.stages.evaluate.state import EvaluateState


class GoalEvaluator:
    """Tunes an agent's policies toward the goal, and judges them by it. With no goal it does nothing."""

    def __init__(
        self,
        plan: Plan,
        policies: Mapping[str, Policy],
        state: EvaluateState,
        challengers: ChallengerEvaluator,
        alpha: float,
    ) -> None:
        """`alpha` is that of each interval that the goal decides on."""
        self._state = state
        self._challengers = challengers
        self._plan = plan
        self._goal = plan.settings.goal
        self._policies = policies
        self._tuners: dict[str, Tuner] = {}
        for name, policy in policies.items():
            if self._goal and policy.definition.tuned:
                old = state.tuners.get(name)
                self._tuners[name] = Tuner(self._goal, policy.definition.blend, plan.proxies, old, alpha)
        state.tuners = {name: tuner.state for name, tuner in self._tuners.items()}

    def observe(self, scored: ScoredExamples) -> None:
        """Adds examples to the estimates of each tuned policy's blends.

        Tuning judges each slot by itself, and only proposes. Its choice is then judged as any policy is.
        """
        goal = self._goal
        examples = scored.examples
        if goal:
            self._challengers.observe_scored(scored, list(goal.limits))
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
                if snapshot.weights and (lists := self._lists_as_challenger(name, scored, models)):
                    tuner.add_own_traffic(blends, snapshot.weights, lists)

    def tune(self, policy: str, time_ms: int) -> Blend:
        """Chooses the weights of a tuned policy for its snapshot of that time."""
        assert self._goal
        mixtures = self._state.mixtures
        is_challenger = mixtures is not None and mixtures.compares(policy, self._goal.baseline)
        evidence = mixtures.evidence if mixtures and is_challenger else self._state.evidence
        evidence.count(evidence.open_slates.close(time_ms))
        tuner = self._tuners[policy]
        tuner.follow_verdict(policy, Assumptions(evidence, self._plan.min_propensity))
        return tuner.choose(time_ms, self._plan.settings.moments.half_life)

    def goal(self, judges: Judges, policies: list[str]) -> Goal | None:
        """Returns the verdict on each of these policies, and the answer that follows from those."""
        goal = self._goal
        if goal is None:
            return None
        verdicts = {name: self._verdict(goal, judges, name) for name in policies if name != goal.baseline}
        waiting = [name for name, each in verdicts.items() if each.verdict == "wait" and not each.reason]
        waits_in_shadow = any(judges.of(name, goal.baseline) is judges.shadow for name in waiting)
        note = self._note_on_bound(judges.shadow) if waits_in_shadow else None
        return conclude(goal, verdicts, self._plan.settings.shadow.alpha, note)

    def _lists_as_challenger(self, name: str, scored: ScoredExamples, predicted: Floats) -> ListsToFill | None:
        """Returns the shelves and slates of the decisions that a tuned policy shared with the baseline."""
        if scored.mixtures is None or self._goal is None:
            return None
        examples = scored.examples
        places = [place for place, each in enumerate(self._policies) if each in (name, self._goal.baseline)]
        counts = scored.mixtures.is_mixed[:, places].all(axis=1) & examples.counted
        slots = np.ones(len(examples), np.int64)
        if examples.slots is not None:  # a shelf counts with its first card
            slots = np.where(examples.slots > 0, examples.slots * (examples.position == 1), 1)
        if not counts.any():
            return None
        predictions = scored.predictions
        models = self._policies[name].serving.models
        scores = {reward: predictions.on_offer(predictions.of(model)) for reward, model in models.items()}
        return ListsToFill(first=scored.offered.first, slots=slots * counts, scores=scores, predicted=predicted)

    def _verdict(self, goal: GoalSettings, judges: Judges, name: str) -> PolicyVerdict:
        judge = judges.of(name, goal.baseline)
        verdict = judge.policy_verdict(name)
        verdict.blend = self._policies[name].definition.weights
        if tuner := self._tuners.get(name):
            verdict.tuning = tuner.report()
            if tuner.state.chosen:
                verdict.blend = tuner.state.chosen
            hold_until_tuned(goal, verdict)
        if judge is judges.shadow:
            verdict.advice = self._advice(goal, judge, name, verdict)
        else:
            verdict.challenger = self._challengers.report(name, list(goal.limits))
        return verdict

    def _advice(self, goal: GoalSettings, judge: Judge, name: str, verdict: PolicyVerdict) -> str | None:
        """Returns what to do about a verdict that is far off, because the log seldom shows what a policy would."""
        evidence = judge.evidence
        is_near = verdict.more_impressions is not None and verdict.more_impressions <= evidence.impressions
        if verdict.verdict != "wait" or verdict.held or is_near:
            return None
        for policy in name, goal.baseline:
            if policy == LOGGED or not judge.assumptions.lacks_overlap(policy):
                continue
            if policy in self._plan.settings.serve.challengers:
                return (
                    f"No impression has {policy} as a challenger yet. Servers with these settings serve it once it has"
                    ' a snapshot, and log the field "mixture".'
                )
            if advises_a_challenger(verdict.reason):
                return None
            return (
                f"The log seldom shows what {policy} would, so make it a challenger:"
                f" [serve] challengers = {{ {policy} = 0.1 }}."
            )
        return None

    def _note_on_bound(self, judge: Judge) -> str | None:
        """Returns a note on why the intervals are wide, if the bound on the weights is the cause."""
        bound = self._plan.min_propensity
        lowest = f"{judge.evidence.propensities.lowest:.3g}"
        slots = judge.evidence.slates.most_slots
        if slots > 1:
            return (
                f"Decisions of up to {slots} slots can have heavy weights, so the intervals are wide. Those of"
                " [serve] challengers are not."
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
