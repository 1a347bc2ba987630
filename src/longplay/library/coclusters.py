"""The function `cocluster`, which clusters the users and items of a table of listening."""

from typing import Any, NamedTuple

import numpy as np

from longplay.groups import itcc
from longplay.groups.itcc import MAX_CLUSTERS
from longplay.library.arguments import Column, check_rows, seconds
from longplay.schemas.columns import Ints
from longplay.schemas.errors import LongplayError


class Coclusters(NamedTuple):
    """The cluster of each user and of each item that has a stream, by its id."""

    users: dict[Any, int]
    items: dict[Any, int]


def cocluster(
    users: Column, items: Column, listen_s: Column, *, user_clusters: int = 6, item_clusters: int = 13, seed: int = 0
) -> Coclusters:
    """Groups users and items by who listens to what for how long (Dhillon et al.). A row is one impression.

    >>> found = cocluster("aabbcc", "xyxyzw", [60] * 6, user_clusters=2, item_clusters=2)
    >>> found.users["a"] == found.users["b"] != found.users["c"]
    True
    """
    check_rows(users=users, items=items, listen_s=listen_s)
    _check_cluster_count("user_clusters", user_clusters)
    _check_cluster_count("item_clusters", item_clusters)
    if not (isinstance(seed, int | np.integer) and seed >= 0):
        raise LongplayError(f"seed is {seed!r}. It must be a whole number, 0 or more.")
    weights = seconds(listen_s)
    streams = np.flatnonzero(weights)
    if not len(streams):
        raise LongplayError("No listen_s is above 0, so there is nothing to group. Give rows with listening time.")
    user_ids, rows = _numbered("users", users, streams)
    item_ids, columns = _numbered("items", items, streams)
    found = itcc.cocluster(rows, columns, weights[streams], (int(user_clusters), int(item_clusters)), seed=seed)
    return Coclusters(
        users=dict(zip(user_ids, found.rows.tolist(), strict=True)),
        items=dict(zip(item_ids, found.columns.tolist(), strict=True)),
    )


def _check_cluster_count(name: str, count: object) -> None:
    if not (isinstance(count, int | np.integer) and 2 <= count <= MAX_CLUSTERS):
        raise LongplayError(f"{name} is {count!r}. It must be a whole number from 2 to {MAX_CLUSTERS}.")


def _numbered(name: str, column: Column, rows: Ints) -> tuple[list[Any], Ints]:
    """Returns the distinct ids in these rows, in order of first appearance, and each row's place among them."""
    ids = column.tolist() if hasattr(column, "tolist") else list(column)
    for row in rows.tolist():
        if not isinstance(ids[row], str | int | np.integer):
            raise LongplayError(f"{name}, row {row}, is {ids[row]!r}. Each must be an id: a string or an integer.")
    known: dict[Any, int] = {}
    numbers = [known.setdefault(ids[row], len(known)) for row in rows.tolist()]
    return list(known), np.array(numbers, np.int64)
