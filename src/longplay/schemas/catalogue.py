"""The records of the catalogue, as columns. They pass from intake, through shard 0 of the join, to `reward`."""

from typing import Self

import numpy as np
from msgspec import Struct

from longplay.schemas.columns import Array, Categories, Columns, Ints, lengths, objects
from longplay.schemas.lists import WORD_BYTES, WordLists

FROM_THE_START_MS = 0
"""The time of a record that is in effect for every impression, as the rows of `[log] items` are."""
_ROW_BYTES = 80
"""At least what a change and its arrival take in a record, beside its features and their text."""


class VectorShape(Struct, frozen=True, array_like=True, gc=False):
    name: str
    dimensions: int


class CatalogueChanges(Columns):
    """Each row gives one item or user its features, or removes it."""

    time_ms: Ints
    """Up to the join, this is the record's own time. From there on it is when the record was seen."""
    is_user: Array
    key: Ints
    """A user's `Impressions.user_hash`. For an item it is the first word of its candidate, as a signed number."""
    features: WordLists
    """The hashed features, as `hash_features` gives them."""
    text: Array
    """The features as the bytes of a JSON object, or b"" where the record removes the item or the user."""
    vectors: Categories[tuple[VectorShape, ...]]
    """The vectors among the features, for the rows that have some."""

    @classmethod
    def none(cls) -> Self:
        return cls(
            time_ms=np.empty(0, np.int64),
            is_user=np.empty(0, bool),
            key=np.empty(0, np.int64),
            features=WordLists.of([]),
            text=objects([]),
            vectors=Categories.absent(0),
        )

    def packed_bytes(self) -> Ints:
        """Returns at least the bytes that each row takes in a record. The names of its vectors are in its text too."""
        text_bytes = lengths(self.text)
        shape_bytes = np.where(self.vectors.codes >= 0, text_bytes, 0)
        return np.asarray(_ROW_BYTES + WORD_BYTES * self.features.sizes + text_bytes + shape_bytes)


class NumberedChanges(Struct):
    """The changes that the watermark of the join has passed, by when they were seen. They are numbered from `first`."""

    first: int
    changes: CatalogueChanges
