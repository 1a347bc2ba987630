"""A study of pages, against worlds whose truth is known. All is simulated."""

import random

import numpy as np
import polars as pl
import pytest
from pytest import approx

import longplay
from harness.events import at, end, item, write_log
from harness.running import longplay as command
from longplay.bandit.exploration import EpsilonGreedy, Rule, Softmax
from longplay.bandit.snapshot import Snapshot
from longplay.studies import sample
from tests.stages.test_pages import RULED, A, B, C, chances
from tests.support.home_pages import all_pages, by_score, decided, items_of, logged_page

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]
PLAYED = {"played": {"kind": "threshold"}}
NAMED = {"reward": "played", "model": "river.linear_model.LogisticRegression", "features": "named"}
SEEN = [1, 0.6, 0.3]
GENRES = {f"i{n}": ["calm", "loud"][n % 2] for n in range(20)}
LIKED = {"sleep": "calm", "run": "loud"}
CATALOGUE = [item(id, 0, {"genre": genre}) | {"time": 0} for id, genre in GENRES.items()]


def studied(folder, events, **config):
    folder.mkdir(exist_ok=True)
    found = longplay.study(write_log(folder / "log.jsonl", events), config=config, out=folder / "out")
    return found, pl.read_parquet(folder / "out" / "scores.parquet")


