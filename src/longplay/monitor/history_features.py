"""Checks that live impressions carry the features that the history did. Where they do not, its models are blind.

A backfill has the names of the history's features. Each name is then known by the keys that its values gave there.
"""

from collections import Counter, defaultdict
from typing import Self

import numpy as np

from longplay.features.batch import FeatureBatch
from longplay.features.hashing import shown_only
from longplay.features.names import ID, feature_keys, name_keys
from longplay.features.scan import CANDIDATE
from longplay.schemas.alerts import FEATURES_DIFFER, Alert
from longplay.schemas.columns import Array, Floats, Ints, add_in_order
from longplay.schemas.impressions import FeatureName, Impressions
from longplay.schemas.lists import WordLists
from longplay.schemas.packed import Examples
from longplay.schemas.standing import Latch

_EXAMPLES = 200
"""How many live examples are compared at a time."""
_USUAL = 0.1
_GONE = 0.1
"""A name whose keys come in a tenth of the history's impressions is missed once it has a tenth of its share."""
_MOST_NAMES = 256
_NAMES_SHOWN = 12
_ITEM_ID = "the item's id"

_FEATURES = -2
_UNKNOWN_FEATURES = -1
"""The last two places of `HistoryFeatures.usual`."""


class HistoryFeatures(Latch):
    names: list[str]
    keys: Ints
    """The keys that the history had, sorted."""
    owners: Ints
    """The place in `names` of each key. Format 2 also has the keys of positions, which no example matches."""
    usual: Floats
    """How often an impression has a known key of each name, and then how many features, and unknown ones, it has.

    It is 0 for a name that most impressions lack.
    """
    until_ms: int
    """By then the models have had a half-life of live traffic, and nothing more is compared."""
    seen: Floats
    count: int = 0

    @classmethod
    def of(cls, sample: Impressions, until_ms: int) -> Self | None:
        """Half of the sample gives the keys. The other half shows how often those come again, as ids do not."""
        if len(sample) < 2:
            return None
        sets = sample.candidate_sets
        shown = shown_only(sets.features[sets.number], sample.chosen).features
        keys_by_name = [_keys_by_name(shown[row : row + 1], sets.names) for row in range(len(shown))]
        keys: dict[str, set[int]] = defaultdict(set)
        for of_impression in keys_by_name[::2]:
            for name, own_keys in of_impression.items():
                keys[name].update(own_keys)
        names = sorted(keys, key=lambda name: (name == _ITEM_ID, name))[:_MOST_NAMES]
        owners: dict[int, int] = {}
        for place, name in enumerate(names):
            owners |= dict.fromkeys(keys[name], place)
        known, places = np.array(sorted(owners.items())).T.copy()
        found = cls(
            names=names, keys=known, owners=places, usual=np.empty(0), until_ms=until_ms, seen=np.zeros(len(names) + 2)
        )
        held_out = FeatureBatch.of_lists(shown[np.arange(1, len(shown), 2)])
        found.usual = found._counts(held_out).mean(axis=0)
        present = Counter(name for of_impression in keys_by_name for name in of_impression)
        found.usual[: len(names)] *= [2 * present[name] >= len(sample) for name in names]
        return found

    @property
    def listed(self) -> str:
        return _listed([name for name in self.names if name != _ITEM_ID]) or "no features"

    def observe(self, examples: Examples, shown: FeatureBatch) -> list[Alert]:
        alerts = []
        start = 0
        while start < len(examples) and examples.time_ms[start] < self.until_ms:
            stop = min(start + _EXAMPLES - self.count, len(examples))
            rows = np.arange(start, stop)
            self.seen = add_in_order(self.seen, self._counts(shown.only(np.zeros_like(rows), rows)))
            self.count += len(rows)
            if self.count == _EXAMPLES:
                alerts += self._compare(int(examples.time_ms[stop - 1]))
            start = stop
        return alerts

    def _compare(self, time_ms: int) -> list[Alert]:
        """Compares the examples that have been counted with the history. Once they agree, the check is over."""
        difference = self._difference(self.seen / _EXAMPLES)
        has_begun = self.update(bool(difference))
        alerts = [FEATURES_DIFFER.alert(time_ms, difference)] if difference and has_begun else []
        self.seen = np.zeros_like(self.seen)
        self.count = 0
        if not difference:
            self.until_ms = time_ms
        return alerts

    def _counts(self, shown: FeatureBatch) -> Array:
        """Returns a row for each impression, with the columns of `usual`."""
        size = len(shown.context)
        rows = np.repeat(np.arange(size), np.diff(shown.context, append=len(shown.keys)))
        places = np.minimum(np.searchsorted(self.keys, shown.keys), len(self.keys) - 1)
        known = self.keys[places] == shown.keys
        owners = self.owners[places]
        counts = np.zeros((size, len(self.names) + 2))
        counts[rows[known], owners[known]] = 1
        is_feature = shown.keys & CANDIDATE == 0
        counts[:, _FEATURES] = np.bincount(rows, is_feature, size)
        counts[:, _UNKNOWN_FEATURES] = np.bincount(rows, is_feature & ~known, size)
        return counts

    def _difference(self, live: Floats) -> str | None:
        shares = zip(self.names, self.usual, live, strict=False)
        gone = [name for name, usual, now in shares if usual >= _USUAL and now < _GONE * usual]
        more = min(live[_FEATURES:] - self.usual[_FEATURES:])
        if gone:
            return (
                f"Live impressions lack {_listed(gone)}, which the history had, or have other values for it. The models"
                " that backfill trained are blind to that. Send each feature under the history's name and with its"
                ' type, in the event or in the catalogue. A column of [log] users is "user.NAME".'
            )
        if more >= 0.5:
            return (
                f"Live impressions have about {max(round(more), 1)} features more than the history, which had"
                f" {self.listed}. The models that backfill trained know nothing of those yet. If they were meant to,"
                " check that [log] names their columns."
            )
        return None


def _keys_by_name(features: WordLists, names: dict[int, FeatureName]) -> dict[str, list[int]]:
    keys = defaultdict(list)
    for key, name_key in zip(feature_keys(features.words).tolist(), name_keys(features.words).tolist(), strict=True):
        keys[_ITEM_ID if name_key == ID else f'"{names[name_key].name[:80]}"'].append(key)
    return keys


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
