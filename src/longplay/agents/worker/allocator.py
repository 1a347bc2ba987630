"""Sets up the C library's `malloc` for a process with many threads."""

import ctypes
import os
import platform

_M_ARENA_MAX = -8


def share_one_arena() -> None:
    """Lets any thread reuse the memory that another has freed. Call it before the threads start.

    By default glibc gives each thread an arena, which keeps what is freed in it for that thread alone. That spares the
    threads a lock, but most of a worker's allocations hold Python's lock anyway.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
