"""The periodic job: cluster recent streams, and match the result to the clusters before it."""

from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from longplay.groups.clusters import Clusters
from longplay.groups.methods import GroupingMethod, Streams
from longplay.rewards.moments import MomentTable
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.settings import MomentSettings, must_be_positive
from longplay.schemas.times import Duration


class Timing(Struct, frozen=True):
    """When a grouping is made again, and from what."""

    every: Duration = Duration("1d")
    delay: Duration | None = None
    history: Duration = Duration("28d")
    max_streams: Annotated[int, Meta(ge=1, le=100_000_000)] = 10_000_000

    def __post_init__(self) -> None:
        must_be_positive(every=self.every, history=self.history)
        if self.delay_ms > self.every:
            raise ValueError("delay is longer than every. Each result must take effect before the next job starts.")
        if self.history < self.every:
            raise ValueError("history is shorter than every, so some streams would never be clustered. Raise it.")

    @property
    def delay_ms(self) -> int:
        return min(self.every // 10, Duration("10m")) if self.delay is None else self.delay


class Regrouping(Struct):
    users: Clusters
    items: Clusters
    fitted: MomentTable
    kept: Floats
    """For each cell of the table, the share of it that is the same as before."""


def regroup(
    method: GroupingMethod, history: Ints, old_users: Clusters, old_items: Clusters, settings: MomentSettings
) -> Regrouping:
    """`history` has a row for each stream: its time, the hashes of its user and item, and its microseconds."""
    user_hashes, users = np.unique(history[:, 1], return_inverse=True)
    item_hashes, items = np.unique(history[:, 2], return_inverse=True)
    listen_s = history[:, 3] / 1e6
    previous = (old_users.of(user_hashes), old_items.of(item_hashes)) if len(old_users.members) else None
    user_labels, item_labels = method(Streams(users, items, listen_s), previous)

    new_users, users_kept = Clusters(method.users, user_hashes, user_labels).renumbered(old_users, np.bincount(users))
    new_items, items_kept = Clusters(method.items, item_hashes, item_labels).renumbered(old_items, np.bincount(items))
    fitted = MomentTable.empty(method.users, method.items)
    fitted.observe(new_users.labels[users], new_items.labels[items], history[:, 0].copy(), listen_s, settings)
    return Regrouping(new_users, new_items, fitted, np.outer(np.append(users_kept, 1), np.append(items_kept, 1)))
