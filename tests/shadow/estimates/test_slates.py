"""A decision of several slots is one observation: its value and its verdict, against a known truth."""

from itertools import permutations

import numpy as np
import pytest
from pytest import approx

from harness import broken_logs as logs
from harness.events import at, end, impression
from harness.running import longplay, plan_of, run, run_files
from longplay.answer.leaderboard import slate_table
from longplay.cli.goal_tables import slate_lines
from longplay.schemas.packing import decode, encode
from longplay.shadow.estimates.observations import Observations
from longplay.shadow.verdicts.evidence import ShadowEvidence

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


@pytest.mark.slow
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
    assert 2 * found["policies"]["ranker"]["r"]["per_slot"] > truth + 0.15, "two single slots would mislead"
    value = summary["policies"]["ranker"]["r"]
    assert (value["n"], value["lower"] < truth / 2 < value["upper"] < value["lower"] + 0.08) == (8000, True)
    assert run(slates(300), SETTINGS, batch_records=7).summary == run(slates(300), SETTINGS).summary


@pytest.mark.slow
@pytest.mark.parametrize("rivalry", [0, 0.8])
def test_the_lift_of_whole_shelves_matches_the_truth_also_where_lower_cards_take_plays_from_higher_ones(rivalry):
    random, chances = np.random.default_rng(0), np.array([0.5, 0.6, 0.4, 0.1, 0.05])
    served = (next(logs.draw_shelves(random, 400_000, 3, 5, policy, 0.1)) for policy in ("old", "new"))
    old, new = (logs.shelf_streams(each, chances, rivalry).sum(axis=1).mean() for each in served)
    summary, alerts = logs.at_the_end(logs.shelves(random, 3, 5, 1, 60_000, rivalry, chances))
    assert summary.slates.policies["new"]["streamed"].snips == approx(new, rel=0.06)
    lift = summary.goal.policies["new"].lifts["streamed"]
    assert lift.lower < new / old - 1 < lift.upper
    assert (lift.relative, alerts) == (approx(new / old - 1, abs=0.08), [])


@pytest.mark.slow
def test_one_good_card_wins_every_slot_and_yet_its_shelves_do_not_ship():
    log = logs.shelves(np.random.default_rng(0), count=4000)
    summary, alerts = logs.at_the_end(log)
    per_slot = {name: each["streamed"].per_slot for name, each in summary.slates.policies.items()}
    assert per_slot["new"] > 1.2 * per_slot["old"]
    assert (summary.goal.policies["new"].verdict, alerts) == ("wait", [])
    assert "seldom shows a policy's whole slate" in summary.goal.message
    assert {each.verdict for each in summary.comparisons if each.policy == "new"} == {"unreliable"}


@pytest.mark.slow
def test_short_shelves_that_are_explored_enough_get_their_true_verdict():
    log = logs.shelves(np.random.default_rng(0), 2, 3, 1, 20_000, chances=np.array([0.5, 0.2, 0.5]))
    assert logs.at_the_end(log).verdict.verdict == "reject"


def evidence_of(rows, batch=100):
    """Each row is a decision, a position, a time in seconds, a weight and a metric."""
    evidence = ShadowEvidence.empty(["p"], ["m"])
    for start in range(0, len(rows), batch):
        decision, position, seconds, weights, metrics = map(np.array, zip(*rows[start : start + batch], strict=True))
        slots = Observations.of_weights(weights[:, None] * 1.0, metrics[:, None] * 1.0, pairs=1)
        slots.decision, slots.position, slots.time_ms = decision, position, seconds * 1000
        evidence.add(slots)
        evidence.as_it_stands()
        evidence = decode(encode(evidence), ShadowEvidence)
    return evidence


def slates_of(rows, batch=100):
    evidence = evidence_of(rows, batch).as_it_stands()
    return evidence.slates.results(evidence.values)


