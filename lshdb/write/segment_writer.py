"""Writing new segments from a stream of encoded items."""

import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Bytes, Keys, Words
from lshdb.common.kernel_abi import HEADER_COLUMN, POSTING_BYTES
from lshdb.common.thread_pool import map_ordered
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.kinds.batches import Batch
from lshdb.state.definition import IndexDefinition
from lshdb.storage.block_writer import BlockWriter
from lshdb.storage.builders import run_builders
from lshdb.storage.columns import ColumnFactory, PackedBlocks, pack_records
from lshdb.storage.file_system import translate_os_errors
from lshdb.storage.header_compression import SymbolTableTrainer, pack_headers
from lshdb.storage.postings import build_sorted_postings
from lshdb.storage.segments import Segment

# Items stream to the database, but a segment's bucket keys are retained until they can be sorted:
# this many bytes on the heap, and the rest in a temporary file.
MAX_HEAP_KEY_BYTES = 96 << 20
# Tables are sorted and stored in groups of about this many postings.
GROUP_POSTINGS = 1 << 18


class _HashedBatch(NamedTuple):
    headers: PackedBlocks
    values: PackedBlocks
    id_keys: Keys
    bucket_keys: Keys  # The shape is (tables, rows).
    ends_segment: bool


class _Task(NamedTuple):
    batch: Batch
    symbol_table: Bytes | None
    ends_segment: bool


def _plan_tasks(algorithm: IndexAlgorithm, batches: Iterable[Batch]) -> Iterator[_Task]:
    """Assign `batches` to segments. Sizes are uncompressed, because compression comes later."""
    trainer, row_count, byte_count = SymbolTableTrainer(), 0, 0
    for batch in batches:
        headers, values = batch
        posting_bytes = POSTING_BYTES * algorithm.tables * headers.row_count
        row_count += headers.row_count
        byte_count += headers.byte_count + values.byte_count + posting_bytes
        is_full = (
            row_count >= algorithm.max_segment_rows or byte_count >= algorithm.max_segment_bytes
        )
        yield _Task(batch, trainer.select_table(headers), is_full)
        if is_full:
            trainer, row_count, byte_count = SymbolTableTrainer(), 0, 0


def _hash_batch(algorithm: IndexAlgorithm, task: _Task) -> _HashedBatch:
    batch, symbol_table, ends_segment = task
    return _HashedBatch(
        pack_headers(batch.headers, symbol_table),
        pack_records(batch.values, algorithm.kind.value_bytes, compress=True),
        kernels.storage.item_headers.compute_id_keys(*batch.headers),
        np.ascontiguousarray(algorithm.compute_stored_keys(batch.values).T),
        ends_segment,
    )


def group_tables(tables: range, row_count: int) -> list[range]:
    """Split `tables` into ranges of about GROUP_POSTINGS postings."""
    step = max(1, GROUP_POSTINGS // row_count)
    return [tables[start : start + step] for start in range(0, len(tables), step)]


def make_column_factory(block_writer: BlockWriter) -> ColumnFactory:
    return ColumnFactory(block_writer.add_block, block_writer.store.read_block)


def _spill_keys(chunks: list[Keys], directory: Path) -> Keys:
    """Concatenate `chunks` along the row axis in an unnamed, memory-mapped file."""
    shape = len(chunks[0]), sum(keys.shape[1] for keys in chunks)
    with translate_os_errors(directory), tempfile.TemporaryFile(dir=directory) as file:
        file.writelines(keys[table].data for table in range(shape[0]) for keys in chunks)
        file.flush()
        return np.memmap(file, np.uint32, "r", shape=shape)


class _SegmentWriter:
    def __init__(self, definition: IndexDefinition, block_writer: BlockWriter) -> None:
        self._definition, self._algorithm = definition, definition.algorithm
        self._spill_directory = block_writer.store.path.parent
        self._factory = make_column_factory(block_writer)
        self._headers = self._factory.create_builder(0)
        self._values = self._factory.create_builder(self._algorithm.kind.value_bytes)
        self._id_keys: list[Keys] = []
        self._heap_keys: list[Keys] = []
        self._spilled_keys: list[Keys] = []
        self._heap_key_bytes = 0
        self.row_count = 0

    def append_batch(self, batch: _HashedBatch) -> None:
        self._headers.append_blocks(batch.headers)
        self._values.append_blocks(batch.values)
        self._id_keys.append(batch.id_keys)
        self._heap_keys.append(batch.bucket_keys)
        self.row_count += len(batch.id_keys)
        self._heap_key_bytes += batch.bucket_keys.nbytes
        if self._heap_key_bytes >= MAX_HEAP_KEY_BYTES:
            self._spilled_keys.append(_spill_keys(self._heap_keys, self._spill_directory))
            self._heap_keys, self._heap_key_bytes = [], 0

    def _sort_tables(self, tables: range) -> Words:
        chunks = [
            keys[tables.start : tables.stop] for keys in (*self._spilled_keys, *self._heap_keys)
        ]
        return build_sorted_postings(np.concatenate(chunks, axis=1)).reshape(-1)

    def finish(self) -> Segment:
        postings = self._factory.create_builder(POSTING_BYTES)
        groups = group_tables(range(self._algorithm.tables), self.row_count)
        if self._spilled_keys:  # One table of this size on every thread would take too much heap.
            for group in groups:
                postings.append_array(self._sort_tables(group))
        else:
            with closing(map_ordered(self._sort_tables, groups)) as sorted_groups:
                for sorted_group in sorted_groups:
                    postings.append_array(sorted_group)
        columns = {
            HEADER_COLUMN: self._headers.finish(),
            "values": self._values.finish(),
            "ids": self._factory.write_array(build_sorted_postings(np.concatenate(self._id_keys))),
            "postings": postings.finish(),
        }
        segment = Segment(self.row_count, columns)
        run_builders(self._definition.segment_builders, segment, self._factory)
        return segment.save(self._factory)


def _write_segment(
    hashed_batches: Iterator[_HashedBatch], definition: IndexDefinition, block_writer: BlockWriter
) -> Segment | None:
    """Consume the batches of one segment and store it; return None if no rows are left."""
    writer = _SegmentWriter(definition, block_writer)
    for hashed_batch in hashed_batches:
        writer.append_batch(hashed_batch)
        if hashed_batch.ends_segment:
            break
    return writer.finish() if writer.row_count else None


def write_segments(
    batches: Iterable[Batch], definition: IndexDefinition, block_writer: BlockWriter
) -> Generator[Segment]:
    """Yield stored segments of `batches`.

    This is a pipeline: the caller's thread encodes, the thread pool hashes and compresses, and the
    block writer's thread writes.
    """
    tasks = _plan_tasks(definition.algorithm, batches)
    with closing(map_ordered(partial(_hash_batch, definition.algorithm), tasks)) as hashed_batches:
        while segment := _write_segment(hashed_batches, definition, block_writer):
            yield segment
