"""The candidate lists of a bucket join: shared buckets, with a prefix filter for hot ones.

Copies of one template may share buckets although no two of them match, and scoring every pair would
take quadratic time. For the kinds that score sets, `kernels.join.prefix_filter` avoids that.

Items are the rows that share a bucket with another row, numbered in insertion order. A membership
is encoded as `item << 32 | list << 1 | is_weak`.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lshdb import kernels
from lshdb.common.arrays import Flags, Ints, Keys, WeightedSets, Words
from lshdb.common.kernel_abi import VALUES
from lshdb.common.thread_pool import map_ordered
from lshdb.dedupe.match_graph import find_run_starts, label_components
from lshdb.dedupe.pair_scoring import split_by_size
from lshdb.kinds.base import Kind
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.write.segment_writer import group_tables

# Up to this bucket size, scoring every pair is cheaper than prefix filtering. Larger ones are hot.
MAX_COLD_BUCKET_SIZE = 24
# A feature is rare, and gets its own posting list, if at most this fraction of a bucket has it.
_MAX_RARE_FRACTION = 1 / 16
_LOW_32_BITS = 0xFFFFFFFF
_MAX_FEATURE_COUNTERS = 1 << 25
# The features of this many chunks are cached between the counting pass and the filtering pass.
CACHED_CHUNK_COUNT = 2
# Subtracted from the threshold, so that rounding never excludes a pair whose score equals it.
_THRESHOLD_MARGIN = 1e-9


class SharedBuckets(NamedTuple):
    """The global rows of all buckets, concatenated, and each bucket's size."""

    members: Keys
    sizes: Ints


def read_shared_buckets(
    reader: MultiSegmentReader, tables: int, ignored_bits: int, first_segment: int
) -> SharedBuckets:
    """Return the buckets with two or more rows. Of buckets with equal members, return one."""

    def read_tables(group: range) -> tuple[Keys, Ints, Words]:
        return kernels.storage.buckets.find_shared_buckets(
            reader.segment_table, first_segment, group.start, group.stop, ignored_bits
        )

    row_count = sum(segment.row_count for segment in reader.segments[first_segment:])
    known_hashes = np.empty(0, np.uint64)
    chunks = []
    with closing(
        map_ordered(read_tables, group_tables(range(tables), max(row_count, 1)))
    ) as results:
        for members, sizes, hashes in results:
            merged_hashes, first_indices = np.unique(
                np.concatenate((known_hashes, hashes)), return_index=True
            )
            is_new = np.zeros(len(hashes), np.bool_)
            is_new[first_indices[first_indices >= len(known_hashes)] - len(known_hashes)] = True
            chunks.append((members[np.repeat(is_new, sizes)], sizes[is_new]))
            known_hashes = merged_hashes
    return SharedBuckets(*map(np.concatenate, zip(*chunks, strict=True)))


class PrefixBounds(NamedTuple):
    """The prefix filter's output for a group of items; `sketch_start` is not yet set."""

    set_bounds: NDArray[Any]
    sketches: Words
    rare_features: Words


