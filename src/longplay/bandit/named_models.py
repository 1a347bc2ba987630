"""River's estimators and bandits on named features.

Snapshots and checkpoints hold pickles of these classes, so their names are part of the stored format.
"""

import logging
import math
import random
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec
from river import bandit, base, preprocessing, proba
from xxhash import xxh3_64_intdigest

from longplay.bandit.held_items import HeldItems
from longplay.bandit.river_predictions import final_step, predict_reward
from longplay.bandit.river_steps import OnNumbers, SplitPipeline, adapted, one_hot
from longplay.bandit.terms import NamedTerms
from longplay.features.named import NamedImpression, NamedRow, candidate_row
from longplay.schemas.events import Candidate, is_vector

log = logging.getLogger(__name__)

MAX_NAMES = 50_000
_SHARED_NAMES = 1024
_CONTEXT_NAMES = 223
_SHARED_CONTEXT_NAMES = 32
"""With the constant, a contextual bandit has at most 256 columns. Its matrix for each item has the square of that."""
_LARGEST_WEIGHT = 1e100
_PICKS_FOR_EACH_SLOT = 3
"""A shelf needs more picks than slots, since its rules may forbid some."""
_NO_TERMS = NamedTerms()
_CACHED_FEATURES = 100_000
"""A model keeps the encoded rows of candidates until they have so many features in all, which is some 10 MB."""


class KnownNames:
    """The feature names and categories that a model has seen, up to a limit.

    A river model keeps something for each. Those past the limit share a few names, by their hash.
    """

    # These are for the pickles of release 0.2, which have neither attribute.
    _most = MAX_NAMES
    _shared = _SHARED_NAMES

    def __init__(self, most: int, shared: int) -> None:
        self._known: set[str] = set()
        self._most = most
        self._shared = shared

    def __call__(self, row: NamedRow, learn: bool = False) -> NamedRow:
        """Returns the row with shared names for those that there is no room for. `learn` takes note of new ones."""
        if not learn and len(self._known) < self._most:
            return row
        bounded: NamedRow = {}
        for name, value in row.items():
            word = f"{name}={value}" if isinstance(value, str) else name
            if word in self._known:
                bounded[name] = value
            elif len(self._known) < self._most:
                bounded[name] = value
                if learn:
                    self._add(word)
            else:
                shared = f"#{xxh3_64_intdigest(word.encode()) % self._shared}"
                if name == "item":
                    bounded[name] = shared
                elif isinstance(value, str):
                    bounded[shared] = True
                else:
                    bounded[shared] = value
        return bounded

    def of_context(self) -> "KnownNames":
        """Returns the names that are not items, under the limits of a bandit's context."""
        names = KnownNames(_CONTEXT_NAMES, _SHARED_CONTEXT_NAMES)
        names._known = {word for word in self._known if not word.startswith("item=")}
        return names

    def _add(self, word: str) -> None:
        if len(self._known) + 1 == self._most:
            log.warning("A river model knows %d features. New ones now share %d weights.", self._most, self._shared)
        self._known.add(word)


class _RowScorer:
    """Scores with a model that does not change meanwhile. Candidates come again and again, so each is encoded once."""

    def __init__(self, pipeline: Any, known_names: KnownNames) -> None:
        self._split = SplitPipeline.of(pipeline)
        self._known_names = known_names
        self._rows: dict[bytes, NamedRow] = {}
        self._features = 0

    def __call__(self, asked: NamedImpression, added: NamedTerms) -> Iterator[float]:
        shared = self._split.zeros | self._encoded(asked.shared() | added.shared)
        has_vector = any(map(is_vector, asked.context.values()))
        for n, each in enumerate(asked.candidates):
            row = shared | self._row_of(each)
            if has_vector:
                row |= self._encoded(asked.products(each))
            if added.candidates:
                row |= self._encoded(added.of(n))
            yield predict_reward(self._split.model, row)

    def _encoded(self, row: NamedRow) -> NamedRow:
        return self._split.encode(self._known_names(row))

    def _row_of(self, candidate: Candidate) -> NamedRow:
        key = msgspec.msgpack.encode(candidate)
        row = self._rows.get(key)
        if row is None:
            row = self._encoded(candidate_row(candidate))
            size = len(row) + len(key) // 100  # long text counts as several features
            if self._features + size > _CACHED_FEATURES:
                self._rows.clear()
                self._features = 0
            self._rows[key] = row
            self._features += size
        return row


class NamedEstimator:
    """A river regressor or classifier, which scores each candidate from its features and the context's."""

    def __init__(self, estimator: Any) -> None:
        self._pipeline = adapted(estimator)
        self._known_names = KnownNames(MAX_NAMES, _SHARED_NAMES)
        self._random = random.Random(0)

    def learn(self, shown: NamedImpression, reward: float, added: NamedTerms = _NO_TERMS) -> None:
        """`added` has the terms of the shown candidate alone."""
        vars(self).pop("_scoring", None)
        own = shown.own(shown.candidates[shown.chosen]) | added.of(0)
        row = self._known_names(shown.shared() | added.shared | own, learn=True)
        classifies = isinstance(final_step(self._pipeline), base.Classifier)
        target = self._random.random() < reward if classifies else reward
        self._pipeline.learn_one(row, target)

    def score(self, asked: NamedImpression, added: NamedTerms = _NO_TERMS) -> Iterator[float]:
        return self._scoring(asked, added)

    @cached_property
    def _scoring(self) -> _RowScorer:
        """Only a snapshot's copy scores, and that is never pickled again."""
        return _RowScorer(self._pipeline, self._known_names)


