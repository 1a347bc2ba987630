"""The periodic job clusters recent streams, and matches the result to the clusters before it."""

import numpy as np
from msgspec import Struct

from longplay.config.settings import MomentSettings
from longplay.groups.clusters import Clusters, Streams
from longplay.groups.methods import GroupingMethod
from longplay.rewards.moments import UNKNOWN, MomentTable
from longplay.schemas.columns import Floats, Ints

HISTORY_USER = 1
"""The column of `history_rows` that has the user's key."""


class Regrouping(Struct):
    users: Clusters
    items: Clusters
    fitted: MomentTable
    kept: Floats
    """The share of each cell of the table that is the same as before."""
    moved: float | None = None
    """The share of listening whose co-cluster has changed, of that which had one. It is None if none had."""
    streams: int = 0
    """How many streams were clustered."""


def history_rows(time_ms: Ints, user_keys: Ints, item_keys: Ints, listen_s: Floats) -> Ints:
    """Returns a row for each stream: its time, the keys of its user and item, and its microseconds."""
    rows: Ints = np.column_stack([time_ms, user_keys, item_keys, np.rint(listen_s * 1e6).astype(np.int64)])
    return rows[listen_s > 0]


def regroup(
    method: GroupingMethod, history: Ints, old_users: Clusters, old_items: Clusters, settings: MomentSettings
) -> Regrouping:
    time_ms, user_keys, item_keys, listen_us = history.T
    streams = Streams.of(user_keys, item_keys, listen_us / 1e6)
    previous = (old_users, old_items) if len(old_users.members) else None
    found_users, found_items = method(streams, previous)
    new_users, users_kept = _renumbered(found_users, old_users, streams.user_keys, streams.users)
    new_items, items_kept = _renumbered(found_items, old_items, streams.item_keys, streams.items)

    users = new_users.of(streams.user_keys)[streams.users]
    items = new_items.of(streams.item_keys)[streams.items]
    fitted = MomentTable.empty(new_users.count, new_items.count)
    fitted.observe(users, items, time_ms.copy(), streams.listen_s, settings)

    users_before = old_users.of(streams.user_keys)[streams.users]
    items_before = old_items.of(streams.item_keys)[streams.items]
    known = (users_before != UNKNOWN) & (items_before != UNKNOWN)
    changed = (users_before != users) | (items_before != items)
    moved = float(np.average(changed[known], weights=streams.listen_s[known])) if previous and known.any() else None
    kept = np.outer(np.append(users_kept, 1), np.append(items_kept, 1))
    return Regrouping(users=new_users, items=new_items, fitted=fitted, kept=kept, moved=moved, streams=len(history))


def _renumbered(found: Clusters, old: Clusters, keys: Ints, owners: Ints) -> tuple[Clusters, Floats]:
    return found.renumbered(old, np.bincount(owners)[np.searchsorted(keys, found.members)])
