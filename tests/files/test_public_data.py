"""The example settings on real data, against facts that were measured without longplay."""

import json

import pytest
from pytest import approx

from harness.running import json_lines, longplay


def backtest(shared, log, config, out):
    result = longplay("backtest", shared / log, "--config", shared / "examples" / config, "--out", out, "--json")
    assert result.exit_code == 0, result.output
    summary = json.loads(result.stdout)
    assert summary == json.loads((out / "summary.json").read_text())
    return summary, json_lines(out / "rewards.jsonl")


def test_tiny_gives_the_values_in_its_header(shared, tmp_path):
    summary, rewards = backtest(shared, "examples/tiny.jsonl", "tiny.toml", tmp_path)
    assert (summary["impressions"], summary["duplicates"], summary["dead_letters"]) == (4, 1, 2)
    assert [reward["listen_s"] for reward in rewards] == [45, 0, 20, 0]
    estimate = summary["policies"]["uniform"]["stream_30s"]
    assert (estimate["snips"], estimate["ips"]) == (approx(1 / 4.625), 1 / 4)
    letters = json_lines(tmp_path / "dead-letters.jsonl")
    assert [(each["line"], each["cause"], each["field"]) for each in letters] == [
        (9, "invalid_field", "propensity"),
        (10, "past_window", "time"),
    ]


@pytest.mark.slow
def test_kuairand_gives_its_known_facts_and_no_estimate(shared, tmp_path):
    summary, rewards = backtest(shared, "data/kuairand/log.csv", "kuairand.toml", tmp_path)
    counts = [summary[name] for name in ("impressions", "streams", "duplicates", "dead_letters")]
    assert counts == [91_805, 82_024, 94_784 - 91_805, 0]
    assert summary["listen_s"] == approx({"mean": 24.589466, "std": 44.584811}, abs=5e-6)
    assert sum(reward["rewards"]["stream_30s"] for reward in rewards) == 18_707
    for side, count in ("user", 6), ("item", 13):
        assert {reward["groups"]["taste"][side] for reward in rewards} == {None, *range(count)}
    for reward in rewards[100:]:
        assert reward["rewards"]["engaged"] == (reward["listen_s"] >= reward["groups"]["taste"]["mean_s"])
    for estimate in summary["policies"]["engaged"].values():
        assert (estimate["n"], estimate["snips"]) == (0, None)
        assert "propensity" in estimate["reason"]


@pytest.mark.slow
def test_the_open_bandit_log_gives_what_vowpal_wabbits_estimators_do(shared, tmp_path):
    summary, _ = backtest(shared, "data/obd/bts.csv", "obd.toml", tmp_path)
    estimate = summary["policies"]["uniform"]["click"]
    assert (estimate["ips"], estimate["snips"]) == approx((0.00235963952, 0.00233371389), abs=5e-12)
    assert (estimate["n"], estimate["ess"], estimate["mean_weight"]) == approx((10_000, 340.378, 1.011109), rel=2e-6)
    assert summary["policies"]["stock_river"]["click"]["snips"] > 0
