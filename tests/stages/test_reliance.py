"""From events to the features that a summary and a page name. The truth is planted, and the traffic simulated."""

import json
import random

import msgspec
import pytest
from pytest import approx

from harness.events import at, encoded, end, impression, item, write_log
from harness.running import plan_of, run
from longplay.agents.embedded.pipeline import Pipeline, backtest
from longplay.bandit.exploration import EpsilonGreedy, Rule
from longplay.bandit.snapshot import Snapshot
from longplay.features import name_sample
from longplay.files import open_log
from longplay.monitor.reliance import EffectSizes, RelianceState
from longplay.schemas.impressions import SentName
from tests.support.home_pages import decided, logged_page, shelf
from tests.support.rows import batch_of, values_of
from tests.support.simulation import Simulation

SETTINGS = """
join = {clock = "replay", window = "10m"}
learn = {snapshot_every = "30m"}
rewards.played = {kind = "threshold"}
policies.learned = {reward = "played", history = false, params = {bits = 12}}
policies.even = {explore = "uniform"}
"""


def traffic(count, by_id=False, as_pages=False, genre="genre"):
    """Only the genre matters, which has the name `genre`. With `by_id` the catalogue has the features."""
    draw = random.Random(0)
    items = {f"i{n}": {genre: "xyz"[n % 3], "loudness": n % 7, "tags": ["a", "bc"[n % 2]]} for n in range(300)}
    events = [item(id, 0, features) for id, features in items.items()] if by_id else []
    for n in range(count):
        seconds = 1000 + 5 * n
        ids = draw.sample(list(items), 5)
        candidates = ids if by_id else [{"id": id, "features": items[id]} for id in ids]
        fields = {"user": f"u{n % 50}", "context": {"hour": str(n % 3)}}
        if as_pages:
            shelves = [{"name": "s", "items": ids[:1], "candidates": candidates}]
            events.append(logged_page(f"p{n}", seconds, shelves, **fields))
        else:
            events.append(impression(f"p{n}-1", seconds, item=ids[0], candidates=candidates, propensity=0.2, **fields))
        if draw.random() < (0.8 if items[ids[0]][genre] == "x" else 0.1):
            events.append(end(f"p{n}-1", seconds + 1, 40))
    return events


