"""Float32 vectors as JSON text. JSON libraries create a Python object for every number.

Digits are converted eight at a time inside a little-endian 64-bit word.
"""

import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Bytes, Ints
from lshdb.kernels.runtime.jit import kernel, leaf
from lshdb.kernels.runtime.memory import (
    count_leading_zeros,
    count_trailing_zeros,
    get_array_address,
    i64,
    load_u8,
    load_u64,
    store_u8,
    store_u64,
    u64,
)

#: An upper bound on the bytes written for one number and its separator.
MAX_NUMBER_BYTES = 18
#: The number of zero bytes that must follow the text to parse.
PADDING_BYTES = 8

_MAX_EXPONENT = 64
_POWERS_OF_TEN = np.array([float(f"1e{n}") for n in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)])
_INTEGER_POWERS_OF_TEN = 10 ** np.arange(9)
# A bound on the relative error of `mantissa * power of ten` in float64.
_PRODUCT_ERROR = 1e-15
_ZERO, _MINUS, _PLUS, _POINT, _COMMA, _SPACE, _OPEN, _CLOSE, _LOWER_E = b"0-+., []e"
_ZERO_DIGITS = u64(int.from_bytes(b"00000000"))
_FRACTION_PREFIX = u64(int.from_bytes(b"0.000000", "little"))


@leaf
def _get_power_of_ten(exponent: int) -> float:
    return float(_POWERS_OF_TEN[u64(exponent + _MAX_EXPONENT)])


@leaf
def _round_to_float32(mantissa: int, exponent: int) -> np.float32:
    """Return the float32 nearest to `mantissa * 10**exponent`, or NaN if that is uncertain."""
    value = mantissa * _get_power_of_ten(exponent)
    rounded = np.float32(value * (1 - _PRODUCT_ERROR))
    return rounded if rounded == np.float32(value * (1 + _PRODUCT_ERROR)) else np.float32(np.nan)


@leaf
def _spread_digits(number: int) -> int:
    """Return the eight decimal digits of `number`, one per byte, most significant first."""
    halves = u64(number) // u64(10_000) | (u64(number) % u64(10_000)) << u64(32)
    hundreds = (halves * u64(10_486) >> u64(20)) & u64(0x7F_0000_007F)
    pairs = (halves - u64(100) * hundreds) << u64(16) | hundreds
    tens = (pairs * u64(103) >> u64(10)) & u64(0xF_000F_000F_000F)
    return (pairs - u64(10) * tens) << u64(8) | tens


