"""A simulated world as events: the requests of its visits, and the stream ends that follow their answers."""

import heapq
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from longplay.schemas.columns import Array, Floats, Ints
from longplay.schemas.records import Form
from longplay.schemas.times import DAY_MS
from longplay.simulation.worlds import DAYPARTS, GENRES, LISTENERS, WORLDS, Visits

START_MS = 1_767_225_600_000
CANDIDATES = 10
_PIECE_MS = 1_800_000
"""A long play is reported half an hour at a time."""

_encode = msgspec.json.Encoder().encode

Events = list[tuple[Form, bytes]]


def span_ms_of(days: float) -> int:
    """Returns how long a world of so many days lives, which is at least a millisecond."""
    return max(int(days * DAY_MS), 1)


class PendingEnd(NamedTuple):
    """A stream end in JSON, and the time at which to send it."""

    time_ms: int
    value: bytes


class Playing:
    """The plays that are going on, as the stream ends that are not due yet."""

    def __init__(self) -> None:
        self._ends: list[PendingEnd] = []

    @property
    def last_end_ms(self) -> int:
        return max((end.time_ms for end in self._ends), default=0)

    def start(self, ends: Iterable[PendingEnd]) -> None:
        for end in ends:
            heapq.heappush(self._ends, end)

    def ends_before(self, now_ms: int) -> Events:
        """Removes and returns the stream ends that are due."""
        ends = []
        while self._ends and self._ends[0].time_ms < now_ms:
            ends.append((Form.STREAM_END, heapq.heappop(self._ends).value))
        return ends


class Traffic:
    """Traffic turns a world's visits into requests, and the listening that follows into stream ends.

    Visits have a random generator of their own, so every policy meets the same ones. `speed` shortens the plays.
    """

    def __init__(self, world: str, seed: int, speed: float = 1) -> None:
        self.world = WORLDS[world](seed)
        self.speed = speed
        self._requests_made = 0
        self._visiting = np.random.default_rng([seed, 2])
        self._listening = np.random.default_rng([seed, 3])
        self._saving = np.random.default_rng([seed, 5])
        self.playlists = [f"{GENRES[n % len(GENRES)]}-{n // len(GENRES) + 1}" for n in range(len(self.world.appeal))]
        tracks = self._visiting.integers(20, 200, len(self.playlists)).tolist()
        self.features: list[dict[str, Any]] = [
            {"genre": GENRES[n % len(GENRES)], "tracks": count} for n, count in enumerate(tracks)
        ]
        if self.world.loud is not None:
            for features, is_loud in zip(self.features, self.world.loud, strict=True):
                features["cover"] = "loud" if is_loud else "plain"
        self._candidates = [
            msgspec.Raw(_encode({"id": id, "features": features}))
            for id, features in zip(self.playlists, self.features, strict=True)
        ]
        self._numbers = {id: n for n, id in enumerate(self.playlists)}
        self.prefix = f"s{seed}"
        """The ids of its decisions start with this prefix."""

    def times_ms(self, impressions: int, span_ms: int) -> Ints:
        """Draws the times of so many visits, in order."""
        return START_MS + np.sort(self._visiting.integers(0, span_ms, impressions))

    def visits(self, time_ms: Ints, age: Floats) -> Visits:
        return self.world.visits(self._visiting, time_ms, age, CANDIDATES)

    def contexts(self, visits: Visits) -> list[dict[str, str]]:
        pairs = zip(self.world.declared[visits.users].tolist(), visits.dayparts.tolist(), strict=True)
        return [{"listener": LISTENERS[kind], "daypart": DAYPARTS[daypart]} for kind, daypart in pairs]

    def requests(self, visits: Visits) -> list[bytes]:
        """Returns each visit's request for a decision, in JSON."""
        rows = zip(visits.users.tolist(), self.contexts(visits), visits.candidates.tolist(), strict=True)
        first = self._requests_made
        self._requests_made += len(visits.users)
        return [
            _encode(
                {
                    "id": f"{self.prefix}-{n}",
                    "user": f"u{user}",
                    "context": context,
                    "candidates": [self._candidates[playlist] for playlist in playlists],
                }
            )
            for n, (user, context, playlists) in enumerate(rows, first)
        ]

    def places(self, visits: Visits, items: list[str]) -> Ints:
        """Returns the place of each item among its visit's candidates."""
        playlists = np.array([self._numbers[item] for item in items])
        _, places = np.nonzero(visits.candidates == playlists[:, None])
        return places

    def listen(self, visits: Visits, chosen: Ints) -> tuple[Floats, Array]:
        return self.world.listen(self._listening, visits, chosen)

    def stream_ends(self, visits: Visits, impressions: list[str], items: list[str]) -> list[PendingEnd]:
        """Returns the stream ends of these impressions. Their signal `satisfied` is the hidden truth, as a metric."""
        chosen = self.places(visits, items)
        listen_s, satisfied = self.listen(visits, chosen)
        playlists = visits.candidates[np.arange(len(chosen)), chosen]
        saved = satisfied & (self._saving.random(len(chosen)) < self.world.save[playlists])
        piece_ms = max(int(_PIECE_MS / self.speed), 1)
        ends = []
        for n in np.flatnonzero(listen_s).tolist():
            total_ms = int(1000 * listen_s[n] / self.speed) + 1
            signals = {"satisfied": int(satisfied[n]), "saved": int(saved[n])}
            for piece, played_ms in enumerate(range(0, total_ms, piece_ms)):
                length_ms = min(piece_ms, total_ms - played_ms)
                time_ms = int(visits.time_ms[n]) + played_ms + length_ms
                end = {
                    "id": piece,
                    "impression": impressions[n],
                    "time": time_ms,
                    "ms_played": length_ms,
                    "signals": signals,
                }
                ends.append(PendingEnd(time_ms, _encode(end)))
        return ends
