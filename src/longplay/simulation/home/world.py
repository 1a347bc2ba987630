"""The listeners and playlists of a simulated home page, with a known truth.

A visit gets a page of three shelves, each of 8 playlists from 30 candidates. The listener may not scroll to the lower
shelves. They look at each slot with a probability that falls along the shelf, and tap a playlist for its appeal, for
how it fits their taste, and out of habit. Tastes are latent: the catalogue has only a playlist's genre, artist and
length, the artist's size, and a user's country and age.

Figures in the manual rest on these numbers, which were fixed before any model was run on them. Do not tune them.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from longplay.schemas.columns import Array, Columns, Floats, Ints


class Retrieval(NamedTuple):
    """How one shelf's candidates are found. Those that are no habit of the user's are drawn by these weights."""

    habits: int
    fame: float
    freshness: float
    taste: float


SHELVES = {
    "for-you": Retrieval(habits=5, fame=1, freshness=1.5, taste=0.3),
    "trending": Retrieval(habits=0, fame=1, freshness=3, taste=0),
    "discover": Retrieval(habits=0, fame=0.5, freshness=1.5, taste=1),
}
SLOTS = 8
CARDS = len(SHELVES) * SLOTS
CANDIDATES = 30
MAX_PER_ARTIST = 1
"""The limit on one artist's playlists on a shelf."""
PINNED_SLOT = 3
"""The slot of the first shelf, counted from 1, in which some pages have the newest playlist."""
USERS = 1000
FIRST_PLAYLISTS = 900
NEW_PLAYLISTS = 300
PLAYLISTS = FIRST_PLAYLISTS + NEW_PLAYLISTS
ARTISTS = 180
GENRES = "pop", "rock", "rap", "dance", "latin", "indie", "country", "soul", "jazz", "metal", "classical", "ambient"
COUNTRIES = "US", "BR", "DE", "GB", "MX", "SE"
AGES = "18-24", "25-34", "35-49", "50+"

STREAM_S = 30
LOOKED_AT = np.arange(1, SLOTS + 1) ** -0.7
"""The probability that a listener looks at each slot of a shelf that they have scrolled to."""
SCROLLED_TO = 0.7 ** np.arange(len(SHELVES))
"""The probability that a listener scrolls to each shelf. It does not depend on what the page shows."""

_PINNED_SHARE = 0.2
_DIMENSIONS = 8
_TAP_LOG_ODDS = -3.3
"""The log-odds that an average playlist is tapped when it is looked at."""
_STAYS_LOG_ODDS = 0.8
_STAY_MEAN_S = 900.0
_SKIP_MEAN_S = 12.0
_HABIT_LOG_ODDS = 0.8
_HABIT_FADES = 0.95
"""Each stream leaves this share of the user's earlier habits."""
_FRESH_FOR = 0.15
"""The share of the world's life in which the push that a new playlist gets falls by a factor of e."""


