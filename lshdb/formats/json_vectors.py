"""Reading and writing the vector field of JSON Lines without a Python object per number."""

from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from lshdb.formats.base import RowBatch

# Replaces the array in a line, to prove that the array found by substring search is the field.
_PLACEHOLDER = "\0vector"
_ENCODED_PLACEHOLDER = msgspec.json.encode(_PLACEHOLDER)
_decode_json = msgspec.json.Decoder().decode


class VectorField(NamedTuple):
    name: str
    dim: int


class VectorRowBatch(RowBatch):
    def __init__(
        self, records: list[Any], locations: Sequence[int], name: str, vectors: NDArray[np.float32]
    ) -> None:
        super().__init__(records, locations)
        self._name, self._vectors = name, vectors

    def get_column(self, name: str) -> Any:
        return self._vectors if name == self._name else super().get_column(name)


def parse_vector_lines(
    lines: list[bytes], line_numbers: Sequence[int], field: VectorField
) -> RowBatch | None:
    """Return None unless every line is valid and has a plain array of `field.dim` numbers."""
    from lshdb.kernels.vectors.json_text import PADDING_BYTES, parse_vectors

    key, arrays, remainders = msgspec.json.encode(field.name), [], []
    try:
        for line in lines:
            start = line.index(b"[", line.index(key))
            end = line.index(b"]", start) + 1
            arrays.append(line[start:end])
            remainders.append(line[:start] + _ENCODED_PLACEHOLDER + line[end:])
        records = list(map(_decode_json, remainders))
        if list(map(itemgetter(field.name), records)).count(_PLACEHOLDER) < len(records):
            return None
    except ValueError, RecursionError, LookupError, TypeError:
        return None
    text = np.frombuffer(b"".join([*arrays, bytes(PADDING_BYTES)]), np.uint8)
    vectors = np.empty((len(lines), field.dim), np.float32)
    if not parse_vectors(text, vectors):
        return None
    return VectorRowBatch(records, line_numbers, field.name, vectors)


def encode_vectors(vectors: NDArray[np.float32]) -> list[msgspec.Raw]:
    """Return each row as a JSON array that parses to the same float32 values."""
    from lshdb.kernels.vectors.json_text import MAX_NUMBER_BYTES, format_vectors

    output = np.empty((vectors.size + len(vectors) + 1) * MAX_NUMBER_BYTES, np.uint8)
    ends = np.empty(len(vectors), np.int64)
    format_vectors(vectors, output, ends)
    text = output.data
    return [msgspec.Raw(text[start:end]) for start, end in pairwise([0, *ends.tolist()])]
