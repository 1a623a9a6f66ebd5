"""Converting Arrow columns to Python values, independently of whether pandas is installed."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import date, datetime
from decimal import Decimal
from itertools import repeat
from typing import Any
from uuid import UUID

import msgspec
import numpy as np
from numpy.typing import NDArray

from lshdb.formats.base import FormatReader, InputError, RowBatch
from lshdb.formats.pyarrow_support import pa

_STORABLE_TYPES = (bytes, datetime, date, Decimal, UUID)
_LIST_TYPES = {
    pa.ListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}


class ArrowRowBatch(RowBatch):
    """Converts a column only when it is requested."""

    def __init__(self, reader: FormatReader, batch: Any, locations: Sequence[int]) -> None:
        super().__init__(batch, locations)
        self._reader = reader
        self._columns = dict(zip(batch.schema.names, batch.columns, strict=True))

    @property
    def has_fields(self) -> bool:
        return True

    def find_bare_value(self) -> int | None:
        return None

    def get_field_names(self, row_count: int | None = None) -> list[str]:
        return list(self._columns)

    def get_column(self, name: str) -> Any:
        if name not in self._columns:
            return [None] * len(self)
        matrix = _view_as_matrix(self._columns[name])
        return self._convert_column(name, is_metadata=False) if matrix is None else matrix

    def take_records(self, excluded_fields: Collection[str] = ()) -> list[dict[str, Any]]:
        names = [name for name in self._columns if name not in excluded_fields]
        columns = [self._convert_column(name, is_metadata=True) for name in names]
        rows = zip(*columns, strict=True) if columns else repeat((), len(self))
        return list(map(dict, map(zip, repeat(names), rows)))

    def _convert_column(self, name: str, is_metadata: bool) -> list[Any]:
        try:
            return _convert_array(self._columns[name], is_metadata)
        except (ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise InputError(
                f"{self._reader.name}: the column {name!r} cannot be converted in rows "
                f"{self.locations[0]} to {self.locations[-1]} ({error}); correct it"
                + ", or use --no-meta"
                * is_metadata
            ) from error


def map_leaf_types(data_type: Any, function: Callable[[Any], Any]) -> Any:
    """Return `data_type` with `function` applied to each type in it that is not a container."""

    def map_field(field: Any) -> Any:
        return field.with_type(map_leaf_types(field.type, function))

    if pa.types.is_struct(data_type):
        return pa.struct(map(map_field, data_type))
    if pa.types.is_map(data_type):
        return pa.map_(map_field(data_type.key_field), map_field(data_type.item_field))
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(map_field(data_type.value_field), data_type.list_size)
    if make_list_type := _LIST_TYPES.get(type(data_type)):
        return make_list_type(map_field(data_type.value_field))
    return function(data_type)


def _view_as_matrix(array: Any) -> NDArray[Any] | None:
    """Return a column of equally long float vectors as a 2-D array, without copying."""
    is_list = isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if not is_list or not pa.types.is_floating(array.type.value_type) or array.null_count:
        return None
    if isinstance(array.type, pa.FixedSizeListType):
        width = array.type.list_size
        elements = array.values.slice(array.offset * width, len(array) * width)
    else:
        offsets = np.from_dlpack(array.offsets)
        elements = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        if np.ptp(np.diff(offsets)):
            return None
    if elements.null_count or not len(elements):
        return None
    # Unlike `to_numpy`, this does not import pandas.
    return np.from_dlpack(elements).reshape(len(array), -1)


def _convert_array(array: Any, is_metadata: bool) -> list[Any]:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if isinstance(array.type, pa.JsonType):
        return [text and json.loads(text) for text in array.storage.to_pylist()]
    if (microsecond_type := map_leaf_types(array.type, _limit_to_microseconds)) != array.type:
        array = array.cast(microsecond_type, safe=False)
    try:
        values: list[Any] = array.to_pylist(
            maps_as_pydicts="strict" if _has_map(array.type) else None
        )
    except OverflowError:
        values = [_convert_far_date(array.slice(row, 1)) for row in range(len(array))]
    if any(map(_needs_builtin_conversion, walk_types(array.type))):
        return msgspec.to_builtins(  # type: ignore[no-any-return]
            values, builtin_types=_STORABLE_TYPES, str_keys=is_metadata, enc_hook=str
        )
    return values


def _convert_far_date(array: Any) -> Any:
    """Convert one value. A date outside Python's years 1 to 9999 becomes a string."""
    try:
        return array.to_pylist(maps_as_pydicts="strict")[0]
    except OverflowError:
        string_type = map_leaf_types(
            array.type, lambda leaf: pa.string() if pa.types.is_temporal(leaf) else leaf
        )
        return array.cast(string_type).to_pylist(maps_as_pydicts="strict")[0]


def _limit_to_microseconds(data_type: Any) -> Any:
    if getattr(data_type, "unit", None) != "ns":
        return data_type
    if pa.types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz)
    return pa.duration("us") if pa.types.is_duration(data_type) else pa.time64("us")


def _has_map(data_type: Any) -> bool:
    return any(map(pa.types.is_map, walk_types(data_type)))


def _needs_builtin_conversion(data_type: Any) -> bool:
    if isinstance(data_type, pa.BaseExtensionType):
        return not isinstance(data_type, pa.UuidType)
    tests = (pa.types.is_time, pa.types.is_duration, pa.types.is_interval, pa.types.is_map)
    return any(test(data_type) for test in tests)


def walk_types(data_type: Any) -> Iterator[Any]:
    yield data_type
    for index in range(data_type.num_fields):
        yield from walk_types(data_type.field(index).type)
