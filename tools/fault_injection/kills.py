"""Killing a writer at random points, and verifying that the database is at a complete commit."""

import random
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import lshdb
from lshdb.storage.block_store import BlockStore
from lshdb.storage.block_writer import BlockWriter
from lshdb.write import mutations
from lshdb.write.segment_merger import SegmentMerger
from tools.fault_injection import oracle, workload
from tools.fault_injection.child_process import (
    CAN_FORK,
    CONTEXT,
    KILLED,
    ChildProcess,
    TrialReport,
    load_kernels,
    receive_message,
)
from tools.small_segments import small_segments

_KILLS_PER_DATABASE, _STEP_COUNT = 25, 8
#: The functions that the report counts kills in.
_PHASES = {
    "a write buffer flush": (mutations, "flush_buffer"),
    "a merge": (SegmentMerger, "run"),
    "an LMDB commit": (BlockStore, "commit_blocks"),
    "a move to a larger file": (BlockWriter, "_commit_to_larger_file"),
}


def _track_calls(function: Callable[..., Any], call_depths: Any, phase: int) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        call_depths[phase] += 1
        try:
            return function(*arguments, **options)
        finally:
            call_depths[phase] -= 1

    return call


def _run_writer(path: Path, steps: Sequence[workload.Step], pipe: Any, call_depths: Any) -> None:
    """Acknowledge the open and each commit on `pipe`, then wait to be killed."""
    if not CAN_FORK:
        load_kernels(list(steps[0].model))
    for phase, (owner, name) in enumerate(_PHASES.values()):
        setattr(owner, name, _track_calls(getattr(owner, name), call_depths, phase))
    with small_segments(), lshdb.open(path) as db:
        pipe.send_bytes(b".")
        for step in steps:
            workload.apply_step(db, step)
            pipe.send_bytes(b".")
        threading.Event().wait()


def _wait_for_acknowledgement(pipe: Any, child: ChildProcess) -> None:
    if not receive_message(pipe):
        child.kill()
        raise oracle.MismatchError(f"the writer hung or exited: {child.wait_for_result()}")


class _Killer:
    def __init__(self, rng: random.Random, report: TrialReport) -> None:
        self._rng, self._report = rng, report
        self._action_seconds: defaultdict[str, float] = defaultdict(lambda: 0.003)

    def kill_writer(self, path: Path, model: workload.Model) -> list[workload.Model]:
        """Kill a writer during a history; return the models that the database may now equal."""
        steps = workload.draw_history(self._rng, model, _STEP_COUNT)
        pipe, child_pipe = CONTEXT.Pipe(duplex=False)
        call_depths = CONTEXT.RawArray("b", len(_PHASES))
        with child_pipe:
            child = ChildProcess(partial(_run_writer, path, steps, child_pipe, call_depths))
        with pipe:
            _wait_for_acknowledgement(pipe, child)
            commit_count = self._rng.randrange(_STEP_COUNT // 2)
            for step in steps[:commit_count]:
                start_time = time.perf_counter()
                _wait_for_acknowledgement(pipe, child)
                self._action_seconds[step.action] = min(0.1, time.perf_counter() - start_time)
            time.sleep(self._rng.random() * self._action_seconds[steps[commit_count].action])
            child.kill()
            oracle.require((result := child.wait_for_result()) == KILLED, f"the writer {result}")
            with suppress(OSError):  # The kill may have truncated a message.
                while receive_message(pipe):
                    commit_count += 1
        if commit_count < _STEP_COUNT:
            step, counts = steps[commit_count], self._report.counts
            counts.update(["kills", f"kills in {step.action}"])
            phases = [phase for phase, depth in zip(_PHASES, call_depths, strict=True) if depth]
            counts.update(f"kills inside {phase}" for phase in phases)
            names = {edit.name for edit in step.edits} or model.keys()
            counts.update(f"kills while writing to {name}" for name in names)
        return [model, *(step.model for step in steps)][commit_count : commit_count + 2]


def run_trial(directory: Path, names: Sequence[str], count: int, seed: int) -> TrialReport:
    load_kernels(names)
    rng, report = random.Random(seed), TrialReport()
    killer = _Killer(rng, report)
    round_index = 0
    with small_segments():
        while report.counts["kills"] < count and not report.failures:
            path = directory / f"{round_index}.lsh"
            model = workload.create_database(path, workload.select_cases(names, round_index))
            try:
                for _ in range(min(_KILLS_PER_DATABASE, count - report.counts["kills"])):
                    # While another process has the file open, LMDB does not reset its locks.
                    with lshdb.open(path) if rng.random() < 0.5 else nullcontext() as open_db:
                        allowed_models = killer.kill_writer(path, model)
                        if open_db and rng.random() < 0.5:
                            with open_db.transaction():  # The open handle can still write.
                                model = oracle.verify_database(open_db, allowed_models)
                            continue
                        with lshdb.open(path) as db:
                            model = oracle.verify_database(db, allowed_models)
            except (oracle.MismatchError, lshdb.Error) as error:
                report.failures.append(f"{path}: {error}")
            else:
                shutil.rmtree(path)
            round_index += 1
    return report
