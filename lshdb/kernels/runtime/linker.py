"""Whole-program compilation: LLVM optimizes a kernel and all of its helpers in one pass.

By default numba optimizes each function three times and generates its machine code, and repeats
this for the same code in every direct and indirect caller.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary

_WRAPPER_PREFIX = "_ZN7cpython"


class _DeferredLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The code of one function. It stays unoptimized LLVM IR unless Python can call it."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self._is_deferred = False
        self._environments: dict[str, Any] = {}

    @property
    def codegen(self) -> Any:
        # numba stores each function's environment in a symbol, which does not exist yet.
        recorder = SimpleNamespace(set_env=self._environments.__setitem__)
        return recorder if self._is_deferred else self._codegen

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _list_definitions(self) -> list[Any]:
        return [each for each in self._final_module.functions if not each.is_declaration]

    def finalize(self) -> None:
        self._is_deferred = self._finalized = True
        if any(each.name.startswith(_WRAPPER_PREFIX) for each in self._list_definitions()):
            self._generate_machine_code()

    def _get_module_for_linking(self) -> Any:
        # An application's own numba code can call a built-in that was first compiled for lshdb.
        if self._is_deferred:
            self._generate_machine_code()
        return super()._get_module_for_linking()

    def _link_callees(self) -> None:
        exported_names = {function.name for function in self._list_definitions()}
        libraries = list(dict.fromkeys(self._linking_libraries))
        for library in libraries:  # The list grows to the transitive closure.
            if isinstance(library, _DeferredLibrary) and library._is_deferred:
                callees = dict.fromkeys(library._linking_libraries)
                libraries += [callee for callee in callees if callee not in libraries]
                self._environments |= library._environments
                self._final_module.link_in(library._final_module, preserve=True)
            else:
                self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        for function in self._list_definitions():
            if function.name not in exported_names and function.linkage == binding.Linkage.external:
                function.linkage = "linkonce_odr"  # Dropped if every call is inlined.

    def _generate_machine_code(self) -> None:
        self._link_callees()
        self._is_deferred = False
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)
        self._finalize_final_module()
        for name, environment in self._environments.items():
            self._codegen.set_env(name, environment)


@contextmanager
def defer_code_generation(codegen: Any) -> Iterator[None]:
    """Apply whole-program compilation within the block. The caller holds numba's compiler lock."""
    previous_class, codegen._library_class = codegen._library_class, _DeferredLibrary
    try:
        yield
    finally:
        codegen._library_class = previous_class
