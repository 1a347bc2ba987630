import json

import pytest
from pytest import approx

from longplay.schemas.migrations import FORMAT
from tests.support.stored import FOLDER, feed, restore


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_namespace_goes_on_to_the_results_of_an_unbroken_run(version):
    simulation, stored = restore(FOLDER / f"format-{version}.zst")
    feed(simulation, stored["later_events"], stored["later_events"][-1]["time"] + 3_600_001)

    rewards = [json.loads(value) for _, value in simulation.records("rewards")]
    assert 50 < len(rewards) < 150  # it went on, and did not start again
    for found, expected in zip(rewards, stored["rewards"][-len(rewards) :], strict=True):
        assert (found["impression"], found["rewards"]) == (expected["impression"], expected["rewards"])
        assert found["groups"]["taste"] == approx(expected["groups"]["taste"])
    summary = simulation.summary()
    assert summary["impressions"] == 200
    for policy, metrics in stored["summary"]["policies"].items():
        assert summary["policies"][policy]["engaged"] == approx(metrics["engaged"])
