"""Writing the kept records of a data set, as one file or as a mirror of the input files."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, count, repeat
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from lshdb.common.thread_pool import map_ordered
from lshdb.formats.base import FormatReader, InputError
from lshdb.formats.compression import open_output
from lshdb.formats.discovery import Inputs
from lshdb.formats.documents import DocumentReader
from lshdb.formats.extraction import InputBatch, InputState
from lshdb.formats.prefetch import prefetch_chunks
from lshdb.formats.streams import (
    FileReader,
    Selection,
    make_concatenation_error,
    make_field_conflict_error,
)


class Marks(NamedTuple):
    """A field that is null for a kept record, and identifies the original of a duplicate."""

    field_name: str
    #: `int` if every original has an integer id, else `str`.
    id_type: type
    #: One id for each duplicate, in input order. Several threads read it.
    original_ids: Sequence[Any]

    @classmethod
    def create(
        cls, field_name: str, original_ids: Sequence[Any], sample: InputBatch | None
    ) -> Self:
        """The ids in `sample` make the type independent of whether there are duplicates."""
        ids = chain(sample.ids if sample else (), original_ids)
        is_integer = all(type(id) is int and -(2**63) <= id < 2**63 for id in ids)
        return cls(field_name, int if is_integer else str, original_ids)


class DatasetWriter:
    def __init__(self, inputs: Inputs, states: Mapping[FormatReader, InputState]) -> None:
        self._inputs = inputs
        self._states = states

    def check(self, as_directory: bool, mark_field: str | None) -> None:
        readers = self._list_nonempty_readers()
        for reader in readers:
            if mark_field:
                self._check_added_field(reader, mark_field)
            if not as_directory and (names := self._list_partition_keys(reader)):
                self._check_added_field(reader, names[0])
        if as_directory:
            self._check_mirror_paths()
        else:
            files = self._require_files(readers)
            for reader in files:
                if reader.format != files[0].format:
                    cause = f"format ({files[0].format} and {reader.format})"
                    raise make_concatenation_error(files[0], reader, cause)
            files[0].check_concatenable(files)

    def write(
        self, keep_mask: bytes | bytearray, path: Path, as_directory: bool, marks: Marks | None
    ) -> None:
        """All inputs must have been read to the end."""
        self.check(as_directory, marks.field_name if marks else None)
        readers_by_class = defaultdict(list)
        for reader in self._inputs.readers:
            if isinstance(reader, FileReader):
                readers_by_class[type(reader)].append(reader)
        for reader_class, readers in readers_by_class.items():
            reader_class.prepare_output(readers)
        selections = dict(self._select_rows(keep_mask, marks))
        added_types = {marks.field_name: marks.id_type} if marks else {}
        if as_directory:
            self._write_mirror(selections, added_types, path)
        else:
            self._write_file(selections, added_types, path)

    def _write_file(
        self,
        selections: Mapping[FormatReader, Selection[Any]],
        added_types: Mapping[str, type],
        path: Path,
    ) -> None:
        readers = self._require_files(self._list_nonempty_readers())
        partition_types: dict[str, type] = {}
        for reader in readers:
            for key in self._list_partition_keys(reader):
                if (value := reader.spec.partition_values[key]) is not None:
                    partition_types[key] = type(value)
                partition_types.setdefault(key, str)
        file_selections = []
        for reader in readers:
            _, mask, mark_fields = selections[reader]
            values = reader.spec.partition_values
            partition_fields = {key: repeat(values.get(key)) for key in partition_types}
            file_selections.append(Selection(reader, mask, {**partition_fields, **mark_fields}))
        streams = prefetch_chunks(reader.read_chunks() for reader in readers)
        with open_output(path) as output, closing(streams):
            types = {**partition_types, **added_types}
            readers[0].write_records(file_selections, streams, types, output)

    def _write_mirror(
        self,
        selections: Mapping[FormatReader, Selection[Any]],
        added_types: Mapping[str, type],
        directory: Path,
    ) -> None:
        def prepare_path(relative_path: str) -> Path:
            (path := directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            return path

        def write_shard(reader: FormatReader) -> None:
            selection = selections[reader]
            if isinstance(reader, DocumentReader):
                reader.copy_files(selection.mask, directory)
            elif isinstance(reader, FileReader):
                path = prepare_path(reader.spec.relative_path)
                with open_output(path, reader.stream.codec) as output:
                    reader.write_records([selection], [reader.read_chunks()], added_types, output)

        directory.mkdir()
        for relative_path, source_path in self._inputs.descriptors.items():
            path = shutil.copyfile(source_path, prepare_path(relative_path))
            if added_types and path.name == "dataset_info.json":
                _declare_features(path, added_types)
        with closing(map_ordered(write_shard, selections)) as results:
            list(results)

    def _select_rows(
        self, keep_mask: bytes | bytearray, marks: Marks | None
    ) -> Iterator[tuple[FormatReader, Selection[Any]]]:
        """Split `keep_mask` by input, and extend it to the rows that were not compared."""
        compared_masks = [
            self._states[reader].compared_mask or b"" for reader in self._inputs.readers
        ]
        if sum(mask.count(1) for mask in compared_masks) != len(keep_mask):
            raise InputError("an input changed while it was being read; run again")
        remaining, duplicate_count = np.frombuffer(keep_mask, np.uint8), 0
        for reader, compared_mask in zip(self._inputs.readers, compared_masks, strict=True):
            row_mask, record_count = np.ones(len(compared_mask), np.uint8), compared_mask.count(1)
            row_mask[np.frombuffer(compared_mask, bool)] = remaining[:record_count]
            mask, remaining = row_mask.tobytes(), remaining[record_count:]
            if marks is None:
                yield reader, Selection(reader, mask, {})
                continue
            column = _generate_marks(mask, marks, duplicate_count)
            yield reader, Selection(reader, b"\1" * len(mask), {marks.field_name: column})
            duplicate_count += mask.count(0)

    def _check_mirror_paths(self) -> None:
        reader_by_path: dict[Path, FormatReader] = {}
        for reader in self._inputs.readers:
            path = Path(reader.spec.relative_path)
            if (first := reader_by_path.setdefault(path, reader)) is not reader:
                raise InputError(
                    f"{first.name} and {reader.name} would both be written to {path} in the output "
                    "directory; give each input once"
                )

    def _check_added_field(self, reader: FormatReader, name: str) -> None:
        state = self._states[reader]
        has_bare_values = state.compared_mask and state.fields is None
        if has_bare_values or not (isinstance(reader, FileReader) and reader.supports_added_fields):
            raise InputError(
                f"the records of {reader.name} have no fields, so {name!r} cannot be added; write "
                "to a directory to keep partitions, and use --removed instead of --mark"
            )
        if name in (reader.get_schema_fields() or state.field_names):
            raise make_field_conflict_error(reader, name)

    def _list_partition_keys(self, reader: FormatReader) -> list[str]:
        """Return the partition keys that are not also stored in the file."""
        field_names = reader.get_schema_fields() or self._states[reader].field_names
        return [key for key in reader.spec.partition_values if key not in field_names]

    def _list_nonempty_readers(self) -> list[FormatReader]:
        """Omit inputs known to be empty, whose format and columns may be arbitrary."""
        readers = self._inputs.readers
        return [
            reader
            for reader in readers
            if reader.get_progress()[1] != 0 and self._states[reader].compared_mask != bytearray()
        ] or readers[:1]

    @staticmethod
    def _require_files(readers: Sequence[FormatReader]) -> list[FileReader]:
        for reader in readers:
            if not isinstance(reader, FileReader):
                raise InputError(f"the files of {reader.name} can only be written to a directory")
        return [reader for reader in readers if isinstance(reader, FileReader)]


def _declare_features(path: Path, added_types: Mapping[str, type]) -> None:
    """Hugging Face `load_from_disk` rejects a column that is not declared in this file."""
    try:
        info = json.loads(path.read_bytes())
        for name, python_type in added_types.items():
            dtype = "int64" if python_type is int else "string"
            info["features"][name] = {"dtype": dtype, "_type": "Value"}
    except ValueError, TypeError, KeyError:
        return  # The file has another schema, and only the same name.
    path.write_text(json.dumps(info, indent=2))


def _generate_marks(mask: bytes, marks: Marks, first_duplicate_index: int) -> Iterator[Any]:
    indexes = count(first_duplicate_index)
    for is_kept in mask:
        yield None if is_kept else marks.id_type(marks.original_ids[next(indexes)])
