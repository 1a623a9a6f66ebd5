"""Builds one database for each partition, in parallel."""

import os
import reprlib
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import dask
import numpy as np

from lshdb import kernels
from lshdb.api.index_catalog import validate_index_name
from lshdb.api.shards import SHARD_SUFFIX
from lshdb.common.arrays import Ragged
from lshdb.common.spec import check_integer
from lshdb.dask.file_partitions import require_shared_directory
from lshdb.dask.graph import RecordBatch, TaskGraph, concatenate_batches, make_addresses, take_rows
from lshdb.dask.partition import Partition
from lshdb.dask.sources import partition_source, split_options
from lshdb.errors import ExistsError
from lshdb.formats.atomic_output import publish_atomically
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState
from lshdb.state.items import iter_id_chunks
from lshdb.storage.item_headers import decode_headers, encode_headers
from lshdb.transaction.connection import Connection
from lshdb.write import mutations

_MAX_SHARD_BYTES = 4 << 30


def build_shards(
    source: Any,
    folder: str | os.PathLike[str],
    kind: str = "text",
    *,
    name: str = "main",
    shards: int = 16,
    **options: Any,
) -> list[Path]:
    """Build one database for each partition in the new directory `folder`; return their paths.

    The directory appears with all shards or not at all. Files are split into about `shards`
    partitions of 16 MiB to 4 GiB. Workers must see the files and `folder` at the same paths. Raises
    ExistsError if an id occurs twice, in one shard or in two.
    """
    validate_index_name(name)
    directory = Path(folder).absolute()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ExistsError(f"{directory} exists; shards need a new or an empty directory")
    read_options, options = split_options(options)
    graph = TaskGraph()
    encoded_definition = graph.add_task(bytes, IndexDefinition.encode_new(kind, options))
    shard_count = check_integer("shards", shards, 1)
    partitions = partition_source(graph, source, read_options, kind, shard_count, _MAX_SHARD_BYTES)
    file_names = [f"{shard_index:06}{SHARD_SUFFIX}" for shard_index in range(len(partitions))]
    directory.parent.mkdir(parents=True, exist_ok=True)
    with publish_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        id_batches = [
            graph.add_task(
                _build_shard, partition, encoded_definition, name, temporary_directory / file_name
            )
            for partition, file_name in zip(partitions, file_names, strict=True)
        ]
        checks = [
            graph.add_task(_require_distinct_ids, id_batch)
            for id_batch in graph.add_shuffle(id_batches, len(id_batches))
        ]
        dask.compute(*graph.to_delayed(checks))
    return [directory / file_name for file_name in file_names]


def _make_id_batch(ids: list[Any]) -> RecordBatch:
    headers = encode_headers(ids)
    keys = kernels.storage.item_headers.compute_id_keys(*headers)
    return make_addresses(keys.astype(np.int64)), headers


def _build_shard(
    partition: Partition, encoded_definition: bytes, name: str, target: Path
) -> RecordBatch:
    """Build the shard at `target`; return its ids. Dask may run this twice, even concurrently."""
    require_shared_directory(target.parent.parent)
    # LMDB does not work on network file systems, so a shard is moved there once it is closed.
    with tempfile.TemporaryDirectory(prefix="lshdb-") as build_directory:
        build_path = Path(build_directory, target.name)
        with closing(Connection(build_path, create=True, readonly=False, timeout=0)) as connection:
            with connection.open_transaction() as transaction:
                writer = transaction.block_writer
                definition_id = writer.add_block(encoded_definition)
                state = IndexState(IndexDefinition(encoded_definition, definition_id))
                kind = state.definition.algorithm.kind
                record_batches = partition.read_batches(kind.spec.kind, [])
                batches = (
                    batch for records in record_batches for batch in records.encode_batches(kind)
                )
                try:
                    transaction.set_state(name, mutations.flush_buffer(state, writer, batches))
                except ExistsError as error:
                    raise _make_repeated_id_error(error.id) from None
            ids = connection.read(
                lambda db: list(map(_make_id_batch, iter_id_chunks(db.get_state(name))))
            )
        with tempfile.TemporaryDirectory(dir=target.parent.parent) as staging_directory:
            staged_path = shutil.move(build_path, staging_directory)
            try:
                os.rename(staged_path, target)
            except OSError:
                if not target.exists():
                    raise
    return concatenate_batches((np.empty(0, np.uint64), Ragged.join([])), *ids)


def _require_distinct_ids(ids: RecordBatch) -> None:
    _, groups, sizes = np.unique(ids[0], return_inverse=True, return_counts=True)
    seen_ids = set()
    for id in decode_headers(take_rows(ids, np.flatnonzero(sizes[groups] > 1))[1])[0]:
        if id in seen_ids:
            raise _make_repeated_id_error(id)
        seen_ids.add(id)


def _make_repeated_id_error(id: Any) -> ExistsError:
    return ExistsError(
        f"the id {reprlib.repr(id)} occurs twice; no shard was written. Give each record a unique "
        "id, or pass id_field='' to identify records by their location.",
        id=id,
    )
