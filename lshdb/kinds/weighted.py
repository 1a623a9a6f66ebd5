"""The kind "weighted". A value is stored as the msgpack map of its tokens to their weights."""

import reprlib
from decimal import Decimal
from numbers import Real
from typing import Any

import msgspec
import numpy as np

from lshdb.common import limits
from lshdb.common.arrays import Floats, Ints, Ragged, WeightedSets
from lshdb.common.iterables import collect_value
from lshdb.common.kernel_abi import COUNTERS
from lshdb.common.search_types import Matches, Probe, SearchParameters
from lshdb.errors import Error, InvalidTypeError, InvalidValueError, LimitError, attach_row
from lshdb.kernels.weighted_sets import weight_maps, weighted_jaccard
from lshdb.kinds.base import Kind
from lshdb.kinds.jaccard import encode_tokens
from lshdb.kinds.set_scoring import NO_PROBE, list_auxiliary_fields, make_auxiliary_table
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment

HISTOGRAMS_COLUMN, TOTALS_COLUMN = "profiles", "totals"


def _check_weight(token: Any, weight: Any) -> float:
    subject = f"the weight of {reprlib.repr(token)} is {reprlib.repr(weight)}"
    if isinstance(weight, bool) or not issubclass(type(weight), Real | Decimal):
        raise InvalidTypeError(f"{subject}, but must be a number")
    if weight != weight or not 0 <= weight < np.inf:
        raise InvalidValueError(f"{subject}, but must be finite and not negative")
    if (weight if isinstance(weight, int) else float(weight)) > limits.WEIGHT:
        raise LimitError(f"{subject}, and the limit is {limits.WEIGHT}; scale all weights down")
    return float(weight)


def _check_token(token: Any) -> Any:
    if isinstance(token, bool) or not isinstance(token, str | bytes | int | np.integer):
        raise InvalidTypeError(f"tokens must be str, bytes or int, not {type(token).__name__}")
    try:
        encode_tokens(token)
    except (OverflowError, UnicodeEncodeError) as cause:
        raise InvalidValueError(
            f"a token cannot be stored ({cause}); tokens are str, bytes or 64-bit int"
        ) from None
    return token


def _pack_maps(maps: list[dict[Any, Any]]) -> Ragged | None:
    """Encode `maps`; return None if a token or a weight needs conversion or is invalid."""
    try:
        data = np.frombuffer(bytearray(encode_tokens(maps)), np.uint8)
    except OverflowError, UnicodeEncodeError, RecursionError, TypeError:
        return None
    starts, invalid_row = weight_maps.split_maps(data)
    return Ragged(data, starts) if invalid_row < 0 else None


def _convert_to_csr(matrix: Any) -> tuple[Ints, Ints, Floats]:
    """Return the row offsets, columns and weights of `matrix`, without duplicate entries."""
    if matrix.dtype.kind not in "biuf" or matrix.ndim != 2:
        description = f"{matrix.ndim} dimensions" if matrix.ndim != 2 else matrix.dtype
        raise attach_row(
            InvalidTypeError(f"weights must be a row of real numbers, not {description}"), 0
        )
    if isinstance(matrix, np.ndarray):
        rows, columns = np.nonzero(matrix)
        starts = rows.searchsorted(np.arange(len(matrix) + 1))
        weights = np.asarray(matrix)[rows, columns]
    else:
        matrix = matrix.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.astype(np.float64)  # A copy, in which sums cannot overflow.
            matrix.sum_duplicates()
        starts, columns, weights = matrix.indptr, matrix.indices, matrix.data
    return starts.astype(np.int64), columns.astype(np.int64), weights.astype(np.float64)


def _pack_matrix(matrix: Any) -> Ragged:
    starts, columns, weights = _convert_to_csr(matrix)
    data, record_starts, invalid_entry = weight_maps.pack_rows(starts, columns, weights)
    if invalid_entry >= 0:
        try:
            _check_weight(int(columns[invalid_entry]), float(weights[invalid_entry]))
        except Error as error:
            raise attach_row(error, int(starts.searchsorted(invalid_entry, "right")) - 1) from None
    return Ragged(data, record_starts)


def _is_matrix(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "tocsr")


def _pack_row(row: Any) -> Ragged:
    packed = _pack_matrix(row.reshape(1, -1) if row.ndim == 1 else row)
    if packed.row_count != 1:
        error = InvalidValueError(
            f"one value is one row, but this matrix has {packed.row_count}; give a matrix to "
            "insert_many or query_many"
        )
        raise attach_row(error, 0)
    return packed


def _pack_value(value: Any) -> bytes:
    if _is_matrix(value):
        return _pack_row(value).data.tobytes()
    if not hasattr(value, "items"):
        raise InvalidTypeError(
            "a weighted index takes a mapping of tokens to weights, or a row of a matrix, not "
            f"{type(value).__name__}; collections.Counter makes one from tokens"
        )
    entries = value.items()
    if not isinstance(value, dict):
        entries = collect_value(entries, lambda chunk: len(_pack_value(dict(chunk))))
    mapping = dict(entries)
    if packed := _pack_maps([mapping]):
        return packed.get_flat_data().tobytes()
    return encode_tokens({_check_token(t): _check_weight(t, w) for t, w in mapping.items()})


def list_search_fields(segment: Segment) -> list[int]:
    """Return a segment's row of the table `auxiliary` of `search_weighted`."""
    return list_auxiliary_fields(segment, TOTALS_COLUMN, HISTOGRAMS_COLUMN)


_decode_weights = msgspec.msgpack.Decoder(dict[Any, float]).decode


class WeightedKind(Kind):
    """Prepared values are `WeightedSets`. The tokens of a matrix's row are its column numbers."""

    measures = ("jaccard",)
    scores_sets = True

    def encode_values(self, values: Any) -> Ragged:
        if _is_matrix(values):
            return _pack_matrix(values)
        if len(values) == 1 and _is_matrix(values[0]):
            return _pack_row(values[0])
        if all(isinstance(value, dict) for value in values) and (packed := _pack_maps(values)):
            return packed
        records: list[bytes] = []
        try:
            for value in values:
                records.append(_pack_value(value))
        except Error as error:
            raise attach_row(error, len(records)) from None
        return Ragged.join(records)

    def decode_value(self, record: bytes) -> dict[Any, float]:
        return _decode_weights(record)

    def prepare_values(self, values: Ragged) -> WeightedSets:
        return WeightedSets(*weight_maps.extract_weighted_batch(values.data, values.starts))

    def to_weighted_sets(self, values: Ragged) -> WeightedSets:
        return self.prepare_values(values)

    def score_candidates(
        self,
        reader: MultiSegmentReader,
        queries: WeightedSets,
        parameters: SearchParameters,
        probe: Probe | None = None,
        auxiliary: Ints | None = None,
    ) -> Matches:
        """`auxiliary` is the kernel's table of that name, if a planner has set limits in it."""
        if auxiliary is None:
            auxiliary = make_auxiliary_table(list(map(list_search_fields, reader.segments)))
        counts = np.zeros(len(COUNTERS), np.int64)
        limits = parameters.threshold or 0.0, parameters.k or 0
        matches = weighted_jaccard.search_weighted(
            reader.segment_table, auxiliary, (*queries,), (*(probe or NO_PROBE),), limits, counts
        )
        return Matches(*matches, counts)
