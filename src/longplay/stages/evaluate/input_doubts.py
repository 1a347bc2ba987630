"""This module says whether input may be lost.

A loss can hide the very users whom a new policy harms, so a ramp waits.
"""

import numpy as np

from longplay.config.plan import Plan
from longplay.schemas.alerts import AlertKind
from longplay.schemas.packed import Examples
from longplay.schemas.times import rfc3339
from longplay.shadow.drift.served import ServedDrift
from longplay.shadow.rollouts.experiment import Experiment

_STREAM_RATE = "its stream rate"
"""The name of the stream rate among the watched quantities. No reward can have this name."""


class InputDoubts:
    """Watches for signs of lost input: the alerts of `reward`, and a fall in what a rollout's control earns."""

    def __init__(self, plan: Plan, drift: ServedDrift) -> None:
        goal = plan.settings.goal
        goal_metrics = list(goal.limits) if goal else []
        # A reward by co-cluster moves with each regrouping, which says nothing of the input.
        self._metrics = [name for name in goal_metrics if plan.rewards[name].grouping is None]
        self._memory_ms = plan.settings.moments.half_life
        self._drift = drift
        self.losses: list[AlertKind] = []
        """The active alerts of the agent `reward` which say that events are being lost."""
        drift.keep_only([_STREAM_RATE, *self._metrics])

    def observe(self, examples: Examples) -> None:
        """Adds examples to the watched series. It does so with no goal too, since one may be added for a ramp."""
        values = {_STREAM_RATE: (examples.listen_s > 0).astype(float)}
        values |= {name: examples.rewards[name] for name in self._metrics if name in examples.rewards}
        if examples.limited is not None:
            values = {name: np.where(examples.limited, np.nan, column) for name, column in values.items()}
        self._drift.add(examples.policy, values)

    def close_period(self, time_ms: int) -> None:
        self._drift.close_period(time_ms, self._memory_ms)

    def about(self, experiment: Experiment) -> str | None:
        """Returns why the input of a rollout is in doubt, or None if it is not."""
        if self.losses:
            return f"the alert {self.losses[0]} is active. Mend what sends the events that the dead letters hold."
        control = experiment.logged.control
        for quantity, fall in self._drift.falls(control).items():
            if experiment.started_ms < fall.found_ms + self._memory_ms:
                return (
                    f"the control, {control}, fell on {quantity} from {fall.before:.3g} to {fall.after:.3g} at"
                    f" about {rfc3339(fall.since_ms)}. Check that every platform's stream ends still come. If the"
                    " fall is real, raise the share yourself with `longplay promote --share`."
                )
        return None
