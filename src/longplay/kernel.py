"""The one way in which loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, cache on disk, and let other threads (Kafka's heartbeat) run meanwhile.

    There is no fast-math: sums must run in event order. Numba's cache does not see a change in
    another file, so a kernel calls only kernels of its own file.
    """
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """A small part of a kernel, which Python never calls. It may make no array, and so counts no references."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))
