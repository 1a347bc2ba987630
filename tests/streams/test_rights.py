"""A user who lacks a right is told which, on a broker that really checks them."""

import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient
from kafka.admin import ACL, ACLFilter, ACLOperation, ACLPermissionType, ACLResourcePatternType, ResourcePattern
from kafka.admin import ResourceType as Kind

from harness.broker import Broker, free_port
from harness.cluster import Namespace
from harness.events import stream, write_log
from longplay import Client, LongplayError

pytestmark = [pytest.mark.kafka, pytest.mark.long]

GROUP = Kind.GROUP, ACLOperation.READ
READ, WRITE = (Kind.TOPIC, ACLOperation.READ), (Kind.TOPIC, ACLOperation.WRITE)
CONFIGS = Kind.TOPIC, ACLOperation.DESCRIBE_CONFIGS


@pytest.fixture(scope="module")
def guarded(java, tmp_path_factory):
    """A broker whose plain listener may do anything, and the port on which the user "app" logs in."""
    port = free_port()
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_plaintext.plain.sasl.jaas.config": (
            'org.apache.kafka.common.security.plain.PlainLoginModule required user_app="password";'
        ),
    }
    with Broker(tmp_path_factory.mktemp("guarded"), {"SASL_PLAINTEXT": port}, properties) as broker:
        yield broker, port


def acl(space, right):
    pattern = ResourcePattern(right[0], f"{space.name}.", ACLResourcePatternType.PREFIXED)
    return "User:app", "*", right[1], ACLPermissionType.ALLOW, pattern


@pytest.fixture
def granted(guarded, tmp_path):
    """Makes a namespace, and gives it as the user sees it who has these rights."""
    (broker, port), made = guarded, []

    def make(*rights, settings=""):
        made.append(space := Namespace(broker.address, tmp_path / str(len(made)), settings, {}).create())
        with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
            if rights:
                assert not admin.create_acls([ACL(*acl(space, right)) for right in rights])["failed"]
        time.sleep(0.5)  # the broker learns of them after the controller has answered
        login = {"bootstrap_servers": f"127.0.0.1:{port}", "security_protocol": "SASL_PLAINTEXT"}
        login |= {"sasl_username": "app", "sasl_password": "password"}
        space.variables |= {f"LONGPLAY_KAFKA__{key.upper()}": value for key, value in login.items()}
        return space

    yield make
    for space in made:
        space.close()


def test_each_missing_right_ends_the_worker_and_is_named(granted):
    cases = {
        "the right Describe on its topics": [],
        "internal.events cannot be checked. Grant this user the right DescribeConfigs": [GROUP, READ, WRITE],
        "the right Read on the namespace's consumer groups": [READ, WRITE, CONFIGS],
        "the rights Read and Write on the namespace's topics": [GROUP, WRITE, CONFIGS],
        "Write on the namespace's topics": [GROUP, READ, CONFIGS],
    }
    for words, rights in cases.items():
        worker = granted(*rights).worker()
        assert worker.end(None) == 1
        assert words in worker.log
        assert not [wrong for wrong in ("does not exist", "timestamps", "Traceback") if wrong in worker.log], worker.log


def test_commands_do_not_call_a_topic_missing_that_the_user_may_not_see(granted):
    space = granted()
    for command in ["status"], ["promote", "engaged"], ["topics", "create"]:
        result = space.attempt(*command)
        assert (result.exit_code, "the right Describe" in result.stderr) == (1, True), result.output


def test_programs_and_servers_do_not_call_a_topic_missing_that_the_user_may_not_see(granted, monkeypatch):
    space = granted()
    space.server().wait_for_log("the right Describe")
    for name, value in space.variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LongplayError, match="the right Describe"):
        Client()


@pytest.mark.timeout(100)
def test_a_client_and_a_command_that_may_not_write_say_so_without_waiting(granted, monkeypatch):
    space = granted(READ, CONFIGS)
    result = space.attempt("promote", "engaged")
    assert (result.exit_code, "Write" in result.stderr) == (1, True), result.output
    for name, value in space.variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LongplayError, match=r"^1 events were not delivered.*Write"), Client(space.config) as client:
        client.send_stream_end(id=1, impression="a", ms_played=5)


def test_the_rights_in_the_manual_are_enough_and_a_worker_that_loses_one_says_so(granted):
    space = granted(GROUP, READ, WRITE, CONFIGS, settings='join.clock = "replay"')
    workers = [space.worker(home=home).wait_until_ready() for home in "ab"]
    space.do("publish", write_log(space.folder / "log.jsonl", stream("a", 0, 45)))
    space.wait_for_status(impressions=1, streams=1)
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        admin.delete_acls([ACLFilter(*acl(space, GROUP))])
    for worker in workers:
        assert worker.end(None) == 1
        assert "the right Read on the namespace's consumer groups" in worker.log
