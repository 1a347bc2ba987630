"""What a team might build for the world `home` in place of longplay: XGBoost on counts, and Vowpal Wabbit.

Each peer reads the same log and catalogue as longplay, and learns of a page's outcome as late as longplay does.
It skips the shelves that were not scrolled to, and its pages keep the same rules.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xgboost
from vowpalwabbit import Workspace

from longplay.simulation.home.traffic import HomeTraffic
from longplay.simulation.home.trial import RankedPages, is_judged
from longplay.simulation.home.world import (
    ARTISTS,
    GENRES,
    PLAYLISTS,
    SHELVES,
    SLOTS,
    STREAM_S,
    USERS,
    Home,
)

DAY_MS = 86_400_000
_SLICE_MS = 600_000


class Shown(NamedTuple):
    """Some shelves of the log that were scrolled to, with a column for each slot."""

    users: np.ndarray
    shelves: np.ndarray
    """The number of each on its page."""
    playlists: np.ndarray
    listen_s: np.ndarray
    features: np.ndarray | None
    """What the peer made of each slot when it was shown."""


class Counts:
    """Hand-made counts, by playlist, artist, size and genre, over all users and for each. Looks allow for the slot."""

    def __init__(self, world: Home) -> None:
        self._world = world
        self._groups = [
            np.arange(PLAYLISTS),
            world.artist,
            world.is_small.astype(int),
            world.genre,
            np.zeros(PLAYLISTS, int),
        ]
        sizes = [PLAYLISTS, ARTISTS, 2, len(GENRES), 1]
        # Along the last axis are looks, streams, and streams that fade with a half-life of three days.
        self._by_user = [np.zeros((USERS, size, 3), np.float32) for size in sizes]
        self._overall = [np.zeros((size, 3)) for size in sizes]
        self._growth = 1.0

    def set_age(self, age_ms: int) -> None:
        self._growth = 2 ** (age_ms / (3 * DAY_MS))

    def add(self, shown: Shown) -> None:
        streams = (shown.listen_s >= STREAM_S).astype(float)
        looks = np.broadcast_to(1 / np.log2(np.arange(2, SLOTS + 2)), streams.shape)  # the usual discount, not the true
        added = np.stack([looks, streams, self._growth * streams], axis=-1)
        for group, by_user, overall in zip(self._groups, self._by_user, self._overall, strict=True):
            np.add.at(by_user, (shown.users[:, None], group[shown.playlists]), added)
            np.add.at(overall, group[shown.playlists], added)

    def features(self, users: np.ndarray, shelves: np.ndarray, playlists: np.ndarray) -> np.ndarray:
        world = self._world
        users = np.broadcast_to(users[:, None], playlists.shape)
        columns = [world.genre[playlists], world.tracks[playlists], world.country[users], world.age[users]]
        columns += [world.is_small[playlists], np.broadcast_to(shelves[:, None], playlists.shape)]
        all_looks, all_streams, _ = self._overall[-1][0]
        mean_rate = (all_streams + 1) / (all_looks + 10)
        user_streams = self._by_user[-1][users, 0, 1]
        for group, by_user, overall in zip(self._groups, self._by_user, self._overall, strict=True):
            looks, streams, fading = np.moveaxis(by_user[users, group[playlists]], -1, 0)
            rate = (streams + 3 * mean_rate) / (looks + 3)
            columns += [looks, streams, fading / self._growth, rate]
            if len(overall) > 1:
                columns.append(streams / (user_streams + 1))
                looks, streams, _ = np.moveaxis(overall[group[playlists]], -1, 0)
                columns += [looks / (all_looks + 1), (streams + 20 * mean_rate) / (looks + 20)]
        return np.stack(columns, axis=-1).astype(np.float32)


class Trees:
    """XGBoost, refitted each day on all of the log so far. Each row has the counts of the time when it was shown.

    Its settings were the best of six on a development seed. It did worse there with the position as a feature.
    """

    def __init__(self, world: Home, depth: int = 4, rounds: int = 150) -> None:
        self._counts = Counts(world)
        self._depth = depth
        self._rounds = rounds
        self._log: list[Shown] = []
        self._booster = None
        self._day = 0

    def learn(self, shown: Shown) -> None:
        self._counts.add(shown)
        self._log.append(shown)

    def features(self, age_ms: int, users: np.ndarray, shelves: np.ndarray, playlists: np.ndarray) -> np.ndarray:
        self._counts.set_age(age_ms)
        return self._counts.features(users, shelves, playlists)

    def scores(self, age_ms: int, users: np.ndarray, shelves: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        if self._booster is None or age_ms // DAY_MS > self._day:
            self._day = age_ms // DAY_MS
            self._fit()
        rows = np.concatenate(self.features(age_ms, users, shelves, candidates))
        return self._booster.inplace_predict(rows).reshape(candidates.shape)

    def _fit(self) -> None:
        rows = np.concatenate([shelf for each in self._log for shelf in each.features])
        labels = np.concatenate([each.listen_s for each in self._log]).ravel() >= STREAM_S
        params = {"objective": "binary:logistic", "max_depth": self._depth, "eta": 0.1, "min_child_weight": 20}
        params |= {"max_bin": 64, "nthread": 1}
        self._booster = xgboost.train(params, xgboost.QuantileDMatrix(rows, labels, max_bin=64), self._rounds)


class Wabbit:
    """Vowpal Wabbit's online logistic regression, with the user's id and profile crossed with the playlist's.

    A deterministic ranker's log has no propensities, so its contextual bandits do not apply. The slot and the shelf are
    terms of their own, which are left out in ranking. Its settings were the best of nine on a development seed.
    """

    def __init__(self, world: Home, settings: str = "-l 0.35 -q ui") -> None:
        self._workspace = Workspace(f"--loss_function logistic -b 22 --quiet {settings}")
        self._users = [f"|u id={n} |c country={world.country[n]} age={world.age[n]}" for n in range(USERS)]
        self._playlists = [
            f"|i id={n} artist={world.artist[n]} genre={world.genre[n]} small={world.is_small[n]}"
            f" |t tracks:{np.log(world.tracks[n] / 40):.3f}"
            for n in range(PLAYLISTS)
        ]

    def learn(self, shown: Shown) -> None:
        for user, shelf, playlists, seconds in zip(
            shown.users, shown.shelves, shown.playlists, shown.listen_s, strict=True
        ):
            for slot, (playlist, listen_s) in enumerate(zip(playlists, seconds, strict=True)):
                label = 1 if listen_s >= STREAM_S else -1
                self._workspace.learn(f"{label} |p {slot} |s {shelf} {self._users[user]} {self._playlists[playlist]}")

    def features(self, age_ms: int, users: np.ndarray, shelves: np.ndarray, playlists: np.ndarray) -> None:
        return None

    def scores(self, age_ms: int, users: np.ndarray, shelves: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        predict = self._workspace.predict
        return np.array(
            [
                [predict(f"{self._users[user]} {self._playlists[playlist]}") for playlist in playlists]
                for user, playlists in zip(users, candidates, strict=True)
            ]
        )


def rankings(
    peer: Trees | Wabbit, traffic: HomeTraffic, impressions: int, span_ms: int, lag_ms: int
) -> Iterator[RankedPages]:
    """Yields the peer's pages for the judged visits. Every ten minutes it learns what is `lag_ms` old."""
    waiting = deque()
    first_ms = None
    for batch in traffic.run(impressions, span_ms):
        scores = []
        for pages in batch.by_period(_SLICE_MS):
            visits = pages.offers.visits
            now_ms = int(visits.time_ms[0])
            first_ms = first_ms or now_ms
            while waiting and waiting[0][0] <= now_ms:
                peer.learn(waiting.popleft()[1])
            users = visits.users.repeat(len(SHELVES))
            shelves = np.tile(np.arange(len(SHELVES)), len(visits))
            if is_judged(batch.offers):
                scores.append(peer.scores(now_ms - first_ms, users, shelves, np.concatenate(visits.candidates)))
            is_seen = pages.listening.is_seen
            users = users[is_seen.ravel()]
            shelves = shelves[is_seen.ravel()]
            playlists = pages.playlists[is_seen]
            shown = Shown(
                users=users,
                shelves=shelves,
                playlists=playlists,
                listen_s=pages.listening.listen_s[is_seen],
                features=peer.features(now_ms - first_ms, users, shelves, playlists),
            )
            waiting.append((visits.time_ms[-1] + lag_ms, shown))
        if scores:
            visits = batch.offers.visits
            places = visits.best_pages(np.concatenate(scores).reshape(visits.candidates.shape))
            yield RankedPages(name="peer", visits=visits, places=places)
