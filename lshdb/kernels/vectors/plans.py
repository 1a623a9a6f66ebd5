"""Search requests: the options of a search and a plan for each segment, as one byte string.

Passing a kernel a segment's arrays themselves would take a tenth of a query's time, so a request
holds their addresses. Whoever packs one must keep those arrays alive.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Ints, Vectors, get_address
from lshdb.common.kernel_abi import CORE_COLUMNS, HEADERS
from lshdb.kernels.runtime.byte_strings import convert_to_bytes, wrap_bytes
from lshdb.kernels.runtime.jit import helper, inlined
from lshdb.kernels.runtime.memory import get_array_address, i64, wrap_array
from lshdb.kernels.storage.item_headers import pack_hits
from lshdb.kernels.vectors.metrics import find_invalid_row
from lshdb.kernels.vectors.scoring import (
    KernelResult,
    QueryBatch,
    SearchOptions,
    create_batch,
    sort_heaps,
)

#: A record of `PlanLayout.dtype`.
type Plan = Any
#: What a search kernel returns: packed hits (or no bytes), the `methods` of its result, and the
#: result itself unless the hits are packed. With neither of the two, a query is invalid.
type SearchResponse = tuple[bytes, int, KernelResult | None]

_SEGMENT_FIELDS = HEADERS + len(CORE_COLUMNS)
_PLAN_HEADER = struct.Struct("=qq")


class RequestFields(NamedTuple):
    dim: int
    #: The address and the length of the reader's segment table.
    segments: int
    segment_count: int
    #: Hits are packed if there are fewer than this, so 0 packs none. Otherwise the queries are
    #: also validated.
    packing_limit: int


def _get_field_codes(*record_types: Any) -> dict[str, str]:
    return {
        name: "d" if annotation is float else "q"
        for record_type in record_types
        for name, annotation in record_type.__annotations__.items()
    }


_REQUEST_CODES = _get_field_codes(SearchOptions, RequestFields)
_REQUEST_HEADER = struct.Struct("=" + "".join(_REQUEST_CODES.values()))
_REQUEST_DTYPE, _REQUEST_BYTES = np.dtype(list(_REQUEST_CODES.items())), _REQUEST_HEADER.size


class PlanLayout:
    """A record with the fields of some named tuples, whose fields are int or float.

    It starts with `segment`, the segment's index in its reader, and `min_tiled_queries`, for
    `scan_segment`. The defaults of the named tuples must describe an exact scan.
    """

    def __init__(self, *record_types: Any) -> None:
        codes = _get_field_codes(*record_types)
        self.dtype = np.dtype([("segment", "q"), ("min_tiled_queries", "q"), *codes.items()])
        self._struct = struct.Struct("=" + "".join(codes.values()))
        self._defaults = self.pack(*(record_type() for record_type in record_types))

    def pack(self, *records: tuple[Any, ...]) -> bytes:
        return self._struct.pack(*(value for record in records for value in record))

    def join(self, plans: Sequence[tuple[int, int, bytes | None]]) -> bytes:
        """Return the records of some (segment, min_tiled_queries, result of `pack` or None)."""
        return b"".join(
            [
                _PLAN_HEADER.pack(segment, min_tiled_queries) + (fields or self._defaults)
                for segment, min_tiled_queries, fields in plans
            ]
        )


def pack_request(
    options: SearchOptions, dim: int, segments: Ints, plans: bytes, packing_limit: int = 0
) -> bytes:
    """`plans` is a result of `PlanLayout.join`."""
    fields = RequestFields(dim, get_address(segments), len(segments), packing_limit)
    return _REQUEST_HEADER.pack(*options, *fields) + plans


class Search(NamedTuple):
    """A request that a kernel has opened."""

    batch: QueryBatch
    segments: Ints
    #: The plans of the segments to search. There are none if a query is invalid.
    plan_bytes: Any
    packing_limit: int
    is_valid: bool


@helper
def open_search(request: bytes, query_bytes: bytes) -> Search:
    """`query_bytes` are the float32 coordinates of any number of queries."""
    data = wrap_bytes(request)
    header = np.frombuffer(data[:_REQUEST_BYTES], _REQUEST_DTYPE)[0]
    query_count = len(query_bytes) // (4 * header.dim)
    address = get_array_address(wrap_bytes(query_bytes))
    coordinates = wrap_array(address, query_count * header.dim, np.float32)
    queries: Vectors = coordinates.reshape(query_count, header.dim)
    options = SearchOptions(
        header.metric, header.itemsize, header.capacity, header.threshold, header.counter_count
    )
    table = wrap_array(header.segments, header.segment_count * _SEGMENT_FIELDS, np.int64)
    segments = table.reshape(header.segment_count, _SEGMENT_FIELDS)
    is_valid = header.packing_limit == 0 or find_invalid_row(queries, header.metric) < 0
    plan_bytes = data[_REQUEST_BYTES if is_valid else len(data) :]
    batch = create_batch(queries, options)
    return Search(batch, segments, plan_bytes, header.packing_limit, is_valid)


@inlined
def finish_search(search: Search, methods: int) -> SearchResponse:
    no_bytes = convert_to_bytes(wrap_array(0, 0, np.uint8))
    if not search.is_valid:
        return no_bytes, i64(0), None
    result = starts, global_rows, scores, _, _ = sort_heaps(search.batch, methods)
    if len(scores) >= search.packing_limit:
        return no_bytes, methods, result
    return convert_to_bytes(pack_hits(search.segments, starts, global_rows, scores)), methods, None
