"""Avro and Protobuf on a real broker, while the registry comes and goes."""

import time

import pytest

from harness.cluster import Namespace
from harness.events import end, impression
from longplay import Client
from tests.streams.test_client import where
from tests.support.home_pages import logged_page
from tests.support.serializers import registry_settings, shipped
from tests.support.services import StandInRegistry

pytestmark = pytest.mark.kafka


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_intake_waits_for_a_registry_that_is_down_and_loses_nothing(broker, tmp_path, format):
    with StandInRegistry() as registry:
        settings = f'join = {{window = "3s", grace = "2s"}}\n{registry_settings(registry, format)}'
        with Namespace(broker.address, tmp_path, settings, {}).create() as space:
            write, worker = shipped(registry, tmp_path, format), space.worker()
            worker.wait_until_ready()
            now = {"time": int(time.time() * 1000)}
            shown, ended = write(impression("a") | now), write(end("a", 0, 2) | now)
            registry.stop()
            space.send("impressions", [shown, b"\0\0\0\0\x63" + shown[5:]])
            space.send("stream-ends", [ended])
            space.wait(lambda: "registry_down" in worker.get("/readyz")[1], "the warning")
            time.sleep(6)  # the window and the grace pass
            assert (space.values("rewards"), space.values("dead-letters")) == ([], [])
            registry.start()
            [reward] = space.wait(lambda: space.values("rewards"), "the reward")
            [letter] = space.wait(lambda: space.values("dead-letters"), "the dead letter")
            assert (reward["impression"], reward["listen_s"], letter["cause"]) == ("a", 2, "unknown_schema")
            assert [alert["kind"] for alert in space.values("alerts")] == ["registry_down"]
            space.wait(lambda: "registry_down" not in worker.get("/readyz")[1], "the end of the warning")
            assert "tr0ub4dor" not in worker.log


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_serialized_pages_and_a_clients_share_a_topic_with_unseen_cards_beside_paths(broker, tmp_path, format):
    paths = '[intake.impressions]\nid = "meta.id"\ntime = "meta.at"\nuser = "listener"\nitem = "track"\n'
    with StandInRegistry() as registry:
        settings = f'join = {{window = "4s", grace = "2s"}}\n{registry_settings(registry, format)}{paths}'
        with Namespace(broker.address, tmp_path, settings, {}).create() as space:
            write = shipped(registry, tmp_path, format)
            space.worker().wait_until_ready()
            with Client(**where(space)) as client:
                now = {"time": int(time.time() * 1000)}
                space.send("impressions", [write(logged_page("p") | now)])
                space.send("stream-ends", [write(end("p-1", 0, 2) | now), write(now | {"unseen": ["p-3"]})])
                client.send_page(id="q", user="u", shelves=[{"name": "top", "items": ["a", "b"]}])
                client.send_unseen(unseen=["q-2"])
            space.wait(lambda: len(space.values("rewards")) == 5, "the rewards")
            rewards = {
                each["impression"]: (each["listen_s"], each.get("seen", True)) for each in space.values("rewards")
            }
            assert rewards == {
                "p-1": (2, True),
                "p-2": (0, True),
                "p-3": (0, False),
                "q-1": (0, True),
                "q-2": (0, False),
            }
            assert space.values("dead-letters") == []


def test_a_schema_that_cannot_be_used_stops_intake_with_its_cause_also_after_an_outage(broker, tmp_path):
    with StandInRegistry("karapace") as registry:
        settings = f'join = {{window = "3s", grace = "2s"}}\n{registry_settings(registry, "protobuf")}'
        with Namespace(broker.address, tmp_path, settings, {}).create() as space:
            worker = space.worker()
            worker.wait_until_ready()
            shown = shipped(registry, tmp_path, "protobuf")(impression("a") | {"time": int(time.time() * 1000)})
            good = dict(registry.sources)
            registry.sources = dict.fromkeys(good, 'syntax = "proto3"; message Impression { Missing id = 1; }')
            registry.stop()
            space.send("impressions", [shown])
            space.wait(lambda: space.values("alerts"), "the outage")
            registry.start()
            space.wait(lambda: len(space.values("alerts")) == 2, "the second cause")
            [alert] = [each for each in space.values("alerts") if "does not answer" not in each["message"]]
            assert '"Missing" is not defined' in alert["message"]
            registry.sources = good
            [reward] = space.wait(lambda: space.values("rewards"), "the reward")
            assert (reward["impression"], space.values("dead-letters")) == ("a", [])
