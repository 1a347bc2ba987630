"""What an operator sees when things go wrong."""

import json
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest
from kafka import KafkaAdminClient
from kafka.admin import ConfigResource
from rocksdict import Rdict

from harness.events import HOUR, impression, offered, stream, write_log
from longplay.schemas.migrations import FORMAT

pytestmark = pytest.mark.kafka
REPLAY = '[join]\nwindow = "1h"\nclock = "replay"\n'


def publish(space, events, *flags):
    return space.do("publish", write_log(space.folder / "log.jsonl", events), *flags)


def delete_all_records(space, topic):
    """As retention does."""
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        admin.delete_records(space.ends(topic))


@pytest.mark.long
def test_a_new_definition_keeps_all_other_state_and_a_changed_one_is_refused(namespace):
    first = REPLAY + '[rewards.long]\nkind = "threshold"\n[policies.old]\nreward = "long"\n'
    evaluated = {"propensity": 0.5, "candidates": offered("a", "b")}
    space = namespace(first + '[policies.gone]\nexplore = "uniform"').create()
    worker = space.worker()
    publish(space, [*stream("a", 0, 45, **evaluated), impression("b", 2 * HOUR, **evaluated)], "--more")
    space.wait_for_status(impressions=1)
    assert worker.end() == 0

    space.config.write_text(first.replace('"threshold"', '"threshold"\nseconds = 60'))
    worker = space.worker()
    assert worker.end(None) == 2
    assert "[rewards.long] has changed" in worker.log
    assert "give the new definition a new name" in worker.log

    space.config.write_text(REPLAY)
    worker = space.worker("learn")
    assert worker.end(None) == 2
    assert "[policies.old], [policies.gone] would be lost. Name the settings with --config" in worker.log

    space.config.write_text(first + '[rewards.time]\nkind = "time"\n[policies.new]\nreward = "time"')
    space.worker().wait_for_log("loses its state: [policies.gone].")
    publish(space, [impression("c", 3 * HOUR, **evaluated)])
    policies = space.wait_for_status(impressions=3, streams=1)["policies"]
    sizes = {(policy, metric): each["n"] for policy in policies for metric, each in policies[policy].items()}
    assert sizes == {("old", "long"): 3, ("old", "time"): 2, ("new", "long"): 2, ("new", "time"): 2}


def test_data_lost_to_retention_is_an_alert_and_the_work_goes_on(namespace):
    space = namespace(REPLAY, LONGPLAY_TOPICS__PARTITIONS="1").create()
    worker = space.worker()
    publish(space, [impression("was open", 0)], "--more")
    space.wait_for_status(open_impressions=1)
    assert worker.end() == 0

    publish(space, [impression("never read", 10)], "--more")
    delete_all_records(space, "impressions")
    delete_all_records(space, "internal.events")
    delete_all_records(space, "internal.examples")
    shutil.rmtree(worker.state_dir)
    space.config.write_text(
        REPLAY + '[rewards.stream_30s]\nkind = "threshold"\n[policies.p]\nexplore = "uniform"\ngroup = "new"'
    )
    space.create().worker()
    publish(space, [impression("kept", 20)])
    space.wait_for_status(impressions=1, open_impressions=0)
    space.wait_for_rewards()

    assert [reward["impression"] for reward in space.values("rewards")] == ["kept"]
    alerts = space.values("alerts")
    assert {(alert["kind"], alert["severity"]) for alert in alerts} == {("data_lost", "critical")}
    assert {alert["id"].split("/")[1] for alert in alerts} == {
        space.topic("impressions"),
        space.topic("internal.events"),
    }
    assert any(alert["message"].startswith("Offsets 2 to 3 of") for alert in alerts)


def flip_bits(path):
    data = bytearray(path.read_bytes())
    data[20] ^= 1
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.long
def test_a_damaged_state_folder_is_set_aside_and_nothing_is_lost_though_the_input_is_gone(namespace):
    space = namespace(REPLAY, LONGPLAY_TOPICS__PARTITIONS="1").create()
    damage = [
        ("learn-*/**/*.sst", flip_bits),
        ("join-*/v*/**/*.sst", flip_bits),
        ("match-*/buffer-0/*.blob", flip_bits),
        ("learn-*/**/CURRENT", lambda path: path.write_bytes(b"")),
        ("match-*/v*/**/*.sst", Path.unlink),
    ]
    for turn, (pattern, spoil) in enumerate([*damage, (None, None)]):
        worker = space.worker()
        evaluated = {"propensity": 0.5, "candidates": offered("a", "b")}
        publish(space, [impression(f"{turn}-{n}", 2 * HOUR * turn + n, **evaluated) for n in range(100)], "--more")
        status = space.wait_for_status(impressions=100 * turn, open_impressions=100)
        assert status["policies"]["baseline"]["stream_30s"]["n"] == 100 * turn
        assert worker.end() == 0
        assert ("is rebuilt from Kafka" in worker.log, "Traceback" in worker.log) == (turn > 0, False), worker.log
        delete_all_records(space, "internal.examples")
        for aside in worker.state_dir.glob("*.damaged"):
            shutil.rmtree(aside)
        for table in worker.state_dir.glob("**/CURRENT"):
            Rdict(str(table.parent)).close()  # moves what was written last from the log into the table's files
        if pattern:
            assert [spoil(path) for path in worker.state_dir.glob(pattern)]
    assert space.values("alerts") == []


