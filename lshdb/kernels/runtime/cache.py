"""The on-disk cache of compiled kernels.

A file holds one kernel. Its name has a digest of everything that determines the machine code, and
of no path, so a file is valid in any directory and a stale one is never opened. Its checksum is
verified before the content reaches pickle or LLVM, where damage would crash the process.
"""

import functools
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from llvmlite import binding
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys

from lshdb.kernels.runtime.signatures import Specialization, encode_signature
from lshdb.kernels.runtime.target import (
    NATIVE_TARGET,
    PACKAGE_DIRECTORY,
    TARGET,
    Target,
    compute_target_digest,
    list_output_directories,
    list_search_directories,
)

#: If this environment variable is not empty, a kernel that is not in the cache raises an error.
FORBID_VARIABLE = "LSHDB_FORBID_COMPILE"
# These, and what they import, are represented in cache keys by `CACHE_VERSION`.
_TOOLCHAIN_MODULES = {f"{__package__}.compiler", f"{__package__}.target"}

_IMPORT_PATTERN = re.compile(
    r"^ *(?:from (lshdb[\w.]*) import (\([^)]*|.*)|import (lshdb[\w.]*))", re.MULTILINE
)
_CHECKSUM_BYTES = 16

_logger = logging.getLogger("lshdb")


def _get_source_path(module_name: str) -> Path:
    return PACKAGE_DIRECTORY.parent.joinpath(*module_name.split(".")).with_suffix(".py")


def _find_source(module_name: str) -> Path | None:
    """Return the source file of an lshdb module, or None for a package or any other name."""
    path = _get_source_path(module_name)
    return path if path.is_file() else None


def _list_imported_names(source: str) -> Iterator[str]:
    for module_name, names, plain_import in _IMPORT_PATTERN.findall(source):
        yield module_name or plain_import
        if module_name and not _find_source(module_name):  # The names may be submodules.
            yield from (f"{module_name}.{name}" for name in re.findall(r"\w+", names))


@functools.cache
def _scan_source(path: Path) -> tuple[bytes, list[Path]]:
    """Return the digest of a source file and the lshdb source files that it imports."""
    source = path.read_text("utf-8")
    module_names = set(_list_imported_names(source)) - _TOOLCHAIN_MODULES
    imported_paths = list(filter(None, map(_find_source, module_names)))
    return xxhash.xxh3_128_digest(source.encode()), imported_paths


@functools.cache
def compute_source_fingerprint(path: Path) -> bytes:
    """Hash a source file and every lshdb module that it imports, directly or transitively."""
    digests: dict[Path, bytes] = {}
    pending_paths = [path]
    while pending_paths:
        if (path := pending_paths.pop()) not in digests:
            digests[path], imported_paths = _scan_source(path)
            pending_paths += imported_paths
    return xxhash.xxh3_128_digest(b"".join(sorted(digests.values())))


def _get_file_name(
    specialization: Specialization, source_fingerprint: bytes, *targets: Target
) -> str:
    key = specialization, source_fingerprint, list(map(compute_target_digest, targets))
    return f"{specialization.name}-{xxhash.xxh3_128_hexdigest(repr(key).encode())}.kernel"


def _list_file_names(specialization: Specialization, source_fingerprint: bytes) -> list[str]:
    """Return the names of the files that this process can run. It saves under the last one.

    A process that has selected a portable target still generates native code for what is missing.
    That code has the portable target's array layouts, so its name includes both targets.
    """
    target_lists = [(TARGET,)] if TARGET == NATIVE_TARGET else [(TARGET,), (TARGET, NATIVE_TARGET)]
    return [_get_file_name(specialization, source_fingerprint, *each) for each in target_lists]


def _compute_module_fingerprint(specialization: Specialization) -> bytes:
    return compute_source_fingerprint(_get_source_path(specialization.module_name))


def _compute_checksum(file_name: str, payload: bytes) -> bytes:
    # The name is included so that a valid file under another kernel's name is rejected.
    return xxhash.xxh3_128_digest(file_name.encode() + payload)


def _read_payload(path: Path) -> bytes | None:
    """Return the content of a cache file, or None if it is missing, unreadable or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return payload if checksum == _compute_checksum(path.name, payload) else None


def _write_payload(path: Path, payload: bytes) -> None:
    """Replace a cache file atomically. The checksum makes an fsync unnecessary."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{os.urandom(8).hex()}.tmp")
    try:
        temporary_path.write_bytes(_compute_checksum(path.name, payload) + payload)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _list_paths(file_names: Iterable[str]) -> Iterator[Path]:
    return (directory / name for name in file_names for directory in list_search_directories())


