"""Ways to turn what is known of some candidates into an exact probability for each."""

from typing import Annotated, ClassVar, get_args

import numpy as np
from msgspec import Meta, Struct

from longplay.bandit.choices import Choices, Need
from longplay.bandit.thompson import probability_of_being_best
from longplay.schemas.columns import Floats
from longplay.schemas.setting_types import Positive, Share

_Count = Annotated[int, Meta(ge=1, le=1_000_000_000)]


class _Exploration(Struct, frozen=True):
    """The base of every strategy. Its call returns each candidate's probability, and `needs` says what it reads."""

    needs: ClassVar[set[Need]] = {"scores"}

    def __call__(self, choices: Choices) -> Floats:
        raise NotImplementedError

    def ranks_by(self, choices: Choices) -> Floats:
        """Returns the number by which it prefers one candidate to another."""
        return choices.scores


class Uniform(_Exploration, frozen=True, tag="uniform"):
    """Picks any candidate with equal probability."""

    needs: ClassVar[set[Need]] = set()

    def __call__(self, choices: Choices) -> Floats:
        return 1 / choices.size


class EpsilonGreedy(_Exploration, frozen=True, tag="epsilon_greedy"):
    """Picks any candidate, or any of the `top` best, with probability ε, and otherwise the best.

    The slots of a shelf share ε equally, so at most that share of all shelves hold a card that was picked at random.

    >>> EpsilonGreedy(0.2)(Choices(np.array([0.1, 0.7]), np.array([0, 2])))
    array([0.1, 0.9])
    """

    epsilon: Share = 0.1
    top: _Count | None = None

    def __call__(self, choices: Choices) -> Floats:
        tried = choices.among_best(self.top) if self.top else 1 / choices.size
        epsilon = self.epsilon / choices.slots
        return epsilon * tried + (1 - epsilon) * choices.greedy(choices.scores)


class SquareCB(_Exploration, frozen=True, tag="squarecb"):
    """Each of K candidates gets 1 / (K + γ × its gap to the best), and the best take the rest (Foster and Rakhlin).

    >>> SquareCB(gamma=10)(Choices(np.array([0.5, 0.7]), np.array([0, 2])))
    array([0.25, 0.75])
    """

    gamma: Annotated[float, Meta(gt=0, le=1e12)] = 1000.0

    def __call__(self, choices: Choices) -> Floats:
        gap = choices.gap(choices.scores)
        others = np.where(gap > 0, 1 / (choices.size + self.gamma * gap), 0.0)
        return others + (1 - choices.total(others)) * choices.share(gap == 0)


class Softmax(_Exploration, frozen=True, tag="softmax"):
    """Picks in proportion to exp(score / temperature)."""

    temperature: Annotated[float, Meta(ge=1e-12)] = 0.05

    def __call__(self, choices: Choices) -> Floats:
        return choices.share(np.exp(-choices.gap(choices.scores) / self.temperature))


class Proportional(_Exploration, frozen=True, tag="proportional"):
    """Picks in proportion to the predicted reward, as in Dragone et al., or uniformly if none is above 0."""

    def __call__(self, choices: Choices) -> Floats:
        weights = np.maximum(choices.scores, 0)
        return choices.share(np.where(choices.total(weights) == 0, 1.0, weights))


class Exp3(_Exploration, frozen=True, tag="exp3"):
    """Exponential weights on each item's importance-weighted rewards, with probability ε for any item (Auer et al.)."""

    needs: ClassVar[set[Need]] = {"items"}
    epsilon: Annotated[float, Meta(gt=0, le=1)] = 0.1

    def __call__(self, choices: Choices) -> Floats:
        weights = np.exp(-self.epsilon * choices.gap(choices.items.gain))
        epsilon = self.epsilon / choices.slots
        return epsilon / choices.size + (1 - epsilon) * choices.share(weights)

    def ranks_by(self, choices: Choices) -> Floats:
        return choices.items.gain


class Index(_Exploration, frozen=True, tag="index"):
    """Picks the item with the highest index, as did the ICML 2012 challenge's winner. Unshown items come first."""

    needs: ClassVar[set[Need]] = {"items"}
    c: Positive = 1.0

    def __call__(self, choices: Choices) -> Floats:
        new = choices.items.shown == 0
        return choices.greedy(np.where(choices.total(new) > 0, new, self.ranks_by(choices)))

    def ranks_by(self, choices: Choices) -> Floats:
        n = np.maximum(choices.items.shown, 1)
        mean = choices.items.earned / n
        uncertainty = self.c * np.log(max(choices.items.steps, 1)) / n
        return np.asarray(mean + np.sqrt(np.maximum(mean * (1 - mean), 0) * uncertainty) + (0.5 - mean) * uncertainty)


class NewFirst(_Exploration, frozen=True, tag="new_first"):
    """Picks any item that has been shown fewer than `times` times, and when there is none, the best."""

    needs: ClassVar[set[Need]] = {"scores", "items"}
    times: _Count = 10

    def __call__(self, choices: Choices) -> Floats:
        new = choices.items.shown < self.times
        return choices.greedy(np.where(choices.total(new) > 0, new, choices.scores))


class Thompson(_Exploration, frozen=True, tag="thompson"):
    """Picks each candidate with the probability that it is the best. That is computed, so it can be logged."""

    needs: ClassVar[set[Need]] = {"scores", "spread"}

    def __call__(self, choices: Choices) -> Floats:
        return choices.share(probability_of_being_best(choices.scores, choices.spread, choices.first))


Exploration = Uniform | EpsilonGreedy | SquareCB | Softmax | Proportional | Exp3 | Index | NewFirst | Thompson

EXPLORATIONS: dict[str, type[Exploration]] = {kind.__struct_config__.tag: kind for kind in get_args(Exploration)}


class Rule(Struct, frozen=True):
    """The part of a policy that is not learned: its exploration, its floor, and the scores that it ranks by."""

    explore: Exploration = Uniform()
    floor: float = 0.0
    scores: str | None = None
    """The name of the candidates' own scores to rank by, in place of a model's."""
    base_score: str | None = None
    """The name of the candidates' own scores that the models start from."""

    @property
    def sent_score(self) -> str | None:
        """The name of the score that it needs the candidates to have, if there is one."""
        return self.scores or self.base_score

    @property
    def until_learned(self) -> "Rule":
        """The rule before the first snapshot. A base score may be of any scale, so only its order is used."""
        if self.base_score:
            explore = self.explore if isinstance(self.explore, EpsilonGreedy) else EpsilonGreedy()
            return Rule(explore=explore, floor=self.floor, scores=self.base_score)
        return self if self.scores else Rule()

    @property
    def needs_snapshots(self) -> bool:
        """Whether a policy with this rule learns, and so is not yet itself until its first snapshot."""
        return bool(self.explore.needs) and not self.scores

    @property
    def plain_epsilon(self) -> float | None:
        """The value of ε if this is the usual rule, which is ε-greedy over all candidates."""
        explore = self.explore
        if type(explore) is EpsilonGreedy and not explore.top:
            return float(explore.epsilon)
        return None

    def __call__(self, choices: Choices) -> Floats:
        """Explores, then mixes in enough of the uniform policy to give each candidate `floor`, or 1/K if less."""
        if not self.floor:
            return self.explore(choices)
        least = np.minimum(self.floor, 1 / choices.size)
        return least + np.maximum(1 - choices.size * least, 0) * self.explore(choices)
