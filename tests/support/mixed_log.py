"""A simulated log with every kind of record, on the planted world's tastes."""

import random
from pathlib import Path
from typing import NamedTuple

from harness.events import encoded
from tests.support.planted import GENRES, LISTENERS, MEAN_S, START_MS, STREAM_PROBABILITY, PlantedWorld

DAY_MS = 86_400_000
USERS = 300
ITEMS = 60
SHELVES = {"for-you": 2, "new": 2, "again": 1}
"""The slots of each."""
CARDS = sum(SHELVES.values())
CANDIDATES = 7
CHANGES_A_DAY = 12


class LoggedDay(NamedTuple):
    path: Path
    noon_ms: int


def write_days(folder, impressions, days, seed):
    """Writes a file for each day. Half of the impressions are the cards of pages, and the rest are single."""
    pages = impressions // 2 // CARDS
    draw = random.Random(seed)
    world = PlantedWorld(impressions=impressions - CARDS * pages, users=USERS, items=ITEMS, days=days, seed=seed)
    lines = [[] for _ in range(days)]
    for events in _catalogue(days, draw), _singles(world, draw), _pages(pages, days, draw):
        for event in events:
            day = (event["time"] - START_MS) // DAY_MS
            lines[min(max(day, 0), days - 1)].append(encoded(event) + b"\n")
    written = []
    for day, own in enumerate(lines):
        path = folder / f"day-{day}.jsonl"
        path.write_bytes(b"".join(own))
        written.append(LoggedDay(path=path, noon_ms=START_MS + day * DAY_MS + DAY_MS // 2))
    return written


def _catalogue(days, draw):
    """Every item and user is there from the start. Each day some change, some are removed, and some come back."""
    sides = ("item", ITEMS, _item_features), ("user", USERS, _user_features)
    for side, count, features in sides:
        for id in range(count):
            yield {side: id, "time": 0, "features": features(id, draw)}
        for time_ms in _times(CHANGES_A_DAY * days, days, draw):
            id = draw.randrange(count)
            yield {side: id, "time": time_ms, "features": None if draw.random() < 0.15 else features(id, draw)}


def _item_features(item, draw):
    return {"genre": GENRES[item % len(GENRES)], "artist": f"a{draw.randrange(12)}", "taste": _vector(draw)}


def _user_features(user, draw):
    return {"listener": LISTENERS[user % len(LISTENERS)], "plan": draw.choice(["free", "paid"]), "taste": _vector(draw)}


def _vector(draw):
    return [round(draw.uniform(-1, 1), 2) for _ in range(4)]


def _singles(world, draw):
    """Half of them bring their features, and the others have only ids."""
    for event in world.events():
        if "candidates" in event and draw.random() < 0.5:
            del event["context"]
            event["candidates"] = [{"id": candidate["id"]} for candidate in event["candidates"]]
        yield event


def _pages(count, days, draw):
    """Each is drawn uniformly from bare ids. A third of them are left before the last shelf comes into view."""
    for number, time_ms in enumerate(_times(count, days, draw)):
        id = f"p{number}"
        user = draw.randrange(USERS)
        shown = []
        shelves = []
        for name, slots in SHELVES.items():
            candidates = draw.sample(range(ITEMS), CANDIDATES)
            allowed = [item for item in candidates if item not in shown]
            items = draw.sample(allowed, slots)
            propensities = [1 / (len(allowed) - slot) for slot in range(slots)]
            shelves.append({"name": name, "candidates": candidates, "items": items, "propensities": propensities})
            shown += items
        yield {"id": id, "time": time_ms, "user": user, "shelves": shelves}
        if draw.random() < 1 / 3:
            shown.pop()
            yield {"time": time_ms + 5000, "unseen": [f"{id}-{CARDS}"]}
        for card, item in enumerate(shown, 1):
            cell = user % len(LISTENERS), item % len(GENRES)
            if draw.random() < STREAM_PROBABILITY[cell]:
                played_ms = int(1000 * draw.expovariate(1 / MEAN_S[cell])) + 1
                yield {"id": "end", "impression": f"{id}-{card}", "time": time_ms + played_ms, "ms_played": played_ms}


def _times(count, days, draw):
    return sorted(START_MS + draw.randrange(days * DAY_MS) for _ in range(count))
