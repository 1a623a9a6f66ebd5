"""The rows that a query of a set or a weighted set must consider in one segment."""

from lshdb.common.arrays import Ints, Keys
from lshdb.kernels.runtime.jit import kernel
from lshdb.kernels.storage.candidates import collect_candidates, collect_live_rows

# The first fields of a row of `auxiliary`, which has a row for each segment: the number of postings
# above which a scan is faster than reading them, and the pointer to the bucket offsets (or 0).
MAX_POSTINGS, BUCKET_OFFSETS = range(2)

#: A `Probe` as a plain tuple: the keys of each query, and the number of low key bits to ignore.
type ProbeFields = tuple[Keys, int]


@kernel
def collect_rows(
    segments: Ints,
    auxiliary: Ints,
    segment: int,
    probe: ProbeFields,
    query_index: int,
    counts: Ints,
) -> Ints:
    """Return the live rows in the query's buckets; all live rows if `probe` has no keys."""
    keys, ignored_bits = probe
    if not len(keys):
        return collect_live_rows(segments, segment, counts)
    offsets, max_postings = auxiliary[segment, BUCKET_OFFSETS], auxiliary[segment, MAX_POSTINGS]
    return collect_candidates(
        segments, segment, keys[query_index], ignored_bits, counts, offsets, max_postings
    )
