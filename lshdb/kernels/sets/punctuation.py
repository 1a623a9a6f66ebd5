"""Tokeniser 2's rules for `-`, `.` and `!`, which count only as parts of numbers and operators.

The input is the output of `fold_text`: lower case, with a zero for each separator and a BOUNDARY
byte on each side of a standalone character. docs/api/text.md states the same rules for users.
"""

from lshdb.kernels.runtime.jit import inlined, leaf
from lshdb.kernels.runtime.memory import count_trailing_zeros, load_u8, u64
from lshdb.kernels.sets.ascii_lanes import (
    DIGIT,
    DOT,
    EQUALS_SIGN,
    EXCLAMATION_MARK,
    GAP,
    HYPHEN,
    LANES,
    LETTER,
    STANDALONE,
    classify_lanes,
    zero_lanes,
)

_ZERO, _NINE, _A, _Z = b"09az"

#: The result of `classify_lanes` for one block.
type _Masks = tuple[int, ...]
#: The masks of the previous, the current and the next block.
type _Window = tuple[_Masks, _Masks, _Masks]


@inlined
def _is_after(window: _Window, byte_class: int) -> int:
    """Return the mask of the bytes whose predecessor is in `byte_class`."""
    return window[1][byte_class] << u64(1) | window[0][byte_class] >> u64(LANES - 1)


@inlined
def _is_before(window: _Window, byte_class: int, distance: int) -> int:
    """Return the mask of the bytes that have one in `byte_class` this `distance` after them."""
    return window[1][byte_class] >> u64(distance) | window[2][byte_class] << u64(LANES - distance)


@inlined
def _find_symbols(masks: _Masks) -> int:
    others = masks[GAP] | masks[STANDALONE] | masks[LETTER] | masks[DIGIT]
    return ~(others | masks[HYPHEN] | masks[DOT] | masks[EXCLAMATION_MARK])


@inlined
def _is_operand(nearest: int, following: int) -> bool:
    """Return whether a word is a number or one letter, given its two bytes nearest an operator."""
    continues_word = _ZERO <= following <= _NINE or _A <= following <= _Z or following >= 0x80
    return _ZERO <= nearest <= _NINE or (_A <= nearest <= _Z and not continues_word)


@inlined
def _find_subtractions(hyphens: int, block: int, start: int) -> int:
    """Return those of `hyphens`, each between two separators, that have operands on both sides."""
    subtractions = u64(0)
    while hyphens:
        lane = count_trailing_zeros(hyphens)
        address = block + lane
        hyphens &= hyphens - u64(1)
        is_subtraction = (
            address - start >= 2
            and _is_operand(
                load_u8(address - 2), load_u8(address - 3) if address - start > 2 else 0
            )
            and _is_operand(load_u8(address + 2), load_u8(address + 3))
        )
        subtractions |= u64(is_subtraction) << u64(lane)
    return subtractions


@inlined
def _find_ignored_punctuation(window: _Window, block: int, start: int) -> int:
    previous, current, following = window
    symbols = _find_symbols(current)
    after_symbol = symbols << u64(1) | _find_symbols(previous) >> u64(LANES - 1)
    before_symbol = symbols >> u64(1) | _find_symbols(following) << u64(LANES - 1)
    after_gap, after_letter = _is_after(window, GAP), _is_after(window, LETTER)
    before_digit, before_letter = _is_before(window, DIGIT, 1), _is_before(window, LETTER, 1)
    before_number = before_digit | _is_before(window, DOT, 1) & _is_before(window, DIGIT, 2)

    is_decimal_point = before_digit & ~(
        after_letter | _is_after(window, STANDALONE) | _is_after(window, DOT)
    )
    is_negation = _is_before(window, EQUALS_SIGN, 1) | before_letter & (after_gap | after_symbol)
    spaced_hyphens = current[HYPHEN] & after_gap & _is_before(window, GAP, 1)
    is_minus_sign = (
        (after_symbol | before_symbol)
        | before_number & ~(after_letter | _is_after(window, HYPHEN))
        | after_gap & (before_letter | _is_before(window, STANDALONE, 1))
        | _find_subtractions(spaced_hyphens, block, start)
    )
    return (
        current[DOT] & ~is_decimal_point
        | current[EXCLAMATION_MARK] & ~is_negation
        | current[HYPHEN] & ~is_minus_sign
    )


@leaf
def remove_sentence_punctuation(start: int, size: int) -> None:
    """Replace by zero each `-`, `.` and `!` that does not count.

    `LANES` + 2 zeros must follow the text, and 2 * `LANES` bytes after it must be readable.
    """
    # The start of the text counts as a separator, as the padding does.
    previous, current = classify_lanes(start + size), classify_lanes(start)
    for block in range(start, start + size, LANES):
        following = classify_lanes(block + LANES)
        zero_lanes(block, _find_ignored_punctuation((previous, current, following), block, start))
        previous, current = current, following
