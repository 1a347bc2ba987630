"""Builds a batch of `Impressions` from events or from the rows of a table. `validation.cards` does so for pages.

A source gives its fields as columns. Each context and each list of candidates is still text, since making a Python
object of every feature costs ten times as much as hashing it from there.
"""

from collections.abc import Iterable
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from longplay.features.hashing import scan_rows, shown_only
from longplay.features.name_sample import sampled_names
from longplay.features.names import name_keys, names_by_key
from longplay.features.scan import (
    COUNT,
    FLAGS,
    PADDING,
    PLACE,
    ROW_COLUMNS,
    SCORES_STOP,
    SIZE,
    STOP,
    UNKNOWN_KEYS,
    Scanned,
    VectorShapes,
)
from longplay.schemas.columns import Array, Categories, Floats, Ints, id_hashes, lengths, objects, offsets_of
from longplay.schemas.events import MAX_EVENT_FEATURES, Features, SentScores, plain_json
from longplay.schemas.impressions import CandidateSets, FeatureName, Impressions, ScoreLists, WantedColumns
from longplay.schemas.lists import WordLists
from longplay.schemas.mixture import Mixture
from longplay.schemas.rollout import Assignment
from longplay.validation.candidate_sets import CandidateSet
from longplay.validation.candidates import plainly_escaped, read_scores
from longplay.validation.wanted_columns import feature_values, features_of_shown, packed_named

_CHUNK_BYTES = 2**18
"""How much text is scanned at once, so that it stays in the processor's cache."""


class SentImpressions(Struct, kw_only=True):
    """The fields of some impressions, as their source has them."""

    id: list[str]
    user: list[str]
    item: list[str]
    time_ms: Ints
    propensity: Floats
    """The propensity, or 0 for an impression that has none."""
    lists_candidates: Array
    """If an impression lists none, its `candidates` here have the shown item alone."""
    position: Ints
    """The position, or -1 for an impression that has none."""
    policy: list[str]
    decision: list[str | int | None]
    assignment: list[Assignment | None]
    mixture: list[Mixture | None] | None = None
    context: list[bytes | Raw]
    """Valid JSON, as the candidates are too."""
    candidates: list[bytes | Raw]


class BuiltImpressions(NamedTuple):
    impressions: Impressions
    rows: Ints
    """The row of each impression among those that were sent."""
    with_unknown_keys: dict[int, bytes]
    """By that row, the candidates of those whose candidates have keys that are ignored."""


class ScannedRows(NamedTuple):
    features: WordLists
    rows: Ints
    """The table `Scanned.rows`."""
    scores: ScoreLists
    has_valid_scores: Array
    text_bytes: Ints
    """The length of each row's context and candidates."""
    vectors: dict[int, VectorShapes]
    """The vectors of each run of rows that has some, by the row at which that run starts."""


