"""Extracting ids, values and metadata from the rows of any format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import Decimal
from itertools import compress
from typing import Any
from uuid import UUID

import msgspec
import numpy as np

from lshdb.common.spec import VECTOR_KINDS
from lshdb.formats.base import FormatReader, Id, InputError, ReadOptions
from lshdb.formats.bit_codes import CodeParser
from lshdb.formats.column_types import apply_column_types, convert_cell
from lshdb.formats.export import RESERVED_FIELD
from lshdb.formats.fields import (
    VALUE_NAMES,
    RecordFields,
    find_path,
    format_names,
    require_path,
    resolve_fields,
)
from lshdb.formats.json_vectors import VectorField
from lshdb.formats.lines import JsonLinesReader
from lshdb.formats.row_access import RowAccess
from lshdb.formats.texts import is_missing, join_texts
from lshdb.formats.values import convert_value, infer_kind, is_collection_literal, needs_conversion

_MAX_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class InputBatch:
    """Consecutive records of one input that have a value to compare."""

    reader: FormatReader
    locations: Sequence[int]
    ids: list[Id]
    #: A list, or an array with one row per record.
    values: Any
    metas: list[Any]
    #: The values of `BatchRequest.sort_field`, with None where there is none.
    sort_values: list[Any]

    def describe_row(self, row: int) -> str:
        return self.reader.describe_location(self.locations[row])


@dataclass(frozen=True)
class BatchRequest:
    """What to extract besides ids and values."""

    with_meta: bool
    sort_field: str | None = None


@dataclass
class InputState:
    """What reading has established about one input."""

    #: None until the first record is read, and for records that are bare values.
    fields: RecordFields | None = None
    field_names: list[str] = field(default_factory=list)
    code_parser: CodeParser | None = None
    #: One byte per row, which is 1 if the row has a value. None until the whole input is read.
    compared_mask: bytearray | None = None
    first_missing_location: int | None = None


class Extractor:
    """The first value of all determines the kind, and the first batch of each input its fields."""

    def __init__(
        self, readers: Iterable[FormatReader], options: ReadOptions, kind: str | None
    ) -> None:
        self.kind = kind
        #: The fields of the first input that has any.
        self.fields: RecordFields | None = None
        #: The name, spec and properties of the index that `export` wrote the records from.
        self.exported: dict[str, Any] | None = None
        self.column_types: dict[str, str] = {}
        self.states = {reader: InputState() for reader in readers}
        self._options = options
        self._has_checked_paths = False
        self.code_bits = options.hints.code_bits

    def get_projection(self, reader: FormatReader, request: BatchRequest) -> set[str] | None:
        """Return the top-level fields that `request` needs, or None for all."""
        fields = reader.get_schema_fields() and self.resolve_schema_fields(reader)
        if request.with_meta or not fields:
            return None
        paths = [*fields.value_paths, fields.id_path]
        if request.sort_field:
            names = [*self.states[reader].field_names, *reader.spec.partition_values]
            paths.append(require_path(names, request.sort_field, "--keep"))
        return {RESERVED_FIELD, *(path[0] for path in paths if path)}

    def resolve_schema_fields(self, reader: FormatReader) -> RecordFields | None:
        """Return the fields of an input that declares them, without reading its records."""
        if self.states[reader].fields is None and (names := reader.get_schema_fields()):
            try:
                self._resolve_fields(reader, names)
            except InputError as error:
                raise InputError(f"{reader.name}: {error}") from error
        return self.states[reader].fields

    def extract_batches(
        self, reader: FormatReader, chunks: Iterable[Any], request: BatchRequest
    ) -> Iterator[InputBatch]:
        """Yield the records that have a value, and record the others in the input's state."""
        state, compared_mask = self.states[reader], bytearray()
        for rows, fields in self._parse_rows(reader, chunks):
            values, mask = self._read_values(rows, fields)
            compared_mask += mask
            if 0 in mask and state.first_missing_location is None:
                state.first_missing_location = rows.batch.locations[mask.index(0)]
            if 1 not in mask:
                continue
            locations = _select_rows(rows.batch.locations, mask)
            raw_ids = rows.get_column(fields.id_path if fields else None)
            ids = _convert_ids(reader, _select_rows(raw_ids, mask), locations)
            sort_values: list[Any] = [None] * len(ids)
            if request.sort_field and fields:
                sort_values = _select_rows(self._read_sort_values(rows, request.sort_field), mask)
            metas: list[Any] = [None] * len(ids)
            if request.with_meta:
                metas = _select_rows(self._read_metadata(rows, fields), mask)
            yield InputBatch(reader, locations, ids, values, metas, sort_values)
        state.compared_mask = compared_mask

    def extract_records(
        self, reader: FormatReader, chunks: Iterable[Any]
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the compared text of every record, which may be empty, and all its fields."""
        for rows, fields in self._parse_rows(reader, chunks):
            values = zip(*_read_value_columns(rows, fields), strict=True)
            texts = self._map_values(join_texts, reader, values, rows.batch.locations)
            records = self._take_records(rows, []) if fields else [{"text": text} for text in texts]
            for text, record in zip(texts, records, strict=True):
                yield "" if text.isspace() else text, _add_partition_values(reader, record)

    def _parse_rows(
        self, reader: FormatReader, chunks: Iterable[Any]
    ) -> Iterator[tuple[RowAccess, RecordFields | None]]:
        """Yield each batch with its fields, which are None if the records are bare values."""
        state = self.states[reader]
        for batch in reader.parse_chunks(chunks):
            rows = RowAccess(reader, batch)
            if state.fields is None and not batch.has_fields:
                yield rows, None
                continue
            rows.validate_records()
            if rows.exported and not self.exported:
                self.exported, self.kind = rows.exported, self.kind or rows.exported["spec"]["kind"]
            fields = self.resolve_schema_fields(reader) or self._resolve_batch_fields(rows)
            if not self._has_checked_paths:
                rows.check_nested_paths(fields)
                self._has_checked_paths = True
            yield rows, fields

    def _resolve_batch_fields(self, rows: RowAccess) -> RecordFields:
        reader, names = rows.reader, rows.batch.get_field_names()
        if rows.exported and names == [RESERVED_FIELD]:  # The export of an empty index.
            return RecordFields(((VALUE_NAMES[rows.exported["spec"]["kind"]][0],),), None)
        try:
            fields = self._resolve_fields(reader, names, rows.batch.get_field_names(1))
        except InputError as error:
            rows.reject_wrapper_object(names)
            raise reader.make_error(rows.batch.locations[0], str(error)) from error
        rows.reject_wrapper_object(path[0] for path in fields.value_paths if len(path) == 1)
        return fields

    def _resolve_fields(
        self, reader: FormatReader, names: list[str], first_record_names: Sequence[str] = ()
    ) -> RecordFields:
        state = self.states[reader]
        state.field_names = names
        all_names = list(dict.fromkeys([*names, *reader.spec.partition_values]))
        state.fields = resolve_fields(all_names, self._options, self.kind, first_record_names)
        if self.fields is None:
            self.fields = state.fields
            # Later inputs use the same fields if they have them.
            hints = replace(self._options.hints, text_fields=self.fields.value_names)
            self._options = replace(self._options, hints=hints)
        return state.fields

    def _read_values(self, rows: RowAccess, fields: RecordFields | None) -> tuple[Any, bytes]:
        """Return the converted values that are not missing, and a mask of their rows."""
        reader, locations = rows.reader, rows.batch.locations
        values, *other_columns = _read_value_columns(rows, fields)
        if other_columns:
            self.kind = self.kind or "text"
            if self.kind != "text":
                raise InputError(f"several --text-field options need texts, not {self.kind} values")
            values = list(zip(values, *other_columns, strict=True))
            values = self._map_values(join_texts, reader, values, locations)
        mask = self._mask_present_values(values)
        if 1 not in mask:
            return [], mask
        values, locations = _select_rows(values, mask), _select_rows(locations, mask)
        try:
            name = fields.value_paths[0][-1] if fields else ""
            self.kind = self.kind or infer_kind(values, name, bool(self._options.text_fields))
        except InputError as error:
            raise reader.make_error(locations[0], str(error)) from error
        converted = self._convert_values(reader, values, locations, self.kind)
        is_top_level = fields and len(fields.value_paths[0]) == 1
        if self.kind in VECTOR_KINDS and is_top_level and isinstance(reader, JsonLinesReader):
            reader.vector_field = VectorField(name, len(converted[0]))
        if self.kind == "text" and converted is not values:
            # Flattening can produce an empty text, as for a chat without messages.
            text_mask = self._mask_present_values(converted)
            flags = iter(text_mask)
            return _select_rows(converted, text_mask), bytes(bit and next(flags) for bit in mask)
        return converted, mask

    def _read_sort_values(self, rows: RowAccess, sort_field: str) -> Any:
        names = [*rows.batch.get_field_names(), *rows.reader.spec.partition_values]
        values = rows.get_column(path := find_path(names, sort_field))
        if path and rows.reader.format == "csv" and (type_name := self.column_types.get(path[0])):
            return [convert_cell(value, type_name) for value in values]
        return values

    def _mask_present_values(self, values: Any) -> bytes:
        types = set(map(type, values)) if isinstance(values, list) else set()
        is_all_text = types == {str} and all(values) and not any(map(str.isspace, values))
        if is_all_text or types.isdisjoint((str, float, type(None))):
            return b"\1" * len(values)
        if self.exported:  # An index may store an empty text.
            return bytes(value is not None for value in values)
        return bytes(not is_missing(value) for value in values)

    def _convert_values(
        self, reader: FormatReader, values: Any, locations: Sequence[int], kind: str
    ) -> Any:
        if not isinstance(values, list):
            if kind not in (*VECTOR_KINDS, "hamming"):
                raise InputError(f"{reader.name} contains rows of numbers, not {kind} values")
            is_bits = kind == "hamming" and values.dtype.kind == "b"
            return np.packbits(values, axis=1) if is_bits else values
        if not needs_conversion(values, kind):
            return values
        if kind != "hamming":
            return self._map_values(lambda one: convert_value(one, kind), reader, values, locations)
        state = self.states[reader]
        parser = state.code_parser = state.code_parser or CodeParser(values, self.code_bits)

        def convert_code(value: Any) -> Any:
            is_cell = isinstance(value, str) and not is_collection_literal(value)
            return parser.parse_code(value) if is_cell else convert_value(value, kind)

        codes = self._map_values(convert_code, reader, values, locations)
        self.code_bits = self.code_bits or 8 * len(codes[0])
        return codes

    def _map_values(
        self,
        function: Callable[[Any], Any],
        reader: FormatReader,
        values: Iterable[Any],
        locations: Sequence[int],
    ) -> list[Any]:
        """Apply `function` to each value, and add the record's location to an `InputError`."""
        results: list[Any] = []
        try:
            results.extend(map(function, values))
        except InputError as error:
            fields = self.states[reader].fields
            prefix = f"in the field {format_names(fields.value_names)}, " if fields else ""
            raise reader.make_error(locations[len(results)], f"{prefix}{error}") from error
        return results

    def _take_records(self, rows: RowAccess, excluded_fields: list[str]) -> list[dict[str, Any]]:
        records = rows.take_records(excluded_fields + [RESERVED_FIELD] * bool(self.exported))
        if rows.reader.format == "csv":
            apply_column_types(records, self.column_types)
        return records

    def _read_metadata(self, rows: RowAccess, fields: RecordFields | None) -> list[Any]:
        records = self._take_records(rows, fields.consumed_names) if fields else []
        metas = list(map(_unwrap_metadata, records)) if any(records) else [None] * len(rows.batch)
        if rows.reader.spec.partition_values:
            return [_add_partition_values(rows.reader, meta or {}) for meta in metas]
        return metas


def _read_value_columns(rows: RowAccess, fields: RecordFields | None) -> list[Any]:
    return list(map(rows.get_column, fields.value_paths)) if fields else [rows.batch.records]


def _select_rows(column: Any, mask: bytes) -> Any:
    return list(compress(column, mask)) if 0 in mask else column


def _add_partition_values(reader: FormatReader, record: dict[str, Any]) -> dict[str, Any]:
    partition_values = reader.spec.partition_values
    return {**record, **partition_values, **record} if partition_values else record


def _unwrap_metadata(record: dict[str, Any]) -> dict[str, Any] | None:
    """A sole object named "meta" or "metadata" is the metadata itself."""
    if len(record) == 1:
        ((name, nested),) = record.items()
        if name in ("meta", "metadata") and isinstance(nested, dict | None):
            return nested
    return record or None


def _convert_ids(reader: FormatReader, ids: Any, locations: Sequence[int]) -> list[Id]:
    types = set(map(type, ids))
    if types == {type(None)}:
        return list(map(reader.make_default_id, locations))
    if types <= {str, int, UUID} and "" not in ids:
        return ids  # type: ignore[no-any-return]
    return [_convert_id(reader, *pair) for pair in zip(ids, locations, strict=True)]


def _convert_id(reader: FormatReader, id: Any, location: int) -> Id:
    if type(id) in (str, int, UUID) and (id != "" or reader.format != "csv"):
        return id  # type: ignore[no-any-return]
    if is_missing(id):
        return reader.make_default_id(location)
    # pandas writes an integer column as floats once it has had a missing value.
    if isinstance(id, float) and id.is_integer() and abs(id) < _MAX_EXACT_FLOAT:
        return int(id)
    if isinstance(id, date | Decimal):
        return str(msgspec.to_builtins(id))
    raise reader.make_error(
        location,
        f"the id {repr(id)[:60]} is not a string, an integer or a UUID; select another field "
        "with --id-field, or none with --id-field ''",
    )
