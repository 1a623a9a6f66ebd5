"""Materialising a caller's iterable, which may be infinite."""

from collections.abc import Callable, Iterable
from itertools import batched

from lshdb.common import limits
from lshdb.errors import LimitError

_CHUNK_ELEMENTS = 256
# The msgpack header of a full chunk, which is not part of the encoded value.
_CHUNK_HEADER_BYTES = 3


def collect_value[T](elements: Iterable[T], measure_bytes: Callable[[list[T]], int]) -> list[T]:
    """Return the elements of one value as a list.

    Raises LimitError as soon as their msgpack encoding, whose size `measure_bytes` returns for a
    chunk of them, exceeds `limits.VALUE_BYTES`.
    """
    collected: list[T] = []
    byte_count = 0
    for chunk in batched(elements, _CHUNK_ELEMENTS, strict=False):
        collected += chunk
        if len(chunk) == _CHUNK_ELEMENTS:
            byte_count += measure_bytes(list(chunk)) - _CHUNK_HEADER_BYTES
        if byte_count > limits.VALUE_BYTES:
            raise LimitError(
                f"the first {len(collected):,} elements of a value exceed the limit of "
                f"{limits.VALUE_BYTES:,} bytes; split it into parts"
            )
    return collected
