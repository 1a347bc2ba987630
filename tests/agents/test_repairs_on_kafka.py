"""`exclude`, `rebuild`, `forget` and the moments, as an operator meets them: real processes and a real broker."""

import json
import os
import signal
import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient
from rocksdict import AccessType, Options, Rdict

from harness.cluster import eventually, without_repeats
from harness.events import write_log
from harness.running import longplay, run
from longplay import Decider, InvalidEvent, LongplayError
from longplay.schemas.times import rfc3339
from longplay.streams.namespace.topics import Topics
from tests.support import repairs
from tests.support.repairs import EVENTS, SETTINGS, at, holds, moments_table, renamed

pytestmark = pytest.mark.kafka

IMPRESSIONS = [event for event in EVENTS if "item" in event]
RANGE = "--from", rfc3339(at(30)), "--to", rfc3339(at(40))
GONE, STAYS = "Zq7-forget-me-91x", "Wv3-keep-me-55k"


def without_time(table):
    return {key: cell | {"time": None} for key, cell in table.items()}


@pytest.mark.long
def test_a_range_is_taken_back_while_a_server_runs(namespace, tmp_path):
    space = namespace(f"topics.shards = 2\n{SETTINGS}").create()
    assert "no restore point" in space.attempt("exclude", *RANGE).output
    server = space.server().wait_until_ready()
    status, body = server.get("/v1/moments?user=a")
    assert (status, "Start `longplay worker`" in body) == (503, True)

    space.do("publish", write_log(tmp_path / "log.jsonl", EVENTS))
    worker = space.worker()
    before = space.wait_for_status(impressions=len(IMPRESSIONS))
    space.wait_for_rewards()
    refused = space.attempt("exclude", *RANGE)
    assert (refused.exit_code, "A worker still runs reward, learn, learn-other" in refused.output) == (1, True)
    assert worker.end() == 0
    rewards, ends = without_repeats(space.read("rewards")), space.ends("rewards")

    for settings, cause in (
        (SETTINGS.replace(', group = "other"', ""), "lack the worker group"),
        (SETTINGS + 'policies.new = {reward = "long", model = "river.linear_model.PARegressor"}', "workers' key"),
    ):
        (other := tmp_path / "other.toml").write_text(settings)
        refused = longplay("exclude", *RANGE, "--config", other, variables=space.variables)
        assert (refused.exit_code, cause in refused.output) == (2, True)

    expected = run(repairs.without((30, 40)), SETTINGS)
    count = len(IMPRESSIONS) - expected.summary["impressions"]
    assert f"This takes back {count} impressions" in space.do("exclude", *RANGE, "--dry-run").stderr
    assert "nothing to take back" in space.do("exclude", "--from", "2020-01-01", "--to", "2020-01-02").stdout
    ahead = *RANGE[:3], rfc3339(1000 * (time.time() + 3600))
    refused = space.attempt("exclude", *ahead)
    assert (refused.exit_code, "add --future" in refused.output) == (1, True)
    assert "yet to close go too" in space.do("exclude", *ahead, "--future", "--dry-run").stderr
    assert space.status() == before
    assert (
        json.loads(space.do("exclude", *RANGE, "--json").stdout).items()
        >= {"impressions": count, "changed": True}.items()
    )
    assert "excluded already" in space.do("exclude", *RANGE).stdout
    assert "excluded already" not in space.do("exclude", *RANGE[:3], rfc3339(at(41)), "--dry-run").stdout

    def check():
        status = space.status()
        for field in "impressions", "listen_s", "policies", "comparisons", "goal", "cells":
            assert status[field] == expected.summary[field]
        assert [(each["from"], each["to"], each["impressions"]) for each in status["excluded"]] == [
            (*RANGE[1::2], count)
        ]
        assert space.models() == expected.models
        assert without_time(moments_table(space.read("moments"))) == without_time(repairs.last_cells(expected))

    check()
    assert f"shown from {RANGE[1]} up to {RANGE[3]}" in " ".join(space.do("status").stdout.split())
    known = IMPRESSIONS[0]
    path, table = f"/v1/moments?user={known['user']}&item={known['item']}", moments_table(space.read("moments"))

    def is_rebuilt():
        found = json.loads(server.get(path)[1])["groups"]["taste"]
        return found["mean_s"] == table[f"taste/{found['user']}/{found['item']}"]["mean_s"]

    eventually(is_rebuilt, "the server to have the rebuilt moments")
    eventually(lambda: json.loads(server.get("/dashboard/view.json")[1])["summary"]["excluded"], "the dashboard")

    worker = space.worker().wait_until_ready()
    worker.wait_for_log("learn-other: running")
    worker.wait_for_log("reward: running")
    assert worker.end(signal.SIGKILL)
    assert json.loads(space.do("rebuild", "--json").stdout)["changed"]
    check()
    assert (space.ends("rewards"), without_repeats(space.read("rewards"))) == (ends, rewards)