@leaf
def _format_number(address: int, value: np.float32) -> int:
    """Write a finite `value` with 6 significant digits if they identify it, else with 9."""
    store_u8(address, _MINUS)
    address += i64(np.signbit(value))
    magnitude, exponent = np.float64(abs(value)), 0
    if magnitude:
        binary_exponent = (i64(magnitude.view(np.int64)) >> 52) - 1023
        exponent = binary_exponent * 78_913 >> 18  # Multiplies by log10(2).
        exponent += i64(magnitude >= _get_power_of_ten(exponent + 1))
    scaled = magnitude * _get_power_of_ten(8 - exponent)
    short_mantissa = i64(scaled * 0.001 + 0.5) * 1000
    is_short = _round_to_float32(short_mantissa, exponent - 8) == abs(value)
    mantissa = short_mantissa if is_short else i64(scaled + 0.5)
    if mantissa >= 10**9:
        mantissa, exponent = mantissa // 10, exponent + 1

    is_plain = -5 <= exponent <= 0
    shift = -exponent if is_plain else 0
    fraction = _spread_digits(u64(mantissa) % u64(10**8))
    store_u64(address, _FRACTION_PREFIX)
    store_u8(address + shift + i64(shift > 0), _ZERO + i64(u64(mantissa) // u64(10**8)))
    store_u64(address + shift + 2, fraction | _ZERO_DIGITS)
    # Trailing zeros are dropped, but one digit must follow the point.
    address += shift + 10 - (count_leading_zeros(fraction | u64(1)) >> 3)
    if is_plain:
        return address - i64(shift > 0 and fraction == 0)
    store_u8(address, _LOWER_E)
    store_u8(address + 1, _MINUS if exponent < 0 else _PLUS)
    store_u8(address + 2, _ZERO + abs(exponent) // 10)
    store_u8(address + 3, _ZERO + abs(exponent) % 10)
    return address + 4


@kernel
def format_vectors(vectors: NDArray[np.float32], output: Bytes, ends: Ints) -> None:
    """Write each row as a JSON array, and its end offset. All values must be finite."""
    start = address = get_array_address(output)
    for row in range(len(vectors)):
        for column in range(vectors.shape[1]):
            store_u8(address, _COMMA if column else _OPEN)
            address = _format_number(address + 1, vectors[row, column])
        store_u8(address, _CLOSE)
        address += 1
        ends[row] = address - start


@leaf
def _parse_digits(address: int) -> tuple[int, int]:
    """Return the value and the count of the digits at `address`, of which it reads up to eight."""
    digits = load_u64(address) ^ _ZERO_DIGITS
    non_digits = (digits | digits + u64(0x7676_7676_7676_7676)) & u64(0x8080_8080_8080_8080)
    count = count_trailing_zeros(non_digits) >> 3 if non_digits else 8
    digits = digits << u64(32 - 4 * count) << u64(32 - 4 * count)
    pairs = (digits * u64(10) + (digits >> u64(8))) & u64(0x00FF_00FF_00FF_00FF)
    halves = (pairs * u64(100) + (pairs >> u64(16))) & u64(0xFFFF_0000_FFFF)
    return i64((halves * u64(10_000) + (halves >> u64(32))) & u64(0xFFFF_FFFF)), count


@leaf
def _parse_number(address: int) -> tuple[np.float32, int]:
    """Return the JSON number at `address`, or NaN, and the address after the parsed part."""
    sign_size = i64(load_u8(address) == _MINUS)
    address += sign_size
    mantissa, count = load_u8(address) - _ZERO, 1
    # One digit before the point is usual, and a predicted branch is faster than computing `count`.
    if not (0 <= mantissa <= 9 and load_u8(address + 1) == _POINT):
        mantissa, count = _parse_digits(address)
    is_valid = count == 1 or (count > 1 and load_u8(address) != _ZERO)
    address += count
    exponent = 0
    if load_u8(address) == _POINT:
        start = address = address + 1
        count = 8
        while count == 8:
            digits, count = _parse_digits(address)
            address += count
            # The digits that do not fit are within `_PRODUCT_ERROR`.
            kept_count = count
            while mantissa >= 10**10 * _INTEGER_POWERS_OF_TEN[8 - kept_count] and kept_count:
                digits, kept_count = digits // 10, kept_count - 1
            mantissa = mantissa * _INTEGER_POWERS_OF_TEN[u64(kept_count)] + digits
            exponent -= kept_count
        is_valid &= address > start
    if load_u8(address) | 32 == _LOWER_E:
        is_negative = load_u8(address + 1) == _MINUS
        address += 1 + i64(is_negative or load_u8(address + 1) == _PLUS)
        digits, count = _parse_digits(address)
        exponent += -digits if is_negative else digits
        is_valid &= count > 0
        address += count
    if not is_valid or abs(exponent) > _MAX_EXPONENT:
        return np.float32(np.nan), address
    return _round_to_float32(mantissa, exponent) * np.float32(1 - 2 * sign_size), address


@kernel
def parse_vectors(text: Bytes, vectors: NDArray[np.float32]) -> bool:
    """Parse `len(vectors)` adjacent JSON arrays. No scan passes the padding at the end of `text`.

    Returns False if the text has any other content, or if a number needs exact arithmetic.
    """
    start = address = get_array_address(text)
    for row in range(len(vectors)):
        for column in range(vectors.shape[1]):
            if load_u8(address) != (_COMMA if column else _OPEN):
                return False
            value, address = _parse_number(address + 1 + i64(load_u8(address + 1) == _SPACE))
            if not np.isfinite(value):
                return False
            vectors[row, column] = value
        if load_u8(address) != _CLOSE:
            return False
        address += 1
    return address - start == len(text) - PADDING_BYTES
