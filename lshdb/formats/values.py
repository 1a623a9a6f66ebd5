"""Converting a field, a cell or a command-line argument to the value type of an index kind."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from lshdb.common.spec import VECTOR_KINDS
from lshdb.formats.base import InputError
from lshdb.formats.bit_codes import encode_code
from lshdb.formats.fields import get_kind_from_name
from lshdb.formats.texts import flatten_text, is_chat

_is_hexadecimal = re.compile(r"(0x|-)?[0-9a-fA-F]{4,}").fullmatch
_find_tokens = re.compile(r"[^\s,;|]+").findall
_has_adjacent_strings = re.compile(r"""['"]\s+['"]""").search
_COLLECTION_KINDS = ("set", "weighted", "hamming")
_TYPE_DESCRIPTIONS = {
    type(None): "missing or null",
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def infer_kind(values: Sequence[Any], field_name: str, is_explicit: bool) -> str:
    """Return the index kind for the first `values` of an input, none of which is missing.

    `is_explicit` is true if the user selected the field.
    """
    value, named_kind = values[0], get_kind_from_name(field_name)
    if named_kind == "cosine":
        return named_kind
    if hasattr(value, "dtype"):
        if value.dtype.kind in "iu":
            raise InputError(
                "an integer array may contain vectors or bit codes; specify --kind cosine, "
                "euclidean, dot or hamming"
            )
        return "hamming" if value.dtype.kind == "b" else "cosine"
    if isinstance(value, list):
        if any(map(is_chat, values)):
            return "text"
        return "cosine" if float in map(type, value) else "set"
    if isinstance(value, dict):
        return "weighted"
    if isinstance(value, bytes):
        return "text" if named_kind == "text" or len(set(map(len, values))) > 1 else "hamming"
    # For a string or a number, only the field name indicates the kind.
    text = str(value).strip()
    if named_kind == "hamming":
        is_source_code = "code" in field_name.lower() and not _is_hexadecimal(text)
        return "text" if is_source_code else named_kind
    if named_kind in ("set", "weighted") and (not is_explicit or text.startswith(("[", "{"))):
        return named_kind
    return "text"


def get_shape_options(value: Any, kind: str) -> dict[str, int]:
    """Return the `create_index` options that a converted value determines."""
    if kind == "hamming":
        return {"bits": 8 * len(value)}
    return {"dim": len(value)} if kind in VECTOR_KINDS else {}


def convert_value(value: Any, kind: str) -> Any:
    """Raises `InputError` if `value` does not suit `kind`."""
    if kind in _COLLECTION_KINDS and is_collection_literal(value):
        value = _parse_collection(value)
    return _CONVERTERS[kind](value)


def is_collection_literal(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("[", "{"))


def needs_conversion(values: list[Any], kind: str) -> bool:
    return set(map(type, values)) != {{"text": str, "set": list, "weighted": dict}.get(kind)}


def format_value(value: Any, kind: str) -> str:
    """Format a value for display. Equal sets and equal weights give equal strings."""
    if kind == "text":
        return str(value)
    if kind == "hamming":
        return bytes(value).hex(" ")
    if kind == "weighted":
        return " ".join(sorted(f"{token}:{weight:g}" for token, weight in value.items()))
    if kind == "set":
        return " ".join(sorted(map(str, set(value))))
    return " ".join(f"{number:.6g}" for number in value)


def describe_type(value: Any) -> str:
    return _TYPE_DESCRIPTIONS.get(type(value), f"of type {type(value).__name__}")


def _parse_collection(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        json_error = InputError(f"the value starts like JSON but is not valid JSON ({error})")
    # pandas writes the repr of a list. The repr of an array has no commas, and Python would
    # concatenate its adjacent strings.
    if _has_adjacent_strings(text):
        raise InputError("the list has no commas between its strings; save it as JSON")
    try:
        value = ast.literal_eval(text.strip())
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        raise json_error from None
    return list(value) if isinstance(value, set) else value


def _convert_text(value: Any) -> str:
    if not isinstance(value, str | bytes | list | dict):
        raise _make_type_error(value, "a string")
    return flatten_text(value)


def _convert_set(value: Any) -> Any:
    if isinstance(value, str):
        return _find_tokens(value)
    if not isinstance(value, list):
        raise _make_type_error(value, "a list of tokens")
    return value


def _convert_weights(value: Any) -> Any:
    if isinstance(value, str):
        return dict(Counter(_find_tokens(value)))
    if not isinstance(value, dict):
        raise _make_type_error(value, "an object of tokens and weights")
    return value


def _convert_vector(value: Any) -> Any:
    if isinstance(value, str):
        try:
            # Never split at both commas and spaces: "0,5 1,5" may have decimal commas.
            value = list(
                map(float, value.strip().strip("[]()").split("," if "," in value else None))
            )
        except ValueError as error:
            raise InputError(f"a vector must be a list of numbers ({error})") from error
    if not isinstance(value, list) and not hasattr(value, "dtype"):
        raise _make_type_error(value, "a list of numbers")
    if not len(value):
        raise InputError("the vector is empty; correct or remove the record")
    return value


def _make_type_error(value: Any, expected: str) -> InputError:
    return InputError(
        f"the value is {describe_type(value)}, but must be {expected}; correct or remove it"
    )


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "text": _convert_text,
    "set": _convert_set,
    "weighted": _convert_weights,
    **dict.fromkeys(VECTOR_KINDS, _convert_vector),
    "hamming": encode_code,
}
