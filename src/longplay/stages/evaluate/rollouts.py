"""This module follows the rollouts of an agent's policies, and decides when a ramp goes up or rolls back.

All that it knows of a rollout is what the impressions logged, so a replay decides as the first run did. Its decisions
name a promotion, and servers heed them only while that one is in force.
"""

import numpy as np

from longplay.config.plan import Plan
from longplay.monitor.rollout_alerts import (
    HarmfulRollout,
    evidence_of_harm,
    harm_alert,
    mismatch_alert,
    wrong_arm_alert,
)
from longplay.schemas.columns import Floats
from longplay.schemas.packed import Examples
from longplay.schemas.rollout import (
    Assignment,
    RampStep,
    Rollout,
    RolloutState,
    rollout_state,
)
from longplay.schemas.times import rfc3339
from longplay.shadow.rollouts.buckets import treated_buckets
from longplay.shadow.rollouts.experiment import ArmImpressions, Experiment, LookAlphas, StepSums
from longplay.shadow.rollouts.past import DAYS, REMEMBERED
from longplay.stages.evaluate.changed_arms import is_after_changes
from longplay.stages.evaluate.input_doubts import InputDoubts
from longplay.stages.evaluate.ramp_rules import RampRules
from longplay.stages.evaluate.state import EvaluateState
from longplay.stages.processor import Output


