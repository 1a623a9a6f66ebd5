"""Equality and order of metadata values."""

import math
from collections.abc import Hashable
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

from lshdb.storage.typed_values import encode_sort_key

type Number = int | float | Decimal

#: The types whose values are their own equality key.
SELF_KEYED_TYPES = frozenset((str, int, float, bytes, type(None)))
_INTEGER_RANGE = -(2**63), 2**64 - 1


def convert_to_decimal(number: Number) -> Decimal:
    """A fractional float counts as the decimal that it prints as, so 19.9 is Decimal("19.9")."""
    return Decimal(repr(number) if type(number) is float and not number.is_integer() else number)


def round_decimal_down(number: Decimal) -> tuple[int | float, bool]:
    """Return the greatest float or 64-bit integer up to `number`, and whether the two are equal."""
    rounded: int | float = float(number)
    if convert_to_decimal(rounded) > number:
        rounded = math.nextafter(rounded, -math.inf)
    if _INTEGER_RANGE[0] <= number <= _INTEGER_RANGE[1]:
        rounded = max(rounded, math.floor(number))
    return rounded, convert_to_decimal(rounded) == number


def make_equality_key(value: Any) -> Hashable:
    """Return a key that is equal exactly for equal values. 1 equals 1.0, but not True."""
    if type(value) in SELF_KEYED_TYPES:
        return value  # type: ignore[no-any-return]
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, list):
        return list, *map(make_equality_key, value)
    if isinstance(value, dict):
        return frozenset((key, make_equality_key(inner)) for key, inner in value.items())
    if isinstance(value, Decimal):
        rounded, is_exact = round_decimal_down(value)
        return rounded if is_exact else (Decimal, value)
    return encode_sort_key(value)


def make_order_key(value: Any) -> tuple[Hashable, Any] | None:
    """Return the class of values that `value` can be ordered among, and its key in that class.

    Returns None for a value that has no order: None, a bool, NaN, a list or a dict.
    """
    value_type = type(value)
    if value_type is str or value_type is bytes:
        return value_type, value
    if value_type is int or value_type is float or value_type is Decimal:
        return (Decimal, convert_to_decimal(value)) if value == value else None
    return encode_sort_key(value) if isinstance(value, date | UUID) else None