@pytest.mark.long
def test_the_moments_are_in_rocksdb_in_the_topic_behind_the_route_and_in_a_decider(namespace, tmp_path):
    space = namespace(SETTINGS).create()
    with Decider(space.config, bootstrap_servers=space.address, namespace=space.name) as decider:
        with pytest.raises(LongplayError, match="Start `longplay worker`"):
            decider.moments(user="a")
        space.do("publish", write_log(tmp_path / "log.jsonl", EVENTS))
        worker, expected = space.worker(), without_time(repairs.last_cells(run(EVENTS, SETTINGS)))
        space.wait(lambda: without_time(moments_table(space.read("moments"))) == expected, "the moments")
        assert worker.end() == 0
        [folder] = worker.state_dir.glob("join-*/**/moments-0.db")
        with closing(Rdict(str(folder), Options(raw_mode=True), access_type=AccessType.read_only())) as table:
            assert without_time(moments_table(pair for pair in table.items() if b"/" in pair[0])) == expected
        (stale := folder / "marker").touch()
        for file in folder.iterdir():
            os.utime(file, (time.time() - 7200,) * 2)
        assert space.worker().wait_until_ready().end() == 0
        assert not stale.exists(), "a table that may have missed tombstones is read afresh"

        server, known = space.server().wait_until_ready(), IMPRESSIONS[0]
        answer = json.loads(server.get(f"/v1/moments?user={known['user']}&item={known['item']}")[1])
        found = answer["groups"]["taste"]
        assert found["gamma"] == expected[f"taste/{found['user']}/{found['item']}"]["gamma"]
        eventually(lambda: decider.moments(user=known["user"], item=known["item"]) == answer, "the decider")
        assert decider.moments(user=7) == json.loads(server.get("/v1/moments?user=7&item=")[1])
        assert decider.moments()["groups"]["taste"]["user"] is None
        with pytest.raises(InvalidEvent, match="user is a float"):
            decider.moments(user=7.0)
    for query, cause in ("users=a", "Did you mean"), ("user=a&user=b", "twice"):
        status, body = server.get(f"/v1/moments?{query}")
        assert (status, cause in body) == (400, True)


def test_a_server_that_is_upgraded_before_the_topics_decides_as_ever(namespace):
    space = namespace(SETTINGS).create()
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        admin.delete_topics([space.topic("internal.clusters")])
    server = space.server().wait_until_ready()
    eventually(lambda: "longplay topics create" in server.get("/v1/moments")[1], "the cause")
    assert server.metric("longplay_broker_up") == 1
    assert server.get("/v1/decide", '{"user": 1, "candidates": [{"id": 1}]}')[0] == 200


@pytest.mark.long
def test_after_forget_and_retention_no_topic_and_no_file_holds_the_user(namespace, tmp_path):
    first, second = sorted({event["user"] for event in IMPRESSIONS})[:2]
    events, space = renamed(second, STAYS, renamed(first, GONE)), namespace(SETTINGS).create()
    assert "yet to run" in space.attempt("forget", GONE).output
    worker, layout = space.worker(through=("tests.support.purging_worker",)), Topics(space.plan).layout(1)
    space.do("publish", write_log(tmp_path / "log.jsonl", events), "--more")

    def places(user):
        names = {topic.name for topic in layout if any(holds(v or b"", user) for _, v in space.read(f"/{topic.name}"))}
        files = (path for path in worker.state_dir.rglob("*") if path.is_file())
        return names | {path.relative_to(worker.state_dir).parts[0].split("-")[0] for path in files if has(path, user)}

    def has(path, user):
        try:
            return holds(path.read_bytes(), user)
        except FileNotFoundError:  # RocksDB has compacted it
            return False

    clusters = space.topic("internal.clusters")
    space.wait(lambda: {"join", "match", clusters} <= places(GONE), "the user to be stored")
    (ids := tmp_path / "ids.txt").write_text(f"{GONE}\n")
    assert "1 user: 'u1,u2'." in space.do("forget", "u1,u2").stdout
    forgotten = space.do("forget", "someone else", "--file", ids, "--json")
    assert "'someone else' is taken for one id" in forgotten.stderr
    result = json.loads(forgotten.stdout)
    assert (result["users"], result["unlimited_topics"]) == (2, [])
    assert (
        rfc3339(1000 * (time.time() + 8 * 86_400)) < result["expired_by"] < rfc3339(1000 * (time.time() + 9 * 86_400))
    )
    space.do("publish", write_log(tmp_path / "later.jsonl", [{"id": "z", "time": at(110), "user": "z", "item": "z"}]))
    space.wait_for_status(impressions=len(IMPRESSIONS) + 1)
    space.wait_for_rewards()

    # Retention passes: Kafka deletes what is older, and compacts what has been replaced.
    for topic in layout:
        if topic.config.get("cleanup.policy") == "compact":
            lags = {"min.compaction.lag.ms": "0", "max.compaction.lag.ms": "1000"}
            space.configure(f"/{topic.name}", topic.config | lags)
        else:
            with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
                admin.delete_records(space.ends(f"/{topic.name}"))
    hours = iter(range(120, 10**6, 3))

    def is_gone():
        hour = next(hours)
        space.do("publish", write_log(tmp_path / "more.jsonl", [{"id": hour, "time": at(hour), "user": 1, "item": 1}]))
        return not places(GONE)

    space.wait(is_gone, "the user to be gone")
    assert places(STAYS) >= {"join", clusters, space.topic("internal.journal.join")}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("exclude", "--from", "yesterday", "--to", "2026-03-01"), "is not a time"),
        (("exclude", "--from", "1772323200", "--to", "2026-03-01"), "is not a time"),
        (("exclude", "--from", "2026-03-01T02:00+02:00", "--to", "1772323200000"), "later than --from"),
        (("exclude", "--from", "2026-03-01+08:00", "--to", "2026-03-02"), "is not a time"),
        (("forget", __file__), "is a file"),
        (("forget",), "Give some users"),
        (("forget", ""), "No id is empty"),
    ],
)
def test_wrong_flags_are_refused(arguments, cause):
    result = longplay(*arguments)
    assert (result.exit_code, cause in result.output) == (2, True)
