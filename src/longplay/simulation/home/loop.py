"""The closed loop on the pages of `home`: the live policy and its challengers serve, and learn from what follows."""

from collections.abc import Iterator
from typing import NamedTuple

from longplay.config.plan import Plan
from longplay.schemas.times import HOUR_MS, LAST_MS
from longplay.serving.pages import DecidedPage, decide_page
from longplay.simulation.followed_pipeline import FollowedPipeline
from longplay.simulation.home.traffic import HomeTraffic, PageOffers, ShownPages
from longplay.simulation.traffic import START_MS, Events, Playing
from longplay.stages.processor import Output
from longplay.validation.page_requests import validate_page_request


class PageStep(NamedTuple):
    """Some pages that were served, their events, and what the pipeline made of the events so far."""

    pages: ShownPages | None
    """It is None in the last step, which ends every play and closes every window."""
    events: Events
    outputs: list[Output]


class PageLoop:
    """A loop serves the visits of `home`, and feeds their events to an embedded pipeline, whose snapshots it serves."""

    def __init__(self, plan: Plan, traffic: HomeTraffic, live: str) -> None:
        self._traffic = traffic
        self._live = live
        self._window_ms = plan.settings.join.window
        self._followed = FollowedPipeline(plan)
        self.pipeline = self._followed.pipeline
        self._playing = Playing()

    def run(self, impressions: int, span_ms: int) -> Iterator[PageStep]:
        traffic = self._traffic
        now_ms = START_MS
        for batch in traffic.arrivals(impressions, span_ms):
            for offers in batch.by_period(self._window_ms):
                # A playlist's record is in effect before the playlist is offered.
                events = traffic.catalogue(now_ms, float(offers.age[0]) + 2 * HOUR_MS / span_ms)
                now_ms = int(offers.visits.time_ms[-1])
                # A server has each play before it counts. So must these visits, which are served ahead of their time.
                events += self._playing.ends_before(now_ms)
                outputs = self._followed.feed(events, now_ms)
                decided = self._serve(offers)
                pages = traffic.show(offers, traffic.places(offers, [each.answer for each in decided]))
                own = traffic.events(pages, [each.record for each in decided], self._playing)
                yield PageStep(pages=pages, events=events + own, outputs=outputs + self._followed.feed(own, now_ms))
        closed_ms = max(now_ms, self._playing.last_end_ms) + self._window_ms + 1
        ends = self._playing.ends_before(LAST_MS)
        outputs = self._followed.feed(ends, closed_ms)
        outputs.extend(self.pipeline.report())
        yield PageStep(pages=None, events=ends, outputs=outputs)

    def _serve(self, offers: PageOffers) -> list[DecidedPage]:
        pages = []
        for request, time_ms in zip(self._traffic.requests(offers), offers.visits.time_ms.tolist(), strict=True):
            known = self._followed.known_at(self._live, time_ms)
            known = known._replace(challengers=self._followed.challengers())
            pages.append(decide_page(validate_page_request(request), known))
        return pages
