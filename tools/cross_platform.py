"""Run tests on Windows and ARM builds of Python, from Linux x86-64.

    python -m tools.cross_platform windows --work-directory DIRECTORY
    python -m tools.cross_platform arm --work-directory DIRECTORY

It needs micromamba and pip, and Debian's `wine wine64` or `qemu-user libc6-arm64-cross`. The first
run installs an interpreter and the dependencies in the work directory, which also keeps the
compiled kernels. Other arguments go to pytest; test paths replace the default ones.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).resolve().parents[1]
_PYTHON_VERSION = (_ROOT / ".python-version").read_text().strip()
# pip evaluates environment markers for the host, so the Windows-only dependencies are listed.
_TEST_PACKAGES = (
    "pytest",
    "pytest-timeout",
    "hypothesis",
    "psutil",
    "regex",
    "pandas",
    "colorama",
    "tzdata",
)


class _Target(NamedTuple):
    conda_platform: str
    wheel_platforms: tuple[str, ...]
    tests: tuple[str, ...]


_TARGETS = {
    "windows": _Target(
        "win-64",
        ("win_amd64",),
        (
            "tests/storage",
            "tests/maintenance",
            "tests/api/test_transactions.py",
            "tests/api/test_explicit_transactions.py",
        ),
    ),
    # Compiling is about ten times slower under emulation. So this covers each kind only once.
    "arm": _Target(
        "linux-aarch64",
        ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64"),
        ("tests/storage/test_portability.py",),
    ),
}


def _install(target: _Target, directory: Path) -> None:
    if not (directory / "python").exists():
        options = ["--yes", "--channel", "conda-forge", "--platform", target.conda_platform]
        package = f"python={_PYTHON_VERSION}"
        command = ["micromamba", "create", *options, "--prefix", str(directory / "python"), package]
        subprocess.run(command, check=True)
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *_TEST_PACKAGES]
    installed_list = directory / "requirements.txt"
    if not installed_list.exists() or installed_list.read_text().splitlines() != requirements:
        shutil.rmtree(directory / "packages", ignore_errors=True)
        options = [f"--platform={platform}" for platform in target.wheel_platforms]
        options += ["--only-binary=:all:", f"--python-version={_PYTHON_VERSION}", "--no-compile"]
        options += ["--quiet", f"--target={directory / 'packages'}"]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, *requirements], check=True
        )
        installed_list.write_text("\n".join(requirements))


def _to_wine_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def _prepare_wine(directory: Path) -> tuple[list[str], dict[str, str]]:
    """Return the command that starts Python, and its environment variables."""
    variables = {
        "WINEPREFIX": str(directory / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree=;mshtml=;ucrtbase=n,b",
        "WINEPATH": _to_wine_path(directory / "python" / "Library" / "bin"),
        "PYTHONPATH": ";".join(map(_to_wine_path, (_ROOT, directory / "packages"))),
        "LSHDB_CACHE_DIR": _to_wine_path(directory / "kernels"),
    }
    if not (directory / "prefix").exists():
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=os.environ | variables, check=True)
    # Wine 8 lacks a function that this optional module of the standard library calls.
    (directory / "python" / "DLLs" / "_wmi.pyd").unlink(missing_ok=True)
    return ["wine", str(directory / "python" / "python.exe")], variables


def _prepare_qemu(directory: Path) -> tuple[list[str], dict[str, str]]:
    """Return the command that starts Python, and its environment variables."""
    variables = {
        "PYTHONPATH": f"{_ROOT}:{directory / 'packages'}",
        "LSHDB_CACHE_DIR": str(directory / "kernels"),
    }
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    # OpenBLAS would not recognise the name of an x86 core.
    emulator += ["-U", "OPENBLAS_CORETYPE"]
    return [*emulator, str(directory / "python" / "bin" / "python")], variables


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tools.cross_platform",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("target", choices=_TARGETS)
    parser.add_argument("--work-directory", type=Path, required=True)
    options, pytest_arguments = parser.parse_known_args()
    target, directory = _TARGETS[options.target], options.work_directory.resolve() / options.target
    directory.mkdir(parents=True, exist_ok=True)
    _install(target, directory)
    python, variables = (_prepare_wine if options.target == "windows" else _prepare_qemu)(directory)
    command = [*python, "-m", "pytest", "--timeout=3600", "-p", "no:cacheprovider"]
    # This plugin parses every module outside site-packages, which takes minutes under emulation.
    command += ["-p", "no:hypothesispytest"]
    # Under Wine 8, Python does not start if its standard streams are regular files.
    with subprocess.Popen(
        [*command, "-o", f"testpaths={' '.join(target.tests)}", *pytest_arguments],
        cwd=_ROOT,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
    ) as process:
        assert process.stdout
        while chunk := process.stdout.read(4096):
            os.write(sys.stdout.fileno(), chunk)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main())
