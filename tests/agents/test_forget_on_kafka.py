"""Forgetting on the wall clock, and across namespaces, on a real broker."""

import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient

from harness.running import longplay
from longplay import Decider

pytestmark = [pytest.mark.kafka, pytest.mark.long]

SETTINGS = """
join = {window = "12s", grace = "1s"}
learn = {delay = "1s"}
topics = {partitions = 1}
groupings.level = {method = "levels", users = 2, items = 1, every = "2s", delay = "1s"}
rewards.engaged = {kind = "mean", grouping = "level"}
policies.any = {explore = "uniform"}
"""


def play(space, user, ahead_ms=0):
    time_ms = int(time.time() * 1000) + ahead_ms
    space.send("impressions", [{"id": f"{user}{time_ms}", "time": time_ms, "user": user, "item": "i"}])
    space.send("stream-ends", [{"id": 0, "impression": f"{user}{time_ms}", "time": time_ms, "ms_played": 1000}])


def clustered(reader, writer):
    """Who has a cluster once a job has taken in all that was sent. The witness comes last, and shows that one has."""
    with Decider(reader.config, bootstrap_servers=reader.address, namespace=reader.name) as decider:

        def has_cluster(user):
            return decider.moments(user=user)["groups"]["level"]["user"] is not None

        def plays_until_seen():
            play(writer, "anyone")  # a job takes effect with the next impression
            return has_cluster("witness")

        reader.wait(plays_until_seen, "the witness")
        return [user for user in ("gone", "stays") if has_cluster(user)]


def test_neither_a_fast_clock_nor_a_new_namespace_brings_a_forgotten_user_back(namespace):
    old = namespace(SETTINGS).create()
    old.worker().wait_until_ready()
    old.wait(lambda: any(old.ends("internal.outcomes.0").values()), "the join")
    for user, ahead_ms in ("gone", 0), ("gone", 10_000), ("stays", 10_000), ("witness", 11_000):
        play(old, user, ahead_ms)
    result = longplay("forget", "gone", variables=old.variables)  # with no settings, whose window would be 4 hours
    assert (result.exit_code, result.stderr) == (0, "")

    inputs = {
        f"LONGPLAY_TOPICS__{key.upper()}": old.topic(key.replace("_", "-")) for key in ("impressions", "stream_ends")
    }
    new = namespace(SETTINGS, **inputs).create()
    new.worker().wait_until_ready()
    new.wait_for_status(dead_letters=0)
    assert [clustered(space, old) for space in (old, new)] == [["stays"], ["stays"]]


def test_requests_are_kept_for_as_long_as_a_topic_of_ones_own_keeps_impressions(namespace):
    space = namespace(SETTINGS, LONGPLAY_TOPICS__IMPRESSIONS=f"plays-{time.time_ns()}")
    plays, day_ms = space.plan.settings.topics.impressions, 86_400_000
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        config = {"retention.ms": str(30 * day_ms), "segment.ms": str(day_ms)}
        admin.create_topics({plays: {"num_partitions": 1, "replication_factor": 1, "configs": config}})
    assert "forgotten" not in space.do("topics", "create").stderr
    space.configure(f"/{plays}", config | {"retention.ms": str(60 * day_ms)})
    assert f"Set its retention.ms to {61 * day_ms}" in space.do("topics", "create").stderr


def test_without_that_topic_a_worker_runs_and_forget_says_what_it_cannot_reach(namespace):
    space = namespace(SETTINGS).create()
    space.delete("impressions.forgotten")
    space.worker().wait_until_ready()
    space.wait(lambda: any(space.ends("internal.outcomes.0").values()), "the join")
    assert "will not reach a new namespace" in space.do("forget", "gone").stderr


def test_commands_refuse_settings_with_other_topics_or_another_clock_than_the_workers(namespace, tmp_path):
    space = namespace(SETTINGS).create()
    space.worker().wait_until_ready()
    space.wait(lambda: b"settings/intake" in dict(space.read("internal.models")), "intake")
    (log := tmp_path / "log.jsonl").write_text('{"id": 1, "time": "2026-03-01T00:00:00Z", "user": 1, "item": 1}')
    for arguments, variable, value in [
        (("publish", log), "LONGPLAY_JOIN__CLOCK", "replay"),
        (("simulate", "--rate", 1, "--impressions", 1), "LONGPLAY_TOPICS__STREAM_ENDS", "elsewhere"),
        (("forget", "gone"), "LONGPLAY_TOPICS__IMPRESSIONS", "elsewhere"),
    ]:
        result = longplay(*arguments, "--config", space.config, variables=space.variables | {variable: value})
        assert (result.exit_code, f'= "{value}", so nothing was changed' in result.stderr) == (2, True), result.output
