"""Topics on a service that refuses some configs, and for a team that has to ask for them."""

import json
import subprocess
from contextlib import closing

import pytest
from kafka import KafkaAdminClient
from kafka.admin import ConfigResource

from harness.broker import JARS, Broker, fetch_jars, free_port
from harness.cluster import Namespace
from harness.events import stream, write_log
from harness.running import longplay

POLICY = """
import org.apache.kafka.common.errors.PolicyViolationException;

public class Managed implements org.apache.kafka.server.policy.CreateTopicPolicy {
    public void validate(RequestMetadata topic) {
        if (topic.topic().startsWith("__")) return;
        if (topic.numPartitions() > 8) throw new PolicyViolationException("This plan has 8 partitions, at most.");
        for (String key : topic.configs().keySet())
            if (key.startsWith("segment.")) throw new PolicyViolationException("Not allowed.");
    }
    public void configure(java.util.Map<String, ?> configs) {}
    public void close() {}
}
"""


@pytest.fixture(scope="module")
def managed(java, tmp_path_factory):
    folder = tmp_path_factory.mktemp("managed")
    fetch_jars()
    (folder / "Managed.java").write_text(POLICY)
    compiler = ["java", "-m", "jdk.compiler/com.sun.tools.javac.Main", "-proc:none"]
    subprocess.run([*compiler, "-cp", next(JARS.glob("kafka-clients-*.jar")), folder / "Managed.java"], check=True)
    properties = {
        "create.topic.policy.class.name": "Managed",
        "log.retention.bytes": 250 * 2**30,  # as on MSK Serverless
        "controller.quota.window.num": 2,
    }
    with Broker(folder, properties=properties) as broker:
        yield broker


@pytest.mark.kafka
@pytest.mark.long
def test_topics_are_made_without_what_is_refused_and_the_pipeline_runs_on_them(managed, tmp_path):
    with Namespace(managed.address, tmp_path, 'join.clock = "replay"', {}) as space:
        asked = json.loads(space.do("topics", "create", "--dry-run", "--json").stdout)["topics"]
        with closing(KafkaAdminClient(bootstrap_servers=managed.address)) as admin:
            assert not [name for name in admin.list_topics() if name.startswith(space.name)]
            said = " ".join(space.do("topics", "create").output.split())
            found = admin.describe_configs([ConfigResource("topic", topic["name"]) for topic in asked])["topic"]
        for topic in asked:
            allowed = {key: value for key, value in topic["config"].items() if not key.startswith("segment.")}
            if topic["name"].endswith(".forgotten"):  # it outlasts impressions, whose segments now last a week
                allowed["retention.ms"] = str(14 * 86_400_000)
            assert {key: entry["value"] for key, entry in found[topic["name"]].items()}.items() >= allowed.items()
            assert f"{topic['name']} was made without segment.ms=" in said
        assert "models was made without segment.bytes=67108864, which Kafka refused. So a recovery may" in said
        space.worker()
        space.do("publish", write_log(tmp_path / "log.jsonl", stream("a", 0, 45)))
        space.wait_for_status(impressions=1, streams=1)


@pytest.mark.kafka
@pytest.mark.long
def test_topics_are_not_made_with_the_services_limit_on_size(managed, tmp_path):
    with Namespace(managed.address, tmp_path, "", {}) as space:
        assert "retention.bytes" not in space.do("topics", "create").output
    with closing(KafkaAdminClient(bootstrap_servers=managed.address)) as admin:
        events = ConfigResource("topic", space.topic("internal.events"))
        found = admin.describe_configs([events], config_filter="all")["topic"]
    assert found[events.name]["retention.bytes"]["value"] == "-1"


@pytest.mark.kafka
@pytest.mark.long
def test_topics_are_all_made_under_a_quota_on_new_partitions(managed, tmp_path):
    def alter_quota(*change):
        tool = ["java", "-cp", JARS / "*", "kafka.admin.ConfigCommand", "--bootstrap-server", managed.address]
        subprocess.run([*tool, "--alter", "--client", "longplay", *change], check=True, capture_output=True)

    alter_quota("--add-config", "controller_mutation_rate=8")
    try:
        with Namespace(managed.address, tmp_path, "", {}) as space:
            assert "journal.join" in space.do("topics", "create").output
    finally:
        alter_quota("--delete-config", "controller_mutation_rate")


@pytest.mark.kafka
@pytest.mark.long
def test_any_other_refusal_is_given_in_the_brokers_words(managed, tmp_path):
    with Namespace(managed.address, tmp_path, "", {}) as space:
        result = space.attempt("topics", "create", "--partitions", 9)
    assert result.exit_code == 1
    assert "impressions: This plan has 8 partitions, at most. Check [topics]" in " ".join(result.output.split())


def test_a_dry_run_lists_topics_configs_and_acls_without_a_broker():
    variables = {
        "LONGPLAY_TOPICS__STREAM_ENDS": "player.ends",
        "LONGPLAY_KAFKA__BOOTSTRAP_SERVERS": f"127.0.0.1:{free_port()}",
    }
    result = longplay("topics", "create", "--dry-run", "--namespace", "home", "--replication", 3, variables=variables)
    assert result.exit_code == 0
    for line in [
        "Topics, with a replication factor of 3:",
        "  player.ends (4 partitions)",
        "    cleanup.policy=delete retention.ms=604800000 segment.ms=86400000 retention.bytes=-1"
        " message.timestamp.type=LogAppendTime",
        "  Read, Write, DescribeConfigs on topic home. (prefixed)",
        "  Read, Write, DescribeConfigs on topic player.ends (literal)",
        "  Read on group home. (prefixed)",
    ]:
        assert line in result.output.splitlines()
