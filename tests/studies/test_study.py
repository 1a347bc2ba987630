"""`longplay study` on simulated logs whose truth is known."""

import json
import tomllib
from itertools import pairwise
from operator import itemgetter

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from pytest import approx

from harness.events import at, end, impression, stream, write_log
from harness.running import longplay, plan_of
from longplay.files import open_log
from longplay.studies import run as study_run
from longplay.studies.design import Design
from longplay.studies.rewards import fit_rewards
from longplay.studies.sample import Reading
from longplay.studies.suggested_settings import settings_for
from tests.support.browser import chromium, opened
from tests.support.tools import tool

HOSTILE = "</script><img src=x onerror='window.hacked=1'>\x1b[2J$body"
STREAM_PROBABILITY, MEAN_S = np.array([0.9, 0.5]), np.array([120.0, 3000.0])
"""Of bait, which most try and soon leave, and of the rest."""
SETTINGS = """
[join]
window = "12h"

[history]
plays = 0

[rewards.long]
kind = "threshold"
seconds = 900

[shadow]
metrics = ["long"]
"""


def baited(size=6000, logged=True):
    """Each impression offers bait and one other item, with equal probabilities."""
    random = np.random.default_rng(0)
    for n in range(size):
        kind = int(random.integers(2))
        candidate_set = [{"id": f"{k}-{random.integers(20)}", "features": {HOSTILE: "ab"[k]}} for k in (0, 1)]
        context = {"noise": float(random.integers(5))}
        fields = {"propensity": 0.5} if logged else {}
        yield impression(
            n, 60 * n, user=n % 150, item=candidate_set[kind]["id"], candidates=candidate_set, context=context, **fields
        )
        if random.random() < STREAM_PROBABILITY[kind]:
            yield end(n, 60 * n, random.exponential(MEAN_S[kind]))


def study(folder, events, *flags, settings=SETTINGS):
    (folder / "settings.toml").write_text(settings)
    return longplay("study", write_log(folder / "log.jsonl", events), "--config", folder / "settings.toml", *flags)


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    result = study(folder, [*baited(), b"{broken", impression("bad", context={"f": [1, "a"]})], "--out", folder)
    assert result.exit_code == 0
    return result, json.loads((folder / "study.json").read_text()), folder / "study.html"


@pytest.mark.slow
def test_the_values_are_the_true_ones(studied):
    _, found, _ = studied
    assert (found["train_impressions"], found["test_impressions"], found["dead_letters"]) == (4500, 1500, 2)
    streamed, long = (STREAM_PROBABILITY * np.exp(-seconds / MEAN_S) for seconds in (30, 900))
    for model, learned in ("threshold_30s", streamed), ("rewards.long", long):
        for metric, truth in ("stream_30s", streamed), ("long", long):
            values = {key: each["value"] for key, each in found["models"][model]["metrics"][metric].items()}
            assert (values["snips"], values["replay"]) == approx([learned @ truth / learned.sum()] * 2, abs=0.045)
            assert values["greedy_snips"] == approx(truth[learned.argmax()], abs=0.045)
            assert values["precision_at_1"] == approx(truth[learned.argmax()], abs=0.1)  # of 150 users
    importance = found["models"]["mean_global"]["importance"]
    assert set(importance) <= {
        f"item.{HOSTILE}",
        "item",
        "context.noise",
    }
    assert importance[f"item.{HOSTILE}"] > 0.9


@pytest.mark.slow
def test_the_winner_depends_on_the_metric_and_its_settings_run_when_pasted(studied, tmp_path):
    result, found, _ = studied
    assert len(found["models"]) == 15
    assert found["verdicts"]["stream_30s"]["winner"] is None
    assert "nothing beat the 30 s model" in result.stdout
    assert found["verdicts"]["long"]["winner"] is not None
    assert result.stdout.endswith(found["settings"])
    assert "\x1b" not in result.stdout
    assert len(result.stdout.splitlines()) < 60
    assert not any(words in result.stdout for words in ("proportional", "No model sees the user"))
    assert "log.jsonl, line" in result.stderr

    (tmp_path / "pasted.toml").write_text(SETTINGS + found["settings"])
    ran = longplay("backtest", write_log(tmp_path / "log", baited()), "--config", tmp_path / "pasted.toml", "--json")
    baseline, winner = sorted(json.loads(ran.stdout)["policies"].items(), key=lambda each: each[0] != "threshold_30s")
    assert winner[1]["long"]["snips"] > 3 * baseline[1]["long"]["snips"]


