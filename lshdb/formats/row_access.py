"""Field access on one batch: nested paths, partition values and the exact copies of an export."""

from collections.abc import Collection, Iterable
from itertools import chain, compress
from typing import Any

from lshdb.formats.base import FormatReader, InputError, RowBatch
from lshdb.formats.export import RESERVED_FIELD, decode_reserved_field
from lshdb.formats.fields import FieldPath, RecordFields, format_names, get_nested_value
from lshdb.formats.values import describe_type


class RowAccess:
    def __init__(self, reader: FormatReader, batch: RowBatch) -> None:
        self.reader = reader
        self.batch = batch
        #: The index description that `export` wrote in this batch, if any.
        self.exported: dict[str, Any] | None = None
        self._exact_fields: dict[int, dict[str, Any]] = {}

    def validate_records(self) -> None:
        """Check that every record is an object, and decode the reserved field."""
        batch = self.batch
        if (bare_row := batch.find_bare_value()) is not None:
            record_type = describe_type(batch.records[bare_row])
            message = f"the record is {record_type}, but the previous records are objects"
            raise self.reader.make_error(batch.locations[bare_row], message)
        annotations = batch.get_column(RESERVED_FIELD)
        for row in compress(range(len(batch)), annotations):
            try:
                exported, exact_fields = decode_reserved_field(annotations[row])
            except InputError as error:
                raise self.reader.make_error(batch.locations[row], str(error)) from error
            self.exported = self.exported or exported
            if exact_fields:
                self._exact_fields[row] = exact_fields

    def get_column(self, path: FieldPath | None) -> Any:
        """Return the value at `path` for each record, with None where it is missing."""
        if path is None:
            return [None] * len(self.batch)
        name, *keys = path
        column = self.batch.get_column(name)
        partition_value = self.reader.spec.partition_values.get(name)
        if partition_value is not None:
            column = [partition_value if value is None else value for value in column]
        for row, exact_fields in self._exact_fields.items():
            if name in exact_fields:
                column[row] = exact_fields[name]
        return [get_nested_value(value, keys) for value in column] if keys else column

    def take_records(self, excluded_fields: Collection[str]) -> list[dict[str, Any]]:
        """Return the records without `excluded_fields`. Call `get_column` before this."""
        if self._exact_fields:
            excluded_fields = {*excluded_fields, RESERVED_FIELD}
        records = self.batch.take_records(excluded_fields)
        for row, exact_fields in self._exact_fields.items():
            records[row] |= {k: v for k, v in exact_fields.items() if k not in excluded_fields}
        return records

    def check_nested_paths(self, fields: RecordFields) -> None:
        """Raise `InputError` for a nested path that no record has, which is likely mistyped."""
        for path in filter(None, (*fields.value_paths, fields.id_path)):
            if len(path) > 1 and all(value is None for value in self.get_column(path)):
                parents = [one for one in self.get_column(path[:-1]) if isinstance(one, dict)]
                keys = format_names(dict.fromkeys(chain.from_iterable(parents)))
                raise self.reader.make_error(
                    self.batch.locations[0],
                    f"there is no field {'.'.join(path)!r}; the keys in "
                    f"{'.'.join(path[:-1])!r} are: {keys}",
                )

    def reject_wrapper_object(self, field_names: Iterable[str]) -> None:
        """Raise `InputError` if the file is one object that contains all the records."""
        flag = self.reader.options.text_field_flag
        for name in field_names if len(self.batch) == 1 else ():
            match self.batch.get_column(name)[0]:
                case [{"role": _} | {"from": _}, *_]:
                    continue
                case [dict(), *_]:
                    message = (
                        f"the records seem to be inside the field {name!r}; save that list by "
                        f"itself, as `jq .FIELD` does, or select a field with {flag}"
                    )
                case {"0": str() | list()}:
                    message = (
                        "this seems to be a table saved column by column; save it row by row, as "
                        "pandas' to_json(orient='records') does"
                    )
                case _:
                    continue
            raise self.reader.make_error(self.batch.locations[0], message)
