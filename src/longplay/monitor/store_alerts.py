"""The alerts on the catalogue and on history: ids that are unknown, and limits that are passed."""

import numpy as np
from msgspec import Struct, field

from longplay.schemas.alerts import MISSING_CATEGORY, STORE_FULL, TOO_MANY_FEATURES, UNKNOWN_ITEMS, Alert
from longplay.schemas.columns import Array, Ints
from longplay.schemas.events import MAX_EVENT_FEATURES
from longplay.schemas.standing import Latch, Standing
from longplay.schemas.times import DAY_MS

_LASTS_MS = DAY_MS
"""A limit counts as passed for so long after the last time."""
_BLOCK = 1000
"""The share of unknown ids is judged once in so many impressions."""
_BLOCKS_REMEMBERED = 100
_MOST = 0.5
_RISE = 0.05
_VECTORS = "vectors"


class StoreLimits(Struct):
    passed_ms: dict[str, int] = {}
    """The last time at which each setting's limit made the store drop something."""
    left_out_vector: tuple[str, int] | None = None
    """The first name of a vector for which the store had no room, and the time from which its record counts."""

    def leave_out_vector(self, name: str, time_ms: int) -> None:
        self.left_out_vector = self.left_out_vector or (name, time_ms)

    def check_vectors(self, time_ms: Ints, noted: int) -> list[Alert]:
        """Raises an alert at the first impression that may lack a dot product. The store has `noted` names."""
        if self.left_out_vector is None or _VECTORS in self.passed_ms:
            return []
        name, from_ms = self.left_out_vector
        affected_ms = time_ms[time_ms >= from_ms]
        if not len(affected_ms):
            return []
        self.passed_ms[_VECTORS] = int(affected_ms[0])
        message = (
            f'The catalogue has had vectors under {noted} names, which is the limit. So those under "{name[:100]}", and'
            " under any later name, give no dot product. Send vectors under the names that are already in use."
        )
        return [STORE_FULL.alert(self.passed_ms[_VECTORS], message, about=_VECTORS)]

    def passed(self, setting: str, limit: int, time_ms: int) -> list[Alert]:
        was_passed = setting in self.passed_ms and time_ms < self.passed_ms[setting] + _LASTS_MS
        self.passed_ms[setting] = time_ms
        if was_passed:
            return []
        dropped = "plays of the users who have not listened" if "history" in setting else "records that were not sent"
        message = (
            f"{setting} is {limit:,}, and there are more. So the {dropped} for longest are dropped. Raise it, if the"
            " workers and the servers have the memory."
        )
        return [STORE_FULL.alert(time_ms, message, about=setting.replace("] ", ".").removeprefix("["))]

    def is_standing(self, time_ms: int) -> bool:
        return any(time_ms < passed_ms + _LASTS_MS for passed_ms in self.passed_ms.values())


class LookUpAlerts(Struct):
    """Watches what the catalogue makes of the impressions, in blocks of a fixed number of them."""

    impressions: int = 0
    candidates: int = 0
    unknown: int = 0
    too_large: int = 0
    """These four count the present block."""
    usual_share: float = 0.0
    blocks: int = 0
    """How many blocks `usual_share` rests on."""
    unknown_items: Latch = field(default_factory=Latch)
    too_many_features: Latch = field(default_factory=Latch)
    missing_category: Latch = field(default_factory=Latch)

    def observe(
        self, time_ms: Ints, candidates: Ints, unknown: Ints, is_too_large: Array, categories_ms: dict[str, int]
    ) -> list[Alert]:
        """`candidates` is 0 for an impression from a time when the catalogue had no items.

        `categories_ms` has the time from which the catalogue has had each category of `[history] by`.
        """
        alerts = []
        start = 0
        while start < len(time_ms):
            rows = slice(start, start + _BLOCK - self.impressions)
            self.impressions += len(time_ms[rows])
            self.candidates += int(candidates[rows].sum())
            self.unknown += int(np.minimum(unknown[rows], candidates[rows]).sum())
            too_large = np.flatnonzero(is_too_large[rows])
            self.too_large += len(too_large)
            if len(too_large) and self.too_many_features.update(True):
                alerts.append(_too_many_features(int(time_ms[rows][too_large[0]])))
            if self.impressions == _BLOCK:
                last_ms = int(time_ms[rows][-1])
                alerts += self._close_block(last_ms)
                lacking = [name for name, from_ms in categories_ms.items() if from_ms > last_ms]
                if self.missing_category.update(bool(lacking)):
                    alerts.append(_missing_category(lacking[0], last_ms))
            start = rows.stop
        return alerts

    def standing(self) -> Standing:
        return Standing(
            {
                UNKNOWN_ITEMS: self.unknown_items.standing,
                TOO_MANY_FEATURES: self.too_many_features.standing,
                MISSING_CATEGORY: self.missing_category.standing,
            }
        )

    def _close_block(self, time_ms: int) -> list[Alert]:
        alerts = []
        if self.candidates:
            share = self.unknown / self.candidates
            has_risen = self.blocks > 0 and share > 2 * self.usual_share + _RISE
            if self.unknown_items.update(has_risen or share > _MOST):
                alerts.append(_unknown_items(share, self.usual_share if self.blocks else None, time_ms))
            if not self.unknown_items.standing:
                self.blocks = min(self.blocks + 1, _BLOCKS_REMEMBERED)
                # The usual share falls at the rate of a mean, and rises ten times as slowly, so a creep shows too.
                slowness = 10 if self.blocks > 1 and share > self.usual_share else 1
                self.usual_share += (share - self.usual_share) / (self.blocks * slowness)
        self.too_many_features.update(self.too_large > 0)
        self.impressions = 0
        self.candidates = 0
        self.unknown = 0
        self.too_large = 0
        return alerts


def _unknown_items(share: float, usual: float | None, time_ms: int) -> Alert:
    before = "" if usual is None else f", where {usual:.0%} is usual"
    message = (
        f"{share:.0%} of recent candidates are ids that the catalogue lacks{before}. Policies know nothing of them but"
        " their ids. Check that new items are sent to the topic items, under the ids that the candidates have."
    )
    return UNKNOWN_ITEMS.alert(time_ms, message)


def _too_many_features(time_ms: int) -> Alert:
    message = (
        "With the catalogue's features, some impressions are past the limits of an event, such as"
        f" {MAX_EVENT_FEATURES:,} features in all. They train policies by the shown item, and cannot evaluate them."
        " Send fewer candidates, or give the items fewer features."
    )
    return TOO_MANY_FEATURES.alert(time_ms, message)


def _missing_category(name: str, time_ms: int) -> Alert:
    message = (
        f'[history] by names "{name}", and no item of the catalogue has a category of that name. So history says'
        " nothing by it. Check the name, and send the items to the catalogue."
    )
    return MISSING_CATEGORY.alert(time_ms, message)
