"""The blends that a policy with `blend = "auto"` tries, and how it chooses among them.

They lie on paths that start at the baseline's blend, and add more and more of one other reward. The choice is
pessimistic (Bottou et al. 2013; Swaminathan and Joachims 2015), so it stays near the start while the evidence is thin.
"""

import math
from collections.abc import Collection, Mapping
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
_NO_BETTER = "It keeps its first weights, since no others surely do better within the guardrails."

_FINE = [2 ** (step / 2) for step in range(-10, 6)] + [math.inf]
_COARSE = [1 / 8, 1 / 2, 2, math.inf]
"""The shares of a path. At a share of 1, a rise of 1% in the added reward weighs as much as one in the start's."""
_BETWEEN = np.arange(1, 8) / 8
"""The points between two neighbours of a path that may be chosen too. Their estimates are interpolated."""
_GAIN_KEPT = 0.95
"""Of the best gain. The rest is given up for room: a policy at the edge of a margin can never be shown to keep it."""


class BlendStep(NamedTuple):
    """A blend on a path."""

    reward: str
    share: float
    guarded: bool = False
    """Whether the path starts with the guardrails' rewards mixed in."""


START = BlendStep("", 0.0)


class Estimated(NamedTuple):
    """By step and metric of the goal, as shares of the baseline's value. NaN where it is unknown."""

    mean: Floats
    error: Floats


class _Option(NamedTuple):
    """A step's pessimistic gain on the goal, and how far it stays within its tightest guardrail."""

    step: BlendStep
    gain: float
    room: float


class BlendSearch:
    """`blend` has all rewards that may be used, and the weights to start from. `proxies` predict the goal's metric."""

    def __init__(self, goal: GoalSettings, blend: Blend, proxies: Collection[str]) -> None:
        self._goal = goal
        self.start = {reward: weight for reward, weight in blend.items() if weight}
        self._guards = [name for name in goal.guardrails if name in blend and name not in self.start]
        self._paths = [
            [START, *(BlendStep(reward, share) for share in (_FINE if reward in (goal.metric, *proxies) else _COARSE))]
            for reward in blend
            if list(self.start) != [reward]
        ]
        if self._guards and goal.metric in blend:
            self._paths.append([BlendStep(goal.metric, share, guarded=True) for share in [0.0, *_FINE[:-1:2]]])
        self.steps = list(dict.fromkeys([START, *(step for path in self._paths for step in path)]))
        pairs = [pair for path in self._paths for pair in pairwise(path) if pair[1].share < math.inf]
        self._neighbours = np.array([list(map(self.steps.index, pair)) for pair in pairs], int).reshape(-1, 2)
        self._points = self.steps + [
            far._replace(share=float(near.share + part * (far.share - near.share)))
            for near, far in pairs
            for part in _BETWEEN
        ]

    def blend(self, step: BlendStep, means: Mapping[str, float]) -> Blend:
        """`means` has each reward's mean, if that is above 0. The blend is empty if it lacks one that is needed."""
        blend = dict(self.start)
        added = [(name, 1.0) for name in self._guards if step.guarded] + [(step.reward, step.share)] * bool(step.share)
        if added and not means.keys() >= {*blend, *dict(added)}:
            return {}
        if step.share == math.inf:
            return {step.reward: 1.0}
        for name, share in added:
            scale = sum(weight * means[own] for own, weight in self.start.items()) / means[name]
            blend[name] = float(f"{blend.get(name, 0) + share * scale:.3g}")
        return blend

    def choose(self, lifts: Estimated, gains: Estimated, means: Mapping[str, float]) -> Tuning:
        """`lifts` are over the baseline, and `gains` over the start."""
        best, estimates = (
            self._best(lifts, gains),
            dict(zip(self._points, self._interpolated(lifts.mean).round(4).tolist(), strict=True)),
        )

        def described(step: BlendStep) -> TriedBlend | None:
            blend = self.blend(step, means)
            own = estimates[step]
            known = blend and all(map(math.isfinite, own))
            return TriedBlend(blend, dict(zip(self._goal.limits, own, strict=True))) if known else None

        note = _NO_BETTER if best == START else None
        return Tuning(note, list(filter(None, map(described, self.steps))), described(best))

    def _best(self, lifts: Estimated, gains: Estimated) -> BlendStep:
        """Each estimate loses a standard error."""
        room = (lifts.mean - lifts.error)[:, 1:] + np.array(list(self._goal.guardrails.values()))
        figures = np.column_stack([(gains.mean - gains.error)[:, 0], room])
        figures = self._interpolated(figures)
        points = map(_Option, self._points, figures[:, 0].tolist(), figures[:, 1:].min(axis=1, initial=np.inf).tolist())
        allowed = [point for point in points if point.gain > 0 and point.room >= 0]
        if not allowed:
            return START
        enough = _GAIN_KEPT * max(point.gain for point in allowed)
        return max((point for point in allowed if point.gain >= enough), key=lambda p: (p.room, p.gain)).step

    def too_few_events(self) -> str:
        return f"It keeps its first weights until {self._goal.metric} has been seen about {FEWEST_EVENTS} times."

    def _interpolated(self, figures: Floats) -> Floats:
        """From a row for each step, one for each point that may be chosen."""
        near, far = (figures[each, None] for each in self._neighbours.T)
        return np.vstack([figures, *(near + _BETWEEN[:, None] * (far - near))])
