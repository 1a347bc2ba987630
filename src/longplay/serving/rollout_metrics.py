"""A server's Prometheus metrics of the rollout in force. What its arms earn is among the workers' metrics."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from longplay.schemas.rollout import RolloutState
from longplay.serving.live_policy import LivePolicy


class RolloutMetrics(Collector):
    def __init__(self, serving: LivePolicy) -> None:
        self._serving = serving

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["policy", "control"]
        share = GaugeMetricFamily("longplay_rollout_share", "The share of users that get the policy.", labels=labels)
        step = GaugeMetricFamily("longplay_rollout_step", "How often its ramp has raised the share.", labels=labels)
        state = GaugeMetricFamily("longplay_rollout_state", "1 for the rollout's state.", labels=[*labels, "state"])
        if rollout := self._serving.rollout:
            names = [rollout.treatment.policy, rollout.split.control.policy]
            share.add_metric(names, rollout.share)
            step.add_metric(names, rollout.step)
            for each in get_args(RolloutState):
                state.add_metric([*names, each], each == rollout.state)
        yield from (share, step, state)
