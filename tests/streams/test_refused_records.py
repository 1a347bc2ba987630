"""Servers and deciders whose topics refuse a batch or a record."""

import json
from contextlib import closing

import pytest
from kafka import KafkaAdminClient
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ResourcePattern, ResourceType

from harness.bad_clients import BadClients, loads
from harness.broker import Broker
from harness.cluster import Namespace, eventually
from harness.events import encoded, offered
from longplay import Decider

pytestmark = [pytest.mark.kafka, pytest.mark.long]
SMALL = {"max.message.bytes": "100000"}


def request(id, size=0, slots=1):
    return {"id": id, "user": 1, "candidates": offered(*range(20)), "context": {"pad": "x" * size}, "slots": slots}


def decide(server, *arguments):
    return json.loads(server.get("/v1/decide", encoded(request(*arguments)))[1])


def decider_for(space):
    return Decider(bootstrap_servers=space.address, namespace=space.name)


def ids(space):
    return {json.loads(value)["id"] for _, value in space.read("impressions")}


def wait_for_ids(space, expected):
    eventually(lambda: ids(space) == expected, lambda: f"{expected}, and not {ids(space)}", 60)


def losses(space):
    return [alert["message"] for alert in space.values("alerts") if alert["kind"] == "data_lost"]


def test_a_slate_is_split_and_logged_is_false_from_the_first_byte_that_the_topic_would_refuse(namespace):
    space = namespace().create()
    space.configure("impressions", SMALL)
    server = space.server().wait_until_ready()
    assert decide(server, "slate", 30_000, 20)["logged"]
    answers = [decide(server, size, size) for size in range(99_400, 99_500)]
    taken = [answer["impressions"][0] for answer in answers if answer["logged"]]
    assert 0 < len(taken) < 100
    wait_for_ids(space, {f"slate-{slot}" for slot in range(1, 21)} | {shown["id"] for shown in taken})
    # A batch's header has 61 bytes, and the record's own fields and its header some tens.
    assert 100_000 - 120 < max(len(value) for _, value in space.read("impressions")) < 100_000 - 61
    assert server.metric("longplay_unlogged_impressions_total") == 100 - len(taken)
    assert (server.metric("longplay_broker_up"), server.end()) == (1, 1)
    assert sum(int(message.split()[0]) for message in losses(space)) == 100 - len(taken)
    assert f"{space.name}.impressions has max.message.bytes=100000" in losses(space)[0]
    assert "Raise it to 1000000" in losses(space)[0]


def test_a_limit_that_changes_under_a_server_is_followed(namespace):
    space = namespace().create()
    server = space.server().wait_until_ready()
    space.configure("impressions", SMALL)
    for arguments in ("before",), ("large", 200_000), ("slate", 30_000, 20), ("after",):
        decide(server, *arguments)
    expected = {"before-1", "after-1"} | {f"slate-{slot}" for slot in range(1, 21)}
    wait_for_ids(space, expected)
    assert not decide(server, "smaller", 150_000)["logged"]
    assert server.metric("longplay_unlogged_impressions_total") == 2
    space.configure("impressions", {"max.message.bytes": "1000000"})
    eventually(lambda: decide(server, "raised", 200_000)["logged"], "the new limit", 60)
    wait_for_ids(space, expected | {"raised-1"})


@pytest.fixture
def undescribed(java, tmp_path):
    """A namespace whose user may do all with its small topic of impressions but read its configuration."""
    authorizer = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
    }
    with Broker(tmp_path, properties=authorizer) as broker, Namespace(broker.address, tmp_path, "", {}) as space:
        space.create().configure("impressions", SMALL)
        topic = ResourcePattern(ResourceType.TOPIC, space.topic("impressions"))
        rights = (ACLOperation.ALL, ACLPermissionType.ALLOW), (ACLOperation.DESCRIBE_CONFIGS, ACLPermissionType.DENY)
        with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
            admin.create_acls([ACL("User:ANONYMOUS", "*", *right, topic) for right in rights])
        yield space


def test_with_no_right_to_read_the_limit_it_is_learned_from_a_refusal(undescribed):
    space = undescribed
    server = space.server().wait_until_ready()
    answers = [decide(server, *each) for each in [("large", 200_000), ("slate", 30_000, 20), ("after",)]]
    assert [answer["logged"] for answer in answers] == [True] * 3, "nothing was known yet"
    wait_for_ids(space, {"after-1"} | {f"slate-{slot}" for slot in range(1, 21)})
    assert not decide(server, "larger", 200_100)["logged"]
    assert server.metric("longplay_unlogged_impressions_total") == 2
    assert "Raise its max.message.bytes" in space.wait(lambda: losses(space), "the alert")[0]


def test_a_decider_counts_what_a_compacted_topic_refuses_and_goes_on_when_that_is_mended(namespace):
    space = namespace().create()
    space.configure("impressions", {"cleanup.policy": "compact"})
    with decider_for(space) as decider:
        decider.decide(**request("lost", slots=5))
        eventually(lambda: decider.unlogged == 5, "the count", 60)
        space.configure("impressions", {"cleanup.policy": "delete"})
        decider.decide(**request("kept"))
    assert (ids(space), decider.unlogged) == ({"kept-1"}, 5)
    assert sum(int(message.split()[0]) for message in losses(space)) == 5
    assert "cleanup.policy" in losses(space)[0]


def test_an_alert_that_its_topic_refuses_stays_in_the_log_and_blocks_no_later_one(namespace, caplog, monkeypatch):
    monkeypatch.setattr("longplay.streams.sending.sender._CHECK_EVERY_S", 0.1)
    space = namespace().create()
    space.configure("impressions", SMALL)
    space.configure("alerts", {"max.message.bytes": "200"})
    with decider_for(space) as decider:
        decider.decide(**request("first", 200_000))
        eventually(lambda: "1 alerts are in this log alone" in caplog.text, "the line", 60)
        space.configure("alerts", {"max.message.bytes": "1000000"})
        decider.decide(**request("second", 200_000, 2))
    assert [message.split()[0] for message in losses(space)] == ["2"]


def test_the_largest_slates_are_all_logged_though_together_they_exceed_the_buffer(namespace):
    space = namespace().create()
    server = space.server().wait_until_ready()
    with BadClients(server.port, loads()["largest slates"], rounds=1) as clients:
        space.wait(lambda: clients.closed == 16, "the answers")
    space.wait(lambda: server.metric("longplay_buffered_bytes") == 0, "the buffer")
    assert (clients.statuses, server.metric("longplay_unlogged_impressions_total")) == ({200: 16}, 0)
    assert sum(space.ends("impressions").values()) >= 16 * 50
