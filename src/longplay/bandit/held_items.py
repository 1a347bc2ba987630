"""Decides for which items a bandit of river's keeps what it has learned. Each snapshot copies all of that.

Snapshots and checkpoints hold pickles of these classes, so their names are part of the stored format.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable

log = logging.getLogger(__name__)

MAX_ITEMS = 50_000
MAX_BYTES = 128 * 2**20
_MIN_ABSENCE = 1000
_FEWEST_BETWEEN_CHECKS = 50


class HeldItems:
    """The items that a bandit knows, and when each was on offer. Times count impressions.

    An item is forgotten once it has been absent for longer than it was on offer.
    """

    def __init__(self, known: Iterable[str] = (), now: int = 0) -> None:
        """Starts with the `known` items, which count as having been on offer all along."""
        self._now = now
        self._next_check = now
        self._held = OrderedDict((item, (0, now)) for item in known)
        """The times at which each item was first and last offered, in the order of the latter."""
        self._forgotten: OrderedDict[str, int] = OrderedDict()
        """Each forgotten item's first time. If it comes back it is kept for longer, so a large catalogue is learned."""
        self._was_full = False

    def add(self, offered: Iterable[str], learned: Iterable[str]) -> None:
        """Takes note of one impression. The bandit has learned something of the items `learned`."""
        self._now += 1
        for item in learned:
            if item not in self._held:
                first = self._forgotten.pop(item, self._now)
                self._held[item] = first, self._now
        for item in offered:
            if item in self._held:
                first, _ = self._held[item]
                self._held[item] = first, self._now
                self._held.move_to_end(item)

    def take_expired(self, bytes_of: Callable[[str], int]) -> list[str]:
        """Returns the items to forget. It looks so seldom that the cost for each impression is constant."""
        if self._now < self._next_check:
            return []
        expired = []
        kept = 0
        kept_bytes = 0
        for item, (first, last) in reversed(self._held.items()):
            if self._now - last > max(last - first, _MIN_ABSENCE):
                expired.append(item)
                continue
            kept += 1
            kept_bytes += bytes_of(item)
            if kept > MAX_ITEMS or kept_bytes > MAX_BYTES:
                expired.append(item)
                self._warn_once(kept - 1)
        for item in reversed(expired):
            first, _ = self._held.pop(item)
            self._forgotten[item] = first
        while len(self._forgotten) > MAX_ITEMS:
            self._forgotten.popitem(last=False)
        self._next_check = self._now + max(len(self._held) // 20, _FEWEST_BETWEEN_CHECKS)
        return expired

    def _warn_once(self, items: int) -> None:
        if not self._was_full:
            self._was_full = True
            log.warning(
                "A river bandit is full with %d items, and now forgets those that were offered longest ago. Give it"
                " fewer items or a smaller context, or use the default model.",
                items,
            )
