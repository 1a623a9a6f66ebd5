"""Weight histograms: an upper bound on weighted Jaccard that rejects most candidates unread.

A set's weights are summed into bins by the hashes of their tokens. Merging tokens can only raise
the sum of two sets' minima, so a pair that fails on its bins cannot match. A histogram is a float64
unit, then one byte per bin, its *level*: the bin's sum in units, rounded up. The unit is a power of
two, so that many histograms share one and their bytes can be compared. A small set is scored as
quickly as it is filtered, so it has an empty histogram and a total weight of 0.
"""

import math

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Ints, Words
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.lanes import (
    convert_lanes,
    load_lanes,
    minimum,
    reduce_add,
    reinterpret_lanes,
    splat,
)
from lshdb.kernels.runtime.memory import (
    count_trailing_zeros,
    get_array_address,
    get_float_bits,
    grow_array,
    load_u64,
    prefetch,
    store_u64,
    u64,
)
from lshdb.kernels.storage.columns import get_record_address, locate_stored_record, read_record
from lshdb.kernels.weighted_sets.weight_maps import extract_weighted_features

_MAX_BINS = 1 << 13
_MIN_BINS = 64
_MIN_VALUE_BYTES = 192
_HEADER_BYTES = 8
_PREFETCH_DISTANCE = 3
# Far larger than the rounding error of the sums in a bound.
_ROUNDING_MARGIN = 1 + 1e-6
# A query's levels are kept for this many successive units.
_CACHED_UNITS = 4

# A query's bins, its levels, and the unit of each of those or 0. The last row of units says which
# bins are filled. `n` bins or levels lie at `[n:2 * n]`, and their unit at `[log2(n)]`.
type QueryHistograms = tuple[Floats, Bytes, Floats]


@leaf
def _bin_weights(features: Words, weights: Floats, bins: Floats) -> None:
    for slot in range(len(bins)):
        bins[slot] = 0.0
    for index in range(len(features)):
        bins[features[index] & u64(len(bins) - 1)] += weights[index]


@leaf
def _write_levels(bins: Floats, unit: float, levels: Bytes) -> None:
    """Quantise `bins`. Clamping a query's level at 255 is safe, as no stored level is higher."""
    scale = 1 / unit
    for slot in range(len(bins)):
        levels[slot] = np.int32(min(bins[slot] * scale, 254.0)) + (bins[slot] > 0)


@helper
def _write_histogram(features: Words, weights: Floats, bins: Floats, histogram: Bytes) -> float:
    """Fill `histogram`, and return the total weight."""
    _bin_weights(features, weights, bins)
    total_weight, largest = 0.0, 1e-300
    for weight in bins:
        total_weight, largest = total_weight + weight, max(largest, weight)
    unit = math.ldexp(1.0, math.frexp(largest / 254)[1])
    store_u64(get_array_address(histogram), get_float_bits(unit))
    _write_levels(bins, unit, histogram[_HEADER_BYTES:])
    return total_weight


@kernel
def compute_histograms(values: int, start_row: int, end_row: int) -> tuple[Bytes, Ints, Floats]:
    """Return the histograms of a range of rows, their offsets, and the rows' total weights."""
    data, starts = np.empty(1 << 16, np.uint8), np.zeros(end_row - start_row + 1, np.int64)
    bins, totals = np.empty(_MAX_BINS, np.float64), np.zeros(end_row - start_row, np.float64)
    for index in range(end_row - start_row):
        start = end = starts[index]
        value = read_record(values, start_row + index)
        if len(value) >= _MIN_VALUE_BYTES:
            features, weights = extract_weighted_features(value)
            count = _MIN_BINS
            while count < min(2 * len(features), _MAX_BINS):
                count *= 2
            end += _HEADER_BYTES + count
            if end > len(data):
                data = grow_array(data, end)
            totals[index] = _write_histogram(features, weights, bins[:count], data[start:end])
        starts[index + 1] = end
    return data[: starts[-1]], starts, totals


