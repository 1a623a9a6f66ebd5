"""Translation of filter operands into ranges of the term dictionary; see `common.term_layout`."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from lshdb import kernels
from lshdb.common import term_layout
from lshdb.common.arrays import Ragged
from lshdb.search.comparison import convert_to_decimal, round_decimal_down
from lshdb.storage.item_headers import encode_meta_value
from lshdb.storage.typed_values import encode_sort_key

#: The tags and keys from `low` up to, but excluding, `high`. The path is not included.
type KeyRange = tuple[bytes, bytes]

_STRING_TAG = bytes((term_layout.STRING,))
_HASHED_TAGS = {
    term_layout.STRING: term_layout.LONG_STRING,
    term_layout.BYTES: term_layout.LONG_BYTES,
}
_INEXACT_TAGS = frozenset(
    (*_HASHED_TAGS.values(), term_layout.MAP, term_layout.LIST, term_layout.LONG_LIST)
)


class KeyRanges(NamedTuple):
    """A row with a term in `certain` matches; one with a term in `possible` must be decoded."""

    certain: list[KeyRange]
    possible: list[KeyRange]


def make_tag_range(tag: int) -> KeyRange:
    return bytes((tag,)), bytes((tag + 1,))


#: Every row that has the field has one term in this range.
ANY_VALUE = KeyRanges([(b"\0", bytes((term_layout.ELEMENT,)))], [])


def _encode_keys(values: Sequence[Any]) -> list[bytes]:
    packed = np.frombuffer(bytearray(encode_meta_value(values)), np.uint8)
    return Ragged(*kernels.storage.metadata_terms.encode_values(packed)).split()


def _encode_decimal_key(number: int | float | Decimal) -> bytes:
    code, key = encode_sort_key(convert_to_decimal(number))
    return bytes((term_layout.EXTENSION + code,)) + key


def make_equality_ranges(operands: Sequence[Any], *, of_elements: bool) -> KeyRanges:
    """Return the ranges of the values, or list elements, that equal one of `operands`."""
    values, keys = [], []
    for operand in operands:
        if type(operand) is str and len(text := operand.encode()) <= term_layout.MAX_STRING_BYTES:
            keys.append(_STRING_TAG + text)
            continue
        values.append(operand)
        if type(operand) is Decimal:  # Decimals and other numbers have different tags.
            rounded, is_exact = round_decimal_down(operand)
            values += [rounded] * is_exact
        elif type(operand) in (int, float) and operand == operand:
            keys.append(_encode_decimal_key(operand))
    if values:
        keys += _encode_keys(values)
    ranges = KeyRanges([], [make_tag_range(term_layout.LONG_LIST)] if of_elements else [])
    for key in set(keys):
        tag = key[0]
        if tag != term_layout.NAN:
            low = bytes((tag | term_layout.ELEMENT,)) + key[1:] if of_elements else key
            (ranges.possible if tag in _INEXACT_TAGS else ranges.certain).append((low, low + b"\0"))
    return ranges


def _encode_bound(operand: Any, is_after: bool) -> list[bytes]:
    """Return a bound for each tag that is ordered with `operand`.

    It is the least key above `operand` if `is_after`, and else the least key not below it.
    """
    suffix = b"\0" * is_after
    if type(operand) is str:
        return [_STRING_TAG + operand.encode() + suffix]
    if type(operand) is bytes:
        return [bytes((term_layout.BYTES,)) + operand + suffix]
    if type(operand) not in (int, float, Decimal):
        return [_encode_keys([operand])[0] + suffix]
    rounded, is_exact = round_decimal_down(operand) if type(operand) is Decimal else (operand, True)
    number_key = _encode_keys([rounded])[0] + (suffix if is_exact else b"\0")
    return [number_key, _encode_decimal_key(operand) + suffix]


def make_ordering_ranges(bounds: Sequence[tuple[str, Any]]) -> KeyRanges:
    """Return the ranges of the values that satisfy every (operator, operand) of `bounds`."""
    ranges: dict[int, KeyRange] | None = None
    for operator, operand in bounds:
        narrowed = {}
        for key in _encode_bound(operand, is_after=operator in ("$gt", "$lte")):
            tag = key[0]
            if ranges is None or tag in ranges:
                low, high = make_tag_range(tag) if ranges is None else ranges[tag]
                is_lower = operator in ("$gt", "$gte")
                narrowed[tag] = (max(low, key), high) if is_lower else (low, min(high, key))
        ranges = narrowed
    assert ranges is not None
    hashed = [make_tag_range(_HASHED_TAGS[tag]) for tag in ranges if tag in _HASHED_TAGS]
    return KeyRanges(list(ranges.values()), hashed)
