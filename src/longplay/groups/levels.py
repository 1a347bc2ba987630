"""Each user's and each item's own effect on listening time, and bands of those effects."""

import numpy as np

from longplay.groups.clusters import Streams
from longplay.schemas.columns import Floats, Ints

_ROUNDS = 20
_LLOYD_ROUNDS = 100


class _RandomEffects:
    """The effects of one side, which is the users or the items. `owners` has each stream's member of that side."""

    def __init__(self, owners: Ints) -> None:
        self._owners = owners
        self._streams = np.bincount(owners)
        self._prior_streams = 5.0
        self.effects: Floats = np.zeros(len(self._streams))
        self.degrees_of_freedom = 0.0

    def refit(self, residuals: Floats) -> None:
        """Fits the effects again with all else fixed, and takes their change out of `residuals` in place."""
        weights = self._streams + self._prior_streams
        effects = (np.bincount(self._owners, residuals) + self._streams * self.effects) / weights
        residuals -= (effects - self.effects)[self._owners]
        self.effects = effects
        self.degrees_of_freedom = float(np.sum(self._streams / weights))

    def update_prior(self, noise_variance: float) -> None:
        """Sets the weight of the prior to the variance of the noise over that of the effects."""
        squares = max(np.sum(self.effects * self.effects), 1e-12)
        self._prior_streams = float(np.clip(noise_variance * self.degrees_of_freedom / squares, 0.1, 1e4))


def effects(streams: Streams) -> tuple[Floats, Floats]:
    """Fits log(1 + seconds) = mean + user's effect + item's effect, with both effects random, and returns those.

    Each effect is shrunk toward 0 by how little is known of it. The variances that decide how much
    are estimated along the way, by MacKay's fixed point.
    """
    users = _RandomEffects(streams.users)
    items = _RandomEffects(streams.items)
    residuals = np.log1p(streams.listen_s)
    for _ in range(_ROUNDS):
        residuals -= residuals.mean()
        users.refit(residuals)
        items.refit(residuals)
        fitted = users.degrees_of_freedom + items.degrees_of_freedom
        noise_variance = np.sum(residuals * residuals) / max(len(residuals) - fitted, 1)
        users.update_prior(noise_variance)
        items.update_prior(noise_variance)
    return users.effects, items.effects


def equal_shares(weights: Ints, count: int) -> Ints:
    """Cuts a sequence into at most `count` runs of about equal weight, numbered from 0 with none left out.

    >>> equal_shares(np.array([1, 1, 1, 1, 4]), 4)
    array([0, 0, 1, 1, 2])
    """
    middles = 2 * np.cumsum(weights) - weights
    return np.unique(middles * count // (2 * weights.sum()), return_inverse=True)[1]


def bands(values: Floats, weights: Ints, count: int) -> Ints:
    """Puts like values in at most `count` bands, from the lowest up, by Lloyd's algorithm started from equal shares.

    >>> bands(np.array([9.0, 1.0, 1.1, 1.2]), np.ones(4, np.int64), 2)
    array([1, 0, 0, 0])
    """
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    weights = weights[order]
    weight_before = np.concatenate([[0], np.cumsum(weights)])
    sum_before = np.concatenate([[0], np.cumsum(weights * ordered)])
    starts = np.searchsorted(equal_shares(weights, count), np.arange(count))
    for _ in range(_LLOYD_ROUNDS):
        edges = np.unique(np.concatenate([[0], starts, [len(values)]]))
        centres = np.diff(sum_before[edges]) / np.diff(weight_before[edges])
        starts = np.searchsorted(ordered, (centres[1:] + centres[:-1]) / 2)
    lowest = np.unique(ordered[edges[:-1]])
    return np.searchsorted(lowest, values, side="right") - 1
