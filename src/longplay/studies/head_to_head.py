"""This module holds each declared policy against what a team has: its logged scores, its logger, and popularity."""

from collections.abc import Collection, Sequence

import numpy as np

from longplay.answer import head_to_head_sentence as sentences
from longplay.schemas.study import POPULARITY, SCORE, HeadToHead, RankerLift, RankerResult
from longplay.schemas.summary import LOGGED
from longplay.shadow.tuning.blend_search import FEWEST_EVENTS
from longplay.shadow.verdicts.rules import Claim
from longplay.studies.bootstrap import Draws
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
        metrics = list(test.metrics)
        draws = {name: dict(zip(metrics, test.draws(name, measure, metrics), strict=True)) for name in self._rivals}
        rankers = {}
        for name, rivals in self._rivals.items():
            lifts = {
                rival: {metric: self._lift(name, rival, metric, measure, draws, level) for metric in test.metrics}
                for rival in rivals
            }
            values = {metric: known(each[0]) for metric, each in draws[name].items()}
            rankers[name] = RankerResult(values=values, lifts=lifts)
        first = metrics[0]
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
        found.notes = [*sentences.limits(found, has_scores, test.lists.kind != "users", control), *notes]
        return found

    def _lift(
        self, name: str, rival: str, metric: str, measure: str, draws: dict[str, dict[str, Draws]], level: Level
    ) -> RankerLift:
        test = self._test
        own = draws[name][metric]
        base = draws[rival][metric]
        side = level.side(own, base)
        reason = test.unreliable(name, measure) or test.unreliable(rival, measure)
        events = np.fmax(own[0], base[0]) * min(test.support(name, measure), test.support(rival, measure))
        if not (reason or events >= FEWEST_EVENTS):
            reason = sentences.too_few_events(metric, float(np.nan_to_num(events)), FEWEST_EVENTS)
        if not reason and side != "undecided":
            reason = test.doubt(
                name, rival, measure, Claim(metric=metric, limit=0.0, sign=1 if side == "better" else -1)
            )
        lift = level.relative(own, base)
        return RankerLift(
            lift=lift.relative,
            lower=lift.lower,
            upper=lift.upper,
            verdict="unreliable" if reason else side,
            reason=reason,
        )
