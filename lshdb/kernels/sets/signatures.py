"""Signatures that bound the Jaccard similarity from above, so that candidates are rejected unread.

A *bitmap signature* has 64 bits, and each feature sets one. A bit that only one of two sets has
stands for a feature that the other lacks.

A *parity signature* has at least two bits per distinct feature, and each of those flips one. Two
signatures of equal length then differ in no more bits than the sets differ in features, whatever
they share. A stored one is the uint32 count of distinct features, then the bits. XOR of its two
halves gives the signature of half the length.
"""

import numpy as np

from lshdb.common.arrays import Bytes, Flags, Ints, Words
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.memory import (
    get_array_address,
    grow_array,
    i64,
    load_u32,
    load_u64,
    popcount,
    prefetch,
    store_u64,
    u64,
    wrap_array,
)
from lshdb.kernels.sets.distinct import remove_duplicates
from lshdb.kernels.sets.features import Tokeniser, extract_features
from lshdb.kernels.storage.columns import get_record_address, locate_stored_record, read_record
from lshdb.kernels.storage.postings import read_posting

# A larger value would set nearly all 64 bits.
_MAX_BITMAP_VALUE_BYTES = 512
_MIN_PARITY_WORDS, _MAX_PARITY_WORDS = 2, 1 << 14
_COUNT_BYTES = 4
_FILTER_BATCH = 64


@leaf
def _compute_bitmap_signature(features: Words) -> int:
    signature = u64(0)
    for feature in features:
        signature |= u64(1) << (feature >> u64(58))
    return signature


@kernel
def compute_bitmap_signatures(
    values: int, start_row: int, end_row: int, tokeniser: Tokeniser
) -> Words:
    """Return the bitmap signature of each row in a range; 0 for a large value."""
    signatures = np.zeros(end_row - start_row, np.uint64)
    for row in range(start_row, end_row):
        address, size, is_compressed = locate_stored_record(values, row)
        if size <= _MAX_BITMAP_VALUE_BYTES and not is_compressed:
            features = extract_features(wrap_array(address, size, np.uint8), tokeniser)
            signatures[row - start_row] = _compute_bitmap_signature(features)
    return signatures


@leaf
def filter_by_bitmap(rows: Ints, signatures: int, query: Words, size: int, threshold: float) -> int:
    """Move the rows that may reach `threshold` to the front of `rows`; return their count.

    `size` is the number of distinct features in `query`.
    """
    count, query_bits = 0, _compute_bitmap_signature(query)
    for row in rows:  # `count` never passes the read index.
        bits = load_u64(get_record_address(signatures, row))
        max_score = (size - popcount(query_bits & ~bits)) / (size + popcount(bits & ~query_bits))
        rows[u64(count)] = row
        count += (max_score >= threshold) | (bits == u64(0))
    return count


@kernel
def mark_hot_rows(postings: int, start: int, min_bucket_size: int, is_hot: Flags) -> None:
    """Mark the rows in large buckets of the table whose first posting has the index `start`."""
    end, index = start + len(is_hot), start
    while index + min_bucket_size <= end:
        key, _ = read_posting(postings, index + min_bucket_size - 1)
        bucket_start = index + min_bucket_size - 1
        while bucket_start > index and read_posting(postings, bucket_start - 1)[0] == key:
            bucket_start -= 1
        # `index` is always the start of a bucket, and no large one starts before `bucket_start`.
        is_large, index = bucket_start == index, bucket_start
        while is_large and index < end and read_posting(postings, index)[0] == key:
            is_hot[min(read_posting(postings, index)[1], len(is_hot) - 1)] = True
            index += 1


@inlined
def _count_parity_words(feature_count: float) -> int:
    word_count = _MIN_PARITY_WORDS
    while 32 * word_count < feature_count and word_count < _MAX_PARITY_WORDS:
        word_count *= 2
    return word_count


