"""The world `home` as events: catalogue records, pages whose candidates are ids, and what the player reports."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from longplay.schemas.columns import Columns, Floats, Ints
from longplay.schemas.pages import PageAnswer, card_ids
from longplay.schemas.records import Form
from longplay.schemas.times import HOUR_MS, LAST_MS
from longplay.simulation.home.ranker import Ranker
from longplay.simulation.home.world import (
    AGES,
    CARDS,
    COUNTRIES,
    GENRES,
    MAX_PER_ARTIST,
    PINNED_SLOT,
    PLAYLISTS,
    SHELVES,
    SLOTS,
    Home,
    HomeVisits,
    PageListening,
    on_page,
)
from longplay.simulation.traffic import START_MS, Events, PendingEnd, Playing

SCORE = "production"
"""The name of the ranker's score on each candidate."""

_MAX_VISITS_PER_BATCH = 200
_EARLIER_BATCHES = 100
_EARLIER_VISITS_PER_BATCH = 33
_LEAVES_AFTER_MS = 20_000
"""The player reports the cards that were not scrolled to when the listener leaves the page."""

_encode = msgspec.json.Encoder().encode


class PageOffers(Columns):
    """A batch of visits, with what the team knows of each before its page is filled."""

    number: Ints
    """It makes the page's id."""
    age: Floats
    """The share of the world's life that had passed before the visit's batch."""
    visits: HomeVisits
    scores: Floats
    """The ranker's score of each candidate."""
    popularity: Floats

    def by_period(self, period_ms: int) -> list["PageOffers"]:
        return [self[rows] for rows in _rows_by_period(self.visits.time_ms, period_ms)]


class ShownPages(Columns):
    """A batch of visits that have been served."""

    offers: PageOffers
    places: Ints
    """The place of each card's playlist among its shelf's candidates, by visit, shelf and slot."""
    listening: PageListening

    @property
    def playlists(self) -> Ints:
        return on_page(self.offers.visits.candidates, self.places)

    def by_period(self, period_ms: int) -> list["ShownPages"]:
        return [self[rows] for rows in _rows_by_period(self.offers.visits.time_ms, period_ms)]


