"""One interface to the inputs of the one-call jobs: lists, series and data frames.

narwhals reads pandas, polars and Arrow objects without importing any of those libraries.
"""

import math
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np

from lshdb.common.arrays import Ints
from lshdb.errors import InvalidTypeError, InvalidValueError

#: One column name, or several.
type Columns = str | Collection[str]


def format_cell(cell: Any) -> str:
    """Return the text that a cell is compared by, which is empty for a missing value."""
    match cell:
        case str():
            return cell
        case None:
            return ""
        case float() | np.floating():
            # pandas stores an integer column with missing values as floats.
            return "" if math.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
        case bytes():
            return cell.decode(errors="replace")
        case {"role": _, "content": content}:
            return format_cell(content)
        case Mapping():
            return _join_cells(cell.values())
        case list() | tuple() | np.ndarray():
            return _join_cells(cell)
    # pandas.NA and NaT, in a list that came from a series.
    return "" if type(cell).__name__ in ("NAType", "NaTType") else str(cell)


def _join_cells(cells: Iterable[Any]) -> str:
    return "\n".join(filter(None, map(format_cell, cells)))


class Table:
    """Wraps the argument `name` of a public function. Either `frame` or `rows` is set."""

    def __init__(self, data: Any, name: str) -> None:
        self.name = name
        #: A narwhals data frame. A series is a frame of one column.
        self.frame: Any = None
        self.rows: Sequence[Any] = ()
        self._data = data
        if isinstance(data, list | tuple | np.ndarray):
            self.rows = data  # type: ignore[assignment]
            return
        if isinstance(data, str | bytes | PathLike | Mapping):
            raise self._make_type_error()
        import narwhals

        self._wrapped = narwhals.from_native(
            _convert_arrow(data), allow_series=True, pass_through=True
        )
        if isinstance(self._wrapped, narwhals.LazyFrame):
            raise InvalidTypeError(f"{name} is a lazy frame; collect or compute it first")
        if isinstance(self._wrapped, narwhals.Series):
            self.frame = self._wrapped.alias(self._wrapped.name or "text").to_frame()
        elif isinstance(self._wrapped, narwhals.DataFrame):
            self.frame = self._wrapped
        elif isinstance(data, Iterable):
            self.rows = list(data)
        else:
            raise self._make_type_error()

    def __len__(self) -> int:
        return len(self.rows if self.frame is None else self.frame)

    @property
    def has_records(self) -> bool:
        """Whether this is a list of dicts."""
        return len(self.rows) > 0 and isinstance(self.rows[0], Mapping)

    @property
    def has_column_names(self) -> bool:
        return self.has_records or (self.frame is not None and self.frame is self._wrapped)

    @property
    def column_names(self) -> list[Any]:
        if self.frame is not None:
            return list(self.frame.columns)
        if not self.has_records:
            return ["text"]
        for row, record in enumerate(self.rows):
            if not isinstance(record, Mapping):
                raise InvalidTypeError(
                    f"row 0 of {self.name} is a dict, but row {row} is {reprlib.repr(record)}",
                    row=row,
                )
        return list(dict.fromkeys(name for record in self.rows for name in record))

    def read_column(self, column_name: Any) -> Sequence[Any]:
        if column_name not in (names := self.column_names):
            raise InvalidValueError(
                f"{self.name} has no column {column_name!r}; its columns are {names}"
            )
        if self.frame is not None:
            cells: list[Any] = self.frame.get_column(column_name).to_list()
            return cells
        return [record.get(column_name) for record in self.rows] if self.has_records else self.rows

    def read_texts(self, columns: Columns | None, parameter: str) -> list[str]:
        """Return each row's text. `columns` is ignored if the input is a single unnamed column."""
        if columns is None or not self.has_column_names:
            names = self.column_names
            if len(names) > 1:
                raise InvalidValueError(
                    f"{self.name} has the columns {names}; pass {parameter}= to select from them"
                )
        else:
            is_one_name = isinstance(columns, str) or not isinstance(columns, Collection)
            names = [columns] if is_one_name else list(columns)
            if not names:
                raise InvalidValueError(f"{parameter}= must name at least one column")
        cell_columns = list(map(self.read_column, names))
        if len(cell_columns) == 1:
            return [cell if type(cell) is str else format_cell(cell) for cell in cell_columns[0]]
        return list(map(_join_cells, zip(*cell_columns, strict=True)))

    def take_rows(self, rows: Ints) -> Any:
        """Return `rows` in the type of the input; any other iterable gives a list."""
        if isinstance(self._data, np.ndarray):
            return self._data[rows]
        if self.frame is None:
            return [self.rows[row] for row in rows.tolist()]
        return self._wrapped[rows].to_native()

    def _make_type_error(self) -> InvalidTypeError:
        return InvalidTypeError(
            f"{self.name} must be a list of texts or of dicts, or a pandas, polars or Arrow table "
            f"or column, not {type(self._data).__name__}"
        )


def _convert_arrow(data: Any) -> Any:
    """Of pyarrow's types, narwhals accepts only `Table` and `ChunkedArray`."""
    if not type(data).__module__.startswith("pyarrow"):
        return data
    import pyarrow

    if isinstance(data, pyarrow.Array):
        return pyarrow.chunked_array([data])
    is_table = isinstance(data, pyarrow.RecordBatch | pyarrow.RecordBatchReader)
    return pyarrow.table(data) if is_table else data
