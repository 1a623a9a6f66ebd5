"""What `lshdb dedupe --scheduler` moves, on a cluster of processes on loopback."""

import contextlib
import filecmp
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from distributed import Client, get_task_stream
from distributed.comm import tcp

from tools.benchmarks.harness import format_seconds, time_best_of
from tools.benchmarks.harness.machine import PROJECT_ROOT
from tools.benchmarks.scale.commands import run_command

# The tasks whose results are sent to other workers.
_SHUFFLED_TASKS = {
    "postings": ("list_postings",),
    "members of shared buckets": ("request_buckets",),
    "values, to link": ("send_values",),
    "links and clusters": ("find_links", "merge_components"),
    "values, to decide": ("send_items",),
    "removals": ("select_duplicates",),
}


@contextlib.contextmanager
def start_loopback_cluster(scratch: Path, workers: int) -> Iterator[Any]:
    """Yield a client of a cluster of local processes. Workers that die are not restarted."""
    file = scratch / "scheduler.json"
    shared = ["--scheduler-file", str(file), "--host", "127.0.0.1", "--no-dashboard"]
    shared += ["--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", "--nthreads", "1", "--no-nanny"]
    env = os.environ | {"DASK_LOGGING__DISTRIBUTED": "error", "TMPDIR": str(scratch)}
    with contextlib.ExitStack() as stack:
        processes = []
        for arguments in ["scheduler", "--port", "0"], *[worker] * workers:
            command = [sys.executable, "-m", "dask", *arguments, *shared]
            processes.append(subprocess.Popen(command, cwd=PROJECT_ROOT, env=env))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)

        def wait_until(is_ready: Callable[[], bool]) -> None:
            while not is_ready():  # Dask's own waits would not notice a process that failed.
                if any(process.poll() is not None for process in processes):
                    raise RuntimeError("the cluster did not start")
                time.sleep(0.1)

        wait_until(file.exists)
        client = stack.enter_context(Client(scheduler_file=str(file), set_as_default=False))
        wait_until(lambda: len(client.nthreads()) == workers)
        yield client


@contextlib.contextmanager
def record_frames() -> Iterator[list[bytes]]:
    """Yield a list that collects the frames that Dask sends or receives in this process."""
    recorded: list[bytes] = []
    to_frames, from_frames = tcp.to_frames, tcp.from_frames

    async def record_sent(*arguments: Any, **options: Any) -> Any:
        frames = await to_frames(*arguments, **options)
        recorded.extend(map(bytes, frames))
        return frames

    async def record_received(frames: Any, **options: Any) -> Any:
        recorded.extend(map(bytes, frames))
        return await from_frames(frames, **options)

    with patch.multiple(tcp, to_frames=record_sent, from_frames=record_received):
        yield recorded


def _run_dedupe(source: Path, output: Path, *options: str) -> dict[str, int]:
    output.unlink(missing_ok=True)
    stdout = run_command("dedupe", source, "-o", output, "--json", *options)
    counts: dict[str, int] = json.loads(stdout)
    return counts


def _measure_result_bytes(client: Any, action: Callable[[], object]) -> Counter[str]:
    """Return the total size of the results of each task function."""
    with get_task_stream(client) as stream:
        action()
    sizes: Counter[str] = Counter()
    for task in stream.data:
        if isinstance(task["key"], tuple):
            sizes[task["key"][0].partition("-")[0]] += task["nbytes"]
    return sizes


def compare_with_local_run(client: Any, source: Path, scratch: Path, repeat: int) -> dict[str, str]:
    """Deduplicate a file locally and on the cluster; raise if the outputs differ."""
    outputs = scratch / "local.jsonl", scratch / "cluster.jsonl"
    run_locally = partial(_run_dedupe, source, outputs[0])
    run_on_cluster = partial(
        _run_dedupe, source, outputs[1], "--scheduler", client.scheduler.address
    )
    counts, sizes = run_locally(), _measure_result_bytes(client, run_on_cluster)
    with record_frames() as frames:
        run_on_cluster()
    if not filecmp.cmp(*outputs, shallow=False):
        raise RuntimeError(f"the cluster kept other records of {source} than one machine")
    shuffled = {step: sum(sizes[task] for task in tasks) for step, tasks in _SHUFFLED_TASKS.items()}
    totals = {
        "input": source.stat().st_size,
        **shuffled,
        "**shuffled in all**": sum(shuffled.values()),
        "through the client": sum(map(len, frames)),
    }
    return {
        "records": f"{counts['records']:,}",
        "removed": f"{counts['removed']:,}",
        **{name: f"{size / counts['records']:,.1f} B" for name, size in totals.items()},
        "time on one machine": format_seconds(time_best_of(repeat, run_locally)[0]),
        "time on the cluster": format_seconds(time_best_of(repeat, run_on_cluster)[0]),
    }
