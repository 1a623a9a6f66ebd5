"""The kind "hamming". A code is stored with its first bit highest, padded to whole uint64 words."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from lshdb.common.arrays import Bytes, Ragged, Words
from lshdb.common.search_types import Matches, Probe, SearchParameters
from lshdb.common.spec import Spec
from lshdb.errors import Error, InvalidTypeError, InvalidValueError, attach_row
from lshdb.kinds.base import Kind
from lshdb.kinds.bit_planes import PlaneLayout, run_search
from lshdb.storage.multi_segment_reader import MultiSegmentReader


class HammingKind(Kind):
    """Prepared values are a matrix with a row of uint64 for each code."""

    measures = ("hamming",)

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.bits = spec.bits or 0
        self.plane_layout = PlaneLayout(self.bits, spec.seed)
        self.value_bytes = 8 * self.plane_layout.word_count
        self._packed_bytes = -(-self.bits // 8)
        self._padding = bytes(self.value_bytes - self._packed_bytes)
        self._unused_bit_mask = (1 << -self.bits % 8) - 1

    def decode_value(self, record: bytes) -> bytes:
        return record[: self._packed_bytes]

    def decode_values(self, records: Ragged) -> Iterator[bytes]:
        matrix = records.get_flat_data().reshape(-1, self.value_bytes)[:, : self._packed_bytes]
        codes: list[bytes] = matrix.view(f"V{self._packed_bytes}")[:, 0].tolist()
        return iter(codes)

    def prepare_values(self, values: Ragged) -> Words:
        data, starts = values
        return np.ndarray((len(starts) - 1, self.value_bytes >> 3), np.uint64, data, starts[0])

    def score_candidates(
        self,
        reader: MultiSegmentReader,
        queries: Words,
        parameters: SearchParameters,
        probe: Probe | None = None,
    ) -> Matches:
        plan = self.plane_layout.plan_exact_scan(reader)
        return Matches(*run_search(plan, reader, queries, parameters, probe)[:4])

    def encode_values(self, values: Any) -> Ragged:
        if type(values) is list or (
            isinstance(values, np.ndarray) and values.dtype.kind not in "biu"
        ):
            return Ragged.join(self._encode_each(values))
        if not isinstance(values, np.ndarray):
            raise attach_row(self._create_type_error(values), 0)
        padded = np.zeros((len(values), self.value_bytes), np.uint8)
        padded[:, : self._packed_bytes] = self._pack_matrix(values.reshape(len(values), -1))
        if (
            self._unused_bit_mask
            and (unused := padded[:, self._packed_bytes - 1] & self._unused_bit_mask).any()
        ):
            raise attach_row(self._create_padding_error(), int(np.flatnonzero(unused)[0]))
        return Ragged.from_matrix(padded)

    def _pack_matrix(self, matrix: Any) -> Bytes:
        """Return the packed bytes of a matrix in which each row has a code's bytes or bits."""
        length = matrix.shape[1]
        is_packed = length == self._packed_bytes and matrix.dtype != bool
        if not is_packed and length != self.bits:
            unit = "bits" if matrix.dtype == bool else f"elements of {matrix.dtype}"
            raise attach_row(self._create_length_error(f"{length} {unit}"), 0)
        if matrix.dtype != bool and not (is_packed and matrix.dtype.itemsize == 1):
            max_value = 255 if is_packed else 1
            if (is_invalid := (matrix < 0) | (matrix > max_value)).any():
                error = InvalidValueError(
                    f"a code of {length} elements holds {'bytes' if is_packed else 'bits'}, from 0 "
                    f"to {max_value}, but this one has {matrix[is_invalid][0]}"
                )
                raise attach_row(error, int(is_invalid.any(axis=1).argmax()))
        return (matrix if is_packed else np.packbits(matrix, axis=1)).astype(np.uint8, copy=False)

    def _encode_each(self, values: Any) -> list[bytes]:
        codes: list[bytes] = []
        try:
            for value in values:
                code = value if type(value) is bytes else self._convert_to_bytes(value)
                if len(code) != self._packed_bytes:
                    raise self._create_length_error(f"{len(code)} bytes")
                if code[-1] & self._unused_bit_mask:
                    raise self._create_padding_error()
                codes.append(code + self._padding)
        except Error as error:
            raise attach_row(error, len(codes)) from None
        return codes

    def _convert_to_bytes(self, value: Any) -> bytes:
        if isinstance(value, np.ndarray):
            if value.dtype == np.uint8 and value.size == self._packed_bytes:
                return value.tobytes()
        elif isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        elif isinstance(value, str):
            return self._parse_hexadecimal(value)
        elif isinstance(value, int | Integral) and not isinstance(value, bool):
            return self._pack_integer(int(value))
        try:
            array = np.asarray(value)
        except ValueError:  # Nested lists of unequal lengths.
            raise self._create_type_error(value) from None
        if array.dtype.kind not in "biu" or not array.ndim:
            raise self._create_type_error(array if array.ndim else value)
        return self._pack_matrix(array.reshape(1, -1)).tobytes()

    def _parse_hexadecimal(self, text: str) -> bytes:
        try:
            has_partial_byte = len(text) % 2 and 4 * len(text) == self.bits
            return bytes.fromhex(text + "0" if has_partial_byte else text)
        except ValueError as cause:
            raise InvalidValueError(
                f"a code given as str must be two hexadecimal digits for each byte ({cause})"
            ) from None

    def _pack_integer(self, number: int) -> bytes:
        """Negative numbers are in two's complement, as in a SQL BIGINT column."""
        if not -(1 << self.bits - 1) <= number < 1 << self.bits:
            raise self._create_length_error(
                f"{number.bit_length() + (number < 0)} bits as an integer"
            )
        return (number % (1 << self.bits) << -self.bits % 8).to_bytes(self._packed_bytes, "big")

    def _create_length_error(self, description: str) -> Error:
        return InvalidValueError(
            f"this index holds codes of {self.bits} bits ({self._packed_bytes} bytes), but this "
            f"one has {description}; use the hash that the index was made for, or create an index "
            "with a matching bits="
        )

    def _create_padding_error(self) -> Error:
        return InvalidValueError(
            f"a code has bits set after its first {self.bits}; pack it as numpy.packbits does, "
            "with zeros in the lowest bits of the last byte"
        )

    def _create_type_error(self, value: Any) -> Error:
        description = (
            f"an array of {value.dtype}" if type(value) is np.ndarray else type(value).__name__
        )
        return InvalidTypeError(
            "a hamming index takes bytes, an array of uint8 or of bool, an integer or a "
            f"hexadecimal str, not {description}"
        )
