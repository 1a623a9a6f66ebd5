"""Writing, checking and reading the msgpack maps in which weighted sets are stored."""

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Ints, Words
from lshdb.common.limits import WEIGHT
from lshdb.kernels.runtime.hashing import GOLDEN_RATIO, hash_bytes
from lshdb.kernels.runtime.jit import helper, inlined, kernel
from lshdb.kernels.runtime.memory import (
    byteswap,
    copy_bytes,
    get_array_address,
    get_float_bits,
    grow_array,
    i64,
    keep_alive,
    load_u8,
    load_u64,
    store_u8,
    store_u64,
    u64,
)
from lshdb.kernels.storage.msgpack_walker import TOKEN, read_object_header

_UINT8, _INT8, _FLOAT64, _MAP16 = 0xCC, 0xD0, 0xCB, 0xDE


@inlined
def _read_weight(address: int, end: int) -> tuple[float, int]:
    """Return the weight at `address` and its size. A negative or non-numeric weight gives -1."""
    tag = load_u8(address)
    if tag == _FLOAT64 and address + 9 <= end:
        return np.uint64(byteswap(load_u64(address + 1))).view(np.float64), 9
    if tag <= 0x7F:
        return float(tag), 1
    size = read_object_header(address, end)[1]
    if not _UINT8 <= tag < _INT8:
        return -1.0, size
    number = u64(0)
    for byte in range(address + 1, address + size):
        number = number << u64(8) | u64(load_u8(byte))
    return float(number), size


@kernel
def split_maps(data: Bytes) -> tuple[Ints, int]:
    """Return the offsets of the maps in a packed array, and the first invalid map or -1."""
    base_address = get_array_address(data)
    end = base_address + len(data)
    _, size, count = read_object_header(base_address, end)
    starts = np.empty(count + 1, np.int64)
    address = base_address + size
    for row in range(count):
        starts[row] = address - base_address
        _, size, child_count = read_object_header(address, end)
        address += size
        for _ in range(child_count >> 1):
            object_type, size, _ = read_object_header(address, end)
            if object_type != TOKEN:
                return starts, row
            weight, length = _read_weight(address + size, end)
            if not 0 <= weight <= WEIGHT:
                return starts, row
            address += size + length
    starts[count] = address - base_address
    return starts, -1


@inlined
def _write_tagged_number(address: int, tag: int, number: int, size: int) -> int:
    """Write `tag` and a number of `size` bytes, overshooting by up to 7; return the end address."""
    store_u8(address, tag)
    store_u64(address + 1, byteswap(u64(number) << u64(64 - 8 * size)))
    return address + 1 + size


@kernel
def pack_rows(row_starts: Ints, columns: Ints, weights: Floats) -> tuple[Bytes, Ints, int]:
    """Return the rows of a CSR matrix as maps, their offsets, and the first invalid entry or -1.

    Integers take their shortest form, so that equal tokens have equal bytes.
    """
    data = np.empty(5 * len(row_starts) + 18 * len(columns) + 8, np.uint8)
    starts = np.zeros(len(row_starts), np.int64)
    address = get_array_address(data)
    for row in range(len(row_starts) - 1):
        count = row_starts[row + 1] - row_starts[row]
        address = (
            _write_tagged_number(address, _MAP16, count, 2)
            if count < 1 << 16
            else _write_tagged_number(address, _MAP16 + 1, count, 4)
        )
        for entry in range(row_starts[row], row_starts[row + 1]):
            if not 0 <= weights[entry] <= WEIGHT:
                return data, starts, entry
            column = columns[entry]
            if column <= 0x7F:
                store_u8(address, column)
                address += 1
            else:
                power = (column >= 1 << 8) + (column >= 1 << 16) + (column >= 1 << 32)
                address = _write_tagged_number(address, _UINT8 + power, column, 1 << power)
            address = _write_tagged_number(
                address, _FLOAT64, i64(get_float_bits(weights[entry])), 8
            )
        starts[row + 1] = address - get_array_address(data)
    return data[: starts[-1]], starts, -1


@helper
def extract_weighted_features(packed: Bytes) -> tuple[Words, Floats]:
    """Return the hashes of the tokens whose weights are above zero, and those weights."""
    address = get_array_address(packed)
    end = address + len(packed)
    _, size, child_count = read_object_header(address, end) if address < end else (0, 0, 0)
    capacity = (min(child_count, len(packed)) >> 1) + 1
    features, weights = np.empty(capacity, np.uint64), np.empty(capacity, np.float64)
    address += size
    count = 0
    while address < end and count < capacity:
        size = read_object_header(address, end)[1]
        if address + size == end:
            break
        features[count] = max(hash_bytes(address, size), u64(1))
        weights[count], length = _read_weight(address + size, end)
        count += 0 < weights[count] <= WEIGHT
        address += size + length
    keep_alive(packed)
    if count == 0:  # So that empty sets equal each other and nothing else.
        features[0], weights[0], count = GOLDEN_RATIO, 1.0, 1
    return features[:count], weights[:count]


@kernel
def extract_weighted_batch(values: Bytes, starts: Ints) -> tuple[Words, Floats, Ints]:
    """Return the features and weights of a batch, and each item's offset in them."""
    feature_starts = np.zeros(len(starts), np.int64)
    if len(starts) == 2:  # A copy would double the memory of a large value.
        features, weights = extract_weighted_features(values[starts[0] : starts[1]])
        feature_starts[1] = len(features)
        return features, weights, feature_starts
    capacity = (starts[-1] - starts[0]) // 8 + 8
    features, weights = np.empty(capacity, np.uint64), np.empty(capacity, np.float64)
    count = 0
    for row in range(len(starts) - 1):
        item_features, item_weights = extract_weighted_features(
            values[starts[row] : starts[row + 1]]
        )
        end = count + len(item_features)
        if end > len(features):
            features, weights = grow_array(features, end), grow_array(weights, end)
        copy_bytes(
            get_array_address(features) + 8 * count,
            get_array_address(item_features),
            8 * len(item_features),
        )
        copy_bytes(
            get_array_address(weights) + 8 * count,
            get_array_address(item_weights),
            8 * len(item_features),
        )
        keep_alive(item_features)
        keep_alive(item_weights)
        feature_starts[row + 1] = count = end
    return features[:count], weights[:count], feature_starts
