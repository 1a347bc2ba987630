"""A cache on disk spares the next start from compiling the kernels.

It is numba's own, extended so that it may be read-only, missing or damaged, and never gives out stale code.
"""

import inspect
import logging
import pickle
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from xxhash import xxh3_64_digest

log = logging.getLogger(__name__)

_NOT_SAVED = (
    "Compiled code cannot be cached (%s), so it is compiled in memory at each start. Set NUMBA_CACHE_DIR to a writable"
    " folder with free space to make starts quicker."
)
_NOT_LOADED = "The cache of compiled code in %s is damaged or unreadable (%r), so the code is compiled again."
_COMPILING = "Compiling for this machine. That takes some seconds, and later runs do not need to."
_said: set[str] = set()


def cache_for(function: Callable[..., Any]) -> object:
    try:
        return _DiskCache(function)
    except RuntimeError:
        return _NoCache()


class _FilledFolder(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """This locator takes `NUMBA_CACHE_DIR` even if it is read-only, as in a container. Numba would pass over it."""

    def ensure_cache_path(self) -> None:
        if not Path(self.get_cache_path()).is_dir():
            super().ensure_cache_path()


class _Locations(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = [_FilledFolder, *caching.CompileResultCacheImpl._locator_classes]


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Each of these files has a checksum, and says what it is for.

    Numba runs whatever machine code its index points to, and that can be other code: two processes that compile at once
    take the same free name, and a disk that fills during a save leaves a new index beside an older source's code.
    """

    def save(self, key: Any, compiled: Any) -> None:
        code = serialize.dumps((key, self._source_stamp, compiled))
        super().save(key, (xxh3_64_digest(code), code))

    def load(self, key: Any) -> Any:
        stored = super().load(key)
        if stored is None:
            return None
        checksum, code = stored
        if checksum != xxh3_64_digest(code):
            raise ValueError("wrong checksum")
        stored_key, source_stamp, compiled = pickle.loads(code)
        return compiled if (stored_key, source_stamp) == (key, self._source_stamp) else None


class _DiskCache(caching.FunctionCache):  # type: ignore[misc]
    """This is numba's cache, except that its failures cost a compilation and nothing else."""

    _impl_class = _Locations

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, source_stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Adds to the key all else that the code depends on, since numba watches only the kernel's own file."""
        options = _digest(str(Path(__file__).with_name("compiling.py")))
        return *super()._index_key(signature, codegen), options, *_dependencies(self._py_func)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # The public method first imports all that numba could compile with, which takes a third of a second.
            compiled = self._load_overload(signature, context)
        except Exception as error:  # unpickling damaged bytes can raise anything
            _say_once(logging.WARNING, _NOT_LOADED, self.cache_path, error)
            self._write(self.flush)  # a damaged index would fail the next save too
            return None
        if compiled is None:
            _say_once(logging.INFO, _COMPILING)
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        self._write(super().save_overload, signature, compiled)

    def _write(self, write: Callable[..., None], *arguments: Any) -> None:
        try:
            write(*arguments)
        except Exception as error:
            _say_once(logging.WARNING, _NOT_SAVED, f"{self.cache_path}: {error}")


class _NoCache(caching.NullCache):  # type: ignore[misc]
    """This stands in where no folder is writable. It warns only at a compilation, when logging has been set up."""

    def save_overload(self, signature: Any, compiled: Any) -> None:
        _say_once(logging.WARNING, _NOT_SAVED, "no cache folder is writable")


def _dependencies(function: Any) -> Iterator[object]:
    """Yields what a kernel's machine code takes from elsewhere: constants, and the files of what it calls."""
    for value in map(function.__globals__.get, function.__code__.co_names):
        if numba.extending.is_jitted(value):
            yield _digest(inspect.getfile(value.py_func))
            yield from _dependencies(value.py_func)
        elif isinstance(value, int | float):
            yield repr(value)


@cache
def _digest(file: str) -> bytes:
    return xxh3_64_digest(Path(file).read_bytes())


def _say_once(level: int, message: str, *details: object) -> None:
    if message not in _said:
        _said.add(message)
        log.log(level, message, *details)
