"""The input fields that an index remembers, so that later files are read the same way."""

from dataclasses import replace

import lshdb
from lshdb.formats.base import IndexHints, ReadOptions
from lshdb.formats.dataset import DatasetReader

_PROPERTY_NAME = "input"


def apply_index_hints(options: ReadOptions, index: lshdb.Index | None) -> ReadOptions:
    if index is None:
        return options
    stored = index.properties.get(_PROPERTY_NAME, {})
    hints = IndexHints(
        stored.get("text_fields", ()),
        stored.get("id_field"),
        stored.get("column_types", {}),
        index.spec.bits,
    )
    return replace(options, hints=hints)


def store_index_hints(index: lshdb.Index, reader: DatasetReader) -> None:
    """The first load determines the fields; later loads only add column types."""
    properties = index.properties
    if reader.exported:
        updated = {**reader.exported.get("properties", {}), **properties}
    else:
        hints, stored = reader.get_hints(), properties.get(_PROPERTY_NAME, {})
        fields = {"text_fields": list(hints.text_fields), "id_field": hints.id_field}
        entry = fields | stored | {"column_types": hints.column_types or stored.get("column_types")}
        entry = {name: value for name, value in entry.items() if value}
        updated = {**properties, _PROPERTY_NAME: entry} if entry else properties
    if updated != properties:
        index.set_properties(updated)
