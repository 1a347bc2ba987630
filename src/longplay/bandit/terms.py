"""What a model reads beside the hashed features: a base score, history and the position.

These are its terms. None is crossed with anything, and each has a number of its own, which no other feature shares.
The user's cluster is no term, and joins the context.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field, structs

from longplay.features.batch import FeatureBatch, Singles
from longplay.features.hashing import cluster_keys, hash_cluster, hash_position, key_of
from longplay.features.named import NamedRow
from longplay.features.scaler import Scaler, scale_score
from longplay.features.scan import MAGNITUDE
from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.events import LARGEST_FEATURE
from longplay.schemas.history import History

log = logging.getLogger(__name__)

# The numbers of the terms. Those below `FIRST_POSITION` are the columns of `FeatureBatch.terms`.
BASE_SCORE = 0
NO_BASE_SCORE = 1
FIRST_HISTORY = 2
FIRST_POSITION = 122
POSITIONS = 255
"""All later positions count as the last of these."""
TERMS = FIRST_POSITION + POSITIONS

BASE_WEIGHT = 0.5
"""The log odds that one standard deviation of the base score is worth, before anything is learned."""
_LOG_SCALES = {"time": 0.2, "recent_time": 0.2, "plays": 0.5}
"""These factors bring the logarithms of history to about the range of a share. Any other measure gives its root."""
_CENTRE_MEMORY = 10_000

SCORE_KEY = np.uint32(MAGNITUDE)
"""The key that falls in the only slot of a base score's scaler."""
NO_HISTORY = np.empty((0, 0), np.float32)
NO_SCORES = np.empty(0)


class NamedTerms(NamedTuple):
    """The same inputs of one impression, for a model on named features."""

    shared: NamedRow = {}
    candidates: Sequence[NamedRow] = ()

    def of(self, candidate: int) -> NamedRow:
        return self.candidates[candidate] if self.candidates else {}


class Inputs(Struct, dict=True):
    """The inputs of one model, beside the hashed features."""

    history: bool
    base_score: str | None
    score_scaler: Scaler
    names: list[str] = []
    """The features of history that it has seen above 0, in the order of their terms."""
    position: int = -1
    """The position at which it scores every candidate. That is the top of the page."""
    has_slot_category: bool = False
    """Whether its context has the category "position 1", with which releases up to 0.2 crossed what it then learned."""
    centres: Floats | None = None
    """A row of each term's mean and a row of how many values that is of, for a model that needs its history centred."""

    def frozen(self, position: int) -> "Inputs":
        centres = None if self.centres is None else self.centres.copy()
        return structs.replace(self, score_scaler=self.score_scaler.copy(), centres=centres, position=position)

    def are_same_as(self, other: "Inputs") -> bool:
        """Returns whether `for_scoring` gives the same batch for both."""
        return (
            self.history == other.history
            and self.base_score == other.base_score
            and self.names == other.names
            and self.position == other.position
            and self.has_slot_category == other.has_slot_category
            and self.centres is None
            and other.centres is None
            and self.score_scaler.scales_as(other.score_scaler)
        )

    def for_scoring(self, batch: FeatureBatch) -> FeatureBatch:
        """Returns the batch with this model's context, position and terms.

        Nothing in those depends on the slot, or on which other candidates are left.
        """
        position = np.full(len(batch.context), self.position)
        terms = self.terms(batch)
        if self.centres is not None:
            terms -= self.centres[0, : terms.shape[1]].astype(np.float32)
        return self.with_context(batch)._replace(position=position, terms=terms)

    def for_learning(self, shown: FeatureBatch) -> FeatureBatch:
        """Returns the batch with this model's context and terms. It learns their scales, from each row in turn."""
        terms = self.terms(shown)
        if self.base_score:
            rows = np.flatnonzero(terms[:, NO_BASE_SCORE] == 0)
            scores = np.clip(shown.score(self.base_score)[rows], -LARGEST_FEATURE, LARGEST_FEATURE)
            self.score_scaler.learn_in_place(np.full(len(rows), SCORE_KEY), scores, np.arange(len(rows)))
            terms[rows, BASE_SCORE] = scores
        if self.centres is not None:
            _learn_and_centre(self.centres, terms)
        return self.with_context(shown)._replace(terms=terms)

    def with_context(self, batch: FeatureBatch) -> FeatureBatch:
        if self.has_slot_category:
            batch = batch.with_category(np.full(len(batch.context), key_of(hash_position(1)), np.uint32))
        if self.history and batch.history is not None:
            batch = batch.with_category(cluster_keys(batch.history.user_cluster))
        return batch

    def context_words(self, history: History | None) -> bytes:
        """Returns what `with_context` puts before the hashed features of one impression."""
        cluster = hash_cluster(history.user_cluster.item(0)) if self.history and history is not None else b""
        return cluster + hash_position(1) if self.has_slot_category else cluster

    def terms(self, batch: FeatureBatch) -> Singles:
        """Returns a row of terms for each candidate."""
        terms = np.empty((len(batch.start), FIRST_HISTORY + len(self.names)), np.float32)
        scores = batch.score(self.base_score) if self.base_score else NO_SCORES
        history = NO_HISTORY if batch.history is None else np.ascontiguousarray(batch.history.values)
        columns, scales = self.columns(batch.history)
        scaler = self.score_scaler
        fill_terms(scaler.table, scaler.tail_table, scores, history, columns, scales, len(terms), terms)
        return terms

    def by_name(self, batch: FeatureBatch, impression: int) -> NamedTerms:
        """Returns the terms of one impression of a batch that has them."""
        shared: NamedRow = {}
        if self.history and batch.history is not None and batch.history.user_cluster[impression] >= 0:
            shared["history.user_cluster"] = str(batch.history.user_cluster[impression])
        if not (self.names or self.base_score):
            return NamedTerms(shared=shared)
        candidates = []
        for terms in terms_of(batch)[batch.first[impression] : batch.first[impression + 1]].tolist():
            row = dict(zip(self.names, terms[FIRST_HISTORY:], strict=True))
            if self.base_score and not terms[NO_BASE_SCORE]:
                row["base_score"] = terms[BASE_SCORE]
            candidates.append(row)
        return NamedTerms(shared=shared, candidates=candidates)

    def columns(self, history: History | None) -> tuple[Ints, Singles]:
        """Returns the column of `history` that has each of its names, or -1, and the factor of each, or 0."""
        sent = [] if history is None else history.names
        known = self.__dict__.get("known")
        if known is None or known[0] != sent:
            columns = np.array([sent.index(name) if name in sent else -1 for name in self.names], np.int64)
            scales = np.array([_LOG_SCALES.get(name.rpartition(".")[2], 0) for name in self.names], np.float32)
            known = list(sent), (columns, scales)
            self.__dict__["known"] = known
        return known[1]


