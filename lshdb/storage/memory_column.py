"""Columns of one block in memory, which cost a few microseconds to create."""

from array import array
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Ints, get_address
from lshdb.storage.columns import Column

_BLOCK_IDS = np.zeros(1, np.int64)


@lru_cache(maxsize=1024)
def _get_row_offsets(row_count: int) -> Ints:
    return np.array((0, row_count))


class MemoryColumn(Column):
    """Its block has no size limit and is resolved in advance, so kernels never call back."""

    def __init__(self, block: memoryview, width: int, row_count: int, pointer: int) -> None:
        """`block` has the format "B". The column table at `pointer` must live as long as it."""
        row_offsets = _get_row_offsets(row_count)
        super().__init__(lambda _: block, width, _BLOCK_IDS, row_offsets, len(block))
        self.pointer = pointer


class ArrayColumn(MemoryColumn):
    """A `MemoryColumn` that owns its column table."""

    def __init__(self, block: NDArray[Any], width: int, row_count: int) -> None:
        """`block` is a contiguous, one-dimensional array."""
        # The fields that `kernel_abi` lists for a column pointer. A slope of 0 selects block 0.
        fields = row_count, width, 1, 0, 0, 0, row_count, get_address(block), block.nbytes
        self._table = array("q", fields)
        super().__init__(block.data.cast("B"), width, row_count, self._table.buffer_info()[0])
