"""This module holds each declared policy against what a team has: its logged scores, its logger, and popularity."""

from collections.abc import Collection, Sequence

import numpy as np

from longplay.answer import head_to_head_sentence as sentences
from longplay.schemas.study import POPULARITY, SCORE, HeadToHead, Ranker, RankerLift
from longplay.schemas.summary import LOGGED
from longplay.shadow.tuning.blend_search import FEWEST_EVENTS
from longplay.shadow.verdicts.rules import Claim
from longplay.studies.bootstrap import Draws
from longplay.studies.design import popularity_of
from longplay.studies.evaluation import Evaluation
from longplay.studies.intervals import Level, known


class Contest:
    """The pairs of rankers that a study compares on the test part, in the `measure` that decides.

    `policies` and `scores` are the keys of those rankers.
    """

    def __init__(self, test: Evaluation, measure: str | None, policies: Collection[str], scores: Sequence[str]) -> None:
        self._test = test
        self._measure = measure
        # Precision ranks only what the logger showed, so there its scores have to stand for it.
        had = [LOGGED, *scores] if measure == "greedy_snips" and (policies or scores) else list(scores)
        self._rivals = {name: [*had, POPULARITY] for name in policies} | {name: [POPULARITY] for name in had}
        self._rivals[POPULARITY] = []

    @property
    def comparisons(self) -> int:
        """The number of lifts."""
        return sum(map(len, self._rivals.values())) * len(self._test.metrics) if self._measure else 0

    def result(self, level: Level, notes: Sequence[str]) -> HeadToHead | None:
        """Returns the answer, or None if there is nothing to compare. It leads with the first metric."""
        test = self._test
        measure = self._measure
        if not (measure and self.comparisons):
            return None
        draws: dict[str, dict[str, Draws]] = {name: {} for name in self._rivals}
        for name, by_metric in draws.items():
            for metric in test.metrics:
                [by_metric[metric]] = test.draws(_key(name, metric), measure, [metric])
        rankers = {}
        for name, rivals in self._rivals.items():
            lifts = {
                rival: {metric: self._lift(name, rival, metric, measure, draws, level) for metric in test.metrics}
                for rival in rivals
            }
            values = {metric: known(each[0]) for metric, each in draws[name].items()}
            rankers[name] = Ranker(values=values, lifts=lifts)
        first = next(iter(test.metrics))
        found = HeadToHead(
            measure=measure,
            metric=first,
            rankers=dict(sorted(rankers.items(), key=lambda pair: -(pair[1].values[first] or 0))),
            slots=test.slot_effects() if measure == "precision_at_1" else {},
            messages=[],
            notes=[],
        )
        found.messages = sentences.messages(found)
        has_scores = any(name.startswith(SCORE) for name in rankers)
        control = test.slots.control if test.slots else None
        found.notes = [*sentences.limits(found, has_scores, test.lists.are_decisions, control), *notes]
        return found

    def _lift(
        self, name: str, rival: str, metric: str, measure: str, draws: dict[str, dict[str, Draws]], level: Level
    ) -> RankerLift:
        test = self._test
        pair = _key(name, metric), _key(rival, metric)
        own = draws[name][metric]
        base = draws[rival][metric]
        side = level.side(own, base)
        reason = test.unreliable(pair[0], measure) or test.unreliable(pair[1], measure)
        events = np.fmax(own[0], base[0]) * min(test.support(key, measure) for key in pair)
        if not (reason or events >= FEWEST_EVENTS):
            reason = sentences.too_few_events(metric, float(np.nan_to_num(events)), FEWEST_EVENTS)
        if not reason and side != "undecided":
            reason = test.doubt(*pair, measure, Claim(metric=metric, limit=0.0, sign=1 if side == "better" else -1))
        lift = level.relative(own, base)
        return RankerLift(
            lift=lift.relative,
            lower=lift.lower,
            upper=lift.upper,
            verdict="unreliable" if reason else side,
            reason=reason,
        )


def _key(ranker: str, metric: str) -> str:
    """Returns the key of a ranker's scores. Popularity is that of the metric in hand."""
    return popularity_of(metric) if ranker == POPULARITY else ranker
