"""Reading the features of stored items, and removing duplicate features in bounded memory."""

import numpy as np

from lshdb.common.arrays import Ints, Words
from lshdb.common.kernel_abi import VALUES
from lshdb.kernels.runtime.hashing import add_to_hash_set, create_hash_set
from lshdb.kernels.runtime.jit import helper, kernel, leaf
from lshdb.kernels.runtime.memory import copy_bytes, get_array_address, grow_array, keep_alive, u64
from lshdb.kernels.sets.features import Tokeniser, extract_features
from lshdb.kernels.storage.columns import read_record, split_global_row

#: The maximum number of features in one hash set, which then takes 128 MiB.
MAX_HASH_SET_SIZE = 1 << 22


@leaf
def _zero_duplicates(features: Words, slots: Words, mask: int, partition: int) -> bool:
    """Zero the duplicates whose bits in `mask` equal `partition`; false if `slots` is too small."""
    free_count = len(slots) // 2
    for index, feature in enumerate(features):
        if feature & u64(mask) == u64(partition) and feature:
            is_new = add_to_hash_set(slots, feature)
            features[index] = feature if is_new else u64(0)
            free_count -= is_new
            if free_count == 0:
                return False
    return True


@helper
def remove_duplicates(features: Words, output: Words) -> int:
    """Copy each feature's first occurrence to `output`, in order, and return their count.

    `output` may overlap `features` if it does not start after it.
    """
    count = 0
    if len(features) <= MAX_HASH_SET_SIZE:
        slots = create_hash_set(len(features))
        for feature in features:
            output[u64(count)] = feature
            count += add_to_hash_set(slots, feature)
        return count
    partition, partition_count, capacity = 0, 2, MAX_HASH_SET_SIZE
    while partition_count * capacity < len(features):
        partition_count *= 2
    while partition < partition_count:
        if _zero_duplicates(features, create_hash_set(capacity), partition_count - 1, partition):
            partition += 1
        else:
            capacity *= 2
    for feature in features:
        output[u64(count)] = feature
        count += feature != u64(0)
    return count


@kernel
def remove_batch_duplicates(features: Words, starts: Ints) -> tuple[Words, Ints]:
    """Pack each item's distinct features together, in place. Returns them and their offsets."""
    distinct_starts = np.zeros(len(starts), np.int64)
    count = 0
    for item in range(len(starts) - 1):
        count += remove_duplicates(features[starts[item] : starts[item + 1]], features[count:])
        distinct_starts[item + 1] = count
    return features[:count], distinct_starts


@kernel
def remove_adjacent_duplicates(features: Words) -> int:
    """Move the distinct values of a sorted, non-empty array to its front; return their count."""
    count = 1
    for index in range(1, len(features)):
        features[u64(count)] = features[index]
        count += features[u64(count)] != features[u64(count - 1)]
    return count


@kernel
def read_features(segments: Ints, global_rows: Ints, tokeniser: Tokeniser) -> tuple[Words, Ints]:
    """Return the features of the stored items at `global_rows`, and each item's offset in them."""
    features, starts = np.empty(1 << 16, np.uint64), np.zeros(len(global_rows) + 1, np.int64)
    for index in range(len(global_rows)):
        segment, row = split_global_row(segments, global_rows[index])
        item_features = extract_features(read_record(segments[segment, VALUES], row), tokeniser)
        starts[index + 1] = starts[index] + len(item_features)
        if len(global_rows) == 1:  # A copy would double the memory of a large item.
            return item_features, starts
        if starts[index + 1] > len(features):
            features = grow_array(features, starts[index + 1])
        target = get_array_address(features) + 8 * starts[index]
        copy_bytes(target, get_array_address(item_features), 8 * len(item_features))
        keep_alive(item_features)
    return features[: starts[-1]], starts