class BatchBuilder:
    """Hashes the rows that are in the plain form, which are nearly all, and leaves the others out.

    `is_included` says which rows are in. The source may take more out, and may `include` one that it has validated.
    """

    def __init__(self, sent: SentImpressions, wanted: WantedColumns, is_valid: Array) -> None:
        """`is_valid` says in which rows all but the context and the candidates is known to be valid."""
        self._sent = sent
        self._wanted = wanted
        scanned = scanned_rows(sent.context, sent.candidates, sent.item)
        found = scanned.rows
        self.text_bytes = scanned.text_bytes
        self._features = scanned.features
        self._chosen = found[:, PLACE].copy()
        self.candidate_counts = found[:, COUNT].copy()
        self._has_unknown_keys = found[:, FLAGS] & UNKNOWN_KEYS > 0
        self._scores = scanned.scores
        self._validated: dict[int, CandidateSet] = {}
        """The candidate sets of the rows that were not in the plain form."""
        self._named = [b""] * len(sent.id)

        has_item = (self._chosen >= 0) & (self._chosen < self.candidate_counts)
        self.is_included = is_valid & has_item & scanned.has_valid_scores & (found[:, SIZE] <= MAX_EVENT_FEATURES)
        if wanted.named:
            for row in np.flatnonzero(self.is_included).tolist():
                try:
                    self._fill_named(row)
                except Exception:  # the full validation of this row will explain it
                    self.is_included[row] = False

    def include(self, row: int, candidate_set: CandidateSet) -> None:
        """Takes in a row that was validated in full. The source has put its other fields among those that were sent."""
        self._sent.context[row] = candidate_set.context
        self._sent.candidates[row] = candidate_set.candidates
        self._chosen[row] = candidate_set.place
        self.candidate_counts[row] = len(candidate_set.ids)
        self._has_unknown_keys[row] = candidate_set.has_unknown_keys
        if self._wanted.named:
            self._fill_named(row)
        self._validated[row] = candidate_set
        self.is_included[row] = True

    def build(self) -> BuiltImpressions:
        sent = self._sent
        decision = np.zeros(len(sent.id), np.int64)
        if sent.decision.count(None) < len(decision):
            decision[:] = list(map(decision_hash, sent.user, sent.decision))
        # One candidate with a probability below 1 means that the others were not logged.
        is_evaluable = sent.lists_candidates & ((self.candidate_counts > 1) | (sent.propensity == 1))
        impressions = Impressions(
            id=objects(sent.id),
            user=objects(sent.user),
            item=objects(sent.item),
            user_hash=id_hashes(sent.user)[:, 0].copy(),
            item_hash=id_hashes(sent.item)[:, 0].copy(),
            time_ms=sent.time_ms,
            propensity=np.where(is_evaluable, sent.propensity, 0.0),
            policy=objects(sent.policy),
            decision=decision,
            position=sent.position,
            candidate_sets=self._candidate_sets(decision),
            chosen=self._chosen,
            dropped_candidates=np.zeros(len(decision), np.int64),
            assignment=Categories.of(sent.assignment),
            feature_values={},
            named=objects(self._named),
            mixtures=Categories.of(sent.mixture) if sent.mixture and any(sent.mixture) else None,
        )
        rows = np.flatnonzero(self.is_included)
        if len(rows) < len(impressions):
            impressions = impressions[rows]
        else:  # this drops the sets that others have replaced
            impressions.candidate_sets = impressions.candidate_sets[:]
        if self._wanted.feature_values:
            contexts = list(compress(sent.context, self.is_included.tolist()))
            candidates = list(compress(sent.candidates, self.is_included.tolist()))
            chosen = impressions.chosen.tolist()
            impressions.feature_values = feature_values(self._wanted.feature_values, contexts, candidates, chosen)
        if self._wanted.feature_names:
            impressions.candidate_sets.names = self._names(impressions, rows)
        impressions.sent_names = sampled_names(impressions, lambda row: self._shown_features(rows.item(row)))
        with_unknown_keys = rows[self._has_unknown_keys[rows]].tolist()
        return BuiltImpressions(impressions, rows, {row: bytes(sent.candidates[row]) for row in with_unknown_keys})

    def _fill_named(self, row: int) -> None:
        sent = self._sent
        position = int(sent.position[row])
        self._named[row] = packed_named(
            id=sent.id[row],
            position=position if position >= 0 else None,
            propensity=float(sent.propensity[row]),
            context=bytes(sent.context[row]),
            candidates=bytes(sent.candidates[row]),
            chosen=int(self._chosen[row]),
        )

    def _candidate_sets(self, decision: Ints) -> CandidateSets:
        """Returns the scanned sets and then the validated ones. Some of the former are then no impression's."""
        sent = self._sent
        number = np.arange(len(decision))
        features = self._features
        scores = self._scores
        if self._validated:
            number[list(self._validated)] = len(number) + np.arange(len(self._validated))
            features = WordLists.concat([features, WordLists.of([each.features for each in self._validated.values()])])
            scores = ScoreLists.concat([scores, ScoreLists.of([each.scores for each in self._validated.values()])])
        is_slot = (decision != 0) & self.is_included
        for row in (np.flatnonzero(is_slot[1:] & is_slot[:-1] & (decision[1:] == decision[:-1])) + 1).tolist():
            if sent.candidates[row] == sent.candidates[row - 1] and sent.context[row] == sent.context[row - 1]:
                number[row] = number[row - 1]
        return CandidateSets(number=number, features=features, scores=scores)

    def _names(self, impressions: Impressions, rows: Ints) -> dict[int, FeatureName]:
        """Decodes only the first impression that has each name."""
        sets = impressions.candidate_sets
        shown = shown_only(sets.features[sets.number], impressions.chosen).features
        _, firsts = np.unique(name_keys(shown.words), return_index=True)
        owners = np.unique(np.searchsorted(shown.offsets, firsts, "right") - 1)
        names: dict[int, FeatureName] = {}
        for row in rows[owners].tolist():
            for features in self._shown_features(row):
                names |= names_by_key(features)
        return names

    def _shown_features(self, row: int) -> Iterable[Features]:
        """Returns the features of a sent row's context and of its shown item."""
        context = bytes(self._sent.context[row])
        candidates = bytes(self._sent.candidates[row])
        return features_of_shown(context, candidates, int(self._chosen[row]))


