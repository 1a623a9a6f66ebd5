"""Writing an export as Parquet. Metadata and the reserved field are columns of JSON."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO
from uuid import UUID

import numpy as np

from lshdb import Item
from lshdb.common.spec import VECTOR_KINDS
from lshdb.formats.arrow_tables import group_batches
from lshdb.formats.escaping import encode_json
from lshdb.formats.export import (
    RESERVED_FIELD,
    batch_items,
    encode_reserved_field,
    sort_tokens,
    survives_json,
)
from lshdb.formats.fields import VALUE_NAMES
from lshdb.formats.pyarrow_support import pa, pq

_VALUE_TYPES = {
    "text": pa.large_string(),
    "set": pa.large_list(pa.string()),
    "weighted": pa.map_(pa.string(), pa.float64()),
    "hamming": pa.binary(),
}


def write_parquet_export(
    items: Iterable[Item], ids: Iterable[Any], description: Mapping[str, Any], output: BinaryIO
) -> None:
    """Write one row per item. An empty index has one row, with only `description`.

    `ids` is read first, to choose the type of the id column.
    """
    spec = description["spec"]
    kind = spec["kind"]
    value_type = pa.list_(pa.float32(), spec["dim"]) if kind in VECTOR_KINDS else _VALUE_TYPES[kind]
    value_name, json_type = VALUE_NAMES[kind][0], pa.json_()
    schema = pa.schema(
        {
            "id": _choose_id_type(ids),
            value_name: value_type,
            "meta": json_type,
            RESERVED_FIELD: json_type,
        }
    )

    def convert_batches() -> Iterator[Any]:
        pending: Mapping[str, Any] | None = description
        for batch in batch_items(items):
            yield _convert_items(batch, schema, kind, pending)
            pending = None
        if pending:
            nulls = [pa.nulls(1, data_type) for data_type in schema.types[:-1]]
            yield pa.record_batch([*nulls, _make_json_array([pending])], schema=schema)

    compression = "none" if kind in VECTOR_KINDS else "zstd"  # Floats barely compress.
    with pq.ParquetWriter(
        output, schema, compression=compression, use_dictionary=False, write_statistics=["id"]
    ) as writer:
        for table in group_batches(convert_batches(), schema):
            writer.write_table(table)


def _choose_id_type(ids: Iterable[Any]) -> Any:
    types = {type(id) if type(id) is not int or -(2**63) <= id < 2**63 else str for id in ids}
    return pa.int64() if types == {int} else pa.uuid() if types == {UUID} else pa.string()


def _convert_items(
    items: Sequence[Item], schema: Any, kind: str, description: Mapping[str, Any] | None
) -> Any:
    ids, values, metas = map(list, zip(*items, strict=True))
    id_field, value_field, *_ = schema
    exact_fields: list[dict[str, Any]] = [{} for _ in items]

    def make_array(field: Any, column: list[Any]) -> Any:
        """Values that do not fit `field` get a readable approximation and an exact copy."""
        approximations = list(map(_approximate_with_strings, column))
        for fields, value, approximation in zip(exact_fields, column, approximations, strict=True):
            if approximation != value:
                fields[field.name] = value
        return pa.array(approximations, field.type)

    is_string_id = id_field.type == pa.string()
    id_array = make_array(id_field, ids) if is_string_id else pa.array(ids, id_field.type)
    if kind in VECTOR_KINDS:
        elements = np.array(values, np.float32).ravel()
        value_array = pa.FixedSizeListArray.from_arrays(elements, type=value_field.type)
    elif kind == "hamming":
        value_array = pa.array(map(bytes, values), value_field.type)
    else:
        value_array = make_array(
            value_field, list(map(sort_tokens, values)) if kind == "set" else values
        )
    if not survives_json(metas):
        for fields, meta in zip(exact_fields, metas, strict=True):
            if not survives_json(meta):
                fields["meta"] = meta
    annotations = [
        encode_reserved_field(None, fields) if fields else None for fields in exact_fields
    ]
    annotations[0] = encode_reserved_field(description, exact_fields[0]) or None
    columns = [id_array, value_array, _make_json_array(metas), _make_json_array(annotations)]
    return pa.record_batch(columns, schema=schema)


def _approximate_with_strings(value: Any) -> Any:
    """Return an id, a text, tokens or weights, with each token or text as a valid UTF-8 string."""
    if isinstance(value, list):
        return list(map(_approximate_with_strings, value))
    if isinstance(value, dict):
        return {_approximate_with_strings(token): weight for token, weight in value.items()}
    text = str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _make_json_array(values: Sequence[Any]) -> Any:
    texts = [None if value is None else encode_json(value).decode() for value in values]
    return pa.array(texts, pa.json_())
