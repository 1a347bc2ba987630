"""The embedded runner keeps the join's event buffer in memory, and in a file once a window holds too much."""

import tempfile
from typing import IO

from msgspec import Struct, structs

from longplay.schemas.catalogue import CatalogueChanges
from longplay.schemas.impressions import FeatureName, Impressions
from longplay.schemas.packed import Arrivals, Events, Source, StreamEnds
from longplay.schemas.packing import PACK_BYTES, decode, encode
from longplay.stages.join.event_buffer import BufferedEvents

MEMORY_BYTES = 256 * 2**20
_ROW_BYTES = 400
"""What an impression takes in memory beside its features."""
_SLOT_BYTES = 2 * PACK_BYTES


class _Spilled(Struct):
    """A record whose impressions are in the file. Its stream ends stay in memory: they are small and read at random."""

    file: IO[bytes]
    slot: int
    size: int
    ends: StreamEnds
    end_arrivals: Arrivals
    source: Source
    catalogue: CatalogueChanges | None
    names: dict[int, FeatureName]
    """The names of its features, which all packs of a batch share, and which no limit on a pack counts."""

    @property
    def impressions(self) -> Impressions:
        self.file.seek(self.slot * _SLOT_BYTES)
        impressions = decode(self.file.read(self.size), Impressions)
        impressions.candidate_sets.names = self.names
        return impressions


class SpillingBuffer:
    def __init__(self) -> None:
        self._records: dict[int, Events | _Spilled] = {}
        self._file: IO[bytes] | None = None
        self._bytes = 0
        self._slots = 0
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, offset: int) -> BufferedEvents:
        return self._records[offset]

    def __setitem__(self, offset: int, events: Events) -> None:
        if self._bytes < MEMORY_BYTES:
            self._records[offset] = events
            self._bytes += _size(events)
            return
        sets = events.impressions.candidate_sets
        data = encode(structs.replace(events.impressions, candidate_sets=structs.replace(sets, names={})))
        if len(data) > _SLOT_BYTES:
            raise ValueError(f"a pack of {len(data):,} bytes would overrun its slot")
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        if self._free:
            slot = self._free.pop()
        else:
            slot = self._slots
            self._slots += 1
        self._file.seek(slot * _SLOT_BYTES)
        size = self._file.write(data)
        self._records[offset] = _Spilled(
            file=self._file,
            slot=slot,
            size=size,
            ends=events.ends,
            end_arrivals=events.end_arrivals,
            source=events.source,
            catalogue=events.catalogue,
            names=sets.names,
        )

    def __delitem__(self, offset: int) -> None:
        record = self._records.pop(offset)
        if isinstance(record, _Spilled):
            self._free.append(record.slot)
        else:
            self._bytes -= _size(record)


def _size(events: Events) -> int:
    return events.impressions.candidate_sets.size_bytes + _ROW_BYTES * len(events.impressions)
