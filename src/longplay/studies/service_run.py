"""This module takes a log through the service's own stages, so that a study can score with what would be served."""

from collections.abc import Callable, Iterator
from secrets import token_bytes

import numpy as np
from msgspec import structs

from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.features.named import read_named
from longplay.features.offers import Offers
from longplay.files import Log
from longplay.schemas.columns import Ints, objects
from longplay.schemas.history import History
from longplay.schemas.impressions import Impressions
from longplay.schemas.packed import Examples
from longplay.stages.learn.stage import LearnStage, LearnState
from longplay.stages.processor import Output
from longplay.studies.sample import Sample


class ServiceRun:
    """A run is one pass through a log, in which rewards, history and policies are made as in a backtest.

    Its examples are the rows of the log's `Sample`, by number. `rewarding` is the plan of the stages before learning,
    and `learning` has the policies. `closed` gets the impressions, which have the ids that examples lack.
    """

    def __init__(self, log: Log, rewarding: Plan, learning: Plan, closed: Callable[[Impressions], None] | None) -> None:
        self.key = token_bytes()
        self._pipeline = Pipeline(rewarding, self.key)
        self._batches = self._examples(log, closed)
        self._policies = learning.policies
        self._stage = LearnStage(learning, "learn", self.key, LearnState())
        self._left = Examples.none(0, None)
        self._history: list[History] | None = []

    def batches(self, stop: int) -> Iterator[Examples]:
        """Yields the next examples, up to the one of number `stop`. Each batch must be given to `periods`."""
        while self._left.first < stop:
            left = self._left or next(self._batches)
            batch = left.rows(0, stop - left.first)
            self._left = left.rows(len(batch), len(left))
            if self._history is not None and (history := batch.candidate_sets.history) is not None:
                self._history.append(history.only(batch.chosen, batch.candidate_sets.number))
            yield batch

    def periods(self, batch: Examples) -> Iterator[Examples]:
        """Yields the parts of a batch during which no snapshot changes. The policies learn from each afterwards."""
        start = 0
        while start < len(batch):
            due_ms = self._stage.advance(int(batch.time_ms[start]), self._first_weights, Output())
            stop = int(np.searchsorted(batch.time_ms, min(due_ms)))
            examples = batch.rows(start, stop)
            yield examples
            self._stage.observe(examples, Offers(examples))
            start = stop

    def learn_until(self, stop: int) -> None:
        for batch in self.batches(stop):
            for _ in self.periods(batch):
                pass

    def serving(self, policy: str) -> Snapshot:
        """Returns the snapshot that is in effect during the present period."""
        return self._stage.learner.policies[policy].serving

    def history_so_far(self) -> History | None:
        """Returns the history of each example so far, for its shown item. That of later ones is not kept."""
        parts = self._history
        self._history = None
        return History.concat(parts) if parts else None

    def as_of(self, part: Sample, time_ms: Ints, position: int) -> Examples:
        """Returns impressions as if each had been shown at that time and position, with no other candidate.

        The times must be those of examples in the present batch, since the store forgets what those do not need.
        """
        store = self._pipeline.feature_store
        named = None
        if any(part.named):
            slot = position if position >= 0 else None
            named = objects([structs.replace(read_named(each), position=slot).packed() for each in part.named])
        zeros = np.zeros(len(part), np.int64)
        history = store.look_up(part.shown.features_by_impression(), part.user, time_ms).history
        return structs.replace(
            Examples.none(0, None),
            time_ms=time_ms,
            propensity=np.zeros(len(part)),
            candidate_sets=structs.replace(part.shown.in_order()[0], history=history),
            chosen=zeros,
            policy=objects([""] * len(part)),
            listen_s=np.zeros(len(part)),
            decision=zeros,
            position=np.full(len(part), position),
            dropped_candidates=zeros,
            named=named,
        )

    def _examples(self, log: Log, closed: Callable[[Impressions], None] | None) -> Iterator[Examples]:
        for output in backtest(log, self._pipeline):
            if closed and output.rewarded:
                closed(output.rewarded.outcomes.impressions)
            if output.examples:
                yield output.examples

    def _first_weights(self, policy: str, time_ms: int) -> dict[str, float]:
        """A study chooses a tuned policy's weights by itself, from the models that each snapshot holds."""
        return self._policies[policy].blend
