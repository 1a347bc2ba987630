"""A log of pages, in every form of file and through every command that needs no broker."""

import gzip
import itertools
import json
import time

import numpy as np
import polars as pl
import pytest
from pytest import approx

import longplay
from harness.events import at, encoded, end, impression, offered, write_log
from harness.running import longplay as command
from harness.running import plan_of, run, run_files
from longplay.agents.embedded import backfill
from longplay.features.offers import Offers
from longplay.files import open_log
from longplay.schemas.records import Form
from tests.support.home_pages import examples_of, logged_page

PAGES = [logged_page("p"), logged_page("q", 60, [{"name": "top", "items": [7], "candidates": ["a", {"id": 7}]}])]
ENDS = [end("p-2", 5, 40)]
UNSEEN = [{"time": at(9), "unseen": ["p-3"]}]
EARNED = [("p-1", 0, True), ("p-2", 40, True), ("p-3", 0, False), ("q-1", 0, True)]
WRITERS = {
    "jsonl": write_log,
    "json": lambda path, events: path.write_text(json.dumps(events, indent=2)),
    "jsonl.gz": lambda path, events: path.write_bytes(gzip.compress(write_log(path, events).read_bytes())),
    "json.gz": lambda path, events: path.write_bytes(gzip.compress(json.dumps(events).encode())),
}


def earned(rewards):
    return [(each["impression"], each["listen_s"], each.get("seen", True)) for each in rewards]


def saved(folder, ending, **logs):
    folder.mkdir(exist_ok=True)
    for name, events in logs.items():
        WRITERS[ending](folder / f"{name}.{ending}", events)
    return [folder / f"{name}.{ending}" for name in logs]


@pytest.mark.parametrize("settings", ["", 'log.ms_played = "ms"'], ids=["alone", "beside the settings of a table"])
@pytest.mark.parametrize("ending", WRITERS)
def test_pages_plays_and_unseen_cards_are_read_from_one_file_or_from_one_each(tmp_path, ending, settings):
    together = saved(tmp_path, ending, all=UNSEEN + ENDS + PAGES[::-1])
    apart = saved(tmp_path, ending, unseen=UNSEEN, ends=ENDS, pages=PAGES)
    for paths in together, apart:
        found = run_files(paths, plan_of(settings))
        assert (earned(found.values("rewards")), found.summary["dead_letters"]) == (EARNED, 0)


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize("logs", [{"pages": PAGES}, {"unseen": UNSEEN}, {"a": UNSEEN * 9, "b": ENDS, "c": PAGES}])
def test_init_knows_them_for_events(tmp_path, ending, logs):
    saved(tmp_path / "log", ending, **logs)
    result = command("init", tmp_path / "log", "--config", tmp_path / "s.toml")
    assert (result.exit_code, "holds events, which need no [log] section" in result.stdout) == (0, True)


def test_a_table_may_have_columns_of_those_names(tmp_path):
    rows = [{"id": 1, "user": "u", "track": "a", "time": at(0), "ms": 40_000, "shelves": 3, "unseen": False}]
    found = run_files(saved(tmp_path, "json", rows=rows), plan_of('log = {item = "track", ms_played = "ms"}'))
    assert list(found.listen_s.values()) == [40]


def test_the_library_reads_pages_and_names_the_line_of_a_wrong_one(tmp_path):
    wrong = logged_page("r", 70, [{"name": "top", "items": ["a", "a"]}])
    [log] = saved(tmp_path, "jsonl", log=[*PAGES, wrong, *ENDS, *UNSEEN])
    with pytest.warns(UserWarning, match='log.jsonl, line 3: In shelf "top", items has "a" twice') as warnings:
        summary = longplay.backtest(log, config={"rewards": {"r": {"kind": "threshold"}}})
    assert (summary["impressions"], summary["stream_ends"], summary["dead_letters"], len(warnings)) == (4, 1, 1, 1)


def test_unseen_cards_are_no_plays_and_alone_are_no_log(tmp_path):
    pages, unseen = saved(tmp_path, "jsonl", pages=PAGES, unseen=UNSEEN)
    assert "Nothing in this log was played" in command("backtest", pages, unseen).stderr
    with pytest.raises(longplay.LongplayError, match="no usable impression"), pytest.warns(match="No impression with"):
        longplay.backtest(unseen)


def test_a_context_that_is_an_infinite_number_is_absent_as_in_an_impression():
    lines = [encoded(each | {"context": 0.5}).replace(b"0.5", b"1e309") for each in (PAGES[0], impression("i"))]
    assert list(run(lines).listen_s) == ["i", "p-1", "p-2", "p-3"]


def test_a_frame_of_pages_is_refused_with_the_cure():
    with pytest.raises(longplay.LongplayError, match=r"looks like pages.*JSON Lines"):
        longplay.backtest(pl.DataFrame(PAGES[:1]))


