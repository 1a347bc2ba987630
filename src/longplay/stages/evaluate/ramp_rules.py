"""This module says what keeps a ramp from its next step."""

from typing import NamedTuple

import numpy as np

from longplay.answer.numbers import percent
from longplay.config.settings import Settings
from longplay.monitor.rollout_alerts import (
    mismatch_text,
    wrong_arms_text,
)
from longplay.schemas.rollout import (
    FIRST_RESULTS,
    Wait,
)
from longplay.schemas.times import DAY_MS, HOUR_MS, Duration, rfc3339
from longplay.shadow.rollouts.experiment import EARLY_LOOKS, Experiment
from longplay.stages.evaluate.input_doubts import InputDoubts

_BEHIND_MS = 60_000
_DAYS_TO_COME_BACK = 7
"""Whether people come back is proved only over so many days or, if the hold is under a day, so many holds."""


class Obstacle(NamedTuple):
    """What keeps a ramp from its next step."""

    waiting_for: Wait
    message: str


class RampRules:
    """The conditions on which a ramp goes up. `limits` has the lowest lift of each metric, the goal's own first."""

    def __init__(self, settings: Settings, limits: dict[str, float], doubts: InputDoubts) -> None:
        self._settings = settings
        self._limits = limits
        self._doubts = doubts
        self._hold_ms = settings.rollout.hold
        self._first_look_ms = self._hold_ms >> EARLY_LOOKS

    def next_share(self, experiment: Experiment) -> float:
        return min(share for share in self._settings.rollout.shares if share > experiment.logged.share)

    def obstacle(self, experiment: Experiment, now_ms: int | None) -> Obstacle | None:
        """Returns the first thing that keeps a ramp from its next step, or None if it may go up.

        `now_ms` is the real time, where events are shown in real time.
        """
        if self._settings.goal is None:
            return Obstacle(
                "goal", "The workers' settings have no [goal], so nothing can be judged. Restart them with one."
            )
        return (
            self._late_results(experiment, now_ms)
            or self._faulty_input(experiment)
            or self._unfinished_hold(experiment)
            or self._unsure_results(experiment)
        )

    def _late_results(self, experiment: Experiment, now_ms: int | None) -> Obstacle | None:
        step = experiment.step
        join = self._settings.join
        if experiment.decided and experiment.decided.step > experiment.logged.step:
            return Obstacle("results", FIRST_RESULTS)
        if now_ms is not None and now_ms - join.window - join.grace - step.last_ms > _BEHIND_MS:
            return Obstacle(
                "behind",
                f"It waits for results: the last impression that it has seen was shown at {rfc3339(step.last_ms)}."
                " Traffic is thin or has stopped, stream ends have stalled, or the workers are behind.",
            )
        if step.last_ms - experiment.stalled_ms <= self._first_look_ms:
            return Obstacle("behind", "It waits for results: stream ends have just been stalled.")
        return None

    def _faulty_input(self, experiment: Experiment) -> Obstacle | None:
        logged = experiment.logged
        step = experiment.step
        if doubt := self._doubts.about(experiment):
            return Obstacle("input", f"It waits while the input is in doubt: {doubt}")
        if step.in_doubt:
            return Obstacle(
                "input", "The input was in doubt, so this step is measured again, from its next impression."
            )
        if step.has_wrong_arms:
            return Obstacle("arms", wrong_arms_text(experiment))
        if np.ptp(step.arm_last_ms) > self._first_look_ms:
            control_last_ms, treatment_last_ms = step.arm_last_ms
            silent = logged.control if control_last_ms < treatment_last_ms else logged.policy
            since = rfc3339(step.arm_last_ms.min())
            return Obstacle("results", f"It waits for results: {silent} has had no impression since {since}.")
        if step.looks and experiment.has_mismatch:
            return Obstacle("shares", mismatch_text(experiment))
        return None

    def _unfinished_hold(self, experiment: Experiment) -> Obstacle | None:
        if experiment.step.looks > EARLY_LOOKS:
            return None
        done = min(experiment.step.held_ms / self._hold_ms, 0.99)
        return Obstacle("hold", f"It waits for the hold of {self._hold_ms}, of which {done:.0%} has closed.")

    def _unsure_results(self, experiment: Experiment) -> Obstacle | None:
        """Returns what the last look leaves open. The step to all users needs proof that each guardrail holds."""
        logged = experiment.logged
        until_next_look_ms = experiment.next_look_ms(self._hold_ms) - experiment.step.held_ms
        more = f"The next look comes after {_roughly(until_next_look_ms)} of traffic."
        traffic = experiment.per_bucket["impressions"]
        if (traffic.upper or 0) < -1 / 2 or (traffic.lower or 0) > 1:
            lift = percent(traffic.relative)
            return Obstacle(
                "results",
                f"It waits for results: each user of {logged.policy} has {lift} impressions. Are some lost? {more}",
            )
        found = experiment.comparisons
        if missing := [name for name in self._limits if name not in found]:
            return Obstacle("results", f"It waits for results: the last look has no {missing[0]}. {more}")
        for name in self._limits:
            if not found[name].control.mean:
                return Obstacle("results", f"It waits for results: {logged.control} has earned no {name}. {more}")
        if self.next_share(experiment) < 1:
            return None
        if any(found[name].upper is None for name in self._limits):
            return Obstacle("results", f"The last step waits for enough users to give intervals. {more}")
        # A policy cannot keep a user from their first visit, so early looks understate what it does to later ones.
        needed_ms = _DAYS_TO_COME_BACK * min(self._hold_ms, DAY_MS)
        if self._settings.rollout.guardrails and experiment.last_look_ms(self._hold_ms) < needed_ms:
            return Obstacle(
                "guardrails",
                f"The last step waits for a look at {Duration(needed_ms)} or more of this step, to see whether people"
                f" come back. {more}",
            )
        _, *guardrails = self._limits
        lowers = {name: found[name].lower for name in guardrails}
        unsure = [name for name, lower in lowers.items() if lower is None or lower <= self._limits[name]]
        if unsure:
            return Obstacle(
                "guardrails", f"The last step waits for proof that the margin holds on {' and '.join(unsure)}. {more}"
            )
        return None


def _roughly(time_ms: int) -> Duration:
    """Rounds a time to whole hours, minutes or seconds, whichever is the largest unit that it reaches."""
    for unit_ms in HOUR_MS, 60_000:
        if time_ms >= unit_ms:
            return Duration(round(time_ms / unit_ms) * unit_ms)
    return Duration(max(round(time_ms / 1000), 1) * 1000)
