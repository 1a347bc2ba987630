"""The function `reward`, which gives the rewards of a table of listening."""

from typing import Any

import numpy as np

from longplay.config.settings import MomentSettings
from longplay.config.tables import read_choice
from longplay.groups.itcc import MAX_CLUSTERS
from longplay.library.arguments import Column, check_rows, check_values, numbers, seconds, without_numpy
from longplay.rewards.functions import REWARDS, Listening
from longplay.rewards.moments import UNKNOWN, MomentTable
from longplay.schemas.columns import Floats, Ints, objects
from longplay.schemas.errors import LongplayError

_KINDS = {name: kind for name, kind in REWARDS.items() if name not in ("signal", "custom")}
_LAST_CLUSTER = MAX_CLUSTERS - 1


def reward(
    kind: str, listen_s: Column, *, user_cluster: Column | None = None, item_cluster: Column | None = None, **keys: Any
) -> Floats:
    """Returns each impression's reward, from the moments of the rows before it. So give the rows in order of time.

    `kind` and `keys` are those of a `[rewards.NAME]` table. A cluster is a number from 0 to 63, or -1 if it is unknown.

    >>> reward("mean", [600, 0, 60, 900])
    array([1., 0., 0., 1.])
    """
    if "grouping" in keys:
        raise LongplayError("grouping names a section of the settings. Here, give user_cluster and item_cluster.")
    clusters = {"user_cluster": user_cluster, "item_cluster": item_cluster}
    check_rows(listen_s=listen_s, **{name: column for name, column in clusters.items() if column is not None})
    function = read_choice(without_numpy(keys) | {"kind": kind}, "kind", _KINDS, "reward", also=clusters)
    listened = seconds(listen_s)
    users = _clusters("user_cluster", user_cluster, len(listened))
    items = _clusters("item_cluster", item_cluster, len(listened))
    table = MomentTable.empty(int(users.max(initial=UNKNOWN)) + 1, int(items.max(initial=UNKNOWN)) + 1)
    moments = table.observe(users, items, np.zeros(len(listened), np.int64), listened, MomentSettings())
    listening = Listening(seconds=listened, signals=objects([None] * len(listened)))
    earned: Floats = function(listening, moments)
    return earned


def _clusters(name: str, values: Column | None, size: int) -> Ints:
    if values is None:
        return np.full(size, UNKNOWN)
    rule = f"Each must be a whole number from 0 to {_LAST_CLUSTER}, or -1 for unknown."
    column = numbers(name, values, UNKNOWN, _LAST_CLUSTER, rule)
    check_values(name, column, column % 1 == 0, rule)
    return column.astype(np.int64)
