"""Ways to turn scores into an exact probability for every candidate."""

from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Floats, Ints
from longplay.schemas.settings import Positive, Share

_LARGEST = 1e100


class Choices(NamedTuple):
    """The candidates of many decisions, end to end. Each method gives one value for each candidate."""

    scores: Floats
    first: Ints
    """The number of each decision's first candidate, and at the end the number of candidates."""

    def size(self) -> Ints:
        """How many candidates its decision has."""
        sizes = np.diff(self.first)
        return np.repeat(sizes, sizes)

    def total(self, values: Floats) -> Floats:
        """The sum of `values` over its decision."""
        return np.repeat(np.add.reduceat(values, self.first[:-1]), np.diff(self.first))

    def gap(self) -> Floats:
        """How far its score is below the best of its decision."""
        best: Floats = np.maximum.reduceat(self.scores, self.first[:-1])
        return np.repeat(best, np.diff(self.first)) - self.scores

    def greedy(self) -> Floats:
        """1, shared equally among the best."""
        best = np.where(self.gap() == 0, 1.0, 0.0)
        return best / self.total(best)


class Exploration(Protocol):
    def __call__(self, choices: Choices) -> Floats: ...


class Uniform(Struct, frozen=True):
    def __call__(self, choices: Choices) -> Floats:
        return 1 / choices.size()


class EpsilonGreedy(Struct, frozen=True):
    """With chance ε any candidate, and otherwise the best.

    >>> EpsilonGreedy(0.2)(Choices(np.array([0.1, 0.7]), np.array([0, 2])))
    array([0.1, 0.9])
    """

    epsilon: Share = 0.1

    def __call__(self, choices: Choices) -> Floats:
        return self.epsilon / choices.size() + (1 - self.epsilon) * choices.greedy()


class SquareCB(Struct, frozen=True):
    """Each of K candidates gets 1 / (K + γ × its gap to the best), and the best take the rest (Foster and Rakhlin).

    >>> SquareCB(gamma=10)(Choices(np.array([0.5, 0.7]), np.array([0, 2])))
    array([0.25, 0.75])
    """

    gamma: Positive = 1000.0

    def __call__(self, choices: Choices) -> Floats:
        gap = choices.gap()
        others = np.where(gap > 0, 1 / (choices.size() + self.gamma * gap), 0.0)
        return others + (1 - choices.total(others)) * choices.greedy()


EXPLORATIONS: dict[str, type[Exploration]] = {
    "uniform": Uniform,
    "epsilon_greedy": EpsilonGreedy,
    "squarecb": SquareCB,
}


def probabilities(explore: Exploration, scores: Floats, first: Ints, floor: float) -> Floats:
    """Explore, then mix in enough of the uniform policy to give each candidate `floor`, or 1/K if that is less."""
    choices = Choices(np.clip(np.nan_to_num(scores, nan=-_LARGEST), -_LARGEST, _LARGEST), first)
    if not floor:
        return explore(choices)
    count = choices.size()
    least = np.minimum(floor, 1 / count)
    return least + np.maximum(1 - count * least, 0) * explore(choices)
