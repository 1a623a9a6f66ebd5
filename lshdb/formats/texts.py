"""Building the compared text from strings, bytes, chat messages or several fields."""

from collections.abc import Sequence
from typing import Any

import xxhash

from lshdb.formats.base import InputError
from lshdb.formats.escaping import encode_json

_CONTENT_KEYS = ("content", "value", "text", "parts")
_CALL_KEYS = ("tool_calls", "function_call")


def is_missing(value: Any) -> bool:
    """Return whether a field is null, NaN or a blank string, which every format treats alike."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) for one in value)


def flatten_text(value: Any) -> str:
    """Return the text of any field value. Elements of a list are separated by line breaks."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            raise InputError(f"the bytes are not UTF-8 text ({error.reason})") from error
    if isinstance(value, list):
        return join_texts(value)
    if isinstance(value, dict):
        return _flatten_message(value)
    return "" if is_missing(value) else str(value)


def join_texts(values: Sequence[Any]) -> str:
    return "\n".join(filter(None, map(flatten_text, values)))


def _flatten_message(message: dict[str, Any]) -> str:
    """Return the content of a chat message, or of one part of a multimodal message."""
    parts = [message[key] for key in _CONTENT_KEYS if message.get(key) is not None][:1]
    parts += [encode_json(message[key]) for key in _CALL_KEYS if message.get(key)]
    if parts:
        return join_texts(parts)
    if any(key in message for key in ("role", "from")):
        return ""
    if "type" in message:
        # An image or audio part is one token, so that equal prompts about other media differ.
        return xxhash.xxh3_64_hexdigest(encode_json(message))
    keys = ", ".join(map(repr, list(message)[:5]))
    raise InputError(
        f"the value contains an object with the keys {keys}, which is not a chat message; select "
        "a key with --text-field FIELD.KEY"
    )
