"""Keeps compilation, which takes seconds, out of the time for which the writer's lock is held."""

import functools
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

# Writing more items than this again would take longer than compiling in advance.
_MAX_REPEATED_ITEMS = 100_000

#: True while the current call holds the writer's lock and can be repeated. Pool threads inherit it.
is_compilation_deferred = ContextVar("lshdb_compilation_deferred", default=False)


class CompilationRequired(BaseException):
    """Unwinds a write that needs an uncompiled kernel. `except Exception` must not stop it."""

    def __init__(self, compile_kernel: Callable[[], object]) -> None:
        self.compile_kernel = compile_kernel


def retry_after_compiling[Result](write: Callable[[], Result]) -> Result:
    """Call `write`; whenever it needs an uncompiled kernel, abort it, compile, and call it again.

    `write` takes the writer's lock, and must roll back and release it on any exception.
    """
    if is_compilation_deferred.get():
        return write()
    while True:
        try:
            is_compilation_deferred.set(True)
            return write()
        except CompilationRequired as request:
            compile_kernel = request.compile_kernel
        finally:
            is_compilation_deferred.set(False)
        compile_kernel()


def _is_repeatable(value: Any) -> bool:
    """Return whether `value` can be read a second time, and at little cost."""
    if type(value) in (list, tuple):
        if len(value) == 1:
            element_type: type = type(value[0])
            return not _is_one_shot_type(element_type)
        is_short = len(value) <= _MAX_REPEATED_ITEMS
        return is_short and not any(map(_is_one_shot_type, set(map(type, value))))
    if type(value) is range or (type(value) is np.ndarray and value.ndim and value.dtype != object):
        return not len(value[_MAX_REPEATED_ITEMS:][:1])
    return value is None


@functools.lru_cache(64)
def _is_one_shot_type(value_type: type) -> bool:
    return issubclass(value_type, Iterable) and not issubclass(value_type, Collection)


class StreamingMutation(functools.partial[Any]):
    """A mutation that must not be repeated, so its kernels are compiled before it starts."""

    #: Whether it also calls the kernels that search.
    searches = False


def mark_streaming[Result](
    mutate: Callable[..., Result], *columns: Any, searches: bool = False
) -> Callable[..., Result]:
    """Return `mutate`, as a `StreamingMutation` unless it can read `columns` a second time."""
    if all(map(_is_repeatable, columns)):
        return mutate
    mutation = StreamingMutation(mutate)
    mutation.searches = searches
    return mutation
