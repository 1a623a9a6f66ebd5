"""MinHash signatures, and the bucket keys made from them."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lshdb.common.arrays import Ints, Keys, Words
from lshdb.kernels.runtime.hashing import GOLDEN_RATIO
from lshdb.kernels.runtime.jit import helper, kernel
from lshdb.kernels.runtime.memory import (
    I32,
    I64,
    define_intrinsic,
    emit_load,
    emit_store,
    get_array_address,
    u64,
)

LANES = 64
# A key ends in one field of this size for each of its last FIELD_COUNT hashes. Ignoring a field
# gives the bucket of a table with one hash fewer per key, which widens a query's probe.
FIELD_BITS = 5
FIELD_COUNT = 4

_VECTOR = ir.VectorType(I32, LANES)


@define_intrinsic(types.void, types.int64, types.int64, types.int64, types.int64)
def _compute_minima(
    builder: Any, features: Any, count: Any, coefficients: Any, minima: Any
) -> None:
    """Store min(`a * x + b` mod 2³²) over the features' high halves x, for LANES pairs (a, b)."""
    multipliers = emit_load(builder, coefficients, _VECTOR)
    offsets = emit_load(builder, builder.add(coefficients, I64(4 * LANES)), _VECTOR)
    minimum = cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, [-1] * LANES))
    with cgutils.for_range(builder, count) as loop:
        feature_address = builder.add(
            features, builder.add(builder.mul(loop.index, I64(8)), I64(4))
        )
        lane = builder.insert_element(
            _VECTOR(None), emit_load(builder, feature_address, I32), I32(0)
        )
        broadcast = builder.shuffle_vector(lane, lane, _VECTOR(None))
        hashes = builder.add(builder.mul(broadcast, multipliers), offsets)
        is_lower = builder.icmp_unsigned("<", hashes, builder.load(minimum))
        builder.store(builder.select(is_lower, hashes, builder.load(minimum)), minimum)
    emit_store(builder, minima, builder.load(minimum))


@helper
def compute_signature(features: Words, coefficients: Keys, signature: Keys) -> None:
    """`coefficients` has the shape (groups, 2, LANES): multipliers, then offsets."""
    for group in range(len(coefficients)):
        target = get_array_address(signature) + 4 * LANES * group
        _compute_minima(
            get_array_address(features),
            len(features),
            get_array_address(coefficients[group]),
            target,
        )


@helper
def band_signature(signature: Keys, hashes_per_key: int, keys: Keys) -> None:
    """Combine each run of `hashes_per_key` hashes into one key."""
    for table in range(len(keys)):
        state = key = u64(0)
        for hash_index in range(hashes_per_key):
            state = (
                state ^ state >> u64(32) ^ u64(signature[u64(table * hashes_per_key + hash_index)])
            ) * GOLDEN_RATIO
            remaining_count = hashes_per_key - 1 - hash_index
            if hash_index == 0 or remaining_count >= FIELD_COUNT:
                key = state >> u64(32 + FIELD_BITS * min(remaining_count, FIELD_COUNT))
            else:
                key = key << u64(FIELD_BITS) | state >> u64(64 - FIELD_BITS)
        keys[table] = key


@kernel
def compute_bucket_keys(
    features: Words, starts: Ints, coefficients: Keys, hashes_per_key: int, tables: int
) -> Keys:
    keys = np.empty((len(starts) - 1, tables), np.uint32)
    signature = np.empty(len(coefficients) * LANES, np.uint32)
    for item in range(len(keys)):
        compute_signature(features[starts[item] : starts[item + 1]], coefficients, signature)
        band_signature(signature, hashes_per_key, keys[item])
    return keys
