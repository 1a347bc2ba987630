"""Simulated listeners and playlists, with a known truth.

A listener taps a playlist because it looks right, or by mistake. Whether it then satisfies is another
matter, and no feature shows it. Listening times are exponential, and shorter when it does not. A few of
the plays that satisfy end in a save.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from longplay.schemas.columns import Array, Floats, Ints

LISTENERS = "sleeper", "runner", "jazz fan", "student", "commuter", "party host"
GENRES = "sleep", "workout", "jazz", "focus", "pop", "party"
DAYPARTS = "night", "morning", "afternoon", "evening"
_DAYPART_MS = 21_600_000
USERS = 1500
FIRST_PLAYLISTS = 90
NEW_PLAYLISTS = 60

# These are from Dragone et al., whose jazz listeners play for 27.16 minutes where all listeners play for 20.43.
MEAN_S = 23.75 * 60
SLEEP_MEAN_S = 43.28 * 60
JAZZ_FAN_RATIO = 27.16 / 20.43

MISTAKE_PROBABILITY = 0.03
MISTAKE_MEAN_S = 10.0
UNSATISFIED_SHARE = 0.25
SAVED_SHARE = 0.03
_LOUD_TAPS = 1.3
_LOUD_SATISFIES = 0.4
_PLAIN_SAVED_SHARE = 0.15

# The probabilities of a tap, and that it satisfies, with a row for each kind of listener and a column for each genre.
_TAP = np.array(
    [
        [0.40, 0.05, 0.15, 0.20, 0.25, 0.05],
        [0.05, 0.45, 0.05, 0.05, 0.30, 0.30],
        [0.10, 0.05, 0.40, 0.20, 0.15, 0.05],
        [0.15, 0.10, 0.15, 0.35, 0.35, 0.20],
        [0.05, 0.10, 0.15, 0.10, 0.40, 0.20],
        [0.05, 0.20, 0.10, 0.05, 0.40, 0.45],
    ]
)
_SATISFY = np.array(
    [
        [0.8, 0.2, 0.5, 0.6, 0.3, 0.1],
        [0.2, 0.8, 0.2, 0.3, 0.4, 0.6],
        [0.5, 0.2, 0.8, 0.6, 0.2, 0.2],
        [0.5, 0.4, 0.6, 0.8, 0.3, 0.3],
        [0.2, 0.4, 0.5, 0.4, 0.6, 0.4],
        [0.2, 0.5, 0.3, 0.2, 0.5, 0.8],
    ]
)
_LENGTH = np.array([2.0, 1.0, 1.2, 1.5, 0.6, 0.9])
"""The relative length of a play in each genre, before calibration."""
_MOOD = np.array(
    [
        [1.5, 0.5, 1.0, 0.8, 0.8, 1.1],
        [0.6, 1.3, 0.9, 1.1, 1.1, 0.6],
        [0.6, 1.1, 1.0, 1.3, 1.1, 0.9],
        [1.3, 1.1, 1.1, 0.8, 1.0, 1.4],
    ]
)
"""The factor by which each part of the day multiplies the taps of each genre."""


class Visits(NamedTuple):
    """A batch of visits, as columns. A visit is a user who is about to be shown one of some playlists."""

    time_ms: Ints
    age: Floats
    """The share of the world's life that has passed, from 0 to 1."""
    users: Ints
    candidates: Ints
    """A row of playlists for each visit."""

    @property
    def dayparts(self) -> Ints:
        return self.time_ms // _DAYPART_MS % len(DAYPARTS)


class PlayKind(NamedTuple):
    """One kind of play, with its probability and its mean length."""

    probability: Floats
    mean_s: Floats | float


