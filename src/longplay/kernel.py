"""The one way in which loops are compiled, and the cache on disk that spares the next start from compiling them."""

import inspect
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import caching, cgutils, serialize
from xxhash import xxh3_64_digest

Function = TypeVar("Function", bound=Callable[..., Any])

log = logging.getLogger(__name__)

_NOT_SAVED = (
    "Compiled code cannot be cached (%s), so it is compiled in memory at each start. Set NUMBA_CACHE_DIR to a writable"
    " folder with free space to make starts quicker."
)
_NOT_LOADED = "The cache of compiled code in %s is damaged or unreadable (%r), so the code is compiled again."
_COMPILING = "Compiling for this machine. That takes some seconds, and later runs do not need to."
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True, "_nrt": False}
_said: set[str] = set()


def kernel(function: Function, nogil: bool = True) -> Function:
    """Compile on first use, cache on disk if possible, and let other threads (Kafka's heartbeat) run meanwhile.

    A kernel makes no array, and so counts no references: its caller hands it the room for its results. That halves
    the time to compile it. There is no fast-math: sums must run in event order.
    """
    compiled = _without_constants(numba.njit(nogil=nogil, **_OPTIONS)(function))
    try:
        compiled._cache = _DiskCache(function)  # `cache=True` sets the same attribute
    except RuntimeError:
        compiled._cache = _NoCache()
    return cast(Function, compiled)


def exclusive_kernel(function: Function) -> Function:
    """A kernel that writes to memory which threads share. It keeps Python's lock, so each call must be short."""
    return kernel(function, nogil=False)


def inlined(function: Function) -> Function:
    """A small part of a kernel, which Python never calls."""
    return cast(
        Function, _without_constants(numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
    )


def _without_constants(compiled: Any) -> Any:
    """Numba would compile a function once more for each constant that a kernel calls it with."""
    for_types = compiled.get_call_template
    compiled.get_call_template = lambda types, named: for_types(tuple(map(numba.types.unliteral, types)), named)
    return compiled


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def eight_bytes(_: Any, text: Any, at: Any) -> Any:
    """In a kernel, `eight_bytes(text, at)` reads them as one number, with the first byte lowest."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(text)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(64).as_pointer())
        return builder.load(address, align=1)

    return numba.uint64(text, numba.int64), generate


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, table: Any, row: Any) -> Any:
    """In a kernel, `prefetch(table, row)` starts to bring a row of a matrix into the cache, and does not wait."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, number = context.make_array(table)(context, builder, arguments[0]), arguments[1]
        pointer = cgutils.get_item_pointer(context, builder, table, array, [number, number.type(0)])
        address, word = cgutils.voidptr_t, cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [address, word, word, word])
        for_writing, in_every_level, as_data = word(1), word(3), word(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [address], kind)
        builder.call(function, [builder.bitcast(pointer, address), for_writing, in_every_level, as_data])

    return numba.void(table, row), generate


class _ChecksummedCode(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Numba runs whatever machine code it finds in a file, so one wrong bit would crash every start."""

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        """Apart from numba's own files, which have no checksum, and from code that was compiled with other options."""
        return f"{super().get_filename_base(fullname, abiflags)}.{xxh3_64_digest(repr(_OPTIONS).encode()).hex()[:8]}"

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        code = serialize.dumps(super().reduce(compiled))
        return self._checksum(code), code

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        checksum, code = stored
        if checksum != self._checksum(code):
            raise ValueError("wrong checksum")
        return super().rebuild(context, pickle.loads(code))

    def _checksum(self, code: bytes) -> bytes:
        # It covers the source too: a disk that fills during a save leaves a new index beside an older source's code.
        return xxh3_64_digest(repr(self.locator.get_source_stamp()).encode() + code)


class _DiskCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's cache, except that its failures cost a compilation and nothing else."""

    _impl_class = _ChecksummedCode

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """Numba watches only the kernel's own file, and not those of the kernels that it calls."""
        named = (self._py_func.__globals__.get(name) for name in self._py_func.__code__.co_names)
        files = {inspect.getfile(each.py_func) for each in named if numba.extending.is_jitted(each)}
        others = sorted(files - {inspect.getfile(self._py_func)})
        return *super()._index_key(signature, codegen), *(xxh3_64_digest(Path(file).read_bytes()) for file in others)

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
    """It warns at the first compilation, since logging is not yet set up at import."""

    def save_overload(self, signature: Any, compiled: Any) -> None:
        _say_once(logging.WARNING, _NOT_SAVED, "no cache folder is writable")


def _say_once(level: int, message: str, *details: object) -> None:
    if message not in _said:
        _said.add(message)
        log.log(level, message, *details)
