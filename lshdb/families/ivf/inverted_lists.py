"""Assigning vectors to inverted lists. Each has a code in its primary list and in a spill list."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Bytes, Floats, Ints, Keys, Vectors, split_chunks
from lshdb.common.kernel_abi import VALUES
from lshdb.common.thread_pool import map_ordered
from lshdb.families.ivf.kmeans import interleave_centroids
from lshdb.families.ivf.reader import CENTROIDS, CODES, SIZES, SPREADS, load_transform, read_matrix
from lshdb.families.ivf.transform import VectorTransform
from lshdb.kernels.ivf.quantized_vectors import LIST_MASK, assign_lists
from lshdb.kernels.ivf.residual_codes import GROUP_SIZE, NO_ROW, encode_residuals
from lshdb.kernels.vectors.metrics import DOT, Metric
from lshdb.kinds.vectors import VectorKind
from lshdb.storage.columns import Column
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.postings import build_sorted_postings, get_rows

_LIST_MASK = np.uint32(LIST_MASK)
_CHUNK_BYTES = 1 << 19
_CHUNK_GROUPS = 1024
_VERIFIED_ROWS = 1 << 15


class EncodedRows(NamedTuple):
    quantized: Bytes
    #: The result of `assign_lists`.
    list_keys: Keys
    #: Both codes of each row, one after the other.
    codes: Keys


def split_rows(rows: Ints, dim: int) -> list[Ints]:
    """Return chunks whose vectors stay in cache. The products work on 4 or 6 rows at a time."""
    step = max(24, _CHUNK_BYTES // (4 * dim + 256) // 12 * 12)
    return split_chunks(rows, step)


def _get_squared_residuals(list_keys: Keys) -> Vectors:
    return (list_keys[:, 0] & ~_LIST_MASK).view(np.float32)


def _add_outside_energy(list_keys: Keys, norms: Floats, products: Vectors) -> None:
    """Add to each squared residual the part of its vector that lies outside the basis."""
    # Unlike `sum`, `cumsum` adds in the same order on every CPU.
    inside_fractions = np.square(products[: len(norms)], dtype=np.float64).cumsum(axis=1)[:, -1]
    outside = np.maximum(1 - inside_fractions, 0) * np.minimum(norms, 1e4) ** 2
    squares = (_get_squared_residuals(list_keys) + outside).astype(np.float32)
    list_keys[:, 0] = squares.view(np.uint32) & ~_LIST_MASK | list_keys[:, 0] & _LIST_MASK


def encode_rows(
    reader: MultiSegmentReader,
    rows: range,
    kind: VectorKind,
    transform: VectorTransform,
    centroids: Bytes,
) -> EncodedRows:
    unit, projected_dim = transform.unit, transform.projected_dim
    interleaved = interleave_centroids(centroids, projected_dim)

    def encode_chunk(chunk: Ints) -> EncodedRows:
        vectors = kind.prepare_values(reader.read_records(VALUES, chunk))
        distances, products = projection = transform.project_vectors(vectors)
        quantized = transform.quantize_projection(projection)
        list_keys = assign_lists(quantized, interleaved, centroids)
        list_ids, first_row = list_keys & _LIST_MASK, int(chunk[0])
        codes = encode_residuals(*projection, unit, projected_dim, centroids, list_ids, first_row)
        if kind.metric == DOT:
            codes[:, 0] = 0  # The offset holds the terms that only a distance has.
            if projected_dim < kind.dim:
                _add_outside_energy(list_keys, distances / unit, products)
        return EncodedRows(quantized, list_keys, codes.reshape(len(chunk), -1))

    chunks = split_rows(np.arange(rows.start, rows.stop), kind.dim)
    with closing(map_ordered(encode_chunk, chunks)) as results:
        return EncodedRows(*map(np.concatenate, zip(*results, strict=True)))


class ListLayout:
    """The slot of each code in the `codes` column. No group spans two lists."""

    def __init__(self, list_keys: Keys, list_count: int, metric: Metric) -> None:
        list_ids = list_keys & _LIST_MASK
        sizes = np.bincount(list_ids.reshape(-1), minlength=list_count)
        paddings = -sizes % GROUP_SIZE
        slots = np.arange(list_ids.size) + np.repeat(paddings.cumsum() - paddings, sizes)
        code_order = get_rows(build_sorted_postings(list_ids.reshape(-1)))
        self._code_indices = np.full(list_ids.size + paddings.sum(), -1, np.int32)
        self._code_indices[slots] = code_order
        #: [row, copy]
        self.slots = np.empty_like(list_ids)
        self.slots.reshape(-1)[code_order] = slots
        self.sizes = sizes.astype(np.uint32)
        primary_ids, squares = list_ids[:, 0], _get_squared_residuals(list_keys)
        #: Over each list's primary rows: the mean squared residual, or for the dot product the
        #: greatest residual.
        self.spreads = np.zeros(list_count, np.float32)
        if metric == DOT:
            np.maximum.at(self.spreads, primary_ids, np.sqrt(squares))
        else:
            row_counts = np.bincount(primary_ids, minlength=list_count).clip(1)
            self.spreads[:] = np.bincount(primary_ids, squares, list_count) / row_counts

    def iter_groups(self, codes: Keys) -> Iterator[Keys]:
        """Yield the interleaved groups of `codes`, in chunks. Padding is infinitely far."""
        codes = codes.reshape(2 * len(codes), -1)
        indices = self._code_indices.reshape(-1, GROUP_SIZE)
        padding_code = np.zeros(codes.shape[1], np.uint32)
        padding_code[:2] = np.float32(np.inf).view(np.uint32), NO_ROW
        for chunk in split_chunks(indices, _CHUNK_GROUPS):
            groups = codes.take(chunk, axis=0)
            groups[chunk < 0] = padding_code
            yield np.ascontiguousarray(groups.swapaxes(1, 2))


def _has_records(column: Column, chunks: Iterable[NDArray[Any]]) -> bool:
    start = 0
    for chunk in chunks:
        end = start + len(chunk)
        if end > column.row_count or column.to_array(np.uint8, start, end).data != chunk.tobytes():
            return False
        start = end
    return start == column.row_count


def find_invalid_columns(reader: MultiSegmentReader, kind: VectorKind) -> list[str]:
    """Return the columns that do not follow from the segment's vectors, basis and centroids."""
    [segment] = reader.segments
    transform = load_transform(segment, kind.metric)
    centroids, rows = read_matrix(segment, CENTROIDS, np.uint8), range(segment.row_count)
    # In chunks, so that the quantized vectors of all rows are never held at once.
    chunks = (
        encode_rows(reader, rows[start : start + _VERIFIED_ROWS], kind, transform, centroids)[1:]
        for start in rows[::_VERIFIED_ROWS]
    )
    list_keys, codes = map(np.concatenate, zip(*chunks, strict=True))
    layout = ListLayout(list_keys, len(centroids), kind.metric)
    expected: dict[str, Iterable[NDArray[Any]]] = {
        SIZES: [layout.sizes],
        SPREADS: [layout.spreads],
        CODES: layout.iter_groups(codes),
    }
    return [name for name in expected if not _has_records(segment.columns[name], expected[name])]
