"""Context managers that are finalised when their `with` statement ends, even under Ctrl-C.

With `contextlib.contextmanager`, a KeyboardInterrupt at the start of `__exit__`, or at the end of
`__enter__`, leaves the generator suspended for as long as the traceback is referenced. A
transaction would stay open, and capture the writes of the code that handles the interrupt.
On Python 3.14, an interrupt at the end of a loop body that ends in `if` skips `__exit__`.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


def _exit_guard(guard: GuardedContext, *exception_info: Any) -> Any:
    is_handled = guard._exit_context(*exception_info)
    guard._exit_reference = None
    return is_handled


class _ExitDescriptor:
    """A `with` statement looks up `__exit__` first, and references the result until it ends.

    No frame references the object returned here, so its deallocation marks the statement's end.
    """

    def __get__(self, guard: GuardedContext | None, _: type) -> Callable[..., None]:
        if guard is None:
            return _exit_guard
        method = functools.partial(_exit_guard, guard)
        if not guard._is_entered:
            guard._exit_reference = weakref.ref(method, guard._finalize_context)
        return method


class GuardedContext:
    """A base class for context managers. A subclass's `__enter__` first sets `_is_entered`."""

    _is_entered = False
    _exit_reference: object = None
    __exit__ = _ExitDescriptor()

    def _exit_context(self, *exception_info: Any) -> Any:
        """Do the work of `__exit__`."""
        raise NotImplementedError

    def _abort_context(self) -> None:
        """Clean up after a `with` statement in which `_exit_context` did not return."""
        raise NotImplementedError

    def _finalize_context(self, _: object) -> None:
        self._exit_reference = None
        if self._is_entered:
            self._abort_context()


class _GeneratorGuard(GuardedContext):
    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> Any:
        self._is_entered = True
        return self._manager.__enter__()

    def _exit_context(self, *exception_info: Any) -> Any:
        return self._manager.__exit__(*exception_info)

    def _abort_context(self) -> None:
        self._manager.gen.close()


def guarded_contextmanager[**Parameters, Value](
    generator: Callable[Parameters, Iterator[Value]],
) -> Callable[Parameters, AbstractContextManager[Value, None]]:
    """Like `contextlib.contextmanager`, but close the generator if `__exit__` is interrupted."""
    create_manager = contextmanager(generator)

    @functools.wraps(generator)
    def create_guard(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        return _GeneratorGuard(create_manager(*args, **kwargs))

    return create_guard
