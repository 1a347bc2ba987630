"""A small simulated world with planted tastes, whose every expectation is known exactly."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from longplay.schemas.columns import Floats

LISTENERS = "sleeper", "runner", "student"
GENRES = "ambient", "workout", "jazz", "news"

STREAM_PROBABILITY = np.array([[0.7, 0.05, 0.2, 0.1], [0.05, 0.7, 0.1, 0.3], [0.2, 0.1, 0.7, 0.05]])
"""By kind of listener and genre, as is the mean of the exponential listening time."""
MEAN_S = np.array([[2400.0, 200, 900, 300], [400, 1500, 500, 300], [1200, 300, 1800, 200]])

START_MS = 1_767_225_600_000


@dataclass(frozen=True)
class PlantedWorld:
    """User `n` is of kind `n % 3` and item `n` of genre `n % 4`. The logging policy favours its first candidates."""

    impressions: int = 60_000
    users: int = 300
    items: int = 60
    candidates: int = 6
    days: float = 10
    seed: int = 0

    def events(self) -> Iterator[dict[str, Any]]:
        random, size = np.random.default_rng(self.seed), self.impressions
        time_ms = START_MS + np.sort(random.integers(0, int(self.days * 86_400_000), size))
        users = random.integers(0, self.users, size)
        probabilities = np.linspace(2, 1, self.candidates) / np.linspace(2, 1, self.candidates).sum()
        places = random.choice(self.candidates, size, p=probabilities)
        draws, times = random.random(size), random.exponential(size=size)
        for n, (time, user, place) in enumerate(zip(time_ms.tolist(), users.tolist(), places.tolist(), strict=True)):
            offered = random.choice(self.items, self.candidates, replace=False).tolist()
            cell = user % len(LISTENERS), offered[place] % len(GENRES)
            yield {
                "id": f"i{n}",
                "time": time,
                "user": user,
                "item": offered[place],
                "propensity": float(probabilities[place]),
                "context": {"listener": LISTENERS[cell[0]]},
                "candidates": [{"id": item, "features": {"genre": GENRES[item % len(GENRES)]}} for item in offered],
            }
            if draws[n] < STREAM_PROBABILITY[cell]:
                played_ms = int(1000 * times[n] * MEAN_S[cell]) + 1
                yield {"id": "end", "impression": f"i{n}", "time": time + played_ms, "ms_played": played_ms}

    def write(self, path: Path) -> Path:
        with path.open("wb") as file:
            file.writelines(msgspec.json.encode(event) + b"\n" for event in self.events())
        return path


def probability_of_at_least(seconds: float) -> Floats:
    """That an impression is streamed so long, by kind of listener and genre."""
    probability: Floats = STREAM_PROBABILITY * np.exp(-seconds / MEAN_S)
    return probability
