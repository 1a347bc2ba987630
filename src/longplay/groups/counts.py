"""The choice of how many clusters to make: the fewest that predict later listening times as well as any number does."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from longplay.groups.clusters import Sides, Streams
from longplay.schemas.columns import Floats, Ints

Shape = tuple[int, int]
"""The number of clusters of users, and of items."""

MOST = 15
_COARSE_COUNTS = 1, 2, 3, 4, 6, 8, 11, MOST
_MAX_HELD_OUT = 200_000
_MIN_HELD_OUT = 20
_PRIOR_STREAMS = 10
_STANDARD_ERRORS = 2


def choose_counts(
    streams: Streams,
    wanted: tuple[int | Literal["auto"], int | Literal["auto"]],
    cluster: Callable[[Streams, Shape], Sides],
) -> Shape:
    """Clusters the earlier streams at several sizes, and chooses one by its errors on the latest quarter.

    It tries a coarse grid of equal counts for both sides, and then the neighbours of the choice until none is new.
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
    # Each co-cluster is split in four, by whether its user and its item are among the earlier streams.
    seen = 2 * np.isin(user_keys, earlier.user_keys) + np.isin(item_keys, earlier.item_keys)

    errors: dict[Shape, Floats] = {}
    to_try = {allowed(count, count) for count in _COARSE_COUNTS}
    while True:
        for counts in sorted(to_try):
            cells = cells_of(cluster(earlier, counts), user_keys, item_keys)
            errors[counts] = held_out_errors(4 * cells + seen, log_s)
        choice = _fewest(errors)
        to_try = {allowed(users, items) for users, items in _neighbours(choice)} - errors.keys()
        if not to_try:
            return choice


def _neighbours(shape: Shape) -> list[Shape]:
    """Returns the shapes that differ on one side: by two fewer, one fewer or one more, or by a single cluster."""
    users, items = shape
    other_users = [(count, items) for count in (1, users - 2, users - 1, users + 1)]
    other_items = [(users, count) for count in (1, items - 2, items - 1, items + 1)]
    return other_users + other_items


def cells_of(sides: Sides, user_keys: Ints, item_keys: Ints) -> Ints:
    """Returns a number for each stream's co-cluster. Those with an unknown side have numbers too."""
    users, items = sides
    return (users.of(user_keys) + 1) * (items.count + 1) + items.of(item_keys) + 1


def held_out_errors(cells: Ints, log_s: Floats) -> Floats:
    """Returns the squared error of each stream, when it is predicted by the others of its cell.

    The streams that were clustered would overfit, and the running moments come from later ones too.
    """
    centred = log_s - log_s.mean()
    others = (np.bincount(cells, centred)[cells] - centred) / (np.bincount(cells)[cells] - 1 + _PRIOR_STREAMS)
    errors: Floats = (centred - others) ** 2
    return errors


def _fewest(errors: dict[Shape, Floats]) -> Shape:
    """Returns the shape with the fewest co-clusters among those whose errors are not significantly above the best."""
    best = min(errors.values(), key=np.mean)

    def as_good(counts: Shape) -> bool:
        gaps = errors[counts] - best
        return bool(gaps.mean() <= _STANDARD_ERRORS * gaps.std() / np.sqrt(len(gaps)) + 1e-12)

    return min(filter(as_good, errors), key=lambda counts: (counts[0] * counts[1], errors[counts].mean()))
