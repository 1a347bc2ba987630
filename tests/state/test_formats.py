"""What is stored carries a version, and what is newer or damaged is refused."""

import random

import numpy as np
import pytest

from harness.events import at, encoded, impression
from longplay.bandit.crosses import vector
from longplay.config.settings import JoinSettings
from longplay.features.batch import FeatureBatch
from longplay.features.hashing import hash_candidate, hash_features
from longplay.groups.clusters import Clusters
from longplay.schemas.columns import id_hashes
from longplay.schemas.errors import FormatError
from longplay.schemas.migrations import FORMAT
from longplay.schemas.packed import Events, Source
from longplay.schemas.packing import pack, unpack
from longplay.schemas.records import Record
from longplay.stages.intake.stage import IntakeStage, Probe
from longplay.state.checkpoint_log import CheckpointLog, Position
from longplay.state.storage import TableInMemory
from tests.support.memory import MemoryBroker, MemoryTransport, complete
from tests.support.stored_names import LIST, stored_names


def packed_events():
    records = [Record(n, at(0), encoded(impression(n)), None) for n in range(5)]
    [events] = IntakeStage(JoinSettings(), None).pack(Source(0, "t", "t", 0), 0, 5, records, Probe(at(0), (1,), 5))
    return pack(events)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:2] + bytes([FORMAT + 1]) + data[3:], "Upgrade longplay"),
        (lambda data: data[:-5], "is damaged"),
        (lambda data: data[:7] + bytes([data[7] & ~4]) + data[8:], "is damaged"),  # the flag of the checksum
        (lambda data: pack({"other": 1}), "is damaged"),
        (lambda data: b'{"id": 1}', "was not written by longplay"),
        (lambda data: None, "was not written by longplay"),
    ],
)
def test_a_newer_damaged_or_foreign_record_is_refused_with_its_place(change, words):
    with pytest.raises(FormatError, match=f"Offset 3 .*{words}"):
        unpack(change(packed_events()), Events, "Offset 3")


def test_no_damage_goes_unnoticed():
    draw, data = random.Random(0), packed_events()
    for _ in range(3000):
        damaged = bytearray(data)
        for _ in range(draw.randint(1, 3)):
            damaged[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        try:
            assert pack(unpack(bytes(damaged), Events, "It")) == data
        except FormatError:
            continue


def reopened(broker, table=None):
    checkpoint_log = CheckpointLog(MemoryTransport(broker), "journal", TableInMemory() if table is None else table)
    return checkpoint_log, complete(checkpoint_log.claim(Clusters, dict))


@pytest.fixture
def large():
    """A checkpoint log that holds a map of 1.7M ids."""
    broker, members = MemoryBroker(), np.sort(np.random.default_rng(0).integers(-(2**63), 2**63, 1_700_000))
    (checkpoint_log, _), state = reopened(broker), Clusters(15, members, members % 15)
    complete(checkpoint_log.write([Position("id", 7)], state, {}))
    return broker, checkpoint_log, state


def test_large_state_is_chunked_and_only_what_changed_is_written_again(large):
    broker, checkpoint_log, state = large
    written = len(broker.records("journal"))
    state.labels[5] += 1
    complete(checkpoint_log.write([Position("id", 8)], state, {}))
    assert len(broker.records("journal")) - written <= 5 < written / 10
    assert max(len(value or b"") for _, value in broker.records("journal")) < 1_000_000

    broker.topics["journal"][0].compact(keep_tombstones=False)
    _, checkpoint = reopened(broker)
    assert checkpoint.positions[0].next_offset == 8
    assert np.array_equal(checkpoint.state.members, state.members)
    assert np.array_equal(checkpoint.state.labels, state.labels)


def test_a_damaged_local_table_is_mended_from_the_topic_and_a_damaged_topic_is_refused(large):
    broker, _, state = large
    reopened(broker, table := TableInMemory())
    table[broker.records("journal")[3][0]] = b"LP\1rot"
    assert np.array_equal(reopened(broker, table)[1].state.members, state.members)

    del broker.topics["journal"][0].entries[3]
    with pytest.raises(FormatError, match="of journal is missing"):
        reopened(broker)


def test_the_hashes_of_format_1_stay_as_they_are():
    features = hash_features({"hour": "20", "age": 3}) + hash_candidate("jazz", {"tags": ["a"]})
    stored = bytes.fromhex("e891ba880000803f794a4c8b00004040ae6413180000803f20bf706d0000803f")
    for batch in FeatureBatch.of([features]), FeatureBatch.of([stored]):
        assert batch.keys.tobytes().hex() == "e891ba88794a4c8bae64131820bf706d"
        assert batch.values.tolist() == [1, 3, 1, 1]
        slots, _ = vector(batch, 0, 0, 18)
        assert slots.tolist() == [251445, 64519, 225691, 106880, 243388, 35324, 120540, 167744, 40845]
    assert id_hashes(["u7"]).tolist() == [[2423769669306024206, 6299218337455129485]]


def test_every_stored_field_keeps_its_stored_name_and_is_on_the_list():
    listed, found = set(LIST.read_text().split()), stored_names()
    assert listed - found == set(), "Keep the stored name with field(name=...), or write a migration."
    assert found - listed == set(), "Run python -m tests.support.stored_names."
