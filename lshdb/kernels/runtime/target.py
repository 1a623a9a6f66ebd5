"""The CPU that kernels are compiled for, and the directories that hold them."""

import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import llvmlite
import numba
import platformdirs
import xxhash
from llvmlite import binding
from numba.core import config
from numba.core.codegen import get_host_cpu_features

#: Stands for the source of the toolchain modules in cache keys (see `cache`). Increment it when a
#: change to them alters the generated code or the file layout.
CACHE_VERSION = 2

PACKAGE_DIRECTORY = Path(sys.modules["lshdb"].__path__[0])
#: The default output of `compile_kernels`. It is searched in every configuration.
PRECOMPILED_DIRECTORY = PACKAGE_DIRECTORY / "kernels" / "precompiled"


class Target(NamedTuple):
    """An LLVM CPU name, and comma-separated features such as "+avx2,-avx512f"."""

    cpu_name: str
    features: str


def _list_portable_targets() -> dict[str, Target]:
    """Return the portable CPU levels of this architecture, from oldest to newest."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return {"armv8-a": Target("generic", "")}
    added_features = {
        "x86-64": "+sse2",
        "x86-64-v2": "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3",
        "x86-64-v3": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave",
        "x86-64-v4": "+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl",
    }
    features = list(added_features.values())
    return {
        name: Target(name, ",".join(features[: index + 1]))
        for index, name in enumerate(added_features)
        if platform.machine().lower() in ("x86_64", "amd64")
    }


PORTABLE_TARGETS = _list_portable_targets()
#: What numba's code generator emits in this process: by default, code for this very CPU model.
NATIVE_TARGET = Target(
    config.CPU_NAME or binding.get_host_cpu_name(),
    get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES,
)


def list_output_directories() -> Iterator[Path]:
    """Yield the directories in which a kernel compiled on demand is saved, by preference."""
    if directory := os.environ.get("LSHDB_CACHE_DIR"):
        yield Path(directory)
        return
    if not hasattr(sys, "frozen"):  # A frozen program's directory is signed, or temporary.
        yield PACKAGE_DIRECTORY / "kernels" / "__pycache__"
    yield platformdirs.user_cache_path("lshdb", appauthor=False)


def list_search_directories() -> Iterator[Path]:
    yield PRECOMPILED_DIRECTORY
    yield from list_output_directories()


def compute_target_digest(target: Target) -> str:
    """Hash `target` and the versions of everything else that machine code must match."""
    toolchain = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
    options = int(config.OPT), config.BOUNDSCHECK
    library = sys.modules["lshdb"].__version__, CACHE_VERSION
    key = target, sys.platform, toolchain, options, library
    return xxhash.xxh3_64_hexdigest(repr(key).encode())


def get_marker_name(target: Target) -> str:
    """Return the name of the empty file that says that a directory has kernels for `target`."""
    return f"{target.cpu_name}-{compute_target_digest(target)}.target"


def select_target() -> Target:
    """Return the best target that `compile_kernels` has covered and this CPU can run."""
    if config.CPU_NAME:
        return NATIVE_TARGET
    supported_features = {"", *NATIVE_TARGET.features.split(",")}
    for target in NATIVE_TARGET, *reversed(PORTABLE_TARGETS.values()):
        if supported_features.issuperset(target.features.split(",")) and any(
            os.path.exists(directory / get_marker_name(target))
            for directory in list_search_directories()
        ):
            return target
    return NATIVE_TARGET


#: Some arrays are laid out according to the features, so all kernels of a process share a target.
TARGET = select_target()
TARGET_FEATURES = TARGET.features.split(",")
