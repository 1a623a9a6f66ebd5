"""The kinds "cosine", "euclidean" and "dot". A value is stored as its coordinates."""

import math
import sys
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Floats, Ints, Ragged, Vectors
from lshdb.common.cost_model import Costs
from lshdb.common.kernel_abi import COUNTERS, VECTOR_COUNTERS
from lshdb.common.search_types import Matches, Probe, SearchParameters
from lshdb.common.spec import Spec
from lshdb.errors import InvalidTypeError, InvalidValueError
from lshdb.kernels.vectors.exact_scan import SCAN_LAYOUT, SCAN_METHOD, scan_buckets, scan_index
from lshdb.kernels.vectors.metrics import COSINE, DOT, EUCLIDEAN, Metric, find_invalid_row
from lshdb.kernels.vectors.pair_scores import score_pairs
from lshdb.kernels.vectors.plans import pack_request
from lshdb.kernels.vectors.projection import PANEL
from lshdb.kernels.vectors.scoring import KernelResult, SearchOptions, create_batch, sort_heaps
from lshdb.kinds.base import Kind
from lshdb.kinds.vector_matches import INITIAL_CAPACITY, complete_matches
from lshdb.storage.multi_segment_reader import MultiSegmentReader

#: The costs of exact scoring. `products` are the multiply-adds of matrix products, and `passes` the
#: visits to a segment.
SCAN_COSTS = Costs(reranked=1.5, reranked_bytes=0.04, products=0.022, passes=4000)
_FLOAT32 = np.dtype(np.float32)


