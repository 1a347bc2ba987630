"""A study's answer to "would it beat what we have?", on simulated logs whose truth is known."""

import json

import numpy as np
import polars as pl
import pytest
from pytest import approx

import longplay as library
from harness.events import at, end, impression, write_log
from harness.running import longplay, plan_of
from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.bandit.reward_model import Predictions
from longplay.features.batch import FeatureBatch
from longplay.files import open_log
from tests.support.browser import chromium, opened

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror='window.hacked=1'>\x1b[2J"
SETTINGS = """
join.window = "10m"
learn.snapshot_every = "2h"
rewards.streamed.kind = "threshold"
[policies]
default.reward = "streamed"
"""
GENRES = 3
LIKED = 0.7
OTHER = 0.1


def tastes(size=9000, users=150, changed_from=None):
    """Each user streams one genre far more than the others. Only their history tells which, and no item is better.

    From impression number `changed_from` on, every outcome is the opposite.
    """
    random = np.random.default_rng(0)
    for item in range(30):
        yield {"item": f"i{item}", "time": at(0), "features": {"genre": f"g{item % GENRES}"}}
    for n in range(size):
        user, item = int(random.integers(users)), int(random.integers(30))
        chance = LIKED if user % GENRES == item % GENRES else OTHER
        candidates = [{"id": f"i{item}", "scores": {"oracle": chance, HOSTILE: random.random()}}]
        yield impression(n, 3600 + 30 * n, user=user, item=f"i{item}", candidates=candidates)
        if (random.random() < chance) != (changed_from is not None and n >= changed_from):
            yield end(n, 3600 + 30 * n, 60)


def study(folder, events, settings=SETTINGS):
    (folder / "s.toml").write_text(settings)
    result = longplay("study", write_log(folder / "log.jsonl", events), "--config", folder / "s.toml", "--out", folder)
    assert result.exit_code == 0, result.output
    found = json.loads((folder / "study.json").read_text(encoding="utf-8"))
    return found, pl.read_parquet(folder / "scores.parquet"), result.stdout


TASTE_SETTINGS = (
    SETTINGS + 'blind = {reward = "streamed", history = false}\npicks = {reward = "streamed", explore = "index"}'
)


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tastes")
    return folder, *study(folder, tastes(), TASTE_SETTINGS)


def test_a_policy_that_learns_tastes_from_history_beats_popularity_and_one_with_no_history_does_not(studied):
    _, found, _, _ = studied
    rankers = found["head_to_head"]["rankers"]
    values = {key: each["values"]["streamed"] for key, each in rankers.items()}
    by_chance = (LIKED + (GENRES - 1) * OTHER) / GENRES
    good, poor = ["scores.oracle", "policies.default"], ["popularity", "policies.blind", f"scores.{HOSTILE}"]
    assert values == approx(dict.fromkeys(good, LIKED) | dict.fromkeys(poor, by_chance), abs=0.11)  # of 150 users
    assert list(values.values()) == sorted(values.values(), reverse=True)

    def verdicts(policy):
        return [rankers[policy]["lifts"][key]["streamed"]["verdict"] for key in ("scores.oracle", "popularity")]

    assert verdicts("policies.default") == ["undecided", "better"]
    assert verdicts("policies.blind") == ["worse", "undecided"]
    assert "leaves out picks" in found["head_to_head"]["notes"][-1]


def test_the_papers_models_rely_on_the_affinity_that_was_planted(studied):
    _, found, _, _ = studied
    importance = found["models"]["threshold_30s"]["importance"]
    assert sum(share for name, share in importance.items() if name.startswith("history.genre.")) > 0.7
    assert "No model sees the user" not in " ".join(found["notes"])


def test_the_terminal_and_the_page_say_the_same_and_keep_names_as_text(studied):
    folder, found, _, printed = studied
    answer = found["head_to_head"]
    assert answer["messages"][1].startswith("blind: no, not on the logged impressions. In precision at 1 on streamed")
    assert "cannot prove what a policy would earn by choosing others" in answer["notes"][0]
    assert "\x1b" not in printed
    for text in answer["messages"] + answer["notes"]:
        assert all(part in "".join(printed.split()) for part in "".join(text.split()).split("\x1b"))
    with chromium() as browser:
        for width in 1280, 390:
            with opened(browser, (folder / "study.html").as_uri(), width) as page:
                page.wait_for_selector(".hm image")
                section = page.locator("#head-to-head")
                assert section.locator(".answer p").all_text_contents() == answer["messages"]
                plot = section.locator("figure", has_text="over popularity").locator("[data-figure]")
                lifts = [each["lifts"].get("popularity") for each in answer["rankers"].values()]
                drawn = plot.evaluate("chart => chart.data.map((point) => point.x[0])")
                assert drawn == [each["streamed"]["lift"] for each in lifts if each]
                assert "history.genre" in page.locator(".xtick text").all_text_contents()
                assert page.evaluate("[window.hacked, document.documentElement.scrollWidth]") == [None, width]


def test_changing_the_future_changes_no_score_of_a_list_that_has_started(studied, tmp_path):
    _, _, rows, _ = studied
    _, changed, _ = study(tmp_path, tastes(changed_from=6900), TASTE_SETTINGS)
    has_started = rows.select(pl.col("impression").cast(int).min().over("user") <= 6900).to_series()
    scores = pl.selectors.starts_with("score.")
    assert (rows["impression"].cast(int) > 6900).filter(has_started).sum() > 1000
    assert rows.filter(has_started).select(scores).equals(changed.filter(has_started).select(scores))
    for name in "policies.default", "popularity":
        assert (rows[f"score.{name}"] != changed[f"score.{name}"]).any(), "later lists do learn of the change"


def test_a_list_is_not_ranked_backwards_by_its_own_earlier_outcomes(tmp_path):
    """Users differ in how often they stream, and nothing tells one of a user's impressions from another."""
    random, events = np.random.default_rng(0), []
    for n in range(4000):
        user = n // 400 * 50 + n % 50  # each has eight impressions, 25 minutes apart
        events.append(impression(n, 30 * n, user=user, item="a"))
        if random.random() < (0.8 if user % 2 else 0.2):
            events.append(end(n, 30 * n, 60))
    found, rows, _ = study(tmp_path, events, SETTINGS.replace('"2h"', '"10m"'))
    assert next(iter(found["models"]["threshold_30s"]["importance"])).startswith("history.")
    distinct = rows.group_by("user").agg(pl.selectors.starts_with("score.").n_unique()).drop("user")
    assert (distinct.to_numpy() == 1).all()
    by_chance = rows.group_by("user").agg(pl.col("metric.streamed").mean())["metric.streamed"].mean()
    assert found["head_to_head"]["rankers"]["policies.default"]["values"]["streamed"] == approx(by_chance)


@pytest.mark.parametrize(
    "keys",
    [
        'base_score = "oracle"',
        'model = "xgboost", params.rounds = 5, snapshot_every = "3h"',
        'model = "river.linear_model.LogisticRegression", features = "named"',
    ],
)
def test_a_policys_scores_are_those_of_the_snapshots_that_a_backtest_serves(tmp_path, keys):
    settings = SETTINGS.replace('default.reward = "streamed"', f'own = {{reward = "streamed", {keys}}}')
    _, rows, _ = study(tmp_path, tastes(2000), settings)
    plan = plan_of(settings)
    pipeline, snapshots, examples = Pipeline(plan), [], []
    with open_log([tmp_path / "log.jsonl"], plan, at(10**7)) as log:
        for output in backtest(log, pipeline):
            snapshots += [snapshot for snapshot, _ in output.snapshots]
            examples += [output.examples.rows(n, n + 1) for n in range(len(output.examples or ()))]
    firsts = rows.unique("user", keep="first", maintain_order=True)
    served = []
    for example in (examples[int(number)] for number in firsts["impression"]):
        snapshot = [each for each in snapshots if each.effective_ms <= example.time_ms[0]][-1]
        served += snapshot.scores(Predictions(FeatureBatch.of_rows(example), pipeline.key, example.named)).tolist()
    assert len(set(served)) > 3
    assert firsts["score.policies.own"].to_list() == approx(served)


def test_popularity_is_each_items_mean_from_what_a_snapshot_knew(studied):
    _, _, rows, _ = studied
    events = list(tastes())
    shown = pl.DataFrame([{"at": each["time"], "item": each["item"]} for each in events if "user" in each])
    played = {each["impression"] for each in events if "impression" in each}
    shown = shown.with_columns(streamed=pl.Series([n in played for n in range(len(shown))]))
    every_ms, lag_ms = plan_of(SETTINGS).schedule
    for row in rows.with_columns(start=pl.col("time").dt.epoch("ms").min().over("user"))[::100].iter_rows(named=True):
        known = shown.filter(pl.col("at") < (row["start"] - lag_ms) // every_ms * every_ms)
        own = known.filter(item=row["item"])["streamed"]
        assert row["score.popularity"] == approx((own.sum() + 20 * known["streamed"].mean()) / (len(own) + 20))


SEEN = np.array([1, 0.6, 0.4, 0.3])


def shelves(count=2500):
    """A deterministic logger shows the best 4 of 8 by a noisy score. Returns the events, and the test part's truth."""
    random, events = np.random.default_rng(0), []
    appeal = random.random((count, 8))
    scores = {"production": appeal + random.normal(0, 0.3, appeal.shape), "better": appeal}
    order = np.argsort(-scores["production"])[:, :4]
    for n, slot in np.ndindex(order.shape):
        item = int(order[n, slot])
        logged = {name: each[n, item] for name, each in scores.items()} | {"rank": -slot}
        if n % 2:
            logged["patchy"] = logged["better"]
        fields = {"user": n % 500, "item": item, "decision": n, "position": slot + 1}
        events.append(impression(f"{n}-{slot}", 60 * n, **fields, candidates=[{"id": item, "scores": logged}]))
        if random.random() < appeal[n, item] * SEEN[slot]:
            events.append(end(f"{n}-{slot}", 60 * n, 60))
    shown = np.take_along_axis(appeal, order, axis=1)[count * 3 // 4 :] * SEEN.mean()
    return events, {"production": shown[:, 0].mean(), "better": shown.max(axis=1).mean(), "by chance": shown.mean()}


def test_the_logger_gets_no_credit_for_the_slots_that_it_gave_its_favourites(tmp_path):
    events, truth = shelves(10_000)
    settings = SETTINGS.replace('default.reward = "streamed"', 'new.scores = "better"')
    settings += 'live.scores = "production"\n[goal]\nmetric = "streamed"\nbaseline = "live"'
    found, rows, _ = study(tmp_path, events, "history.plays = 0\n" + settings)
    rows = rows.with_columns(shelf=pl.col("impression").str.split("-").list.first())
    plain = {
        n: rows.sort(f"score.scores.{n}").group_by("shelf").last()["metric.streamed"].mean() for n in list(truth)[:2]
    }
    assert plain["production"] > 1.2 * plain["better"], "plain precision has them the wrong way round"

    answer = found["head_to_head"]
    assert list(answer["slots"]["streamed"].values()) == approx(SEEN / SEEN.mean(), abs=0.08)
    values = [
        answer["rankers"][key]["values"]["streamed"] for key in ("scores.production", "policies.new", "popularity")
    ]
    assert values == approx(list(truth.values()), abs=0.03)
    lifts = {key: each["streamed"] for key, each in answer["rankers"]["policies.new"]["lifts"].items()}
    lift = lifts["scores.production"]
    assert 0 < lift["lower"] < truth["better"] / truth["production"] - 1 < lift["upper"]
    assert (found["goal"]["recommended"], found["goal"]["policies"]["new"]["lifts"]["streamed"]["lower"]) == (
        "new",
        lift["lower"],
    )
    assert (lifts["scores.rank"]["verdict"], "not ranks" in lifts["scores.rank"]["reason"]) == ("unreliable", True)
    assert lifts["scores.patchy"]["reason"].startswith("50% of the test impressions have no value for the score patchy")


def test_a_shelf_that_never_changes_cannot_tell_items_from_slots(tmp_path):
    random, events = np.random.default_rng(0), []
    for n, slot in np.ndindex(600, len(SEEN)):
        fields = {"user": n % 100, "item": slot, "decision": n, "position": slot, "context": {"odd": str(n % 2)}}
        events.append(impression(f"{n}-{slot}", 600 * n, **fields))
        if random.random() < SEEN[slot]:
            events.append(end(f"{n}-{slot}", 600 * n, 60))
    found, _, _ = study(tmp_path, events, 'shadow.segments = ["odd"]\n' + SETTINGS)
    [message] = found["head_to_head"]["messages"]
    assert message.startswith("default: this log cannot tell.")
    assert message.endswith("like items come in different slots.")
    values = [each["default"]["streamed"]["snips"] for each in found["segments"]["odd"].values()]
    assert values == approx([SEEN.mean()] * 2, abs=0.1)


def test_a_tables_column_is_ranked_as_a_score_and_a_rare_metric_gets_no_verdict():
    random, n = np.random.default_rng(0), np.arange(4000)
    chance = random.random(len(n))
    columns = {"user": n % 200, "item": n % 7, "time": at(0) + 60_000 * n, "ctr": chance, "saved": n % 97 == 0}
    frame = pl.DataFrame(columns | {"s": 60 * (random.random(len(n)) < chance)})
    config = {
        "log": {"user": "user", "seconds_played": "s", "signals": ["saved"], "scores": ["ctr"]},
        "rewards": {"streamed": {"kind": "threshold"}, "saved": {"kind": "signal", "signal": "saved"}},
        "policies": {"default": {"reward": "streamed", "base_score": "typo"}},
    }
    answer = library.study(frame, config=config)["head_to_head"]
    assert answer["notes"][-1].startswith('No test impression has the score "typo"')
    rankers = answer["rankers"]
    assert rankers["scores.ctr"]["values"]["streamed"] == approx(5 / 6, abs=0.07)  # the best of five uniform draws
    lifts = rankers["policies.default"]["lifts"]["scores.ctr"]
    assert (lifts["streamed"]["verdict"], lifts["saved"]["verdict"]) == ("worse", "unreliable")
    assert "a verdict needs 30" in lifts["saved"]["reason"]
