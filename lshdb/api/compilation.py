"""Compiling kernels ahead of their first use."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lshdb import kernels
from lshdb.common.spec import KINDS
from lshdb.errors import InvalidValueError, StorageError
from lshdb.kinds.batches import encode_values
from lshdb.state.definition import IndexDefinition

if TYPE_CHECKING:
    from lshdb.kernels.runtime.signatures import Specialization
    from lshdb.kernels.runtime.target import Target


def _parse_names(parameter: str, value: Any, choices: Iterable[str]) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or any(name not in list(choices) for name in names):
        raise InvalidValueError(
            f"{parameter} must be one or more of {', '.join(choices)}, not {value!r}"
        )
    return list(dict.fromkeys(names))


def _create_output_directory(candidates: Iterable[Path]) -> Path:
    """Return the first of `candidates` that is writable, creating it if necessary."""
    failures = []
    for directory in candidates:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            failures.append(f"{directory} ({error.strerror})")
        else:
            return directory.absolute()
    raise StorageError(
        f"cannot write compiled kernels to {' or '.join(failures)}; choose another output directory"
    )


def plan_compilation(kinds: Any, cpu: Any) -> tuple[list[Specialization], list[Target]]:
    """Validate the arguments of `compile_kernels`; return what to compile, and for which CPUs."""
    from lshdb.kernels.runtime.target import NATIVE_TARGET, PORTABLE_TARGETS

    targets = {"native": NATIVE_TARGET, **PORTABLE_TARGETS}
    cpu_names = _parse_names("cpu", cpu, targets)
    kind_names = _parse_names("kinds", KINDS if kinds is None else kinds, KINDS)
    return kernels.catalog.list_specializations(kind_names), [targets[name] for name in cpu_names]


def compile_kernels(
    kinds: str | Iterable[str] | None = None,
    *,
    output_directory: str | os.PathLike[str] | None = None,
    cpu: str | Iterable[str] = "native",
    progress: Callable[[int, int], object] | None = None,
) -> Path:
    """Compile the kernels of `kinds`, or all of them, on all cores; return their directory.

    Afterwards no call on an index of these kinds compiles. `cpu` is "native", or one or more
    portable levels such as "x86-64-v3". `output_directory` defaults to `LSHDB_CACHE_DIR`, or else
    to a directory inside the package; a process finds any other through `LSHDB_CACHE_DIR`.
    `progress` is called with the finished and the total number of kernels.
    """
    from lshdb.kernels.runtime import precompile, target

    tasks, targets = plan_compilation(kinds, cpu)
    if hasattr(sys, "frozen"):
        raise InvalidValueError(
            "a frozen program cannot start compiler processes; its build compiles the kernels, "
            "and Index.warm_up compiles any that are missing"
        )
    if output_directory is not None:
        candidates = [Path(output_directory)]
    else:
        candidates = list(target.list_output_directories())
        if not os.environ.get("LSHDB_CACHE_DIR"):
            candidates.insert(0, target.PRECOMPILED_DIRECTORY)
    directory = _create_output_directory(candidates)
    completions = chain.from_iterable(
        precompile.precompile(tasks, cpu_target, directory) for cpu_target in targets
    )
    for finished_count, _ in enumerate(completions, 1):
        if progress:
            progress(finished_count, len(tasks) * len(targets))
    return directory


def prepare_transaction(kind: str, family: str | None, *, writes_only: bool = True) -> None:
    """Compile what a command needs inside `db.transaction()`, before it takes the writer lock."""
    kernels.catalog.compile_missing(kind, family, writes_only=writes_only)


def warm_up_index(definition: IndexDefinition, value: Any) -> None:
    """Compile the missing kernels of an index. Unless `value` is None, also load all of them."""
    if value is None:
        kernels.catalog.compile_missing(definition.spec.kind)
        return
    encode_values(definition.algorithm.kind, [value])
    for specialization in kernels.catalog.list_specializations([definition.spec.kind]):
        specialization.load()
