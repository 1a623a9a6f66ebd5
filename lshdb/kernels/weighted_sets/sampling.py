"""Consistent weighted sampling, as Ioffe improved it (ICWS, 2010).

For each hash, a token has r and c from Gamma(2, 1) and β from U(0, 1), all drawn by hashing. With
t = ⌊ln weight / r + β⌋, the sample is the token with the minimum ln a = ln c - r (t - β + 1). That
number depends on the token and t alone, so its bits serve as the hash.

Keys are part of the file format. Every operation here is one that IEEE 754 rounds in one way, and
the logarithm is a fixed polynomial, so they are the same on every machine.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Floats, Ints, Keys, Vectors, WeightedSets, Words, get_address
from lshdb.kernels.runtime.hashing import find_slot
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.lanes import (
    convert_lanes,
    floor,
    load_lanes,
    minimum,
    multiply_add,
    reinterpret_lanes,
    splat,
    store_lanes,
)
from lshdb.kernels.runtime.memory import get_array_address, get_float_bits, i64, keep_alive, u64
from lshdb.kernels.sets.minhash import band_signature

LANES = 32
_GROUP_BYTES = 4 * LANES
_CACHE_BYTES = 1 << 21
# The number of tokens whose draws are looked up together.
_TOKEN_BATCH = 32
# ln(1 + f) / f for f from √½ - 1 to √2 - 1, to about one part in a million; highest power first.
_LOG_COEFFICIENTS = (
    0.11657806,
    -0.1857384,
    0.20525444,
    -0.24920336,
    0.33313563,
    -0.50000877,
    1.000001,
)
_LN_2 = 0.6931471805599453
_ROOT_HALF_BITS = 0x3F3504F3

# The draws of recent tokens, which take most of the time to compute: a hash set of the tokens; for
# each slot its row of draws, then the number of rows in use; and those rows.
type DrawCache = tuple[Words, Keys, Vectors]


@inlined
def _splat_float(value: float) -> Any:
    return splat(np.float32(value), LANES)


@inlined
def _load_floats(address: int) -> Any:
    return load_lanes(address, np.float32, LANES)


@inlined
def _splat_uint32(value: int) -> Any:
    return splat(np.uint32(value), LANES)


@inlined
def _log(positive: Any) -> Any:
    shifted = reinterpret_lanes(positive, np.uint32) - _splat_uint32(_ROOT_HALF_BITS)
    exponent = reinterpret_lanes(shifted, np.int32) >> splat(np.int32(23), LANES)
    mantissa = reinterpret_lanes(
        (shifted & _splat_uint32(0x7FFFFF)) + _splat_uint32(_ROOT_HALF_BITS), np.float32
    )
    offset = mantissa - _splat_float(1.0)
    ratio = _splat_float(_LOG_COEFFICIENTS[0])
    for coefficient in _LOG_COEFFICIENTS[1:]:
        ratio = multiply_add(ratio, offset, _splat_float(coefficient))
    return multiply_add(convert_lanes(exponent, np.float32), _splat_float(_LN_2), ratio * offset)


@inlined
def _mix_state(state: Any) -> Any:
    return (state ^ state >> _splat_uint32(16)) * _splat_uint32(0x7FEB352D)


@inlined
def _draw_uniform(state: Any) -> tuple[Any, Any]:
    """Return the next state, and a number strictly between 0 and 1."""
    state = _mix_state(state)
    one_to_two = reinterpret_lanes(
        state >> _splat_uint32(9) | _splat_uint32(0x3F800000), np.float32
    )
    return state, one_to_two - _splat_float(1 - 2.0**-24)


@helper
def _compute_logarithms(weights: Floats) -> NDArray[np.float32]:
    """Return ln(weight) as float32, for weights in the whole range of float64."""
    size = len(weights) + LANES
    mantissas, exponents = np.ones(size, np.float32), np.zeros(size, np.float32)
    for index in range(len(weights)):
        # An inline frexp; a call takes five times as long. Scaling avoids subnormal numbers.
        is_small = weights[index] < 1
        bits = get_float_bits(weights[index] * (2.0**64 if is_small else 1.0))
        mantissas[index] = np.uint64(bits << u64(12) >> u64(12) | u64(1022 << 52)).view(np.float64)
        exponents[index] = i64(bits >> u64(52)) - 1022 - 64 * is_small
    for offset in range(0, 4 * len(weights), _GROUP_BYTES):
        logarithms = _log(_load_floats(get_array_address(mantissas) + offset))
        powers = _load_floats(get_array_address(exponents) + offset)
        store_lanes(
            get_array_address(mantissas) + offset,
            multiply_add(powers, _splat_float(_LN_2), logarithms),
        )
    keep_alive(exponents)
    return mantissas


@leaf
def _write_draws(feature: int, coefficients: Keys, draws: int) -> None:
    """For each group of hashes, write a token's -r, its β and its ln c."""
    low, high = _splat_uint32(feature), _splat_uint32(feature >> u64(32))
    for group in range(len(coefficients)):
        multipliers = load_lanes(get_array_address(coefficients[group, 0]), np.uint32, LANES)
        offsets = load_lanes(get_array_address(coefficients[group, 1]), np.uint32, LANES)
        state, first = _draw_uniform(_mix_state(low * multipliers + offsets) ^ high)
        state, second = _draw_uniform(state)
        state, third = _draw_uniform(state)
        state, fourth = _draw_uniform(state)
        state, beta = _draw_uniform(state)
        address = draws + 3 * _GROUP_BYTES * group
        store_lanes(address, _log(first * second))
        store_lanes(address + _GROUP_BYTES, beta)
        store_lanes(address + 2 * _GROUP_BYTES, _log(_splat_float(0.0) - _log(third * fourth)))


