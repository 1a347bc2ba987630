"""A study of shelves whose first slots are seen most. All is simulated."""

import json

import numpy as np
import polars as pl
import pytest
from pytest import approx

from harness.events import end, impression, write_log
from harness.running import longplay

pytestmark = pytest.mark.slow
APPEAL, SEEN = np.array([0.3, 0.4, 0.5, 0.6, 0.7, 0.8]), np.array([1, 0.4, 0.1])


def shelves(count, with_propensities):
    """Each is three of the six items, in a random order."""
    random = np.random.default_rng(0)
    for n in range(count):
        order = random.permutation(6).tolist()
        for slot, item in enumerate(order[:3]):
            logged = {"propensity": 1 / (6 - slot), "candidates": [{"id": each} for each in sorted(order[slot:])]}
            fields = {"user": n % 100, "item": item, "decision": n, "position": slot + 1}
            yield impression(f"{n}-{slot}", 60 * n, **fields, **(logged if with_propensities else {}))
            if random.random() < APPEAL[item] * SEEN[slot]:
                yield end(f"{n}-{slot}", 60 * n, 60)


def studied(folder, events):
    (folder / "s.toml").write_text("history.plays = 0")  # so that the item's id is the only feature
    result = longplay("study", write_log(folder / "log.jsonl", events), "--config", folder / "s.toml", "--out", folder)
    return json.loads((folder / "study.json").read_text()), result.stdout


def test_items_are_ranked_within_their_decision_and_not_by_their_slots(tmp_path):
    found, printed = studied(tmp_path, shelves(6000, False))
    model = found["models"]["threshold_30s"]
    assert (found["lists"], model["importance"]) == ("decisions", {"item": 1})
    assert "favours the models that agree with a deterministic logger" in " ".join(printed.split())
    scores = pl.read_parquet(tmp_path / "scores.parquet")
    scores = scores.with_columns(pl.col("impression").str.split_exact("-", 1).struct.rename_fields(["shelf", "slot"]))
    picks = scores.unnest("impression").sort("score.threshold_30s").group_by("shelf").last()
    assert (picks["slot"] == "0").mean() == approx(1 / 3, abs=0.04)
    precision = model["metrics"]["stream_30s"]["precision_at_1"]["value"]
    assert precision == approx(picks["metric.stream_30s"].mean())
    # The best of three of these items has an appeal of 0.725 on average, and stands in any slot.
    assert precision == approx(0.725 * SEEN.mean(), abs=0.03)


def test_a_policy_is_valued_by_whole_shelves_and_a_log_that_seldom_shows_them_gives_no_value(tmp_path):
    found, _ = studied(tmp_path, shelves(6000, True))
    model = found["models"]["threshold_30s"]
    greedy = model["evidence"]["greedy"]
    assert (greedy["n"], greedy["ess"]) == (1500, approx(1500 / 120, abs=8))
    assert "whole slate" in greedy["reason"]
    assert (found["verdicts"]["stream_30s"]["measure"], model["evidence"]["proportional"]["reason"]) == (
        "precision_at_1",
        None,
    )
