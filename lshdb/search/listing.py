"""Reading and counting items by filter or by id, with no similarity search."""

import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

from lshdb.common.arrays import Ints
from lshdb.common.kernel_abi import HEADERS, VALUES
from lshdb.common.results import Item
from lshdb.common.spec import check_integer
from lshdb.errors import Error, NotFoundError
from lshdb.kinds.batches import encode_id_batches
from lshdb.search.filters import Filter
from lshdb.state.index_state import IndexState
from lshdb.state.items import iter_item_chunks, read_items
from lshdb.storage.item_headers import check_id, encode_id


def count_items(state: IndexState, where: Any) -> int:
    return len(state) if where is None else Filter(where).select_rows(state.reader).row_count


def find_item_row(state: IndexState, id: Any, argument_name: str, remedy: str = "") -> int:
    """Return the global row of `id` in `state.reader`, or raise NotFoundError."""
    global_row = state.reader.find_id(encode_id(check_id(id)))
    if global_row < 0:
        message = f"{argument_name}={reprlib.repr(id)} is not the id of a stored item{remedy}"
        raise NotFoundError(message, id=id)
    return global_row


def _read_chunks(state: IndexState, row_chunks: Iterable[Ints]) -> Iterator[list[Item]]:
    reader, kind = state.reader, state.definition.algorithm.kind
    for rows in row_chunks:
        for header_chunk in reader.split_rows(HEADERS, rows):
            for chunk in reader.split_rows(VALUES, header_chunk):
                yield read_items(reader, kind, chunk)


def list_items(state: IndexState, where: Any, limit: Any, after: Any) -> Iterator[Iterable[Item]]:
    """Validate the arguments of `Index.items` now, and return an iterator over its chunks."""
    if where is limit is after is None:
        return iter_item_chunks(state)
    limit = None if limit is None else check_integer("limit", limit, 0)
    remedy = "; if it was deleted, give an earlier id, or read all pages in one snapshot"
    start_row = 0 if after is None else find_item_row(state, after, "after", remedy) + 1
    selection = Filter({} if where is None else where).select_rows(state.reader)
    return _read_chunks(state, selection.iter_rows(start_row, limit))


def get_items(state: IndexState, ids: Any) -> list[Item | None]:
    kind = state.definition.algorithm.kind
    items: list[Item | None] = []
    try:
        for headers in encode_id_batches(ids):
            global_rows = state.reader.find_ids(headers)
            is_stored = global_rows >= 0
            stored_items = iter(read_items(state.reader, kind, global_rows[is_stored]))
            items += [next(stored_items) if flag else None for flag in is_stored.tolist()]
    except Error as error:
        error.outcome = None  # It describes a failed write.
        raise
    return items
