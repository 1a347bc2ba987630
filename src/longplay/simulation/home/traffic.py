"""The world `home` as events: catalogue records, shelves that name their candidates by id, and stream ends."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from longplay.schemas.columns import Floats, Ints
from longplay.schemas.records import Form
from longplay.schemas.times import LAST_MS
from longplay.simulation.home.ranker import Ranker
from longplay.simulation.home.world import (
    AGES,
    COUNTRIES,
    GENRES,
    PLAYLISTS,
    SLOTS,
    STREAM_S,
    Home,
    HomeVisits,
    best_first,
)
from longplay.simulation.traffic import START_MS, Events, PendingEnd, Playing

SCORE = "production"
"""The name of the ranker's score on each candidate."""

_HOUR_MS = 3_600_000
_MAX_VISITS_PER_BATCH = 500
_EARLIER_BATCHES = 100
_EARLIER_VISITS_PER_BATCH = 100

_encode = msgspec.json.Encoder().encode


class _ShelfRequest(msgspec.Struct):
    id: str
    user: str
    slots: int
    candidates: msgspec.Raw


class Shelves(NamedTuple):
    """A batch of visits that the team's ranker has served."""

    visits: HomeVisits
    scores: Floats
    """The ranker's score of each candidate."""
    popularity: Floats
    places: Ints
    """The place of each slot's playlist among its visit's candidates."""
    listen_s: Floats
    """The seconds of listening to each slot."""
    age: float
    """The share of the world's life that had passed before these visits."""

    @property
    def shown(self) -> Ints:
        return np.take_along_axis(self.visits.candidates, self.places, 1)


