"""Time a first insert and query on an empty cache, `lshdb compile`, and start-up after it.

Each time runs from the start of a new process to its first answer. The package is copied first, so
no existing cache is used. The stage "frozen" needs PyInstaller; see tools/check_frozen.py.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import lshdb
from tools.benchmarks.harness import (
    Targets,
    add_choices,
    format_seconds,
    print_heading,
    print_table,
    reset_path,
)
from tools.check_frozen import EXECUTABLE_NAME, build_program

DATA_SETS = ("text", "set", "weighted", "cosine", "euclidean", "hamming")

PROGRAM = """
import sys, time
import lshdb

path, kind = sys.argv[1:]
options, value = {
    "text": ({}, "the quick brown fox jumps over the lazy dog"),
    "set": ({}, ["quick", "brown", "fox"]),
    "weighted": ({}, {"quick": 2, "brown": 0.5}),
    "hamming": ({"bits": 64}, b"12345678"),
}.get(kind, ({"dim": 96}, [float(index) for index in range(96)]))
with lshdb.open(path, create=True) as db:
    index = db.create_index("items", kind, **options)
    index.insert(1, value)
    assert index.query(value)[0].id == 1
    print(time.time())
"""
STAGES = ("empty-cache", "compile", "start-up", "frozen")

type Command = list[str | Path]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--stages", STAGES)
    parser.add_argument("--cpu", default="x86-64-v3", help="the level to compile for")
    parser.add_argument(
        "--keep", type=Path, help="keep the kernels and the frozen program here, for a later run"
    )


def time_first_answer(command: Command, kind: str, scratch: Path, **variables: str) -> float:
    arguments = [*command, reset_path(scratch, "first.lsh"), kind]
    start_time = time.time()
    output = subprocess.check_output(arguments, cwd=scratch, env=os.environ | variables)
    return float(output) - start_time


def time_start_up(command: Command, args: argparse.Namespace) -> list[float]:
    # The null device is not a directory, so the process can neither read nor save kernels there.
    variables = {"LSHDB_CACHE_DIR": os.devnull, "LSHDB_FORBID_COMPILE": "1"}
    return [
        min(time_first_answer(command, kind, args.scratch, **variables) for _ in range(args.repeat))
        for kind in args.names
    ]


def run_compile_command(args: argparse.Namespace, output_directory: Path) -> Any:
    options: Command = ["--json", "--cpu", args.cpu, "--output", output_directory]
    command = [sys.executable, "-m", "lshdb", "compile", *options]
    return json.loads(subprocess.check_output(command, cwd=args.scratch))


def run(args: argparse.Namespace) -> None:
    package = args.scratch / "lshdb"
    ignore = shutil.ignore_patterns("__pycache__", "precompiled")
    shutil.copytree(Path(lshdb.__file__).parent, package, ignore=ignore)
    compileall.compile_dir(package, quiet=1)
    kept_directory = (args.keep or args.scratch).absolute()
    kernel_directory = kept_directory / "kernels"
    os.environ["LSHDB_CACHE_DIR"] = str(kernel_directory)
    python: Command = [sys.executable, "-c", PROGRAM]
    targets, columns = Targets(), {}

    if "empty-cache" in args.stages:
        columns["empty cache"] = [
            time_first_answer(python, kind, args.scratch, LSHDB_CACHE_DIR=str(args.scratch / kind))
            for kind in args.names
        ]
    if "compile" in args.stages:
        result = run_compile_command(args, reset_path(kept_directory, "kernels"))
        duration = format_seconds(result["seconds"])
        print(f"\n`lshdb compile` compiles {result['kernels']} kernels in {duration}.")
        targets.check_at_most("lshdb compile", result["seconds"], 60, " s")
    if "start-up" in args.stages:
        run_compile_command(args, package / "kernels" / "precompiled")
        columns["after `lshdb compile`"] = time_start_up(python, args)
    if "frozen" in args.stages:
        if not (bundle := kept_directory / "frozen").exists():
            build_program(PROGRAM, bundle)
        columns["frozen"] = time_start_up([bundle / EXECUTABLE_NAME], args)

    for title, times in columns.items():
        for kind, seconds in zip(args.names, times, strict=True):
            limit = 5 if title == "empty cache" else 0.6
            targets.check_at_most(f"{kind}, {title}", seconds, limit, " s")
    print_heading("From process start to the first answer")
    cells = (map(format_seconds, times) for times in columns.values())
    print_table(["kind", *columns], zip(args.names, *cells, strict=True))
    print_heading("Targets")
    targets.print_results()
