"""The write buffer: an index's newest items, stored one to a block until they are flushed."""

import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from lshdb import kernels
from lshdb.common.arrays import Ints, Ragged
from lshdb.common.kernel_abi import COLUMN_ROWS, COLUMN_WIDTH, CORE_COLUMNS
from lshdb.common.results import Id
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.kinds.batches import Batch
from lshdb.storage.columns import Column
from lshdb.storage.item_headers import decode_header
from lshdb.storage.memory_column import MemoryColumn
from lshdb.storage.records import Block
from lshdb.storage.segments import Segment

_ITEM_SIZES = struct.Struct("II")


@dataclass(slots=True, eq=False)
class BufferedItem:
    """`block_id` is 0 until the item is committed. The first query sets its bucket `keys`."""

    id: Id
    header: bytes
    value: bytes
    block_id: int = 0
    keys: bytes = b""
    byte_count: int = field(init=False)

    def __post_init__(self) -> None:
        self.byte_count = len(self.header) + len(self.value)

    def encode(self) -> bytes:
        return len(self.header).to_bytes(4, "little") + self.header + self.value

    @classmethod
    def decode(cls, block: Block, block_id: int) -> BufferedItem:
        header_end = 4 + int.from_bytes(block[:4], "little")
        header = bytes(block[4:header_end])
        return cls(decode_header(header)[0], header, bytes(block[header_end:]), block_id)


def join_buffered_items(items: Collection[BufferedItem]) -> Batch:
    headers, values = [item.header for item in items], [item.value for item in items]
    return Batch(Ragged.join(headers), Ragged.join(values))


def _hash_items(items: Sequence[BufferedItem], algorithm: IndexAlgorithm) -> None:
    """Set the missing `keys` of `items`."""
    if algorithm.tables and (unhashed := [item for item in items if not item.keys]):
        values = Ragged.join([item.value for item in unhashed])
        keys, size = algorithm.compute_stored_keys(values).tobytes(), 4 * algorithm.tables
        for row, item in enumerate(unhashed):
            item.keys = keys[row * size : (row + 1) * size]


@dataclass(eq=False, kw_only=True)
class BufferSegment(Segment):
    """Buffered items as a segment in memory, so that kernels need only one way to read items."""

    items: list[BufferedItem]
    #: The memory of all columns; see `lshdb.kernels.storage.write_buffer`.
    image: Ints


def _open_columns(image: Ints) -> dict[str, Column]:
    layout, data = kernels.storage.write_buffer, image.data.cast("B")
    fields = layout.IMAGE_TABLES.unpack_from(data)
    columns: dict[str, Column] = {}
    for index, name in enumerate(CORE_COLUMNS):
        table = layout.TABLE_STARTS[index]
        start = fields[table + layout.BLOCK_ADDRESS] - fields[0]
        block = data[start : start + fields[table + layout.BLOCK_SIZE]]
        width, row_count = fields[table + COLUMN_WIDTH], fields[table + COLUMN_ROWS]
        columns[name] = MemoryColumn(block, width, row_count, fields[0] + 8 * table)
    return columns


def build_buffer_segment(
    items: list[BufferedItem], algorithm: IndexAlgorithm, previous: BufferSegment | None = None
) -> BufferSegment:
    """Return the segment of `items`, which it retains.

    If `items` start with those of `previous`, a segment of the same `algorithm`, its rows are
    copied instead of sorted again.
    """
    new_items, image = items, kernels.storage.write_buffer.EMPTY_IMAGE
    if previous and items[: previous.row_count] == previous.items:
        if len(items) == previous.row_count:
            return previous
        new_items, image = items[previous.row_count :], previous.image
    _hash_items(new_items, algorithm)
    chunks: list[bytes] = []
    for item in new_items:
        sizes = _ITEM_SIZES.pack(len(item.header), len(item.value))
        chunks += sizes, item.keys, item.header, item.value
    image = kernels.storage.write_buffer.extend_image(
        image, b"".join(chunks), algorithm.tables, algorithm.kind.value_bytes
    )
    return BufferSegment(len(items), _open_columns(image), items=items, image=image)