@leaf
def _find_draws(features: Words, coefficients: Keys, cache: DrawCache, addresses: Ints) -> None:
    """Write the address of each token's draws to `addresses`. A full cache is cleared first."""
    tokens, draw_rows, draws = cache
    if draw_rows[-1] + len(features) > len(draws):
        draw_rows[-1] = 0
        for slot in range(len(tokens)):
            tokens[slot] = 0
    for index in range(len(features)):
        slot = u64(find_slot(tokens, features[index]))
        if not tokens[slot]:
            tokens[slot], draw_rows[slot] = features[index], draw_rows[-1]
            _write_draws(features[index], coefficients, get_array_address(draws[draw_rows[-1]]))
            draw_rows[-1] += 1
        addresses[index] = get_array_address(draws[draw_rows[slot]])


@leaf
def _update_signature(
    addresses: Ints, log_weights: NDArray[np.float32], is_first: bool, signature: Keys
) -> None:
    """Lower each hash of `signature` to the minimum `ln a` of the tokens at `addresses`."""
    for offset in range(0, 4 * len(signature), _GROUP_BYTES):
        minimum_hash = (
            _splat_float(np.inf)
            if is_first
            else _load_floats(get_array_address(signature) + offset)
        )
        for index in range(len(addresses)):
            address = addresses[index] + 3 * offset
            minus_r, beta = _load_floats(address), _load_floats(address + _GROUP_BYTES)
            t = floor(beta - splat(log_weights[index], LANES) / minus_r)
            log_c = _load_floats(address + 2 * _GROUP_BYTES)
            minimum_hash = minimum(
                minimum_hash, multiply_add(minus_r, t + (_splat_float(1.0) - beta), log_c)
            )
        store_lanes(get_array_address(signature) + offset, minimum_hash)


def create_draw_cache(coefficients: Keys) -> DrawCache:
    width = 3 * len(coefficients) * LANES
    count = max(_CACHE_BYTES // (4 * width), _TOKEN_BATCH)
    slots = 2 << count.bit_length()
    buffer = np.empty(count * width + 16, np.float32)
    aligned = buffer[-get_address(buffer) % 64 // 4 :][: count * width].reshape(count, width)
    return np.zeros(slots, np.uint64), np.zeros(slots + 1, np.uint32), aligned


@kernel
def compute_bucket_keys(
    sets: WeightedSets, coefficients: Keys, hashes_per_key: int, tables: int, cache: DrawCache
) -> Keys:
    """Return the key of each set in each table.

    `coefficients` has the shape (groups, 2, LANES): multipliers, then offsets. `cache` belongs to
    those coefficients, and no other thread may be using it.
    """
    features, weights, starts = sets
    keys = np.empty((len(starts) - 1, tables), np.uint32)
    signature = np.empty(len(coefficients) * LANES, np.uint32)
    log_weights = _compute_logarithms(weights)
    addresses = np.empty(_TOKEN_BATCH, np.int64)
    for item in range(len(keys)):
        for start in range(starts[item], starts[item + 1], _TOKEN_BATCH):
            count = min(starts[item + 1] - start, _TOKEN_BATCH)
            _find_draws(features[start : start + count], coefficients, cache, addresses)
            _update_signature(
                addresses[:count], log_weights[start:], start == starts[item], signature
            )
        band_signature(signature, hashes_per_key, keys[item])
    return keys