def is_cached(specialization: Specialization) -> bool:
    """Return whether this process would find a file. The kernel's module is not imported."""
    file_names = _list_file_names(specialization, _compute_module_fingerprint(specialization))
    return any(map(os.path.exists, _list_paths(file_names)))


def get_cache_file_name(specialization: Specialization, target: Target) -> str:
    return _get_file_name(specialization, _compute_module_fingerprint(specialization), target)


def copy_cache_file(specialization: Specialization, target: Target, directory: Path) -> bool:
    """Ensure that `directory` has a valid file; return False if no directory has one to copy."""
    file_name = get_cache_file_name(specialization, target)
    if _read_payload(directory / file_name):
        return True
    if payload := next(filter(None, map(_read_payload, _list_paths([file_name]))), None):
        _write_payload(directory / file_name, payload)
    return payload is not None


def read_signature(path: Path) -> str | None:
    """Return the encoded signature in a cache file, or None if the file is damaged."""
    payload = _read_payload(path)
    return payload.partition(b"\n")[0].decode(errors="replace") if payload else None


@functools.cache
def _log_compilation_once() -> None:
    _logger.info("compiling kernels for this machine; later runs reuse them")


@functools.cache
def _log_save_failure_once() -> None:
    _logger.warning(
        "cannot save compiled kernels in %s, so every process compiles them again; "
        "set LSHDB_CACHE_DIR to a writable directory, or run `lshdb compile` when installing",
        " or ".join(map(str, list_output_directories())),
    )


@functools.cache
def _log_missing_source_once() -> None:
    _logger.warning(
        "lshdb's .py files are not in %s, so kernels cannot be cached and every process compiles "
        "them again; install the sources too",
        PACKAGE_DIRECTORY,
    )


def _serialize(result: Any) -> bytes:
    """Pickle a compiled kernel, without what only a compiled caller or a debugger would read."""
    (name, code_format, (object_code, _)), *fields, environments = result._reduce()
    # numba parses this bitcode at each load, to list the symbols. Only the entry point is needed.
    entry_point = result.fndesc.llvm_cpython_wrapper_name
    bitcode = binding.parse_assembly(f'define void @"{entry_point}"() {{ ret void }}').as_bitcode()
    # Unpickling the environment of one of numba's own functions would import its module.
    environments = [each for each in environments if each.globals["__name__"].startswith("lshdb")]
    library = name, code_format, (object_code, bitcode)
    payload: bytes = serialize.dumps((library, *fields, environments))
    return payload


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """Replaces numba's cache, which tracks one source file and has no checksum.

    `on_miss` is called with the signature before each compilation, and may raise to prevent it.
    """

    def __init__(self, function: Callable[..., Any], on_miss: Callable[[Any], None]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}".removeprefix("lshdb.kernels.")
        self._on_miss = on_miss
        # Hashed at import: the files may be replaced by an upgrade while the process runs.
        source_path = Path(function.__globals__["__file__"]).with_suffix(".py")
        # Without its source, nothing shows that a cache file is current, so none is used.
        self._source_fingerprint = source_path.exists() and compute_source_fingerprint(source_path)

    def _list_file_names(self, signature: Any) -> list[str]:
        specialization = Specialization(self._name, encode_signature(signature))
        fingerprint = self._source_fingerprint
        return _list_file_names(specialization, fingerprint) if fingerprint else []

    def load_overload(self, signature: Any, context: Any) -> Any:
        for path in _list_paths(self._list_file_names(signature)):
            if payload := _read_payload(path):
                # numba's cache calls `context.refresh()`, which imports the whole compiler and
                # doubles the start-up time. Compiled code needs only the runtime.
                rtsys.initialize(context)
                return CompileResult._rebuild(context, *pickle.loads(payload.partition(b"\n")[2]))
        self._on_miss(signature)
        _log_compilation_once()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            _logger.warning(
                "kernel %s embeds an address of this process, so it cannot be cached; the usual "
                "causes are NUMBA_OPT=0, a large global array and a ctypes pointer",
                self._name,
            )
            return
        if not self._source_fingerprint:
            _log_missing_source_once()
            return
        file_name = self._list_file_names(signature)[-1]
        payload = encode_signature(signature).encode() + b"\n" + _serialize(result)
        for directory in list_output_directories():
            with suppress(OSError):
                _write_payload(directory / file_name, payload)
                return
        _log_save_failure_once()
