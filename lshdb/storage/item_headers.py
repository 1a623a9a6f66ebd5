"""Validating and encoding item headers. A header is the msgpack id, then the msgpack metadata."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import numpy as np

from lshdb import kernels
from lshdb.common import limits
from lshdb.common.arrays import Ragged
from lshdb.common.results import Id, Meta
from lshdb.errors import Error, InvalidTypeError, InvalidValueError, LimitError, attach_row
from lshdb.storage.typed_values import (
    TypedValue,
    convert_scalar,
    decode_extension,
    encode_extension,
)

_encode_msgpack = msgspec.msgpack.Encoder().encode
decode_msgpack = msgspec.msgpack.Decoder(ext_hook=decode_extension).decode
# msgspec encodes these as they are. It also does so for an int, or else raises OverflowError.
_NATIVE_SCALARS = frozenset((str, float, bool, bytes, type(None)))
_NATIVE_OR_INT = _NATIVE_SCALARS | {int}
_TYPED_SCALARS = frozenset((datetime, date, UUID, Decimal))
_MIN_INT, _MAX_INT = -(2**63), 2**64 - 1


def _check_int_range(value: int) -> int:
    if not _MIN_INT <= value <= _MAX_INT:
        raise LimitError("an integer does not fit in 64 bits; give it as a str")
    return value


def check_id(id: Any) -> Id:
    """Return `id` as exactly a str, an int or a UUID."""
    if isinstance(id, str):
        # The first comparison decides for nearly every id, and avoids encoding it.
        if len(id) > limits.ID_BYTES // 4 and len(id.encode(errors="replace")) > limits.ID_BYTES:
            raise LimitError(f"an id is longer than the limit of {limits.ID_BYTES} bytes")
        return id if type(id) is str else str.__str__(id)
    if type(id) is int or (
        isinstance(id, int | np.integer) and not isinstance(id, bool | np.timedelta64)
    ):
        return _check_int_range(int(id))
    if isinstance(id, UUID):
        return id if type(id) is UUID else UUID(int=id.int)
    raise InvalidTypeError(f"an id must be a str, an int or a UUID, not {type(id).__name__}")


def _convert_value(value: Any, depth: int, convert_typed: Callable[[TypedValue], Any]) -> Any:
    value_type = type(value)
    if value_type in _NATIVE_SCALARS:
        return value
    if value_type in _TYPED_SCALARS:
        return convert_typed(value)
    if isinstance(value, int):
        return _check_int_range(int(value))
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, np.number | np.bool_ | np.bytes_) and value.dtype.kind in "biufS":
        return float(value) if isinstance(value, np.floating) else value.item()
    if isinstance(value, list | tuple | Mapping | np.ndarray):
        return _convert_container(value, depth, convert_typed)
    converted = convert_scalar(value)
    if converted is None:
        return None
    if isinstance(converted, date | UUID | Decimal):
        return convert_typed(converted)
    raise InvalidTypeError(
        f"metadata cannot hold a {value_type.__name__}; convert it to a str, a number, a bool, "
        "None, bytes, a datetime, a date, a UUID, a Decimal, a list or a dict"
    )


def _convert_container(value: Any, depth: int, convert_typed: Callable[[TypedValue], Any]) -> Any:
    if depth >= limits.META_DEPTH:
        raise LimitError(f"metadata is nested deeper than the limit of {limits.META_DEPTH}")
    if isinstance(value, list | tuple):
        return [
            each
            if type(each) in _NATIVE_SCALARS
            else _convert_value(each, depth + 1, convert_typed)
            for each in value
        ]
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "MmV":  # `tolist` would turn nanoseconds into plain integers.
            return _convert_value(list(value) if value.ndim else value[()], depth, convert_typed)
        return _convert_value(value.tolist(), depth + (not value.ndim), convert_typed)
    converted = {}
    for key, each in value.items():
        if not isinstance(key, str):
            raise InvalidTypeError(f"metadata keys must be str, not {type(key).__name__}")
        converted[key if type(key) is str else str.__str__(key)] = (
            each
            if type(each) in _NATIVE_SCALARS
            else _convert_value(each, depth + 1, convert_typed)
        )
    return converted


def normalize_meta_value(value: Any) -> Any:
    """Validate a metadata value, and return it in the types that it has after being stored."""
    return _convert_value(value, 0, lambda typed_value: typed_value)


def _encode_text_safely(value: Any) -> bytes:
    try:
        return _encode_msgpack(value)
    except UnicodeEncodeError:
        raise InvalidValueError(
            "an id or metadata has a lone surrogate, which is not text; decode its source with "
            "errors='replace' or 'backslashreplace'"
        ) from None


def encode_meta_value(value: Any) -> bytes:
    """Validate a metadata value, and return its msgpack bytes."""
    return _encode_text_safely(_convert_value(value, 0, encode_extension))


def encode_id(id: Id) -> bytes:
    """Return the msgpack bytes of an id that has passed `check_id`."""
    return _encode_text_safely(encode_extension(id) if type(id) is UUID else id)


def encode_header(id: Id, meta: Any) -> bytes:
    """Return the header of an item whose id has passed `check_id`."""
    if meta is not None and not isinstance(meta, dict | Mapping):
        if convert_scalar(meta) is not None:
            raise InvalidTypeError(f"metadata must be a dict or None, not {type(meta).__name__}")
        meta = None
    encoded_meta = encode_meta_value(meta)
    if len(encoded_meta) > limits.META_BYTES:
        raise LimitError(
            f"metadata takes {len(encoded_meta):,} bytes, and the limit is {limits.META_BYTES:,}"
        )
    return encode_id(id) + encoded_meta


def _encode_headers_at_once(ids: Sequence[Any], metas: Sequence[Any] | None) -> Ragged | None:
    """Encode all headers with one msgpack call; return None if any needs `encode_header`."""
    id_types = set(map(type, ids))
    if not id_types <= {str, int, UUID}:
        return None
    objects: list[Any] = [None] * (2 * len(ids))
    if UUID in id_types:
        ids = [encode_extension(id) if type(id) is UUID else id for id in ids]
    objects[::2] = ids
    if metas is not None:
        if not set(map(type, metas)) <= {dict, type(None)}:
            return None
        if not {type(key) for meta in metas if meta for key in meta} <= {str}:
            return None
        value_types = {type(value) for meta in metas if meta for value in meta.values()}
        if not value_types <= _NATIVE_OR_INT:
            metas = [meta and _convert_non_native_values(meta) for meta in metas]
        objects[1::2] = metas
    data = np.frombuffer(bytearray(_encode_msgpack(objects)), np.uint8)
    starts, _ = kernels.storage.msgpack_walker.split_array(data, 2, False)
    max_size = np.diff(starts).max(initial=0)
    if max_size > limits.ID_BYTES:
        for id in ids:
            if type(id) is str:
                check_id(id)
    return Ragged(data, starts) if max_size <= limits.META_BYTES else None


def _convert_non_native_values(meta: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value if type(value) in _NATIVE_OR_INT else _convert_value(value, 1, encode_extension)
        for key, value in meta.items()
    }


def encode_headers(ids: Sequence[Any], metas: Sequence[Any] | None = None) -> Ragged:
    # After an error, the loop below finds the row that causes it.
    with suppress(Error, OverflowError, UnicodeEncodeError):
        if (headers := _encode_headers_at_once(ids, metas)) is not None:
            return headers
    records = []
    for row, id in enumerate(ids):
        try:
            records.append(encode_header(check_id(id), None if metas is None else metas[row]))
        except Error as error:
            raise attach_row(error, row) from None
    return Ragged.join(records)


def _decode_objects(encoded: bytes | memoryview, count: int) -> list[Any]:
    """Decode `count` consecutive msgpack objects, as the elements of one array."""
    objects: list[Any] = decode_msgpack(b"\xdd" + count.to_bytes(4) + encoded)
    return objects


def decode_header(header: bytes) -> tuple[Id, Meta]:
    id, meta = decode_msgpack(b"\x92" + header)
    return id, meta


def decode_headers(headers: Ragged) -> tuple[list[Id], list[Meta]]:
    objects = _decode_objects(headers.get_flat_data().data, 2 * headers.row_count)
    return objects[::2], objects[1::2]
