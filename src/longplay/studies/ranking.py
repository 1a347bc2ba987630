"""This module measures how well a model's scores rank lists of impressions: precision, recall and F1."""

from collections.abc import Sequence

import numpy as np

from longplay.schemas.columns import Floats, Ints
from longplay.studies.bootstrap import Bootstrap, Draws, divided
from longplay.studies.slots import quotient_or_zero

_LAST = -1e300


class Ranking:
    """A ranking puts each list of test impressions in the order of a model's scores. Ties share their places."""

    def __init__(self, lists: Ints, users: Ints, scores: Floats) -> None:
        """Each array has a value for every impression. `lists` and `users` count from 0. NaN is ranked last."""
        self._lists = lists
        self._users = users
        self._sizes = np.bincount(lists)
        self._owners = np.zeros(len(self._sizes), np.int64)
        self._owners[lists] = users
        self._in_top = chances_in_top(lists, np.nan_to_num(scores, nan=_LAST), cutoffs=(1, 5))

    def measures(self, metric: Floats, bootstrap: Bootstrap) -> dict[str, Draws]:
        """Returns precision, recall and F1, as means over the lists that have two impressions or more.

        Recall leaves out the lists that have nothing to find.
        """
        ranked = self._sizes > 1
        total = np.bincount(self._lists, metric)
        found = ranked & (total > 0)
        draws: dict[str, Draws] = {}
        for k, in_top in self._in_top.items():
            hits = np.bincount(self._lists, in_top * metric)
            precision = bootstrap.ratio(self._owners, ranked * hits / np.clip(self._sizes, 1, k), ranked.astype(float))
            recall = bootstrap.ratio(self._owners, found * hits / np.where(found, total, 1), found.astype(float))
            f1 = divided(2 * precision * recall, precision + recall)
            draws |= {f"precision_at_{k}": precision, f"recall_at_{k}": recall, f"f1_at_{k}": f1}
        return draws

    def precision_in_any_slot(self, metric: Floats, slot: Ints, effects: Floats, bootstrap: Bootstrap) -> Draws:
        """Returns precision at 1, with what each impression earned divided by the effect of its `slot`.

        `effects` are by draw and slot, so that the interval covers their error too.
        """
        ranked = self._sizes > 1
        hits = bootstrap.sums(self._users, slot, effects.shape[1], ranked[self._lists] * self._in_top[1] * metric)
        lists = bootstrap.sums(self._owners, np.zeros_like(self._owners), 1, ranked.astype(float))
        return divided(quotient_or_zero(hits, effects).sum(axis=1), lists[:, 0])


def chances_in_top(lists: Ints, scores: Floats, cutoffs: Sequence[int]) -> dict[int, Floats]:
    """Returns, for each cutoff k, every impression's chance of being in its list's top k if ties are broken at random.

    That is the share of its tie's places that lie in the top k. Here the first list has a three-way tie for the places
    2 to 4, and the second list has a two-way tie for the lead:

    >>> chances = chances_in_top(np.array([0, 0, 0, 0, 1, 1]), np.array([0.5, 0.9, 0.5, 0.5, 0.5, 0.5]), (1, 2))
    >>> chances[1]
    array([0. , 1. , 0. , 0. , 0.5, 0.5])
    >>> chances[2].round(2)
    array([0.33, 1.  , 0.33, 0.33, 1.  , 1.  ])
    """
    order = np.lexsort((-scores, lists))  # by list, and then by falling score
    sizes = np.bincount(lists)
    list_starts = np.cumsum(sizes) - sizes
    place = np.arange(len(lists)) - list_starts[lists[order]]
    starts_tie = (place == 0) | (np.diff(scores[order], prepend=0) != 0)
    tie = np.cumsum(starts_tie) - 1
    tie_of_impression = tie[np.argsort(order)]
    chances = {}
    for k in cutoffs:
        share_in_top = np.bincount(tie, place < k) / np.bincount(tie)
        chances[k] = share_in_top[tie_of_impression]
    return chances
