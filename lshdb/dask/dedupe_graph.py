"""The task graph that finds duplicates on a cluster.

Keep-first is sequential only within a connected component of the match graph. So the workers first
find the components, and then each applies keep-first to whole components:

1. Postings are shuffled by bucket. Items that share no bucket need no more work.
2. The items of each shared bucket go to one worker, which joins them and returns their components.
3. One task merges those local components. It receives addresses, not values.
4. The items of each component go to one worker, which applies keep-first in input order.

Steps 2 and 4 are the joins of `Index.clusters` and `Index.duplicates`.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from lshdb.dask import dedupe_tasks as tasks
from lshdb.dask.graph import Ref, TaskGraph
from lshdb.dask.partition import Partition, load_definition
from lshdb.errors import InvalidValueError

#: A worker holds several copies of a partition at once, so file partitions have this limit.
MAX_PARTITION_BYTES = 256 << 20


class DedupeResults(NamedTuple):
    """For each partition, its removals and its summary.

    The columns of the removals are: input address, address, partition digest, dropped id, kept id
    and score.
    """

    removals: list[Ref]
    summaries: list[Ref]


def add_dedupe_tasks(
    graph: TaskGraph,
    partitions: Sequence[Ref | Partition],
    encoded_definition: bytes,
    keep: tasks.Keep,
) -> DedupeResults:
    spec = load_definition(encoded_definition).spec
    if keep not in ("first", "longest"):
        raise InvalidValueError(f"keep must be 'first' or 'longest', not {keep!r}")
    if keep == "longest" and (spec.dim or spec.bits):
        raise InvalidValueError(f"keep='longest' needs texts or sets, not {spec.kind} values")
    ignored_bits = tasks.get_ignored_key_bits(encoded_definition)
    partition_count, definition_ref = len(partitions), graph.add_task(bytes, encoded_definition)

    def map_partitions(function: Any, *arguments: Any) -> list[Ref]:
        """Add a task for each partition. A list has one argument for each; others are shared."""
        columns = [one if isinstance(one, list) else [one] * partition_count for one in arguments]
        return [graph.add_task(function, *row) for row in zip(*columns, strict=True)]

    def map_and_shuffle(function: Any, *arguments: Any) -> list[Ref]:
        return graph.add_shuffle(map_partitions(function, *arguments), partition_count)

    indices = list(range(partition_count))
    items = map_partitions(tasks.read_items, list(partitions), indices, definition_ref, keep)
    if ignored_bits is None:  # There are no buckets, so every pair of partitions is joined.
        partition_pairs = list(combinations(items, 2)) or [(items[0],)]
        groups = [graph.add_task(tasks.gather_values, *pair) for pair in partition_pairs]
    else:
        postings = map_and_shuffle(tasks.list_postings, items, definition_ref, ignored_bits)
        requests = map_and_shuffle(tasks.request_buckets, postings, partition_count)
        groups = map_and_shuffle(tasks.send_values, items, requests)
    links = [graph.add_task(tasks.find_links, definition_ref, group) for group in groups]
    members = graph.add_shuffle([graph.add_task(tasks.merge_components, *links)], partition_count)
    components = map_and_shuffle(tasks.send_items, items, members)
    removals = map_and_shuffle(tasks.select_duplicates, definition_ref, components)
    return DedupeResults(removals, map_partitions(tasks.summarize_partition, items))