class HomeVisits(Columns):
    """A batch of visits, as columns. From `candidates` on, each is indexed by visit, shelf and candidate."""

    time_ms: Ints
    users: Ints
    pinned: Ints
    """The place of the pinned playlist among the first shelf's candidates, or -1."""
    candidates: Ints
    artists: Ints
    is_small: Array
    """Whether the candidate is by a small artist."""
    tap: Floats
    """The true probability of a tap, if the listener looks at the candidate."""
    stays: Floats
    """The true probability that such a tap is not skipped."""

    @property
    def stream(self) -> Floats:
        """The true probability of a stream of 30 s, if the listener looks at the candidate."""
        lasts = self.stays * np.exp(-STREAM_S / _STAY_MEAN_S) + (1 - self.stays) * np.exp(-STREAM_S / _SKIP_MEAN_S)
        return np.asarray(self.tap * lasts)

    def expected_streams(self, places: Ints) -> Floats:
        """Returns each visit's true mean number of streams, if the candidates at these places fill its page."""
        return np.asarray(on_page(self.stream, places) @ LOOKED_AT @ SCROLLED_TO)

    def expected_exposure(self, places: Ints) -> Floats:
        """Returns the small artists' share of the cards that are scrolled to, on each of those pages."""
        return np.asarray(on_page(self.is_small, places).mean(2) @ SCROLLED_TO / SCROLLED_TO.sum())

    def best_pages(self, scores: Floats) -> Ints:
        """Returns the place of each card among its shelf's candidates, by visit, shelf and slot.

        Each slot in turn gets the highest score that the rules allow, as it does from a server that does not explore.
        """
        rows = np.arange(len(self))
        places = np.empty((len(self), len(SHELVES), SLOTS), np.int64)
        has_pin = self.pinned >= 0
        is_used = np.zeros(self.candidates.shape, bool)
        for shelf in range(len(SHELVES)):
            artists = self.artists[:, shelf]
            is_pinned = has_pin & (shelf == 0)
            # The pinned card counts against its artist from the first slot on.
            of_artist = (is_pinned[:, None] & (artists == artists[rows, self.pinned, None])).astype(int)
            is_used[is_pinned, shelf, self.pinned[is_pinned]] = True
            for slot in range(SLOTS):
                is_drawn = ~is_pinned | (slot != PINNED_SLOT - 1)
                is_allowed = ~is_used[:, shelf] & (of_artist < MAX_PER_ARTIST)
                place = np.where(is_drawn, np.where(is_allowed, scores[:, shelf], -np.inf).argmax(1), self.pinned)
                places[:, shelf, slot] = place
                is_used |= self.candidates == self.candidates[rows, shelf, place, None, None]
                of_artist += is_drawn[:, None] & (artists == artists[rows, place, None])
        return places


class PageListening(Columns):
    """What the listeners did with some pages."""

    shelves_seen: Ints
    """How many shelves each scrolled to."""
    listen_s: Floats
    """The seconds of listening, by visit, shelf and slot."""

    @property
    def is_seen(self) -> Array:
        """Whether each shelf of each page was scrolled to."""
        return np.arange(len(SHELVES)) < self.shelves_seen[:, None]


def on_page(of_candidates: Array, places: Ints) -> Array:
    """Returns the values of the candidates that are shown, by visit, shelf and slot."""
    return np.take_along_axis(of_candidates, places, 2)


