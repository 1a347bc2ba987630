"""Scores candidates with some of their features withheld, by name. Any model can be asked that."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import structs

from longplay.bandit.reward_model import FrozenModel
from longplay.bandit.scorers import NamedScorer
from longplay.bandit.terms import FIRST_HISTORY, terms_of
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import cluster_keys
from longplay.features.named import NamedImpression, read_named
from longplay.features.names import ID, name_keys
from longplay.schemas.columns import Array, Floats, Ints, Objects, Words, objects, offsets_of
from longplay.schemas.events import Candidate, Features
from longplay.schemas.impressions import FeatureName
from longplay.schemas.lists import indexes_in

ITEM = "item"
BASE_SCORE = "base_score"
POSITION = "position"
USER_CLUSTER = "history.user_cluster"

_NO_FEATURE = np.uint32(0xFFFFFF00)
"""The key that stands in for a withheld feature. Taking the word out would rescale the crosses of all the others."""
_VALUES_AT_ONCE = 2**17


class ScoredShelves(NamedTuple):
    """Some contexts, each with its candidates, and the names of their features."""

    batch: FeatureBatch
    words: Words
    """The words that `batch` was unpacked from. They carry the keys of the names."""
    names: Mapping[int, FeatureName]
    """A feature whose name is not here is never withheld."""
    named: Objects | None = None
    """Each row's packed `NamedImpression`, for a model on named features."""


class Withholding(Protocol):
    """One model and some candidates."""

    @property
    def names(self) -> list[str]:
        """The names that can be withheld, sorted."""

    @property
    def batch(self) -> FeatureBatch: ...

    def only(self, candidates: Ints) -> "Withholding":
        """Returns the same for some of the candidates, which are in order. A row that has none left is dropped."""

    def scores(self, is_given: Array) -> Floats:
        """Returns a row of scores for each row of `is_given`, which says of each name whether the model gets it."""


def label(feature: FeatureName, is_item: bool) -> str:
    """Returns the name under which a feature is reported.

    >>> label(FeatureName("genre"), is_item=True), label(FeatureName("taste", is_dot_product=True), is_item=True)
    ('item.genre', 'context.taste · item.taste')
    """
    if feature.is_dot_product:
        return f"context.{feature.name} · item.{feature.name}"
    return f"item.{feature.name}" if is_item else f"context.{feature.name}"


