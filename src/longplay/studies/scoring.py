"""This module scores a part of the log as it streams by: the lists that are ranked, and each decision's candidates.

A list is scored whole, with the history and the snapshots of its start. Anything that moved between its impressions
would carry the outcomes of the earlier ones, and rank the list backwards.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from longplay.bandit.choices import Choices
from longplay.features.offers import Offered, Offers
from longplay.schemas.columns import Floats, Ints
from longplay.schemas.packed import Examples
from longplay.studies.bootstrap import MIN_USERS
from longplay.studies.lists import RankedLists
from longplay.studies.sample import Sample
from longplay.studies.service_run import ServiceRun

_SCORED_FEATURES = 2**20
"""About how many features are scored at once."""
_SCORED_ROWS = 20_000

Rankers = Callable[[Offers], dict[str, Floats]]
"""A function that gives each of some rankers' scores for all candidates of some examples' sets."""


class Scored:
    """What some rankers make of a part of the log."""

    def __init__(self, part: Sample, rankers: Rankers) -> None:
        self.part = part
        self.scores: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(len(part)))
        """Each ranker's score of each shown item."""
        self._rankers = rankers
        self._has_propensities = len(np.unique(part.user[part.propensity > 0])) >= MIN_USERS
        self._probabilities: defaultdict[str, list[Floats]] = defaultdict(list)

    def add_shown(self, rows: Ints, shown: Examples) -> None:
        for name, scores in self._rankers(Offers(shown)).items():
            self.scores[name][rows] = scores

    def add_choices(self, examples: Examples) -> None:
        """Scores the candidates of the next examples, where those can evaluate a policy."""
        if not (self._has_propensities and examples.evaluable.any()):
            return
        examples = examples.where(examples.evaluable)
        sets = examples.candidate_sets
        pieces = min(int(sets.features.sizes[sets.number].sum()) // _SCORED_FEATURES + 1, len(examples))
        for rows in np.array_split(np.arange(len(examples)), pieces):
            offers = Offers(examples.where(rows))
            for name, scores in self._rankers(offers).items():
                self._probabilities[name].append(probabilities(scores, offers.offered))

    def take_probabilities(self) -> dict[str, Floats]:
        """Returns each ranker's `probabilities`, for the impressions that have a propensity. It keeps no copy."""
        return {name: np.concatenate(self._probabilities.pop(name), axis=1) for name in list(self._probabilities)}


def score_part(run: ServiceRun, first: int, position: int, served: Scored, fixed: Scored | None = None) -> None:
    """Goes on through the part of the log that starts with example number `first`, and fills in its scores.

    The rankers of `served` change with the snapshots, and those of `fixed` do not. Shown items get this `position`.
    """
    part = served.part
    starts = RankedLists.of(part).starts
    by_start = np.argsort(starts, kind="stable")
    sorted_starts = first + starts[by_start]

    def add_lists(scored: Scored, examples: Examples) -> None:
        """Scores the lists that start among these examples."""
        begin, end = np.searchsorted(sorted_starts, [examples.first, examples.first + len(examples)])
        for piece in range(begin, end, _SCORED_ROWS):
            rows = by_start[piece : min(piece + _SCORED_ROWS, end)]
            scored.add_shown(rows, run.as_of(part[rows], part.time_ms[starts[rows]], position))

    run.learn_until(first)
    for batch in run.batches(first + len(part)):
        if fixed:
            add_lists(fixed, batch)
            fixed.add_choices(batch)
        for examples in run.periods(batch):
            add_lists(served, examples)
            served.add_choices(examples)


def probabilities(scores: Floats, offered: Offered) -> Floats:
    """Returns each logged item's probability under the paper's policy (proportional to scores) and the greedy one.

    >>> offered = Offered(first=np.array([0, 2, 4]), candidates=None, shown=np.array([0, 3]))
    >>> probabilities(np.array([0.1, 0.3, 0.5, 0.5]), offered).round(2)
    array([[0.25, 0.5 ],
           [0.  , 0.5 ]])
    """
    choices = Choices(scores if offered.candidates is None else scores[offered.candidates], offered.first)
    both = np.array([choices.share(np.maximum(choices.scores, 1e-30)), choices.greedy(choices.scores)])
    shown: Floats = both[:, offered.shown]
    return shown if offered.is_allowed is None else shown * offered.is_allowed
