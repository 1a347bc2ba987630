"""The ranker that the simulated team has in production: a formula of its own counts, with no exploration."""

import numpy as np

from longplay.schemas.columns import Floats, Ints
from longplay.simulation.home.world import (
    CANDIDATES,
    GENRES,
    LOOKED_AT,
    PLAYLISTS,
    STREAM_S,
    USERS,
    HomeVisits,
    PageListening,
)

_PRIOR_LOOKS = 20
_PRIOR_RATE = 0.1
_TIE_BREAKS = 1e-5 * np.arange(CANDIDATES)
"""With these no scores of a shelf are equal, so whoever ranks by them makes the same page."""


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
        visit = np.arange(len(visits))[:, None, None]
        genre_share = genre_shares[visit, self._genre[visits.candidates]]
        repeats = self._repeats[visits.users[visit], visits.candidates]
        scores: Floats = np.log(rate[visits.candidates]) + 0.5 * np.log(genre_share) + np.log1p(repeats)
        return (scores.round(3) - _TIE_BREAKS).round(5)

    def count(self, users: Ints, shown: Ints, listening: PageListening) -> None:
        """Adds the shelves that were scrolled to. `shown` has the playlists by visit, shelf and slot."""
        is_streamed = listening.listen_s >= STREAM_S
        user = users[:, None, None]
        np.add.at(self._looks, shown, listening.is_seen[:, :, None] * LOOKED_AT)
        np.add.at(self._streams, shown, is_streamed)
        np.add.at(self._genre_streams, (user, self._genre[shown]), is_streamed)
        np.add.at(self._repeats, (user, shown), is_streamed)