class HashedWithholding(NamedTuple):
    """Withholds hashed features and terms. Each has the number of its name, or -1 if it has none."""

    names: list[str]
    batch: FeatureBatch
    name_of_word: Ints
    name_of_term: Ints
    score: Callable[[FeatureBatch], Floats]

    @classmethod
    def of(
        cls, model: FrozenModel, shelves: ScoredShelves, score: Callable[[FeatureBatch], Floats]
    ) -> "HashedWithholding":
        """`score` takes a batch that the model has prepared."""
        prepared = model.prepared(shelves.batch)
        labels, label_of_word = _word_labels(shelves, prepared)
        term_labels = _term_labels(model, prepared)
        names = sorted({*labels, *term_labels} - {""})
        return cls(
            names=names,
            batch=prepared._replace(history=None, scores=None, time_ms=None),
            name_of_word=_numbers(labels, names)[label_of_word],
            name_of_term=_numbers(term_labels, names),
            score=score,
        )

    def only(self, candidates: Ints) -> "HashedWithholding":
        kept = _kept(self.batch, candidates)
        return self._replace(batch=kept.batch, name_of_word=self.name_of_word[kept.words])

    def scores(self, is_given: Array) -> Floats:
        is_given = _with_nameless(is_given)
        at_once = max(_VALUES_AT_ONCE // (len(self.batch.keys) + terms_of(self.batch).size), 1)
        parts = [self.score(self._copies(is_given[n : n + at_once])) for n in range(0, len(is_given), at_once)]
        return np.concatenate(parts).reshape(len(is_given), -1)

    def _copies(self, is_given: Array) -> FeatureBatch:
        """Returns one copy of the batch for each row of `is_given`, end to end."""
        batch = self.batch
        copies = np.arange(len(is_given))[:, None]
        moved = copies * len(batch.keys)
        has_word = is_given.take(self.name_of_word, axis=1)
        terms = None
        if batch.terms is not None:
            has_term = is_given.take(self.name_of_term, axis=1).astype(np.float32)
            terms = (batch.terms * has_term[:, None]).reshape(-1, len(self.name_of_term))
        return FeatureBatch(
            keys=np.where(has_word, batch.keys, _NO_FEATURE).ravel(),
            values=(batch.values * has_word).ravel(),
            context=(batch.context + moved).ravel(),
            first=np.append(0, batch.first[1:] + copies * len(batch.start)),
            start=(batch.start + moved).ravel(),
            stop=(batch.stop + moved).ravel(),
            position=None if batch.position is None else np.tile(batch.position, len(copies)),
            terms=terms,
        )


class NamedWithholding(NamedTuple):
    """Withholds the features of a river model that takes them by name."""

    names: list[str]
    batch: FeatureBatch
    impressions: list[NamedImpression]
    name_of_term: Ints
    model: FrozenModel
    key: bytes

    @classmethod
    def of(cls, model: FrozenModel, batch: FeatureBatch, named: Objects, key: bytes) -> "NamedWithholding":
        prepared = model.prepared(batch)
        impressions = [read_named(text) for text in named]
        term_labels = _term_labels(model, prepared)
        labels = {ITEM, *term_labels}
        if model.inputs is not None and model.inputs.history and batch.history is not None:
            labels.add(USER_CLUSTER)
        for impression in impressions:
            labels.update(f"context.{name}" for name in impression.context)
            labels.update(f"item.{name}" for each in impression.candidates for name in each.features or ())
        names = sorted(labels - {""})
        return cls(
            names=names,
            batch=prepared,
            impressions=impressions,
            name_of_term=_numbers(term_labels, names),
            model=model,
            key=key,
        )

    def only(self, candidates: Ints) -> "NamedWithholding":
        kept = _kept(self.batch, candidates)
        listed = [each for impression in self.impressions for each in impression.candidates]
        impressions = [
            structs.replace(self.impressions[row], candidates=[listed[n] for n in own.tolist()])
            for row, own in zip(kept.rows.tolist(), np.split(candidates, kept.batch.first[1:-1]), strict=True)
        ]
        history = None if self.batch.history is None else self.batch.history[kept.rows]
        return self._replace(batch=kept.batch._replace(history=history), impressions=impressions)

    def scores(self, is_given: Array) -> Floats:
        return np.array([self._scores(row) for row in _with_nameless(is_given)])

    def _scores(self, is_given: Array) -> Floats:
        withheld = {self.names[number] for number in np.flatnonzero(~is_given).tolist()}
        batch = self.batch
        if batch.terms is not None:
            batch = batch._replace(terms=batch.terms * is_given[self.name_of_term])
        if USER_CLUSTER in withheld:
            batch = batch._replace(history=None)
        named = objects([_without(impression, withheld).packed() for impression in self.impressions])
        assert isinstance(self.model.scorer, NamedScorer)
        return self.model.scorer.score(batch, self.key, named, self.model.inputs)


def _without(impression: NamedImpression, withheld: set[str]) -> NamedImpression:
    def given(features: Features | None, side: str) -> Features:
        return {name: value for name, value in (features or {}).items() if f"{side}.{name}" not in withheld}

    candidates = [
        Candidate(id="\0" if ITEM in withheld else each.id, features=given(each.features, "item"))
        for each in impression.candidates
    ]
    return structs.replace(impression, context=given(impression.context, "context"), candidates=candidates)


def _word_labels(shelves: ScoredShelves, prepared: FeatureBatch) -> tuple[list[str], Ints]:
    """Returns some labels, with "" for none, and the place among them of each word of the prepared batch."""
    sent = shelves.batch
    context_stop = sent.start[sent.first[:-1]]
    sided = 2 * name_keys(shelves.words) + 1
    sided[indexes_in(sent.context, context_stop)] -= 1
    distinct, label_of_sent = np.unique(sided, return_inverse=True)
    labels = []
    for key, is_item in (divmod(each, 2) for each in distinct.tolist()):
        feature = shelves.names.get(key)
        labels.append(ITEM if key == ID else label(feature, bool(is_item)) if feature else "")

    # A model puts the user's cluster, and an old one the position, at the start of each context.
    added = prepared.start[prepared.first[:-1]] - prepared.context - (context_stop - sent.context)
    is_cluster = np.zeros(added.sum(), bool)
    if sent.history is not None:
        added_keys = prepared.keys[indexes_in(prepared.context, prepared.context + added)]
        is_cluster = added_keys == cluster_keys(sent.history.user_cluster).repeat(added)
    labels += [POSITION if not is_cluster.all() else "", USER_CLUSTER if is_cluster.any() else ""]
    return labels, np.insert(label_of_sent, sent.context.repeat(added), len(distinct) + is_cluster)


def _term_labels(model: FrozenModel, prepared: FeatureBatch) -> list[str]:
    """Returns the label of each term, or "" if it is 0 throughout. The measures of one history have one label."""
    if model.inputs is None:
        return []
    labels = [BASE_SCORE] * FIRST_HISTORY + [name.rpartition(".")[0] for name in model.inputs.names]
    is_used = np.asarray(terms_of(prepared).any(axis=0))
    return [each if is_used[term] else "" for term, each in enumerate(labels)]


def _numbers(labels: Sequence[str], names: list[str]) -> Ints:
    number_of = {name: number for number, name in enumerate(names)}
    return np.array([number_of.get(each, -1) for each in labels], np.int64)


def _with_nameless(is_given: Array) -> Array:
    """Adds a last column for the number -1, which is always given."""
    return np.column_stack([is_given, np.ones(len(is_given), bool)])


class _Kept(NamedTuple):
    batch: FeatureBatch
    rows: Ints
    words: Ints
    """Where each word was in the whole batch."""


def _kept(batch: FeatureBatch, candidates: Ints) -> _Kept:
    """Returns a prepared batch with only these candidates, and the rows that have any of them."""
    rows, counts = np.unique(np.searchsorted(batch.first, candidates, "right") - 1, return_counts=True)
    first = offsets_of(counts)
    starts = np.insert(batch.start[candidates], first[:-1], batch.context[rows])
    stops = np.insert(batch.stop[candidates], first[:-1], batch.start[batch.first[rows]])
    words = indexes_in(starts, stops)
    offsets = offsets_of(stops - starts)
    contexts = first[:-1] + np.arange(len(rows))
    kept = FeatureBatch(
        keys=batch.keys[words],
        values=batch.values[words],
        context=offsets[contexts],
        first=first,
        start=np.delete(offsets[:-1], contexts),
        stop=np.delete(offsets[1:], contexts),
        position=None if batch.position is None else batch.position[rows],
        terms=None if batch.terms is None else batch.terms[candidates],
    )
    return _Kept(batch=kept, rows=rows, words=words)
