"""The blends that a policy with `blend = "auto"` tries, and how it chooses among them.

They lie on paths that start at the baseline's blend, and add more and more of one other reward. The choice is
pessimistic (Bottou et al. 2013; Swaminathan and Joachims 2015), so it stays near the start while the evidence is thin.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from longplay.bandit.snapshot import Blend
from longplay.schemas.columns import Floats
from longplay.schemas.goal import TriedBlend, Tuning
from longplay.shadow.verdicts.goal import GoalSettings

MAX_REWARDS = 8
FEWEST_EVENTS = 30
"""How much of the goal's metric there must have been. With less, a standard error means little."""
_NO_BETTER = "It keeps its first weights, since the traffic could not yet prove better ones within the guardrails."

_FINE = [2 ** (step / 2) for step in range(-10, 6)] + [math.inf]
"""The shares of a path that adds the goal's metric, or a reward that predicts it."""
_COARSE = [1 / 8, 1 / 2, 2, math.inf]
"""The shares of any other path.

At a share of 1, a rise of 1% in the added reward weighs as much as one in the start's.
"""
_BETWEEN = np.arange(1, 8) / 8
"""The points between two neighbours of a path that may be chosen too. Their estimates are interpolated."""
_GAIN_KEPT = 0.95
"""The share of the best gain that is kept.

The rest is given up for room, since a policy at the edge of a margin can never be shown to keep it.
"""


class BlendStep(NamedTuple):
    """A blend on a path."""

    reward: str
    share: float
    guarded: bool = False
    """Whether the path starts with the guardrails' rewards mixed in."""


START = BlendStep("", 0.0)


class Estimated(NamedTuple):
    """Estimates by step and metric of the goal, as shares of the baseline's value. They are NaN where unknown."""

    mean: Floats
    error: Floats
    """How much is taken off each before a choice."""


class _Option(NamedTuple):
    """A step's pessimistic gain on the goal, and how far it stays within its tightest guardrail."""

    step: BlendStep
    gain: float
    room: float


class BlendSearch:
    """Lays out the paths of one policy, and chooses a point on them.

    `blend` has all rewards that may be used, and the weights to start from. `proxies` predict the goal's metric.
    """

    def __init__(self, goal: GoalSettings, blend: Blend, proxies: Collection[str]) -> None:
        self._goal = goal
        self.start = {reward: weight for reward, weight in blend.items() if weight}
        self._guards = [name for name in goal.guardrails if name in blend and name not in self.start]
        self.steps = [START]
        neighbours = []
        for path in self._paths(blend, proxies):
            self.steps += [step for step in path if step != START]
            neighbours += [(near, far) for near, far in pairwise(path) if far.share < math.inf]
        places = {step: place for place, step in enumerate(self.steps)}
        self._near = np.array([places[near] for near, _ in neighbours], int)
        self._far = np.array([places[far] for _, far in neighbours], int)
        self._points = list(self.steps)
        """The steps, and then the points between each two neighbours."""
        for near, far in neighbours:
            shares = near.share + _BETWEEN * (far.share - near.share)
            self._points += [far._replace(share=share) for share in shares.tolist()]

    def _paths(self, blend: Blend, proxies: Collection[str]) -> Iterator[list[BlendStep]]:
        """Yields a path for each reward that can be added, and one that starts with the guardrails mixed in."""
        metric = self._goal.metric
        for reward in blend:
            if list(self.start) != [reward]:
                shares = _FINE if reward == metric or reward in proxies else _COARSE
                yield [START, *(BlendStep(reward, share) for share in shares)]
        if self._guards and metric in blend:
            yield [BlendStep(metric, share, guarded=True) for share in [0.0, *_FINE[:-1:2]]]

    def blend(self, step: BlendStep, means: Mapping[str, float]) -> Blend:
        """Returns a step's weights.

        `means` has each reward's mean, if that is above 0. The blend is empty if it lacks one that is needed.
        """
        blend = dict(self.start)
        added = [(name, 1.0) for name in self._guards] if step.guarded else []
        if step.share:
            added.append((step.reward, step.share))
        if added and not means.keys() >= {*blend, *dict(added)}:
            return {}
        if step.share == math.inf:
            return {step.reward: 1.0}
        for name, share in added:
            scale = sum(weight * means[own] for own, weight in self.start.items()) / means[name]
            blend[name] = float(f"{blend.get(name, 0) + share * scale:.3g}")
        return blend

    def choose(self, lifts: Estimated, gains: Estimated, means: Mapping[str, float]) -> Tuning:
        """Returns the blends that were tried, and the best.

        `lifts` are over the baseline, and `gains` over the start.
        """
        best = self._best(lifts, gains)
        estimates = dict(zip(self._points, self._interpolated(lifts.mean).round(4).tolist(), strict=True))

        def described(step: BlendStep) -> TriedBlend | None:
            blend = self.blend(step, means)
            own = estimates[step]
            if not (blend and all(map(math.isfinite, own))):
                return None
            return TriedBlend(blend=blend, lifts=dict(zip(self._goal.limits, own, strict=True)))

        note = _NO_BETTER if best == START else None
        return Tuning(note=note, tried=list(filter(None, map(described, self.steps))), chosen=described(best))

    def _best(self, lifts: Estimated, gains: Estimated) -> BlendStep:
        """Returns the point with the most room among those near the best gain. Each estimate loses its error."""
        room = (lifts.mean - lifts.error)[:, 1:] + np.array(list(self._goal.guardrails.values()))
        figures = np.column_stack([(gains.mean - gains.error)[:, 0], room])
        figures = self._interpolated(figures)
        least_gains = figures[:, 0].tolist()
        least_rooms = figures[:, 1:].min(axis=1, initial=np.inf).tolist()
        allowed = [
            _Option(step=step, gain=gain, room=least_room)
            for step, gain, least_room in zip(self._points, least_gains, least_rooms, strict=True)
            if gain > 0 and least_room >= 0
        ]
        if not allowed:
            return START
        enough = _GAIN_KEPT * max(point.gain for point in allowed)
        return max((point for point in allowed if point.gain >= enough), key=lambda p: (p.room, p.gain)).step

    def too_few_events(self) -> str:
        return f"It keeps its first weights until {self._goal.metric} has been seen about {FEWEST_EVENTS} times."

    def _interpolated(self, figures: Floats) -> Floats:
        """Turns a row for each step into one for each point that may be chosen."""
        near = figures[self._near, None]
        far = figures[self._far, None]
        return np.vstack([figures, *(near + _BETWEEN[:, None] * (far - near))])
