"""Exact scores of candidate pairs of stored items, for any kind."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial

import numpy as np

from lshdb.common.arrays import Floats, Ints, Keys
from lshdb.common.kernel_abi import VALUES
from lshdb.common.search_types import Probe, SearchParameters
from lshdb.common.thread_pool import map_ordered
from lshdb.dedupe.match_graph import find_run_starts
from lshdb.kinds.base import Kind
from lshdb.storage.columns import ColumnFactory, PackedBlocks, pack_records
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.postings import build_sorted_postings
from lshdb.storage.segments import Segment, SegmentState

CHUNK_BYTES = 1 << 20
_ITEM_OVERHEAD_BYTES = 64  # The working memory of an item, apart from its value.


def split_by_size(sizes: Ints) -> list[slice]:
    """Split items with the byte counts `sizes` into chunks of about `CHUNK_BYTES`."""
    starts = find_run_starts(np.cumsum(sizes + _ITEM_OVERHEAD_BYTES) // CHUNK_BYTES).tolist()
    return list(map(slice, starts, [*starts[1:], len(sizes)], strict=False))


def build_temporary_segment(kind: Kind, values: Iterable[PackedBlocks], keys: Keys) -> Segment:
    """Return an in-memory segment without ids. `keys` has one row for each table."""
    factory = ColumnFactory.in_memory()
    column = factory.create_builder(kind.value_bytes)
    for packed in values:
        column.append_blocks(packed)
    postings = factory.write_array(build_sorted_postings(keys).reshape(-1))
    return Segment(keys.shape[1], {"values": column.finish(), "postings": postings})


def score_pairs(
    kind: Kind,
    reader: MultiSegmentReader,
    parameters: SearchParameters,
    later: Ints,
    earlier: Ints,
    sizes: Ints,
) -> Floats:
    """Return the score of each pair of global rows, or NaN if it misses the threshold.

    `sizes` is the byte count of each pair's values. `later` is ascending.
    """
    chunks = ((later[chunk], earlier[chunk]) for chunk in split_by_size(sizes))
    with closing(map_ordered(partial(_score_chunk, kind, reader, parameters), chunks)) as scores:
        return np.concatenate([np.empty(0), *scores])


def _score_chunk(
    kind: Kind, reader: MultiSegmentReader, parameters: SearchParameters, pairs: tuple[Ints, Ints]
) -> Floats:
    scores = kind.score_pairs(reader, *pairs, parameters.threshold or 0.0)
    return _score_by_search(kind, reader, parameters, *pairs) if scores is None else scores


def _score_by_search(
    kind: Kind, reader: MultiSegmentReader, parameters: SearchParameters, later: Ints, earlier: Ints
) -> Floats:
    # `score_candidates` scores the rows in a query's buckets. So the earlier items become a segment
    # with one table, in which each later item has a bucket that holds only its candidates.
    run_starts = find_run_starts(later)
    keys = (np.arange(len(run_starts)) * ((1 << 32) // len(run_starts))).astype(np.uint32)
    values = pack_records(reader.read_records(VALUES, earlier), kind.value_bytes)
    table = np.repeat(keys, np.diff(run_starts, append=len(later))).reshape(1, -1)
    candidate_segment = build_temporary_segment(kind, [values], table)
    queries = kind.prepare_queries(
        kind.convert_to_queries(reader.read_records(VALUES, later[run_starts]))
    )
    matches = kind.score_candidates(
        MultiSegmentReader.from_states([SegmentState(candidate_segment)]),
        queries,
        parameters,
        Probe(keys.reshape(-1, 1), 0),
    )
    scores = np.full(len(later), np.nan)
    scores[matches.global_rows] = matches.scores
    return scores
