"""Adds lshdb's lazily imported modules, its data files and compiled kernels to a frozen program."""

from pathlib import Path
from typing import Any

from PyInstaller.config import CONF
from PyInstaller.utils import hooks

import lshdb
from lshdb.api.compilation import plan_compilation
from lshdb.kernels.runtime.precompile import list_output_names
from lshdb.kernels.runtime.target import PACKAGE_DIRECTORY, PORTABLE_TARGETS, PRECOMPILED_DIRECTORY

_DEFAULT_CPU = next(
    (name for name in ("x86-64-v3", "armv8-a") if name in PORTABLE_TARGETS), "native"
)


def _compile_kernels(kinds: Any, cpu: Any) -> list[Path]:
    """Return the files to bundle. The build directory may also hold those of earlier builds."""
    hooks.logger.info("Compiling lshdb's kernels for %s", cpu)
    output_directory = Path(CONF["workpath"], "lshdb-kernels")
    lshdb.compile_kernels(kinds, output_directory=output_directory, cpu=cpu)
    tasks, targets = plan_compilation(kinds, cpu)
    return [output_directory / name for each in targets for name in list_output_names(tasks, each)]


def hook(hook_api: Any) -> None:
    for package in "families", "kernels", "kinds":
        hook_api.add_imports(*hooks.collect_submodules(f"lshdb.{package}"))
    # The sources are included because cache keys have their digest.
    excludes = ["**/__pycache__", PRECOMPILED_DIRECTORY.relative_to(PACKAGE_DIRECTORY).as_posix()]
    hook_api.add_datas(hooks.collect_data_files("lshdb", include_py_files=True, excludes=excludes))
    kinds = hooks.get_hook_config(hook_api, "lshdb", "kinds")
    cpu = hooks.get_hook_config(hook_api, "lshdb", "cpu") or _DEFAULT_CPU
    destination = str(PRECOMPILED_DIRECTORY.relative_to(PACKAGE_DIRECTORY.parent))
    hook_api.add_datas([(str(path), destination) for path in _compile_kernels(kinds, cpu)])
