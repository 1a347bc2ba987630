"""How many clusters to make: the fewest that predict later listening times as well as any number does."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from longplay.groups.clusters import Sides, Streams
from longplay.schemas.columns import Floats, Ints

Shape = tuple[int, int]
"""How many clusters of users, and of items."""

MOST = 15
_LADDER = 1, 2, 3, 4, 6, 8, 11, MOST
_MAX_HELD_OUT = 200_000
_MIN_HELD_OUT = 20
_PRIOR_STREAMS = 10
_STANDARD_ERRORS = 2


def choose_counts(
    streams: Streams,
    wanted: tuple[int | Literal["auto"], int | Literal["auto"]],
    cluster: Callable[[Streams, Shape], Sides],
) -> Shape:
    """Cluster the earlier streams at several sizes, and evaluate each on the latest quarter.

    It climbs a coarse ladder on both sides at once, and then tries the neighbours of the choice until none is new.
    """

    def allowed(users: int, items: int) -> Shape:
        return (
            min(max(users, 1), MOST) if wanted[0] == "auto" else wanted[0],
            min(max(items, 1), MOST) if wanted[1] == "auto" else wanted[1],
        )

    held_out = min(len(streams.listen_s) // 4, _MAX_HELD_OUT)
    if held_out < _MIN_HELD_OUT or "auto" not in wanted:
        return allowed(1, 1)
    earlier = streams.first(-held_out)
    user_keys = streams.user_keys[streams.users[-held_out:]]
    item_keys = streams.item_keys[streams.items[-held_out:]]
    log_s = np.log1p(streams.listen_s[-held_out:])
    # Newcomers are set apart at every size, or any two clusters would beat one by telling them from the rest.
    seen = 2 * np.isin(user_keys, earlier.user_keys) + np.isin(item_keys, earlier.item_keys)

    errors: dict[Shape, Floats] = {}
    to_try = {allowed(count, count) for count in _LADDER}
    while True:
        for counts in sorted(to_try):
            errors[counts] = held_out_errors(4 * cells_of(cluster(earlier, counts), user_keys, item_keys) + seen, log_s)
        choice = k, j = _fewest(errors)
        near = (k - 1, j), (k + 1, j), (k, j - 1), (k, j + 1), (k - 2, j), (k, j - 2), (1, j), (k, 1)
        if not (to_try := {allowed(*counts) for counts in near} - errors.keys()):
            return choice


def cells_of(sides: Sides, user_keys: Ints, item_keys: Ints) -> Ints:
    """A number for each co-cluster, those with an unknown side included."""
    users, items = sides
    return (users.of(user_keys) + 1) * (items.count + 1) + items.of(item_keys) + 1


def held_out_errors(cells: Ints, log_s: Floats) -> Floats:
    """The squared error of each stream, when it is predicted by the others of its cell.

    The streams that were clustered would overfit, and the running moments come from later ones too.
    """
    centred = log_s - log_s.mean()
    others = (np.bincount(cells, centred)[cells] - centred) / (np.bincount(cells)[cells] - 1 + _PRIOR_STREAMS)
    errors: Floats = (centred - others) ** 2
    return errors


def _fewest(errors: dict[Shape, Floats]) -> Shape:
    best = min(errors.values(), key=np.mean)

    def as_good(counts: Shape) -> bool:
        gaps = errors[counts] - best
        return bool(gaps.mean() <= _STANDARD_ERRORS * gaps.std() / np.sqrt(len(gaps)) + 1e-12)

    return min(filter(as_good, errors), key=lambda counts: (counts[0] * counts[1], errors[counts].mean()))
