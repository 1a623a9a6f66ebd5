"""Inspecting the hash tables: the distribution of bucket sizes, and the ids in one bucket."""

from collections import Counter
from typing import Any

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Ints
from lshdb.common.kernel_abi import BASE_ROW
from lshdb.common.results import Bucket, Buckets, Id
from lshdb.common.spec import check_integer
from lshdb.errors import InvalidValueError
from lshdb.state.index_state import IndexState
from lshdb.state.items import read_ids
from lshdb.storage.postings import get_keys, get_rows


def _count_bucket_sizes(state: IndexState, table: int) -> tuple[Ints, Ints]:
    reader = state.reader
    keys = [np.empty(0, np.uint32)]
    for segment_index, segment in enumerate(reader.segments):
        row_count = segment.row_count
        postings = state.definition.algorithm.read_postings(segment, table)
        if reader.live_counts[segment_index] < row_count:
            postings = postings[reader.get_live_mask(segment_index)[get_rows(postings)]]
        keys.append(get_keys(postings))
    return np.unique(np.concatenate(keys), return_counts=True)


def _read_bucket_rows(state: IndexState, table: int, key: int) -> Ints:
    reader, algorithm = state.reader, state.definition.algorithm
    members = [np.empty(0, np.int64)]
    for segment_index, base_row in enumerate(reader.segment_table[:, BASE_ROW].tolist()):
        if algorithm.tables:  # The column `postings` can be searched in place.
            rows = kernels.storage.buckets.read_posting_list(
                reader.segment_table, segment_index, table, key
            )
        else:
            postings = algorithm.read_postings(reader.segments[segment_index], table)
            rows = np.sort(get_rows(postings[get_keys(postings) == key])).astype(np.int64)
            rows = rows[reader.get_live_mask(segment_index)[rows]]
        members.append(base_row + rows)
    return np.concatenate(members)


def _format_size_range(power: int) -> str:
    return str(2**power) if power < 2 else f"{2 ** (power - 1) + 1}-{2**power}"


def summarize_buckets(state: IndexState, top: Any, samples: Any) -> Buckets:
    top, samples = check_integer("top", top, 0), check_integer("samples", samples, 0)
    reader, tables = state.reader, state.definition.algorithm.table_count
    counts_by_power: Counter[int] = Counter()
    largest: list[tuple[int, int, int]] = []
    for table in range(tables):
        keys, sizes = _count_bucket_sizes(state, table)
        distinct_sizes, counts = np.unique(sizes, return_counts=True)
        for size, count in zip(distinct_sizes.tolist(), counts.tolist(), strict=True):
            counts_by_power[(size - 1).bit_length()] += count
        # The `top` largest buckets all have one of the `top` largest distinct sizes.
        candidates = np.flatnonzero(sizes >= distinct_sizes[-top:].min(initial=reader.row_count))
        for bucket in candidates[np.argsort(-sizes[candidates], kind="stable")[:top]]:
            largest.append((-int(sizes[bucket]), table, int(keys[bucket])))
    hottest = [
        Bucket(table, key, -size, read_ids(reader, _read_bucket_rows(state, table, key)[:samples]))
        for size, table, key in sorted(largest)[:top]
    ]
    histogram = {
        _format_size_range(power): counts_by_power[power]
        for power in range(max(counts_by_power, default=-1) + 1)
    }
    return Buckets(tables, counts_by_power.total(), histogram, hottest)


def read_bucket_ids(state: IndexState, table: Any, key: Any) -> list[Id]:
    table, key = check_integer("table", table, 0), check_integer("key", key, 0, 2**32 - 1)
    if table >= (tables := state.definition.algorithm.table_count):
        hint = f"its tables are 0 to {tables - 1}" if tables else "its family stores no postings"
        raise InvalidValueError(f"the index has no table {table}; {hint}")
    return read_ids(state.reader, _read_bucket_rows(state, table, key))
