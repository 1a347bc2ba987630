"""A worker's threads reuse each other's free memory."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has arenas.")

THREADS = """
import ctypes, threading
from longplay.agents.worker.allocator import share_one_arena

share_one_arena()
all_alive = threading.Barrier(4)
threads = [threading.Thread(target=lambda: (bytearray(10_000), all_alive.wait())) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.parametrize(("variables", "arenas"), [({}, 1), ({"MALLOC_ARENA_MAX": "3"}, 3)])
def test_threads_share_one_arena_unless_the_environment_gives_another_number(variables, arenas):
    others = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"}
    command = [sys.executable, "-c", THREADS]
    result = subprocess.run(command, env=others | variables, capture_output=True, text=True, check=True)
    assert result.stderr.count("Arena ") == arenas
