"""Runs the ranker's log through the embedded pipeline, and works out what each policy's shelves would truly earn."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longplay.agents.embedded.pipeline import Pipeline
from longplay.bandit.reward_model import Predictions
from longplay.bandit.snapshot import Snapshot
from longplay.config.plan import Plan
from longplay.features.batch import FeatureBatch
from longplay.schemas.columns import Floats
from longplay.schemas.packed import Examples
from longplay.schemas.times import LAST_MS
from longplay.simulation.home.traffic import HomeTraffic, Shelves
from longplay.simulation.home.world import CANDIDATES, HomeVisits, best_first
from longplay.simulation.loop import feed_until
from longplay.simulation.traffic import START_MS, Events
from longplay.stages.processor import Output

# No policy can have one of these names, since they have spaces.
RANDOM = "a random shelf"
POPULARITY = "the most streamed"
RANKER = "the team's ranker"
ORACLE = "the oracle"


class SnapshotsInEffect:
    """This follows one policy's snapshots, and scores each example by the one that was in effect at its time."""

    def __init__(self, plan: Plan, policy: str, key: bytes) -> None:
        self._policy = policy
        self._key = key
        self._snapshots = deque([Snapshot.unlearned(policy, plan.policies[policy].rule)])

    def follow(self, output: Output) -> None:
        self._snapshots.extend(snapshot for snapshot, _ in output.snapshots if snapshot.policy == self._policy)

    def scores(self, examples: Examples) -> Floats:
        """Returns the score of every candidate. Examples must come in order of time."""
        parts = []
        start = 0
        while start < len(examples):
            next_ms = self.advance(int(examples.time_ms[start]))
            stop = int(np.searchsorted(examples.time_ms, next_ms))
            parts.append(self._scores(examples.rows(start, stop)))
            start = stop
        return np.concatenate(parts)

    def advance(self, time_ms: int) -> int:
        """Drops the snapshots that have been replaced by then. Returns when the next takes effect."""
        while len(self._snapshots) > 1 and self._snapshots[1].effective_ms <= time_ms:
            self._snapshots.popleft()
        return self._snapshots[1].effective_ms if len(self._snapshots) > 1 else LAST_MS

    def _scores(self, examples: Examples) -> Floats:
        return self._snapshots[0].choices(Predictions(FeatureBatch.of_rows(examples), self._key, examples.named)).scores


class ShelfScores(NamedTuple):
    """The scores that a policy or a yardstick gave the candidates of some visits."""

    name: str
    visits: HomeVisits
    scores: Floats


class TrialStep(NamedTuple):
    """An hour of the log, with what the pipeline made of it and the rankings that can now be judged."""

    impressions: int
    outputs: list[Output]
    rankings: list[ShelfScores]


class Earnings:
    """Adds up the true mean number of streams that each ranking's shelves would earn."""

    def __init__(self) -> None:
        self._streams: defaultdict[str, float] = defaultdict(float)
        self._visits: defaultdict[str, int] = defaultdict(int)

    def add(self, ranking: ShelfScores) -> None:
        self._streams[ranking.name] += float(ranking.visits.expected_streams(best_first(ranking.scores)).sum())
        self._visits[ranking.name] += len(ranking.scores)

    def streams_a_shelf(self) -> dict[str, float]:
        return {name: streams / self._visits[name] for name, streams in self._streams.items()}


class Trial:
    """A trial judges policies on the second half of a log. They learn from all of it, in order of time.

    The team's ranker serves every visit. A policy ranks the same candidates with the snapshot, the catalogue and the
    history that a server would have had. Only the world knows what that shelf would have earned.
    """

    def __init__(self, plan: Plan, traffic: HomeTraffic) -> None:
        self._window_ms = plan.settings.join.window
        self._traffic = traffic
        self.pipeline = Pipeline(plan)
        self._policies = {name: SnapshotsInEffect(plan, name, self.pipeline.key) for name in plan.policies}
        self._offset = 0
        self._open = traffic.visits(np.empty(0, np.int64), age=0)
        """The visits to be judged whose impressions have yet to close."""

    def run(self, impressions: int, span_ms: int) -> Iterator[TrialStep]:
        now_ms = START_MS
        for shelves, events in self._traffic.log(impressions, span_ms):
            now_ms = int(shelves.visits.time_ms[-1])
            rankings = []
            if is_judged(shelves):
                rankings = yardsticks(shelves)
                self._open = HomeVisits.concat([self._open, shelves.visits])
            outputs = self._feed(events, now_ms)
            yield TrialStep(impressions=shelves.places.size, outputs=outputs, rankings=rankings + self._rank(outputs))
        outputs = self._feed([], now_ms + self._window_ms + 1)
        outputs.extend(self.pipeline.report())
        yield TrialStep(impressions=0, outputs=outputs, rankings=self._rank(outputs))

    def _feed(self, events: Events, now_ms: int) -> list[Output]:
        outputs = feed_until(self.pipeline, self._offset, events, now_ms)
        self._offset += len(events)
        return outputs

    def _rank(self, outputs: list[Output]) -> list[ShelfScores]:
        """Scores the first slot's example of each visit that has closed. It has all of the visit's candidates."""
        rankings = []
        for output in outputs:
            for snapshots in self._policies.values():
                snapshots.follow(output)
        for examples in [output.examples for output in outputs if output.examples]:
            rows = np.flatnonzero((examples.position == 1) & np.isin(examples.time_ms, self._open.time_ms))
            if len(rows):
                first_slots = examples.where(rows)
                places = np.searchsorted(self._open.time_ms, first_slots.time_ms)
                visits = self._open[places]
                self._open = self._open[places[-1] + 1 :]
                for name, snapshots in self._policies.items():
                    scores = snapshots.scores(first_slots).reshape(-1, CANDIDATES)
                    rankings.append(ShelfScores(name=name, visits=visits, scores=scores))
            for snapshots in self._policies.values():
                snapshots.advance(int(examples.time_ms[-1]))
        return rankings


def is_judged(shelves: Shelves) -> bool:
    return shelves.age >= 0.5


def yardsticks(shelves: Shelves) -> list[ShelfScores]:
    """Returns the rankings that no policy makes. Candidates come in no order, so equal scores give a random shelf."""
    visits = shelves.visits
    scores = {
        RANDOM: np.zeros_like(shelves.scores),
        POPULARITY: shelves.popularity,
        RANKER: shelves.scores,
        ORACLE: visits.stream,
    }
    return [ShelfScores(name=name, visits=visits, scores=each) for name, each in scores.items()]