def _rows_by_period(time_ms: Ints, period_ms: int) -> list[Ints]:
    """Splits a batch wherever a period of this length ends."""
    starts = np.flatnonzero(np.diff(time_ms // period_ms)) + 1
    return np.split(np.arange(len(time_ms)), starts)


class HomeTraffic:
    """The traffic of a service that had 3,300 visits before its log begins, so habits and the ranker's counts exist.

    The visits of one batch see the same habits and counts. `speed` shortens the plays.
    """

    def __init__(self, seed: int, speed: float = 1) -> None:
        self.world = Home(seed)
        self.speed = speed
        self.prefix = f"s{seed}"
        """The ids of its pages start with this prefix."""
        self.playlists = [f"p{n}" for n in range(PLAYLISTS)]
        self._numbers = {id: n for n, id in enumerate(self.playlists)}
        self._ranker = Ranker(self.world.genre)
        self._visiting = np.random.default_rng([seed, 12])
        self._listening = np.random.default_rng([seed, 13])
        self._visits_made = 0
        self._playlists_sent = 0
        for _ in range(_EARLIER_BATCHES):
            self.by_ranker(self.offers(np.zeros(_EARLIER_VISITS_PER_BATCH, np.int64), age=0))
        self._visits_made = 0

    def arrivals(self, impressions: int, span_ms: int) -> Iterator[PageOffers]:
        """Yields the visits for whole pages of at least so many cards, an hour at a time. No two come at one time."""
        count = -(-impressions // CARDS)
        time_ms = START_MS + np.sort(self._visiting.integers(0, max(span_ms - count, 1), count)) + np.arange(count)
        start = 0
        while start < count:
            hour_ms = time_ms[start] // HOUR_MS * HOUR_MS
            stop = min(int(np.searchsorted(time_ms, hour_ms + HOUR_MS)), start + _MAX_VISITS_PER_BATCH)
            yield self.offers(time_ms[start:stop], age=float(time_ms[start] - START_MS) / span_ms)
            start = stop

    def run(self, impressions: int, span_ms: int) -> Iterator[ShownPages]:
        """Serves all `arrivals` by the team's ranker."""
        return map(self.by_ranker, self.arrivals(impressions, span_ms))

    def log(self, impressions: int, span_ms: int, period_ms: int = HOUR_MS) -> Iterator[tuple[ShownPages, Events]]:
        """Yields the pages of `run`, with the events up to the last of them. The last batch ends every play.

        No batch is longer than `period_ms`, which changes no event.
        """
        playing = Playing()
        shown = 0
        last_visit_ms = START_MS
        for batch in self.run(impressions, span_ms):
            for pages in batch.by_period(period_ms):
                # However short or sparse the log, a playlist's record is in effect before the playlist is offered.
                events = self.catalogue(last_visit_ms, float(pages.offers.age[0]) + 2 * HOUR_MS / span_ms)
                last_visit_ms = int(pages.offers.visits.time_ms[-1])
                events += self.events(pages, self.records(pages), playing)
                shown += pages.places.size
                if shown >= impressions:
                    events += playing.ends_before(LAST_MS)
                yield pages, events

    def offers(self, time_ms: Ints, age: float) -> PageOffers:
        """Draws a visit for each time."""
        visits = self.world.visits(self._visiting, time_ms, age)
        first = self._visits_made
        self._visits_made += len(visits)
        return PageOffers(
            number=np.arange(first, self._visits_made),
            age=np.full(len(visits), age),
            visits=visits,
            scores=self._ranker.scores(visits),
            popularity=self._ranker.popularity(visits),
        )

    def by_ranker(self, offers: PageOffers) -> ShownPages:
        return self.show(offers, offers.visits.best_pages(offers.scores))

    def show(self, offers: PageOffers, places: Ints) -> ShownPages:
        """Shows the pages. What the listeners play changes their habits, and the ranker's counts."""
        visits = offers.visits
        listening = self.world.listen(self._listening, visits, places)
        self._ranker.count(visits.users, on_page(visits.candidates, places), listening)
        return ShownPages(offers=offers, places=places, listening=listening)

    def requests(self, offers: PageOffers) -> list[bytes]:
        """Returns each visit's request for a page, in JSON, for a policy that decides in place of the ranker."""
        return list(map(_encode, self._requests(offers)))

    def places(self, offers: PageOffers, answers: Sequence[PageAnswer]) -> Ints:
        """Returns the place of each card of the answers to `requests` among its shelf's candidates."""
        shown = np.array(
            [[[self._numbers[card.item] for card in shelf.items] for shelf in answer.shelves] for answer in answers]
        )
        return np.asarray((offers.visits.candidates[:, :, None, :] == shown[..., None]).argmax(3))

    def records(self, pages: ShownPages) -> list[bytes]:
        """Returns each page as the team's ranker logs it, which is with no propensities."""
        records = []
        times_ms = pages.offers.visits.time_ms.tolist()
        for page, time_ms, shown in zip(self._requests(pages.offers), times_ms, pages.playlists.tolist(), strict=True):
            for shelf, playlists in zip(page["shelves"], shown, strict=True):
                shelf["items"] = [self.playlists[playlist] for playlist in playlists]
            records.append(_encode({"id": page["id"], "time": time_ms} | page))
        return records

    def events(self, pages: ShownPages, records: Sequence[bytes], playing: Playing) -> Events:
        """Returns the pages' records, and what the player reports before the last. `playing` keeps later reports."""
        events: Events = []
        for row, (time_ms, record) in enumerate(zip(pages.offers.visits.time_ms.tolist(), records, strict=True)):
            events += playing.ends_before(time_ms)
            events.append((Form.IMPRESSION, record))
            playing.start(self.reports(pages, row, time_ms))
        return events

    def reports(self, pages: ShownPages, row: int, time_ms: int) -> Iterator[PendingEnd]:
        """Yields the stream ends of one page that was shown at this time, and its cards that were not scrolled to."""
        cards = card_ids(self._page_id(pages.offers.number[row]), 1, CARDS)
        listen_s = pages.listening.listen_s[row].ravel()
        for card in np.flatnonzero(listen_s).tolist():
            played_ms = int(1000 * listen_s[card] / self.speed) + 1
            end = {"id": 0, "impression": cards[card], "time": time_ms + played_ms, "ms_played": played_ms}
            yield PendingEnd(time_ms + played_ms, _encode(end))
        if unseen := cards[pages.listening.shelves_seen[row] * SLOTS :]:
            left_ms = time_ms + int(_LEAVES_AFTER_MS / self.speed) + 1
            yield PendingEnd(left_ms, _encode({"time": left_ms, "unseen": unseen}))

    def catalogue(self, now_ms: int, age: float) -> Events:
        """Returns the records that have not been sent. A playlist's record comes a little before its release."""
        world = self.world
        events: Events = []
        if not self._playlists_sent:
            now_ms -= HOUR_MS
            for user, (country, user_age) in enumerate(zip(world.country, world.age, strict=True)):
                profile = {"country": COUNTRIES[country], "age": AGES[user_age]}
                events.append((Form.USER, _encode({"user": f"u{user}", "time": now_ms, "features": profile})))
        announced = world.released(age + 0.02)
        for n in range(self._playlists_sent, announced):
            features = {
                "genre": GENRES[world.genre[n]],
                "artist": f"a{world.artist[n]}",
                "artist_size": "small" if world.is_small[n] else "large",
                "tracks": int(world.tracks[n]),
            }
            events.append((Form.ITEM, _encode({"item": self.playlists[n], "time": now_ms, "features": features})))
        self._playlists_sent = announced
        return events

    def _page_id(self, number: int) -> str:
        return f"{self.prefix}-{number}"

    def _requests(self, offers: PageOffers) -> Iterator[dict[str, Any]]:
        visits = offers.visits
        for row, pinned in enumerate(visits.pinned.tolist()):
            of_shelves = zip(SHELVES, visits.candidates[row].tolist(), offers.scores[row].tolist(), strict=True)
            shelves = [self._shelf(name, playlists, scores) for name, playlists, scores in of_shelves]
            if pinned >= 0:
                shelves[0]["pin"] = {self.playlists[visits.candidates[row, 0, pinned]]: PINNED_SLOT}
            yield {"id": self._page_id(offers.number[row]), "user": f"u{visits.users[row]}", "shelves": shelves}

    def _shelf(self, name: str, playlists: list[int], scores: list[float]) -> dict[str, Any]:
        candidates = [
            {"id": self.playlists[playlist], "scores": {SCORE: score}}
            for playlist, score in zip(playlists, scores, strict=True)
        ]
        return {"name": name, "slots": SLOTS, "max_per": {"artist": MAX_PER_ARTIST}, "candidates": candidates}
