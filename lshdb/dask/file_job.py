"""Deduplicating files through a Dask scheduler, as `lshdb dedupe --scheduler` does."""

import logging
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, KilledWorker

from lshdb.common.results import Duplicate
from lshdb.common.spec import Spec
from lshdb.dask.dedupe_graph import MAX_PARTITION_BYTES, add_dedupe_tasks
from lshdb.dask.dedupe_tasks import PartitionSummary, decode_duplicates
from lshdb.dask.file_partitions import (
    FileRange,
    list_whole_files,
    partition_files,
    require_shared_directory,
)
from lshdb.dask.graph import RecordBatch, TaskGraph, extract_rows
from lshdb.errors import ClusterError, InvalidValueError
from lshdb.formats.base import InputError
from lshdb.formats.dataset import DatasetReader, Marks
from lshdb.formats.sort_keys import FieldOrder
from lshdb.state.definition import IndexDefinition

_PARTITIONS_PER_THREAD = 4
_log = logging.getLogger("lshdb")


@contextmanager
def connect_client(address: str) -> Iterator[Any]:
    """Yield a client of the scheduler at `address`. Cluster failures raise `ClusterError`."""
    if not address:  # Dask would start a cluster of its own.
        raise InvalidValueError("give the scheduler's address, such as tcp://HOST:8786")
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"cannot reach a Dask scheduler at {address} ({error}); `dask scheduler` starts one "
            "and prints its address"
        ) from error
    with client:
        try:
            yield client
        except KilledWorker as error:
            raise ClusterError(
                "workers kept dying on one task, probably for lack of memory; see their logs"
            ) from error
        except CancelledError as error:
            raise ClusterError(
                f"the scheduler at {address} closed the connection; run again"
            ) from error


class FileJob:
    """Deduplicates a reader's inputs on the workers. Only masks, ids and scores are returned."""

    def __init__(
        self, client: Any, reader: DatasetReader, spec: Spec, keep: str | FieldOrder
    ) -> None:
        """`keep` is "first", "longest" or the order of a field."""
        order = keep if isinstance(keep, FieldOrder) else None
        self._client, self._kind = client, spec.kind
        self._files = list_whole_files(reader)
        self._paths = list(map(os.path.abspath, reader.paths))
        if not client.nthreads():
            _log.info("waiting for a worker to join the scheduler")
            client.wait_for_workers(1)
        partition_count = _PARTITIONS_PER_THREAD * sum(client.nthreads().values())
        options, graph = spec.options(), TaskGraph()
        encoded_definition = IndexDefinition.encode_new(options.pop("kind"), options)
        partitions = partition_files(
            graph, reader, spec.kind, partition_count, MAX_PARTITION_BYTES, order
        )
        tasks = add_dedupe_tasks(
            graph, partitions, encoded_definition, "longest" if keep == "longest" else "first"
        )
        masks = [graph.add_task(_build_keep_mask, *pair) for pair in zip(*tasks, strict=True)]
        futures = client.compute(graph.to_delayed([*masks, *tasks.removals]))
        self._masks, self._removals = futures[: len(masks)], futures[len(masks) :]
        #: One byte per record, which is 1 if the record is kept.
        self.keep_mask = bytearray()
        for mask, notices in client.gather(self._masks):
            self.keep_mask += mask
            for notice in notices:
                _log.info("%s", notice)

    def iter_duplicates(self) -> Iterator[Duplicate]:
        for removals in self._removals:
            yield from decode_duplicates(removals.result())

    def write_output(self, path: Path, as_directory: bool, marks: Marks | None) -> None:
        """Run `DatasetReader.write_kept_records` on a worker."""
        task = _WriteTask(
            self._paths, self._files, self._kind, path.absolute(), as_directory, marks
        )
        self._client.submit(task.write_records, *self._masks, pure=False).result()


def _build_keep_mask(removals: RecordBatch, summary: PartitionSummary) -> tuple[bytes, list[str]]:
    mask = np.ones(summary.record_count, np.uint8)
    mask[extract_rows(removals[0])] = 0
    return mask.tobytes(), summary.notices


@dataclass(frozen=True)
class _WriteTask:
    input_paths: list[str]
    files: list[FileRange]
    kind: str
    output_path: Path
    as_directory: bool
    marks: Marks | None

    def write_records(self, *masks_and_notices: tuple[bytes, Any]) -> None:
        require_shared_directory(self.output_path.parent)
        for file in self.files:
            file.require_unchanged()
        # If this worker is killed, its partial output must not block the retry.
        with (
            tempfile.TemporaryDirectory(dir=self.output_path.parent) as directory,
            DatasetReader(self.input_paths, self.files[0].options, self.kind) as reader,
        ):
            if [one.spec.path for one in reader.readers] != [one.spec.path for one in self.files]:
                raise InputError("the input files changed during the run; run again")
            keep_mask = b"".join(mask for mask, _ in masks_and_notices)
            temporary_path = Path(directory, self.output_path.name)
            reader.write_kept_records(
                keep_mask, temporary_path, as_directory=self.as_directory, marks=self.marks
            )
            for file in self.files:
                file.require_unchanged()
            if not self.output_path.exists():
                temporary_path.rename(self.output_path)
