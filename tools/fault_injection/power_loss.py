"""Simulated power loss: a writer's system calls are logged, and replayed without some unsynced."""

import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lmdb

import lshdb
from tools.fault_injection import oracle, workload
from tools.fault_injection.child_process import ChildProcess, TrialReport, load_kernels
from tools.fault_injection.simulated_disk import (
    HEADER,
    LogRecord,
    SimulatedDisk,
    SystemCall,
    read_log,
)
from tools.small_segments import small_segments

_STEP_COUNT, _IMAGES_PER_HISTORY = 40, 250


def _draw_history(names: Sequence[str], seed: int) -> list[workload.Step]:
    return workload.draw_history(random.Random(seed), workload.make_empty_model(names), _STEP_COUNT)


def _run_writer(path: Path, names: Sequence[str], seed: int, sync: bool) -> None:
    """Run a history, in the process that has the logger preloaded."""
    with (
        small_segments(),
        patch("lmdb.open", partial(lmdb.open, sync=sync)),
        open(os.environ["WRITE_LOG"], "ab", buffering=0) as log,
    ):
        workload.create_database(path, names)
        with lshdb.open(path) as db:
            for step in [None, *_draw_history(names, seed)]:
                if step:
                    workload.apply_step(db, step)
                log.write(HEADER.pack(SystemCall.ACKNOWLEDGE, 0, 0, 0))


def _record_writes(directory: Path, names: Sequence[str], seed: int, sync: bool) -> list[LogRecord]:
    """Run a history in a new process, and return its log."""
    library, log, path = directory / "write_log.so", directory / "log", directory / "logged.lsh"
    if not library.exists():
        source = Path(__file__).with_name("write_log.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    log.write_bytes(b"")
    log_environment = {
        "LD_PRELOAD": str(library),
        "WRITE_LOG": str(log),
        "WRITE_LOG_DIRECTORY": str(path),
    }
    command = [sys.executable, "-m", __name__, str(path), str(seed), str(int(sync)), *names]
    subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | log_environment, check=True
    )
    records = list(read_log(log.read_bytes()))
    disk = SimulatedDisk()
    for record in records:
        if record.call != SystemCall.ACKNOWLEDGE:
            disk.apply_record(record)
    actual_files = {file.name: file.read_bytes() for file in path.glob("*.mdb")}
    oracle.require(
        disk.make_image(random.Random(0), 1) == actual_files, "the log misses some writes"
    )
    shutil.rmtree(path)
    return records


def _verify_recovery(path: Path, allowed: list[workload.Model]) -> None:
    """With `{}` allowed, the cut came before the database and its indexes were acknowledged."""
    with small_segments(), lshdb.open(path, create={} in allowed) as db:
        if model := oracle.verify_database(db, allowed):
            step, *_ = workload.draw_history(random.Random(len(str(model))), model, 1)
            workload.apply_step(db, step)
            oracle.require(
                oracle.are_models_equal(oracle.read_model(db), step.model), "a later write failed"
            )


def _draw_cut_points(rng: random.Random, records: Sequence[LogRecord], count: int) -> Counter[int]:
    """Draw the records before which power is lost, favouring syncs, renames and unlinks."""
    weights = [1 if record.call == SystemCall.WRITE else 8 for record in records]
    for record_index, record in enumerate(records[:-1]):
        if record.call in (SystemCall.RENAME, SystemCall.UNLINK):
            weights[record_index + 1] += 40
    return Counter(rng.choices(range(len(records)), weights, k=count))


def run_trial(
    directory: Path, names: Sequence[str], count: int, seed: int, sync: bool = True
) -> TrialReport:
    load_kernels(names)
    rng, report, directory = random.Random(seed), TrialReport(), directory.resolve()
    image = directory / "image.lsh"
    for round_index, first_image in enumerate(range(0, count, _IMAGES_PER_HISTORY)):
        case_names, history_seed = workload.select_cases(names, round_index), rng.getrandbits(30)
        records = _record_writes(directory, case_names, history_seed, sync)
        steps = _draw_history(case_names, history_seed)
        models = [{}, workload.make_empty_model(case_names), *(step.model for step in steps)]
        actions = ["create", *(step.action for step in steps)]
        cuts = _draw_cut_points(rng, records, min(_IMAGES_PER_HISTORY, count - first_image))
        disk, commit_count = SimulatedDisk(), 0
        for record_index, record in enumerate(records):
            for _ in range(cuts[record_index]):
                image.mkdir()
                (image / "writer.lock").touch()
                for name, content in disk.make_image(
                    rng, rng.choice((0, 0.5, 0.5, 0.95, 1))
                ).items():
                    (image / name).write_bytes(content)
                report.counts.update(["images", f"cuts in {actions[commit_count]}"])
                if failure := ChildProcess(
                    partial(_verify_recovery, image, models[commit_count : commit_count + 2])
                ).wait_for_result():
                    report.failures.append(
                        f"history {round_index}, record {record_index}: {failure}"
                    )
                shutil.rmtree(image)
            if record.call == SystemCall.ACKNOWLEDGE:
                commit_count += 1
            else:
                disk.apply_record(record)
    return report


if __name__ == "__main__":
    _run_writer(Path(sys.argv[1]), sys.argv[4:], int(sys.argv[2]), sys.argv[3] == "1")