@pytest.mark.parametrize("batch", [1, 2, 100])
def test_weights_multiply_metrics_add_up_and_a_short_shelf_gains_nothing(batch):
    rows = [(7, 2, 0, 3, 1), (7, 1, 0, 2, 0), (8, 1, 1, 1, 1), (0, 1, 2, 9, 1), (9, 1, 3, 1, 1), (8, 2, 9, 2, 1)]
    found = slates_of(rows, batch)
    assert found.policies["p"]["m"].snips == approx((6 * 1 + 2 * 2 + 1 * 1) / (6 + 2 + 1))
    assert (found.n, found.logged["m"]) == (3, approx(4 / 3))
    assert found.policies["p"]["m"].reason.startswith("The effective sample size is 1")
    sums = evidence_of(rows, batch).as_it_stands().values.of("p", "m")
    assert (sums.n, sums.w, sums.wr) == approx((4, 6 + 2 + 9 + 1, 6 / 2 + 2 * 2 / 2 + 9 + 1 / 2))


def test_the_weight_of_a_page_is_right_though_a_part_of_its_product_is_out_of_range():
    rows = [(7, slot, 0, 1e-90 if slot < 5 else 1e90, 1) for slot in range(10)]
    assert evidence_of(rows).as_it_stands().values.of("p", "m").w == approx(1)


@pytest.mark.parametrize("positions", [(1, 3), (2, 3), (1, 1), (-1, -1), (-1, 0), range(51)])
def test_a_decision_with_a_slot_missing_or_unplaced_is_counted_and_left_out(positions):
    found = slates_of([(7, position, 0, 1, 1) for position in positions])
    assert (found.n, found.incomplete, found.policies["p"]["m"].snips) == (0, 1, None)


@pytest.mark.slow
def test_single_slots_give_no_slates_and_an_id_that_never_changes_holds_no_more_than_its_window():
    assert slates_of([(n, n % 7, n, 1, 1) for n in range(1, 50)]) is None
    assert sum(map(len, evidence_of([(7, 1, n, 1, 1) for n in range(1000)], batch=1).open_slates.waiting)) <= 25


def test_a_table_names_its_decisions_in_a_column(tmp_path):
    rows = [f"{n // 2},{'ab'[n % 2]},{at(n // 2)},{n % 2},{40 * (n % 2)}" for n in range(8)]
    (tmp_path / "log.csv").write_text("\n".join(["page,item,time,slot,s", *rows]))
    settings = 'log = {decision = "page", position = "slot", seconds_played = "s", candidates = 2}\n'
    found = run_files([tmp_path / "log.csv"], plan_of(settings)).summary["slates"]
    assert (found["n"], found["logged"]["stream_30s"]) == (4, 1)
    (tmp_path / "s.toml").write_text(settings)
    assert "whole slates" in longplay("backtest", tmp_path / "log.csv", "--config", tmp_path / "s.toml").stdout


def test_the_table_leaves_out_a_metric_that_one_agent_does_not_have_yet():
    found = slates_of([(7, 1, 0, 1, 1), (7, 2, 0, 1, 1)])
    found.logged["new"] = 0.5
    lines = list(slate_lines({metric: slate_table(found, metric, goal=None) for metric in found.logged}, 80))
    assert [line.plain.split()[:2] for line in lines if line][1:2] == [["p", "m"]]
    assert "new" not in "".join(line.plain for line in lines)


@pytest.mark.slow
def test_a_decision_whose_other_slots_have_no_propensity_is_not_judged_by_its_first_alone():
    log = logs.shelves(np.random.default_rng(0), 2, 3, 1, 3000)
    look = logs.at_the_end(log._replace(propensity=log.propensity * (log.position == 1)))
    assert (look.verdict.n, [alert.kind for alert in look.alerts]) == (0, ["missing_slots"])
    assert look.verdict.reason.startswith("100.0% of decisions lack a slot")


def test_one_slate_among_single_slots_costs_few_of_them_and_a_lost_first_slot_is_missed_when_counting_from_0():
    singles = [(n, 3, 20 * n, 1, 1) for n in range(2, 1500)]
    assert slates_of([(1, 1, 0, 1, 1), (1, 2, 0, 1, 1), *singles]).incomplete == 10
    found = slates_of([(1, 0, 0, 1, 1), (1, 1, 0, 1, 1), (2, 1, 20, 1, 1), (3, 0, 40, 1, 1)])
    assert (found.n, found.incomplete) == (2, 1)
