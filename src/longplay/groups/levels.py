"""How long each user listens and each item is listened to, apart from each other, and bands of that."""

import numpy as np

from longplay.groups.clusters import Streams
from longplay.schemas.columns import Floats, Ints

_ROUNDS = 20


def effects(streams: Streams) -> tuple[Floats, Floats]:
    """Fit log(1 + seconds) = mean + user's effect + item's effect, with both effects random.

    Each effect is shrunk toward 0 by how little is known of it. The variances that decide how much
    are estimated along the way, by MacKay's fixed point.
    """
    owners = streams.users, streams.items
    sizes = [np.bincount(side) for side in owners]
    found = [np.zeros(len(size)) for size in sizes]
    priors = [5.0, 5.0]
    freedom = [0.0, 0.0]
    rest = np.log1p(streams.listen_s)
    for _ in range(_ROUNDS):
        rest -= rest.mean()
        for side, (owner, size) in enumerate(zip(owners, sizes, strict=True)):
            effect = (np.bincount(owner, rest) + size * found[side]) / (size + priors[side])
            rest -= (effect - found[side])[owner]
            found[side] = effect
            freedom[side] = float(np.sum(size / (size + priors[side])))
        noise = np.sum(rest * rest) / max(len(rest) - sum(freedom), 1)
        priors = [
            float(np.clip(noise * free / max(np.sum(effect * effect), 1e-12), 0.1, 1e4))
            for effect, free in zip(found, freedom, strict=True)
        ]
    return found[0], found[1]


def equal_shares(weights: Ints, count: int) -> Ints:
    """Cut a sequence into at most `count` runs of about equal weight, numbered from 0 with none left out.

    >>> equal_shares(np.array([1, 1, 1, 1, 4]), 4)
    array([0, 0, 1, 1, 2])
    """
    middles = 2 * np.cumsum(weights) - weights
    return np.unique(middles * count // (2 * weights.sum()), return_inverse=True)[1]


def bands(values: Floats, weights: Ints, count: int) -> Ints:
    """At most `count` bands of like values, from the lowest up: Lloyd's algorithm, started from equal shares.

    >>> bands(np.array([9.0, 1.0, 1.1, 1.2]), np.ones(4, np.int64), 2)
    array([1, 0, 0, 0])
    """
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    weights = weights[order]
    mass, moment = (np.concatenate([[0], np.cumsum(each)]) for each in (weights, weights * ordered))
    starts = np.searchsorted(equal_shares(weights, count), np.arange(count))
    for _ in range(5 * _ROUNDS):
        edges = np.unique(np.concatenate([[0], starts, [len(values)]]))
        centres = np.diff(moment[edges]) / np.diff(mass[edges])
        starts = np.searchsorted(ordered, (centres[1:] + centres[:-1]) / 2)
    lowest = np.unique(ordered[edges[:-1]])
    return np.searchsorted(lowest, values, side="right") - 1
