"""A task graph builder with a multi-stage shuffle of record batches."""

import math
import operator
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from lshdb.common.arrays import Ints, Ragged, Words

#: The future result of a task.
type Ref = Any
#: Columns of equal length, each an array or a `Ragged`. The first holds uint64 addresses, and a
#: shuffle sends a row to the partition that `compute_destinations` gives for its address.
type RecordBatch = tuple[Any, ...]

# A shuffle among more partitions than this has several stages, to avoid n² tasks.
FAN_OUT = 32

_ROW_BITS = np.uint64(32)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def make_addresses(partition: int | Ints, rows: int | Ints = 0) -> Words:
    """Return `partition << 32 | row`, which sorts by partition and then by row."""
    high: Words = np.asarray(partition).astype(np.uint64) << _ROW_BITS
    return high | np.asarray(rows).astype(np.uint64)


def extract_rows(addresses: Words) -> Ints:
    return (addresses & np.uint64(0xFFFFFFFF)).astype(np.int64)


def hash_to_addresses(words: Words) -> Words:
    """Map `words` one-to-one to addresses that are spread evenly over the partitions."""
    return words * _HASH_MULTIPLIER


def compute_destinations(addresses: Words, partition_count: int) -> Ints:
    return (addresses >> _ROW_BITS).astype(np.int64) % partition_count


def take_rows(batch: RecordBatch, rows: Ints) -> RecordBatch:
    return tuple(
        _take_records(column, rows) if isinstance(column, Ragged) else column[rows]
        for column in batch
    )


def _take_records(records: Ragged, rows: Ints) -> Ragged:
    bounds = map(
        slice, records.starts[rows].tolist(), records.starts[rows + 1].tolist(), strict=True
    )
    return Ragged.join(list(map(records.data.data.__getitem__, bounds)))  # type: ignore[arg-type]


def concatenate_batches(*batches: RecordBatch) -> RecordBatch:
    return tuple(
        _concatenate_records(chunks) if isinstance(chunks[0], Ragged) else np.concatenate(chunks)
        for chunks in zip(*batches, strict=True)
    )


def _concatenate_records(chunks: Sequence[Ragged]) -> Ragged:
    sizes = np.concatenate([[0], *(np.diff(chunk.starts) for chunk in chunks)])
    return Ragged(np.concatenate([chunk.get_flat_data() for chunk in chunks]), sizes.cumsum())


def split_by_digit(
    partition_count: int, digit_weight: int, radix: int, *batches: RecordBatch
) -> list[RecordBatch]:
    """Split rows into `radix` batches by the digit `destination // digit_weight % radix`."""
    batch = concatenate_batches(*batches) if len(batches) > 1 else batches[0]
    destinations = compute_destinations(batch[0], partition_count)
    digits = (destinations // digit_weight % radix).astype(np.uint16)
    order = np.argsort(digits, kind="stable")
    boundaries = digits[order].searchsorted(np.arange(radix + 1))
    return [take_rows(batch, order[start:end]) for start, end in pairwise(boundaries)]


class TaskGraph:
    """Tasks in a single layer. Chaining `dask.delayed` takes time quadratic in the task count."""

    def __init__(self) -> None:
        self._token = uuid.uuid4().hex
        self._tasks: dict[Any, Any] = {}
        self._inputs: list[Any] = []

    def add_input(self, delayed: Any) -> Ref:
        self._inputs.append(delayed)
        return TaskRef(delayed.key)

    def add_task(self, function: Callable[..., Any], *arguments: Any) -> Ref:
        key = f"{function.__name__.strip('_')}-{self._token}", len(self._tasks)
        self._tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def add_shuffle(self, batches: Sequence[Ref], partition_count: int) -> list[Ref]:
        """Return, for each partition, a batch of the rows addressed to it, in unspecified order."""
        stage_count = max(1, math.ceil(math.log(partition_count, FAN_OUT) - 1e-9))
        radix = math.ceil(partition_count ** (1 / stage_count) - 1e-9)
        # Each stage replaces one digit of a row's partition with that digit of its destination.
        batches_by_partition = {index: [batch] for index, batch in enumerate(batches)}
        for digit_weight in (radix**stage for stage in reversed(range(stage_count))):
            received_batches: dict[int, list[Ref]] = defaultdict(list)
            for sender, chunks in batches_by_partition.items():
                split_batches = self.add_task(
                    split_by_digit, partition_count, digit_weight, radix, *chunks
                )
                for digit in range(radix):
                    receiver = sender + (digit - sender // digit_weight % radix) * digit_weight
                    if receiver - receiver % digit_weight < partition_count:
                        received_batches[receiver].append(
                            self.add_task(operator.getitem, split_batches, digit)
                        )
            batches_by_partition = received_batches
        return [
            self.add_task(concatenate_batches, *batches_by_partition[partition_index])
            for partition_index in range(partition_count)
        ]

    def to_delayed(self, results: Sequence[Ref]) -> list[Any]:
        name = f"lshdb-{self._token}"
        graph = HighLevelGraph.from_collections(name, dict(self._tasks), self._inputs)
        return [Delayed(result.key, graph, layer=name) for result in results]
