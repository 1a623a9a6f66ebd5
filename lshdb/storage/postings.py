"""The layout of a hash table: one sorted uint64 posting `key << 32 | row` for each row.

`lshdb.kernels.storage.postings` reads the same layout in place.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Keys, Words
from lshdb.common.kernel_abi import POSTING_ROW_BITS
from lshdb.storage.columns import Column

_KEY_SHIFT = np.uint64(POSTING_ROW_BITS)


def make_postings(keys: Keys, rows: NDArray[Any]) -> Words:
    postings = keys.astype(np.uint64, order="C")
    postings <<= _KEY_SHIFT
    postings |= rows.astype(np.uint32, copy=False)
    return postings


def build_sorted_postings(keys: Keys) -> Words:
    """Return one sorted table for each vector along the last axis, whose index is the row."""
    postings = make_postings(keys, np.arange(keys.shape[-1], dtype=np.uint32))
    postings.sort()
    return postings


def get_keys(postings: Words) -> Keys:
    return (postings >> _KEY_SHIFT).astype(np.uint32)


def get_rows(postings: Words) -> Keys:
    return postings.astype(np.uint32)


def read_table(column: Column, row_count: int, table: int) -> Words:
    """Return a copy of one of the tables of `row_count` postings that `column` concatenates."""
    return column.to_array(np.uint64, table * row_count, (table + 1) * row_count)