@kernel
def fill_terms(
    table: Floats,
    tails: Floats,
    scores: Floats,
    history: Singles,
    columns: Ints,
    scales: Singles,
    count: int,
    terms: Singles,
) -> None:
    """Fills the first `count` rows of `terms`. `scores` is empty for a model with no base score."""
    for candidate in range(count):
        terms[candidate, BASE_SCORE] = 0.0
        terms[candidate, NO_BASE_SCORE] = 0.0
        for n in range(len(columns)):
            value = history[candidate, np.uint64(columns[n])] if columns[n] >= 0 else np.float32(0)
            terms[candidate, FIRST_HISTORY + n] = value * scales[n] if scales[n] else np.sqrt(value)
    for candidate in range(len(scores)):
        if np.isfinite(scores[candidate]):
            terms[candidate, BASE_SCORE] = scale_score(
                table[0], tails[0], min(max(scores[candidate], -LARGEST_FEATURE), LARGEST_FEATURE)
            )
        else:
            terms[candidate, NO_BASE_SCORE] = 1.0


@kernel
def _learn_and_centre(centres: Floats, terms: Singles) -> None:
    for row in range(len(terms)):
        for term in range(FIRST_HISTORY, terms.shape[1]):
            centres[1, term] = min(centres[1, term] + 1, _CENTRE_MEMORY)
            centres[0, term] += (terms[row, term] - centres[0, term]) / centres[1, term]
            terms[row, term] -= centres[0, term]


class SeenInputs(Struct):
    """What a model has seen of its base score, of history and of positions."""

    score_scaler: Scaler = field(default_factory=lambda: Scaler.empty(slots=1))
    names: list[str] = []
    positions: Ints = field(default_factory=lambda: np.zeros(POSITIONS, np.int64))
    """The number of impressions at each position."""
    centres: Floats | None = None
    has_slot_category: bool | None = False
    """For a model of formats 1 and 2 it is None until the next impression shows whether the log has positions."""

    @property
    def top_position(self) -> int:
        """The first position that is about as common as any, or -1. So a log may count from 0 or from 1."""
        most = self.positions.max()
        return int(np.argmax(2 * self.positions >= most)) if most else -1

    def count_positions(self, position: Ints | None) -> None:
        if position is not None:
            self.positions = (
                self.positions + np.bincount(np.minimum(position, POSITIONS - 1) + 1, None, POSITIONS + 1)[1:]
            )

    def new_names(self, history: History) -> Iterator[tuple[int, str]]:
        """Yields each name that it lacks, with the first row in which that is above 0."""
        lacking = [column for column, name in enumerate(history.names) if name not in self.names]
        is_above_0 = history.values[:, lacking] > 0
        for place in np.flatnonzero(is_above_0.any(axis=0)).tolist():
            yield int(is_above_0[:, place].argmax()), history.names[lacking[place]]

    def add_name(self, name: str) -> None:
        if FIRST_HISTORY + len(self.names) < FIRST_POSITION:
            self.names = [*self.names, name]
        elif name not in _refused:
            _refused.add(name)
            log.warning("A model has no room for %s, since [history] by has changed often. Rename its policy.", name)


_refused: set[str] = set()
"""The names that have been warned of."""


def terms_of(batch: FeatureBatch) -> Singles:
    """Returns the batch's terms. One that no `Inputs` has prepared has no column of them."""
    return np.empty((len(batch.start), 0), np.float32) if batch.terms is None else batch.terms


def position_terms(batch: FeatureBatch) -> Ints:
    """Returns the number of each impression's term for its position, or -1."""
    if batch.position is None:
        return np.full(len(batch.context), -1)
    return np.where(batch.position < 0, -1, FIRST_POSITION + np.minimum(batch.position, POSITIONS - 1))
