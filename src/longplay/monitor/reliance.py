"""Finds which features each policy's models rely on, by explaining a few of the examples."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from longplay.bandit.attribution import evenly_spaced
from longplay.bandit.explaining import OTHER, mean_effects
from longplay.bandit.policy import Policy
from longplay.bandit.reward_model import named_errors
from longplay.bandit.withholding import ScoredShelves
from longplay.features.names import by_key
from longplay.features.offers import Offers
from longplay.schemas.impressions import SentName, SentNames
from longplay.schemas.labels import shortened
from longplay.schemas.packed import Examples
from longplay.schemas.summary import Reliance

_MEMORY = 32
"""The sizes remember about so many decisions."""
_DECISIONS_FOR_EACH_SKIP = 4
_MOST_SKIPPED = 31
_MOST_CARDS = 32
_MOST_SIZES = 100
_MOST_NAMES = 2048
_MOST_KEYS = 16_384
_MOST_LISTED = 10
_MOST_LISTED_IN_ALL = 100
"""Beside the largest summary, so many names of `_LONGEST_NAME` still fit in a Kafka record."""
_LONGEST_NAME = 60
_DIGITS = 4


class EffectSizes(Struct):
    """How far each feature has moved one policy's scores, as sums that fade."""

    sizes: dict[str, float] = {}
    decisions: int = 0
    to_skip: int = 0
    """How many sampled examples must pass before the next is explained."""

    def add(self, effects: dict[str, float]) -> None:
        sizes = {name: size * (1 - 1 / _MEMORY) for name, size in self.sizes.items()}
        for name, size in effects.items():
            sizes[name] = sizes.get(name, 0.0) + size
        self.sizes = _strongest(sizes, _MOST_SIZES)
        self.decisions += 1
        self.to_skip = min(self.decisions // _DECISIONS_FOR_EACH_SKIP, _MOST_SKIPPED)


class RelianceState(Struct, omit_defaults=True):
    """What one learner knows of the names of features, and of its policies' use of them."""

    policies: dict[str, EffectSizes] = {}
    names: list[SentName] = []
    """The names that have come with examples, the latest first."""

    def keep_only(self, policies: list[str]) -> None:
        self.policies = {name: own for name, own in self.policies.items() if name in policies}

    def observe(self, examples: Examples, policies: Mapping[str, Policy], key: bytes) -> None:
        """Explains the examples that carry names, one at a time, so that the size of a batch changes nothing."""
        column = examples.sent_names
        if column is None:
            return
        for row in np.flatnonzero(column.codes >= 0).tolist():
            self._add_names(column.values[column.codes[row]])
            if not examples.dropped_candidates[row] and (due := self._due(policies)):
                self._explain(examples.where(slice(row, row + 1)), due, key)

    def report(self) -> dict[str, Reliance]:
        most = min(max(_MOST_LISTED_IN_ALL // max(len(self.policies), 1), 1), _MOST_LISTED)
        found = {}
        for policy, own in self.policies.items():
            if total := sum(own.sizes.values()):
                sizes = _strongest(own.sizes, most)
                shares = {shortened(name, _LONGEST_NAME): round(size / total, _DIGITS) for name, size in sizes.items()}
                found[policy] = Reliance(decisions=own.decisions, shares=shares)
        return found

    def _due(self, policies: Mapping[str, Policy]) -> list[Policy]:
        """Returns those that have a model in effect, and whose turn it is. The others get one example nearer to it."""
        due = []
        for name, policy in policies.items():
            if policy.serving.weights:
                own = self.policies.setdefault(name, EffectSizes())
                if own.to_skip:
                    own.to_skip -= 1
                else:
                    due.append(policy)
        return due

    def _explain(self, example: Examples, policies: list[Policy], key: bytes) -> None:
        offers = Offers(example)
        if offers.set_sizes[0] < 2:
            return
        words = example.candidate_sets.features.words
        shelves = ScoredShelves(batch=offers.batch, words=words, names=by_key(self.names), named=offers.named)
        cards = evenly_spaced(offers.batch.first, _MOST_CARDS)
        for policy in policies:
            with named_errors(policy.name, policy.definition.model):
                self.policies[policy.name].add(mean_effects(policy.serving, shelves, cards, key))

    def _add_names(self, names: SentNames) -> None:
        latest = list(dict.fromkeys([*names, *self.names]))[:_MOST_NAMES]
        keys = sum(1 + each.dimensions for each in latest)
        while keys > _MOST_KEYS:
            keys -= 1 + latest.pop().dimensions
        self.names = latest


def _strongest(sizes: dict[str, float], most: int) -> dict[str, float]:
    """Returns so many of the largest in order, and then the sum of the rest as `OTHER`.

    >>> _strongest({"other": 5.0, "item": 1.0, "item.genre": 2.0}, 1)
    {'item.genre': 2.0, 'other': 6.0}
    """
    names = sorted(sizes.keys() - {OTHER}, key=lambda name: (-sizes[name], name))
    rest = sum((sizes[name] for name in names[most:]), sizes.get(OTHER, 0.0))
    return {name: sizes[name] for name in names[:most]} | {OTHER: rest}
