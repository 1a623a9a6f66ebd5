"""Detection of ids that are stored in more than one shard."""

import reprlib
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from lshdb.common.arrays import Ints, Ragged, Words
from lshdb.common.kernel_abi import BASE_ROW, HEADERS
from lshdb.errors import ExistsError
from lshdb.state.items import read_ids
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment

# The id hashes that are sorted at a time, which bounds heap use.
_KEYS_PER_PARTITION = 1 << 21
_ROWS_PER_LOOKUP = 1 << 10


def require_distinct_ids(
    readers: Mapping[Path, MultiSegmentReader], verified: Sequence[Segment]
) -> None:
    """Raise ExistsError if an id is live in two of `readers`.

    The `verified` segments are known to have no conflict with each other, so after a small commit
    only the new rows are looked up. Otherwise sorting the id hashes selects the rows to look up.
    """
    if len(readers) < 2:
        return
    verified_set = set(verified)
    segments = [segment for reader in readers.values() for segment in reader.segments]
    new_row_count = sum(segment.row_count for segment in segments if segment not in verified_set)
    if new_row_count * len(segments) < sum(segment.row_count for segment in segments):
        candidates = (
            (segment, np.arange(segment.row_count))
            for segment in segments
            if segment not in verified_set
        )
        _check_candidates(readers, dict(candidates))
    else:
        for colliding_rows in _find_hash_collisions(segments):
            _check_candidates(readers, colliding_rows)


def _read_key_range(segment: Segment, start_key: int, end_key: int) -> Words:
    """Return the postings of the segment's id table whose key is in `start_key:end_key`."""
    column = segment.columns["ids"]

    def read_key(index: int) -> int:
        return int(column.to_array(np.uint64, index, index + 1)[0]) >> 32

    start, end = (
        bisect_left(range(segment.row_count), key, key=read_key) for key in (start_key, end_key)
    )
    return column.to_array(np.uint64, start, end) if start < end else np.empty(0, np.uint64)


def _find_hash_collisions(segments: Sequence[Segment]) -> Iterator[dict[Segment, Ints]]:
    """Yield, for each range of the key space, the rows whose id hash occurs more than once."""
    partition_count = -(-sum(segment.row_count for segment in segments) // _KEYS_PER_PARTITION)
    for start_key, end_key in pairwise(np.linspace(0, 1 << 32, partition_count + 1, dtype=int)):
        postings = [_read_key_range(segment, start_key, end_key) for segment in segments]
        keys = [(table >> np.uint64(32)).astype(np.uint32) for table in postings]
        sorted_keys = np.sort(np.concatenate(keys))
        repeated_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
        yield {
            segment: table[np.isin(table_keys, repeated_keys)].astype(np.uint32).astype(np.int64)
            for segment, table, table_keys in zip(segments, postings, keys, strict=True)
        }


def _check_candidates(
    readers: Mapping[Path, MultiSegmentReader], candidates: Mapping[Segment, Ints]
) -> None:
    for path, reader in readers.items():
        for segment_index, segment in enumerate(reader.segments):
            if not len(rows := candidates.get(segment, np.empty(0, np.int64))):
                continue
            rows = (
                rows[reader.get_live_mask(segment_index)[rows]]
                + reader.segment_table[segment_index, BASE_ROW]
            )
            for start in range(0, len(rows), _ROWS_PER_LOOKUP):
                headers = reader.read_records(HEADERS, rows[start : start + _ROWS_PER_LOOKUP])
                _require_absent(readers, path, headers)


def _require_absent(
    readers: Mapping[Path, MultiSegmentReader], path: Path, headers: Ragged
) -> None:
    """Raise ExistsError if a shard other than `path` has the id of one of `headers`."""
    for other_path, reader in readers.items():
        if other_path != path and (global_rows := reader.find_ids(headers)).max() >= 0:
            [id] = read_ids(reader, global_rows[global_rows >= 0][:1])
            first_path, second_path = (shard for shard in readers if shard in (path, other_path))
            raise ExistsError(
                f"the id {reprlib.repr(id)} is in both {first_path} and {second_path}; delete it "
                "from one shard, or combine the shards with `lshdb merge --on-clash replace`",
                id=id,
            )
