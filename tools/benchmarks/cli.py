"""Time the `lshdb` command as a whole process.

measures:
  dedupe       `lshdb dedupe FILE -o OUT --removed FILE` against the sum of start-up (a process
               that deduplicates 1,000 records through the library), parsing the file with msgspec,
               and insert_many plus duplicates with the kernels loaded
  formats      `lshdb add` and `lshdb dedupe` on the first data set in each input format, whole (a
               directory has 10,000 files) and truncated to 100 records
  export       `lshdb export` of --vectors random vectors in each format, and `lshdb add` of it
  hot-buckets  `lshdb dedupe --db` and `--against`, where the input and the database both consist
               of copies of one template, at two sizes
  load         the heap of `lshdb add` on --texts generated texts, in one commit and in steps
  first        the README's first command, with an empty kernel cache and then again
"""

import argparse
import csv
import functools
import gzip
import itertools
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil

import lshdb
from tools.benchmarks.dedupe import HOT_BUCKET_CASES, make_hot_corpus
from tools.benchmarks.harness import (
    Targets,
    add_choices,
    find_data_file,
    format_bytes,
    format_seconds,
    measure_disk_bytes,
    print_heading,
    print_table,
    reset_path,
    run_python,
    time_best_of,
    time_call,
)
from tools.benchmarks.harness.machine import PROJECT_ROOT

DATA_SETS = ("gcide", "linux", "help-zh", "debian-depends")

