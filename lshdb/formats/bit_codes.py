"""Parsing a column of bit codes, whose notation and width a single cell cannot reveal."""

import re
from collections.abc import Sequence
from typing import Any

from lshdb.formats.base import InputError

_match_hexadecimal = re.compile(r"\s*(?:0[xX])?([0-9a-fA-F]+)\s*").fullmatch
_is_decimal = re.compile(r"\s*(0|-?[1-9][0-9]{0,19})\s*").fullmatch
# Negative, or too long for 64 bits in hexadecimal; and not a string of binary digits.
_is_unambiguously_decimal = re.compile(r"\s*(-|(?=.*[2-9])[0-9]{17})").match
# The lengths of 64-bit and 128-bit hashes.
_COMMON_DIGIT_COUNTS = (16, 32)


class CodeParser:
    """Parses the strings of one column, in the notation and width of the cells in `sample`."""

    def __init__(self, sample: Sequence[Any], bits: int | None) -> None:
        """`bits` is the width of the codes, if an index or an earlier file has fixed it."""
        cells = [value for value in sample if isinstance(value, str)]
        self._is_decimal = bits in (None, 64) and are_decimal_codes(cells)
        matches = filter(None, map(_match_hexadecimal, cells))
        max_digit_count = max((len(match[1]) for match in matches), default=0)
        self._digit_count = 2 * (-(-bits // 8) if bits else -(-max_digit_count // 2))
        self._is_other_width = 0 < 2 * max_digit_count <= self._digit_count

    def parse_code(self, cell: str) -> bytes:
        if self._is_decimal:
            return parse_decimal_code(cell)
        if not (match := _match_hexadecimal(cell)):
            return encode_code(cell)
        digits = match[1]
        if len(digits) == self._digit_count:
            return bytes.fromhex(digits)
        # Formatting a hash as a number drops all of its leading zeros.
        is_other_width = self._is_other_width or (
            len(digits) in _COMMON_DIGIT_COUNTS and 2 * len(digits) <= self._digit_count
        )
        if len(digits) > self._digit_count or is_other_width or digits.startswith("0", 0, -1):
            raise InputError(
                f"the code has {len(digits)} hexadecimal digits, but the other codes have "
                f"{self._digit_count}; if codes lost their leading zeros, pad them to one width"
            )
        return bytes.fromhex(digits.zfill(self._digit_count))


def are_decimal_codes(values: Sequence[Any]) -> bool:
    """Distinguish a column of 64-bit hashes in decimal from one in hexadecimal."""
    if not all(isinstance(value, str) and _is_decimal(value) for value in values):
        return False
    return any(map(_is_unambiguously_decimal, values))


def parse_decimal_code(cell: Any) -> bytes:
    if not _is_decimal(cell):
        raise InputError("the code is not a decimal integer like the codes before it; correct it")
    return encode_code(int(cell))


def encode_code(value: Any) -> bytes:
    """Convert a hexadecimal string, a list of bytes or a 64-bit integer."""
    try:
        if isinstance(value, str):
            return bytes.fromhex(value.strip().removeprefix("0x"))
        if isinstance(value, list | bytes):
            return bytes(value)
        if type(value) is int:
            return value.to_bytes(8, "big", signed=value < 0)
        raise TypeError(f"the value has type {type(value).__name__}")
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"a bit code must be hexadecimal, a list of bytes or a 64-bit integer ({error})"
        ) from error
