"""All loops are compiled through the decorators of this module."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils

from longplay.kernels.cache import cache_for

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
    "_nrt": False,
}


def kernel(function: Function, nogil: bool = True) -> Function:
    """Compiles a function on first use, and caches it on disk. Other threads (Kafka's heartbeat) run during a call.

    A kernel makes no array, and so counts no references: its caller hands it the room for its results. That halves
    the time to compile it. There is no fast-math: sums must run in event order.
    """
    compiled = _without_constants(numba.njit(nogil=nogil, **_OPTIONS)(function))
    compiled._cache = cache_for(function)  # `cache=True` sets the same attribute
    return cast(Function, compiled)


def exclusive_kernel(function: Function) -> Function:
    """Makes a kernel that keeps Python's lock, so it may write to memory which threads share. Calls must be short."""
    return kernel(function, nogil=False)


def inlined(function: Function) -> Function:
    """Makes a function a small part of the kernels that call it. Python never calls it."""
    compiled = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    return cast(Function, _without_constants(compiled))


def _without_constants(compiled: Any) -> Any:
    """Has numba compile a function once for its types, and not again for each constant that a kernel passes it."""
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
        array = context.make_array(table)(context, builder, arguments[0])
        number = arguments[1]
        pointer = cgutils.get_item_pointer(context, builder, table, array, [number, number.type(0)])
        _call_prefetch(builder, builder.bitcast(pointer, cgutils.voidptr_t))

    return numba.void(table, row), generate


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _number_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), align=1)

    return numba.int64(numba.int64), generate


number_at = cast(Callable[[Any], int], _number_at)
"""In a kernel, `number_at(address)` reads a signed 64-bit number from memory. Nothing checks the address."""


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def _prefetch_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _call_prefetch(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t), is_for_writing=False)

    return numba.void(numba.int64), generate


prefetch_at = cast(Callable[[Any], None], _prefetch_at)
"""In a kernel, `prefetch_at(address)` starts to bring some memory into the cache. Any address is safe."""


def _call_prefetch(builder: Any, pointer: Any, is_for_writing: bool = True) -> None:
    word = cgutils.int32_t
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
    in_every_level = word(3)
    as_data = word(1)
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    builder.call(function, [pointer, word(int(is_for_writing)), in_every_level, as_data])
