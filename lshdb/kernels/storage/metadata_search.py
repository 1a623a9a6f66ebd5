"""Looking up term ranges in the metadata columns, and row bitmaps.

A row bitmap covers all the segments of a reader. Segment `i` starts at the word `word_offsets[i]`,
so that its slice of a bitmap can serve as its exclusion bitmap.
"""

import numpy as np

from lshdb.common.arrays import Bytes, Ints, Words
from lshdb.common.kernel_abi import BASE_ROW, EXCLUDED, ROWS
from lshdb.common.term_layout import (
    POSTING_COUNT,
    POSTING_INDEX_BYTES,
    START_POSTING,
    START_ROW,
    START_TERM,
    TERM_COUNT,
)
from lshdb.errors import CorruptionError
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.memory import (
    copy_bytes,
    count_trailing_zeros,
    get_array_address,
    load_i64,
    load_u8,
    load_u32,
    popcount,
    store_u8,
    u64,
)
from lshdb.kernels.storage.columns import (
    get_record_address,
    get_row_count,
    locate_record_run,
    locate_stored_record,
)
from lshdb.kernels.storage.metadata_terms import compare_terms

_DAMAGED = "the metadata columns of a segment are inconsistent; run `lshdb check`"


@inlined
def _locate_term(terms: int, index: int) -> tuple[int, int]:
    record, size, _ = locate_stored_record(terms, index)
    if size < POSTING_INDEX_BYTES:
        raise CorruptionError(_DAMAGED)
    return record, size - POSTING_INDEX_BYTES


@helper
def _find_term(terms: int, start: int, end: int, bound: int, bound_size: int, step: int) -> int:
    """Return the first index in `start:end` whose term is at least `bound`, or `end`.

    Probes are at most `step` from `start`, and `step` doubles: 1 gives an exponential search.
    """
    while start < end:
        probe = start + min(step - 1, (end - start) >> 1)
        record, size = _locate_term(terms, probe)
        if compare_terms(record + POSTING_INDEX_BYTES, size, bound, bound_size) < 0:
            start, step = probe + 1, min(2 * step, 1 << 40)
        else:
            end = probe
    return start


@helper
def _mark_postings(
    rows: int, start: int, end: int, bitmap: int, start_row: int, row_count: int
) -> None:
    while start < end:
        address, run_length = locate_record_run(rows, start)
        run_length = min(run_length, end - start)
        for posting in range(address, address + 2 * run_length, 2):
            row = start_row + (load_u8(posting) | load_u8(posting + 1) << 8)
            if row >= row_count:
                raise CorruptionError(_DAMAGED)
            store_u8(bitmap + (row >> 3), load_u8(bitmap + (row >> 3)) | 1 << (row & 7))
        start += run_length


@kernel
def mark_term_ranges(
    sources: Ints, word_offsets: Ints, bounds: Bytes, starts: Ints, bitmap: Words
) -> int:
    """Set the bit of each row that has a term in a range; return the number of postings read.

    Range `i` is from record `2 * i` of the ragged `bounds` to, but excluding, record `2 * i + 1`.
    A row of `sources` has a segment's pointers to `term_layout.COLUMNS`, then its row count.
    """
    marked_count = 0
    for source in range(len(sources)):
        stripes, terms, rows = sources[source, 0], sources[source, 1], sources[source, 2]
        row_count = sources[source, 3]
        words = get_array_address(bitmap) + 8 * word_offsets[source]
        for stripe_index in range(get_row_count(stripes) if stripes and terms and rows else 0):
            stripe = get_record_address(stripes, stripe_index)
            start_row = load_i64(stripe + 8 * START_ROW)
            start_term = load_i64(stripe + 8 * START_TERM)
            end_term = start_term + load_i64(stripe + 8 * TERM_COUNT)
            base = load_i64(stripe + 8 * START_POSTING)
            posting_count = load_i64(stripe + 8 * POSTING_COUNT)
            if (start_row | start_term | base | posting_count) < 0 or (
                end_term > get_row_count(terms) or base + posting_count > get_row_count(rows)
            ):
                raise CorruptionError(_DAMAGED)
            for index in range(0, len(starts) - 1, 2):
                low = get_array_address(bounds) + starts[index]
                high = get_array_address(bounds) + starts[index + 1]
                high_size = starts[index + 2] - starts[index + 1]
                first = _find_term(terms, start_term, end_term, low, high - low, end_term)
                last = _find_term(terms, first, end_term, high, high_size, 1)
                if first < last:
                    start, end = load_u32(_locate_term(terms, first)[0]), posting_count
                    if last < end_term:
                        end = min(end, load_u32(_locate_term(terms, last)[0]))
                    _mark_postings(rows, base + start, base + end, words, start_row, row_count)
                    marked_count += end - start
    return marked_count


@kernel
def apply_patch_bits(bitmap: Words, unpatched: Words, target_bits: Ints) -> None:
    """Replace the bit of each patched row with the bit of its newest header patch.

    The words of `bitmap` after the first `len(unpatched)` belong to the patches. `target_bits` maps
    each of their bits to the bit that it replaces, or to -1 if a newer patch supersedes it.
    """
    for index in range(len(unpatched)):
        bitmap[index] &= unpatched[index]
    for index in range(len(bitmap) - len(unpatched)):
        word = bitmap[len(unpatched) + index]
        while word:
            target = target_bits[64 * index + count_trailing_zeros(word)]
            if target >= 0:
                bitmap[target >> 6] |= u64(1) << u64(target & 63)
            word &= word - u64(1)


@kernel
def exclude_unselected(segments: Ints, word_offsets: Ints, selected: Words) -> tuple[Words, Ints]:
    """Return the bitmap of the rows that are excluded or not `selected`, and each live count."""
    excluded = np.zeros(word_offsets[len(segments)], np.uint64)
    live_counts = np.zeros(len(segments), np.int64)
    for segment in range(len(segments)):
        start, end = word_offsets[segment], word_offsets[segment + 1]
        row_count = segments[segment, ROWS]
        words, selected_words = excluded[start:end], selected[start:end]
        if segments[segment, EXCLUDED]:
            copy_bytes(get_array_address(words), segments[segment, EXCLUDED], (row_count + 7) >> 3)
        if row_count & 63:
            words[-1] |= ~u64(0) << u64(row_count & 63)
        excluded_count = 0
        for index in range(len(words)):
            words[index] |= ~selected_words[index]
            excluded_count += popcount(words[index])
        live_counts[segment] = 64 * len(words) - excluded_count
    return excluded, live_counts


@kernel
def list_included_rows(
    segments: Ints, word_offsets: Ints, excluded: Words, start_row: int, max_count: int
) -> Ints:
    """Return the first `max_count` global rows, from `start_row` on, that are not `excluded`."""
    global_rows = np.empty(max_count, np.int64)
    count = 0
    for segment in range(len(segments)):
        base_row, start = segments[segment, BASE_ROW], word_offsets[segment]
        for index in range(max(0, start_row - base_row) >> 6, word_offsets[segment + 1] - start):
            word = ~excluded[start + index]
            while word:
                if count == max_count:
                    return global_rows
                global_rows[count] = base_row + 64 * index + count_trailing_zeros(word)
                count += global_rows[count] >= start_row
                word &= word - u64(1)
    return global_rows[:count]