@pytest.mark.slow
@pytest.mark.parametrize("as_pages", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_the_summary_names_the_one_feature_that_matters(by_id, as_pages):
    relies_on = run(traffic(5000, by_id, as_pages), SETTINGS).summary["relies_on"]
    assert list(relies_on) == ["learned"]
    shares = relies_on["learned"]["shares"]
    assert next(iter(shares)) == "item.genre"
    assert shares["item.genre"] > 0.5
    assert {"item", "item.loudness", "item.tags", "context.hour"} < set(shares)
    assert list(shares.items())[-1] == ("other", approx(0, abs=0.01))
    assert sum(shares.values()) == approx(1, abs=0.001)


@pytest.mark.slow
def test_the_size_of_a_batch_changes_nothing():
    events = traffic(3000, by_id=True)
    whole = run(events, SETTINGS).summary["relies_on"]
    assert whole["learned"]["decisions"] > 3
    assert run(events, SETTINGS, batch_records=37).summary["relies_on"] == whole


@pytest.mark.slow
@pytest.mark.parametrize("as_pages", [False, True])
def test_workers_that_crash_give_what_a_backtest_does(monkeypatch, as_pages):
    monkeypatch.setattr(name_sample, "ONE_IN", 4)
    settings = SETTINGS.replace("30m", "2m").replace("10m", "1m") + "topics.shards = 3"
    events = traffic(200, as_pages=as_pages)
    simulation = Simulation(plan_of(settings), 1)
    simulation.produce(events)
    assert simulation.faults.total() > 30
    relies_on = simulation.summary()["relies_on"]
    assert relies_on == run(events, settings).summary["relies_on"]
    assert relies_on["learned"]["decisions"] > 10


def test_a_page_gives_reasons_by_the_names_of_the_catalogue_and_the_request_and_logs_none(tmp_path):
    plan = plan_of(SETTINGS.replace("history = false", "epsilon = 0"))
    pipeline = Pipeline(plan, b"key")
    with open_log([write_log(tmp_path / "log.jsonl", traffic(3000, by_id=True))], plan, at(10**6)) as log:
        *_, (snapshot, _) = (each for output in backtest(log, pipeline) for each in output.snapshots)
    own = {"id": "new", "features": {"genre": "x"}}
    shelves = [shelf("a", 2, ["i1", "i3", "i2"], pin={"i1": 2}), shelf("empty", 1, []), shelf("b", 1, ["i4", own])]
    fields = {"store": pipeline.feature_store, "seconds": 20_000, "context": {"hour": "1"}}
    answer, record = decided(snapshot, shelves, explain=True, **fields)
    cards = [card for each in answer["shelves"] for card in each["items"]]
    assert [card["item"] for card in cards] == ["i3", "i1", "new"]
    for card, rate in zip(cards, (0.8, 0.1, 0.8), strict=True):
        assert card["parts"] == {"played": approx(rate, abs=0.15)}
        assert sum(card["reasons"].values()) == approx(card["score"]) == card["parts"]["played"]
        name, effect = next(iter(card["reasons"].items()))
        assert (name, effect > 0) == ("item.genre", rate > 0.5)
    plain, plain_record = decided(snapshot, shelves, **fields)
    assert record == plain_record
    assert list(plain["shelves"][0]["items"][0]) == ["impression", "item", "propensity"]


def test_a_card_without_the_score_that_its_policy_ranks_by_has_a_null():
    ranker = Snapshot("ranker", Rule(EpsilonGreedy(0), scores="s"))
    answer, _ = decided(ranker, [shelf("a", 2, ["bare", {"id": "x", "scores": {"s": 2}}])], explain=True)
    scored, bare = json.loads(json.dumps(answer))["shelves"][0]["items"]
    assert (scored["score"], scored["reasons"]) == (2, {"other": 0, "baseline": 2})
    assert (bare["score"], bare["parts"], bare["reasons"]) == (None, {}, {})


@pytest.mark.slow
def test_one_impression_in_256_carries_its_names_in_any_batch():
    candidates = [{"id": "a", "features": {"taste": [1, 2], "year": None}}, {"id": "b", "features": {"unshown": 1}}]
    events = [encoded(impression(n, n, item="a", context={"hour": 1}, candidates=candidates)) for n in range(20_000)]
    names = values_of(batch_of(events, at(10**6)).sent_names)
    assert set(names) == {None, (SentName("hour", 0), SentName("taste", 2))}
    rows = [row for row, own in enumerate(names) if own]
    assert len(rows) == approx(20_000 / 256, abs=30)
    assert batch_of([events[rows[3]]], at(10**6)).sent_names.values == [names[rows[3]]]


def test_wide_features_are_named_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(name_sample, "ONE_IN", 1)
    context = {f"a rather long name, number {n}": n for n in range(500)} | {"n" * 5000: 1}
    cells = batch_of([encoded(impression(n, n, context=context)) for n in range(60)], at(10**6)).sent_names.values
    assert max(len(msgspec.msgpack.encode(cell)) for cell in cells) <= name_sample.MOST_BYTES
    assert len({each.name for cell in cells for each in cell}) == 500


def test_the_state_and_the_report_are_bounded_whatever_the_names():
    state = RelianceState(policies={f"{n:_>64}": EffectSizes() for n in range(100)})
    for n in range(300):
        state._add_names(tuple(SentName(f"{n} {k}", 1024 * (n > 290 and k < 2)) for k in range(20)))
        for own in list(state.policies.values())[: 100 if n == 0 else 1]:
            own.add({"\1" * 100 + f"{n} {k}": 1.0 for k in range(20)})
        assert len(state.names) <= 2048
        assert sum(1 + each.dimensions for each in state.names) <= 16_384
    assert max(len(own.sizes) for own in state.policies.values()) == 101
    assert len(msgspec.json.encode(state.report())) < 50_000


def test_old_effects_fade_and_explaining_thins_out():
    own = EffectSizes()
    own.add({"item.old": 1.0})
    for _ in range(200):
        own.add({"item.new": 1.0})
    assert own.sizes == approx({"item.new": 32 * (1 - (31 / 32) ** 200), "item.old": (31 / 32) ** 200, "other": 0})
    assert own.to_skip == 31
