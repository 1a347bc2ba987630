"""The clusters and their moments at one time, in the form in which they are published and looked up."""

import math
from collections.abc import Iterator
from typing import Self

import numpy as np
from msgspec import Struct

from longplay.groups.clusters import Clusters
from longplay.rewards.moments import UNKNOWN, Memory, MomentTable
from longplay.schemas.columns import Floats, id_hashes
from longplay.schemas.moments import CellMoments, MomentsAnswer
from longplay.schemas.results import GroupMoments
from longplay.schemas.times import NEVER_MS, rfc3339


class FrozenGrouping(Struct):
    users: Clusters
    items: Clusters
    cells: Floats
    """The mean, the deviation and the streams of each co-cluster. The last row and column are for the unknown."""
    clustered: bool = False

    @classmethod
    def of(cls, users: Clusters, items: Clusters, table: MomentTable, time_ms: int, settings: Memory) -> Self:
        rows, columns = (np.append(np.arange(size - 1), UNKNOWN) for size in table.cells.shape[:2])
        places = rows.repeat(len(columns)), np.tile(columns, len(rows))
        moments = table.look_up(*places, time_ms, np.zeros(len(places[0])), settings)
        cells = np.column_stack([moments.mean_s, moments.std_s, table.streams(time_ms, settings)[places]])
        return cls(
            users=users,
            items=items,
            cells=cells.reshape(len(rows), len(columns), -1),
            clustered=bool(len(items.members)),
        )

    def moments(self, user: int, item: int) -> GroupMoments:
        mean_s, std_s, _ = self.cells[user, item].tolist()
        sides = None if user == UNKNOWN else user, None if item == UNKNOWN else item
        if math.isnan(mean_s):
            return GroupMoments(*sides, None, None, None)
        return GroupMoments(*sides, mean_s, std_s, 1 / mean_s)


class FrozenMoments(Struct):
    time_ms: int
    overall: FrozenGrouping
    groupings: dict[str, FrozenGrouping]

    def look_up(self, user: str, item: str) -> MomentsAnswer:
        """An empty id is one that no cluster has."""
        user_key, item_key = id_hashes([user, item])[:, 0].tolist()
        groups = {
            name: each.moments(each.users.of_id(user_key), each.items.of_id(item_key))
            for name, each in self.groupings.items()
        }
        time = rfc3339(self.time_ms) if self.time_ms > NEVER_MS else None
        return MomentsAnswer(groups, self.overall.moments(UNKNOWN, UNKNOWN), time)

    def cells(self) -> Iterator[tuple[str, CellMoments]]:
        """Each co-cluster, under its public key. A grouping has none until its first job has ended."""
        time = rfc3339(self.time_ms)
        for name, grouping in self.groupings.items():
            for user, row in enumerate(grouping.cells[:-1, :-1].tolist() if grouping.clustered else ()):
                for item, (mean_s, std_s, streams) in enumerate(row):
                    yield (
                        f"{name}/{user}/{item}",
                        CellMoments(mean_s=mean_s, std_s=std_s, gamma=1 / mean_s, streams=streams, time=time),
                    )
