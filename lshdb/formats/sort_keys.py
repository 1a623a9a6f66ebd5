"""Sort keys that order records by their length, or by a field of numbers or dates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import filterfalse
from typing import Any, Self

import numpy as np

from lshdb.common.arrays import Floats, Ints, Words
from lshdb.formats.base import InputError
from lshdb.formats.column_types import is_null_marker
from lshdb.formats.dataset import DatasetReader, InputBatch
from lshdb.formats.texts import is_missing

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


#: One row per record: its key rounded to a float, and the remainder that the rounding of a 64-bit
#: integer would lose. Records are sorted by ascending key.
type SortKeys = Floats


def make_equal_keys(record_count: int) -> SortKeys:
    return np.zeros((record_count, 2))


def compute_length_keys(values: Sequence[Any]) -> SortKeys:
    """Return keys that put the longest value first."""
    keys = make_equal_keys(len(values))
    keys[:, 0] = [-len(value) for value in values]
    return keys


def argsort_keys(keys: SortKeys, *tie_breakers: Words) -> Ints:
    """Return the indices that sort `keys`. The sort is stable."""
    return np.lexsort((*tie_breakers, keys[:, 1], keys[:, 0]))


@dataclass(frozen=True)
class FieldOrder:
    field: str
    is_descending: bool
    has_dates: bool

    @classmethod
    def create(cls, reader: DatasetReader, field: str, is_descending: bool) -> Self:
        """Read up to the first value of `field`, which determines whether it has dates."""
        for batch in reader.read_batches(with_meta=False, sort_field=field):
            for value in filterfalse(_is_null, batch.sort_values):
                return cls(field, is_descending, isinstance(_parse_value(value), date))
        if reader.peek_first_batch():
            raise InputError(f"no record has a value in {field!r}; correct --keep")
        return cls(field, is_descending, False)

    def compute_keys(self, batch: InputBatch) -> SortKeys:
        """Return the keys of a batch read with `sort_field`. Missing values are last."""
        keys, sign = [], -1 if self.is_descending else 1
        for row, value in enumerate(batch.sort_values):
            try:
                number = math.inf if _is_null(value) else sign * self._convert_to_number(value)
                rounded = float(number)
            except (TypeError, ArithmeticError) as error:
                expected = "an ISO 8601 date" if self.has_dates else "a number"
                raise InputError(
                    f"{batch.describe_row(row)}: --keep needs numbers or dates; expected "
                    f"{expected} in {self.field!r}, not {repr(value)[:60]}"
                ) from error
            keys.append((rounded, number - int(rounded) if isinstance(number, int) else 0))
        return np.array(keys, np.float64)

    def _convert_to_number(self, value: Any) -> int | float:
        value = _parse_value(value)
        if not isinstance(value, date if self.has_dates else int | float | Decimal):
            raise TypeError(type(value))
        if isinstance(value, date):
            timestamp = value if isinstance(value, datetime) else datetime(*value.timetuple()[:3])
            return (timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - _EPOCH) // _MICROSECOND
        if isinstance(value, Decimal):
            return int(value) if value == value.to_integral_value() else float(value)
        return value


def _is_null(value: Any) -> bool:
    return bool(is_null_marker(value)) if isinstance(value, str) else is_missing(value)


def _parse_value(value: Any) -> Any:
    """Return the number or date that a string spells, or else `value` itself."""
    if isinstance(value, str):
        for parse in (int, float, datetime.fromisoformat):
            try:
                return parse(value.strip())
            except ValueError:
                continue
    return value