def test_a_session_timeout_that_the_broker_refuses_ends_the_worker_with_the_limits(namespace):
    worker = namespace(LONGPLAY_KAFKA__SESSION_TIMEOUT_MS="3000").create().worker()
    assert worker.end(None) == 2
    assert "refused [kafka] session.timeout.ms = 3000" in worker.log
    assert "Traceback" not in worker.log


def test_a_record_of_a_newer_format_ends_the_worker_with_the_way_out(namespace):
    space = namespace().create()
    space.send("internal.events", [b"LP" + bytes([FORMAT + 1]) + b"..."])
    worker = space.worker("match", "reward", "emit")
    assert worker.end(None) == 1
    assert f"Offset 0 of {space.topic('internal.events')} has format {FORMAT + 1}" in worker.log
    assert "Upgrade longplay" in worker.log


def test_a_worker_starts_itself_again_after_a_dropped_connection_and_shares_its_folder_with_no_other(namespace):
    space = namespace().create()
    first = space.worker("intake", "match", "reward", "emit", through=("tests.support.hiccup_worker",))
    first.wait_for_log("reward: running")
    assert "Starting again from the last checkpoint" in first.log
    second = space.worker("match", "reward", "emit")
    assert second.end(None) == 1
    assert "Give each its own --state-dir" in second.log
    assert first.end(signal.SIGINT) == 0


def test_status_before_the_first_summary_names_a_line_that_the_worker_logs(namespace):
    space = namespace(REPLAY).create()
    result = space.attempt("status")
    assert (result.exit_code, 'wait until its log says "learn: running"' in result.stderr) == (1, True)
    space.worker().wait_for_log("learn: running")


def test_commands_on_a_namespace_that_does_not_exist_say_how_to_make_it(namespace):
    space = namespace(REPLAY)
    worker = space.worker()
    results = [space.attempt("status"), space.attempt("publish", write_log(space.folder / "a.jsonl", [impression(1)]))]
    assert [worker.end(None), *(result.exit_code for result in results)] == [1, 1, 1]
    for text in worker.log, *(result.stderr for result in results):
        assert "longplay topics create" in text


def test_topics_are_made_once_and_each_has_a_bounded_retention(namespace):
    space = namespace('join = {window = "1d"}\ntopics = {retention = "2d"}')
    made, again = (json.loads(space.do("topics", "create", "--json").stdout)["topics"] for _ in range(2))
    assert [(topic["created"], topic["warnings"]) for topic in made] == [(True, [])] * 24
    assert again == [topic | {"created": False} for topic in made]
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        configs = admin.describe_configs([ConfigResource("topic", topic["name"]) for topic in made])["topic"]
    days = {
        name.removeprefix(f"{space.name}."): int(config["retention.ms"]["value"]) / 86_400_000
        for name, config in configs.items()
        if config["cleanup.policy"]["value"] != "compact"
    }
    assert days.pop("internal.events") == 2 + 3
    assert days.pop("internal.history") == 90
    assert days.pop("impressions.forgotten") == 2 + 1, "a segment of impressions may be kept for a day more"
    public = "impressions", "stream-ends", "rewards", "monitor", "alerts", "dead-letters"
    internal = "outcomes.0", "rewarded", "examples", "restore-points", "restore-chunks", "heartbeats"
    assert days == dict.fromkeys([*public, *(f"internal.{name}" for name in internal)], 2)


@pytest.mark.parametrize(
    ("topic", "partitions", "config", "status", "words"),
    [
        ("impressions", 2, {}, 0, "Set message.timestamp.type=LogAppendTime"),
        ("impressions", 2, {"cleanup.policy": "compact"}, 0, "which drops records"),
        ("stream-ends", 2, {"retention.ms": "60000"}, 0, "keeps records for 1m, and recovery needs 1h"),
        ("internal.events", 1, {"retention.ms": "3600000"}, 1, "keeps records for 1h, and recovery needs 13h"),
        ("internal.examples", 2, {}, 0, "has 2 partitions, and only the first 1 of them"),
        ("internal.rewarded", 2, {}, 0, "has 2 partitions, and only the first 1 of them"),
        ("monitor", 2, {}, 1, "has 2 partitions, and must have 1"),
        ("internal.examples", 1, {"retention.bytes": "1000"}, 0, "has retention.bytes set"),
        ("internal.journal.join", 1, {}, 1, "Set it to compact"),
        ("dead-letters", 1, {"max.message.bytes": "1000"}, 1, "max.message.bytes=1000"),
    ],
)
def test_an_existing_topic_is_checked(namespace, topic, partitions, config, status, words):
    space = namespace()
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        options = {"num_partitions": partitions, "replication_factor": 1, "configs": config}
        admin.create_topics({space.topic(topic): options})
    result = space.attempt("topics", "create")
    assert result.exit_code == status
    assert words in result.stderr


def test_an_unknown_agent_is_refused_and_join_is_no_agent(namespace):
    result = namespace().attempt("worker", "join")
    assert (result.exit_code, 'There is no agent "join"' in result.stderr) == (2, True)
