"""Candidate generation for the bucket join: an incremental scan of each item's lists."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Floats, Ints, Keys, Words
from lshdb.kernels.join.match_graph import find_root
from lshdb.kernels.runtime.jit import kernel, leaf
from lshdb.kernels.runtime.memory import i64, popcount, u64


class CandidateLists(NamedTuple):
    """Each list has a sublist `2 * list` of strong members and `2 * list + 1` of weak ones.

    Sublist `s` is `members[sublist_starts[s]:sublist_starts[s + 1]]`, ascending.
    `sublist_limits[s]` holds its lowest `min_overlap` and its highest `overlap_slack`. Sublists
    beyond `sublist_limits` belong to rare features. A pair from one of those counts only if the
    items share a bucket, so the result does not depend on bucket sizes. `sublists` and `buckets`
    list those of each item, ascending. `set_bounds` has the dtype `prefix_filter.SET_BOUNDS`, and
    is zero for an item in no hot bucket.
    """

    members: Keys
    sublist_starts: Ints
    sublist_limits: Floats
    sublists: Keys
    item_starts: Ints
    buckets: Keys
    bucket_starts: Ints
    set_bounds: NDArray[Any]
    sketches: Words


class ScanState(NamedTuple):
    """The progress of a scan of `CandidateLists`.

    An item has been paired with all items below its cursor, and one scan takes at most its quota
    from each sublist. Items in its own tree of `parents`, or in the last node's tree, are skipped,
    and `skips` caches the lengths of such runs. `seen` stamps the items of the current scan; its
    last element is the scan counter.
    """

    cursors: Ints
    quotas: Ints
    parents: Ints
    skips: Keys
    seen: Ints


@leaf
def _compute_sketch_distance(words: Words, a: int, a_size: int, b: int, b_size: int) -> int:
    """Return the Hamming distance of two sketches, after XOR-folding the longer to equal size."""
    if a_size > b_size:
        a, a_size, b, b_size = b, b_size, a, a_size
    distance = 0
    if a_size == b_size:
        for word in range(a_size):
            distance += popcount(words[u64(a + word)] ^ words[u64(b + word)])
        return distance
    for word in range(a_size):
        folded = words[a + word]
        for other in range(b + word, b + b_size, a_size):
            folded ^= words[other]
        distance += popcount(folded)
    return distance


@leaf
def _have_common_bucket(buckets: Keys, starts: Ints, a: int, b: int) -> bool:
    first, second = starts[a], starts[b]
    while first < starts[a + 1] and second < starts[b + 1]:
        left, right = buckets[first], buckets[second]
        if left == right:
            return True
        first, second = first + (left < right), second + (right < left)
    return False


@leaf
def _skip_run(members: Keys, skips: Keys, parents: Ints, entry: int, stop: int, root: int) -> int:
    """Return the next entry outside the tree `root`. Trees only grow, so the jump is cached."""
    end = entry
    while end < stop and find_root(parents, i64(members[end])) == root:
        end += 1 + skips[end]
    while entry < end:
        next_entry = entry + 1 + skips[entry]
        skips[entry] = end - entry - 1
        entry = next_entry
    return end


@leaf
def _find_lower_bound(members: Keys, first: int, stop: int, item: int) -> int:
    while item and first < stop:
        middle = (first + stop) >> 1
        first, stop = (middle + 1, stop) if members[middle] < item else (first, middle)
    return first


@leaf
def _passes_filters(lists: CandidateLists, sublist: int, a: int, b: int) -> bool:
    a_bounds, b_bounds = lists.set_bounds[u64(a)], lists.set_bounds[u64(b)]
    distance = _compute_sketch_distance(
        lists.sketches,
        a_bounds.sketch_start,
        a_bounds.sketch_words,
        b_bounds.sketch_start,
        b_bounds.sketch_words,
    )
    max_difference = a_bounds.max_difference + b_bounds.max_difference
    if distance * min(a_bounds.min_weight, b_bounds.min_weight) > max_difference:
        return False
    return sublist < len(lists.sublist_limits) or _have_common_bucket(
        lists.buckets, lists.bucket_starts, a, b
    )


@leaf
def _scan_item_lists(
    lists: CandidateLists,
    state: ScanState,
    query_item: int,
    scan_id: int,
    candidates: Ints,
    count: int,
) -> tuple[int, int]:
    """Append the item's next candidates at `candidates[count:]`; return the count and steps.

    The earliest items of all its lists are taken first, because they are the likeliest to be kept.
    """
    members, parents, seen = lists.members, state.parents, state.seen
    item_root, skipped_root = find_root(parents, query_item), len(parents) - 1
    set_bounds, start, end_item, step_count = lists.set_bounds[query_item], count, query_item, 0
    for membership in range(lists.item_starts[query_item], lists.item_starts[query_item + 1]):
        item_sublist = i64(lists.sublists[membership])
        for sublist in range(item_sublist & ~1, (item_sublist | 1) + 1 - (item_sublist & 1)):
            if sublist < len(lists.sublist_limits) and (
                set_bounds.overlap_slack < lists.sublist_limits[sublist, 0]
                or set_bounds.min_overlap > lists.sublist_limits[sublist, 1]
            ):
                continue
            stop, quota = lists.sublist_starts[sublist + 1], state.quotas[query_item]
            entry = _find_lower_bound(
                members, lists.sublist_starts[sublist], stop, state.cursors[query_item]
            )
            while entry < stop and members[u64(entry)] < end_item:
                other = i64(members[u64(entry)])
                step_count += 1
                if seen[u64(other)] >> 1 != scan_id:
                    root = find_root(parents, other)
                    if root == item_root or root == skipped_root:  # noqa: SIM109
                        entry = _skip_run(members, state.skips, parents, entry, stop, root)
                        continue
                    is_candidate = _passes_filters(lists, sublist, query_item, other)
                    seen[u64(other)], candidates[u64(count)] = 2 * scan_id + is_candidate, other
                    count += is_candidate
                if seen[u64(other)] & 1:
                    end_item = other if quota == 0 else end_item
                    quota -= 1
                entry += 1
    state.cursors[query_item], write_index = end_item, start
    for index in range(start, count):
        candidates[write_index] = candidates[index]
        write_index += candidates[index] < end_item
    return write_index, step_count


@kernel
def generate_candidates(
    lists: CandidateLists, state: ScanState, query_items: Ints, max_pairs: int, max_steps: int
) -> tuple[Ints, Ints]:
    """Scan `query_items` until a limit is reached; return their candidate counts and candidates."""
    candidates, count = np.empty(max_pairs + len(state.parents), np.int64), 0
    counts, scan_count, step_count = np.empty(len(query_items), np.int64), 0, 0
    while scan_count < len(query_items) and count < max_pairs and step_count < max_steps:
        state.seen[-1] += 1
        new_count, scan_steps = _scan_item_lists(
            lists, state, query_items[scan_count], state.seen[-1], candidates, count
        )
        counts[scan_count] = new_count - count
        count, scan_count, step_count = new_count, scan_count + 1, step_count + scan_steps
    return counts[:scan_count], candidates[:count]
