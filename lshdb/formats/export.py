"""The export format, which `lshdb add` reads back to an equal index.

Each record has an id, a value and optionally "meta". The reserved field has what the file format
would lose: in the first record, the name, spec and input fields of the index; in any record, an
exact copy (MessagePack, in base64) of each field that does not survive a round trip.
"""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgpack
import msgspec

from lshdb import Item
from lshdb.formats.base import BATCH_RECORDS, InputError
from lshdb.formats.fields import VALUE_NAMES

RESERVED_FIELD = "lshdb"

_BATCH_ELEMENTS = 1 << 18
# MessagePack extension codes. The payload is `str(value)`. `datetime` precedes its base class.
_EXTENSION_TYPES: dict[int, tuple[type, Callable[[str], Any]]] = {
    1: (datetime, datetime.fromisoformat),
    2: (date, date.fromisoformat),
    3: (UUID, UUID),
    4: (Decimal, Decimal),
}


def build_item_record(item: Item, kind: str) -> dict[str, Any]:
    """Return a stored item as the fields that `add` reads."""
    value = item.value
    if kind == "hamming":
        value = bytes(value).hex()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    elif isinstance(value, set | frozenset):
        value = sort_tokens(value)
    record: dict[str, Any] = {"id": item.id, VALUE_NAMES[kind][0]: value}
    if item.meta is not None:
        record["meta"] = item.meta
    return record


def batch_items(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Group items by the length of their values, so that a batch has a bounded size."""
    batch, total_length = [], 0
    for item in items:
        batch.append(item)
        total_length += len(item.value)
        if total_length >= _BATCH_ELEMENTS or len(batch) == BATCH_RECORDS:
            yield batch
            batch, total_length = [], 0
    if batch:
        yield batch


def sort_tokens(tokens: set[Any] | frozenset[Any]) -> list[Any]:
    try:
        return sorted(tokens)
    except TypeError:
        return sorted(tokens, key=lambda token: (type(token).__name__, token))


def survives_json(value: Any) -> bool:
    try:
        return bool(msgspec.json.decode(msgspec.json.encode(value)) == value)
    except ValueError, TypeError:
        return False


def encode_reserved_field(
    description: Mapping[str, Any] | None, exact_fields: Mapping[str, Any]
) -> dict[str, Any]:
    annotation = dict(description or {})
    if exact_fields:
        packed = msgpack.packb(
            exact_fields, default=_pack_extension, unicode_errors="surrogatepass"
        )
        annotation["exact"] = base64.b64encode(packed).decode()
    return annotation


def decode_reserved_field(annotation: Any) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Return the index description, if any, and the exact fields. Other content is user data."""
    if not isinstance(annotation, dict):
        return None, {}
    try:
        exact_fields: dict[str, Any] = {}
        if "exact" in annotation:
            exact_fields |= msgpack.unpackb(
                base64.b64decode(annotation["exact"]),
                ext_hook=lambda code, data: _EXTENSION_TYPES[code][1](data.decode()),
                strict_map_key=False,
                unicode_errors="surrogatepass",
            )
        if "spec" in annotation and annotation["spec"]["kind"] not in VALUE_NAMES:
            raise ValueError("unknown kind")
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise InputError(
            f"the field {RESERVED_FIELD!r} is not as `lshdb export` wrote it; export again"
        ) from error
    return annotation if "spec" in annotation else None, exact_fields


def _pack_extension(value: Any) -> Any:
    for code, (python_type, _) in _EXTENSION_TYPES.items():
        if isinstance(value, python_type):
            return msgpack.ExtType(code, str(value).encode())
    raise TypeError(f"cannot export a value of type {type(value).__name__}")
