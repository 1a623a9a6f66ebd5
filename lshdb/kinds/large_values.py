"""Bounds on the memory that features take: up to 8 bytes for each byte of a text."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import numpy as np

from lshdb.common.arrays import Ints, Ragged

#: A batch with more encoded bytes is split before its features are extracted.
MAX_BATCH_BYTES = 2 << 20
_MAX_CONCURRENT_BYTES = 16 << 20

_large_value_lock = threading.Lock()


def _reset_lock() -> None:
    global _large_value_lock
    _large_value_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


def is_large_set(features: Ragged) -> bool:
    """Return whether `features` are those of one value, and too many for a hash set."""
    return features.row_count == 1 and len(features.data) > MAX_BATCH_BYTES


def split_within_limit(sizes: Ints, max_bytes: int = MAX_BATCH_BYTES) -> list[tuple[int, int]]:
    """Return (start, end) ranges of at most `max_bytes`, or of one larger value."""
    ends = np.cumsum(sizes)
    bounds = [0]
    while (start := bounds[-1]) < len(sizes):
        end = int(ends.searchsorted(ends[start] - sizes[start] + max_bytes, "right"))
        bounds.append(max(end, start + 1))
    return list(pairwise(bounds))


def limit_concurrency(byte_count: int) -> AbstractContextManager[object]:
    """Return a context in which only one worker thread at a time processes a very large value.

    The main thread never takes the lock, because a signal could leave it held.
    """
    if byte_count <= _MAX_CONCURRENT_BYTES or threading.current_thread() is threading.main_thread():
        return nullcontext()
    return _large_value_lock
