"""The catalogue of a log, sent by `publish` and `backfill` to a real worker."""

import json
import time

import msgspec
import pytest

from harness.events import DAY, HOUR, at, impression, write_log
from harness.running import run_files
from longplay.schemas.packed import Examples
from longplay.schemas.packing import unpack
from longplay.schemas.records import MARKER_KEY
from tests.support.logs import features_learned, hashed_sets

pytestmark = pytest.mark.kafka

SETTINGS = """
rewards.long = {kind = "threshold"}
policies.plain = {reward = "long", params = {bits = 10}}
[log]
user = "user"
ms_played = "ms"
propensity = "p"
candidates = "all"
items = "FOLDER/items.csv"
users = "FOLDER/users.csv"
"""


def write_tables(folder, start_ms):
    (folder / "items.csv").write_text("item,genre\na,jazz\nb,pop\nc,talk\n")
    (folder / "users.csv").write_text("user,age\nu0,30\nu1,41\n")
    rows = [f"u{n % 2},{'abc'[n % 3]},{start_ms + 600_000 * n},{20_000 * (n % 4)},0.5" for n in range(60)]
    (folder / "log.csv").write_text("\n".join(["user,item,time,ms,p", *rows]))
    return SETTINGS.replace("FOLDER", str(folder))


def examples_in(space):
    records = (unpack(value, Examples, "examples") for _, value in space.read("internal.examples"))
    return [each for examples in records for each in hashed_sets(examples)]


def in_full(folder, age, **genres):
    listed = [{"id": id, "features": {"genre": genre}} for id, genre in genres.items()]
    event = impression(1, context={"user.age": age}, candidates=listed)
    [found] = features_learned([write_log(folder / "in-full.jsonl", [event])])
    return found


def test_a_replay_learns_what_a_backtest_does_and_a_changed_table_counts_from_then_on(namespace, tmp_path):
    space = namespace('join = {window = "1h", clock = "replay"}' + write_tables(tmp_path, at(0))).create()
    changes = [{"item": "b", "time": at(3 * HOUR), "features": {"genre": "soul"}}, {"item": "c", "features": {}}]
    logs = [tmp_path / "log.csv", write_log(tmp_path / "changes.jsonl", changes)]
    space.do("publish", *logs)
    space.worker()
    status = space.wait_for_status(impressions=60, open_impressions=0)
    backtest = run_files(logs, space.plan)
    assert status["policies"] == json.loads(msgspec.json.encode(backtest.summary["policies"]))
    assert status["dead_letters"] == backtest.summary["dead_letters"] == 1
    assert examples_in(space) == features_learned(logs, space.config.read_text())

    (tmp_path / "new.csv").write_text("item,genre\na,folk\n")
    space.do("publish", "--items", tmp_path / "new.csv")
    later = write_log(tmp_path / "later.jsonl", [impression("later", DAY, user="u0", candidates=["a", "b"])])
    space.config.write_text(space.config.read_text().partition("[log]")[0])
    space.do("publish", later)
    space.wait_for_status(impressions=61)
    found = examples_in(space)
    assert found[0] == in_full(tmp_path, 30, a="jazz", b="pop", c="talk")
    assert found[-1] == in_full(tmp_path, 30, a="folk", b="soul")


def test_a_backfill_sends_the_ids_that_the_topics_lack_and_the_topics_versions_count(namespace, tmp_path):
    now_ms = int(time.time() * 1000)
    space = namespace('join = {window = "3s", grace = "1s"}' + write_tables(tmp_path, now_ms - 1000 * DAY)).create()
    space.send("items", [{"item": "a", "time": now_ms - 9000 * DAY, "features": {"genre": "theirs"}}], key=b'"a"')
    space.send("users", [None], key=b"u1")
    changes = [{"item": id, "time": now_ms - 900 * DAY, "features": {"genre": "changed"}} for id in "ab"]
    result = space.do("backfill", tmp_path / "log.csv", write_log(tmp_path / "changes.jsonl", changes), "--json")
    assert json.loads(result.stdout).items() >= {"items": 2, "users": 1, "kept": 2}.items()
    genres = [(key, json.loads(value)["features"]["genre"]) for key, value in space.read("items") if key != MARKER_KEY]
    assert genres == [(b'"a"', "theirs"), (b"b", "changed"), (b"c", "talk")]
    assert [(key, value is None) for key, value in space.read("users")] == [(b"u1", True), (b"u0", False)]

    space.worker().wait_until_ready()
    space.send("impressions", [impression(1, user="u0", time=int(time.time() * 1000), candidates=["a", "b", "c"])])
    space.wait_for_status(impressions=1)
    assert examples_in(space) == [in_full(tmp_path, 30, a="theirs", b="changed", c="talk")]
