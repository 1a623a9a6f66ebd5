"""The inputs of a Hamming search, and the cost model that chooses between tables and a scan."""

from typing import NamedTuple

from lshdb.common.arrays import Floats, Ints, Keys
from lshdb.common.kernel_abi import (
    BUCKETS,
    POSTINGS_READ,
    RERANKED,
    RERANKED_BYTES,
    SCANNED_BYTES,
    STREAMED_BYTES,
)
from lshdb.kernels.runtime.jit import inlined, leaf

# The fields of a row of `SearchPlan.segment_info`. BUCKET_OFFSETS and PLANES are column pointers,
# or 0. PREFIX_BITS is the length of the key prefix that indexes BUCKET_OFFSETS.
SEGMENT_FIELD_COUNT = 6
LIVE_COUNT, BUCKET_OFFSETS, PREFIX_BITS, PLANES, TILE_ROWS, MIN_FILTER_LEVEL = range(
    SEGMENT_FIELD_COUNT
)
# The fields of a row of `SearchPlan.probe_schedule`.
COVERED_DISTANCE, EXACT_DISTANCE, STEP_RECALL = range(3)


class SearchPlan(NamedTuple):
    #: One row for each segment.
    segment_info: Ints
    #: The permutation of bits in the planes.
    bit_order: Keys
    #: One row for each sketch length, and a last one for all planes: the plane count, then for each
    #: search radius the maximum distance within those planes at which a row passes.
    filter_levels: Ints
    #: The recall of a scan that uses a sketch.
    sketch_recall: float
    #: For each table, the bits of its key. Empty if the search must not probe tables.
    sampled_bits: Keys
    #: One row for each number of probe steps, starting at 0.
    probe_schedule: Floats
    #: Nanoseconds per unit of each of `HAMMING_COUNTERS`.
    costs: Floats


@inlined
def count_hamming_ball(bits: int, radius: int) -> int:
    """Return the number of strings of `bits` bits that have at most `radius` ones."""
    total, term = 0.0, 1.0
    for ones in range(min(bits, radius) + 1):
        total += term
        term = term * (bits - ones) / (ones + 1)
    return int(total)


@leaf
def choose_filter_level(filter_levels: Ints, min_level: int, radius: int) -> int:
    """Return the lowest level from `min_level` that would reject 99% of random codes."""
    level = min_level
    while level + 1 < len(filter_levels):
        bits = 64 * filter_levels[level, 0]
        if filter_levels[level, 1 + radius] < (bits - 2.33 * bits**0.5) / 2:
            break
        level += 1
    return level


@leaf
def count_required_steps(probe_schedule: Floats, radius: int) -> int:
    """Return the fewest steps that cover `radius`, or `len(probe_schedule)` if none do."""
    low, high = 0, len(probe_schedule)
    while low < high:
        middle = (low + high) >> 1
        is_covered = probe_schedule[middle, COVERED_DISTANCE] >= radius
        low, high = (low, middle) if is_covered else (middle + 1, high)
    return low


@leaf
def estimate_row_cost(word_count: int, costs: Floats) -> float:
    return float(costs[RERANKED] + 8 * word_count * costs[RERANKED_BYTES])


@leaf
def estimate_scan_cost(row_count: int, plane_count: int, query_count: int, costs: Floats) -> float:
    """Return the cost per query of a scan that `query_count` queries share."""
    byte_cost = costs[SCANNED_BYTES] + costs[STREAMED_BYTES] / query_count
    return float(8 * plane_count * row_count * byte_cost)


@leaf
def estimate_listing_cost(row_count: int, live_count: int, word_count: int, costs: Floats) -> float:
    """Return the cost of listing the live rows from the bitmap and scoring only those."""
    return row_count / 64 + live_count * estimate_row_cost(word_count, costs)


@leaf
def count_affordable_steps(
    plan: SearchPlan, budget: float, row_count: int, prefix_bits: int, row_cost: float
) -> int:
    """Return how many probe steps fit in `budget` on a segment of uniformly distributed codes."""
    table_count, key_bits = plan.sampled_bits.shape
    max_steps = len(plan.probe_schedule) - 1
    bucket_cost = plan.costs[BUCKETS] + plan.costs[POSTINGS_READ] * row_count / (1 << prefix_bits)
    for flips in range(max_steps // table_count):
        candidate_count = row_count * count_hamming_ball(key_bits, flips) / (1 << key_bits)
        cost = count_hamming_ball(prefix_bits, flips) * bucket_cost + candidate_count * row_cost
        if cost * table_count > budget:
            return int(flips * table_count + budget / cost)
        budget -= cost * table_count
    return max_steps
