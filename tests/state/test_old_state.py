import json

import pytest
from pytest import approx

from harness.cluster import without_repeats
from harness.running import run
from longplay.schemas.migrations import FORMAT
from longplay.schemas.results import Counts
from tests.support.stored import FOLDER, feed, restore, sample_events


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_namespace_goes_on_to_the_results_of_an_unbroken_run(version):
    # The earlier releases had no history, so only without it do river's models go on to learn just the same.
    more_settings = "history.plays = 0" if version < 3 else ""
    simulation, stored = restore(FOLDER / f"format-{version}.zst", more_settings=more_settings)
    feed(simulation, stored["later_events"], stored["later_events"][-1]["time"] + 3_600_001)

    rewards = [json.loads(value) for _, value in simulation.records("rewards")]
    assert 50 < len(rewards) < 150  # it went on, and did not start again
    for found, expected in zip(rewards, stored["rewards"][-len(rewards) :], strict=True):
        assert (found["impression"], found["rewards"]) == (expected["impression"], expected["rewards"])
        assert found["groups"]["taste"] == approx(expected["groups"]["taste"])
    summary = simulation.summary()
    assert summary["impressions"] == 200
    unbroken = run(sample_events(), stored["settings"] + more_settings).summary["policies"]
    for policy, metrics in stored["summary"]["policies"].items():
        found = summary["policies"][policy]["engaged"]
        expected = metrics["engaged"]
        if version < 3:
            # The default model goes on by today's rule, and tests/state/test_old_models.py checks where it starts.
            # It is also the model of each metric.
            if policy == "built_in":
                assert found["n"] == expected["n"]
                continue
            for name in "direct", "doubly_robust":
                del expected[name]
                del found[name]
        assert found.pop("reason").split(". ")[0] == expected.pop("reason").split(". ")[0]  # the advice is reworded
        # Formats 1 and 2 had another method for intervals, so those are compared with an unbroken run of today's.
        bounds = {name: approx(unbroken[policy]["engaged"][name], abs=1e-6) for name in ("lower", "upper")}
        assert found == {name: approx(value) for name, value in expected.items()} | bounds


@pytest.mark.parametrize("seed", range(12))
def test_faults_while_the_join_of_format_1_is_split_lose_nothing_and_count_nothing_twice(seed):
    simulation, stored = restore(FOLDER / "format-1.zst", seed)
    for _ in range(30):
        simulation.work(simulation.random.randrange(40))
        simulation.random.choice([simulation.crash, simulation.wipe, simulation.freeze, simulation.wake])(
            simulation.random.choice(["match", "reward"])
        )
    feed(simulation, stored["later_events"], stored["later_events"][-1]["time"] + 3_600_001)
    summary = simulation.summary()
    later_counts = dict.fromkeys(["with_unknown_keys", "unseen", "looked_up", "unknown_items"], 0)  # 0.1 had none
    expected = stored["summary"] | later_counts
    counts = [*Counts.__struct_fields__, "listen_s", "logged"]
    assert {name: summary[name] for name in counts} == {name: expected[name] for name in counts}
    assert len(without_repeats(simulation.records("rewards"))) < 150
    assert not [key for key, _ in simulation.records("alerts") if key.startswith(b"data_lost")]
