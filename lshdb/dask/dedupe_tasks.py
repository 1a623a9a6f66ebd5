"""The tasks that workers run to find duplicates. `dedupe_graph` connects them with shuffles."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from lshdb.common.arrays import Ints, Ragged, Words
from lshdb.common.results import Duplicate
from lshdb.common.search_types import SearchParameters
from lshdb.dask.graph import (
    RecordBatch,
    compute_destinations,
    concatenate_batches,
    extract_rows,
    hash_to_addresses,
    make_addresses,
    take_rows,
)
from lshdb.dask.partition import Partition, load_definition
from lshdb.dedupe.base import SelfJoin
from lshdb.dedupe.match_graph import Edges, label_components
from lshdb.dedupe.planner import make_join_parameters, plan_join
from lshdb.errors import ClusterError
from lshdb.formats.sort_keys import SortKeys, argsort_keys, compute_length_keys, make_equal_keys
from lshdb.kinds.batches import Batch
from lshdb.storage.item_headers import decode_headers, encode_headers
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import SegmentState
from lshdb.transaction.scratch import open_temporary_connection
from lshdb.write.segment_writer import write_segments

type Keep = Literal["first", "longest"]

_BATCH_BYTES = 1 << 20


class PartitionSummary(NamedTuple):
    record_count: int
    notices: list[str]


class _Items(NamedTuple):
    """The records of a partition, sorted by a hash of their values.

    Dask may compute a partition again, with its rows in another order. `addresses` number the
    sorted rows, so they identify the same values in every computation. `input_addresses` number
    the rows as this computation returned them. Keep-first sorts by `sort_keys`, then by
    `input_addresses`. `digests` repeats one order-independent hash of the whole partition.
    """

    addresses: Words
    values: Ragged
    ids: Ragged
    sort_keys: SortKeys
    input_addresses: Words
    digests: Words


def get_ignored_key_bits(encoded_definition: bytes) -> int | None:
    """Return the key bits that the bucket join ignores, or None if it does not use buckets."""
    algorithm = load_definition(encoded_definition).algorithm
    return algorithm.get_join_ignored_bits(make_join_parameters(algorithm.spec, None, None))


def _make_search_parameters(encoded_definition: bytes) -> SearchParameters:
    parameters = make_join_parameters(load_definition(encoded_definition).spec, None, None)
    if get_ignored_key_bits(encoded_definition) is not None:
        return parameters
    # Two joins must each find a pair. Without buckets, they can miss it independently.
    return parameters._replace(recall=(1 + parameters.recall) / 2)


type _PartitionData = tuple[_Items, list[str]]


def read_items(
    partition: Partition, partition_index: int, encoded_definition: bytes, keep: Keep
) -> _PartitionData:
    kind = load_definition(encoded_definition).algorithm.kind
    batches: list[RecordBatch] = [Batch(Ragged.join([]), Ragged.join([]))]
    key_arrays = [make_equal_keys(0)]
    notices: list[str] = []
    for records in partition.read_batches(kind.spec.kind, notices):
        batches += records._replace(metas=None).encode_batches(kind)
        if keep == "longest":
            key_arrays.append(compute_length_keys(records.values))
        elif records.sort_keys is None:
            key_arrays.append(make_equal_keys(len(records.ids)))
        else:
            key_arrays.append(records.sort_keys)
    ids, values = concatenate_batches(*batches)
    addresses = make_addresses(partition_index, np.arange(ids.row_count))
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, values.split()), np.uint64, ids.row_count)
    digests = np.full(ids.row_count, hashes.sum())
    columns = values, ids, np.concatenate(key_arrays), addresses, digests
    return _Items(addresses, *take_rows(columns, np.argsort(hashes, kind="stable"))), notices


def _make_changed_partition_error() -> ClusterError:
    return ClusterError(
        "Dask computed a partition again and got other records; make the collection "
        "deterministic, or write it to files and deduplicate those"
    )


def _take_addressed(columns: RecordBatch, addresses: Words) -> RecordBatch:
    """Return the rows of a partition's `columns` that `addresses` identify."""
    rows = extract_rows(addresses)
    if rows.max(initial=-1) >= len(columns[0]):
        raise _make_changed_partition_error()
    return take_rows(columns, rows)


def summarize_partition(data: _PartitionData) -> PartitionSummary:
    return PartitionSummary(len(data[0].addresses), data[1])


def _iter_row_ranges(records: Ragged) -> Iterator[tuple[int, int]]:
    byte_offsets = np.arange(records.starts[0], records.starts[-1], _BATCH_BYTES)
    edges = np.unique([0, *records.starts.searchsorted(byte_offsets), records.row_count])
    return pairwise(edges.tolist())


