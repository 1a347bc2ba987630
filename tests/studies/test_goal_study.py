"""A study with a goal, on a log whose truth is known."""

import json

import numpy as np
import polars as pl
import pytest
from pytest import approx

from harness.events import end, impression, offered, write_log
from harness.running import longplay, plan_of
from tests.support.browser import chromium, opened

pytestmark = pytest.mark.slow

SETTINGS = """
goal = {metric = "saved", guardrails.long = 0.2, baseline = "base"}
history.plays = 0
shadow = {segments = ["kind"], metrics = []}
rewards.long.kind = "threshold"
rewards.saved = {kind = "signal", signal = "saved"}
rewards.likely = {kind = "calibrated", target = "saved"}
[policies]
base.reward = "long"
rare.reward = "saved"
mixed.blend = {long = 1, saved = 1}
tuned.blend = "auto"
theirs = {reward = "long", explore = "index"}
"""
TUNED_TREES = SETTINGS + 'tuned.model = "xgboost"\n'
"""The best weights lie just short of a cliff, and only models that barely move stay on its near side."""
KINDS, STREAMED, SAVED = ["a", "<b>"], [[0.8, 0.7], [0.8, 0.1]], [0.1, 0.4]
"""Saves are cheap for the first kind of user alone, so the best blend gives +150% for −6%."""