@pytest.mark.slow
def test_the_page_explains_its_terms_and_long_names_leave_room_for_the_plots(tmp_path):
    names = "a" * 30, "b" * 64
    settings = f'rewards.{names[0]} = {{kind = "mean"}}\nrewards.{names[1]} = {{kind = "threshold", seconds = 900}}'
    assert study(tmp_path, baited(2000), "--out", tmp_path, settings=settings).exit_code == 0
    with chromium() as browser:
        for width in 1280, 390:
            with opened(browser, (tmp_path / "study.html").as_uri(), width) as page:
                page.wait_for_selector(".hm image")
                for words in (
                    f"mean, global [{names[0]}]",
                    "Precision at 1",
                    "Greedy",
                    "win on the metric that is its own",
                ):
                    assert words in page.text_content("body")
                for figure in page.locator(".plots figure").all():
                    assert figure.locator(".nsewdrag").bounding_box()["width"] > 150
                    for ticks, start, size in (".xtick text", "x", "width"), (".ytick text", "y", "height"):
                        boxes = figure.locator(ticks).evaluate_all("all => all.map((e) => e.getBoundingClientRect())")
                        boxes.sort(key=itemgetter(start))
                        assert all(a[start] + a[size] <= b[start] for a, b in pairwise(boxes)), "labels collide"


@pytest.mark.slow
def test_the_page_draws_its_plots_with_no_network_and_keeps_names_as_text(studied):
    _, found, path = studied
    with sync_playwright() as playwright:
        page, trouble = playwright.chromium.launch(executable_path=tool("chromium")).new_page(), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.set_viewport_size({"width": 390, "height": 800})
        page.goto(path.as_uri())
        page.wait_for_selector(".hm image")
        assert page.locator(".plots figure").last.locator(".point").count() == 14
        assert any("<img" in text and "onerror=" in text for text in page.locator(".xtick text").all_text_contents())
        assert page.locator(".answer p").all_inner_texts() == [each["message"] for each in found["verdicts"].values()]
        assert page.locator("pre").text_content() == found["settings"]
        assert page.evaluate("[window.hacked, document.documentElement.scrollWidth]") == [None, 390]
        assert not trouble


@pytest.mark.slow
def test_with_no_propensities_precision_decides_and_the_test_part_changes_no_model(tmp_path):
    events = list(baited(1600, logged=False))
    changed = [event | {"ms_played": 5e6} if event.get("impression", 0) >= 1200 else event for event in events]
    found, other = (json.loads(study(tmp_path, each, "--json").stdout) for each in (events, changed))
    assert found["verdicts"]["long"]["measure"] == "precision_at_1"
    assert found["notes"][0].startswith("No replay or SNIPS")
    for name, model in found["models"].items():
        assert (model["importance"], model["mean_reward"]) == tuple(
            other["models"][name][key] for key in ("importance", "mean_reward")
        )
        assert model["metrics"] != other["models"][name]["metrics"]


@pytest.mark.slow
def test_a_log_of_strangers_who_all_listen_alike_says_why_it_has_no_answer(tmp_path):
    result = study(tmp_path, [e for n in range(200) for e in stream(n, n, 60, user=n)], "--out", tmp_path, settings="")
    assert result.exit_code == 0
    assert "No precision or recall" in result.stdout
    assert "No model sees the user" in result.stdout
    assert "this log cannot name a winner" in (tmp_path / "study.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("events", "settings", "words"),
    [
        ([b"{"], "", "no usable impression"),
        (stream(1, 0, 60), "", "have 0 streams"),
        ([impression(n) for n in range(9)], "", "cannot be split"),
        ([impression(n, n) for n in range(1001)], "", "at most 1,000"),
        (
            [event for n in range(200) for event in stream(n, n, 60)],
            SETTINGS + '[groupings.g]\nmethod = "feature"\nitem_feature = "typo"',
            '[groupings.g] cannot be made. No streamed item has the feature "typo"',
        ),
    ],
)
def test_a_log_that_allows_no_study_fails_with_the_cause(tmp_path, monkeypatch, events, settings, words):
    monkeypatch.setattr(study_run, "MAX_EVENTS", 1000)
    result = study(tmp_path, events, settings=settings)
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr


