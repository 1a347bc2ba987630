"""Which agents run, from their heartbeats."""

import msgspec

from harness.events import at
from longplay.monitor.heartbeats import Heartbeats
from longplay.schemas.monitor import Heartbeat


def heard(*beats):
    heartbeats = Heartbeats(["intake", "learn"])
    for seconds, *fields in beats:
        heartbeats.add(at(seconds), msgspec.json.encode(Heartbeat(*fields)))
        heartbeats.add(at(seconds), b"a newer release's")
    return heartbeats


def test_silence_names_the_agents_that_are_missing_and_since_when():
    both = heard((0, "learn", "a", []), (10, "intake", "a", []), (12, "removed", "a", []))
    assert both.silence(at(19)) is None
    assert both.silence(at(20)).startswith("No worker has reported for learn since 2026-03-01T00:00:00Z.")
    assert both.silence(at(30)).startswith("No worker has reported since 2026-03-01T00:00:10Z.")
    assert heard().silence(at(0)).startswith("No worker has reported. Start")


def test_an_alert_stands_until_its_own_worker_clears_it_or_falls_silent():
    raised = (0, "intake", "a", ["registry_down"]), (1, "intake", "b", [])
    assert [heard(*raised).standing(at(seconds)) for seconds in (19, 20)] == [["registry_down"], []]
    assert heard(*raised, (5, "intake", "a", [])).standing(at(6)) == []
