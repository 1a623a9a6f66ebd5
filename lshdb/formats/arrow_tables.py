"""Filtering, unifying and grouping Arrow record batches for output."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lshdb.formats.arrow_values import map_leaf_types
from lshdb.formats.pyarrow_support import pa

_ROW_GROUP_BYTES = 32 << 20


def filter_batch(batch: Any, mask: NDArray[np.bool_]) -> Any:
    if mask.all():
        return batch
    # Unlike `pa.array`, this does not import pandas.
    bitmap = pa.py_buffer(np.packbits(mask, bitorder="little"))
    try:
        return batch.filter(pa.Array.from_buffers(pa.bool_(), len(mask), [None, bitmap]))
    except pa.ArrowNotImplementedError:
        # View types have no filter kernel, but every type can be sliced and concatenated.
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        runs = [batch.slice(start, end - start) for start, end in edges.tolist()]
        return pa.concat_batches(runs or [batch.slice(0, 0)])


def unify_schemas(first: Any, second: Any, allows_new_dictionaries: bool) -> Any:
    """Return a schema to which both can be cast. A field that one of them lacks is nullable."""
    if first == second and allows_new_dictionaries:
        return first
    schemas = []
    for schema, other in ((first, second), (second, first)):
        fields = []
        for field in schema:
            other_type = other.field(field.name).type if field.name in other.names else None
            has_dictionary = pa.types.is_dictionary(field.type)
            if field.type != other_type or (has_dictionary and not allows_new_dictionaries):
                field = field.with_type(map_leaf_types(field.type, _get_plain_type))
            fields.append(field if other_type else field.with_nullable(True))
        schemas.append(pa.schema(fields, schema.metadata))
    return pa.unify_schemas(schemas, promote_options="permissive")


def conform_batch(batch: Any, schema: Any, added_columns: Mapping[str, list[Any]]) -> Any:
    """Cast `batch` to `schema`. A field that it lacks comes from `added_columns`, or is null."""
    if batch.schema == schema:
        return batch
    columns = []
    for field in schema:
        if field.name in added_columns:
            columns.append(pa.array(added_columns[field.name], field.type))
        elif field.name in batch.schema.names:
            columns.append(batch[field.name].cast(field.type))
        else:
            columns.append(pa.nulls(len(batch), field.type))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def group_batches(batches: Iterable[Any], schema: Any) -> Iterator[Any]:
    """Yield tables of about one Parquet row group each."""
    group, byte_count = [], 0
    for batch in filter(len, batches):
        group.append(batch)
        byte_count += batch.nbytes
        if byte_count >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(group, schema)
            group, byte_count = [], 0
    if group:
        yield pa.Table.from_batches(group, schema)


def _get_plain_type(data_type: Any) -> Any:
    """Replace the encodings that `pa.unify_schemas` cannot merge with other types."""
    if pa.types.is_dictionary(data_type):
        return _get_plain_type(data_type.value_type)
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(data_type) else data_type
