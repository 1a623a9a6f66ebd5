"""Checking that the tables, auxiliary columns and patches of a segment agree with its items.

All their blocks must have passed their checksums.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Ints, Words
from lshdb.common.kernel_abi import HEADER_COLUMN, HEADERS, VALUES
from lshdb.common.thread_pool import map_ordered
from lshdb.state.definition import IndexDefinition
from lshdb.state.items import read_ids
from lshdb.storage.builders import SegmentBuilder
from lshdb.storage.item_headers import decode_headers
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.postings import make_postings, read_table
from lshdb.storage.segments import HeaderPatch, Segment, SegmentState

# About this many postings are recomputed at a time.
_CHUNK_POSTINGS = 1 << 20


def _compute_digest(postings: Words) -> Words:
    """Hash along the last axis. The digest is a sum, so the postings need not be sorted."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        postings = (postings ^ postings >> np.uint64(31)) * np.uint64(multiplier)
    digest: Words = (postings ^ postings >> np.uint64(31)).sum(axis=-1, dtype=np.uint64)
    return digest


def _find_row_count_faults(segment: Segment, expected_counts: dict[str, int]) -> list[str]:
    return [
        f"it has {segment.columns[name].row_count} {name} instead of {expected_count}"
        for name, expected_count in expected_counts.items()
        if segment.columns[name].row_count != expected_count
    ]


def _verify_builders(segment: Segment, builders: Sequence[SegmentBuilder]) -> Iterator[str]:
    reader = MultiSegmentReader.from_states([SegmentState(segment)])
    for builder in builders:
        if builder.is_built(segment):
            yield from (f"{name} disagrees with the items" for name in builder.verify(reader))


def find_segment_faults(segment: Segment, definition: IndexDefinition | None) -> Iterator[str]:
    """Yield each fault. The postings are compared only if the index's family is available."""
    algorithm = definition.algorithm if definition and definition.is_registered else None
    row_count, table_count = segment.row_count, algorithm.tables if algorithm else 0
    expected_counts = dict.fromkeys((HEADER_COLUMN, "values", "ids"), row_count)
    if algorithm:
        expected_counts["postings"] = row_count * table_count
    if faults := _find_row_count_faults(segment, expected_counts):
        yield from faults
        return
    reader = MultiSegmentReader.from_states([SegmentState(segment)])

    def digest_rows(rows: Ints) -> Words:
        headers = reader.read_records(HEADERS, rows)
        decode_headers(headers)
        keys = [kernels.storage.item_headers.compute_id_keys(*headers)[np.newaxis]]
        if algorithm:
            keys.append(algorithm.compute_stored_keys(reader.read_records(VALUES, rows)).T)
        return _compute_digest(make_postings(np.concatenate(keys), rows))

    step = _CHUNK_POSTINGS // (1 + table_count)
    chunks = (
        rows[start : start + step]
        for rows in reader.iter_row_chunks()
        for start in range(0, len(rows), step)
    )
    with closing(map_ordered(digest_rows, chunks)) as digests:
        expected_digests = sum(digests, np.zeros(1 + table_count, np.uint64))
    tables = [("the table of ids", "ids", 0)]
    tables += [(f"postings table {table}", "postings", table) for table in range(table_count)]
    for (description, name, table), expected_digest in zip(tables, expected_digests, strict=True):
        postings = read_table(segment.columns[name], row_count, table)
        if _compute_digest(postings) != expected_digest:
            yield f"{description} disagrees with the items"
        elif not (postings[:-1] < postings[1:]).all():
            yield f"{description} is out of order"
    yield from _verify_builders(segment, definition.segment_builders if definition else ())


def find_patch_faults(patch: HeaderPatch, segment: Segment) -> Iterator[str]:
    """Yield each fault of a patch of `segment`."""
    expected_counts = dict.fromkeys((HEADER_COLUMN, "values"), patch.segment.row_count)
    if faults := _find_row_count_faults(patch.segment, expected_counts):
        yield from faults
        return
    if not patch.has_valid_rows(segment.row_count):
        yield "its rows are out of order or outside the segment"
        return
    patch_reader = MultiSegmentReader.from_states([SegmentState(patch.segment)])
    segment_reader = MultiSegmentReader.from_states([SegmentState(segment)])
    for indices in patch_reader.iter_row_chunks():
        ids, _ = decode_headers(patch_reader.read_records(HEADERS, indices))
        if ids != read_ids(segment_reader, patch.rows[indices]):
            yield "its ids differ from those of the rows that it updates"
            return
    yield from _verify_builders(patch.segment, IndexDefinition.header_builders)
