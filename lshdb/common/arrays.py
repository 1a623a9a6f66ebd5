"""The array types that pass between layers.

Arrays given to kernels are writable, C-contiguous and native-endian. numba types any other array
differently, and would compile the kernel a second time.
"""

from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Bytes = NDArray[np.uint8]
type Flags = NDArray[np.bool_]
type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Keys = NDArray[np.uint32]
type Vectors = NDArray[np.float32]
type Words = NDArray[np.uint64]


class Ragged(NamedTuple):
    """Records of any length in one buffer: record `i` is `data[starts[i]:starts[i + 1]]`."""

    data: NDArray[Any]
    starts: Ints

    @classmethod
    def join(cls, records: Sequence[bytes]) -> Ragged:
        data = np.frombuffer(bytearray().join(records), np.uint8)
        if len(records) == 1:
            return cls(data, np.array((0, len(data))))
        starts = np.zeros(len(records) + 1, np.int64)
        np.cumsum(np.fromiter(map(len, records), np.int64, len(records)), out=starts[1:])
        return cls(data, starts)

    @classmethod
    def from_matrix(cls, matrix: NDArray[Any]) -> Ragged:
        """View each row of the C-contiguous `matrix` as one record of bytes, without a copy."""
        width = matrix.shape[1] * matrix.itemsize
        return cls(matrix.reshape(-1).view(np.uint8), np.arange(0, matrix.nbytes + 1, width))

    @property
    def row_count(self) -> int:
        return len(self.starts) - 1

    @property
    def byte_count(self) -> int:
        return int(self.starts[-1] - self.starts[0])

    def slice_rows(self, start_row: int, end_row: int) -> Ragged:
        return Ragged(self.data, self.starts[start_row : end_row + 1])

    def select_rows(self, mask: Flags) -> Ragged:
        """Return a copy of the records whose entry in `mask` is true."""
        sizes = np.diff(self.starts)
        starts = np.concatenate(([0], np.cumsum(sizes[mask])))
        return Ragged(self.get_flat_data()[np.repeat(mask, sizes)], starts)

    def get_flat_data(self) -> NDArray[Any]:
        return self.data[self.starts[0] : self.starts[-1]]

    def iter_records(self) -> Iterator[bytes]:
        """Return a copy of each record on demand. Reading takes a third of the time of slicing."""
        sizes = self.starts[1:] - self.starts[:-1]
        return map(BytesIO(self.get_flat_data().tobytes()).read, sizes.tolist())

    def split(self) -> list[bytes]:
        return list(self.iter_records())


class WeightedSets(NamedTuple):
    """Set `i` has the distinct `features[starts[i]:starts[i + 1]]`, with weights above zero."""

    features: Words
    weights: Floats
    starts: Ints


def split_chunks(array: NDArray[Any], chunk_rows: int) -> list[NDArray[Any]]:
    """Return views of `chunk_rows` rows each, and of the rest. There is always at least one."""
    return np.split(array, range(chunk_rows, len(array), chunk_rows))


def pack_flags(flags: Flags) -> Bytes:
    """Return a bitmap with row `i` in bit `i % 8` of byte `i // 8`."""
    return np.packbits(flags, bitorder="little")


def unpack_flags(bitmap: Bytes | None, row_count: int) -> Flags:
    if bitmap is None:
        return np.zeros(row_count, np.bool_)
    return np.unpackbits(bitmap, count=row_count, bitorder="little").view(np.bool_)


def get_address(array: NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
