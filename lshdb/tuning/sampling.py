"""Sampling the stored items, to serve as queries or as a smaller index."""

import numpy as np

from lshdb.common.arrays import Ints
from lshdb.common.kernel_abi import BASE_ROW
from lshdb.common.search_types import SearchParameters
from lshdb.storage.multi_segment_reader import MultiSegmentReader

_BATCH_BYTES = 2 << 20


def sample_live_rows(reader: MultiSegmentReader, count: int, seed: int) -> Ints:
    """Return up to `count` distinct live global rows, in random order."""
    live_count = sum(reader.live_counts)
    ranks = np.random.default_rng(seed).choice(live_count, min(count, live_count), replace=False)
    global_rows = np.empty(len(ranks), np.int64)
    start_rank = 0
    for segment_index, row_count in enumerate(reader.live_counts):
        in_segment = (ranks >= start_rank) & (ranks < start_rank + row_count)
        row_ids = ranks[in_segment] - start_rank
        if row_count < reader.segments[segment_index].row_count:
            row_ids = np.flatnonzero(reader.get_live_mask(segment_index))[row_ids]
        global_rows[in_segment] = reader.segment_table[segment_index, BASE_ROW] + row_ids
        start_rank += row_count
    return global_rows


def split_into_batches(reader: MultiSegmentReader, global_rows: Ints, max_rows: int) -> list[Ints]:
    """Split `global_rows` evenly, so that the values of a batch take a few megabytes."""
    row_count = max(1, min(max_rows, int(_BATCH_BYTES / get_mean_value_bytes(reader))))
    batch_count = -(-len(global_rows) // row_count)
    return np.array_split(global_rows, batch_count) if batch_count else []


def get_mean_value_bytes(reader: MultiSegmentReader) -> float:
    """Return the mean stored size of a value, after any compression."""
    byte_count = sum(segment.columns["values"].byte_count for segment in reader.segments)
    return 1 + byte_count / max(1, reader.row_count)


def increment_k_for_self_match(parameters: SearchParameters) -> SearchParameters:
    """Return `parameters` with `k + 1`, because a stored item used as a query matches itself."""
    return parameters._replace(k=parameters.k and parameters.k + 1)
