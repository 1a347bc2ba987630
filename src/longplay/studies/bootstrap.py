"""The bootstrap over users gives every statistic of a study its draws, from which its interval is made."""

import numpy as np

from longplay.schemas.columns import Floats, Ints

RESAMPLES = 2000
MIN_USERS = 30
_MAX_BLOCKS = 2000

Draws = Floats
"""A statistic on the test part as it is, and then on each resample."""


class Bootstrap:
    """The bootstrap resamples users, in the same way for every model.

    Many users are divided into blocks, which are resampled whole.
    """

    def __init__(self, users: Ints) -> None:
        _, self.users = np.unique(users, return_inverse=True)
        blocks = min(int(self.users.max()) + 1, _MAX_BLOCKS)
        self._blocks = blocks
        resampled = np.random.default_rng(0).multinomial(blocks, np.full(blocks, 1 / blocks), RESAMPLES)
        self._weights = np.vstack([np.ones(blocks), resampled])

    def ratio(self, users: Ints, above: Floats, below: Floats) -> Draws:
        """Returns the draws of Σ above / Σ below, whose terms belong to these users."""
        return divided(self._sum(users, above), self._sum(users, below))

    def sums(self, users: Ints, groups: Ints, count: int, terms: Floats) -> Floats:
        """Returns the sums of the terms in each of `count` groups, by draw and group."""
        by_block = np.bincount(users % self._blocks * count + groups, terms, self._blocks * count)
        sums: Floats = self._weights @ by_block.reshape(self._blocks, count)
        return sums

    def _sum(self, users: Ints, terms: Floats) -> Draws:
        sums: Draws = self._weights @ np.bincount(users % self._blocks, terms, self._blocks)
        return sums


def divided(above: Floats, below: Floats) -> Floats:
    """Returns the quotients, with NaN wherever `below` is not positive."""
    quotient: Floats = np.divide(above, below, out=np.full(len(above), np.nan), where=below > 0)
    return quotient