class Home:
    """The world holds what is true of its users and playlists, and the habits that their listening forms."""

    def __init__(self, seed: int) -> None:
        random = np.random.default_rng([seed, 11])
        genre_shares = 1 / np.arange(3, len(GENRES) + 3)
        genre_shares /= genre_shares.sum()
        genre_of_artist = random.choice(len(GENRES), ARTISTS, p=genre_shares)
        self.artist = random.integers(0, ARTISTS, PLAYLISTS)
        self.genre = genre_of_artist[self.artist]
        self.tracks = np.rint(random.lognormal(3.7, 0.7, PLAYLISTS)).astype(int) + 1
        self.country = random.integers(0, len(COUNTRIES), USERS)
        self.age = random.integers(0, len(AGES), USERS)

        def vectors(count: int, scale: float) -> Floats:
            return random.normal(0, scale, (count, _DIMENSIONS))

        genres = vectors(len(GENRES), 1)
        sounds = genres[self.genre] + vectors(ARTISTS, 0.6)[self.artist] + vectors(PLAYLISTS, 0.4)
        favourites = random.choice(len(GENRES), (USERS, 2), p=genre_shares)
        tastes = 0.7 * genres[favourites[:, 0]] + 0.4 * genres[favourites[:, 1]] + vectors(USERS, 0.4)
        tastes += vectors(len(COUNTRIES), 0.25)[self.country] + vectors(len(AGES), 0.25)[self.age]
        fit = tastes @ sounds.T
        self.fit = (fit - fit.mean()) / fit.std()
        """How well each playlist fits each user's taste, in standard deviations."""
        self.appeal = random.normal(0, 0.3, ARTISTS)[self.artist] + random.normal(0, 0.4, PLAYLISTS)
        self.eagerness = random.normal(0, 0.5, USERS)
        activity = random.lognormal(0, 0.8, USERS)
        self._visit_shares = activity / activity.sum()
        fame_rank = np.argsort(np.argsort(-(self.appeal + random.normal(0, 0.5, PLAYLISTS))))
        self._log_fame = -np.log(fame_rank + 30)  # Zipf's law
        artist_fame = np.bincount(self.artist, np.exp(self._log_fame), ARTISTS)
        self.is_small = (artist_fame < np.median(artist_fame))[self.artist]
        """Whether each playlist's artist is in the less famous half."""
        self.released_at = np.concatenate([np.full(FIRST_PLAYLISTS, -np.inf), np.arange(NEW_PLAYLISTS) / NEW_PLAYLISTS])
        """The share of the world's life that has passed when each playlist comes out."""
        self.habit = np.zeros((USERS, PLAYLISTS))
        """Each user's streams of each playlist, of which the older count for less."""

    def released(self, age: float) -> int:
        """Returns how many playlists are out once that share of the world's life has passed."""
        return int(np.searchsorted(self.released_at, age))

    def visits(self, random: np.random.Generator, time_ms: Ints, age: float) -> HomeVisits:
        """Draws a user for each time, and retrieves each shelf's candidates. They are in no order, and may overlap."""
        users = random.choice(USERS, len(time_ms), p=self._visit_shares)
        has_pin = random.random(len(users)) < _PINNED_SHARE
        newest = self.released(age) - 1
        priorities = [self._priorities(random, retrieval, users, age) for retrieval in SHELVES.values()]
        priorities[0][has_pin, newest] = np.inf
        retrieved = np.stack([np.argpartition(-each, CANDIDATES, axis=1)[:, :CANDIDATES] for each in priorities], 1)
        candidates = random.permuted(np.sort(retrieved, axis=2), axis=2)
        user = users[:, None, None]
        fit = self.fit[user, candidates]
        log_odds = _TAP_LOG_ODDS + self.eagerness[user] + self.appeal[candidates] + fit
        log_odds += _HABIT_LOG_ODDS * np.log1p(self.habit[user, candidates])
        return HomeVisits(
            time_ms=time_ms,
            users=users,
            pinned=np.where(has_pin, (candidates[:, 0] == newest).argmax(1), -1),
            candidates=candidates,
            artists=self.artist[candidates],
            is_small=self.is_small[candidates],
            tap=expit(log_odds),
            stays=expit(_STAYS_LOG_ODDS + 0.5 * fit),
        )

    def listen(self, random: np.random.Generator, visits: HomeVisits, places: Ints) -> PageListening:
        """Draws how far each listener scrolls, and how long they play each card. The streams become habits."""
        is_seen = random.random((len(visits), 1)) < SCROLLED_TO
        is_tapped = random.random(places.shape) < is_seen[:, :, None] * LOOKED_AT * on_page(visits.tap, places)
        stays = random.random(places.shape) < on_page(visits.stays, places)
        mean_s = np.where(stays, _STAY_MEAN_S, _SKIP_MEAN_S)
        listen_s = np.where(is_tapped, mean_s * random.exponential(size=places.shape), 0)
        self._form_habits(visits.users, on_page(visits.candidates, places), listen_s >= STREAM_S)
        return PageListening(shelves_seen=is_seen.sum(1), listen_s=listen_s)

    def _priorities(self, random: np.random.Generator, retrieval: Retrieval, users: Ints, age: float) -> Floats:
        """Returns a number for each user and released playlist. The highest are a weighted sample, and the habits."""
        released = self.released(age)
        freshness = np.exp((self.released_at[:released] - age) / _FRESH_FOR)
        priority: Floats = retrieval.taste * self.fit[users, :released]
        priority += retrieval.fame * self._log_fame[:released] + retrieval.freshness * freshness
        priority -= np.log(random.exponential(size=priority.shape))
        if retrieval.habits:
            habit = self.habit[users, :released]
            least_habit = np.partition(habit, -retrieval.habits - 1, axis=1)[:, [-retrieval.habits - 1]]
            priority[habit > least_habit] = np.inf
        return priority

    def _form_habits(self, users: Ints, shown: Ints, is_streamed: Array) -> None:
        for visit, shelf, slot in np.argwhere(is_streamed).tolist():
            habit = self.habit[users[visit]]
            habit *= _HABIT_FADES
            habit[shown[visit, shelf, slot]] += 1
