"""Opens a self-join of an index, and streams its results as chunks of ids."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from lshdb.common.results import Duplicate, Id, Pair
from lshdb.dedupe.base import SelfJoin
from lshdb.dedupe.match_graph import Edges, find_run_starts
from lshdb.dedupe.planner import make_join_parameters, plan_join
from lshdb.search.filters import Filter
from lshdb.state.index_state import IndexState
from lshdb.state.items import read_ids
from lshdb.storage.multi_segment_reader import MultiSegmentReader

IDS_PER_CHUNK = 1 << 13


def open_join(state: IndexState, threshold: Any, recall: Any, where: Any) -> SelfJoin:
    algorithm = state.definition.algorithm
    parameters = make_join_parameters(algorithm.spec, threshold, recall)
    reader = state.reader if where is None else Filter(where).restrict_reader(state.reader)
    return plan_join(algorithm, reader, parameters)


def _resolve_ids(
    reader: MultiSegmentReader, edge_chunks: Iterable[Edges]
) -> Iterator[tuple[list[Id], list[Id], list[float]]]:
    for edges in edge_chunks:
        for start_index in range(0, len(edges.later), IDS_PER_CHUNK):
            later, earlier, scores = edges.select(slice(start_index, start_index + IDS_PER_CHUNK))
            yield read_ids(reader, later), read_ids(reader, earlier), scores.tolist()


def iter_pair_chunks(join: SelfJoin) -> Iterator[list[Pair]]:
    for later, earlier, scores in _resolve_ids(join.reader, join.iter_pairs()):
        yield list(map(Pair, earlier, later, scores, strict=False))


def iter_duplicate_chunks(join: SelfJoin) -> Iterator[list[Duplicate]]:
    for columns in _resolve_ids(join.reader, [join.find_duplicates()]):
        yield list(map(Duplicate, *columns, strict=False))


def iter_cluster_chunks(join: SelfJoin) -> Iterator[list[list[Id]]]:
    global_rows, labels = join.find_components()
    members = np.flatnonzero(np.bincount(labels)[labels] > 1)
    members = members[np.argsort(labels[members], kind="stable")]
    starts = np.append(find_run_starts(labels[members]), len(members))
    start_index = 0
    while start_index < len(starts) - 1:
        bounds = starts[start_index : starts.searchsorted(starts[start_index] + IDS_PER_CHUNK) + 1]
        ids = read_ids(join.reader, global_rows[members[bounds[0] : bounds[-1]]])
        yield [ids[start:end] for start, end in pairwise((bounds - bounds[0]).tolist())]
        start_index += len(bounds) - 1