def decision_hash(user: str, decision: str | int | None) -> int:
    if decision is None:
        return 0
    return xxh3_64_intdigest(f"{user}\0{decision}".encode()) >> 1 | 1


def scanned_rows(contexts: list[bytes | Raw], candidates: list[bytes | Raw], items: list[str]) -> ScannedRows:
    """Scans the text of each context and its candidates, and looks for each item among those."""
    context_bytes = lengths(contexts)
    candidate_bytes = lengths(candidates)
    chunk_of_row = np.cumsum(context_bytes + candidate_bytes) // _CHUNK_BYTES
    edges = [0, *(np.flatnonzero(np.diff(chunk_of_row)) + 1).tolist(), len(items)]
    words = []
    scores = []
    vectors = {}
    found = np.empty((len(items), ROW_COLUMNS), np.int64)
    has_valid_scores = np.ones(len(items), bool)
    words_before = 0
    for start, stop in pairwise(edges):
        texts = contexts[start:stop] + candidates[start:stop]
        sizes = np.concatenate([context_bytes[start:stop], candidate_bytes[start:stop]])
        item_text = plain_json(items[start:stop])
        text = b"".join([*texts, item_text, PADDING])
        if b"\\" in text:
            texts = [_escaped(each) for each in texts]
            sizes = lengths(texts)
            text = b"".join([*texts, item_text, PADDING])
        offsets = offsets_of(sizes)
        starts = np.empty((stop - start, 3), np.int64)
        starts[:, :2] = offsets[:-1].reshape(2, -1).T
        opening_quotes = np.flatnonzero(np.frombuffer(item_text, np.uint8) == ord('"'))[::2]
        starts[:, 2] = offsets[-1] + opening_quotes
        scanned = scan_rows(text, starts, trusted=False)
        if scanned.vectors:
            vectors[start] = scanned.vectors
        size = int(scanned.rows[:, STOP].max(initial=0))
        words.append(scanned.features[:size].copy())
        scores.append(_scores(scanned, has_valid_scores[start:stop]))
        found[start:stop] = scanned.rows
        found[start:stop, STOP] += words_before
        words_before += size
    features = WordLists(words=np.concatenate(words), offsets=np.append(0, found[:, STOP]))
    return ScannedRows(
        features=features,
        rows=found,
        scores=ScoreLists.concat(scores),
        has_valid_scores=has_valid_scores,
        text_bytes=context_bytes + candidate_bytes,
        vectors=vectors,
    )


def _scores(scanned: Scanned, is_valid: Array) -> ScoreLists:
    """Returns the scores of the scanned rows, and marks in `is_valid` those rows whose scores are wrong."""
    if not scanned.rows[:, SCORES_STOP].any():
        return ScoreLists.absent(len(scanned.rows))
    text = scanned.scores.data
    sets: list[SentScores] = []
    for row, (start, stop) in enumerate(pairwise([0, *scanned.rows[:, SCORES_STOP].tolist()])):
        scores = read_scores(text[start:stop]) if start < stop else ()
        if scores is None:
            is_valid[row] = False
        sets.append(scores or ())
    return ScoreLists.of(sets)


def _escaped(text: Raw | bytes) -> bytes:
    try:
        return plainly_escaped(bytes(text))
    except ValueError:
        return b"0"  # which is not plain
