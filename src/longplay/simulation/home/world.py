"""The listeners and playlists of a simulated home page, with a known truth.

A visit gets a shelf of 8 playlists from 30 candidates. The listener looks at each slot with a probability that falls
along the shelf, and taps a playlist for its appeal, for how it fits their taste, and out of habit. Tastes are latent:
the catalogue has only a playlist's genre and artist, and a user's country and age.

Figures in the manual rest on these numbers, which were fixed before any model was run on them. Do not tune them.
"""

import numpy as np
from scipy.special import expit

from longplay.schemas.columns import Array, Columns, Floats, Ints

SLOTS = 8
CANDIDATES = 30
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
"""The probability that a listener looks at each slot."""

_DIMENSIONS = 8
_TAP_LOG_ODDS = -3.3
"""The log-odds that an average playlist is tapped when it is looked at."""
_STAYS_LOG_ODDS = 0.8
_STAY_MEAN_S = 900.0
_SKIP_MEAN_S = 12.0
_HABIT_LOG_ODDS = 0.8
_HABIT_FADES = 0.95
"""Each stream leaves this share of the user's earlier habits."""
_RECENT_CANDIDATES = 5
_FRESH_FOR = 0.15
"""The share of the world's life in which the push that a new playlist gets falls by a factor of e."""


class HomeVisits(Columns):
    """A batch of visits, as columns. All but the first two have a row of candidates for each visit."""

    time_ms: Ints
    users: Ints
    candidates: Ints
    tap: Floats
    """The true probability of a tap, if the listener looks at the candidate."""
    stays: Floats
    """The true probability that such a tap is not skipped."""

    @property
    def stream(self) -> Floats:
        """The true probability of a stream of 30 s, if the listener looks at the candidate."""
        lasts = self.stays * np.exp(-STREAM_S / _STAY_MEAN_S) + (1 - self.stays) * np.exp(-STREAM_S / _SKIP_MEAN_S)
        return np.asarray(self.tap * lasts)

    def expected_streams(self, shelves: Ints) -> Floats:
        """Returns each visit's true mean number of streams, if the candidates at these places fill its shelf."""
        return np.asarray(np.take_along_axis(self.stream, shelves, 1) @ LOOKED_AT)


def best_first(scores: Floats) -> Ints:
    """Returns each visit's shelf, as the places of its candidates with the highest scores."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :SLOTS]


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
        self.released_at = np.concatenate([np.full(FIRST_PLAYLISTS, -np.inf), np.arange(NEW_PLAYLISTS) / NEW_PLAYLISTS])
        """The share of the world's life that has passed when each playlist comes out."""
        self.habit = np.zeros((USERS, PLAYLISTS))
        """Each user's streams of each playlist, of which the older count for less."""

    def released(self, age: float) -> int:
        """Returns how many playlists are out once that share of the world's life has passed."""
        return int(np.searchsorted(self.released_at, age))

    def visits(self, random: np.random.Generator, time_ms: Ints, age: float) -> HomeVisits:
        """Draws a user for each time, and retrieves their candidates, which come in no order.

        Up to five are what the user has a habit of. The rest are drawn by fame, freshness and, a little, by taste.
        """
        users = random.choice(USERS, len(time_ms), p=self._visit_shares)
        released = self.released(age)
        freshness = np.exp((self.released_at[:released] - age) / _FRESH_FOR)
        priority = self._log_fame[:released] + 1.5 * freshness + 0.3 * self.fit[users, :released]
        priority -= np.log(random.exponential(size=priority.shape))  # the highest are then a weighted sample
        habit = self.habit[users, :released]
        least_habit = np.partition(habit, -_RECENT_CANDIDATES - 1, axis=1)[:, [-_RECENT_CANDIDATES - 1]]
        priority[habit > least_habit] = np.inf
        retrieved = np.sort(np.argpartition(-priority, CANDIDATES, axis=1)[:, :CANDIDATES], axis=1)
        candidates = random.permuted(retrieved, axis=1)
        fit = self.fit[users[:, None], candidates]
        log_odds = _TAP_LOG_ODDS + self.eagerness[users, None] + self.appeal[candidates] + fit
        log_odds += _HABIT_LOG_ODDS * np.log1p(self.habit[users[:, None], candidates])
        return HomeVisits(
            time_ms=time_ms,
            users=users,
            candidates=candidates,
            tap=expit(log_odds),
            stays=expit(_STAYS_LOG_ODDS + 0.5 * fit),
        )

    def listen(self, random: np.random.Generator, visits: HomeVisits, shelves: Ints) -> Floats:
        """Draws the seconds of listening to each slot of each shelf. The streams among them become habits."""
        is_tapped = random.random(shelves.shape) < LOOKED_AT * np.take_along_axis(visits.tap, shelves, 1)
        stays = random.random(shelves.shape) < np.take_along_axis(visits.stays, shelves, 1)
        mean_s = np.where(stays, _STAY_MEAN_S, _SKIP_MEAN_S)
        listen_s = np.where(is_tapped, mean_s * random.exponential(size=shelves.shape), 0)
        self._form_habits(visits.users, np.take_along_axis(visits.candidates, shelves, 1), listen_s >= STREAM_S)
        return listen_s

    def _form_habits(self, users: Ints, shown: Ints, is_streamed: Array) -> None:
        for visit, slot in np.argwhere(is_streamed).tolist():
            habit = self.habit[users[visit]]
            habit *= _HABIT_FADES
            habit[shown[visit, slot]] += 1
