"""The ranker that the simulated team has in production: a formula of its own counts, with no exploration."""

import numpy as np

from longplay.schemas.columns import Array, Floats, Ints
from longplay.simulation.home.world import GENRES, LOOKED_AT, PLAYLISTS, USERS, HomeVisits

_PRIOR_LOOKS = 20
_PRIOR_RATE = 0.1


class Ranker:
    """It counts streams by playlist, by user and genre, and by user and playlist. It knows the bias of each slot."""

    def __init__(self, genre: Ints) -> None:
        self._genre = genre
        self._looks = np.zeros(PLAYLISTS)
        self._streams = np.zeros(PLAYLISTS)
        self._genre_streams = np.zeros((USERS, len(GENRES)))
        self._repeats = np.zeros((USERS, PLAYLISTS))

    def popularity(self, visits: HomeVisits) -> Floats:
        """Returns each candidate's streams so far, by all users."""
        return self._streams[visits.candidates]

    def scores(self, visits: HomeVisits) -> Floats:
        rate = (self._streams + _PRIOR_LOOKS * _PRIOR_RATE) / (self._looks + _PRIOR_LOOKS)
        by_genre = self._genre_streams[visits.users] + 0.5
        genre_shares = by_genre / by_genre.sum(1, keepdims=True)
        genre_share = np.take_along_axis(genre_shares, self._genre[visits.candidates], 1)
        repeats = self._repeats[visits.users[:, None], visits.candidates]
        scores: Floats = np.log(rate[visits.candidates]) + 0.5 * np.log(genre_share) + np.log1p(repeats)
        return scores.round(3)

    def count(self, users: Ints, shown: Ints, is_streamed: Array) -> None:
        """Adds some shelves to the counts. `shown` has a row of playlists for each."""
        np.add.at(self._looks, shown, np.broadcast_to(LOOKED_AT, shown.shape))
        np.add.at(self._streams, shown, is_streamed)
        np.add.at(self._genre_streams, (users[:, None], self._genre[shown]), is_streamed)
        np.add.at(self._repeats, (users[:, None], shown), is_streamed)