def _compute_prefix_bounds(
    kind: Kind,
    reader: MultiSegmentReader,
    global_rows: Ints,
    sizes: Ints,
    threshold: float,
    max_rare_count: int,
) -> PrefixBounds:
    """`sizes` are the byte counts of the values at `global_rows`."""
    threshold = max(0.0, threshold - _THRESHOLD_MARGIN)
    max_rare_count = min(max_rare_count, kernels.join.prefix_filter.MAX_FEATURE_COUNT - 1)
    chunks = split_by_size(sizes)
    feature_counts = np.zeros(
        min(1 << (int(sizes.sum()) // 4).bit_length(), _MAX_FEATURE_COUNTERS), np.uint16
    )
    cache: dict[int, WeightedSets] = {}

    def read_sets(chunk: slice) -> WeightedSets:
        return cache.pop(chunk.start, None) or kind.to_weighted_sets(
            reader.read_records(VALUES, global_rows[chunk])
        )

    with closing(map_ordered(read_sets, chunks)) as all_sets:
        for chunk, sets in zip(chunks, all_sets, strict=True):
            # The loop body must not end in `if`; see `map_ordered`.
            if len(cache) < CACHED_CHUNK_COUNT:
                cache[chunk.start] = sets
            kernels.join.prefix_filter.count_features(sets.features, feature_counts)

    def filter_chunk(chunk: slice) -> PrefixBounds:
        sets = read_sets(chunk)
        set_bounds, rare_features = kernels.join.prefix_filter.extract_prefixes(
            *sets, feature_counts, max_rare_count, threshold
        )
        sketches, starts = kernels.join.prefix_filter.build_sketches(sets.features, sets.starts)
        set_bounds["sketch_words"] = np.diff(starts)
        return PrefixBounds(set_bounds, sketches, rare_features + np.uint64(2 * chunk.start))

    with closing(map_ordered(filter_chunk, chunks)) as results:
        return PrefixBounds(*map(np.concatenate, zip(*results, strict=True)))


def _sort_and_group(entries: Ints, group_count: int) -> tuple[Keys, Ints]:
    """Sort `entries` in place; return their low 32 bits, and the start of each high value."""
    entries.sort()
    return entries.astype(np.uint32), entries.searchsorted(np.arange(group_count + 1) << 32)


class CandidateListBuilder:
    def __init__(self, reader: MultiSegmentReader, shared: SharedBuckets) -> None:
        self._reader, self._bucket_sizes = reader, shared.sizes
        entries = shared.members.astype(np.uint64) << np.uint64(32)
        entries |= np.repeat(np.arange(len(shared.sizes), dtype=np.uint64), shared.sizes)
        entries.sort()
        global_rows = (entries >> np.uint64(32)).view(np.int64)
        first_indices = find_run_starts(global_rows)
        self._buckets = entries.astype(np.uint32)
        self._starts = np.append(first_indices, len(entries))
        #: The global row of each item, and the byte count of its value.
        self.global_rows = global_rows[first_indices]
        self.value_sizes = kernels.storage.records.measure_records(
            reader.segment_table, VALUES, self.global_rows
        )
        item_count = len(self.global_rows)
        self._items = np.repeat(np.arange(item_count), np.diff(self._starts))
        self._memberships = [self._items << 32 | self._buckets.astype(np.int64) << 1]
        self._list_count = len(shared.sizes)
        self._sublist_limits = np.tile([-np.inf, np.inf], (2 * self._list_count, 1))
        self._set_bounds = np.zeros(item_count, kernels.join.prefix_filter.SET_BOUNDS)
        self._sketches = [np.empty(0, np.uint64)]

    def count_hot_items(self) -> int:
        """Return the number of items in at least one hot bucket."""
        return len(find_run_starts(self._items[self._mask_hot_entries()]))

    def _mask_hot_entries(self) -> Flags:
        return (self._bucket_sizes > MAX_COLD_BUCKET_SIZE)[self._buckets]

    def apply_prefix_filter(self, kind: Kind, threshold: float) -> None:
        """Replace most memberships of hot buckets by memberships of rare features' lists."""
        hot_entries = np.flatnonzero(self._mask_hot_entries())
        items, buckets = self._items[hot_entries], self._buckets[hot_entries].astype(np.int64)

        def filter_group(hot_group: tuple[Ints, int]) -> tuple[Ints, PrefixBounds]:
            members, max_rare_count = hot_group
            rows_and_sizes = self.global_rows[members], self.value_sizes[members]
            return members, _compute_prefix_bounds(
                kind, self._reader, *rows_and_sizes, threshold, max_rare_count
            )

        set_bounds, word_count = self._set_bounds, 0
        with closing(map_ordered(filter_group, self._iter_hot_groups(items, buckets))) as results:
            for members, bounds in results:
                sizes = bounds.set_bounds["sketch_words"]
                bounds.set_bounds["sketch_start"] = word_count + sizes.cumsum() - sizes
                set_bounds[members] = bounds.set_bounds
                word_count = word_count + len(bounds.sketches)
                self._sketches.append(bounds.sketches)
                self._add_rare_feature_lists(members, bounds.rare_features)
        min_overlaps = set_bounds["min_overlap"][items]
        overlap_slacks = set_bounds["overlap_slack"][items]
        sublists = 2 * buckets + (overlap_slacks < min_overlaps)
        self._sublist_limits[sublists] = np.inf, -np.inf
        np.minimum.at(
            self._sublist_limits[:, 0], sublists, np.where(overlap_slacks < 0, np.inf, min_overlaps)
        )
        np.maximum.at(self._sublist_limits[:, 1], sublists, overlap_slacks)
        self._memberships[0][hot_entries] |= sublists & 1
        self._memberships[0] = np.delete(self._memberships[0], hot_entries[overlap_slacks < 0])

    def _iter_hot_groups(self, items: Ints, buckets: Ints) -> Iterator[tuple[Ints, int]]:
        """Yield the components that hot buckets connect, each with its `max_rare_count`.

        Small components are yielded together, because the bounds also hold for a larger group.
        """
        item_count = len(self.global_rows)
        labels = label_components(items, item_count + buckets, item_count + len(self._bucket_sizes))
        max_bucket_sizes = np.zeros(item_count, np.int64)
        np.maximum.at(max_bucket_sizes, labels[items], self._bucket_sizes[buckets])
        members = items[find_run_starts(items)]
        members = members[np.lexsort((labels[members], max_bucket_sizes[labels[members]]))]
        starts = np.append(find_run_starts(labels[members]), len(members))
        for chunk in split_by_size(np.add.reduceat(self.value_sizes[members], starts[:-1])):
            group = members[starts[chunk.start] : starts[chunk.stop]]
            rare_count = int(max_bucket_sizes[labels[group[-1]]] * _MAX_RARE_FRACTION)
            yield group, max(MAX_COLD_BUCKET_SIZE, rare_count)

    def _add_rare_feature_lists(self, members: Ints, rare_features: Words) -> None:
        """Add a list for each rare feature that is in the prefixes of two or more items."""
        rare_features.sort()
        # Each entry is `feature << 33 | index in members << 1 | is_weak`.
        features = (rare_features >> np.uint64(33)).view(np.int64)
        sizes = np.diff(find_run_starts(features), append=len(rare_features))
        memberships = rare_features[np.repeat(sizes > 1, sizes)].view(np.int64) & (1 << 33) - 1
        sizes = sizes[sizes > 1]
        list_ids = np.repeat(np.arange(self._list_count, self._list_count + len(sizes)), sizes)
        self._memberships.append(members[memberships >> 1] << 32 | list_ids << 1 | memberships & 1)
        self._list_count += len(sizes)

    def build_lists(self) -> kernels.join.candidate_pairs.CandidateLists:
        entries = np.concatenate(self._memberships)
        return kernels.join.candidate_pairs.CandidateLists(
            *_sort_and_group((entries & _LOW_32_BITS) << 32 | entries >> 32, 2 * self._list_count),
            self._sublist_limits,
            *_sort_and_group(entries, len(self.global_rows)),
            self._buckets,
            self._starts,
            self._set_bounds,
            np.concatenate(self._sketches),
        )
