"""The feature store. One function of it serves training, evaluation and serving, so they cannot disagree."""

from functools import lru_cache
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct, field, structs

from longplay.features.hashing import hash_plain
from longplay.features.named import NamedImpression
from longplay.features.scan import CANDIDATE, name_key
from longplay.features.store.affinities import GROUPS, HistorySource, fill_affinities
from longplay.features.store.filling import FilledRows, filled
from longplay.features.store.known_vectors import vector_table
from longplay.features.store.pairing import paired
from longplay.features.store.reading import find_texts
from longplay.features.store.table import TimedTable
from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Array, Categories, Ints
from longplay.schemas.events import Candidate, Features, plain_json
from longplay.schemas.history import MEASURES, History
from longplay.schemas.lists import WordLists
from longplay.schemas.store_settings import MAX_CATEGORIES

_decode_features = msgspec.json.Decoder(Features).decode


class LookedUp(NamedTuple):
    features: WordLists
    """Each row's context and candidates, with the catalogue's features."""
    history: History | None
    unknown: Ints
    """How many of each row's candidates came with no features, and are not in a catalogue that has items."""
    is_too_large: Array
    """Whether the catalogue's features would take each row past the limits of an event. It is then left without."""


class FeatureStore(Struct):
    """The catalogue, the users' plays and the clusters, as rows that each have the time from which they count.

    The agent `reward` writes it (`stages/reward/store_writer.py`), and servers read a copy. An item's key is the first
    word of its candidate, and a user's is its hash.
    """

    stored_as: ClassVar[str] = "feature store"

    most_plays: int = 0
    keep_ms: int = 1
    by: tuple[str, ...] | None = None
    """These three are the settings of `[history]` that the writer has."""
    items: TimedTable = field(default_factory=TimedTable)
    users: TimedTable = field(default_factory=TimedTable)
    plays: TimedTable = field(default_factory=TimedTable)
    user_clusters: TimedTable = field(default_factory=TimedTable)
    item_clusters: TimedTable = field(default_factory=TimedTable)
    categories: tuple[str, ...] = ()
    """The names of the items' categories, in the order in which they first came."""
    vectors: tuple[str, ...] = ()
    """The names of the catalogue's vectors."""

    @property
    def version(self) -> tuple[object, ...]:
        """A value that changes with the content."""
        tables = self.items, self.users, self.plays, self.user_clusters, self.item_clusters
        return self.most_plays, self.keep_ms, self.by, *(table.version for table in tables)

    @property
    def has_catalogue(self) -> bool:
        return not (self.items.is_empty and self.users.is_empty)

    @property
    def history_names(self) -> list[str]:
        return self._history_columns()[0] if self.most_plays else []

    @property
    def history_source(self) -> HistorySource:
        return HistorySource(
            most_plays=self.most_plays,
            keep_ms=self.keep_ms,
            categories=self._history_columns()[1],
            plays=self.plays.directory,
            items=self.items.directory,
            user_clusters=self.user_clusters.directory,
            item_clusters=self.item_clusters.directory,
        )

    def look_up(self, features: WordLists, user_hashes: Ints, time_ms: Ints) -> LookedUp:
        """Adds what was known at each impression's time. `features` has each one's context and candidates."""
        first = np.empty(len(features) + 1, np.int64)
        candidates = _count_candidates(features.words, features.offsets, first)
        found = self._filled(features, candidates, user_hashes, time_ms)
        history = None
        if self.most_plays:
            names = self.history_names
            values = np.zeros((candidates, len(names)), np.float32)
            clusters = fill_affinities(self.history_source, found.features, user_hashes, time_ms, first, values)
            history = History(names=names, values=values, first=first, user_cluster=clusters)
        return LookedUp(
            features=found.features, history=history, unknown=found.unknown, is_too_large=found.is_too_large
        )

    def named(self, named: NamedImpression, user_hash: int, time_ms: int) -> NamedImpression:
        """Adds the catalogue's features to an impression whose features are by name."""
        if not self.has_catalogue:
            return named
        ids = plain_json([{"id": candidate.id} for candidate in named.candidates])
        keys = np.frombuffer(bytearray(hash_plain(b"null", ids)), np.int64)
        texts = texts_in_effect(self.items, keys, np.full(len(keys), time_ms)).mapped(bytes, b"{}")
        candidates = [
            Candidate(id=candidate.id, features=_overlaid(text, candidate.features or {}))
            for candidate, text in zip(named.candidates, texts, strict=True)
        ]
        [text] = texts_in_effect(self.users, np.array([user_hash]), np.array([time_ms])).mapped(bytes, b"{}")
        return structs.replace(named, context=_overlaid(text, named.context), candidates=candidates)

    def _history_columns(self) -> tuple[list[str], Ints]:
        return _history_columns(self.categories[:MAX_CATEGORIES] if self.by is None else self.by)

    def _filled(self, features: WordLists, candidates: int, user_hashes: Ints, time_ms: Ints) -> FilledRows:
        if not self.has_catalogue:
            rows = len(features)
            return FilledRows(features=features, unknown=np.zeros(rows, np.int64), is_too_large=np.zeros(rows, bool))
        vectors = vector_table(self.vectors)
        found = filled(features, candidates, user_hashes, time_ms, self.users.directory, self.items.directory, vectors)
        return found._replace(features=paired(found.features, candidates, vectors))


def texts_in_effect(table: TimedTable, keys: Ints, time_ms: Ints) -> Categories[bytes]:
    """Returns the JSON text of the features that each key had in a table of the catalogue, at its time."""
    addresses = np.zeros(len(keys), np.int64)
    find_texts(table.directory, keys, time_ms, addresses)
    places = Categories.of([address or None for address in addresses.tolist()])
    return Categories(codes=places.codes, values=table.abbreviations.expand(np.array(places.values, np.int64)))


def records_in_effect(table: TimedTable, keys: Ints, time_ms: Ints) -> list[Features]:
    """Returns the features that each key had in a table of the catalogue, at its time."""
    if table.is_empty:
        return [{} for _ in keys]
    return [read_features(text) for text in texts_in_effect(table, keys, time_ms).mapped(bytes, b"{}")]


def record_in_effect(table: TimedTable, key: int, time_ms: int) -> Features:
    [record] = records_in_effect(table, np.array([key]), np.array([time_ms]))
    return record


def read_features(text: bytes) -> Features:
    return _decode_features(text)


def _overlaid(text: bytes, own: Features) -> Features:
    """Returns the catalogue's features under an event's own. A null or an empty list is no feature."""
    return read_features(text) | {name: value for name, value in own.items() if value is not None and value != []}


@lru_cache(16)
def _history_columns(categories: tuple[str, ...]) -> tuple[list[str], Ints]:
    """Returns the names of the columns of history, and the keys of the categories' names."""
    groups = [*GROUPS, *(f"item.{name}" if name in GROUPS else name for name in categories)]
    names = [f"history.{group}.{measure}" for group in groups for measure in MEASURES]
    return names, np.array([name_key(name) for name in categories], np.int64)


@kernel
def _count_candidates(words: Array, offsets: Ints, first: Ints) -> int:
    """Fills in the number of each row's first candidate. Returns the number of all, which is also the last entry."""
    count = 0
    for row in range(len(offsets) - 1):
        first[row] = count
        for at in range(offsets[row], offsets[row + 1]):
            count += words[np.uint64(at)] & np.uint64(CANDIDATE) != 0
    first[len(offsets) - 1] = count
    return count
