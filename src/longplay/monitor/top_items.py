"""The most streamed items of each cluster, in a table of fixed size.

An item's hash picks a set of eight slots, and each set is a space-saving sketch (Metwally, Agrawal and
El Abbadi, 2005): a newcomer takes the slot with the lowest count, and inherits that count. So an
item with over an eighth of its set's streams, which is some 1 in 2,000 of all, is never lost.
"""

import numpy as np
from msgspec import Struct, field

from longplay.kernels.compiling import kernel
from longplay.schemas.columns import Floats, Ints, Objects, objects
from longplay.schemas.impressions import Impressions
from longplay.schemas.labels import shortened
from longplay.schemas.monitor import TopItem

_SETS = 256
_WAYS = 8
_SLOTS = _SETS * _WAYS
_SHOWN = 5
_LONGEST_ID = 80

# The columns of `TopItems.keys`
_HASH = 0
_CLUSTER = 1
# The columns of `TopItems.weights`
_WITH_INHERITED = 0  # the sketch's count, which includes that of the items that had the slot before
_STREAMS = 1  # the weight of the item's own streams
# The columns of `TopItems.counts`
_COUNT = 0
_COMPLETE = 1  # 1 if the slot was free when the item came, so that all its streams are counted


class TopItems(Struct):
    """The table of one grouping, in which streams fade with age.

    Weights are as of the start of `era`, which is a time in half-lives. A later stream weighs more than 1.
    """

    era: int = 0
    ids: Objects = field(default_factory=lambda: objects([""] * _SLOTS))
    keys: Ints = field(default_factory=lambda: np.zeros((_SLOTS, 2), np.int64))
    weights: Floats = field(default_factory=lambda: np.zeros((_SLOTS, 2)))
    counts: Ints = field(default_factory=lambda: np.zeros((_SLOTS, 2), np.int64))

    def observe(self, shown: Impressions, clusters: Ints, listen_s: Floats, half_life_ms: int) -> None:
        taken = np.full(len(shown), -1)
        self.era = _count(
            self.keys,
            self.weights,
            self.counts,
            self.era,
            shown.item_hash,
            clusters,
            shown.time_ms,
            listen_s,
            int(half_life_ms),
            taken,
        )
        rows = np.flatnonzero(taken >= 0)
        for slot, id in zip(taken[rows].tolist(), shown.item[rows], strict=True):
            self.ids[slot] = shortened(id, _LONGEST_ID)

    def report(self, clusters: int, time_ms: int, half_life_ms: int) -> list[list[TopItem]]:
        """Reports the top items of each cluster. An item is in the cluster that it had at its last stream."""
        streams = self.weights[:, _STREAMS] * 0.5 ** (time_ms / half_life_ms - self.era)
        slots = np.argsort(-streams, kind="stable")[: np.count_nonzero(streams)]
        cluster_of_slot = self.keys[slots, _CLUSTER]
        by_cluster = []
        for cluster in range(clusters):
            top_slots = slots[cluster_of_slot == cluster][:_SHOWN]
            by_cluster.append([self._item(slot, streams[slot]) for slot in top_slots])
        return by_cluster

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
    """Counts each stream, and returns the new era. A row whose item takes over a slot puts that slot in `taken`."""
    for n in range(len(listen_s)):
        if not listen_s[n]:
            continue
        if time_ms[n] // life_ms > era:
            fade = 0.5 ** float(time_ms[n] // life_ms - era)
            era = time_ms[n] // life_ms
            for slot in range(_SLOTS):
                weights[slot, _WITH_INHERITED] *= fade
                weights[slot, _STREAMS] *= fade
        first = hashes[n] % _SETS * _WAYS
        slot = first
        for other in range(first, first + _WAYS):
            if keys[other, _HASH] == hashes[n]:
                slot = other
                break
            if weights[other, _WITH_INHERITED] < weights[slot, _WITH_INHERITED]:
                slot = other
        else:
            keys[slot, _HASH] = hashes[n]
            weights[slot, _STREAMS] = 0
            taken[n] = slot
            counts[slot, _COUNT] = 0
            counts[slot, _COMPLETE] = weights[slot, _WITH_INHERITED] == 0
        weight = 2 ** (time_ms[n] % life_ms / life_ms)
        weights[slot, _WITH_INHERITED] += weight
        weights[slot, _STREAMS] += weight
        counts[slot, _COUNT] += 1
        keys[slot, _CLUSTER] = clusters[n]
    return era
