"""lshdb's changes to numba's compiler. They apply to lshdb's functions only."""

import _thread
import os
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import cached_property, partial
from typing import Any

from numba.core import compiler, cpu, pythonapi, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from lshdb.common.compile_guard import CompilationRequired, is_compilation_deferred
from lshdb.errors import Error
from lshdb.kernels.runtime.cache import FORBID_VARIABLE, KernelCache
from lshdb.kernels.runtime.linker import defer_code_generation
from lshdb.kernels.runtime.signatures import encode_signature, normalize_type

_COMMON_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _ResultBoxer(pythonapi.PythonAPI):  # type: ignore[misc]
    """Emits the conversion of a kernel's result to Python objects, without unpickling.

    numba unpickles the class of each array that it returns, by calling a Python function. A pending
    signal handler runs in that function, and numba ignores the exception, which then surfaces as
    `SystemError`. Here the class is a constant of the kernel's environment, which is also faster.
    """

    def from_native_return(self, result_type: Any, value: Any, environment: Any) -> Any:
        self._environment = environment
        result = super().from_native_return(result_type, value, environment)
        # A named tuple's constructor is still Python code, and can be interrupted.
        with self.builder.if_then(self.c_api_error(), likely=False):
            self.decref(result)
            self.builder.ret(self.get_null_object())
        return result

    def serialize_object(self, constant: Any) -> Any:
        if isinstance(constant, type) and hasattr(self, "_environment"):
            return constant
        return super().serialize_object(constant)

    def unserialize(self, serialized: Any) -> Any:
        if not isinstance(serialized, type):
            return super().unserialize(serialized)
        constant = self._environment.read_const(self._environment.add_const(serialized))
        self.incref(constant)
        return constant


class _TargetContext(cpu.CPUContext):  # type: ignore[misc]
    def get_python_api(self, builder: Any) -> Any:
        return _ResultBoxer(self, builder)


class _Pipeline(compiler.Compiler):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.targetctx.__class__ = _TargetContext  # Each compilation has its own copy.

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        with defer_code_generation(self.state.targetctx.codegen()):
            return super().compile_extra(function)


def _call_without_signal_handlers[Result](function: Callable[[], Result]) -> Result:
    """Call `function` outside the main thread, the only one that runs signal handlers.

    numba and llvmlite are not safe against asynchronous exceptions: they drop one that is raised in
    a ctypes callback or a finalizer, and can keep their locks. After Ctrl-C the caller stops
    waiting, and `function` runs to its end.
    """
    if threading.get_ident() != threading.main_thread().ident or global_compiler_lock.is_locked():
        return function()
    results: list[Result] = []
    errors: list[BaseException] = []

    def record_outcome() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    try:
        # `Thread.start` takes a lock that Ctrl-C can leave held.
        thread = _thread.start_joinable_thread(
            partial(copy_context().run, record_outcome), daemon=False
        )
    except RuntimeError:  # The interpreter is shutting down, or a resource limit is reached.
        return function()
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


class KernelDispatcher(CPUDispatcher):  # type: ignore[misc]
    """A compiled function that Python calls."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if function.__closure__:
            raise TypeError(
                f"kernel {function.__qualname__} is a closure, whose variables are not part of "
                "the cache key; define it at module level"
            )
        super().__init__(function, {}, _COMMON_OPTIONS | options, _Pipeline)
        self._cache = KernelCache(function, self._check_compilation_allowed)
        self._aliased_signatures: set[Any] = set()
        self._options = options

    @cached_property
    def _numba_type_(self) -> Any:
        """Compiled callers see a helper, so they need neither the wrapper nor the machine code."""
        self._helper = HelperDispatcher(self.py_func, self._options)  # The type's is a weakref.
        return types.Dispatcher(self._helper)

    def compile(self, signature: Any) -> Any:
        return _call_without_signal_handlers(partial(self._load_or_compile, signature))

    def _load_or_compile(self, signature: Any) -> Any:
        normalized = tuple(map(normalize_type, signature))
        with global_compiler_lock:
            entry_point = super().compile(normalized)
            if normalized != signature and signature not in self._aliased_signatures:
                self._aliased_signatures.add(signature)
                self._insert([each._code for each in signature], entry_point, False)
        return entry_point

    def _check_compilation_allowed(self, signature: Any) -> None:
        name = f"{self.py_func.__module__}.{self.py_func.__qualname__}"
        if os.environ.get(FORBID_VARIABLE) and name.startswith("lshdb."):
            raise Error(
                f"{FORBID_VARIABLE} is set, and kernel {name} is not compiled for this CPU and the "
                f"argument types {encode_signature(signature)}; run `lshdb compile`"
            )
        if is_compilation_deferred.get():
            raise CompilationRequired(partial(self.compile, signature))


class HelperDispatcher(CPUDispatcher):  # type: ignore[misc]
    """A compiled function that only kernels and other helpers call."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, {}, _COMMON_OPTIONS | {"no_cpython_wrapper": True} | options)

    def get_call_template(self, argument_types: Any, keyword_types: Any) -> Any:
        # Otherwise each distinct constant argument would compile another specialization.
        return super().get_call_template(tuple(map(types.unliteral, argument_types)), keyword_types)
