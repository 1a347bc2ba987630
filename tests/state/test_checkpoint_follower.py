"""A follower of a checkpoint log ends with the writer's state, and holds it only once."""

import subprocess
import sys

import numpy as np
import pytest
from msgspec import Struct

from longplay.schemas.columns import Array
from longplay.schemas.errors import FormatError
from longplay.state.checkpoint_follower import CheckpointFollower
from longplay.state.checkpoint_log import CheckpointLog
from longplay.state.chunks import CHUNK_BYTES
from longplay.state.storage import TableInMemory
from tests.support.memory import MemoryBroker, MemoryTransport, complete


class Arrays(Struct):
    parts: list[Array]


def numbers(seed, chunks=2.5):
    return np.random.default_rng(seed).integers(0, 2**62, int(chunks * CHUNK_BYTES / 8))


def owner(broker):
    log = CheckpointLog(MemoryTransport(broker), "log", TableInMemory())
    complete(log.claim_unread())
    return log


def write(log, *parts, until_ms=0):
    complete(log.write([], Arrays(list(parts)), {}, until_ms))


class Reader:
    def __init__(self, broker):
        self.broker = broker
        self.follower = CheckpointFollower("log", Arrays)
        self.offset = 0

    def read(self):
        partition = self.broker.topics["log"][0]
        for entry in partition.between(self.offset, partition.end):
            self.follower.add(entry.key, entry.value)
        self.offset = partition.end
        return self.follower.changed()

    def holds(self, array):
        return any(array[-8:].tobytes() in bytes(chunk) for chunk in self.follower._chunks.values())


def same(state, *parts):
    return [each.tolist() for each in state.parts] == [each.tolist() for each in parts]


def test_what_did_not_change_is_shared_even_with_a_new_owner_or_a_topic_that_is_made_again():
    kept = numbers(0)
    reader = Reader(MemoryBroker())
    write(owner(reader.broker), kept)
    first = reader.read()
    write(owner(reader.broker), kept, numbers(2))
    second = reader.read()
    reader.broker = MemoryBroker()
    reader.offset = 0
    reader.follower.start_afresh()
    write(owner(reader.broker), kept, numbers(3))
    third = reader.read()
    assert same(second, kept, numbers(2))
    assert same(third, kept, numbers(3))
    assert np.shares_memory(first.parts[0], third.parts[0])
    assert not reader.holds(numbers(2))


def test_a_chunk_that_is_not_sent_again_is_taken_from_the_array_that_had_it():
    queue = numbers(0, chunks=4)
    reader = Reader(MemoryBroker())
    log = owner(reader.broker)
    write(log, queue)
    reader.read()
    write(log, queue[1000:])
    sent = reader.broker.records("log")[reader.offset :]
    assert sum(len(value or b"") for _, value in sent) < 1.1 * CHUNK_BYTES
    assert same(reader.read(), queue[1000:])


def test_a_manifest_alone_moves_the_time_and_gives_no_new_state():
    reader = Reader(MemoryBroker())
    log = owner(reader.broker)
    write(log, numbers(0), until_ms=5)
    reader.read()
    complete(log.advance([], 9))
    [(_, value)] = reader.broker.records("log")[reader.offset :]
    assert (len(value) < 200, reader.read(), reader.follower.complete_until_ms) == (True, None, 9)


def test_a_reader_that_missed_the_tombstones_keeps_nothing_of_what_was_replaced():
    reader = Reader(MemoryBroker())
    log = owner(reader.broker)
    write(log, numbers(0), numbers(1))
    reader.read()
    write(log, numbers(1))
    complete(log.advance([], 1))
    reader.broker.topics["log"][0].compact(keep_tombstones=False)
    assert reader.holds(numbers(0))
    assert same(reader.read(), numbers(1))
    assert not reader.holds(numbers(0))


def test_a_damaged_chunk_is_named_and_the_next_owner_mends_it():
    reader = Reader(MemoryBroker())
    write(owner(reader.broker), numbers(0), until_ms=5)
    entries = reader.broker.topics["log"][0].entries
    entries[1] = entries[1]._replace(value=entries[1].value[:-9])
    with pytest.raises(FormatError, match=f"{entries[1].key.decode()} of log is damaged"):
        reader.read()
    assert reader.follower.complete_until_ms < 0
    write(owner(reader.broker), numbers(0), until_ms=5)
    assert same(reader.read(), numbers(0))


_PEAK = """
import re
from pathlib import Path
from longplay.schemas.packing import pack
from longplay.state.checkpoint_log import Manifest
from longplay.state.chunks import split
from tests.state.test_checkpoint_follower import Arrays, CheckpointFollower, numbers

def status_mb(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

chunks = {}
manifest = Manifest([], split(Arrays([numbers(0, chunks=100), numbers(1, chunks=100)]), chunks), [])
Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
before_mb = status_mb("VmRSS")
follower = CheckpointFollower("log", Arrays)
for epoch in 0, 1:
    for name, chunk in chunks.items():
        follower.add(f"{epoch}/{name}".encode(), pack(chunk))
    follower.add(f"{epoch}/manifest".encode(), pack(manifest))
state = follower.changed()
print((status_mb("VmHWM") - before_mb) * 2**20 / sum(part.nbytes for part in state.parts))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak of memory from /proc.")
def test_a_follower_that_starts_needs_little_more_memory_than_the_state(pytestconfig):
    done = subprocess.run([sys.executable, "-c", _PEAK], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0.9 < float(done.stdout) < 1.2
