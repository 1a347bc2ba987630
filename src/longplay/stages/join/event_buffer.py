"""The event buffer holds packed events until their window ends. The join's indexes only refer to their rows."""

from collections.abc import Callable
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np

from longplay.schemas.catalogue import CatalogueChanges
from longplay.schemas.columns import Columns, Ints
from longplay.schemas.impressions import Impressions
from longplay.schemas.packed import Arrivals, Events, Source, StreamEnds

C = TypeVar("C", bound=Columns)

ROW_BITS = 16
"""A reference is a record's offset, then this many bits for the row. `PACK_BYTES` keeps rows fewer than that."""


class BufferedEvents(Protocol):
    """The parts of an `Events` record that the join reads back from the buffer."""

    @property
    def impressions(self) -> Impressions: ...

    @property
    def ends(self) -> StreamEnds: ...

    @property
    def end_arrivals(self) -> Arrivals: ...

    @property
    def source(self) -> Source: ...

    @property
    def catalogue(self) -> CatalogueChanges | None: ...


class EventBuffer(Protocol):
    """A store of `Events` records by their offset. A plain dict will do."""

    def __getitem__(self, offset: int, /) -> BufferedEvents: ...

    def __setitem__(self, offset: int, events: Events, /) -> None: ...

    def __delitem__(self, offset: int, /) -> None: ...


def gather(buffer: EventBuffer, references: Ints, table: Callable[[BufferedEvents], C]) -> C:
    """Returns the rows that `references` name, in that order. Each record is read once."""
    order = np.argsort(references)
    offsets, rows = np.divmod(references[order], 1 << ROW_BITS)
    edges = [0, *(np.flatnonzero(np.diff(offsets)) + 1).tolist(), len(order)]
    parts = [table(buffer[int(offsets[start])])[rows[start:stop]] for start, stop in pairwise(edges)]
    return parts[0].concat(parts)[np.argsort(order)]
