"""Whether live impressions carry the features that the history did. Where they do not, its models are blind.

Features are hashed, and so have no names by the time a learner sees them. But the history's events have, so each of
their names is known by the keys that its values gave there.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.features.hashing import FeatureBatch, hash_candidate, hash_features, hash_position
from longplay.features.scan import CANDIDATE
from longplay.features.vectors import hash_dot_product
from longplay.schemas.alerts import FEATURES_DIFFER, Alert
from longplay.schemas.columns import Array, Floats, Ints, add_in_order
from longplay.schemas.events import MAX_SLOTS, Impression, is_vector
from longplay.schemas.packed import Examples

_EXAMPLES = 200
"""How many live examples are compared at a time."""
_USUAL = 0.1
_GONE = 0.1
"""A name whose keys come in a tenth of the history's impressions is missed once it has a tenth of its share."""
_MOST_NAMES = 256
_NAMES_SHOWN = 12
_ITEM_ID = "the item's id"

_Named = list[tuple[str, bytes]]


class HistoryFeatures(Struct):
    names: list[str]
    keys: Ints
    """Sorted."""
    owners: Ints
    """The place in `names` of each key, or -1."""
    usual: Floats
    """For one impression: how often each name is known by its key, and how many features, and unknown ones, it has.

    It is 0 for a name that most impressions lack.
    """
    until_ms: int
    """By then the models have had a half-life of live traffic, and nothing more is compared."""
    seen: Floats
    count: int = 0
    standing: bool = False

    @classmethod
    def of(cls, sample: Sequence[Impression], until_ms: int) -> Self | None:
        """Half of the sample gives the keys. The other half shows how often those come again, as ids do not."""
        named = list(map(_named, sample))
        if len(named) < 2:
            return None
        keys: dict[str, set[int]] = defaultdict(set)
        for name, hashed in (pair for features in named[::2] for pair in features):
            keys[name].update(_keys(hashed))
        names = sorted(keys, key=lambda name: (name == _ITEM_ID, name))[:_MOST_NAMES]
        owners = {key: -1 for slot in range(MAX_SLOTS + 1) for key in _keys(hash_position(slot))}
        owners |= {key: place for place, name in enumerate(names) for key in keys[name]}
        known, places = np.array(sorted(owners.items())).T.copy()
        found = cls(
            names=names, keys=known, owners=places, usual=np.empty(0), until_ms=until_ms, seen=np.zeros(len(names) + 2)
        )
        held_out = FeatureBatch.of([b"".join(hashed for _, hashed in features) for features in named[1::2]])
        found.usual = found._counts(held_out).mean(axis=0)
        present = Counter(name for features in named for name in {name for name, hashed in features if hashed})
        found.usual[: len(names)] *= [2 * present[name] >= len(named) for name in names]
        return found

    @property
    def listed(self) -> str:
        return _listed([name for name in self.names if name != _ITEM_ID]) or "no features"

    def observe(self, examples: Examples, batch: FeatureBatch) -> list[Alert]:
        alerts = []
        start = 0
        while start < len(examples) and examples.time_ms[start] < self.until_ms:
            rows = np.arange(start, start := min(start + _EXAMPLES - self.count, len(examples)))
            self.seen = add_in_order(self.seen, self._counts(batch.only(examples.chosen[rows], rows)))
            self.count += len(rows)
            if self.count == _EXAMPLES:
                difference = self._difference(self.seen / _EXAMPLES)
                time_ms = int(examples.time_ms[start - 1])
                if difference and not self.standing:
                    alerts.append(FEATURES_DIFFER.alert(time_ms, difference))
                self.seen = np.zeros_like(self.seen)
                self.count = 0
                self.standing = bool(difference)
                self.until_ms = self.until_ms if difference else time_ms
        return alerts

    def _counts(self, shown: FeatureBatch) -> Array:
        """A row for each impression, with the columns of `usual`."""
        size = len(shown.context)
        rows = np.repeat(np.arange(size), np.diff(shown.context, append=len(shown.keys)))
        places = np.minimum(np.searchsorted(self.keys, shown.keys), len(self.keys) - 1)
        known = self.keys[places] == shown.keys
        owners = self.owners[places]
        counts = np.zeros((size, len(self.names) + 2))
        counts[rows[known & (owners >= 0)], owners[known & (owners >= 0)]] = 1
        is_feature = (shown.keys & CANDIDATE == 0) & ~(known & (owners < 0))
        counts[:, -2], counts[:, -1] = (np.bincount(rows, each, size) for each in (is_feature, is_feature & ~known))
        return counts

    def _difference(self, live: Floats) -> str | None:
        shares = zip(self.names, self.usual, live, strict=False)
        gone = [name for name, usual, now in shares if usual >= _USUAL and now < _GONE * usual]
        more = min(live[-2:] - self.usual[-2:])
        if gone:
            return (
                f"Live impressions lack {_listed(gone)}, which the history had, or have other values for it. The models"
                " that backfill trained are blind to that. Send each feature under the history's name and with its"
                ' type: a column of [log] users is "user.NAME" in the context.'
            )
        if more >= 0.5:
            return (
                f"Live impressions have about {max(round(more), 1)} features more than the history, which had"
                f" {self.listed}. The models that backfill trained know nothing of those yet. If they were meant to,"
                " check that [log] names their columns."
            )
        return None


def _named(impression: Impression) -> _Named:
    """The features of its context and of the item that was shown, in the order in which they are stored."""
    item = str(impression.item)
    shown = next((each.features for each in impression.candidates or () if str(each.id) == item), None)
    shown = shown or {}
    given = impression.context or {}
    paired = {name for name, value in shown.items() if is_vector(value) and is_vector(given.get(name))}
    context = [(f'"{name[:80]}"', hash_features({name: value})) for name, value in given.items() if name not in paired]
    own = [
        (f'"{name[:80]}"', hash_dot_product(name) * (name in paired) + hash_features({name: value}))
        for name, value in shown.items()
    ]
    return [*context, (_ITEM_ID, hash_candidate(item, {})), *own]


def _keys(hashed: bytes) -> list[int]:
    keys: list[int] = np.frombuffer(hashed, np.uint32)[::2].tolist()
    return keys


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
