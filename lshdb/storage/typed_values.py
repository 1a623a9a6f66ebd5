"""datetime, date, UUID and Decimal values as msgpack extension types.

A payload is one byte that gives the length of a sort key, the sort key, and then whatever else is
needed to restore the value. Sort keys of one type compare as bytes exactly as the values compare,
so kernels can index these types without knowing them.
"""

import sys
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
from msgspec.msgpack import Ext

from lshdb.errors import CorruptionError, InvalidValueError, LimitError

type TypedValue = date | UUID | Decimal

# The extension type codes.
AWARE_DATETIME, NAIVE_DATETIME, DATE, UUID_CODE, DECIMAL = range(1, 6)

_MAX_DECIMAL_DIGITS = 100
_MICROSECOND = timedelta(microseconds=1)
# Added to an instant, so that one on the first day of year 1, east of UTC, is not negative.
_INSTANT_BIAS = timedelta(days=1)
_MIN_UTC_DATETIME = datetime.min.replace(tzinfo=UTC)
_INVERTED_BYTES = bytes(range(255, -1, -1))


def _encode_decimal_key(value: Decimal) -> bytes:
    """Return a class byte, then for a finite nonzero value its exponent and its digits."""
    if value.is_nan():
        raise InvalidValueError("a Decimal is NaN, which has no order; use None or a float NaN")
    if value.is_infinite():
        return b"\0" if value.is_signed() else b"\4"
    if not value:
        return b"\2"
    digits = "".join(map(str, value.as_tuple().digits)).rstrip("0")
    magnitude = (value.adjusted() + 2**63).to_bytes(8) + digits.encode()
    # The terminator makes -1.2 sort after -1.23.
    if value.is_signed():
        return b"\1" + magnitude.translate(_INVERTED_BYTES) + b"\xff"
    return b"\3" + magnitude


def encode_sort_key(value: TypedValue) -> tuple[int, bytes]:
    """Return the type code and the sort key. Equal values have equal keys."""
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            elapsed = (
                value.replace(tzinfo=None) - datetime.min if value.tzinfo else value - datetime.min
            )
            return NAIVE_DATETIME, (elapsed // _MICROSECOND).to_bytes(8)
        elapsed = value - _MIN_UTC_DATETIME + _INSTANT_BIAS
        return AWARE_DATETIME, (elapsed // _MICROSECOND).to_bytes(8)
    if isinstance(value, date):
        return DATE, value.toordinal().to_bytes(4)
    if isinstance(value, UUID):
        return UUID_CODE, value.bytes
    return DECIMAL, _encode_decimal_key(value)


def encode_extension(value: TypedValue) -> Ext:
    suffix = b""
    if isinstance(value, Decimal):
        suffix = Decimal.__str__(value).encode()
        if len(suffix) > _MAX_DECIMAL_DIGITS < (digit_count := len(value.as_tuple().digits)):
            raise LimitError(
                f"a Decimal has {digit_count:,} digits, and the limit is {_MAX_DECIMAL_DIGITS}; "
                "round it, or store it as a str"
            )
    elif isinstance(value, datetime) and (utc_offset := value.utcoffset()):
        suffix = (utc_offset // _MICROSECOND).to_bytes(5, signed=True)
    code, key = encode_sort_key(value)
    return Ext(code, len(key).to_bytes() + key + suffix)


def decode_extension(code: int, payload: memoryview) -> TypedValue:
    """The `ext_hook` of every msgpack decoder that reads ids or metadata."""
    key_end = 1 + payload[0]
    if code == DECIMAL:
        return Decimal(str(payload[key_end:], "ascii"))
    key = int.from_bytes(payload[1:key_end])
    if code == UUID_CODE:
        return UUID(int=key)
    if code == DATE:
        return date.fromordinal(key)
    if code == NAIVE_DATETIME:
        return datetime.min + key * _MICROSECOND
    if code != AWARE_DATETIME:
        raise CorruptionError(f"metadata has the unknown type code {code}; run `lshdb check`")
    elapsed = key * _MICROSECOND - _INSTANT_BIAS
    if len(payload) == key_end:
        return _MIN_UTC_DATETIME + elapsed
    utc_offset = int.from_bytes(payload[key_end:], signed=True) * _MICROSECOND
    return (datetime.min + (elapsed + utc_offset)).replace(tzinfo=timezone(utc_offset))


def _convert_datetime64(value: np.datetime64) -> date | None:
    if np.isnat(value):
        return None
    converted = value.item()
    if isinstance(converted, int):  # The unit is below a microsecond, or the year is out of range.
        is_fine = np.datetime_data(value.dtype)[0] in ("ns", "ps", "fs", "as")
        converted = value.astype("datetime64[us]").item() if is_fine else None
    if not isinstance(converted, date):
        raise LimitError(f"the timestamp {value} is outside the years 1 to 9999")
    return converted


def convert_scalar(value: Any) -> Any:
    """Return a numpy or pandas timestamp as a datetime or date, and a missing value as None.

    Nanoseconds are truncated. Any other value is returned unchanged.
    """
    if isinstance(value, np.datetime64):
        return _convert_datetime64(value)
    if isinstance(value, np.timedelta64) and np.isnat(value):
        return None
    if pandas := sys.modules.get("pandas"):
        if value is getattr(pandas, "NA", None) or value is getattr(pandas, "NaT", None):
            return None
        timestamp_type: Any = getattr(pandas, "Timestamp", ())  # pandas may be half imported.
        if isinstance(value, timestamp_type):
            if not 1 <= value.year <= 9999:
                raise LimitError(f"the timestamp {value} is outside the years 1 to 9999")
            return value.to_pydatetime(warn=False)
    return value
