"""This module keeps any one account, such as a crawler or a stream farm, from deciding a verdict or blinding a ramp.

Whether an impression counts depends on earlier impressions alone, so every estimate stays unbiased for those that do.
The noise in a sum of n impressions grows as √n. So an account may have about that many, and then cannot move the sum
by more than chance does. One that behaves as no person does has none, once it would move a sum by that much.
"""

from collections.abc import Mapping
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.kernels.compiling import inlined, kernel
from longplay.schemas.alerts import DOMINANT_ACCOUNT, Alert
from longplay.schemas.columns import Array, Floats, Ints, Objects, is_in
from longplay.schemas.times import NEVER_MS, WEEK_MS
from longplay.shadow.verdicts.checks.finding import FEWEST_USERS

MAX_REWARDS = 9
"""How many rewards are watched, which is as many as a goal can name."""
_SLOTS = 4096
"""How many accounts are tracked. Each slot is held by the busiest of the accounts whose hashes lead to it."""
_OWN_VOTES = 8
"""The votes that an account's own impression gives it.

So it keeps its slot while it has a ninth of the traffic there.
"""
_VOTES, _COUNTED, _IMPRESSIONS, _PLAYED = range(4)
"""The columns of a slot. One follows for each reward."""
_HALF_LIFE_MS = WEEK_MS
_REVIEW_EVERY = 1000
"""After so many impressions the counts fade, and a dominant account is looked for."""

_LEAST_QUOTA = 30
_TIMES_THE_MEAN = 4
"""No account is limited below so many times the mean account's impressions, or for under so many times its rate."""
_NEVER = 0.01
"""An account never plays if it plays under this share of what others do."""

_DOMINANT_SHARE = 0.02
_DOMINANT_IMPRESSIONS = 100
_TIMES_THE_NEXT = 30
_TIMES_THE_RATE = 8


class Accounts(Struct):
    """The recent impressions, plays and rewards of the busiest accounts."""

    rewards: list[str]
    """The rewards that are watched."""
    hashes: Ints
    """The hash of the account in each slot."""
    slots: Floats
    """The counts of the account in each slot, which fade."""
    recent: Floats
    """The same columns over all accounts, which fade too."""
    impressions: int = 0
    """How many impressions have ever come."""
    occupied: int = 0
    reviewed_ms: int = NEVER_MS
    dominant: dict[int, str] = {}
    """What is still to be said of a dominant account, by slot. It is "" once its alert has been raised."""

    @classmethod
    def empty(cls, rewards: list[str]) -> Self:
        columns = _PLAYED + 1 + len(rewards)
        return cls(
            rewards=rewards,
            hashes=np.zeros(_SLOTS, np.int64),
            slots=np.zeros((_SLOTS, columns)),
            recent=np.zeros(columns),
        )

    def follow(self, rewards: list[str]) -> None:
        """Starts the counts again if the rewards have changed. The quotas keep their size."""
        if rewards != self.rewards:
            empty = self.empty(rewards)
            self.rewards = rewards
            self.hashes = empty.hashes
            self.slots = empty.slots
            self.recent = empty.recent
            self.occupied = 0
            self.dominant = {}

    def observe(
        self, ids: Objects, user_hashes: Ints, time_ms: Ints, listen_s: Floats, rewards: Mapping[str, Floats]
    ) -> tuple[Array, list[Alert]]:
        """Returns which impressions are limited, and an alert for each account that has become dominant."""
        earned = np.column_stack([np.ones(len(ids)), listen_s > 0, *(rewards[name] for name in self.rewards)])
        limited = np.zeros(len(ids), bool)
        alerts: list[Alert] = []
        start = 0
        while start < len(ids):
            rows = slice(start, min(start + _REVIEW_EVERY - self.impressions % _REVIEW_EVERY, len(ids)))
            alerts += self._alerts(ids[rows], user_hashes[rows], time_ms[rows])
            self.occupied = _limit(
                hashes=self.hashes,
                slots=self.slots,
                recent=self.recent,
                impressions=self.impressions,
                occupied=self.occupied,
                user_hashes=user_hashes[rows],
                earned=earned[rows],
                limited=limited[rows],
            )
            self.impressions += rows.stop - start
            if self.impressions % _REVIEW_EVERY == 0:
                self._review(int(time_ms[rows][-1]))
            start = rows.stop
        return limited, alerts

    def forget(self, user_hashes: Ints) -> None:
        self._vacate(is_in(self.hashes, user_hashes))

    def _vacate(self, gone: Array) -> None:
        self.hashes[gone] = 0
        self.slots[gone] = 0
        self.occupied = int(np.count_nonzero(self.slots[:, _IMPRESSIONS]))
        self.dominant = {slot: text for slot, text in self.dominant.items() if not gone[slot]}

    def _review(self, time_ms: int) -> None:
        """Fades the counts, frees the slots that have faded away, and looks for dominant accounts."""
        if self.reviewed_ms > NEVER_MS:
            kept = 0.5 ** ((time_ms - self.reviewed_ms) / _HALF_LIFE_MS)
            self.slots *= kept
            self.recent *= kept
        self.reviewed_ms = time_ms
        counts = self.slots[:, _IMPRESSIONS]
        self._vacate((counts > 0) & (counts < 0.5))
        shares = counts / max(self.recent[_IMPRESSIONS], 1)
        self.dominant = {slot: text for slot, text in self.dominant.items() if shares[slot] >= _DOMINANT_SHARE / 2}
        if self.occupied < FEWEST_USERS:
            return
        busiest = np.flatnonzero((shares >= _DOMINANT_SHARE) & (counts >= _DOMINANT_IMPRESSIONS))
        for slot in busiest.tolist():
            oddity = None if slot in self.dominant else self._oddity(slot)
            if oddity:
                self.dominant[slot] = f"One account has {shares[slot]:.1%} of recent impressions, and {oddity}."

    def _oddity(self, slot: int) -> str | None:
        """Returns how a busy account differs from a heavy listener, who may well have as large a share."""
        own = self.slots[slot]
        others = self.recent - own
        expected = others * own[_IMPRESSIONS] / max(others[_IMPRESSIONS], 1)
        if expected[_PLAYED] >= 1 / _NEVER and own[_PLAYED] < _NEVER * expected[_PLAYED]:
            return "next to never plays"
        for column, name in enumerate(["plays", *self.rewards], _PLAYED):
            usual = expected[column] + 2 * expected[column] ** 0.5
            if own[column] >= max(_LEAST_QUOTA, _TIMES_THE_RATE * usual):
                return f"{own[column] / self.recent[column]:.0%} of all {name}"
        times = own[_IMPRESSIONS] / np.delete(self.slots[:, _IMPRESSIONS], slot).max()
        return f"{times:,.0f} times as many as any other" if times >= _TIMES_THE_NEXT else None

    def _alerts(self, ids: Objects, user_hashes: Ints, time_ms: Ints) -> list[Alert]:
        """Returns an alert for each dominant account that is among these impressions.

        It waits for one, since no id is kept to name the account by.
        """
        first_rows = []
        for slot, text in self.dominant.items():
            if text:
                rows = np.flatnonzero(user_hashes == self.hashes[slot])
                if len(rows):
                    first_rows.append((int(rows[0]), slot))
        alerts = []
        for row, slot in sorted(first_rows):
            message = (
                f'{self.dominant[slot]} One of them is "{ids[row][:200]}". Verdicts and ramps limit what it counts for,'
                " but models and moments learn from all of it. If it is no person, stop sending its events."
            )
            self.dominant[slot] = ""
            at_ms = int(time_ms[row])
            alerts.append(DOMINANT_ACCOUNT.alert(at_ms, message, about=slot))
        return alerts


