"""The value of whole slates, against a known truth."""

from itertools import permutations

import numpy as np
import pytest
from pytest import approx

from harness.events import at, end, impression
from harness.running import longplay, plan_of, run, run_files
from longplay.cli.goal_tables import slate_table
from longplay.schemas.packing import decode, encode
from longplay.shadow.slates import SlateSums

SETTINGS = 'rewards.r.kind = "threshold"\npolicies.ranker = {scores = "s", epsilon = 0.3}'
SCORES, RATES = {"a": 3, "b": 2, "c": 1}, {"a": 0.6, "b": 0.5, "c": 0.1}


def rate(slate, slot):
    """Whoever has just been offered a does not play b."""
    return 0 if slate[: slot + 1] == ("a", "b") else RATES[slate[slot]]


def slates(count):
    random = np.random.default_rng(0)
    for n in range(count):
        slate = tuple(random.permutation(list(SCORES)).tolist())
        for slot in range(2):
            left = [{"id": item, "scores": {"s": SCORES[item]}} for item in sorted(slate[slot:])]
            fields = {"propensity": 1 / len(left), "candidates": left, "decision": n, "position": slot + 1}
            yield impression(f"{n}-{slot}", 3 * n + 4 * slot, item=slate[slot], **fields)
            if random.random() < rate(slate, slot):
                yield end(f"{n}-{slot}", 3 * n + 60, 60)


def test_a_slate_is_valued_with_what_its_slots_do_to_each_other():
    def probability(slate, slot):
        left = [item for item in SCORES if item not in slate[:slot]]
        return 0.3 / len(left) + 0.7 * (slate[slot] == left[0])

    every = list(permutations(SCORES, 2))
    truth = sum(probability(s, 0) * probability(s, 1) * (rate(s, 0) + rate(s, 1)) for s in every)
    summary = run(slates(8000), SETTINGS).summary
    found = summary["slates"]
    assert (found["n"], found["incomplete"], found["mean_slots"]) == (8000, 0, 2)
    assert found["policies"]["ranker"]["r"]["snips"] == approx(truth, abs=0.025)
    assert found["logged"]["r"] == approx(np.mean([rate(s, 0) + rate(s, 1) for s in every]), abs=0.02)
    assert 2 * summary["policies"]["ranker"]["r"]["snips"] > truth + 0.15, "two single slots would mislead"
    assert run(slates(300), SETTINGS, batch_records=7).summary == run(slates(300), SETTINGS).summary


def added(rows, batch=100):
    """Each row is a decision, a position, a time in seconds, a weight and a metric."""
    sums = SlateSums.empty(["p"], ["m"])
    for start in range(0, len(rows), batch):
        decision, position, seconds, weights, metrics = map(np.array, zip(*rows[start : start + batch], strict=True))
        sums.add(decision, position, seconds * 1000, weights[None] * 1.0, metrics[None] * 1.0)
        sums.results()
        sums = decode(encode(sums), SlateSums).renamed(["p"], ["m"])
    return sums


@pytest.mark.parametrize("batch", [1, 2, 100])
def test_weights_multiply_down_the_slots_and_a_slot_counts_as_often_as_it_is_there(batch):
    rows = [(7, 2, 0, 3, 1), (7, 1, 0, 2, 0), (8, 0, 1, 1, 1), (0, 1, 2, 9, 1), (9, 1, 3, 1, 1), (8, 1, 9, 2, 0)]
    found = added(rows, batch).results()
    assert found.policies["p"]["m"].snips == approx(2 / 4 + 2 / 3 * 6 / 8)
    assert (found.n, found.logged["m"]) == (3, approx(1))
    assert found.policies["p"]["m"].reason.startswith("Slot 1: The effective sample size is 2")


@pytest.mark.parametrize("positions", [(1, 3), (2, 3), (1, 1), (-1, -1), (-1, 0), range(51)])
def test_a_decision_with_a_slot_missing_or_unplaced_is_counted_and_left_out(positions):
    found = added([(7, position, 0, 1, 1) for position in positions]).results()
    assert (found.n, found.incomplete, found.policies["p"]["m"].snips) == (0, 1, None)


def test_single_slots_give_no_slates_and_an_id_that_never_changes_holds_no_more_than_its_window():
    assert added([(n, 1, n, 1, 1) for n in range(1, 50)]).results() is None
    assert sum(map(len, added([(7, 1, n, 1, 1) for n in range(1000)], batch=1).waiting)) <= 25


def test_a_table_names_its_decisions_in_a_column(tmp_path):
    rows = [f"{n // 2},{'ab'[n % 2]},{at(n // 2)},{n % 2},{40 * (n % 2)}" for n in range(8)]
    (tmp_path / "log.csv").write_text("\n".join(["page,item,time,slot,s", *rows]))
    settings = 'log = {decision = "page", position = "slot", seconds_played = "s", candidates = 2}\n'
    found = run_files([tmp_path / "log.csv"], plan_of(settings)).summary["slates"]
    assert (found["n"], found["logged"]["stream_30s"]) == (4, 1)
    (tmp_path / "s.toml").write_text(settings)
    assert "whole slates" in longplay("backtest", tmp_path / "log.csv", "--config", tmp_path / "s.toml").stdout


def test_the_table_leaves_out_a_metric_that_one_agent_does_not_have_yet():
    found = added([(7, 1, 0, 1, 1), (7, 2, 0, 1, 1)]).results()
    found.logged["new"] = 0.5
    assert [line.plain.split()[:2] for line in slate_table(found, 80) if line][1:] == [["p", "m"]]