class Truth(NamedTuple):
    """The true probabilities and mean times, for each visit and each of its candidates."""

    tap: Floats
    """The probability of a tap that was meant."""
    satisfy: Floats
    """The probability that such a tap satisfies."""
    mean_s: Floats
    """The mean length of a play that satisfies."""
    save: Floats
    """The probability that such a play is saved."""

    def plays(self) -> list[PlayKind]:
        """Returns the three kinds of play: satisfied, unsatisfied and mistaken."""
        return [
            PlayKind(probability=self.tap * self.satisfy, mean_s=self.mean_s),
            PlayKind(probability=self.tap * (1 - self.satisfy), mean_s=UNSATISFIED_SHARE * self.mean_s),
            PlayKind(probability=(1 - self.tap) * MISTAKE_PROBABILITY, mean_s=MISTAKE_MEAN_S),
        ]

    @property
    def saved(self) -> Floats:
        return self.tap * self.satisfy * self.save

    def probability_of_at_least(self, seconds: float) -> Floats:
        return np.asarray(sum(play.probability * np.exp(-seconds / play.mean_s) for play in self.plays()))


@dataclass(frozen=True)
class World:
    """A world holds the true tastes of its listeners, and the true qualities of its playlists.

    User `n` is of kind `n % 6`, and playlist `n` of genre `n % 6`. `tap`, `satisfy` and `mean_s` are by kind and genre,
    and `mood` is by part of the day and genre.
    """

    tap: Floats
    satisfy: Floats
    mean_s: Floats
    mood: Floats
    appeal: Floats
    """The factor by which each playlist's cover multiplies its taps."""
    quality: Floats
    """The amount that each playlist's content adds to its probability of satisfying."""
    declared: Ints
    """The kind that each user's profile claims, which for some is not their own."""
    save: Floats
    """The share of each playlist's satisfying plays that are saved."""
    loud: Array | None = None
    """Whether each playlist has a cover that promises too much. Only then do its features name its cover."""
    changes_at: float = np.inf
    """The age at which each kind of listener takes on the tastes of another."""

    def visits(self, random: np.random.Generator, time_ms: Ints, age: Floats, candidates: int) -> Visits:
        """Draws a user for each time, and so many candidates among the playlists that are released by then."""
        released = FIRST_PLAYLISTS + np.minimum(age, 1) * NEW_PLAYLISTS
        is_unreleased = np.arange(len(self.appeal)) >= released[:, None]
        order = random.random((len(time_ms), len(self.appeal))) + is_unreleased  # so that those sort last
        return Visits(
            time_ms=time_ms,
            age=age,
            users=random.integers(0, USERS, len(time_ms)),
            candidates=np.argsort(order)[:, :candidates],
        )

    def truth(self, visits: Visits) -> Truth:
        shift = np.where(visits.age >= self.changes_at, 1, 0)
        kinds = (visits.users + shift)[:, None] % len(LISTENERS)
        genres = visits.candidates % len(GENRES)
        tap = self.tap[kinds, genres] * self.mood[visits.dayparts[:, None], genres] * self.appeal[visits.candidates]
        satisfy = self.satisfy[kinds, genres] + self.quality[visits.candidates]
        if self.loud is not None:
            satisfy = np.where(self.loud[visits.candidates], _LOUD_SATISFIES * satisfy, satisfy)
        return Truth(tap=tap, satisfy=satisfy, mean_s=self.mean_s[kinds, genres], save=self.save[visits.candidates])

    def listen(self, random: np.random.Generator, visits: Visits, chosen: Ints) -> tuple[Floats, Array]:
        """Draws each visit's seconds of listening to its chosen playlist, and whether it satisfied."""
        shown = visits._replace(candidates=np.take_along_axis(visits.candidates, chosen[:, None], 1))
        plays = self.truth(shown).plays()
        edges = np.cumsum(np.hstack([play.probability for play in plays]), 1)
        kind = (random.random((len(chosen), 1)) >= edges).sum(1)
        means_s: list[Any] = [play.mean_s for play in plays] + [0.0]  # beyond the last edge, nothing is played
        mean_s = np.choose(kind[:, None], means_s)[:, 0]
        is_satisfied = kind == 0
        return mean_s * random.exponential(size=len(chosen)), is_satisfied


