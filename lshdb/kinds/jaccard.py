"""The kinds "text" and "set". Values are stored as given, and shingled again to be scored."""

import functools
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lshdb.common.arrays import Keys, Ragged, get_address
from lshdb.common.iterables import collect_value
from lshdb.common.spec import TOKENISER_VERSION, Spec, check_tokeniser, parse_shingle
from lshdb.errors import Error, InvalidTypeError, InvalidValueError, attach_row
from lshdb.kernels.sets import features
from lshdb.kernels.storage.msgpack_walker import split_array
from lshdb.kinds.set_scoring import JaccardKind


@functools.cache
def _load_unicode_table(version: int) -> Keys:
    with np.load(Path(__file__).with_name(f"tokeniser_{version}.npz")) as archive:
        return np.array(archive["table"], np.uint32)


def get_tokeniser(shingle: str | None, version: int = TOKENISER_VERSION) -> features.Tokeniser:
    """Return the argument with which kernels split a text into shingles such as "word:3"."""
    unit, size = parse_shingle(shingle)
    units = {"word": features.WORDS, "char": features.CHARACTERS}
    return units[unit], size, get_address(_load_unicode_table(version)), version


class TextKind(JaccardKind):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.tokeniser = get_tokeniser(spec.shingle, check_tokeniser(spec.tokeniser))

    def encode_values(self, values: Any) -> Ragged:
        try:
            return Ragged.join([str.encode(text, "utf-8", "surrogatepass") for text in values])
        except TypeError:
            row, value = next(pair for pair in enumerate(values) if not isinstance(pair[1], str))
        error = InvalidTypeError(f"a text index takes str, not {type(value).__name__}")
        raise attach_row(error, row)

    def encode_plain_value(self, value: Any) -> bytes | None:
        return value.encode("utf-8", "surrogatepass") if type(value) is str else None

    def decode_value(self, record: bytes) -> str:
        return record.decode("utf-8", "surrogatepass")

    def decode_values(self, records: Ragged) -> Iterator[str]:
        return map(bytes.decode, records.iter_records(), repeat("utf-8"), repeat("surrogatepass"))


def _convert_token(token: Any) -> Any:
    if isinstance(token, np.generic):
        return token.item()
    if isinstance(token, str):
        return str.__str__(token)
    return None  # No token, so the kernel that splits the batch reports its set.


encode_tokens = msgspec.msgpack.Encoder(enc_hook=_convert_token).encode
#: What `encode_tokens` takes as a set, and what it raises for an invalid token.
COLLECTION_TYPES = frozenset((list, tuple, set, frozenset))
TOKEN_ERRORS = OverflowError, UnicodeEncodeError, RecursionError, TypeError


def _collect_tokens(value: Any, row: int) -> Any:
    if isinstance(value, str | bytes | bytearray) or not isinstance(value, Iterable):
        error = InvalidTypeError(
            f"a set index takes an iterable of tokens, not one {type(value).__name__}; split it "
            "into tokens, or use a text index"
        )
        raise attach_row(error, row)
    if isinstance(value, np.ndarray):
        return value.tolist()
    try:
        return collect_value(value, lambda tokens: _pack_sets([tokens]).byte_count)
    except Error as error:
        raise attach_row(error, row) from None


def _pack_sets(sets: list[Any]) -> Ragged:
    try:
        data = np.frombuffer(bytearray(encode_tokens(sets)), np.uint8)
    except TOKEN_ERRORS as cause:
        raise InvalidValueError(
            f"a token cannot be stored ({cause}); tokens are str, bytes or 64-bit int"
        ) from None
    starts, invalid_row = split_array(data, 1, True)
    if invalid_row >= 0:
        types = sorted(
            {type(token).__name__ for token in sets[invalid_row]} - {"str", "bytes", "int"}
        )
        raise InvalidTypeError(f"tokens must be str, bytes or int, not {', '.join(types)}")
    return Ragged(data, starts)


class SetKind(JaccardKind):
    """A value is stored as the msgpack array of its tokens."""

    def encode_values(self, values: Any) -> Ragged:
        if type(values) is not list or not COLLECTION_TYPES.issuperset(map(type, values)):
            values = [_collect_tokens(value, row) for row, value in enumerate(values)]
        try:
            return _pack_sets(values)
        except Error:
            for row, value in enumerate(values):
                try:
                    _pack_sets([value])
                except Error as error:
                    raise attach_row(error, row) from None
            raise

    def decode_value(self, record: bytes) -> set[Any]:
        return set(msgspec.msgpack.decode(record))

    def decode_values(self, records: Ragged) -> Iterator[set[Any]]:
        return map(set, map(msgspec.msgpack.decode, records.iter_records()))
