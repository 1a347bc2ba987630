"""Topics as other people's producers fill them."""

import base64
import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from harness.events import HOUR, at, encoded, end, impression, write_log

pytestmark = [pytest.mark.kafka, pytest.mark.long]
REPLAY = '[join]\nwindow = "1h"\nclock = "replay"\n'


def close_everything(space, event):
    """Publishing a later event writes the markers that close all before it."""
    space.do("publish", write_log(space.folder / "last.jsonl", [event]))


def test_any_codec_key_prefix_or_transaction_is_read_and_aborted_records_are_not(namespace):
    space = namespace(REPLAY).create()
    codecs = ["gzip", "snappy", "lz4", "zstd"]
    for codec in codecs:
        padding = {"ignored": "z" * 2000}  # a producer leaves a batch as it is unless compression helps
        space.send("impressions", [impression(codec, **padding)], key=b"\xff\x00", compression_type=codec)
        space.send("stream-ends", [end(codec, 5, 5, **padding)], key=codec.encode(), compression_type=codec)
    space.send("impressions", [b"\0\0\0\0\x07" + encoded(impression("registered")), None], key=b"k")

    with closing(KafkaProducer(bootstrap_servers=space.address, transactional_id=space.name)) as producer:
        producer.init_transactions()
        for id, commit in ("committed", True), ("aborted", False), ("also committed", True), ("last", False):
            producer.begin_transaction()
            producer.send(space.topic("impressions"), encoded(impression(id)), partition=1).get()
            producer.commit_transaction() if commit else producer.abort_transaction()

    space.worker()
    close_everything(space, impression("later", HOUR))
    space.wait_for_status(impressions=8, open_impressions=0, filtered=1, dead_letters=0, duplicates=0)
    space.wait_for_rewards()
    listen_s = {reward["impression"]: reward["listen_s"] for reward in space.values("rewards")}
    assert listen_s == dict.fromkeys(codecs, 5) | {"registered": 0, "committed": 0, "also committed": 0, "later": 0}
    assert space.values("alerts") == [], "a gap in the offsets is no loss"


def test_a_decoder_reads_an_existing_topic_of_another_name_and_shape(namespace):
    space = namespace(REPLAY + '[intake]\ndecoder = "tests.support.decoders:play"')
    names = {"IMPRESSIONS": "plays", "STREAM_ENDS": "plays", "REWARDS": "earned"}
    space.variables |= {f"LONGPLAY_TOPICS__{key}": f"{name}-{space.name}" for key, name in names.items()}
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        admin.create_topics({f"plays-{space.name}": {"num_partitions": 3, "replication_factor": 1}})
    assert f"exists   plays-{space.name} (3 partitions)" in space.do("topics", "create").stdout

    play = {"type": "play", "play": 7, "at": at(0), "track": "t", "ms": 45_000}
    space.send(f"/plays-{space.name}", [play, {"type": "heartbeat"}, b"\xff"])
    space.worker()
    close_everything(space, play | {"play": 8, "ms": 1000})
    space.wait_for_status(impressions=2, filtered=1, dead_letters=1)
    assert {r["impression"]: r["listen_s"] for r in space.values(f"/earned-{space.name}")} == {"7": 45, "8": 1}
    [letter] = space.values("dead-letters")
    assert (letter["cause"], base64.b64decode(letter["value_base64"])) == ("decoder_failed", b"\xff")


def test_on_the_wall_clock_an_open_transaction_and_an_added_partition_lose_nothing(namespace):
    space = namespace('[join]\nwindow = "2s"\ngrace = "2s"').create()
    workers = [space.worker("intake", home="a"), space.worker(home="b")]
    for worker in workers:
        worker.wait_until_ready()
    with closing(KafkaAdminClient(bootstrap_servers=space.address)) as admin:
        admin.create_partitions({space.topic("stream-ends"): 6})

    def fetching(worker):
        return 'longplay_last_fetch_timestamp_seconds{agent="intake"}' in worker.get("/metrics")[1]

    with (
        closing(KafkaProducer(bootstrap_servers=space.address, transactional_id=space.name)) as slow,
        closing(KafkaProducer(bootstrap_servers=space.address)) as quick,
    ):
        slow.init_transactions()
        slow.begin_transaction()
        now = {"time": int(time.time() * 1000)}
        slow.send(space.topic("stream-ends"), encoded(end("a", 0, 0.5, **now)), partition=0).get()
        quick.send(space.topic("stream-ends"), encoded(end("a", 0, 1, id=2, **now)), partition=5).get()
        quick.send(space.topic("impressions"), encoded(impression("a", **now))).get()
        time.sleep(7)  # well past the window, which must stay open
        slow.commit_transaction()
    space.wait_for_status(impressions=1, dead_letters=0)
    space.wait_for_rewards()
    assert [reward["listen_s"] for reward in space.values("rewards")] == [1.5]
    assert all(map(fetching, workers)), "the workers share intake"