_START_UP_RECORDS = 1000
_START_UP = """
import sys, msgspec, lshdb
records = [msgspec.json.decode(line) for line in open(sys.argv[1], "rb")]
kind, field = ("text", "text") if "text" in records[0] else ("set", "tokens")
with lshdb.open(sys.argv[2], create=True) as db:
    index = db.create_index("main", kind)
    index.insert_many([r["id"] for r in records], [r[field][:100] for r in records])
    list(index.duplicates())
"""
_WORDS_IN_TEXT = 30
_VECTOR_DIM = 100
_SMALL_RECORD_COUNT = 100
_DIRECTORY_FILE_COUNT = 10_000
_HOT_BUCKET_SIZE = 200_000
_FORMATS = ("jsonl", "jsonl.gz", "json", "csv", "tsv", "txt", "parquet", "npy", "directory")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(
        parser, "--measures", ["dedupe", "formats", "export", "hot-buckets", "load", "first"]
    )
    add_choices(parser, "--formats", _FORMATS)
    parser.add_argument("--vectors", type=int, default=1_000_000, help="the size of the export")
    parser.add_argument("--texts", type=int, default=10_000_000, help="the size of the load")


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    if "dedupe" in args.measures:
        print_heading("lshdb dedupe")
        print_table(
            ["data", "file", "removed", "start-up", "parsing", "library", "lshdb dedupe"],
            [_time_dedupe(args, name, targets) for name in args.names],
        )
    if "formats" in args.measures:
        print_heading(f"Input formats, {args.names[0]}")
        print_table(
            [
                "format",
                "file",
                "add",
                "dedupe",
                f"add {_SMALL_RECORD_COUNT}",
                f"dedupe {_SMALL_RECORD_COUNT}",
            ],
            _time_formats(args),
        )
    if "export" in args.measures:
        print_heading(f"Export of {args.vectors:,} vectors of {_VECTOR_DIM} dimensions")
        print_table(["format", "file", "export", "add"], _time_export(args))
    if "hot-buckets" in args.measures:
        print_heading("Hot buckets")
        sizes = [(args.limit or _HOT_BUCKET_SIZE) // 10, args.limit or _HOT_BUCKET_SIZE]
        print_table(
            ["input", "option", *(f"{size:,} records" for size in sizes), "kept"],
            [
                row
                for pattern in HOT_BUCKET_CASES
                for row in _time_hot_bucket(args, pattern, sizes, targets)
            ],
        )
    if "first" in args.measures:
        print_heading("The first run")
        print_table(["first", "second"], [_time_first_run(args, targets)])
    if "load" in args.measures:
        print_heading(f"lshdb add, {args.texts:,} texts of {_WORDS_IN_TEXT} words")
        print_table(["commits", "time", "peak heap", "database"], _measure_load(args, targets))
    targets.print_results()


def find_dropped_ids(database: Path, kind: str, ids: list[Any], values: list[Any]) -> list[Any]:
    """Deduplicate through the library."""
    with lshdb.open(database, create=True) as db:
        index = db.create_index("main", kind)
        index.insert_many(ids, values)
        return [dropped for dropped, _, _ in index.duplicates()]


def time_start_up(args: argparse.Namespace, records: list[Any], imports: str = "") -> float:
    """Time a process that runs `imports` and deduplicates a few short records."""
    sample = save_records(records[:_START_UP_RECORDS], args.scratch / "sample.jsonl")
    reset_database = functools.partial(reset_path, args.scratch, "start-up.lsh")
    process = functools.partial(run_python, "-c", imports + _START_UP, sample, reset_database())
    return time_best_of(args.repeat, process, prepare=reset_database)[0]


def _time_dedupe(args: argparse.Namespace, name: str, targets: Targets) -> list[str]:
    source = find_data_file(args.data, name, ".jsonl")
    if args.limit:
        source = _copy_first_lines(source, args.limit, args.scratch / "input.jsonl")
    output, removed = args.scratch / "out.jsonl", args.scratch / "removed.jsonl"
    reset_database = functools.partial(reset_path, args.scratch, "cli.lsh")
    decode_lines = msgspec.json.Decoder().decode_lines

    parse_seconds, records = time_best_of(args.repeat, lambda: decode_lines(source.read_bytes()))
    kind, field = ("text", "text") if "text" in records[0] else ("set", "tokens")
    ids, values = [record["id"] for record in records], [record[field] for record in records]
    call = functools.partial(find_dropped_ids, reset_database(), kind, ids, values)
    call()  # Loads the kernels, which is part of start-up.
    library_seconds, dropped_ids = time_best_of(args.repeat, call, prepare=reset_database)
    parts = [time_start_up(args, records), parse_seconds, library_seconds]
    command_seconds, _ = time_best_of(
        args.repeat,
        lambda: run_python("-m", "lshdb", "dedupe", source, "-o", output, "--removed", removed),
        prepare=lambda: output.unlink(missing_ok=True),
    )
    if sorted(row["dropped"] for row in decode_lines(removed.read_bytes())) != sorted(dropped_ids):
        raise SystemExit(f"{name}: the command and the library removed different records")
    targets.check_at_most(f"{name}: dedupe / its parts", command_seconds / sum(parts), 1.5)
    times = map(format_seconds, [*parts, command_seconds])
    return [name, format_bytes(source.stat().st_size), f"{len(dropped_ids):,}", *times]


def _time_export(args: argparse.Namespace) -> Iterator[list[str]]:
    database = reset_path(args.scratch, "vectors.lsh")
    vectors = np.random.default_rng(0).standard_normal((args.vectors, _VECTOR_DIM), np.float32)
    with lshdb.open(database, create=True) as db:
        db.create_index("main", "cosine", dim=_VECTOR_DIM).insert_many(range(len(vectors)), vectors)
    reset_copy = functools.partial(reset_path, args.scratch, "copy.lsh")
    for format in ("jsonl", "parquet"):
        file = args.scratch / f"export.{format}"
        export = functools.partial(run_python, "-m", "lshdb", "export", database, "-o", file)
        add = functools.partial(run_python, "-m", "lshdb", "add", reset_copy(), file)
        export_seconds, _ = time_best_of(args.repeat, export)
        add_seconds, _ = time_best_of(args.repeat, add, prepare=reset_copy)
        times = map(format_seconds, (export_seconds, add_seconds))
        yield [format, format_bytes(file.stat().st_size), *times]


def _copy_first_lines(source: Path, count: int, target: Path) -> Path:
    with source.open("rb") as lines:
        target.write_bytes(b"".join(itertools.islice(lines, count)))
    return target


def _time_formats(args: argparse.Namespace) -> Iterator[list[str]]:
    lines = find_data_file(args.data, args.names[0], ".jsonl").read_bytes()
    records = msgspec.json.Decoder().decode_lines(lines)[: args.limit]
    for format in args.formats:
        max_count = _DIRECTORY_FILE_COUNT if format == "directory" else None
        full_input = save_records(records[:max_count], args.scratch / f"whole.{format}")
        small_input = save_records(records[:_SMALL_RECORD_COUNT], args.scratch / f"few.{format}")
        size = measure_disk_bytes(full_input) if full_input.is_dir() else full_input.stat().st_size
        times = [*_time_add_and_dedupe(args, full_input), *_time_add_and_dedupe(args, small_input)]
        yield [format, format_bytes(size), *map(format_seconds, times)]


def _time_add_and_dedupe(args: argparse.Namespace, source: Path) -> list[float]:
    directory = args.scratch / "results"
    commands: list[list[str | Path]] = [
        ["add", directory / "cli.lsh", source],
        ["dedupe", source, "-o", directory / source.name],
    ]
    options = ["--threshold", "0.99"] if source.suffix == ".npy" else []
    runs = [
        functools.partial(run_python, "-m", "lshdb", *command, *options) for command in commands
    ]

    def reset_results() -> None:
        reset_path(args.scratch, directory.name).mkdir()

    return [time_best_of(args.repeat, run, prepare=reset_results)[0] for run in runs]


def save_records(records: list[dict[str, Any]], target: Path) -> Path:
    """Save records of id and text in the format that the target's suffix names.

    A .npy file gets as many random vectors instead.
    """
    match target.suffix:
        case ".jsonl":
            target.write_bytes(msgspec.json.Encoder().encode_lines(records))
        case ".gz":
            target.write_bytes(gzip.compress(msgspec.json.Encoder().encode_lines(records), 6))
        case ".json":
            target.write_bytes(msgspec.json.encode(records))
        case ".csv" | ".tsv":
            with target.open("w", encoding="utf-8", newline="") as file:
                dialect = "excel" if target.suffix == ".csv" else "excel-tab"
                writer = csv.DictWriter(file, records[0], dialect=dialect)
                writer.writeheader()
                writer.writerows(records)
        case ".txt":
            target.write_text("".join(" ".join(r["text"].split()) + "\n" for r in records), "utf-8")
        case ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), target)
        case ".npy":
            np.save(target, np.random.default_rng(0).standard_normal((len(records), 100), "f4"))
        case _:
            target.mkdir()
            for number, record in enumerate(records):
                (target / f"{number}.txt").write_text(record["text"], "utf-8")
    return target