class RolloutEvaluator:
    """Compares the arms of each rollout that the examples name, and takes the steps of ramps."""

    def __init__(self, plan: Plan, agent: str, state: EvaluateState, doubts: InputDoubts) -> None:
        experiments = state.experiments
        self._state = state
        self._doubts = doubts
        self._settings = plan.settings
        self._metrics = plan.metrics
        self._policies = plan.learners[agent]
        self._hold_ms = plan.settings.rollout.hold
        self._experiments = experiments
        self._past = state.user_past
        self._goal_limits = plan.settings.goal.limits if plan.settings.goal else {}
        # The challengers' requests are served alike in both arms, so the arms show only the rest of a difference.
        differing = 1 - sum(plan.settings.serve.challengers.values())
        limits = self._goal_limits | plan.settings.rollout.limits
        self._limits = {name: differing * limit for name, limit in limits.items()}
        self._rules = RampRules(plan.settings, self._limits, doubts)
        self._now_ms: int | None = None
        self._past.follow(plan.metrics)
        for id, experiment in list(experiments.items()):
            step = experiment.step
            if experiment.logged.policy not in self._policies:
                del experiments[id]
            elif step.metrics != plan.metrics or not self._goal_limits.keys() <= step.earned().keys():
                experiment.step = StepSums.empty(plan.metrics, step.last_ms, experiment.exposed)

    def observe(self, examples: Examples, metrics: Floats, output: Output) -> None:
        """Adds examples to their users' past, and to their rollouts. `metrics` has a row for each metric."""
        if examples.user_hashes is None or not self._policies:
            return
        for rows in self._past.parts(examples):
            part = examples if rows == slice(0, len(examples)) else examples.where(rows)
            values = self._past.add(part, self._metrics, metrics[:, rows])
            self._add_to_rollouts(part, values, output)

    def _add_to_rollouts(self, examples: Examples, values: Floats, output: Output) -> None:
        """Adds each example's `values` to its rollout. Examples that lack one of the goal's metrics are ignored."""
        if (
            examples.assignments is None
            or examples.user_hashes is None
            or self._goal_limits.keys() - examples.rewards.keys()
        ):
            return
        codes = np.where(is_after_changes(examples, self._state.changed_ms), examples.assignments.codes, -1)
        logged = {place: examples.assignments.values[place] for place in dict.fromkeys(codes.tolist()) if place >= 0}
        treated = np.isin(codes, [place for place, each in logged.items() if each.arm == "treatment"])
        is_counted = examples.counted
        by_step: dict[tuple[str, int], list[int]] = {}
        for place, each in logged.items():
            if each.policy in self._policies:
                by_step.setdefault((each.id, each.step), []).append(place)
        for (id, step), own in by_step.items():  # in the order in which they first come
            later = [place for place, each in logged.items() if each.id == id and each.step > step]
            in_step = np.isin(codes, own) & ~np.maximum.accumulate(np.isin(codes, later))
            rows = np.flatnonzero(in_step & (is_counted | (values[DAYS] > 0)))
            if len(rows):
                impressions = ArmImpressions(
                    time_ms=examples.time_ms[rows],
                    user_hashes=examples.user_hashes[rows],
                    is_treated=treated[rows],
                    is_counted=is_counted[rows],
                    values=values[:, rows],
                )
                self._add(logged[own[0]], impressions, output)

    def stalled(self, time_ms: int) -> None:
        """Notes that impressions up to this time were skipped, because stream ends had stalled."""
        for experiment in self._experiments.values():
            experiment.stalled_ms = time_ms

    def ramp(self, now_ms: int | None) -> list[RampStep]:
        """Raises the shares that may go up. `now_ms` is the real time, where events are shown in real time."""
        self._now_ms = now_ms
        steps = []
        for experiment in self._experiments.values():
            if _state(experiment) == "ramping" and self._rules.obstacle(experiment, self._now_ms) is None:
                logged = experiment.logged
                share = self._rules.next_share(experiment)
                experiment.decided = RampStep(id=logged.id, step=logged.step + 1, share=share)
                steps.append(experiment.decided)
        return steps

    def report(self) -> Rollout | None:
        """Returns the latest promotion, as far as its impressions tell. A command may have ended it since."""
        if not self._experiments:
            return None
        experiment = max(self._experiments.values(), key=lambda each: each.started_ms)
        logged = experiment.logged
        decided = experiment.decided
        state = _state(experiment)
        latest = decided if decided and (decided.reason or decided.step > logged.step) else logged
        obstacle = self._rules.obstacle(experiment, self._now_ms) if state == "ramping" else None
        message = obstacle.message if obstacle else ""
        return Rollout(
            id=logged.id,
            policy=logged.policy,
            control=logged.control,
            share=latest.share,
            state=state,
            step=latest.step,
            waiting_for=obstacle.waiting_for if obstacle else None,
            message=decided.reason if decided and decided.reason else message,
            started=rfc3339(experiment.started_ms),
            rolled_back=rfc3339(decided.time_ms) if decided and decided.time_ms else None,
            look=experiment.look,
            metrics=experiment.metrics,
            per_user=experiment.per_user,
            per_bucket=experiment.per_bucket,
            harmed=experiment.harmed,
        )

    def harmful(self) -> list[HarmfulRollout]:
        return [
            HarmfulRollout(experiment.logged, evidence_of_harm(experiment, self._limits))
            for experiment in self._experiments.values()
            if experiment.harmed
        ]

    def _add(self, logged: Assignment, impressions: ArmImpressions, output: Output) -> None:
        """Adds impressions of one step to their experiment, and takes each look that falls due among them."""
        first_ms = int(impressions.time_ms[0])
        experiment = self._experiment(logged, first_ms)
        if logged.step < experiment.logged.step or _state(experiment) == "rolled_back":
            return
        if logged.step > experiment.logged.step:
            experiment.step = StepSums.empty(self._metrics, first_ms, experiment.exposed)
            experiment.logged = logged
        self._follow_doubt(experiment, first_ms)
        # With equal policies, any look of any step at any metric could roll back. They all share the one alpha.
        steps = len(self._settings.rollout.shares) - 1 if logged.ramp else 1
        alpha = self._settings.shadow.alpha
        # Only the last step asks for proof, and it needs that of every guardrail. So each may have all of the alpha.
        alphas = LookAlphas(interval=alpha / (steps * max(len(self._limits), 1)), proof=alpha)
        for _ in experiment.add(impressions, self._hold_ms):
            experiment.compare(alphas, self._past.before(logged.salt))
            self._judge(experiment, output)
            if _state(experiment) == "rolled_back":
                break

    def _follow_doubt(self, experiment: Experiment, time_ms: int) -> None:
        """Starts a step again once a doubt is over.

        What was measured in doubt may roll a ramp back, but never takes it up.
        """
        if _state(experiment) != "ramping":
            return
        if self._doubts.about(experiment):
            experiment.step.in_doubt = True
        elif experiment.step.in_doubt:
            experiment.start_step_again(time_ms)

    def _experiment(self, logged: Assignment, time_ms: int) -> Experiment:
        """Returns the experiment of a promotion. A new one replaces the stalest, if there is no room."""
        experiments = self._experiments
        if logged.id not in experiments:
            exposed = [each.exposed for each in experiments.values() if each.logged.salt == logged.salt]
            if logged.step:  # its earlier steps are not known
                exposed.append(treated_buckets(logged.share))
            if len(experiments) >= REMEMBERED:
                del experiments[min(experiments, key=lambda id: experiments[id].step.last_ms)]
            step = StepSums.empty(self._metrics, time_ms, max(exposed, default=0))
            experiments[logged.id] = Experiment(logged=logged, started_ms=time_ms, step=step)
        return experiments[logged.id]

    def _judge(self, experiment: Experiment, output: Output) -> None:
        """Raises the alerts that a look calls for, and rolls a harmful ramp back."""
        logged = experiment.logged
        was_harmed = bool(experiment.harmed)
        if experiment.step.wrong_arms and not experiment.step.alerted:
            experiment.step.alerted = True
            output.alerts.append(wrong_arm_alert(experiment))
        # Wrong arms are left out, which upsets the shares too. Their own alert names that cause.
        if experiment.has_mismatch and not (experiment.step.mismatch_alerted or experiment.step.has_wrong_arms):
            experiment.step.mismatch_alerted = True
            output.alerts.append(mismatch_alert(experiment))
        experiment.harmed = []
        for name, limit in self._limits.items():
            upper = experiment.comparisons[name].upper
            if upper is not None and upper < limit:
                experiment.harmed.append(name)
        if not experiment.harmed or (was_harmed and not logged.ramp):
            return
        evidence = evidence_of_harm(experiment, self._limits)
        output.alerts.append(harm_alert(logged, evidence, experiment.step.last_ms))
        if logged.ramp:
            closed_ms = experiment.step.last_ms + self._settings.join.window
            experiment.decided = RampStep(id=logged.id, step=logged.step, share=0.0, reason=evidence, time_ms=closed_ms)
            output.ramp_steps.append(experiment.decided)


def _state(experiment: Experiment) -> RolloutState:
    return rollout_state(experiment.share, experiment.logged.ramp)
