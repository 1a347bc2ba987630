"""Three brokers, with three replicas of which two must be in sync."""

import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from harness.broker import Cluster
from harness.cluster import Namespace, eventually
from harness.events import encoded
from longplay.streams.namespace.topics import Topics
from tests.support.chaos import SHARDED, run_chaos

pytestmark = [pytest.mark.kafka, pytest.mark.long]


@pytest.fixture(scope="module")
def cluster(java, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def test_a_killed_leader_controller_and_worker_leave_the_results_of_the_embedded_run(cluster, tmp_path):
    run_chaos(
        cluster, tmp_path, ["kill_leader", "kill", "kill_controller"], impressions=10_000, seed=2, variables=SHARDED
    )


def on_nodes(cluster, space, replicas):
    """Makes the namespace's topics by hand, since only the one partition of stream ends is to have the follower."""
    with closing(KafkaAdminClient(bootstrap_servers=cluster.address)) as admin:
        for topic in Topics(space.plan).layout(1):
            nodes = replicas if topic.name == space.topic("stream-ends") else replicas[:1]
            config = topic.config | {"min.insync.replicas": str(len(nodes))}
            admin.create_topics({topic.name: {"assignments": {0: nodes}, "configs": config}})


@pytest.mark.parametrize("says_where_the_log_ends", [True, False])
def test_a_play_that_a_frozen_follower_hides_still_counts(cluster, tmp_path, says_where_the_log_ends):
    """The leader takes the stream end, and shows it to nobody until the follower wakes, long after the window.

    A broker that only tells the high watermark leaves the time until the follower is dropped, which grace must cover.
    """
    grace_s = 1 if says_where_the_log_ends else 15
    settings = f'join = {{window = "3s", grace = "{grace_s}s"}}\ntopics.partitions = 1\nrewards.r.kind = "threshold"'
    cluster.wait_until_in_sync()
    for _ in range(100):  # a frozen coordinator would stop the agents, and so hide the fault
        space = Namespace(cluster.address, tmp_path, settings, {})
        coordinators = {cluster.coordinator(space.topic(agent)) for agent in ("intake", "match", "reward", "emit")}
        if spare := cluster.nodes.keys() - coordinators - {cluster.controller()}:
            break
    follower = min(spare)
    leader = min(cluster.nodes.keys() - {follower})
    on_nodes(cluster, space, [leader, follower])
    space.address = space.variables["LONGPLAY_KAFKA__BOOTSTRAP_SERVERS"] = cluster.nodes[leader].address
    through = "longplay" if says_where_the_log_ends else "tests.support.plain_consumer_worker"
    with space, closing(KafkaProducer(bootstrap_servers=space.address, acks=1, enable_idempotence=False)) as producer:
        worker = space.worker("intake", "match", "reward", "emit", through=(through,)).wait_until_ready()
        space.wait(lambda: "longplay_clock_age_seconds{" in worker.get("/metrics")[1], "the watermark")
        for name in "impressions", "stream-ends":
            producer.partitions_for(space.topic(name))
        cluster.nodes[follower].freeze()
        try:
            shown = {"id": "a", "time": int(time.time() * 1000), "user": "u", "item": "i"}
            played = {"id": "1", "impression": "a", "time": shown["time"], "ms_played": 2000}
            producer.send(space.topic("impressions"), encoded(shown)).get()
            producer.send(space.topic("stream-ends"), encoded(played)).get()
            worker.wait_for_log("has 1 of the 2 in-sync replicas that it needs")
            time.sleep(max(shown["time"] / 1000 + grace_s + 10 - time.time(), 0))
            # A worker that has asked the frozen broker reads the impression only once that request has timed out.
            eventually(lambda: worker.metric("longplay_open_impressions") == 1, "the impression to be open still")
            eventually(lambda: "short_of_replicas" in worker.get("/readyz")[1], "the warning in /readyz")
        finally:
            cluster.nodes[follower].wake()
        [reward] = space.wait(lambda: space.values("rewards"), "the reward")
        assert reward["listen_s"] == 2
        worker.wait_for_log("has enough in-sync replicas again")