@leaf
def _write_parity_bits(features: Words, target: int, word_count: int) -> None:
    """Write the signature of distinct `features`, among which zeros are ignored."""
    for address in range(target, target + 8 * word_count, 8):
        store_u64(address, u64(0))
    for feature in features:
        address = target + 8 * i64(feature >> u64(6) & u64(word_count - 1))
        store_u64(address, load_u64(address) ^ u64(feature != u64(0)) << (feature & u64(63)))


@kernel
def compute_parity_signatures(
    values: int, start_row: int, is_hot: Flags, tokeniser: Tokeniser
) -> tuple[Bytes, Ints]:
    """Return a record for each row from `start_row`, and their offsets. It is empty unless hot."""
    data, starts = np.empty(1 << 16, np.uint8), np.zeros(len(is_hot) + 1, np.int64)
    for index in range(len(is_hot)):
        start = end = starts[index]
        if is_hot[index]:
            features = extract_features(read_record(values, start_row + index), tokeniser)
            count = remove_duplicates(features, features)
            word_count = _count_parity_words(count)
            end += _COUNT_BYTES + 8 * word_count
            if end > len(data):
                data = grow_array(data, end)
            target = get_array_address(data) + start
            store_u64(target, u64(count))
            _write_parity_bits(features[:count], target + _COUNT_BYTES, word_count)
        starts[index + 1] = end
    return data[: starts[-1]], starts


@helper
def compute_query_parities(slots: Words, size: int, threshold: float) -> Words:
    """Return a query's signatures in all lengths that a match can have: n words at `[n:2 * n]`.

    `slots` is the hash set of its `size` features.
    """
    word_count = _count_parity_words(size / threshold + 1)
    parities = np.empty(2 * word_count, np.uint64)
    _write_parity_bits(slots, get_array_address(parities) + 8 * word_count, word_count)
    while word_count > _MIN_PARITY_WORDS:
        word_count //= 2
        for index in range(word_count, 2 * word_count):
            parities[index] = parities[index + word_count] ^ parities[index + 2 * word_count]
    return parities


@inlined
def _count_different_bits(first: int, second: int, word_count: int) -> int:
    """Return the Hamming distance of an even number of words at two addresses."""
    distance = 0
    for offset in range(0, 8 * word_count, 16):
        distance += popcount(load_u64(first + offset) ^ load_u64(second + offset))
        distance += popcount(load_u64(first + offset + 8) ^ load_u64(second + offset + 8))
    return distance


@helper
def filter_by_parity(
    rows: Ints, signatures: int, parities: Words, query_size: int, threshold: float
) -> int:
    """Move the rows that may reach `threshold` to the front of `rows`; return their count."""
    records, count = np.empty((_FILTER_BATCH, 2), np.int64), 0
    for start in range(0, len(rows), _FILTER_BATCH):
        batch_size = min(_FILTER_BATCH, len(rows) - start)
        for index in range(batch_size):  # Locating them first lets their cache misses overlap.
            record, size, _ = locate_stored_record(signatures, rows[u64(start + index)])
            # The word count is even, and must be so even if the record is corrupt.
            records[index, 0], records[index, 1] = record, ((size - _COUNT_BYTES) >> 4) * 2
            prefetch(record)
            prefetch(record + size - 1)
        for index in range(batch_size):
            rows[u64(count)] = rows[u64(start + index)]
            record, word_count = records[index, 0], records[index, 1]
            if word_count < _MIN_PARITY_WORDS:
                count += 1
                continue
            stored_size = load_u32(record)
            difference = abs(stored_size - query_size)
            if 2 * word_count <= len(parities):
                query = get_array_address(parities) + 8 * word_count
                distance = _count_different_bits(query, record + _COUNT_BYTES, word_count)
                difference = max(difference, distance)
            # For a symmetric difference d, the similarity is (|A| + |B| - d) / (|A| + |B| + d).
            total = stored_size + query_size
            count += (total - difference) / (total + difference) >= threshold
    return count
