"""Checks, for as long as impressions come, that they still carry the features that they have had so far.

Features are hashed by the time a learner sees them, and a category's keys change with its values. So it counts the
categories of the context, with the position, and of a candidate, and follows each number by its key.
"""

import numpy as np
from msgspec import Struct, field

from longplay.features.batch import FeatureBatch
from longplay.features.scan import CANDIDATE, MAGNITUDE
from longplay.kernels.compiling import kernel
from longplay.schemas.alerts import FEATURES_DIFFER, Alert
from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.packed import Examples

_BLOCK = 500
"""How many impressions are compared at a time."""
_SIDES = "the context", "each candidate"
_CONTEXT = 0
_CATEGORIES = 0
_NUMBER_COUNTERS = 256
_FEWEST_BLOCKS = 2
_REMEMBERED_BLOCKS = 1000
_LEAST_LOSS = 0.75
"""The smallest loss that counts, in features per impression. Features that only some have vary with the traffic."""


def _no_counts() -> Floats:
    return np.zeros((len(_SIDES), 1 + _NUMBER_COUNTERS))


class LiveFeatures(Struct):
    """Compares the features of each block of impressions with those of the earlier blocks.

    Its arrays have a row for each of `_SIDES`, with one counter for all categories and many for the numbers.
    """

    block: Floats = field(default_factory=_no_counts)
    count: int = 0
    pending: Floats | None = None
    """The means of the last block. A loss may have begun in it, so it becomes usual only once the next has passed."""
    usual: Floats = field(default_factory=_no_counts)
    variance: Floats = field(default_factory=_no_counts)
    blocks: int = 0
    since_ms: int | None = None
    """The time at which the active alert began."""

    @property
    def standing(self) -> bool:
        return self.since_ms is not None

    def observe(self, examples: Examples, shown: FeatureBatch, half_life_ms: int) -> list[Alert]:
        """Counts the features of these examples, and returns an alert if a loss begins.

        After `half_life_ms` the models have learned to do without what is lost, and the alert ends.
        """
        alerts = []
        start = 0
        while start < len(examples):
            stop = min(start + _BLOCK - self.count, len(examples))
            _count(shown.keys, shown.context, shown.start, shown.stop, start, stop, self.block)
            self.block[_CONTEXT, _CATEGORIES] += np.count_nonzero(examples.position[start:stop] >= 0)
            self.count += stop - start
            start = stop
            if self.count == _BLOCK:
                alerts += self._close_block(int(examples.time_ms[stop - 1]), half_life_ms)
        return alerts

    def _close_block(self, time_ms: int, half_life_ms: int) -> list[Alert]:
        means = self.block / _BLOCK
        self.block = _no_counts()
        self.count = 0
        if self.since_ms is not None and time_ms >= self.since_ms + half_life_ms:
            self.blocks = 0
        lost = self.usual - means
        least = np.maximum(4 * np.sqrt(self.variance), np.maximum(_LEAST_LOSS, self.usual / 10))
        is_lost = (lost >= least) & (self.blocks >= _FEWEST_BLOCKS)
        if not is_lost.any():
            self._learn(self.pending)
            self.pending = means
            self.since_ms = None
            return []
        self.pending = None
        if self.standing:
            return []
        self.since_ms = time_ms
        return [FEATURES_DIFFER.alert(time_ms, _message(lost * is_lost), about="live")]

    def _learn(self, means: Floats | None) -> None:
        if means is None:
            return
        self.blocks += 1
        share = 1 / min(self.blocks, _REMEMBERED_BLOCKS)
        step = means - self.usual
        self.usual = self.usual + share * step
        self.variance = (1 - share) * (self.variance + share * step * step)


def _message(lost: Floats) -> str:
    losses = []
    for side, own in zip(_SIDES, lost, strict=True):
        counts = {"categorical": round(own[_CATEGORIES]), "numeric": round(own.sum() - own[_CATEGORIES])}
        kinds = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        if kinds:
            losses.append(f"{kinds} in {side}")
    return (
        f"The last {_BLOCK} impressions lack features that earlier ones had: about {', and '.join(losses)}. The models"
        " rank without them. Look for a release that dropped or renamed them, or changed their type."
    )


@kernel
def _count(keys: Array, context: Ints, starts: Ints, stops: Ints, start: int, stop: int, block: Floats) -> None:
    """Adds the context and the shown candidate of each impression from `start` up to `stop`."""
    for i in range(start, stop):
        for side in range(len(block)):
            if side == _CONTEXT:
                first_key = context[i]
                end_key = starts[i]
            else:
                first_key = starts[i]
                end_key = stops[i]
            for n in range(first_key, end_key):
                if keys[n] & MAGNITUDE:
                    block[side, 1 + (keys[n] >> 8) % _NUMBER_COUNTERS] += 1
                elif not keys[n] & CANDIDATE:
                    block[side, _CATEGORIES] += 1
