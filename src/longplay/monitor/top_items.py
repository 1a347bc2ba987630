"""The most streamed items of each cluster, in a table of fixed size.

An item's hash picks a set of eight slots, and each set is a space-saving sketch (Metwally, Agrawal and
El Abbadi, 2005): a newcomer takes the slot with the lowest count, and inherits that count. So an
item with over an eighth of its set's streams, which is some 1 in 2,000 of all, is never lost.
"""

import numpy as np
from msgspec import Struct, field

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Floats, Ints, Objects, objects
from longplay.schemas.labels import shortened
from longplay.schemas.monitor import TopItem
from longplay.schemas.packed import Impressions

_SETS = 256
_WAYS = 8
_SLOTS = _SETS * _WAYS
_SHOWN = 5
_LONGEST_ID = 80
_HASH, _CLUSTER = range(2)
_CLAIM, _STREAMS = range(2)
_COUNT, _COMPLETE = range(2)


class TopItems(Struct):
    """Weights are as of the start of `era`, which is a time in half-lives. A later stream weighs more than 1."""

    era: int = 0
    ids: Objects = field(default_factory=lambda: objects([""] * _SLOTS))
    keys: Ints = field(default_factory=lambda: np.zeros((_SLOTS, 2), np.int64))
    weights: Floats = field(default_factory=lambda: np.zeros((_SLOTS, 2)))
    counts: Ints = field(default_factory=lambda: np.zeros((_SLOTS, 2), np.int64))

    def observe(self, shown: Impressions, hashes: Ints, clusters: Ints, listen_s: Floats, half_life_ms: int) -> None:
        table = (self.keys, self.weights, self.counts)
        taken = np.full(len(hashes), -1)
        self.era = _count(*table, self.era, hashes, clusters, shown.time_ms, listen_s, int(half_life_ms), taken)
        rows = np.flatnonzero(taken >= 0)
        for slot, id in zip(taken[rows].tolist(), shown.item[rows], strict=True):
            self.ids[slot] = shortened(id, _LONGEST_ID)

    def report(self, clusters: int, time_ms: int, half_life_ms: int) -> list[list[TopItem]]:
        """An item is in the cluster that it had at its last stream."""
        streams = self.weights[:, _STREAMS] * 0.5 ** (time_ms / half_life_ms - self.era)
        slots = np.argsort(-streams, kind="stable")[: np.count_nonzero(streams)]
        return [
            [self._item(slot, streams[slot]) for slot in slots[mine][:_SHOWN]]
            for mine in self.keys[slots, _CLUSTER] == np.arange(clusters)[:, None]
        ]

    def _item(self, slot: int, streams: float) -> TopItem:
        count, complete = self.counts[slot].tolist()
        return TopItem(id=self.ids[slot], streams=round(float(streams), 1), count=count, complete=bool(complete))


@kernel
def _count(
    keys: Ints,
    weights: Floats,
    counts: Ints,
    era: int,
    hashes: Ints,
    clusters: Ints,
    time_ms: Ints,
    listen_s: Floats,
    life_ms: int,
    taken: Ints,
) -> int:
    """Returns the era. A row that takes a slot from another item puts that in `taken`."""
    for n in range(len(listen_s)):
        if not listen_s[n]:
            continue
        if time_ms[n] // life_ms > era:
            fade = 0.5 ** float(time_ms[n] // life_ms - era)
            era = time_ms[n] // life_ms
            for slot in range(_SLOTS):
                weights[slot, _CLAIM] *= fade
                weights[slot, _STREAMS] *= fade
        slot = first = hashes[n] % _SETS * _WAYS
        for other in range(first, first + _WAYS):
            if keys[other, _HASH] == hashes[n]:
                slot = other
                break
            if weights[other, _CLAIM] < weights[slot, _CLAIM]:
                slot = other
        else:
            keys[slot, _HASH] = hashes[n]
            weights[slot, _STREAMS] = 0
            taken[n] = slot
            counts[slot, _COUNT] = 0
            counts[slot, _COMPLETE] = weights[slot, _CLAIM] == 0
        weight = 2 ** (time_ms[n] % life_ms / life_ms)
        weights[slot, _CLAIM] += weight
        weights[slot, _STREAMS] += weight
        counts[slot, _COUNT] += 1
        keys[slot, _CLUSTER] = clusters[n]
    return era
