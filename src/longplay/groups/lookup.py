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
    """One grouping's clusters, and the moments of its co-clusters at one time."""

    users: Clusters
    items: Clusters
    cells: Floats
    """The mean, the deviation and the streams of each co-cluster. The last row and column are for the unknown."""
    clustered: bool = False
    """Whether its first clustering job has ended."""

    @classmethod
    def of(cls, users: Clusters, items: Clusters, table: MomentTable, time_ms: int, settings: Memory) -> Self:
        row_count, column_count, _ = table.cells.shape
        rows = np.append(np.arange(row_count - 1), UNKNOWN)
        columns = np.append(np.arange(column_count - 1), UNKNOWN)
        cell_users = rows.repeat(column_count)
        cell_items = np.tile(columns, row_count)
        moments = table.look_up(cell_users, cell_items, time_ms, np.zeros(len(cell_users)), settings)
        streams = table.streams(time_ms, settings)[cell_users, cell_items]
        cells = np.column_stack([moments.mean_s, moments.std_s, streams])
        return cls(
            users=users,
            items=items,
            cells=cells.reshape(row_count, column_count, -1),
            clustered=bool(len(items.members)),
        )

    def moments(self, user: int, item: int) -> GroupMoments:
        mean_s, std_s, _ = self.cells[user, item].tolist()
        known_user = None if user == UNKNOWN else user
        known_item = None if item == UNKNOWN else item
        if math.isnan(mean_s):
            return GroupMoments(user=known_user, item=known_item, mean_s=None, std_s=None, gamma=None)
        return GroupMoments(user=known_user, item=known_item, mean_s=mean_s, std_s=std_s, gamma=1 / mean_s)


class FrozenMoments(Struct):
    """The moments of all streams, and of every grouping, at one time."""

    time_ms: int
    overall: FrozenGrouping
    groupings: dict[str, FrozenGrouping]

    def look_up(self, user: str, item: str) -> MomentsAnswer:
        """Returns the moments of this user and item in each grouping. An empty id is one that no cluster has."""
        user_key, item_key = id_hashes([user, item])[:, 0].tolist()
        groups = {
            name: each.moments(each.users.of_id(user_key), each.items.of_id(item_key))
            for name, each in self.groupings.items()
        }
        time = rfc3339(self.time_ms) if self.time_ms > NEVER_MS else None
        return MomentsAnswer(groups=groups, overall=self.overall.moments(UNKNOWN, UNKNOWN), time=time)

    def cells(self) -> Iterator[tuple[str, CellMoments]]:
        """Yields each co-cluster, under its public key. A grouping has none until its first job has ended."""
        time = rfc3339(self.time_ms)
        for name, grouping in self.groupings.items():
            if not grouping.clustered:
                continue
            for user, row in enumerate(grouping.cells[:-1, :-1].tolist()):
                for item, (mean_s, std_s, streams) in enumerate(row):
                    cell = CellMoments(mean_s=mean_s, std_s=std_s, gamma=1 / mean_s, streams=streams, time=time)
                    yield f"{name}/{user}/{item}", cell
