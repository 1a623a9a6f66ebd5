"""MinHash queries from their encoded form to packed hits, in one call.

Each call from Python costs a microsecond or two, and in a worker thread a wait for the GIL. Each
argument adds to that, so all that a reader and the search parameters determine is in one plan.
"""

import struct

import numpy as np

from lshdb.common.arrays import Ints, Ragged
from lshdb.common.kernel_abi import COUNTERS
from lshdb.kernels.runtime.byte_strings import convert_to_bytes, wrap_bytes
from lshdb.kernels.runtime.jit import inlined, kernel
from lshdb.kernels.runtime.memory import wrap_array
from lshdb.kernels.sets.features import TOKENS, extract_batch_features
from lshdb.kernels.sets.minhash import LANES, compute_bucket_keys
from lshdb.kernels.sets.search import estimate_search_cost, search_jaccard
from lshdb.kernels.storage.item_headers import pack_hits
from lshdb.kernels.storage.msgpack_walker import split_array

# The int64 fields of a plan. Each of the first three is an array's address, its length and its
# width. Two float64 follow: the threshold, and the nanoseconds that a batch may cost.
SEGMENTS, AUXILIARY, COEFFICIENTS, TOKENISER = 0, 3, 6, 9
HASHES_PER_KEY, TABLE_COUNT, IGNORED_BITS, K, THRESHOLD = range(13, 18)
PLAN_FORMAT = struct.Struct(f"={THRESHOLD}q2d")

_COUNTER_COUNT = len(COUNTERS)


@inlined
def _wrap_table(plan: Ints, field: int) -> Ints:
    address, length, width = plan[field], plan[field + 1], plan[field + 2]
    return wrap_array(address, length * width, np.int64).reshape((length, width))


@kernel
def query_packed_hits(plan_bytes: bytes, value_bytes: bytes, start_bytes: bytes) -> bytes:
    """Return the packed hits; no bytes if a batch would cost more than the plan allows.

    `start_bytes` are the int64 offsets of the queries. Without any, there is one query: a text,
    or a msgpack array that holds one set. A set with an invalid token also gives no bytes.
    """
    plan, values = wrap_bytes(plan_bytes).view(np.int64), wrap_bytes(value_bytes)
    value_starts = wrap_bytes(start_bytes).view(np.int64)
    threshold, max_cost = plan[THRESHOLD:].view(np.float64)
    segments, auxiliary = _wrap_table(plan, SEGMENTS), _wrap_table(plan, AUXILIARY)
    group_count = plan[COEFFICIENTS + 1]
    flat_coefficients = wrap_array(plan[COEFFICIENTS], group_count * 2 * LANES, np.uint32)
    coefficients = flat_coefficients.reshape((group_count, 2, LANES))
    tokeniser = plan[TOKENISER], plan[TOKENISER + 1], plan[TOKENISER + 2], plan[TOKENISER + 3]
    if not len(value_starts) and tokeniser[0] == TOKENS:
        value_starts, invalid_row = split_array(values, 1, True)
        if invalid_row >= 0:
            return convert_to_bytes(values[:0])
    elif not len(value_starts):
        value_starts = np.zeros(2, np.int64)
        value_starts[1] = len(values)
    features, starts = extract_batch_features(values, value_starts, tokeniser)
    keys = compute_bucket_keys(
        features, starts, coefficients, plan[HASHES_PER_KEY], plan[TABLE_COUNT]
    )
    queries, probe = Ragged(features, starts), (keys, plan[IGNORED_BITS])
    if len(keys) > 1:
        cost = estimate_search_cost(segments, auxiliary, queries, probe, threshold, max_cost)
        if cost > max_cost:
            return convert_to_bytes(values[:0])
    counts = np.zeros(_COUNTER_COUNT, np.int64)
    encoded_queries, limits = Ragged(values, value_starts), (threshold, plan[K])
    match_starts, global_rows, scores = search_jaccard(
        segments, auxiliary, tokeniser, queries, encoded_queries, probe, limits, counts
    )
    return convert_to_bytes(pack_hits(segments, match_starts, global_rows, scores))