@helper
def create_query_histograms() -> QueryHistograms:
    """Allocate one query's histograms, which `filter_by_histogram` fills on demand."""
    levels = np.empty((_CACHED_UNITS, 2 * _MAX_BINS), np.uint8)
    return (
        np.empty(2 * _MAX_BINS, np.float64),
        levels,
        np.zeros((_CACHED_UNITS + 1, 16), np.float64),
    )


@leaf
def _get_query_levels(
    query: tuple[Words, Floats], count: int, unit: float, query_histograms: QueryHistograms
) -> int:
    """Return the address of the query's levels for `count` bins and this `unit`."""
    bins, levels, units = query_histograms
    size = count_trailing_zeros(u64(count))
    unit_slot = get_float_bits(unit) >> u64(52) & u64(_CACHED_UNITS - 1)
    start = get_array_address(levels[unit_slot]) + count
    if units[unit_slot, size] != unit:
        if not units[_CACHED_UNITS, size]:
            _bin_weights(query[0], query[1], bins[count : 2 * count])
        _write_levels(bins[count : 2 * count], unit, levels[unit_slot, count : 2 * count])
        units[unit_slot, size] = units[_CACHED_UNITS, size] = unit
    return start


@leaf
def _sum_min_levels(
    query_levels: int, stored_levels: int, count: int, prefetch_address: int
) -> int:
    """Return the sum of the lower level of each bin, and prefetch another histogram."""
    sums = splat(np.uint16(0), 32)  # No lane takes more than 256 bytes.
    for slot in range(0, count, 64):
        prefetch(prefetch_address + slot)
        query_lanes = load_lanes(query_levels + slot, np.uint8, 64)
        stored_lanes = load_lanes(stored_levels + slot, np.uint8, 64)
        pairs = reinterpret_lanes(minimum(query_lanes, stored_lanes), np.uint16)
        sums = sums + (pairs & splat(np.uint16(255), 32)) + (pairs >> splat(np.uint16(8), 32))
    prefetch(prefetch_address + count + _HEADER_BYTES - 1)
    return int(reduce_add(convert_lanes(sums, np.int32)))


@inlined
def _load_float(address: int) -> float:
    return float(np.uint64(load_u64(address)).view(np.float64))


@helper
def filter_by_histogram(
    rows: Ints,
    totals: int,
    histograms: int,
    query: tuple[Words, Floats],
    total_weight: float,
    threshold: float,
    query_histograms: QueryHistograms,
) -> int:
    """Move the rows that may reach `threshold` to the front of `rows`; return their count."""
    size_match_count = count = histogram_count = 0
    min_overlaps = np.empty(len(rows), np.float64)
    for row in rows:  # In each pass, the write index never passes the read index.
        stored_total = _load_float(get_record_address(totals, row))
        # The subtraction covers the rounding error of subnormal numbers.
        min_overlap = (total_weight + stored_total) * (
            threshold / (1 + threshold) / _ROUNDING_MARGIN
        ) - 1e-300
        rows[size_match_count], min_overlaps[size_match_count] = row, min_overlap
        size_match_count += (stored_total == 0) | (min(total_weight, stored_total) >= min_overlap)
    locations = np.empty((size_match_count, 3), np.int64)
    for index, row in enumerate(rows[:size_match_count]):
        address, size, _ = locate_stored_record(histograms, row)
        bins = size - _HEADER_BYTES
        has_histogram = _MIN_BINS <= bins <= _MAX_BINS and not bins & (bins - 1)
        rows[count] = locations[histogram_count, 0] = row
        locations[histogram_count, 1] = address
        locations[histogram_count, 2] = bins
        min_overlaps[histogram_count] = min_overlaps[index]
        count, histogram_count = count + (not has_histogram), histogram_count + has_histogram
    for index in range(histogram_count):
        rows[count], address, bins = locations[index, 0], locations[index, 1], locations[index, 2]
        unit = _load_float(address)
        prefetch_address = locations[min(index + _PREFETCH_DISTANCE, histogram_count - 1), 1]
        overlap_levels = _sum_min_levels(
            _get_query_levels(query, bins, unit, query_histograms),
            address + _HEADER_BYTES,
            bins,
            prefetch_address,
        )
        count += overlap_levels * unit >= min_overlaps[index]
    return count
