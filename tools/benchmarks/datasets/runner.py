"""Time `lshdb dedupe DIRECTORY -o OUTPUT/`, as a whole process, on zstd JSON Lines and Parquet.

measures:
  parts   against the sum of start-up, reading the shards, the library calls and writing the shards
  peers   against datatrove and text-dedup, which run under --peer-python
  heap    the peak heap on --copies variants of the data set, of which no two share a shingle
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from tools.benchmarks.cli import find_dropped_ids, measure_process_heap, time_start_up
from tools.benchmarks.harness import (
    Targets,
    add_choices,
    find_data_file,
    format_bytes,
    format_seconds,
    print_heading,
    print_table,
    reset_path,
    run_python,
    time_best_of,
    time_call,
)

DATA_SETS = ("gcide", "linux")

_FORMATS = ("jsonl.zst", "parquet")
_PEERS = ("datatrove", "text_dedup")
_SHARD_COUNT = 8

type Records = list[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, "--measures", ["parts", "peers", "heap"])
    add_choices(parser, "--formats", _FORMATS)
    add_choices(parser, "--peers", _PEERS)
    parser.add_argument(
        "--peer-python", help="an interpreter with the peers; else they are skipped"
    )
    parser.add_argument("--copies", type=int, default=10, help="the size of the heap measurement")


def run(args: argparse.Namespace) -> None:
    targets = Targets()
    tables: dict[str, list[list[str]]] = {"parts": [], "peers": [], "heap": []}
    for name in args.names:
        content = find_data_file(args.data, name, ".jsonl").read_bytes()
        records = msgspec.json.Decoder().decode_lines(content)[: args.limit]
        for format in args.formats:
            directory, label = reset_path(args.scratch, "shards"), f"{name}, {format}"
            _write_shards(records, directory, format)
            if "parts" in args.measures:
                tables["parts"].append(_time_parts(args, directory, format, label, targets))
            if "peers" in args.measures and args.peer_python:
                tables["peers"].append(_time_peers(args, directory, format, label, targets))
            if "heap" in args.measures and name == args.names[-1]:
                tables["heap"].append(_measure_heap(args, records, format, label, targets))
    headers = {
        "parts": ["start-up", "reading", "library", "writing", "lshdb dedupe"],
        "peers": ["lshdb dedupe", *args.peers],
        "heap": ["records", "peak heap"],
    }
    for measure, rows in tables.items():
        if rows:
            print_heading(measure.capitalize())
            print_table(["data", *headers[measure]], rows)
    targets.print_results()


def _time_command(args: argparse.Namespace, directory: Path) -> float:
    reset_output = partial(reset_path, args.scratch, "output")
    command = partial(run_python, "-m", "lshdb", "dedupe", directory, "-o", f"{reset_output()}/")
    return time_best_of(args.repeat, command, prepare=reset_output)[0]


def _time_parts(
    args: argparse.Namespace, directory: Path, format: str, label: str, targets: Targets
) -> list[str]:
    """Reading and writing use one thread per core, and writing includes the sync."""
    read_seconds, tables = time_best_of(args.repeat, partial(_read_shards, directory))
    ids, texts = (list(chain.from_iterable(column)) for column in zip(*tables, strict=True))
    reset_database = partial(reset_path, args.scratch, "parts.lsh")
    find_dropped_ids(reset_database(), "text", ids[:1000], texts[:1000])  # Loads the kernels.
    call = partial(find_dropped_ids, reset_database(), "text", ids, texts)
    library_seconds, dropped_ids = time_best_of(args.repeat, call, prepare=reset_database)
    dropped = set(dropped_ids)
    kept = [
        {"id": id, "text": text} for id, text in zip(ids, texts, strict=True) if id not in dropped
    ]
    reset_copy = partial(reset_path, args.scratch, "copy")
    write = partial(_write_shards, kept, reset_copy(), format)
    write_seconds, _ = time_best_of(args.repeat, write, prepare=reset_copy)
    imports = "import pyarrow.parquet" if format == "parquet" else ""
    parts = [time_start_up(args, kept, imports), read_seconds, library_seconds, write_seconds]
    command_seconds = _time_command(args, directory)
    output_ids = chain.from_iterable(ids for ids, _ in _read_shards(args.scratch / "output"))
    if list(output_ids) != [record["id"] for record in kept]:
        raise SystemExit(f"{label}: the command and the library kept different records")
    targets.check_at_most(f"{label}: dedupe / its parts", command_seconds / sum(parts), 1.5)
    return [label, *map(format_seconds, [*parts, command_seconds])]


def _time_peers(
    args: argparse.Namespace, directory: Path, format: str, label: str, targets: Targets
) -> list[str]:
    """Each peer runs once."""
    command_seconds, peer_seconds = _time_command(args, directory), []
    for peer in args.peers:
        (work_directory := reset_path(args.scratch, peer)).mkdir()
        script = Path(__file__).with_name(f"run_{peer}.py")
        command = [args.peer_python, script, format, directory, work_directory]
        seconds, result = time_call(
            partial(subprocess.run, command, capture_output=True, text=True)
        )
        if result.returncode:
            raise SystemExit(f"{peer} failed:\n{result.stderr[-2000:]}")
        peer_seconds.append(seconds)
    targets.check_at_least(
        f"{label}: fastest peer / dedupe", min(peer_seconds) / command_seconds, 2
    )
    return [label, *map(format_seconds, [command_seconds, *peer_seconds])]


def _measure_heap(
    args: argparse.Namespace, records: Records, format: str, label: str, targets: Targets
) -> list[str]:
    (directory := reset_path(args.scratch, "large")).mkdir()
    for copy_index in range(args.copies):
        _write_shards(
            list(_rotate_letters(records, copy_index)), directory / str(copy_index), format
        )
    output = f"{reset_path(args.scratch, 'output')}/"
    heap = measure_process_heap(
        [sys.executable, "-m", "lshdb", "dedupe", str(directory), "-o", output]
    )
    targets.check_at_most(f"{label}: peak heap", heap / 1e6, 1000, " MB")
    return [f"{label}, {args.copies} times", f"{len(records) * args.copies:,}", format_bytes(heap)]


def _rotate_letters(records: Records, shift: int) -> Iterator[dict[str, Any]]:
    """Apply a Caesar cipher, which preserves the similarities within one copy."""
    letters = b"abcdefghijklmnopqrstuvwxyz"
    rotated = letters[shift:] + letters[:shift]
    table = bytes.maketrans(letters + letters.upper(), rotated + rotated.upper())
    return (
        record | {"text": record["text"].encode().translate(table).decode()} for record in records
    )


def _write_shards(records: Records, directory: Path, format: str) -> None:
    def write_shard(index: int, shard: tuple[dict[str, Any], ...]) -> None:
        with (directory / f"part-{index:05}.{format}").open("wb") as file:
            if format == "parquet":
                pq.write_table(pa.Table.from_pylist(shard), file)
            else:
                file.write(zstd.compress(msgspec.json.Encoder().encode_lines(shard)))
            file.flush()
            os.fsync(file.fileno())

    directory.mkdir()
    shards = batched(records, -(-len(records) // _SHARD_COUNT), strict=False)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write_shard, range(_SHARD_COUNT), shards))


def _read_shards(directory: Path) -> list[tuple[list[Any], list[str]]]:
    """Return the ids and the texts of each shard."""

    def read_shard(path: Path) -> tuple[list[Any], list[str]]:
        if path.suffix == ".parquet":
            table = pq.ParquetFile(path).read()
            return table["id"].to_pylist(), table["text"].to_pylist()
        records = msgspec.json.Decoder().decode_lines(zstd.decompress(path.read_bytes()))
        return [record["id"] for record in records], [record["text"] for record in records]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(read_shard, sorted(directory.iterdir())))