def home(pages, is_longer=False):
    """Each shelf has three random items, and its own favourite genre. A longer page goes on where nobody scrolls."""
    draw = random.Random(0)
    yield from CATALOGUE
    for n in range(pages):
        items = draw.sample(sorted(GENRES), 9)
        shelves = [{"name": "sleep", "items": items[:3]}, {"name": "run", "items": items[3:6]}]
        for card, id in enumerate(items[:6]):
            if draw.random() < SEEN[card % 3] * (0.8 if GENRES[id] == LIKED[shelves[card // 3]["name"]] else 0.2):
                yield end(f"p{n}-{card + 1}", 120 * n, 60)
        if is_longer:
            shelves[1]["items"] += items[6:8]
            shelves.append({"name": "far down", "items": items[8:]})
            yield {"time": at(120 * n + 1), "unseen": [f"p{n}-{card}" for card in (7, 8, 9)]}
        yield logged_page(f"p{n}", 120 * n, shelves, user=f"u{n % 100}", context={"hour": str(n % 3)})


def test_a_list_is_a_shelf_and_its_name_is_a_feature(tmp_path):
    rewards = PLAYED | {"calm": {"kind": "shown", "feature": "genre", "value": "calm"}}
    policies = {"learned": {"reward": "played"}, "quiet": NAMED | {"reward": "calm"}}
    settings = {"history": {"plays": 0}, "shadow": {"segments": ["shelf"]}}
    found, scores = studied(tmp_path, home(3000), rewards=rewards, policies=policies, **settings)
    model = found["models"]["threshold_30s"]
    assert (found["lists"], found["test_impressions"], len(scores)) == ("shelves", 4500, 4500)
    assert set(list(model["importance"])[:2]) == {"context.shelf", "item.genre"}
    # Three of the 20 items hold one of the favourite ten with this probability.
    has_one = 1 - (10 * 9 * 8) / (20 * 19 * 18)
    best = np.mean(SEEN) * (0.8 * has_one + 0.2 * (1 - has_one))
    assert model["metrics"]["played"]["precision_at_1"]["value"] == approx(best, abs=0.035)

    contest = found["head_to_head"]
    values = {name: each["values"] for name, each in contest["rankers"].items()}
    assert values["policies.learned"]["played"] == approx(best, abs=0.035)
    assert values["popularity"]["played"] == approx(np.mean(SEEN) / 2, abs=0.035)
    assert contest["rankers"]["policies.learned"]["lifts"]["popularity"]["played"]["verdict"] == "better"
    assert contest["slots"] == {"played": approx(dict(zip("123", SEEN / np.mean(SEEN), strict=True)), abs=0.1)}

    assert values["policies.quiet"]["calm"] == approx(has_one, abs=0.025)
    by_shelf = {name: each["learned"]["calm"]["snips"] for name, each in found["segments"]["shelf"].items()}
    assert by_shelf == approx({"sleep": has_one, "run": 1 - has_one}, abs=0.04)
    assert scores["metric.calm"].to_list() == [float(GENRES[id] == "calm") for id in scores["item"]]
    assert 'calm measures exposure, and not listening. It is the share of a ranker\'s picks whose genre is "calm"' in (
        " ".join(found["notes"])
    )
    assert found["verdicts"]["calm"]["winner"] == "rewards.calm"
    assert "calm" not in (found["settings"] or "")


def test_unseen_cards_change_no_model_no_ranking_and_no_slots_effect(tmp_path):
    rewards = PLAYED | {"likely": {"kind": "calibrated", "target": "played"}}
    config = {"rewards": rewards, "policies": {"learned": {"reward": "played"}}}
    short, short_scores = studied(tmp_path / "short", home(600), **config)
    long, long_scores = studied(tmp_path / "long", home(600, is_longer=True), **config)
    assert long_scores.filter("seen").equals(short_scores)
    assert long_scores.filter(~pl.col("seen")).select(pl.len(), pl.sum("metric.likely")).row(0) == (450, 0)
    assert long["head_to_head"]["slots"] == short["head_to_head"]["slots"]
    for name, ranker in short["head_to_head"]["rankers"].items():
        assert long["head_to_head"]["rankers"][name]["values"] == approx(ranker["values"])
    for name, model in short["models"].items():
        for key, measure in model["metrics"]["played"].items():
            assert long["models"][name]["metrics"]["played"][key] == approx(measure)
    assert "1,800 of the log's impressions were never scrolled to" in " ".join(long["notes"])


def test_a_pinned_card_is_not_ranked(tmp_path):
    def events():
        draw = random.Random(0)
        for n in range(400):
            items = ["promoted", *draw.sample("ab", 2)]
            yield logged_page(f"p{n}", 60 * n, [{"name": "top", "items": items, "pin": {"promoted": 1}}], user=n % 50)
            yield end(f"p{n}-1", 60 * n, 60)

    found, _ = studied(tmp_path, events(), rewards=PLAYED)
    assert found["models"]["threshold_30s"]["metrics"]["played"]["precision_at_1"]["value"] == 0
    assert "400 of the log's cards were pinned" in " ".join(found["notes"])


@pytest.mark.long
def test_a_rankers_value_under_rules_is_that_of_its_whole_page(tmp_path):
    draw = random.Random(0)
    logger = Snapshot("old", Rule(Softmax(0.5), scores="old"))
    events = []
    for n in range(10_000):
        _, record = decided(logger, RULED, id=f"p{n}", seconds=n, user=f"u{n % 500}")
        plays = [card for card, chance in enumerate(chances(items_of(record)), 1) if draw.random() < chance]
        events += [record, *(end(f"p{n}-{card}", n, 40) for card in plays)]
    rewards = PLAYED | {"small": {"kind": "shown", "feature": "artist", "value": "x1"}}
    goal = {"metric": "played", "guardrails": {"small": 0.05}}
    policies = {"new": {"scores": "new", "epsilon": 0}}
    settings = {"history": {"plays": 0}, "shadow": {"segments": ["shelf"]}}
    found, _ = studied(tmp_path, events, rewards=rewards, policies=policies, goal=goal, **settings)

    [greedy] = all_pages(RULED, by_score(EpsilonGreedy(0), "new"))
    logged = all_pages(RULED, by_score(Softmax(0.5), "old"))
    truth = sum(chances(greedy)) / 5
    before = sum(probability * sum(chances(page)) for page, probability in logged.items()) / 5
    contest = found["head_to_head"]
    assert contest["measure"] == "greedy_snips"
    for name in "policies.new", "scores.new":
        assert contest["rankers"][name]["values"] == {"played": approx(truth, abs=0.04), "small": approx(2 / 5)}
    lift = contest["rankers"]["policies.new"]["lifts"]["logged"]["played"]
    assert 0 < lift["lower"] < truth / before - 1 < lift["upper"]
    assert found["segments"]["shelf"]["top"]["new"]["played"]["snips"] is None, "a shelf is no whole page"
    evidence = found["models"]["threshold_30s"]["evidence"]["proportional"]
    assert (evidence["n"], evidence["mean_weight"]) == (2500, approx(1, abs=0.08))
    assert evidence["replayed"] == approx(2500 * min(logged.values()), rel=0.3)


def test_no_ranker_is_credited_with_a_page_that_broke_its_rules(tmp_path):
    """The logger draws uniformly, whatever the rules say. Only a second card of the same artist is ever played."""
    draw = random.Random(0)
    events = []
    for n in range(4000):
        items = draw.sample("abc", 2)
        own = {"name": "top", "items": items, "propensities": [1 / 3, 1 / 2], "candidates": [A, B, C]}
        events.append(logged_page(f"p{n}", 20 * n, [own | {"max_per": {"artist": 1}}], user=n % 101))
        if "c" not in items:
            events.append(end(f"p{n}-2", 20 * n, 40))
    policies = {"new": {"scores": "new"}, "named": NAMED}
    found, _ = studied(tmp_path, events, rewards=PLAYED, policies=policies, history={"plays": 0})
    values = {name: each["values"]["played"] for name, each in found["head_to_head"]["rankers"].items()}
    assert (values["policies.new"], values["policies.named"], values["logged"]) == (0, 0, approx(1 / 6, abs=0.025))


@pytest.mark.long
@pytest.mark.parametrize("epsilon", [0.001, 1])
def test_pages_of_400_cards_are_ranked_by_shelf_and_the_lack_of_a_value_is_explained(tmp_path, epsilon):
    draw = random.Random(0)
    logger = Snapshot("p", Rule(EpsilonGreedy(epsilon), scores="s"))
    shelves = [
        {"name": f"s{row}", "slots": 10, "candidates": [{"id": 100 * row + n, "scores": {"s": n}} for n in range(12)]}
        for row in range(40)
    ]
    events = []
    for n in range(128):
        events.append(decided(logger, shelves, id=f"p{n}", seconds=n, user=n % 32)[1])
        events += [end(f"p{n}-{card}", n, 40) for card in draw.sample(range(1, 401), 4)]
    log = write_log(tmp_path / "log.jsonl", events)
    (tmp_path / "s.toml").write_text('rewards.played.kind = "threshold"\nhistory.plays = 0')
    result = command("study", log, "--config", tmp_path / "s.toml", "--out", tmp_path / "out")
    assert "32 users have the cards of a shelf to rank" in " ".join(result.stdout.split())
    found = pl.read_json(tmp_path / "out" / "study.json").row(0, named=True)
    for evidence in found["models"]["threshold_30s"]["evidence"].values():
        assert (evidence["n"], evidence["replayed"]) == (32, 0)
        assert 0 <= evidence["ess"] <= 32
        assert evidence["reason"]
    assert found["head_to_head"]["measure"] == "precision_at_1"


def test_the_limit_on_memory_counts_cards(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MAX_EVENTS", 500)
    with pytest.raises(longplay.LongplayError, match="pages have over 500 cards"):
        studied(tmp_path, home(100))