def events(logged=True, test_part_saves=True, size=16_000):
    random, candidates = np.random.default_rng(0), [{"id": "x"}, {"id": "y"}]
    for n in range(size):
        user, item, draws = n % 800, int(random.integers(2)), random.random(2)
        fields = {"propensity": 0.5, "candidates": candidates} if logged else {}
        yield impression(n, 60 * n, user=user, item="xy"[item], context={"kind": KINDS[user % 2]}, **fields)
        saved = bool(draws[0] < SAVED[item]) and (test_part_saves or n < size * 3 // 4)
        yield end(n, 60 * n, 60 if draws[1] < STREAMED[user % 2][item] else 5, signals={"saved": saved})


def study(folder, log, settings=SETTINGS):
    (folder / "s.toml").write_text(settings)
    result = longplay("study", write_log(folder / "log.jsonl", log), "--config", folder / "s.toml", "--out", folder)
    assert result.exit_code == 0, result.output
    return result, json.loads((folder / "study.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("goal")
    return folder, *study(folder, events(), TUNED_TREES)


def test_it_leads_with_the_blend_that_meets_the_goal_and_rejects_the_reward_that_costs_too_much(studied):
    _, result, found = studied
    goal, policies = found["goal"], found["goal"]["policies"]
    assert {name: each["verdict"] for name, each in policies.items()} == {
        "rare": "reject",
        "mixed": "ship",
        "tuned": "ship",
    }
    for name, truth in {"rare": (3, -0.5), "mixed": (1.5, -1 / 16), "tuned": (1.5, -1 / 16)}.items():
        for lift, value in zip(policies[name]["lifts"].values(), truth, strict=True):
            assert lift["lower"] < value < lift["upper"]
    assert result.stdout.splitlines()[0] == goal["message"]
    assert "leaves out theirs" in goal["note"]
    assert "it surely loses on long (−" in found["verdicts"]["saved"]["message"]
    paying = found["segments"]["kind"]["<b>"]["rare"]["long"]
    assert (paying["n"], paying["lower"] < -0.7 < paying["upper"]) == (2000, True)


def test_each_test_rows_scores_are_written_and_a_blend_is_the_mean_of_separate_models(studied):
    folder, _, found = studied
    rows = pl.read_parquet(folder / "scores.parquet")
    assert rows["impression"].to_list() == list(map(str, range(12_000, 16_000)))
    rankers = {f"policies.{name}" for name in ("base", "rare", "mixed", "tuned")} | {"popularity"}
    assert {n.removeprefix("score.") for n in rows.columns if "score." in n} == found["models"].keys() | rankers
    streamed, saved = rows["score.policies.base"].to_numpy(), rows["score.policies.rare"].to_numpy()
    assert rows["score.policies.mixed"].to_numpy() == approx((streamed + saved) / 2)
    assert rows["score.rewards.saved"].to_numpy() == approx(np.where(rows["item"] == "y", SAVED[1], SAVED[0]), abs=0.03)
    assert rows["metric.long"].to_list() == (rows["listen_s"] > 30).to_list()


@pytest.mark.long
def test_tuning_never_sees_the_test_part(studied, tmp_path):
    usual, blind = studied[2]["goal"], study(tmp_path, events(test_part_saves=False), TUNED_TREES)[1]["goal"]
    for key in "blend", "tuning":
        assert blind["policies"]["tuned"][key] == usual["policies"]["tuned"][key]
    assert "has earned no saved" in blind["message"]


@pytest.mark.long
def test_with_no_propensities_it_tunes_by_precision_and_offers_the_weights(tmp_path):
    settings = TUNED_TREES.replace("mixed.blend = {long = 1, saved = 1}", "")
    _, found = study(tmp_path, events(logged=False), settings)
    assert (found["goal"]["recommended"], "precision at 1" in found["goal"]["note"]) == ("tuned", True)
    assert (
        plan_of(settings + found["settings"]).policies["tuned_fixed"].blend
        == found["goal"]["policies"]["tuned"]["blend"]
    )


@pytest.mark.long
def test_against_the_logged_traffic_and_with_no_goal_blends_are_still_evaluated(tmp_path):
    _, found = study(tmp_path, events(size=6000), SETTINGS.replace(', baseline = "base"', ""))
    lift = found["goal"]["policies"]["base"]["lifts"]["long"]
    assert (found["goal"]["baseline"], lift["lower"] < 0.8 / 0.6 - 1 < lift["upper"]) == ("logged", True)
    plain = "\n".join(
        line
        for line in SETTINGS.replace(", metrics = []", "").splitlines()
        if "goal" not in line and "auto" not in line
    )
    _, found = study(tmp_path, events(size=6000), plain)
    assert found["goal"] is None
    assert found["head_to_head"]["rankers"]["policies.mixed"]["values"]["saved"] == approx(0.25, abs=0.04)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('baseline = "base"', 'baseline = "theirs"', "cannot evaluate the baseline theirs"),
        ("mixed.blend", "mixed.epsilon = 1\nmixed.blend", "its way to explore"),
    ],
)
def test_nothing_ships_on_a_comparison_that_was_not_asked_for(tmp_path, old, new, words):
    mixed = study(tmp_path, events(size=4000), SETTINGS.replace(old, new))[1]["goal"]["policies"]["mixed"]
    assert (mixed["verdict"], words in mixed["reason"]) == ("wait", True)


@pytest.mark.long
def test_a_verdict_counts_the_events_that_a_policy_would_have_met_and_not_all(tmp_path):
    random, log = np.random.default_rng(0), []
    for n in range(12_000):
        fields = {"propensity": 0.05, "candidates": [{"id": item} for item in range(20)]}
        log.append(impression(n, 60 * n, user=n % 800, item=int(random.integers(20)), **fields))
        log.append(end(n, 60 * n, 60 * random.random(), signals={"saved": bool(random.random() < 0.02)}))
    found = study(tmp_path, log, SETTINGS.replace(', baseline = "base"', ""))[1]["goal"]["policies"]["base"]
    assert found["verdict"] == "wait"
    assert "rests on about 3 saved" in found["reason"]  # of some 60 in the test part


def test_the_page_leads_with_the_answer_and_plots_the_trade_off(studied):
    folder, _, found = studied
    with chromium() as browser, opened(browser, (folder / "study.html").as_uri()) as page:
        assert page.locator(".answer").first.inner_text().strip() == found["goal"]["message"]
        tried, *policies = page.locator("[data-figure]").first.evaluate("chart => chart.data")
        assert tried["y"] == [each["lifts"]["saved"] for each in found["goal"]["policies"]["tuned"]["tuning"]["tried"]]
        lifts = {name: found["goal"]["policies"][name]["lifts"]["saved"]["relative"] for name in ("mixed", "tuned")}
        best_first = [*sorted(lifts, key=lambda name: -lifts[name]), "rare"]
        assert [each["text"] for each in policies] == best_first
        assert page.locator("td", has_text="<b>").count() > 0


def test_a_metric_that_was_never_seen_is_the_reason_before_one_that_is_rare(tmp_path):
    settings = """
    goal = {metric = "saved", guardrails.typo = 0.05}
    rewards = {saved = {kind = "signal", signal = "saved"}, typo = {kind = "signal", signal = "typo"}}
    policies.p.reward = "saved"
    """
    log = [each | {"user": each["user"] % 40} if "user" in each else each for each in events(size=400)]
    _, found = study(tmp_path, log, settings)
    assert "has earned no typo" in found["goal"]["policies"]["p"]["reason"]


def test_a_comparison_has_one_interval_in_the_goal_and_in_the_tables(tmp_path):
    _, found = study(tmp_path, events(size=4000), SETTINGS.replace(', baseline = "base"', ""))
    for metric, lift in found["goal"]["policies"]["mixed"]["lifts"].items():
        same = found["head_to_head"]["rankers"]["policies.mixed"]["lifts"]["logged"][metric]
        assert [same[name] for name in ("lift", "lower", "upper")] == [lift[n] for n in ("relative", "lower", "upper")]


@pytest.mark.long
def test_more_impressions_are_those_of_the_whole_log(tmp_path):
    settings = SETTINGS.replace("guardrails.long = 0.2", "guardrails.long = 0.06")
    mixed = study(tmp_path, events(), settings)[1]["goal"]["policies"]["mixed"]
    lift = mixed["lifts"]["long"]
    # The interval narrows with the root of the log's size, until it is clear of the margin.
    times = ((lift["relative"] - lift["lower"]) / (lift["relative"] + 0.06)) ** 2
    assert (mixed["verdict"], mixed["more_impressions"]) == ("wait", approx(16_000 * (times - 1), rel=0.15))


@pytest.mark.long
def test_rows_that_one_item_loses_give_no_ship_though_precision_then_decides(tmp_path):
    def with_losses():
        random = np.random.default_rng(0)
        for n in range(24_000):
            item, streamed = random.choice(["x", "y"]), random.random() < 0.3
            if not (item == "x" and streamed and random.random() < 0.6):
                yield impression(n, 60 * n, user=n % 500, item=item, propensity=0.5, candidates=offered("x", "y"))
                yield end(n, 60 * n, 60 * streamed)

    settings = 'goal.metric = "long"\nrewards.long.kind = "threshold"\npolicies.learned.reward = "long"'
    found = study(tmp_path, with_losses(), settings)[1]["goal"]["policies"]["learned"]
    assert found["lifts"]["long"]["lower"] > 0
    assert (found["verdict"], "rows are lost" in found["reason"]) == ("wait", True)
