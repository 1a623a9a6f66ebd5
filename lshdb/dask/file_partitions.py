"""Partitions of files, which workers read at the same paths as the client."""

import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import xxhash

from lshdb.dask.graph import Ref, TaskGraph
from lshdb.dask.partition import Partition, PartitionBatch
from lshdb.formats.base import BATCH_BYTES, FormatReader, InputError, InputSpec, ReadOptions
from lshdb.formats.dataset import DatasetReader, InputBatch
from lshdb.formats.directory_listing import DirectoryListing
from lshdb.formats.lines import LineReader
from lshdb.formats.sort_keys import FieldOrder

# Smaller partitions cost more in scheduling than they gain.
MIN_PARTITION_BYTES = 16 << 20
# Each range of an unseekable file is read from the start of the file, so such a file is split
# only to bound a worker's memory.
UNSEEKABLE_PARTITION_BYTES = 1 << 30

_MAX_RECORDS = 2**63 - 1


@dataclass(frozen=True)
class FileRange:
    """A range of one input: `byte_range`, which consists of whole lines, or else `record_range`."""

    spec: InputSpec
    options: ReadOptions
    size: int
    digest: int
    record_range: range = range(_MAX_RECORDS)
    byte_range: range | None = None
    first_line_number: int = 1
    order: FieldOrder | None = None

    def require_unchanged(self) -> None:
        path = self.spec.path
        if not os.path.exists(path):
            raise InputError(
                f"a worker cannot see {path}; every worker needs the inputs at the same path"
            )
        if _stat_tree(path, self.options) != (self.size, self.digest):
            raise InputError(f"{path} changed during the run, or is another file on a worker")

    def read_batches(self, kind: str, notices: list[str]) -> Iterator[PartitionBatch]:
        self.require_unchanged()
        with DatasetReader(self.spec, self.options, kind) as reader:
            if self.byte_range is not None:
                reader.restrict_range(self.byte_range, self.first_line_number)
            start, end = self.record_range.start, self.record_range.stop
            offset = 0
            for batch in reader.read_batches(sort_field=self.order.field if self.order else None):
                yield _slice_batch(batch, self.order, max(0, start - offset), end - offset)
                # The loop body must not end in `if`; see `map_ordered`.
                if offset + len(batch.ids) >= end:
                    break
                offset += len(batch.ids)
            else:
                notices += reader.get_notices()
        self.require_unchanged()


@dataclass(frozen=True)
class FilePartition(Partition):
    ranges: Sequence[FileRange]

    def read_batches(self, kind: str, notices: list[str]) -> Iterator[PartitionBatch]:
        for file_range in self.ranges:
            yield from file_range.read_batches(kind, notices)


def list_whole_files(reader: DatasetReader) -> list[FileRange]:
    """Return one range per input, with the options under which all are read consistently."""
    for format_reader in reader.readers:
        if format_reader.is_pipe:
            raise InputError(f"workers cannot read {format_reader.name}; save it as a file first")
    reader.require_records()
    if reader.options.with_meta:
        reader.infer_column_types()
    options = replace(reader.options, hints=reader.get_hints())
    specs = [replace(one.spec, path=os.path.abspath(one.spec.path)) for one in reader.readers]
    return [FileRange(spec, options, *_stat_tree(spec.path, options)) for spec in specs]


def partition_files(
    graph: TaskGraph,
    reader: DatasetReader,
    kind: str,
    partition_count: int,
    max_bytes: int,
    order: FieldOrder | None = None,
) -> list[Ref | Partition]:
    """Return about `partition_count` partitions, grouping small inputs and splitting large ones."""
    files = [replace(file, order=order) for file in list_whole_files(reader)]
    total_size = sum(file.size for file in files)
    target_size = min(max(total_size // partition_count, MIN_PARTITION_BYTES), max_bytes)
    partitions: list[Ref | Partition] = []
    group: list[FileRange] = []
    free_bytes = 0
    for format_reader, file in zip(reader.readers, files, strict=True):
        is_seekable = _is_seekable(format_reader)
        range_size = target_size if is_seekable else max(target_size, UNSEEKABLE_PARTITION_BYTES)
        if (range_count := -(-file.size // range_size)) > 1:
            if is_seekable:
                ranges = graph.add_task(_split_by_bytes, file, range_count)
            else:
                ranges = graph.add_task(_split_by_records, file, range_count, kind)
            partitions += [graph.add_task(operator.getitem, ranges, i) for i in range(range_count)]
            group = []
            continue
        if not group or file.size > free_bytes:
            group, free_bytes = [], target_size
            partitions.append(FilePartition(group))
        group.append(file)
        free_bytes -= file.size
    return partitions or [FilePartition([])]


def require_shared_directory(directory: Path) -> None:
    if not directory.is_dir():
        raise InputError(
            f"a worker cannot see {directory.parent}; the output must be on a file system that "
            "the workers share with this machine"
        )


def _stat_tree(path: str, options: ReadOptions) -> tuple[int, int]:
    """Return the total size, and a digest of the name, size and time of each file under `path`."""
    total_size, digest = 0, xxhash.xxh3_64()
    for file_path in DirectoryListing(path, options).paths:
        status = os.stat(file_path)
        total_size += status.st_size
        digest.update(os.fsencode(f"{file_path}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return total_size, digest.intdigest()


def _slice_batch(
    batch: InputBatch, order: FieldOrder | None, start: int, end: int
) -> PartitionBatch:
    ids, values, metas = batch.ids[start:end], batch.values[start:end], batch.metas[start:end]
    keys = order.compute_keys(batch)[start:end] if order else None
    return PartitionBatch(ids, values, metas, lambda row: batch.describe_row(start + row), keys)


def _is_seekable(reader: FormatReader) -> bool:
    return isinstance(reader, LineReader) and reader.is_utf8 and not reader.stream.codec


def _split_by_bytes(file: FileRange, range_count: int) -> list[FilePartition]:
    file.require_unchanged()
    partitions, line_number = [], 1
    with open(file.spec.path, "rb") as stream:
        for index in range(1, range_count + 1):
            start, first_line_number = stream.tell(), line_number
            target_end = file.size * index // range_count
            while index < range_count and (remaining := target_end - stream.tell()) > 0:
                block = stream.read(min(remaining, BATCH_BYTES)) + stream.readline()
                if not block:
                    raise InputError(f"{file.spec.path} changed during the run")
                line_number += block.count(b"\n")
                if b"\r" in block:
                    line_number += block.count(b"\r") - block.count(b"\r\n")
            byte_range = range(start, stream.tell() if index < range_count else file.size)
            file_range = replace(file, byte_range=byte_range, first_line_number=first_line_number)
            partitions.append(FilePartition([file_range]))
    return partitions


def _split_by_records(file: FileRange, range_count: int, kind: str) -> list[FilePartition]:
    record_count = sum(len(batch.ids) for batch in file.read_batches(kind, []))
    edges = [*(record_count * index // range_count for index in range(range_count)), _MAX_RECORDS]
    return [FilePartition([replace(file, record_range=range(*pair))]) for pair in pairwise(edges)]
