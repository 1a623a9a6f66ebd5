"""A NumPy .npy file: each row is a vector or a bit code."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from lshdb.formats.base import BATCH_BYTES, InputError, InputSpec, ReadOptions, RowBatch
from lshdb.formats.streams import FileReader, InputStream, Selection, make_concatenation_error


class NpyReader(FileReader):
    format = "npy"
    location_unit = "row"
    supports_added_fields = False

    def __init__(self, stream: InputStream, spec: InputSpec, options: ReadOptions) -> None:
        super().__init__(stream, spec, options)
        array = self._map_array()
        self._dtype, self._row_shape = array.dtype, array.shape[1:]
        is_hashes = array.ndim == 1 and array.dtype.kind in "iu" and array.itemsize == 8
        if not is_hashes and (array.ndim != 2 or array.dtype.kind not in "fiub"):
            raise InputError(
                f"{self.name} contains {array.dtype} with shape {array.shape}; save a numeric "
                "array with one row per item, or one 64-bit integer per item"
            )

    def read_chunks(self, field_names: Collection[str] | None = None) -> Iterator[NDArray[Any]]:
        array = self._map_array()
        row_count = 1 + BATCH_BYTES // max(array[:1].nbytes, 256)
        return (array[start : start + row_count] for start in range(0, len(array), row_count))

    def parse_chunks(self, chunks: Iterable[NDArray[Any]]) -> Iterator[RowBatch]:
        start = 0
        for rows in chunks:
            locations = range(start, start := start + len(rows))
            self.stream.bytes_read = start * rows[0].nbytes
            if rows.ndim == 1:
                rows = rows.astype(">u8").view(np.uint8).reshape(-1, 8)
            yield RowBatch(rows, locations)

    @classmethod
    def check_concatenable(cls, readers: Sequence[Self]) -> None:
        first = readers[0]
        for reader in readers:
            if (reader._dtype, reader._row_shape) != (first._dtype, first._row_shape):
                raise make_concatenation_error(first, reader, "dtype or width")

    @classmethod
    def write_records(
        cls,
        selections: Sequence[Selection[Self]],
        chunk_streams: Iterable[Iterable[NDArray[Any]]],
        added_types: Mapping[str, type],
        output: BinaryIO,
    ) -> None:
        first = selections[0].reader
        header = {
            "descr": np.lib.format.dtype_to_descr(first._dtype),
            "fortran_order": False,
            "shape": (sum(selection.mask.count(1) for selection in selections), *first._row_shape),
        }
        np.lib.format.write_array_header_1_0(output, header)
        for selection, chunks in zip(selections, chunk_streams, strict=True):
            mask = np.frombuffer(selection.mask, bool)
            for rows in chunks:
                output.write(rows[mask[: len(rows)]].tobytes())
                mask = mask[len(rows) :]

    def _map_array(self) -> NDArray[Any]:
        path = self.stream.ensure_plain_file()
        try:
            return np.asarray(np.lib.format.open_memmap(path, mode="r"))
        except (ValueError, EOFError) as error:
            raise InputError(
                f"{self.name} is not a complete .npy file of numbers ({error}); save it again "
                "with numpy.save"
            ) from error