def test_publish_gets_each_record_with_its_topic_and_a_clock_that_ends_at_the_last_valid_page(tmp_path):
    wrong = logged_page("r", 900, [{"name": "top", "items": []}])
    with open_log(saved(tmp_path, "jsonl", log=[wrong, *PAGES, *UNSEEN, *ENDS]), plan_of(), at(1000)) as log:
        [batch] = log.batches(more=True)
    assert [form for form, _ in batch.records] == [Form.IMPRESSION, *[Form.STREAM_END] * 2, *[Form.IMPRESSION] * 2]
    assert (batch.marker.watermark_ms, batch.marker.sent) == (at(60), 5)


def test_replay_refuses_pages(tmp_path):
    shelf = {"name": "top", "items": ["a", "b"], "propensities": [0.5, 1], "candidates": ["a", "b"]}
    result = command("backtest", write_log(tmp_path / "log.jsonl", [logged_page("p", 0, [shelf])]), "--replay")
    assert (result.exit_code, "Replay cannot use the page at" in result.stderr) == (1, True)


@pytest.mark.slow
def test_replay_learns_nothing_from_unseen_impressions(tmp_path):
    """Whoever sees "a" plays it, and half play "b". But "a" is seldom scrolled to, once the first hours are over."""
    random = np.random.default_rng(0)
    events = []
    for n in range(6000):
        item = random.choice(["a", "b"]).item()
        events.append(impression(n, 60 * n, item=item, propensity=0.5, candidates=offered("a", "b"), user=n))
        if item == "a" and n > 100 and random.random() < 0.8:
            events.append({"time": at(60 * n), "unseen": [n]})
        elif item == "a" or random.random() < 0.5:
            events.append(end(n, 60 * n, 40))
    (tmp_path / "s.toml").write_text('rewards.r.kind = "threshold"\npolicies.p = {reward = "r", epsilon = 0.1}')
    options = "--config", tmp_path / "s.toml", "--bootstrap", 2, "--json"
    found = json.loads(command("backtest", write_log(tmp_path / "log.jsonl", events), *options).stdout)["replay"]
    # It shows "a", which earns 0.2. Had it taken those that were not seen for failures, it would earn nearly 0.5.
    assert (found["p"]["r"]["mean"], found["p"]["r"]["bootstrap_mean"]) == approx((0.24, 0.24), abs=0.05)


def test_the_slots_of_a_slate_share_epsilon_in_a_replay(tmp_path):
    """Each slot has two candidates of its own, and only the one with the higher score is played."""
    random = np.random.default_rng(0)
    events = []
    for n, slot in itertools.product(range(2000), (1, 2)):
        score = int(random.integers(2))
        candidates = [{"id": f"{slot}{each}", "scores": {"s": each}} for each in (0, 1)]
        fields = {"item": f"{slot}{score}", "decision": n, "position": slot, "user": n, "propensity": 0.5}
        events += [impression(f"{n}-{slot}", n, candidates=candidates, **fields), end(f"{n}-{slot}", n, 40 * score)]
    (tmp_path / "s.toml").write_text('rewards.r.kind = "threshold"\npolicies.p = {scores = "s", epsilon = 0.4}')
    options = "--config", tmp_path / "s.toml", "--replay", "--json"
    found = json.loads(command("backtest", write_log(tmp_path / "log.jsonl", events), *options).stdout)["replay"]
    assert found["p"]["r"]["mean"] == approx(1 - 0.4 / 2 / 2, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [1, 0.3])
def test_backfill_learns_as_a_backtest_does_and_knows_every_shelf_from_a_small_sample(tmp_path, monkeypatch, sample):
    def page(n):
        cards = [[{"id": 4 * row + slot, "features": {f"trait{row}": "x"}} for slot in range(4)] for row in range(5)]
        shelves = [
            {"name": f"s{row}", "items": [each["id"] for each in own[:2]], "candidates": own}
            for row, own in enumerate(cards)
        ]
        return logged_page(f"p{n:04}", 60 * n, shelves, context={"device": "car"})

    monkeypatch.setattr(backfill, "_SAMPLED_IMPRESSIONS", 100)
    sizes = []
    of = backfill.HistoryFeatures.of
    monkeypatch.setattr(backfill.HistoryFeatures, "of", lambda rows, until: sizes.append(len(rows)) or of(rows, until))
    events = [each for n in range(500) for each in (page(n), end(f"p{n:04}-1", 60 * n, 40))]
    settings = f'rewards.r.kind = "threshold"\npolicies.p.reward = "r"\nshadow.sample = {sample}'
    plan = plan_of(settings)
    with open_log([write_log(tmp_path / "log.jsonl", events)], plan, int(time.time() * 1000)) as log:
        history = backfill.learn_history(log, plan, b"key")
    assert history.summary.impressions == run(events, settings).summary["impressions"] == 5000
    assert [snapshot.policy for snapshot, _ in history.state.snapshots] == ["p"]
    assert 50 <= sizes[0] <= 200
    assert history.features.listed == '"device", "shelf", ' + ", ".join(f'"trait{row}"' for row in range(5))
    live = examples_of([page(n) for n in range(20)])
    assert history.features.observe(live, Offers(live).shown) == []
