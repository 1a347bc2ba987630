"""`forget` and `exclude` on pages: the real agents, on a broker in memory."""

import random

import pytest

from harness.running import run
from tests.agents.test_forget import GONE, STAYS, expire, places
from tests.support import repairs
from tests.support.repairs import END, SETTINGS, at, exclude, forget, play, played
from tests.support.stored import feed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_models")]
ITEMS = [f"i{n}" for n in range(8)]
LAST = {"id": "last", "time": at(END - 1) - 1, "user": "last", "item": "last"}
"""It makes a backtest end where the simulation does."""


def visits(users):
    """Returns the records of each visit: a page whose ids name its user, its plays, and perhaps an unseen shelf."""
    draw = random.Random(0)
    found = []
    for n in range(190):
        user = users[n % len(users)]
        id = f"{user}:{n}"
        time_ms = at(n / 2 + 0.1)
        items = draw.sample(ITEMS, 4)
        shelves = [
            {"name": "top", "items": items[:2], "propensities": [1 / 8, 1 / 7], "candidates": ITEMS},
            {"name": "more", "items": items[2:], "propensities": [1 / 6, 1 / 5], "candidates": ITEMS},
        ]
        records = [{"id": id, "time": time_ms, "user": user, "shelves": shelves}]
        for card in draw.sample([1, 2], draw.randrange(3)):
            played_ms = draw.randrange(600_000)
            records.append({"id": 1, "impression": f"{id}-{card}", "time": time_ms + 1000, "ms_played": played_ms})
        if draw.random() < 0.5:
            records.append({"time": time_ms + 2000, "unseen": [f"{id}-3", f"{id}-4"]})
        found.append(records)
    return found


def test_an_excluded_range_leaves_what_a_log_without_its_pages_gives():
    everything = visits([f"u{n}" for n in range(9)])
    kept = [visit for visit in everything if not at(52.5) <= visit[0]["time"] < at(59)]
    simulation = played(shards=3, events=[*(each for visit in everything for each in visit), LAST])
    before = repairs.models(simulation)
    exclude(simulation, 52.5, 59)
    expected = run([*(each for visit in kept for each in visit), LAST], SETTINGS)
    summary = simulation.summary()
    assert before != repairs.models(simulation) == expected.models
    assert (summary["policies"], summary["slates"]) == (expected.summary["policies"], expected.summary["slates"])
    assert [each["impressions"] for each in summary["excluded"]] == [4 * 13]


def test_once_retention_has_passed_no_byte_gives_away_a_user_whose_page_was_open():
    everything = visits([GONE, STAYS, *"abcdef"])
    kept = [visit for visit in everything if visit[0]["user"] != GONE or visit[0]["time"] < at(36.5)]
    events = [each for visit in kept for each in visit]
    assert any(each.get("user") == GONE and each["time"] > at(36) for each in events)
    simulation = played(36, shards=3, events=events)
    feed(simulation, [each for each in events if at(36) <= each["time"] < at(36.5)], at(36.5))
    assert {"disk of reward", "disk of match"} <= places(simulation, GONE)

    forget(simulation, [GONE], 36.5)
    later = [each for each in events if each["time"] >= at(36.5)]
    play(simulation, 36, 40, later, step=1)
    play(simulation, 40, END, later)
    expire(simulation, at(40))
    assert places(simulation, GONE) == set()
    assert "disk of reward" in places(simulation, STAYS)
    assert simulation.summary()["impressions"] == 4 * len(kept)
