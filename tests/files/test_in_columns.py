"""A backtest takes a table's rows as columns, and `publish` as JSON. Intake's reading of that JSON is the reference."""

import json
import random

import polars as pl
import pytest

from harness.events import at
from harness.running import plan_of, run_files
from longplay.files import disk
from longplay.files.log import Log
from longplay.files.tables import table
from longplay.files.tables.candidates import lacks_item

SETTINGS = """
join.window = "10m"
groupings.taste = {users = 2, items = 2, every = "20m", starts = 1}
rewards.engaged = {kind = "mean", grouping = "taste"}
rewards.saved = {kind = "signal", signal = "saved"}
policies.first = {reward = "engaged", params = {bits = 12}}
[log]
context = ["text", "number", "flag", "tags"]
lists = ["tags"]
items = "FOLDER/items.csv"
"""
PLAYED = 'ms_played = "ms"\nsignals = ["skipped", "saved"]\n'
LISTED = PLAYED + 'user = "user"\npropensity = "chance"\n'
KINDS = {
    "made ids": PLAYED + 'user = "user"\nusers = "FOLDER/users.csv"\nposition = "slot"\ndecision = "page"',
    "own ids": PLAYED + 'user = "user"\nid = "id"\nfilter = "number IS NULL OR number < 1e20"',
    "strangers": PLAYED,
    "pages of strangers": PLAYED + 'decision = "page"',
    "listed candidates": LISTED + 'candidates = "offered"\nposition = "slot"\ndecision = "page"',
    "all candidates, sampled": LISTED + 'candidates = "all"\n[shadow]\nsample = 0.5',
    "drawn candidates, segments": PLAYED + 'user = "user"\ncandidates = 3\n[shadow]\nsegments = ["flag"]',
    "a grouping by an item's feature": LISTED
    + 'candidates = "offered"\n[groupings.g]\nmethod = "feature"\nitem_feature = "genre"\nevery = "20m"',
    "named features": LISTED
    + 'candidates = "offered"\n[policies.b]\nreward = "saved"\nmodel = "river.bandit.BayesUCB"',
    "plays": 'user = "user"\n[log.plays]\nfile = "FOLDER/log.csv"\nms_played = "ms"\n'
    'user = "user"\nitem = "item"\ntime = "time"',
}
ITEMS = "a", 'say "hi"', "back\\slash", "é好", "50%:off", "\x01"


def write(folder, seed):
    pick = random.Random(seed).choice
    cells = {
        "id": range(350),
        "user": ["u", "v:w", "007", "stranger", "x" * 1020],
        "item": [*ITEMS, "unlisted"],
        "time": [at(40 * n) for n in range(90)],
        "ms": [None, 0, 0.5, 1234, 45_000, 700_000, -1],
        "slot": [None, 0, 1],
        "page": "pq",
        "text": [None, *ITEMS],
        "number": [None, 0, -2.5, 1e-7, 1e16, 1e39, 1e300, 0.1],
        "flag": [None, "True", "false"],
        "tags": [None, "a|b", '["x", 7]', "a|a"],
        "saved": [None, 0, 0, 1],
        "chance": [None, 0.25, 1],
        "offered": [
            None,
            *[json.dumps([*ITEMS, "unlisted"])] * 3,
            json.dumps([*ITEMS, "a"]),
            json.dumps([{"id": item, "scores": {"s": 1}, "other": 1} for item in ITEMS]),
            json.dumps([{"id": item, "features": {"v": [1, 2]}} for item in ITEMS]),
            "a|unlisted|é好",
            '["a", "unlisted",7, "50%:off"]',
            '["unlisted", "a", "a"]',
        ],
        "skipped": [None, 0, 0.5],
    }
    columns = {name: [pick(values) for _ in range(400)] for name, values in cells.items()}
    columns["user"][:350] = [user[:9] for user in columns["user"][:350]]  # a few make ids that are too long
    text = {name: [None if cell is None else str(cell) for cell in column] for name, column in columns.items()}
    pl.DataFrame(text).write_csv(folder / "log.csv")
    pl.DataFrame({"item": ITEMS, "genre": [*ITEMS[1:], None], "length": range(6)}).write_csv(folder / "items.csv")
    (folder / "users.csv").write_text("user,age\nu,30\n007,\nv:w,41.5")


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_same_as_through_intake_however_the_log_is_cut(tmp_path, monkeypatch, kind):
    write(tmp_path, seed=1)
    plan, for_intake, in_columns = (
        plan_of((SETTINGS + KINDS[kind]).replace("FOLDER", str(tmp_path))),
        Log.for_intake,
        [],
    )

    def results(**options):
        result = run_files([tmp_path / "log.csv"], plan, **options)
        return result.records["rewards"], sorted(result.records["dead_letters"]), result.summary, result.models

    monkeypatch.setattr(Log, "for_intake", lambda log, start, stop, _: (None, enumerate(log.read(start, stop), start)))
    expected = results()
    assert len(expected[0]) > 100

    def watched(log, start, stop, wanted):
        in_columns.append((found := for_intake(log, start, stop, wanted))[0] is not None)
        return found

    monkeypatch.setattr(Log, "for_intake", watched)
    monkeypatch.setattr(disk, "RUN_ROWS", 40), monkeypatch.setattr(table, "CHUNK_ROWS", 30)
    monkeypatch.setattr(disk, "_RUNS_MERGED", 3)
    assert results(batch_records=7) == expected
    assert sum(in_columns) > 20


def test_a_stretch_of_plays_with_no_impression_is_not_taken_for_lost_records(tmp_path):
    shown = "".join(f"u{n},a,{at(day * 86_400 + n)}\n" for day in (0, 1) for n in range(10))
    plays = "".join(f"u{n % 10},a,{at(day * 86_400 + 20 + n)},1000\n" for day in (0, 1) for n in range(40))
    (tmp_path / "log.csv").write_text("user,item,time\n" + shown)
    (tmp_path / "plays.csv").write_text("user,item,time,ms\n" + plays)
    keys = 'user = "user"\nitem = "item"\ntime = "time"\n'
    plan = plan_of(f'[log]\n{keys}[log.plays]\nfile = "{tmp_path}/plays.csv"\nms_played = "ms"\n{keys}')
    result = run_files([tmp_path / "log.csv"], plan, batch_records=15)
    assert (result.summary["stream_ends"], result.records["alerts"]) == (80, [])


@pytest.mark.parametrize("item", [", ", ",7,", "b", 'a", "c'])
def test_an_item_is_not_found_among_the_quotes_and_commas_of_a_list(item):
    cells = pl.Series(['["a", "c",7,"d"]', json.dumps([item]), None])
    assert lacks_item(cells, pl.Series([item] * 3)).to_list() == [True, False, False]
