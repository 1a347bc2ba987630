"""Events that are valid, and yet lose something."""

import pytest

from harness.events import DAY, end, impression
from harness.running import plan_of, run
from tests.support.simulation import Simulation


def alerts(result, kind):
    return [alert["message"] for alert in result.values("alerts") if alert["kind"] == kind]


@pytest.mark.parametrize("odd", [{}, {"features": {"n": 10**200}}], ids=["plain", "checked in full"])
def test_each_key_beside_a_candidates_features_raises_one_alert_and_its_impressions_are_counted(odd):
    def shown(n, **keys):
        return impression(n, n, candidates=[{"id": "a", "scores": {"s": 1}} | odd, {"id": "b"} | keys])

    result = run([shown(1), shown(2, genre="jazz"), shown(3, genre="pop"), shown(4, mood=None)], batch_records=1)
    assert result.summary["with_unknown_keys"] == 3
    assert [message.split(",")[0] for message in alerts(result, "unknown_keys")] == [
        'Candidates have the keys "genre"',
        'Candidates have the keys "mood"',
    ]


def test_they_are_counted_once_through_shards_and_faults():
    simulation = Simulation(plan_of('topics.shards = 3\njoin.clock = "replay"'), 0)
    simulation.produce([impression(n, n, candidates=[{"id": "a", "genre": "jazz"}]) for n in range(40)])
    assert simulation.summary()["with_unknown_keys"] == 40
    assert len({key for key, _ in simulation.records("alerts") if key.startswith(b"unknown_keys")}) == 1


def test_different_impressions_under_one_id_raise_an_alert_once_a_day_and_true_repeats_none():
    def page(id, second):
        return [impression(id, second + slot / 1000, item="abc"[slot], position=slot) for slot in range(3)]

    assert not alerts(run([impression(1), impression(1), impression(1, 5), end(1, 9, 30)]), "reused_ids")
    found = alerts(run([*page("p", 0), *page("q", 60), *page("r", 2 * DAY)], batch_records=3), "reused_ids")
    assert [message.split(". ")[0] for message in found] == [
        f'Impressions that differ in item and position have the same id, such as "{id}"' for id in "pr"
    ]