class HomeTraffic:
    """The traffic of a service that had 10,000 visits before its log begins, so habits and the ranker's counts exist.

    The visits of one batch see the same habits and counts. `speed` shortens the plays.
    """

    def __init__(self, seed: int, speed: float = 1) -> None:
        self.world = Home(seed)
        self.speed = speed
        self.prefix = f"s{seed}"
        """The ids of its decisions start with this prefix."""
        self.playlists = [f"p{n}" for n in range(PLAYLISTS)]
        self._numbers = {id: n for n, id in enumerate(self.playlists)}
        self._ranker = Ranker(self.world.genre)
        self._visiting = np.random.default_rng([seed, 12])
        self._listening = np.random.default_rng([seed, 13])
        self._decisions_made = 0
        self._playlists_sent = 0
        for _ in range(_EARLIER_BATCHES):
            self.serve(np.zeros(_EARLIER_VISITS_PER_BATCH, np.int64), age=0)

    def run(self, impressions: int, span_ms: int) -> Iterator[Shelves]:
        """Serves whole shelves of at least so many impressions, an hour at a time. No two are shown at one time."""
        count = -(-impressions // SLOTS)
        time_ms = START_MS + np.sort(self._visiting.integers(0, max(span_ms - count, 1), count)) + np.arange(count)
        start = 0
        while start < count:
            hour_ms = time_ms[start] // _HOUR_MS * _HOUR_MS
            stop = min(int(np.searchsorted(time_ms, hour_ms + _HOUR_MS)), start + _MAX_VISITS_PER_BATCH)
            yield self.serve(time_ms[start:stop], age=float(time_ms[start] - START_MS) / span_ms)
            start = stop

    def log(self, impressions: int, span_ms: int) -> Iterator[tuple[Shelves, Events]]:
        """Yields the shelves of `run`, with the events up to the last of them. The last batch ends every play."""
        playing = Playing()
        shown = 0
        for shelves in self.run(impressions, span_ms):
            events = self.catalogue(int(shelves.visits.time_ms[0]), shelves.age) + self.events(shelves, playing)
            shown += shelves.places.size
            if shown >= impressions:
                events += playing.ends_before(LAST_MS)
            yield shelves, events

    def serve(self, time_ms: Ints, age: float) -> Shelves:
        """Draws a visit for each time, and fills its shelf by the team's ranker."""
        visits = self.visits(time_ms, age)
        scores = self._ranker.scores(visits)
        popularity = self._ranker.popularity(visits)
        places = best_first(scores)
        listen_s = self.listen(visits, places)
        return Shelves(visits=visits, scores=scores, popularity=popularity, places=places, listen_s=listen_s, age=age)

    def visits(self, time_ms: Ints, age: float) -> HomeVisits:
        return self.world.visits(self._visiting, time_ms, age)

    def requests(self, visits: HomeVisits) -> list[bytes]:
        """Returns each visit's request for a shelf, in JSON, for a server that decides in place of the ranker."""
        return [_encode(request) for request in self._requests(visits, self._ranker.scores(visits))]

    def places(self, visits: HomeVisits, items: list[list[str]]) -> Ints:
        """Returns the place of each shelf's items among its visit's candidates."""
        shown = np.array([[self._numbers[item] for item in shelf] for shelf in items])
        return np.asarray((visits.candidates[:, None, :] == shown[:, :, None]).argmax(2))

    def listen(self, visits: HomeVisits, places: Ints) -> Floats:
        listen_s = self.world.listen(self._listening, visits, places)
        self._ranker.count(visits.users, np.take_along_axis(visits.candidates, places, 1), listen_s >= STREAM_S)
        return listen_s

    def events(self, shelves: Shelves, playing: Playing) -> Events:
        """Returns the impressions of these shelves, and the stream ends before the last. `playing` keeps later ones."""
        visits = shelves.visits
        events: Events = []
        rows = zip(visits.time_ms.tolist(), self._requests(visits, shelves.scores), shelves.shown.tolist(), strict=True)
        for (time_ms, request, shown), listen_s in zip(rows, shelves.listen_s, strict=True):
            events += playing.ends_before(time_ms)
            ids = [f"{request.id}-{position}" for position in range(1, SLOTS + 1)]
            for position, (id, playlist) in enumerate(zip(ids, shown, strict=True), 1):
                impression = {
                    "id": id,
                    "time": time_ms,
                    "user": request.user,
                    "item": self.playlists[playlist],
                    "position": position,
                    "decision": request.id,
                    "candidates": request.candidates,
                }
                events.append((Form.IMPRESSION, _encode(impression)))
            playing.start(self.stream_ends(time_ms, ids, listen_s))
        return events

    def catalogue(self, now_ms: int, age: float) -> Events:
        """Returns the records that have not been sent. A playlist's record comes a little before its release."""
        world = self.world
        events: Events = []
        if not self._playlists_sent:
            now_ms -= _HOUR_MS
            for user, (country, user_age) in enumerate(zip(world.country, world.age, strict=True)):
                profile = {"country": COUNTRIES[country], "age": AGES[user_age]}
                events.append((Form.USER, _encode({"user": f"u{user}", "time": now_ms, "features": profile})))
        announced = world.released(age + 0.02)
        for n in range(self._playlists_sent, announced):
            features = {
                "genre": GENRES[world.genre[n]],
                "artist": f"a{world.artist[n]}",
                "tracks": int(world.tracks[n]),
            }
            events.append((Form.ITEM, _encode({"item": self.playlists[n], "time": now_ms, "features": features})))
        self._playlists_sent = announced
        return events

    def stream_ends(self, time_ms: int, impressions: list[str], listen_s: Floats) -> Iterator[PendingEnd]:
        """Yields the stream ends of one shelf."""
        for slot in np.flatnonzero(listen_s).tolist():
            played_ms = int(1000 * listen_s[slot] / self.speed) + 1
            end = {"id": 0, "impression": impressions[slot], "time": time_ms + played_ms, "ms_played": played_ms}
            yield PendingEnd(time_ms + played_ms, _encode(end))

    def _requests(self, visits: HomeVisits, scores: Floats) -> Iterator[_ShelfRequest]:
        for user, playlists, row in zip(
            visits.users.tolist(), visits.candidates.tolist(), scores.tolist(), strict=True
        ):
            candidates = [
                {"id": self.playlists[playlist], "scores": {SCORE: score}}
                for playlist, score in zip(playlists, row, strict=True)
            ]
            id = f"{self.prefix}-{self._decisions_made}"
            self._decisions_made += 1
            yield _ShelfRequest(id=id, user=f"u{user}", slots=SLOTS, candidates=msgspec.Raw(_encode(candidates)))