class VectorKind(Kind):
    """Prepared values and queries are a float32 matrix with a row for each, not normalised."""

    metric: ClassVar[Metric]

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.dim = spec.dim or 0
        self.dtype = np.dtype(spec.dtype or _FLOAT32)
        self.value_bytes = self.dtype.itemsize * self.dim

    def encode_values(self, values: Any) -> Ragged:
        return Ragged.from_matrix(self._convert_matrix(values, self.dtype))

    def encode_plain_value(self, value: Any) -> bytes | None:
        if type(value) is not np.ndarray or not value.dtype is self.dtype is _FLOAT32:
            return None
        if value.shape != (self.dim,):
            return None
        record = value.tobytes()
        matrix: Vectors = np.ndarray((1, self.dim), _FLOAT32, bytearray(record))
        return record if find_invalid_row(matrix, self.metric) < 0 else None

    def encode_queries(self, values: Any) -> Ragged:
        return Ragged.from_matrix(self._convert_matrix(values, _FLOAT32))

    def _convert_matrix(self, values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return validated vectors as a matrix that kernels accept, each value rounded once."""
        source = matrix = self._read_matrix(values)
        if matrix.dtype != dtype or not matrix.flags.carray:
            with np.errstate(over="ignore"):
                matrix = np.array(matrix, dtype, order="C")
        row = find_invalid_row(matrix.astype(_FLOAT32, copy=False), self.metric)
        if row >= 0:
            raise InvalidValueError(_describe_invalid_vector(source[row], matrix[row]), row=row)
        return matrix

    def _read_matrix(self, values: Any) -> NDArray[Any]:
        if hasattr(values, "toarray"):
            values = values.toarray()
        try:
            matrix = np.asarray(values)
            if matrix.shape[1:] == (self.dim,) and matrix.dtype.kind in "fiub":
                return matrix
        except ValueError:  # The rows differ in length; `_read_vector` finds the one at fault.
            pass
        rows = [self._read_vector(value, row) for row, value in enumerate(values)]
        return np.reshape(rows, (len(rows), self.dim))

    def _read_vector(self, value: Any, row: int) -> Any:
        if hasattr(value, "toarray"):  # A row of a sparse matrix is a matrix too.
            value = np.atleast_1d(value.toarray().squeeze())
        try:
            # `tolist` accepts Python numbers in an array of objects.
            vector = np.asarray(value.tolist() if isinstance(value, np.ndarray) else value)
        except ValueError:
            vector = np.asarray(None)
        if vector.ndim == 0 or vector.dtype.kind not in "fiub":
            actual = f"of {vector.dtype} values" if vector.ndim else type(value).__name__
            message = f"a vector is a sequence of {self.dim} floats or integers, not {actual}"
            raise InvalidTypeError(message, row=row)
        if vector.shape != (self.dim,):
            actual = f"{len(vector)}" if vector.ndim == 1 else f"the shape {vector.shape}"
            remedy = f"or create an index with dim={vector.shape[-1]}"
            if vector.shape[-1] == self.dim:
                remedy = "and pass several to insert_many or query_many"
            message = (
                f"the index holds vectors of {self.dim} dimensions, but this one has {actual}; "
                f"give vectors of that length, {remedy}"
            )
            raise InvalidValueError(message, row=row)
        return vector

    def decode_value(self, record: bytes) -> Vectors:
        return np.frombuffer(record, self.dtype).astype(_FLOAT32)

    def decode_query(self, record: bytes) -> Vectors:
        return np.frombuffer(record, _FLOAT32)

    def decode_values(self, records: Ragged) -> Iterator[Vectors]:
        return map(np.ndarray.copy, self.prepare_values(records))

    def prepare_values(self, values: Ragged) -> Vectors:
        matrix = values.get_flat_data().view(self.dtype).reshape(-1, self.dim)
        return matrix.astype(_FLOAT32, copy=False)

    def convert_to_queries(self, values: Ragged) -> Ragged:
        return values if self.dtype == _FLOAT32 else Ragged.from_matrix(self.prepare_values(values))

    def prepare_queries(self, queries: Ragged) -> Vectors:
        data, starts = queries
        return np.ndarray((len(starts) - 1, self.dim), _FLOAT32, data, starts.item(0))

    def create_options(
        self, capacity: int, threshold: float | None = None, counters: tuple[str, ...] = ()
    ) -> SearchOptions:
        if threshold is None:
            threshold = math.inf if self.spec.is_distance else -math.inf
        counter_count = len(counters or VECTOR_COUNTERS)
        return SearchOptions(
            self.metric, self.dtype.itemsize, capacity, float(threshold), counter_count
        )

    def get_heap_sizes(
        self, reader: MultiSegmentReader, parameters: SearchParameters
    ) -> tuple[int, int]:
        """Return the initial capacity of a query's heap, and the most matches that it may have."""
        max_matches = max(1, min(parameters.k or reader.row_count, sum(reader.live_counts)))
        if parameters.threshold is None:
            return max_matches, max_matches
        return min(max_matches, INITIAL_CAPACITY), max_matches

    def score_candidates(
        self,
        reader: MultiSegmentReader,
        queries: Vectors,
        parameters: SearchParameters,
        probe: Probe | None = None,
    ) -> Matches:
        def search(query_indices: Ints, capacity: int) -> KernelResult:
            options = self.create_options(capacity, parameters.threshold)
            if probe is None:
                plans = SCAN_LAYOUT.join(
                    [
                        (segment, self.get_min_tiled_queries(live_count), None)
                        for segment, live_count in enumerate(reader.live_counts)
                    ]
                )
                request = pack_request(options, self.dim, reader.segment_table, plans)
                _, _, result = scan_index(request, queries[query_indices].tobytes())
                assert result is not None
                return result
            batch = create_batch(queries[query_indices], options)
            scan_buckets(batch, probe.keys[query_indices], probe.ignored_bits, reader.segment_table)
            return sort_heaps(batch, SCAN_METHOD)

        capacity, max_matches = self.get_heap_sizes(reader, parameters)
        result = search(np.arange(len(queries)), capacity)
        starts, global_rows, scores, counts, _ = complete_matches(
            search, result, capacity, max_matches
        )
        return Matches(starts, global_rows, scores, counts[: len(COUNTERS)])

    def score_pairs(self, reader: MultiSegmentReader, a: Ints, b: Ints, threshold: float) -> Floats:
        options = self.create_options(0, threshold)
        return score_pairs(reader.segment_table, a, b, options, self.dim)

    def _get_scan_terms(self, row_count: int, costs: Costs) -> tuple[float, float]:
        """Return the nanoseconds to score one pair, and to multiply the rows by one panel."""
        pair_cost = costs["reranked"] + costs["reranked_bytes"] * self.value_bytes
        return pair_cost, costs["products"] * row_count * PANEL * (self.dim + 16)

    def estimate_scan_cost(self, row_count: int, query_count: int, costs: Costs) -> float:
        """Return the nanoseconds of an exact scan, by rows or by tiles, whichever is faster."""
        pair_cost, panel_cost = self._get_scan_terms(row_count, costs)
        by_rows = costs["passes"] + query_count * row_count * pair_cost
        by_tiles = 9 * costs["passes"] + -(-query_count // PANEL) * panel_cost
        return min(by_rows, by_tiles + 3 * (row_count + 8 * query_count) * pair_cost)

    def get_min_tiled_queries(self, row_count: int) -> int:
        """Return the number of queries from which `estimate_scan_cost` favours tiles."""
        pair_cost, panel_cost = self._get_scan_terms(row_count, SCAN_COSTS)
        fixed_cost = 8 * SCAN_COSTS["passes"] + panel_cost + 3 * row_count * pair_cost
        saving = (row_count - 3 * 8) * pair_cost
        return math.ceil(fixed_cost / saving) if saving > 0 else sys.maxsize


def _describe_invalid_vector(source: NDArray[Any], converted: NDArray[Any]) -> str:
    if not converted.any():
        if source.any():
            return (
                f"every coordinate rounds to zero as a {converted.dtype}, and a zero vector has no "
                "cosine; scale the vector up"
            )
        return "a zero vector has no cosine; leave it out, or use a euclidean index"
    index = int(np.argmin(np.isfinite(converted)))
    if np.isnan(converted[index]):
        return f"coordinate {index} is NaN; vectors must be finite"
    if converted.dtype == _FLOAT32 or np.isinf(source[index]):
        return f"coordinate {index} is infinite as a {converted.dtype}; vectors must be finite"
    return (
        f"coordinate {index} is {source[index]}, which overflows {converted.dtype} (at most "
        f"±{np.finfo(converted.dtype).max:.0f}); scale the vectors down, or use dtype='float32'"
    )


class CosineKind(VectorKind):
    measures = ("cosine",)
    metric = COSINE


class EuclideanKind(VectorKind):
    measures = ("euclidean",)
    metric = EUCLIDEAN


class DotKind(VectorKind):
    measures = ("dot",)
    metric = DOT
