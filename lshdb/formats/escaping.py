"""Escaping stored text, so that a terminal or a spreadsheet does not interpret it."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

# Controls that start escape sequences or reorder a line, and lone surrogates.
_BEYOND_C0 = "\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE = re.compile(f"[\x00-\x1f{_BEYOND_C0}]")
_UNSAFE_IN_LINES = re.compile(f"[\x00-\x08\x0b\x0c\x0e-\x1f{_BEYOND_C0}]|\r(?!\n)")
# A spreadsheet evaluates a cell with such a start, unless it is a negative number.
_is_formula = re.compile(r"\s*(?!-[0-9][0-9.,]*\Z)[-=+@＝＋－＠]").match


def escape_control_characters(text: str, *, keep_lines: bool = False) -> str:
    """Escape control characters as JSON does; `keep_lines` exempts tabs and line terminators."""
    return (_UNSAFE_IN_LINES if keep_lines else _UNSAFE).sub(_escape_match, text)


def encode_json(value: Any) -> bytes:
    """Encode one line of JSON that is safe to print. Bytes become base64, NaN becomes null."""
    try:
        data = _encoder.encode(value)
    except UnicodeEncodeError, TypeError:
        # Only the standard encoder takes lone surrogates, and keys such as None.
        return json.dumps(
            value, default=_convert_to_builtin, separators=(",", ":"), skipkeys=True
        ).encode()
    return (
        data
        if data.isascii() and b"\x7f" not in data
        else escape_control_characters(data.decode()).encode()
    )


def encode_json_lines(values: Sequence[Any]) -> bytes:
    """Return the `encode_json` of each value, each followed by a line feed."""
    with suppress(UnicodeEncodeError, TypeError):
        data = _encoder.encode_lines(values)
        if data.isascii() and b"\x7f" not in data:
            return data
    return b"\n".join([*map(encode_json, values), b""])


def escape_spreadsheet_cell(value: Any) -> Any:
    """Put an apostrophe before a string that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value, keep_lines=True)
    return f"'{text}" if _is_formula(text) else text


def _escape_match(match: re.Match[str]) -> str:
    character = match.group()
    return {"\n": "\\n", "\t": "\\t", "\r": "\\r"}.get(character) or f"\\u{ord(character):04x}"


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, msgspec.Raw):
        return json.loads(bytes(value))
    return value.tolist() if hasattr(value, "tolist") else msgspec.to_builtins(value)


_encoder = msgspec.json.Encoder(enc_hook=_convert_to_builtin)
