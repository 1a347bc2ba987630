"""Holding and sorting more than fits in memory. The files have no names, so a crash leaves none behind."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from longplay.schemas.columns import Ints
from longplay.schemas.errors import LongplayError

RUN_ROWS = 2**17
"""How many rows are sorted in memory at once."""
_BLOCKS_IN_RUN = 128


class Spool:
    """Bytes that are appended, and read back by where they start."""

    def __init__(self, stack: ExitStack) -> None:
        self._file = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        self._waiting, self.size = bytearray(), 0

    def append(self, data: bytes) -> int:
        self._waiting += data
        self.size += len(data)
        if len(self._waiting) > 2**20:
            self._flush()
        return self.size - len(data)

    def read(self, start: int, size: int) -> bytes:
        if start + size > self.size - len(self._waiting):
            self._flush()
        return os.pread(self._file.fileno(), size, start)

    def _flush(self) -> None:
        try:
            while self._waiting:
                del self._waiting[: self._file.write(self._waiting)]
        except OSError as error:
            raise LongplayError(
                f"The log is sorted in {tempfile.gettempdir()}, and writing there failed: {error.strerror}. Set TMPDIR"
                " to a folder with more room."
            ) from None


class Sorter:
    """Rows of integers, given back in the order of their first `keys` columns."""

    def __init__(self, stack: ExitStack, width: int, keys: int) -> None:
        self._spool, self._width, self._keys = Spool(stack), width, keys
        self._waiting: list[Ints] = []
        self._count = 0
        self._blocks: list[Ints] = []
        """For each block of each sorted run: the keys of its first row, then its start and size in the spool."""

    def add(self, rows: Ints) -> None:
        self._waiting.append(rows)
        self._count += len(rows)
        if self._count >= RUN_ROWS:
            self._write_run()

    def sorted(self) -> Iterator[Ints]:
        """Blocks are loaded in the order of their first rows. So nothing still on disk is before the last such row."""
        self._write_run()
        if not self._blocks:
            return
        blocks, pool = np.concatenate(self._blocks), np.empty((0, self._width), np.int64)
        blocks, step = blocks[self._order(blocks), self._keys :], max(_BLOCKS_IN_RUN // 2, len(self._blocks))
        for first in range(0, len(blocks), step):
            loaded = [self._load(*block) for block in blocks[first : first + step].tolist()]
            pool = np.concatenate([pool, *loaded])
            order = self._order(pool)
            cut = int(np.argmax(order == len(pool) - len(loaded[-1])))
            if cut:
                yield pool[order[:cut]]
            pool = pool[order[cut:]]
        yield pool

    def _write_run(self) -> None:
        if self._count:
            run, size = np.concatenate(self._waiting, dtype=np.int64), max(RUN_ROWS // _BLOCKS_IN_RUN, 1)
            run, row_bytes = run[self._order(run)], 8 * self._width
            firsts = np.arange(0, len(run), size)
            starts = self._spool.append(run.tobytes()) + firsts * row_bytes
            sizes = np.minimum(size, len(run) - firsts) * row_bytes
            self._blocks.append(np.column_stack([run[firsts, : self._keys], starts, sizes]))
        self._waiting, self._count = [], 0

    def _load(self, start: int, size: int) -> Ints:
        return np.frombuffer(self._spool.read(start, size), np.int64).reshape(-1, self._width)

    def _order(self, rows: Ints) -> Ints:
        return np.lexsort(rows[:, : self._keys].T[::-1])


def with_leaders(blocks: Iterable[Ints], leads: Callable[[Ints], np.ndarray]) -> Iterator[tuple[Ints, Ints]]:
    """Each block, and for each of its rows the last row up to it that leads. Before the first, that is a row of -1.

    `leads` is given a block with the last leader before it on top, and marks the rows of the block.
    """
    leaders = None
    for block in blocks:
        rows = np.vstack([np.full_like(block[0], -1) if leaders is None else leaders[-1], block])
        leaders = rows[np.maximum.accumulate(np.where(leads(rows), np.arange(1, len(rows)), 0))]
        yield block, leaders
