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
        found, expected = summary["policies"][policy]["engaged"], metrics["engaged"]
        # Format 1 renewed the models of the metrics on a schedule of their own. They go on from where they were.
        modelled = {name: approx(expected[name], abs=0.005) for name in ("direct", "doubly_robust") if version == 1}
        assert found == {name: approx(value) for name, value in expected.items()} | modelled