def _time_hot_bucket(
    args: argparse.Namespace, pattern: str, sizes: list[int], targets: Targets
) -> Iterator[list[str]]:
    """Each is timed once, since a second run with --db would repeat the first."""
    times: dict[str, list[float]] = {"--against": [], "--db": []}
    kept = {}
    source, out = args.scratch / "pattern.jsonl", args.scratch / "out.jsonl"
    for size in sizes:
        texts, database = (
            make_hot_corpus(pattern, 2 * size).values,
            reset_path(args.scratch, "cli.lsh"),
        )
        with lshdb.open(database, create=True) as db:
            db.create_index("main", "text").insert_many(range(size), texts[:size])
        save_records([{"text": text} for text in texts[size:]], source)
        for option, seconds in times.items():
            command = "-m", "lshdb", "dedupe", source, "-o", out, option, database
            seconds.append(time_call(functools.partial(run_python, *command))[0])
            kept[option] = out.read_bytes().count(b"\n")
    for option, (small_seconds, large_seconds) in times.items():
        targets.check_at_most(
            f"{pattern}: {option}, time for 10x the records", large_seconds / small_seconds, 20
        )
        yield [
            pattern,
            option,
            format_seconds(small_seconds),
            format_seconds(large_seconds),
            f"{kept[option]:,}",
        ]


def _time_first_run(args: argparse.Namespace, targets: Targets) -> list[str]:
    command = "-m", "lshdb", "dedupe", "--glob", "*.py", sysconfig.get_path("stdlib")
    env = {"LSHDB_CACHE_DIR": str(reset_path(args.scratch, "kernels"))}
    first, second = (time_call(lambda: run_python(*command, env=env))[0] for _ in range(2))
    targets.check_at_most("compiling in the first run", first - second, 15, " s")
    return [format_seconds(first), format_seconds(second)]


def _measure_load(args: argparse.Namespace, targets: Targets) -> list[list[str]]:
    source = args.scratch / "texts.jsonl"
    _write_texts(source, args.texts)
    rows = []
    for label, options in {"one": [], "ten": ["--step", str(max(1, args.texts // 10))]}.items():
        database = reset_path(args.scratch, "cli.lsh")
        command = [sys.executable, "-m", "lshdb", "add", str(database), str(source), *options]
        seconds, heap = time_call(functools.partial(measure_process_heap, command))
        with lshdb.open(database) as db:
            if len(db["main"]) != args.texts:
                raise SystemExit("lshdb add did not store every text")
        targets.check_at_most(f"add, {label} commit(s): peak heap", heap / 1e6, 1000, " MB")
        sizes = map(format_bytes, (heap, measure_disk_bytes(database)))
        rows.append([label, format_seconds(seconds), *sizes])
    return rows


def _write_texts(target: Path, count: int) -> None:
    """Write JSON Lines of random seven-letter words."""
    random = np.random.default_rng(0)
    with target.open("wb") as file:
        for start in range(0, count, 100_000):
            shape = (min(100_000, count - start), 8 * _WORDS_IN_TEXT)
            letters = random.integers(ord("a"), ord("z") + 1, shape, np.uint8)
            letters[:, 7::8] = ord(" ")
            texts = enumerate(map(bytes, letters), start)
            file.writelines(b'{"id": "doc-%d", "text": "%s"}\n' % numbered for numbered in texts)


def measure_process_heap(command: list[str]) -> int:
    """Return the most memory that a process held outside mapped files, sampled every 20 ms."""
    peak = 0
    with subprocess.Popen(command, cwd=PROJECT_ROOT, stdout=subprocess.DEVNULL) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
    if child.returncode:
        raise SystemExit(f"{command} exited with {child.returncode}")
    return peak