@kernel
def _limit(
    hashes: Ints,
    slots: Floats,
    recent: Floats,
    impressions: int,
    occupied: int,
    user_hashes: Ints,
    earned: Floats,
    limited: Array,
) -> int:
    """Fills `limited`, and counts the impressions. Returns how many slots are occupied."""
    for i in range(len(user_hashes)):
        slot = (user_hashes[i] >> 32) & (_SLOTS - 1)
        own = slots[slot]
        if own[_IMPRESSIONS] and hashes[slot] != user_hashes[i]:
            own[_VOTES] -= 1
        if own[_VOTES] <= 0:
            if own[_IMPRESSIONS] == 0:
                occupied += 1
            hashes[slot] = user_hashes[i]
            for column in range(len(own)):
                own[column] = 0
        is_tracked = hashes[slot] == user_hashes[i]
        if is_tracked and occupied >= FEWEST_USERS and own[_IMPRESSIONS] >= _LEAST_QUOTA:
            limited[i] = _has_had_its_share(own, recent, impressions + i, occupied)
        for column in range(earned.shape[1]):
            recent[_IMPRESSIONS + column] += earned[i, column]
        if is_tracked:
            for column in range(earned.shape[1]):
                own[_IMPRESSIONS + column] += earned[i, column]
            own[_VOTES] += _OWN_VOTES
            if not limited[i]:
                own[_COUNTED] += 1
    return occupied


@inlined
def _has_had_its_share(own: Floats, recent: Floats, impressions: int, occupied: int) -> bool:
    # What is recent fades, so the allowances are the recent traffic's part of √n.
    part = recent[_IMPRESSIONS] / impressions
    quota = max(part * np.sqrt(impressions) / 2, _TIMES_THE_MEAN * recent[_IMPRESSIONS] / occupied, _LEAST_QUOTA)
    if own[_COUNTED] >= quota:
        return True
    size = own[_IMPRESSIONS] / max(recent[_IMPRESSIONS] - own[_IMPRESSIONS], 1.0)
    for column in range(_PLAYED, len(own)):
        expected = size * (recent[column] - own[column])
        if abs(own[column] - expected) > max(np.sqrt(part * recent[column]), _LEAST_QUOTA / 3):
            never_plays = column == _PLAYED and own[column] < _NEVER * expected
            if never_plays or own[column] > _TIMES_THE_MEAN * expected:
                return True
    return False