def rewards_of(paths, plan):
    design = Design(plan)
    with open_log(paths, plan, at(10**7)) as log:
        sample = Reading(log, design.plan).sample()
    return sample, *fit_rewards(design, sample, len(sample) * 3 // 4)


def test_test_impressions_are_held_against_the_training_parts_mean(tmp_path):
    seconds = [10, 30] * 3 + [19, 21]
    log = write_log(tmp_path / "log", [event for n, each in enumerate(seconds) for event in stream(n, n, each)])
    assert rewards_of([log], plan_of())[1]["mean_global"].tolist() == [0, 1] * 4


@pytest.mark.slow
def test_a_uniformly_random_table_is_evaluated_on_drawn_candidates(tmp_path):
    """Half of 40 items are streamed 80% of the time, and half 20%. Greedy misses only when all 3 are poor."""
    random = np.random.default_rng(0)
    items = random.integers(40, size=12_000)
    played = 60 * (random.random(len(items)) < np.where(items % 2, 0.8, 0.2))
    rows = [f"{n % 200},{item},{at(n)},{played[n]}\n" for n, item in enumerate(items)]
    (tmp_path / "log.csv").write_text("user,item,time,s\n" + "".join(rows))
    (tmp_path / "settings.toml").write_text('log = {user = "user", seconds_played = "s", candidates = 3}')
    result = longplay("study", tmp_path / "log.csv", "--config", tmp_path / "settings.toml", "--json")
    found = json.loads(result.stdout)["models"]["threshold_30s"]["metrics"]["stream_30s"]
    assert found["greedy_snips"]["value"] == approx(0.8 - 0.6 * (20 * 19 * 18) / (40 * 39 * 38), abs=0.03)


@pytest.mark.parametrize(("swapped", "frozen"), [(False, 0.5), (True, -1.5)])
def test_explained_variance_is_the_planted_half_and_frozen_means_miss_a_change(tmp_path, swapped, frozen):
    """The groups lie 0.5 either side of the mean, and so does the noise."""
    log_s = [4 + (n + (swapped and n >= 1500)) % 2 + n // 2 % 2 for n in range(2000)]
    events = [e for n, each in enumerate(log_s) for e in stream(n, n, np.expm1(each), context={"kind": "ab"[n % 2]})]
    plan = plan_of('groupings.g = {method = "feature", user_feature = "kind"}\nrewards.r = {kind = "time"}')
    fit = rewards_of([write_log(tmp_path / "log", events)], plan)[2]["groupings.g"]
    assert fit.explained_frozen == approx(frozen, abs=0.03)
    assert frozen + 0.2 < fit.explained < 0 if swapped else fit.explained == approx(0.5, abs=0.01)


@pytest.mark.slow
def test_levels_explain_a_tenth_of_kuairands_listening_where_the_papers_method_explains_next_to_none(shared):
    plan = plan_of(
        """
        log = {user = "user_id", item = "video_id", time = "time_ms", ms_played = "play_time_ms"}
        groupings.levels = {method = "levels"}
        rewards.rank = {kind = "quantile", grouping = "levels"}
        """
    )
    fits = rewards_of([shared / "data/kuairand/log.csv"], plan)[2]
    assert fits["groupings.levels"].explained >= 0.1
    assert fits["cocluster"].explained < 0.01


@pytest.mark.parametrize(
    "declared",
    [
        "",
        'serve.live = "engaged"\n',
        SETTINGS,
        '[groupings.cocluster]\nusers = "auto"\nitems = 3\n[rewards.mean_user]\nkind = "time"\n'
        '[rewards."é"]\nkind = "quantile"\ngrouping = "cocluster"\n[policies.threshold_30s]\nreward = "mean_user"\n',
    ],
)
def test_the_settings_for_any_winner_mean_what_was_studied_and_keep_what_was_there(declared):
    before = plan_of(declared)
    design = Design(before)

    def meaning(plan, name):
        reward = plan.rewards[name]
        return (
            type(reward),
            getattr(reward, "seconds", None),
            reward.grouping and plan.groupings[reward.grouping].method,
        )

    for winner in design.labels:
        pasted = settings_for(design, [winner])
        after = plan_of(declared + pasted)
        learned = [meaning(after, name) for policy in after.policies.values() for name in policy.blend]
        assert {meaning(design.plan, winner), meaning(design.plan, "threshold_30s")} <= set(learned)
        assert before.rewards.items() <= after.rewards.items()
        assert before.policies.keys() <= after.policies.keys()
        assert tomllib.loads(settings_for(Design(after), [winner])) == {}