class NamedBandit:
    """A river bandit whose arms are the items. Its pick scores 1, and the other candidates 0."""

    def __init__(self, policy: Any) -> None:
        if isinstance(policy, bandit.ThompsonSampling) and not isinstance(policy.reward_obj, proba.base.Distribution):
            policy = policy.clone({"reward_obj": proba.Beta()})  # its default cannot be sampled from
        self._policy = policy
        self._known_names = KnownNames(_CONTEXT_NAMES, _SHARED_CONTEXT_NAMES)
        self._random = random.Random(0)
        self._scaler = OnNumbers(preprocessing.StandardScaler())
        self._items = HeldItems()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_items" not in state:  # release 0.2 kept every item, among its names
            policy = self._policy
            self._items = HeldItems([*policy._counts, *getattr(policy, "_weights", ())], policy._n)
            self._known_names = self._known_names.of_context()

    def learn(self, shown: NamedImpression, reward: float, added: NamedTerms = _NO_TERMS) -> None:
        policy = self._policy
        if isinstance(policy, bandit.BayesUCB) or isinstance(policy.reward_obj, proba.Beta):
            reward = self._random.random() < reward  # a Beta would count any reward above 0 as a whole success
        arms = _arms(shown)
        arm = arms[shown.chosen]
        if isinstance(policy, bandit.Exp3):
            self._learn_exp3(shown, arms, reward)
            self._items.add(offered=arms, learned=arms)
        else:
            if isinstance(policy, bandit.base.ContextualPolicy):
                policy.update(arm, self._context(shown, added, learn=True), reward)
            else:
                policy.update(arm, reward)
            self._items.add(offered=arms, learned=[arm])
        expired = self._items.take_expired(self._bytes_of)
        for table in self._tables():
            if isinstance(table.get(arm), proba.base.Distribution):
                table[arm]._rng = self._random  # it draws nothing here, and a generator of its own would take 3 kB
            for each in expired:
                table.pop(each, None)

    def score(self, asked: NamedImpression, added: NamedTerms = _NO_TERMS) -> list[float]:
        """For a shelf it picks again and again among the rest, and each pick scores 1 more than the next."""
        left: list[Any] = _arms(asked)
        scores = dict.fromkeys(left, 0.0)
        is_contextual = isinstance(self._policy, bandit.base.ContextualPolicy)
        context = [self._context(asked, added)] if is_contextual else []
        for score in range(min(_PICKS_FOR_EACH_SLOT * asked.slots or 1, len(left)), 0, -1):
            pick = self._policy.pull(left, *context)
            scores[pick] = float(score)
            left.remove(pick)
        return list(scores.values())

    def _tables(self) -> list[dict[Any, Any]]:
        """Returns the dicts in which the bandit keeps all that it knows of its arms. It has no method to drop one."""
        return [table for table in vars(self._policy).values() if isinstance(table, dict)]

    def _bytes_of(self, arm: str) -> int:
        """Returns the size of an arm's state. Only the two matrices of a regression count, since all else is small."""
        regression = getattr(self._policy, "_bayes_lin_regs", {}).get(arm)
        return 0 if regression is None else 2 * int(regression._ss_arr.nbytes)

    def _context(self, impression: NamedImpression, added: NamedTerms, learn: bool = False) -> dict[Any, Any]:
        """Returns the context for a contextual policy. River's has no intercept, so it gets a constant."""
        row = self._known_names(impression.shared() | added.shared, learn)
        if learn:
            self._scaler.learn_one(row)
        return {"constant": 1.0} | one_hot(self._scaler.transform_one(row))

    def _learn_exp3(self, shown: NamedImpression, arms: list[str], reward: float) -> None:
        """Updates EXP3 with the logged propensity, and keeps its weights finite.

        River divides by the probability at its own last pull, and lets its weights overflow.
        """
        policy = self._policy
        weights = policy._weights
        count = len(arms)
        arm = arms[shown.chosen]
        for each in arms:
            weights.setdefault(each, 1.0)
        policy._probabilities = {arm: max(shown.propensity or 1 / count, policy.gamma / count)}
        policy.update(arm, reward)
        if weights[arm] > _LARGEST_WEIGHT:
            shrink = math.sqrt(_LARGEST_WEIGHT)
            weights.update({other: max(weight / shrink, 1 / _LARGEST_WEIGHT) for other, weight in weights.items()})


def _arms(impression: NamedImpression) -> list[str]:
    return [str(each.id) for each in impression.candidates]
