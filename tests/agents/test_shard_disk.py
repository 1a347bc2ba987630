import os
import time
from types import SimpleNamespace

from longplay.agents.on_kafka.shard_disk import KEEP_S, ShardDisk
from longplay.state.rocksdb import DamagedFolder


def test_the_files_of_a_shard_that_has_moved_are_kept_a_while_and_a_standby_keeps_its_table(tmp_path):
    deleted = set()
    disk = ShardDisk(tmp_path, [SimpleNamespace(delete=lambda n=n: deleted.add(n), purge=list) for n in range(4)])
    for shard in range(4):
        disk.store(shard)[b"key"] = b"value"
    disk.tidy({0}, {2}, now_s=0)
    disk.tidy({0, 1}, {2}, now_s=KEEP_S - 1)
    assert (disk.store(1)[b"key"], len(list(tmp_path.iterdir())), deleted) == (b"value", 4, set())
    disk.tidy({0}, {2}, now_s=KEEP_S)
    assert (sorted(path.name for path in tmp_path.iterdir()), deleted) == (["buffer-0", "buffer-1"], {3})
    assert disk.store(3).keys() == []


def test_a_damaged_folder_is_kept_for_a_day_from_when_it_was_set_aside(tmp_path):
    (folder := tmp_path / "match").mkdir()
    os.utime(folder, (0, 0))
    aside = DamagedFolder(folder, "a test").set_aside()
    ShardDisk(folder, []).tidy((), (), now_s=0)
    assert aside.exists()
    os.utime(aside, (time.time() - 90_000,) * 2)
    ShardDisk(folder, []).tidy((), (), now_s=0)
    assert not aside.exists()
