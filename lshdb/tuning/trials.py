"""Trial indexes: a sample of the items under some definition, with its work counted and timed."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lshdb.common.arrays import Ints, Ragged
from lshdb.common.cost_model import Costs
from lshdb.common.kernel_abi import HEADERS, VALUES
from lshdb.common.search_types import SearchParameters
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.families.banded_lsh import Family
from lshdb.kinds.batches import Batch
from lshdb.search.searcher import Searcher
from lshdb.state.definition import IndexDefinition
from lshdb.state.index_state import IndexState
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.transaction.connection import Connection
from lshdb.tuning.cost_fit import Timing
from lshdb.tuning.sampling import split_into_batches
from lshdb.tuning.score_distribution import Queries, ScoreDistribution, sample_score_distribution
from lshdb.write import mutations

_INDEX_NAME = "trial"
# Making a hit costs the same in every family, and no planner can avoid it.
_HIT_COST = Costs(hits=300)
# A pass over the queries ends at this predicted time, once it has run the minimum query count.
_PASS_NANOSECONDS, _MIN_QUERIES = 3e8, 8
_PASS_COUNT, _MAX_GROUPS = 3, 6
# Thread CPU time excludes other processes, but its resolution on Windows is 16 ms.
_read_clock = time.perf_counter_ns if os.name == "nt" else time.thread_time_ns

type Work = dict[str, float]
#: Constructs an `Index`, so that trials time the public `query` method.
type IndexFactory = Callable[[Connection, str], Any]


def get_default_costs(algorithm: IndexAlgorithm) -> Costs:
    return Costs(_HIT_COST | type(algorithm).costs)


def get_active_costs(algorithm: IndexAlgorithm) -> Costs:
    return Costs(_HIT_COST | algorithm.costs)


def count_query_work(algorithm: IndexAlgorithm, query_bytes: float, is_hashed: bool) -> Work:
    """Return the counters that depend only on a query's encoded size."""
    return {
        "query": 1,
        "query_bytes": query_bytes,
        "hashed_bytes": query_bytes * algorithm.hash_count * is_hashed,
    }


def _average_work(works: Sequence[Work]) -> Work:
    return {name: sum(work[name] for work in works) / len(works) for name in works[0]}


@dataclass
class Measurement:
    """`work` and `nanoseconds` are those of an average query; the latter is None if not timed."""

    work: Work
    recall: float
    nanoseconds: float | None = None
    timings: list[Timing] = field(default_factory=list)


class TrialRunner:
    """Holds one trial index at a time, in a scratch database."""

    def __init__(
        self,
        connection: Connection,
        index_factory: IndexFactory,
        source: MultiSegmentReader,
        queries: Sequence[Ragged],
    ) -> None:
        self._connection, self._source_reader, self._queries = connection, source, queries
        self._index = index_factory(connection, _INDEX_NAME)
        self._value_bytes = np.empty(0, np.int64)

    def build_index(self, definition: IndexDefinition, global_rows: Ints) -> int:
        """Build the trial index from the ascending `global_rows`; return its size in bytes."""
        spec = definition.spec
        banding = f", rows={spec.rows}, tables={spec.tables}" if spec.tables else ""
        logging.getLogger("lshdb").info(
            f"trying {spec.family}{banding} on {len(global_rows):,} items"
        )
        sizes = []

        def read_batches() -> Iterator[Batch]:
            for chunk in split_into_batches(self._source_reader, global_rows, 1 << 13):
                values = self._source_reader.read_records(VALUES, chunk)
                sizes.append(np.diff(values.starts))
                yield Batch(self._source_reader.read_records(HEADERS, chunk), values)

        block = definition.encode_with_costs(definition.fitted_costs)
        with self._connection.open_transaction() as transaction:
            empty = IndexState(IndexDefinition(block, transaction.block_writer.add_block(block)))
            transaction.set_state(
                _INDEX_NAME, mutations.flush_buffer(empty, transaction.block_writer, read_batches())
            )
        self._value_bytes = np.concatenate(sizes)
        segment_states = self._read_state(lambda state: state.segments.states)
        return sum(int(state.segment.byte_count) for state in segment_states)

    def _read_state(self, function: Callable[[IndexState], Any]) -> Any:
        return self._connection.read(lambda provider: function(provider.get_state(_INDEX_NAME)))

    def sample_scores(
        self, family: Family, stored_rows: Ints | None, item_count: int
    ) -> ScoreDistribution:
        queries = Queries(self._queries, stored_rows)
        distribution: ScoreDistribution = self._read_state(
            lambda state: sample_score_distribution(
                state.reader, family, queries, self._value_bytes, item_count
            )
        )
        return distribution

    def measure_queries(
        self, parameters: SearchParameters, timed: bool, budget_fraction: float = 1.0
    ) -> Measurement:
        """Run single queries on the trial index, for `budget_fraction` of a full pass."""
        values, works, costs, recall = self._read_state(
            lambda state: self._count_work(state, parameters, budget_fraction)
        )
        measurement = Measurement(_average_work(works), recall)
        if timed:
            # Grouping by cost separates the counters, and gives durations long enough to time.
            order = np.argsort(list(map(costs.estimate_nanoseconds, works)), kind="stable")
            groups = np.array_split(order, max(1, min(_MAX_GROUPS, len(order) // _MIN_QUERIES)))
            query_groups = [[values[query_index] for query_index in group] for group in groups]
            passes = [
                [self._time_queries(chunk, parameters) for chunk in query_groups]
                for _ in range(_PASS_COUNT)
            ]
            min_nanoseconds = np.min(passes, axis=0).tolist()
            measurement.nanoseconds = sum(min_nanoseconds) / len(order)
            measurement.timings = [
                Timing(
                    _average_work([works[query_index] for query_index in group]),
                    max(1, total) / len(group),
                )
                for group, total in zip(groups, min_nanoseconds, strict=True)
            ]
        return measurement

    def _count_work(
        self, state: IndexState, parameters: SearchParameters, budget_fraction: float
    ) -> tuple[list[Any], list[Work], Costs, float]:
        searcher = Searcher(state, parameters.k, parameters.threshold, parameters.recall)
        algorithm, costs = searcher.algorithm, get_active_costs(searcher.algorithm)
        values, works, recalls = [], [], []
        elapsed_nanoseconds = 0.0
        for record in (record for batch in self._queries for record in batch.split()):
            matches = searcher.find_matches(Ragged.join([record]))
            work = count_query_work(algorithm, len(record), matches.plan != "scan")
            work |= dict.fromkeys(algorithm.counters, 0) | {"hits": len(matches.global_rows)}
            work |= zip(algorithm.counters, matches.counts.tolist(), strict=False)
            values.append(algorithm.kind.decode_query(record))
            works.append(work)
            recalls.append(np.min(matches.recall))
            elapsed_nanoseconds += costs.estimate_nanoseconds(work)
            is_budget_spent = elapsed_nanoseconds >= budget_fraction * _PASS_NANOSECONDS
            if is_budget_spent and len(works) >= _MIN_QUERIES:
                break
        return values, works, costs, float(min(recalls))

    def _time_queries(self, values: Sequence[Any], parameters: SearchParameters) -> int:
        query, (k, threshold, recall, _) = self._index.query, parameters
        start = _read_clock()
        for value in values:
            query(value, k, threshold, recall=recall)
        return _read_clock() - start
