"""The machine under a benchmark: its description, disk, memory and processes."""

import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

PROJECT_ROOT = Path(__file__).resolve().parents[3]


def describe_hardware() -> str:
    processor = platform.machine()
    if sys.platform == "linux":
        description = Path("/proc/cpuinfo").read_text()
        if model := re.search(r"^model name\s*: (.*)$", description, re.M):
            processor = model[1]
        processor += " with AVX-512" * ("avx512f" in description)
    return (
        f"{os.cpu_count()} cores of {processor}, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, {platform.python_implementation()} {platform.python_version()}"
    )


def reset_path(scratch: Path, name: str) -> Path:
    """Return `scratch / name`, after removing any directory at that path."""
    path = scratch / name
    if path.exists():
        shutil.rmtree(path)
    return path


def measure_disk_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def run_python(
    *arguments: str | Path, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a new interpreter on this checkout, with `env` added; raise if it fails."""
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=PROJECT_ROOT,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(f"{result.args} exited with {result.returncode}:\n{result.stderr}")
    return result


def measure_peak_heap(action: Callable[[], object]) -> int:
    """Run `action`; return by how many bytes the heap grew at most, sampled every 5 ms.

    Mapped files are left out (Linux only): the system takes their pages back when it needs them.
    Memory that the process freed earlier is reused unseen, so call this in a new process.
    """
    process = psutil.Process()
    finished = threading.Event()

    def get_heap_bytes() -> int:
        memory = process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    before = peak = get_heap_bytes()

    def sample_heap() -> None:
        nonlocal peak
        while not finished.wait(0.005):
            peak = max(peak, get_heap_bytes())

    sampler = threading.Thread(target=sample_heap)
    sampler.start()
    try:
        action()
    finally:
        finished.set()
        sampler.join()
    return max(peak, get_heap_bytes()) - before
