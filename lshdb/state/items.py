"""Reading stored items."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Ints
from lshdb.common.kernel_abi import HEADERS, VALUES
from lshdb.common.results import Id, Item
from lshdb.kinds.base import Kind
from lshdb.kinds.batches import Batch
from lshdb.state.index_state import IndexState
from lshdb.storage.item_headers import (
    check_id,
    decode_header,
    decode_headers,
    decode_msgpack,
    encode_id,
)
from lshdb.storage.multi_segment_reader import MultiSegmentReader

# Builds an Item from a tuple without calling its `__new__`, which is Python code.
_new_tuple: Callable[[type[Item], tuple[Any, ...]], Item] = tuple.__new__


def read_ids(reader: MultiSegmentReader, global_rows: Ints) -> list[Id]:
    packed = kernels.storage.item_headers.pack_ids(reader.segment_table, global_rows)
    ids: list[Id] = decode_msgpack(packed.data)
    return ids


def read_batch(reader: MultiSegmentReader, global_rows: Ints) -> Batch:
    """Return the encoded items of `global_rows`."""
    return Batch(
        reader.read_records(HEADERS, global_rows), reader.read_records(VALUES, global_rows)
    )


def iter_batches(reader: MultiSegmentReader) -> Iterator[Batch]:
    """Yield all live items, encoded, in insertion order."""
    return (read_batch(reader, global_rows) for global_rows in reader.iter_row_chunks())


def _decode_items(kind: Kind, batch: Batch) -> Iterator[Item]:
    """Create each item on demand, which spares the garbage collector a list of young tuples."""
    ids, metas = decode_headers(batch.headers)
    fields = zip(ids, kind.decode_values(batch.values), metas, strict=True)
    return map(_new_tuple, repeat(Item), fields, strict=False)


def read_items(reader: MultiSegmentReader, kind: Kind, global_rows: Ints) -> list[Item]:
    return list(_decode_items(kind, read_batch(reader, global_rows)))


def contains_id(state: IndexState, id: Any) -> bool:
    id = check_id(id)
    if id in state.write_buffer:
        return True
    return state.segments.reader.find_id(encode_id(id)) >= 0


def get_item(state: IndexState, id: Any) -> Item | None:
    id, decode_value = check_id(id), state.definition.algorithm.kind.decode_value
    if item := state.write_buffer.get(id):
        return _new_tuple(Item, (id, decode_value(item.value), decode_header(item.header)[1]))
    segment_table = state.segments.reader.segment_table
    encoded_id = np.frombuffer(encode_id(id), np.uint8)
    array, meta_size = kernels.storage.records.read_item(segment_table, encoded_id)
    if not meta_size:
        return None
    data = array.tobytes()
    return _new_tuple(Item, (id, decode_value(data[meta_size:]), decode_msgpack(data[:meta_size])))


def iter_item_chunks(state: IndexState) -> Iterator[Iterator[Item]]:
    """A chunk holds copies, so it stays valid after the snapshot ends."""
    for batch in iter_batches(state.reader):
        yield _decode_items(state.definition.algorithm.kind, batch)


def iter_id_chunks(state: IndexState) -> Iterator[list[Id]]:
    for global_rows in state.reader.iter_row_chunks():
        yield read_ids(state.reader, global_rows)
