"""Damage to a state folder costs time and no state, and state that is lost all the same is said to be."""

import json
import random
import shutil

import numpy as np
import pytest

from harness.events import HOUR, at, impression, offered
from harness.running import plan_of
from longplay.groups.clusters import Clusters
from longplay.schemas.errors import LongplayError
from longplay.state.checkpoint_log import CheckpointLog, Position
from longplay.state.disk_buffer import RocksStore
from longplay.state.rocksdb import DamagedFolder, table_errors
from longplay.state.storage import TableInMemory
from tests.support.memory import MemoryBroker, MemoryTransport, complete
from tests.support.simulation import Simulation
from tests.support.stored import feed


class ShortListing(TableInMemory):
    """As RocksDB with a damaged block: what it holds is there, and its listing ends early."""

    def __iter__(self):
        return iter([])


def claim(broker, table):
    checkpoint_log = CheckpointLog(MemoryTransport(broker), "journal", table)
    return checkpoint_log, complete(checkpoint_log.claim(Clusters, dict))


def write(checkpoint_log, offset):
    complete(
        checkpoint_log.write([Position("id", offset)], Clusters(2, np.arange(9000) + offset, np.zeros(9000, int)), {})
    )


@pytest.mark.parametrize("damage", ["short listing", "empty", "no manifest", "no chunks", "older checkpoint"])
def test_kafka_decides_which_checkpoint_there_is(damage):
    broker, table = MemoryBroker(), TableInMemory()
    checkpoint_log, _ = claim(broker, table)
    write(checkpoint_log, 1)
    older = dict(table.items())
    write(checkpoint_log, 2)
    for _ in range(100):  # workers that died before they wrote
        claim(broker, table)
    kept = {
        "short listing": dict(table.items()),
        "empty": {},
        "no manifest": {key: value for key, value in table.items() if b"manifest" not in key},
        "no chunks": {key: value for key, value in table.items() if b"manifest" in key},
        "older checkpoint": older,
    }
    damaged = (ShortListing if damage == "short listing" else TableInMemory)(kept[damage])
    damaged.applied = table.applied
    _, checkpoint = claim(broker, damaged)
    assert (checkpoint.positions[0].next_offset, checkpoint.state.members[0]) == (2, 2)
    assert dict(damaged.items()) == {key: value for key, value in dict(broker.records("journal")).items() if value}


def test_a_checkpoint_that_only_the_local_table_has_does_not_count():
    write(claim(MemoryBroker(), table := TableInMemory())[0], 1)
    assert claim(MemoryBroker(), table)[1] is None


def test_a_sound_table_spares_reading_the_topic(caplog):
    write(claim(broker := MemoryBroker(), table := TableInMemory())[0], 1)
    broker.topics["journal"][0].entries.pop(1)  # a chunk, which only the table now has
    assert claim(broker, table)[1].positions[0].next_offset == 1
    assert not caplog.text


def flip_a_bit(path, draw):
    if data := bytearray(path.read_bytes()):
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        path.write_bytes(data)


DAMAGE = [lambda path, _: path.unlink(), lambda path, _: path.write_bytes(b""), *[flip_a_bit] * 6]


def test_any_damage_to_any_file_of_a_table_is_named_or_loses_only_whole_records(tmp_path):
    """A record that is not there is read back from Kafka."""
    draw, store = random.Random(0), RocksStore(tmp_path / "sound", 0)
    records = {bytes([n]): draw.randbytes(500 + 100 * n) for n in range(20)}
    for key, value in records.items():
        store[key] = value
    store.close()
    named = 0
    for name in sorted(path.name for path in (tmp_path / "sound/buffer-0").iterdir()):
        for damage in DAMAGE:
            folder = shutil.copytree(tmp_path / "sound", tmp_path / str(draw.random()))
            damage(folder / "buffer-0" / name, draw)
            try:
                store = RocksStore(folder, 0)
                assert all(store[key] == records[key] for key in store.keys())  # noqa: SIM118
            except DamagedFolder as error:
                named += str(folder) in str(error)
    assert named >= 20


def test_only_the_last_damaged_folder_is_kept(tmp_path):
    for name in "first", "second":
        (tmp_path / "join" / name).mkdir(parents=True)
        aside = DamagedFolder(tmp_path / "join", "why").set_aside()
    assert (list(tmp_path.iterdir()), [path.name for path in aside.iterdir()]) == ([aside], ["second"])


def test_a_full_disk_is_no_damage(tmp_path):
    with pytest.raises(LongplayError, match="has room") as raised, table_errors(tmp_path):
        raise Exception("IO error: No space left on device: While appending to file: 000004.log")
    assert not isinstance(raised.value, DamagedFolder)


def test_a_learner_says_so_and_goes_on_when_the_reward_agent_starts_again_from_nothing():
    simulation = Simulation(plan_of('join = {window = "1h", clock = "replay"}'), 0)

    def play(first, count, hours):
        evaluated = {"propensity": 0.5, "candidates": offered("a", "b")}
        feed(
            simulation,
            [impression(first + n, hours * HOUR + n, **evaluated) for n in range(count)],
            at((hours + 2) * HOUR),
        )
        return simulation.summary()["policies"]["baseline"]["stream_30s"]["n"]

    assert play(0, 50, hours=0) == 50
    outcomes = simulation.broker.topics[simulation.topics.outcomes(0)][0]
    outcomes.delete_before(outcomes.end)
    del simulation.broker.topics[simulation.topics.checkpoint_log("reward")]
    simulation.wipe("reward")
    assert play(50, 10, hours=5) == 60
    simulation.crash("reward")  # its repeats, under the new numbers, are still repeats
    assert play(60, 10, hours=10) == 70
    messages = [json.loads(value)["message"] for value in dict(simulation.records("alerts")).values()]
    assert sum("went back from 50 to 0" in message for message in messages) == 1 == len(messages) - 1