def music(seed: int) -> World:
    """Makes the default world. Under a uniform policy, its mean listening times are the paper's."""
    random = np.random.default_rng([seed, 1])
    playlists = FIRST_PLAYLISTS + NEW_PLAYLISTS
    kinds = len(LISTENERS)
    appeal = random.uniform(0.6, 1.4, playlists)
    quality = random.uniform(-0.1, 0.1, playlists)
    declared = np.where(random.random(USERS) < 0.8, np.arange(USERS) % kinds, random.integers(0, kinds, USERS))
    mean_s = np.tile(MEAN_S * _LENGTH, (kinds, 1))
    save = np.full(playlists, SAVED_SHARE)
    world = World(
        tap=_TAP,
        satisfy=_SATISFY,
        mean_s=mean_s,
        mood=_MOOD,
        appeal=appeal,
        quality=quality,
        declared=declared,
        save=save,
    )
    _fit_mean_times(world)
    return world


def _fit_mean_times(world: World) -> None:
    """Scales `world.mean_s` in place until sleep playlists, jazz fans and all streams have the paper's means."""
    sleep = GENRES.index("sleep")
    jazz_fan = LISTENERS.index("jazz fan")
    for _ in range(30):
        streams, seconds = _expected(world)
        world.mean_s[:, sleep] *= SLEEP_MEAN_S * streams[:, sleep].sum() / seconds[:, sleep].sum()
        world.mean_s[jazz_fan] *= JAZZ_FAN_RATIO * MEAN_S * streams[jazz_fan].sum() / seconds[jazz_fan].sum()
        world.mean_s[:] *= MEAN_S * streams.sum() / seconds.sum()


def flat(seed: int) -> World:
    """Makes a world in which no group differs. Some covers draw more taps, but every play is timed alike."""
    alike = np.ones_like(_TAP)
    world = music(seed)
    world = replace(
        world,
        tap=0.2 * alike,
        satisfy=0.5 * alike,
        mean_s=MEAN_S * alike,
        mood=np.ones_like(_MOOD),
        quality=np.zeros_like(world.quality),
    )
    streams, seconds = _expected(world)
    return replace(world, mean_s=world.mean_s * MEAN_S * streams.sum() / seconds.sum())


def drift(seed: int) -> World:
    """Makes the world `music`, but with tastes that change half way."""
    return replace(music(seed), changes_at=0.5)


def bait(seed: int) -> World:
    """Makes a world in which what draws streams is not what gets saved.

    A third of the playlists have a loud cover, and disappoint.
    """
    world = music(seed)
    random = np.random.default_rng([seed, 4])
    playlists = len(world.appeal)
    loud = np.arange(playlists) // len(GENRES) % 3 == 0
    appeal = random.uniform(0.7, 1.1, playlists) * np.where(loud, _LOUD_TAPS, 1)
    save = np.where(loud, SAVED_SHARE, _PLAIN_SAVED_SHARE * random.uniform(0.5, 1.5, playlists))
    return replace(world, appeal=appeal, save=save, loud=loud)


WORLDS = {"music": music, "flat": flat, "drift": drift, "bait": bait}


def _expected(world: World) -> tuple[Floats, Floats]:
    """Returns the expected streams and seconds by kind of listener and genre.

    They are those of a uniform policy, over the world's life.
    """
    kinds, dayparts = np.indices((len(LISTENERS), len(DAYPARTS))).reshape(2, -1)
    playlists = np.arange(len(world.appeal))
    released = playlists < FIRST_PLAYLISTS + np.linspace(0, 1, 200)[:, None] * NEW_PLAYLISTS
    exposure = (released / released.sum(1, keepdims=True)).mean(0)
    visits = Visits(
        time_ms=dayparts * _DAYPART_MS,
        age=np.zeros(len(kinds)),
        users=kinds,
        candidates=np.tile(playlists, (len(kinds), 1)),
    )
    plays = world.truth(visits).plays()
    streams = sum(play.probability for play in plays)
    seconds = sum(play.probability * play.mean_s for play in plays)
    shape = len(LISTENERS), len(DAYPARTS), -1, len(GENRES)
    expected_streams = (streams * exposure).reshape(shape).sum((1, 2))
    expected_seconds = (seconds * exposure).reshape(shape).sum((1, 2))
    return expected_streams, expected_seconds
