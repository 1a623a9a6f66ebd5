"""Converting a list of paths or a Dask collection to partitions."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import dask
import dask.bag
import numpy as np

from lshdb.dask.file_partitions import partition_files
from lshdb.dask.graph import Ref, TaskGraph
from lshdb.dask.partition import Partition, PartitionBatch
from lshdb.errors import InvalidTypeError
from lshdb.formats.base import InputError, ReadOptions
from lshdb.formats.dataset import DatasetReader
from lshdb.formats.fields import get_nested_value, resolve_fields
from lshdb.formats.texts import flatten_text, is_missing, join_texts


def split_options(options: dict[str, Any]) -> tuple[ReadOptions, dict[str, Any]]:
    """Return the read options, and the remaining options."""
    names = {field.name for field in dataclasses.fields(ReadOptions)}
    read_options = ReadOptions(**{name: options[name] for name in names & options.keys()})
    return read_options, {name: value for name, value in options.items() if name not in names}


def partition_source(
    graph: TaskGraph,
    source: Any,
    read_options: ReadOptions,
    kind: str,
    partition_count: int,
    max_bytes: int,
) -> list[Ref | Partition]:
    """A collection keeps its own partitions; files get about `partition_count`."""
    if dask.is_dask_collection(source):
        return partition_collection(graph, source, read_options)
    names = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(names, list | tuple) or not all(
        isinstance(name, str | os.PathLike) for name in names
    ):
        raise InvalidTypeError(
            "the source must be a list of paths, or a Dask bag, data frame or array"
        )
    with DatasetReader(list(map(os.fspath, names)), read_options, kind) as reader:
        return partition_files(graph, reader, kind, partition_count, max_bytes)


def _materialize_rows(rows: Any) -> Any:
    return rows if hasattr(rows, "ndim") else list(rows)


def is_array(collection: Any) -> bool:
    return hasattr(collection, "rechunk")


def partition_collection(graph: TaskGraph, collection: Any, read_options: ReadOptions) -> list[Ref]:
    """Return the partitions of a bag or a data frame, or the row chunks of an array."""
    if not hasattr(collection, "to_delayed") or (is_array(collection) and collection.ndim != 2):
        raise InvalidTypeError("give a Dask bag, a data frame, or an array with one row per item")
    if isinstance(collection, dask.bag.Bag):
        # A partition may be a one-shot iterator, and several tasks read it.
        collection = collection.map_partitions(_materialize_rows)
    if is_array(collection):
        chunks = collection.rechunk({1: -1}).to_delayed()[:, 0]
    else:
        chunks = collection.to_delayed()
    start_rows: list[int | None] = [None] * len(chunks)
    if is_array(collection) and not np.isnan(collection.shape[0]):
        start_rows = list(accumulate(collection.chunks[0][:-1], initial=0))
    return [
        graph.add_task(CollectionPartition, graph.add_input(chunk), index, start_row, read_options)
        for index, (chunk, start_row) in enumerate(zip(chunks, start_rows, strict=True))
    ]


@dataclass(frozen=True)
class CollectionPartition(Partition):
    """One partition of a collection. `start_row` is its offset in the collection, if known."""

    content: Any
    partition_index: int
    start_row: int | None
    options: ReadOptions

    def read_batches(self, kind: str, notices: list[str]) -> Iterator[PartitionBatch]:
        rows, ids, values, metas = self._extract_records(kind)
        metas = metas if self.options.with_meta else None
        yield PartitionBatch(ids, values, metas, lambda row: self._describe_row(rows[row]))

    def list_compared_rows(self, kind: str) -> Sequence[int]:
        """Return the row of `content` for each record that `read_batches` yields."""
        return self._extract_records(kind)[0]

    def _extract_records(self, kind: str) -> tuple[Sequence[int], list[Any], Any, list[Any] | None]:
        """Return the row numbers, ids, values and metadata of the records that have a value."""
        records = self.content
        if hasattr(records, "columns"):
            records = records.to_dict("records")
        elif not hasattr(records, "ndim") or records.ndim == 1:
            records = list(records)
        metas = None
        if isinstance(records, list) and records and isinstance(records[0], tuple):
            ids, values, metas = self._split_tuples(records)
        elif isinstance(records, list) and records and isinstance(records[0], Mapping):
            ids, values, metas = self._split_mappings(records, kind)
        else:
            ids, values = list(map(self._make_default_id, range(len(records)))), records
        if not isinstance(values, list):
            return range(len(ids)), ids, values, metas
        rows = [row for row, value in enumerate(values) if not is_missing(value)]
        metas = metas and [metas[row] for row in rows]
        return rows, [ids[row] for row in rows], [values[row] for row in rows], metas

    def _describe_row(self, row: int) -> str:
        return f"partition {self.partition_index}, row {row}"

    def _make_default_id(self, row: int) -> str | int:
        return f"{self.partition_index}:{row}" if self.start_row is None else self.start_row + row

    def _split_tuples(self, records: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        for row, record in enumerate(records):
            if not isinstance(record, tuple) or len(record) not in (2, 3):
                raise InputError(
                    f"{self._describe_row(row)}: this is not (id, value) or (id, value, meta)"
                )
        metas = [record[2] if len(record) > 2 else None for record in records]
        return [record[0] for record in records], [record[1] for record in records], metas

    def _split_mappings(
        self, records: list[Any], kind: str
    ) -> tuple[list[Any], list[Any], list[Any]]:
        for row, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise InputError(f"{self._describe_row(row)}: the record is not a mapping")
        names = [
            name for name in dict.fromkeys(chain.from_iterable(records)) if isinstance(name, str)
        ]
        fields = resolve_fields(names, self.options, kind, [n for n in names if n in records[0]])
        if len(fields.value_paths) > 1 and kind != "text":
            raise InputError(f"several fields in text_field need texts, not {kind} values")
        ids, values, metas, consumed_names = [], [], [], fields.consumed_names
        for row, record in enumerate(map(dict, records)):
            id = get_nested_value(record, fields.id_path) if fields.id_path else None
            ids.append(self._make_default_id(row) if id is None else id)
            value, *other_values = (get_nested_value(record, path) for path in fields.value_paths)
            if other_values:
                value = join_texts([value, *other_values])
            elif kind == "text" and isinstance(value, list | bytes):
                value = flatten_text(value)
            values.append(value)
            metas.append({k: v for k, v in record.items() if k not in consumed_names} or None)
        return ids, values, metas
