"""Histograms of recent listening times, for the dashboard alone: no reward depends on it."""

from contextlib import suppress
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.config.plan import Plan
from longplay.kernels.compiling import kernel
from longplay.rewards.calibration import CalibratedReward
from longplay.rewards.exposure import ShownReward
from longplay.rewards.functions import Listening
from longplay.rewards.moments import UNKNOWN, MomentTable
from longplay.schemas.columns import Floats, Ints, objects
from longplay.schemas.errors import LongplayError
from longplay.schemas.monitor import Curve, Distribution, GroupsRecord

EDGES_S = 2 ** (np.arange(34) / 2)
"""The upper edges of the bins: two to each doubling, from a second to a day."""

_CURVE_S = np.geomspace(0.5, EDGES_S[-1], 500)
# These keep a record under Kafka's 1 MB.
_MOST_CELLS = 100
_MOST_CURVES = 300
_MOST_POINTS = 128


class Histograms(Struct):
    """A histogram of listening times for each co-cluster, in which streams fade with age.

    Weights are as of the start of `era`, which is a time in half-lives. A later stream weighs more than 1.
    """

    bins: Floats
    """The weights by user cluster, item cluster and bin."""
    era: int = 0

    @classmethod
    def empty(cls, users: int = 0, items: int = 0) -> Self:
        return cls(np.zeros((users, items, len(EDGES_S))))

    def observe(self, users: Ints, items: Ints, time_ms: Ints, listen_s: Floats, half_life_ms: int) -> None:
        rows, columns, bins = self.bins.shape
        kept = (listen_s != 0) & (users >= 0) & (users < rows) & (items >= 0) & (items < columns)
        bin_of_stream = np.minimum(np.searchsorted(EDGES_S, listen_s[kept]), bins - 1)
        places = (users[kept] * columns + items[kept]) * bins + bin_of_stream
        self.era = _count(self.bins.reshape(-1, copy=False), self.era, places, time_ms[kept], int(half_life_ms))

    def regroup(self, groups: GroupsRecord, time_ms: int, half_life_ms: int) -> None:
        """Takes the new shape. A cell that has changed forgets as much of its past as its moments have."""
        old = self.bins
        totals = self._streams(time_ms, half_life_ms).sum(axis=-1)
        self.bins = self.empty(len(groups.users), len(groups.items)).bins
        for cell in groups.cells:
            user = cell.user or 0
            item = cell.item or 0
            if user < old.shape[0] and item < old.shape[1] and totals[user, item] > 0:
                self.bins[user, item] = old[user, item] * min(cell.streams / totals[user, item], 1)

    def report(self, plan: Plan, grouping: str | None, table: MomentTable, time_ms: int) -> list[Distribution]:
        """Reports the busiest cells, each with the curves of the rewards that use this grouping."""
        rewards = {
            name: reward
            for name, reward in plan.rewards.items()
            if reward.grouping == grouping and not isinstance(reward, CalibratedReward | ShownReward)
        }
        streams = self._streams(time_ms, plan.settings.moments.half_life).round(1)
        totals = streams.sum(axis=-1).ravel()
        most = min(np.count_nonzero(totals), _MOST_CELLS, _MOST_CURVES // max(len(rewards), 1))
        seconds = _CURVE_S[: np.searchsorted(_CURVE_S, plan.settings.join.window / 1000) + 1]
        listening = Listening(seconds, objects([None] * len(seconds)))
        found = []
        for place in np.argsort(-totals, kind="stable")[:most].tolist():
            user, item = divmod(place, streams.shape[1])
            users = np.full(len(seconds), user if grouping else UNKNOWN)
            items = np.full(len(seconds), item if grouping else UNKNOWN)
            group = table.look_up(users, items, time_ms, seconds, plan.settings.moments)
            curves = {}
            for name, reward in rewards.items():
                with suppress(LongplayError):  # the user's own function need not take lengths that never occur
                    earned = reward(listening, group)
                    if earned.any():
                        curves[name] = _curve(seconds, earned)
            found.append(
                Distribution(
                    user=user if grouping else None,
                    item=item if grouping else None,
                    mean_s=float(group.mean_s[0]),
                    streams=streams[user, item].tolist(),
                    curves=curves,
                )
            )
        return found

    def _streams(self, time_ms: int, half_life_ms: int) -> Floats:
        streams: Floats = self.bins * 0.5 ** (time_ms / half_life_ms - self.era)
        return streams


def _curve(seconds: Floats, earned: Floats) -> Curve:
    """Makes a reward's curve, without the points that lie between two of their own height."""
    earned = earned.round(3)
    changes = np.diff(earned) != 0
    points = np.flatnonzero(np.append(True, changes) | np.append(changes, True))
    if len(points) > _MOST_POINTS:
        points = points[np.linspace(0, len(points) - 1, _MOST_POINTS).astype(int)]
    return Curve(listen_s=seconds[points].round(2).tolist(), reward=earned[points].tolist())


@kernel
def _count(bins: Floats, era: int, places: Ints, time_ms: Ints, life_ms: int) -> int:
    """Adds each stream to its place in `bins`, and returns the new era. All bins fade whenever an era begins."""
    for n in range(len(places)):
        if time_ms[n] // life_ms > era:
            fade = 0.5 ** float(time_ms[n] // life_ms - era)
            era = time_ms[n] // life_ms
            for place in range(len(bins)):
                bins[place] *= fade
        bins[places[n]] += 2 ** (time_ms[n] % life_ms / life_ms)
    return era
