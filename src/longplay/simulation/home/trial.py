"""Runs the ranker's log through the embedded pipeline, and works out what each policy's pages would truly earn."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from longplay.config.plan import Plan
from longplay.schemas.columns import Ints
from longplay.schemas.pages import PageAnswer
from longplay.serving.pages import decide_page
from longplay.simulation.followed_pipeline import FollowedPipeline
from longplay.simulation.home.traffic import HomeTraffic, PageOffers
from longplay.simulation.home.world import HomeVisits
from longplay.simulation.traffic import START_MS
from longplay.stages.processor import Output
from longplay.validation.page_requests import validate_page_request

# No policy can have one of these names, since they have spaces.
RANDOM = "a random page"
POPULARITY = "the most streamed"
RANKER = "the team's ranker"
ORACLE = "the oracle"


class RankedPages(NamedTuple):
    """The pages that a policy or a yardstick would have shown to some visits."""

    name: str
    visits: HomeVisits
    places: Ints


class TrialStep(NamedTuple):
    """Up to an hour of the log, with what the pipeline made of it and the rankings that are judged."""

    impressions: int
    outputs: list[Output]
    rankings: list[RankedPages]


class Earnings:
    """Adds up what each ranking's pages would truly earn."""

    def __init__(self) -> None:
        self._streams: defaultdict[str, float] = defaultdict(float)
        self._exposure: defaultdict[str, float] = defaultdict(float)
        self._visits: defaultdict[str, int] = defaultdict(int)

    def add(self, ranking: RankedPages) -> None:
        self._streams[ranking.name] += float(ranking.visits.expected_streams(ranking.places).sum())
        self._exposure[ranking.name] += float(ranking.visits.expected_exposure(ranking.places).sum())
        self._visits[ranking.name] += len(ranking.places)

    def streams_a_page(self) -> dict[str, float]:
        return {name: streams / self._visits[name] for name, streams in self._streams.items()}

    def exposure(self) -> dict[str, float]:
        """Returns the small artists' share of the cards that are scrolled to."""
        return {name: exposure / self._visits[name] for name, exposure in self._exposure.items()}


class Trial:
    """A trial judges policies on the second half of a log. They learn from all of it, in order of time.

    The team's ranker serves every visit. A policy answers the same request with the snapshot, the catalogue and the
    history that a server would have had. Only the world knows what that page would have earned.

    Policies do not explore. With `also_exploring`, each is judged a second time, with its own exploration.
    """

    def __init__(self, plan: Plan, traffic: HomeTraffic, also_exploring: bool = False) -> None:
        self._window_ms = plan.settings.join.window
        self._traffic = traffic
        self._followed = FollowedPipeline(plan)
        self.pipeline = self._followed.pipeline
        self._judged = {name: (name, False) for name in plan.policies}
        """The policy of each ranking, and whether it explores."""
        if also_exploring:
            self._judged |= {f"{name}, exploring": (name, True) for name in plan.policies}

    def run(self, impressions: int, span_ms: int) -> Iterator[TrialStep]:
        now_ms = START_MS
        for pages, events in self._traffic.log(impressions, span_ms, period_ms=self._window_ms):
            offers = pages.offers
            now_ms = int(offers.visits.time_ms[-1])
            outputs = self._followed.feed(events, now_ms)
            rankings = yardsticks(offers) + self._rank(offers) if is_judged(offers) else []
            self._followed.advance(now_ms)
            yield TrialStep(impressions=pages.places.size, outputs=outputs, rankings=rankings)
        outputs = self._followed.feed([], now_ms + self._window_ms + 1)
        outputs.extend(self.pipeline.report())
        yield TrialStep(impressions=0, outputs=outputs, rankings=[])

    def _rank(self, offers: PageOffers) -> list[RankedPages]:
        answers: dict[str, list[PageAnswer]] = {name: [] for name in self._judged}
        for text, time_ms in zip(self._traffic.requests(offers), offers.visits.time_ms.tolist(), strict=True):
            request = validate_page_request(text)
            for name, (policy, explores) in self._judged.items():
                known = self._followed.known_at(policy, time_ms)
                if not explores:
                    known = known._replace(snapshot=known.snapshot.without_exploration())
                answers[name].append(decide_page(request, known).answer)
        return [
            RankedPages(name=name, visits=offers.visits, places=self._traffic.places(offers, each))
            for name, each in answers.items()
        ]


def is_judged(offers: PageOffers) -> bool:
    return bool(offers.age[0] >= 0.5)


def yardsticks(offers: PageOffers) -> list[RankedPages]:
    """Returns the rankings that no policy makes. Candidates come in no order, so equal scores give a random page."""
    visits = offers.visits
    scores = {
        RANDOM: np.zeros_like(offers.scores),
        POPULARITY: offers.popularity,
        RANKER: offers.scores,
        ORACLE: visits.stream,
    }
    return [RankedPages(name=name, visits=visits, places=visits.best_pages(each)) for name, each in scores.items()]
