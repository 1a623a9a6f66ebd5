"""Lazy deduplication of files and Dask collections."""

from itertools import compress
from typing import Any

import dask
import dask.bag
import numpy as np

from lshdb.dask.dedupe_graph import MAX_PARTITION_BYTES, add_dedupe_tasks
from lshdb.dask.dedupe_tasks import Keep, decode_duplicates, find_dropped_rows
from lshdb.dask.graph import RecordBatch, TaskGraph
from lshdb.dask.partition import load_definition
from lshdb.dask.sources import (
    CollectionPartition,
    is_array,
    partition_collection,
    partition_source,
    split_options,
)
from lshdb.errors import InvalidTypeError
from lshdb.formats.base import ReadOptions
from lshdb.state.definition import IndexDefinition

# Files are split into about this many partitions, or more if they exceed `MAX_PARTITION_BYTES`.
FILE_PARTITION_COUNT = 32


def duplicates(source: Any, kind: str = "text", *, keep: Keep = "first", **options: Any) -> Any:
    """Return a lazy Dask bag of what `Index.duplicates` yields for these records, in order."""
    read_options, options = _split_options(options)
    graph, encoded_definition = TaskGraph(), IndexDefinition.encode_new(kind, options)
    partitions = partition_source(
        graph, source, read_options, kind, FILE_PARTITION_COUNT, MAX_PARTITION_BYTES
    )
    results = add_dedupe_tasks(graph, partitions, encoded_definition, keep)
    duplicate_lists = [graph.add_task(decode_duplicates, removals) for removals in results.removals]
    return dask.bag.from_delayed(graph.to_delayed(duplicate_lists))


def drop_duplicates(
    collection: Any, kind: str = "text", *, keep: Keep = "first", **options: Any
) -> Any:
    """Return the Dask bag, data frame or array `collection` without its duplicates, lazily."""
    if not dask.is_dask_collection(collection):
        raise InvalidTypeError(
            "drop_duplicates takes a Dask bag, data frame or array; for files use "
            "lshdb.dask.duplicates, or `lshdb dedupe --scheduler`"
        )
    read_options, options = _split_options(options)
    graph, encoded_definition = TaskGraph(), IndexDefinition.encode_new(kind, options)
    partitions = partition_collection(graph, collection, read_options)
    results = add_dedupe_tasks(graph, partitions, encoded_definition, keep)
    definition_ref = graph.add_task(bytes, encoded_definition)
    pairs = zip(partitions, results.removals, strict=True)
    kept_chunks = graph.to_delayed(
        [graph.add_task(_remove_rows, definition_ref, *pair) for pair in pairs]
    )
    if isinstance(collection, dask.bag.Bag):
        return dask.bag.from_delayed(kept_chunks)
    if is_array(collection):
        from dask import array

        shape = np.nan, collection.shape[1]
        return array.concatenate(
            [array.from_delayed(chunk, shape, collection.dtype) for chunk in kept_chunks]
        )
    from dask import dataframe

    return dataframe.from_delayed(kept_chunks, meta=collection._meta, verify_meta=False)


def _split_options(options: dict[str, Any]) -> tuple[ReadOptions, dict[str, Any]]:
    """Deduplication needs no metadata, and reading it costs an extra pass over CSV files."""
    return split_options(options | {"with_meta": False})


def _remove_rows(
    encoded_definition: bytes, partition: CollectionPartition, removals: RecordBatch
) -> Any:
    chunk = partition.content
    keep_mask = np.ones(len(chunk), np.bool_)
    kind = load_definition(encoded_definition).spec.kind
    compared_rows = np.asarray(partition.list_compared_rows(kind), np.intp)
    keep_mask[compared_rows[find_dropped_rows(partition, encoded_definition, removals)]] = False
    return list(compress(chunk, keep_mask)) if isinstance(chunk, list) else chunk[keep_mask]
