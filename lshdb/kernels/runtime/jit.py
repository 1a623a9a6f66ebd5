"""The decorators that mark functions for compilation."""

from collections.abc import Callable
from typing import Any, cast

from lshdb.kernels.runtime.compiler import HelperDispatcher, KernelDispatcher


def kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Mark a function that Python calls. It is cached on disk, and runs without the GIL."""
    return cast(Function, KernelDispatcher(function, {"nogil": True, **options}))


def helper[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Mark a function that only compiled code calls. It is cached as part of its callers."""
    return cast(Function, HelperDispatcher(function, options))


def inlined[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Mark a helper that LLVM must always inline."""
    return helper(function, forceinline=True, **options)


def leaf[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark an inlined helper that allocates no array, and so needs no reference counting."""
    return inlined(function, _nrt=False)
