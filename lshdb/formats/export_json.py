"""Writing an export as JSON Lines."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, BinaryIO

import numpy as np

from lshdb import Item
from lshdb.common.spec import VECTOR_KINDS
from lshdb.common.thread_pool import map_ordered
from lshdb.formats.escaping import encode_json_lines
from lshdb.formats.export import (
    RESERVED_FIELD,
    batch_items,
    build_item_record,
    encode_reserved_field,
    survives_json,
)
from lshdb.formats.json_vectors import encode_vectors


def write_json_export(
    items: Iterable[Item], description: Mapping[str, Any], output: BinaryIO
) -> None:
    """Write one line per item. An empty index has one line, with only `description`."""
    kind = description["spec"]["kind"]

    def encode_batch(task: tuple[int, Sequence[Item]]) -> bytes:
        return _encode_items(task[1], kind, None if task[0] else description)

    is_empty = True
    with closing(map_ordered(encode_batch, enumerate(batch_items(items)))) as blocks:
        for block in blocks:
            output.write(block)
            is_empty = False
    if is_empty:
        output.write(encode_json_lines([{RESERVED_FIELD: description}]))


def _encode_items(items: Sequence[Item], kind: str, description: Mapping[str, Any] | None) -> bytes:
    vectors = []
    if kind in VECTOR_KINDS:
        vectors = encode_vectors(np.array([item.value for item in items], np.float32))
        records: list[dict[str, Any]] = [
            {"id": id, "vector": None} if meta is None else {"id": id, "vector": None, "meta": meta}
            for id, _, meta in items
        ]
    else:
        records = [build_item_record(item, kind) for item in items]
    is_lossless = survives_json(records)
    for record in records[:1] if is_lossless else records:
        exact_fields = {name: value for name, value in record.items() if not survives_json(value)}
        if annotation := encode_reserved_field(description, exact_fields):
            record[RESERVED_FIELD], description = annotation, None
    for record, vector in zip(records, vectors, strict=False):
        record["vector"] = vector
    return encode_json_lines(records)
