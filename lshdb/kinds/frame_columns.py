"""Slicing pyarrow, polars and pandas objects in bulk, without importing those libraries."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

#: Returns the rows `start:end`, as a list or as a matrix with one row for each.
type SliceReader = Callable[[int, int], Any]


def _slice_arrow_column(column: Any, allow_matrix: bool, start: int, end: int) -> Any:
    pyarrow = sys.modules["pyarrow"]
    chunk = column.slice(start, end - start)
    list_types = pyarrow.FixedSizeListType, pyarrow.ListType, pyarrow.LargeListType
    if allow_matrix and isinstance(chunk.type, list_types) and not chunk.null_count:
        chunk = chunk.combine_chunks() if isinstance(chunk, pyarrow.ChunkedArray) else chunk
        elements, width = chunk.flatten(), len(chunk[0])
        is_uniform = len(elements) == width * len(chunk) and (
            isinstance(chunk.type, pyarrow.FixedSizeListType)
            or len(chunk.value_lengths().unique()) == 1
        )
        is_numeric = pyarrow.types.is_floating(elements.type) or pyarrow.types.is_integer(
            elements.type
        )
        if width and is_uniform and is_numeric and not elements.null_count:
            return elements.to_numpy().reshape(-1, width)
    return chunk.to_pylist()


def _slice_polars_column(column: Any, allow_matrix: bool, start: int, end: int) -> Any:
    polars = sys.modules["polars"]
    chunk = column[start:end]
    if allow_matrix and isinstance(chunk.dtype, polars.Array | polars.List):
        inner = chunk.dtype.inner
        is_uniform = isinstance(chunk.dtype, polars.Array) or chunk.list.len().n_unique() == 1
        if is_uniform and (inner.is_float() or inner.is_integer()) and not chunk.null_count():
            elements = chunk.explode()
            if len(chunk[0]) and not elements.null_count():
                return elements.to_numpy().reshape(len(chunk), -1)
    return chunk.to_list()


def make_column_reader(source: Any, *, allow_matrix: bool) -> SliceReader | None:
    """Return a reader if `source` is an Arrow array or a Series, and otherwise None.

    With `allow_matrix`, numeric lists of equal length are returned as a matrix, in most cases
    without a copy.
    """
    pyarrow, polars, pandas = map(sys.modules.get, ("pyarrow", "polars", "pandas"))
    if pandas and isinstance(source, pandas.Series):
        if not isinstance(source.dtype, pandas.ArrowDtype):
            return lambda start, end: source.iloc[start:end].tolist()
        source = source.array.__arrow_array__()
    if pyarrow and isinstance(source, pyarrow.Array | pyarrow.ChunkedArray):
        return partial(_slice_arrow_column, source, allow_matrix)
    if polars and isinstance(source, polars.Series):
        return partial(_slice_polars_column, source, allow_matrix)
    return None


def make_record_reader(source: Any) -> SliceReader | None:
    """Return a reader of one dict for each row if `source` is a table, and otherwise None."""
    pyarrow, polars, pandas = map(sys.modules.get, ("pyarrow", "polars", "pandas"))
    if pandas and isinstance(source, pandas.DataFrame):
        return lambda start, end: source.iloc[start:end].to_dict("records")
    if pyarrow and isinstance(source, pyarrow.Table | pyarrow.RecordBatch):
        return lambda start, end: source.slice(start, end - start).to_pylist()
    if polars and isinstance(source, polars.DataFrame):
        return lambda start, end: source[start:end].to_dicts()
    return None