def list_postings(
    data: _PartitionData, encoded_definition: bytes, ignored_bits: int
) -> RecordBatch:
    """Return the columns (bucket, item address), with one row for each item and table."""
    items, algorithm = data[0], load_definition(encoded_definition).algorithm
    # Deserialised arrays may be read-only, which kernels do not accept.
    values = Ragged(*(np.require(array, requirements="W") for array in items.values))
    buckets = np.empty((values.row_count, algorithm.tables), np.uint64)
    for start_row, end_row in _iter_row_ranges(values):
        buckets[start_row:end_row] = (
            algorithm.compute_stored_keys(values.slice_rows(start_row, end_row)) >> ignored_bits
        )
    buckets |= make_addresses(np.arange(algorithm.tables))
    return hash_to_addresses(buckets.reshape(-1)), np.repeat(items.addresses, algorithm.tables)


def request_buckets(postings: RecordBatch, partition_count: int) -> RecordBatch:
    """Return the columns (item address, destination) for the items of shared buckets.

    The hash of a bucket's first item selects its destination. Duplicates share many buckets, mostly
    with the same first item, so they are sent once instead of once for each table.
    """
    buckets, items = take_rows(postings, np.argsort(postings[0]))
    starts = np.flatnonzero(np.concatenate(([True], buckets[1:] != buckets[:-1])))
    sizes = np.diff(starts, append=len(buckets))
    items, sizes = items[np.repeat(sizes > 1, sizes)], sizes[sizes > 1]
    first_items = np.minimum.reduceat(items, sizes.cumsum() - sizes)
    destinations = compute_destinations(hash_to_addresses(first_items), partition_count)
    return items, np.repeat(destinations.astype(np.uint32), sizes)


def send_values(data: _PartitionData, requests: RecordBatch) -> RecordBatch:
    addresses = np.unique(make_addresses(requests[1], extract_rows(requests[0])))
    return addresses, *_take_addressed((data[0].addresses, data[0].values), addresses)


def gather_values(*partitions: _PartitionData) -> RecordBatch:
    return concatenate_batches(
        *((items.addresses, items.addresses, items.values) for items, _ in partitions)
    )


@contextmanager
def _open_temporary_join(encoded_definition: bytes, values: Ragged) -> Iterator[SelfJoin]:
    """Yield the self-join of a temporary index whose global rows are the rows of `values`."""
    definition = load_definition(encoded_definition)
    batches = (
        Batch(encode_headers(range(start_row, end_row)), values.slice_rows(start_row, end_row))
        for start_row, end_row in _iter_row_ranges(values)
    )
    with open_temporary_connection() as connection, connection.open_transaction() as transaction:
        segments = write_segments(batches, definition, transaction.block_writer)
        reader = MultiSegmentReader.from_states(list(map(SegmentState, segments)))
        yield plan_join(definition.algorithm, reader, _make_search_parameters(encoded_definition))


def find_links(encoded_definition: bytes, group: RecordBatch) -> RecordBatch:
    """Return the columns (item, first item of its component), for items that are not first."""
    addresses, values = take_rows(group[1:], np.argsort(group[1]))
    if not len(addresses):
        return addresses, addresses
    with _open_temporary_join(encoded_definition, values) as join:
        global_rows, labels = join.find_components()
    _, first_items, inverse = np.unique(labels, return_index=True, return_inverse=True)
    members, roots = addresses[global_rows], addresses[global_rows[first_items[inverse]]]
    return members[members != roots], roots[members != roots]


def merge_components(*links: RecordBatch) -> RecordBatch:
    """Return the columns (item, first item of its merged component)."""
    items, endpoints = np.unique(np.concatenate(concatenate_batches(*links)), return_inverse=True)
    members, roots = endpoints.reshape(2, -1)
    return items, items[label_components(members, roots, len(items))]


def send_items(data: _PartitionData, members: RecordBatch) -> RecordBatch:
    return hash_to_addresses(members[1]), *_take_addressed(data[0], members[0])


def select_duplicates(encoded_definition: bytes, components: RecordBatch) -> RecordBatch:
    items = _Items(*components[1:])
    items = _Items(*take_rows(items, argsort_keys(items.sort_keys, items.input_addresses)))
    edges = Edges.concatenate()
    if len(items.addresses):
        with _open_temporary_join(encoded_definition, items.values) as join:
            edges = join.find_duplicates()
    dropped = take_rows(
        (items.input_addresses, items.addresses, items.digests, items.ids), edges.later
    )
    return *dropped, *take_rows((items.ids,), edges.earlier), edges.scores


def find_dropped_rows(
    partition: Partition, encoded_definition: bytes, removals: RecordBatch
) -> Ints:
    """Return the rows of `removals` in this computation of `partition`."""
    items, _ = read_items(partition, 0, encoded_definition, "first")
    _, addresses, expected_digests, *_ = removals
    input_addresses, digests = _take_addressed((items.input_addresses, items.digests), addresses)
    if not np.array_equal(digests, expected_digests):
        raise _make_changed_partition_error()
    return extract_rows(input_addresses)


def decode_duplicates(removals: RecordBatch) -> list[Duplicate]:
    *_, dropped, kept, scores = take_rows(removals, np.argsort(removals[0]))
    ids = decode_headers(dropped)[0], decode_headers(kept)[0]
    return list(map(Duplicate, *ids, scores.tolist(), strict=True))
