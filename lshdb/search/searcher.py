"""The query pipeline: encode the queries, search, apply the filter, and decode the hits."""

import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from lshdb.common.arrays import Ragged
from lshdb.common.kernel_abi import VALUES
from lshdb.common.results import Explanation, Hit, HitArrays, Hits
from lshdb.common.search_types import Matches, PackedHits, PreparedQuery, make_search_parameters
from lshdb.common.thread_pool import get_thread_count, map_ordered
from lshdb.errors import Error, InvalidValueError, attach_row
from lshdb.kinds.batches import ChunkReader, choose_chunk_rows, encode_query, encode_values
from lshdb.search.filters import Filter
from lshdb.state.index_state import IndexState
from lshdb.state.items import read_ids
from lshdb.storage.cache import Cache
from lshdb.storage.typed_values import decode_extension

_decode_hits = msgspec.msgpack.Decoder(list[list[Hit]], ext_hook=decode_extension).decode


def _unpack_hits(packed_hits: PackedHits) -> list[Hits]:
    data, recall, guaranteed = packed_hits
    results = [Hits(hits) for hits in _decode_hits(data)]
    if isinstance(recall, float):
        for hits in results:
            hits.recall, hits.guaranteed = recall, guaranteed
    else:
        for hits, query_recall in zip(results, recall.tolist(), strict=True):
            hits.recall, hits.guaranteed = query_recall, guaranteed
    return results


def _make_id_array(ids: list[Any]) -> NDArray[Any]:
    try:  # Unlike numpy, `struct` rejects numeric strings, so one pass both checks and converts.
        return np.frombuffer(struct.pack(f"{len(ids)}q", *ids), np.int64)
    except struct.error:
        return np.array(ids, object)


def _concatenate_arrays(arrays: Iterable[Any], dtype: type) -> Any:
    return np.concatenate([np.empty(0, dtype), *arrays])


class Searcher:
    """Validated search parameters and a filter, bound to one state of an index.

    `reader` excludes the rows that fail the filter, unless the filter is applied to the hits
    instead (a post-filter). Every method runs the same search and the same post-filter.
    """

    __slots__ = (
        "_post_filter",
        "_prepared_query",
        "_unfiltered_parameters",
        "algorithm",
        "parameters",
        "reader",
    )

    def __init__(
        self,
        state: IndexState,
        k: Any = None,
        threshold: Any = None,
        recall: Any = None,
        where: Any = None,
        measure: Any = None,
    ) -> None:
        self.algorithm = algorithm = state.definition.algorithm
        if measure is not None:
            measures = algorithm.kind.measures
            if not isinstance(measure, str) or measure not in measures:
                raise InvalidValueError(f"measure must be {' or '.join(measures)}, not {measure!r}")
            measure = None if measure == measures[0] else measure
        if k is threshold is recall is measure is None:
            self.parameters = algorithm.default_parameters
        else:
            self.parameters = make_search_parameters(algorithm.spec, k, threshold, recall, measure)
        self.reader = state.reader
        self._prepared_query: PreparedQuery | None = None
        self._post_filter, self._unfiltered_parameters = None, self.parameters
        if where is not None:
            where = Filter(where)
            if self._expects_few_matches():
                self._post_filter = where
                if self.parameters.k:
                    self._unfiltered_parameters = self.parameters._replace(k=None)
            else:
                self.reader = where.restrict_reader(self.reader)

    def _expects_few_matches(self) -> bool:
        """Return whether the threshold is selective, so that a post-filter is the cheaper plan."""
        spec, threshold = self.algorithm.spec, self.parameters.threshold
        if threshold is None or self.parameters.k is None:
            return threshold is not None
        if spec.threshold is None:
            return False
        return threshold <= spec.threshold if spec.is_distance else threshold >= spec.threshold

    def _apply_post_filter(self, results: list[Hits]) -> list[bool]:
        """Keep the first k hits of each query that pass the filter; return which were kept."""
        assert self._post_filter is not None
        accepts, k = self._post_filter.accepts, self.parameters.k
        mask: list[bool] = []
        for hits in results:
            kept_hits: list[Hit] = []
            for hit in hits:
                mask.append(is_kept := len(kept_hits) != k and accepts(hit.id, hit.meta))
                if is_kept:
                    kept_hits.append(hit)
            hits[:] = kept_hits
        return mask

    def find_matches(self, queries: Ragged) -> Matches:
        matches = self.algorithm.search(self.reader, queries, self._unfiltered_parameters)
        if self._post_filter is not None:
            mask = self._apply_post_filter(_unpack_hits(self.reader.pack_hits(matches)))
            matches.apply_mask(np.array(mask, np.bool_))
        return matches

    def _search_packed(self, queries: Ragged) -> PackedHits:
        """Run the search of `find_matches` and pack its hits, in one kernel where there is one."""
        return self.algorithm.search_packed(self.reader, queries, self._unfiltered_parameters)

    def _finish_hits(self, packed_hits: PackedHits) -> list[Hits]:
        results = _unpack_hits(packed_hits)
        if self._post_filter is not None:
            self._apply_post_filter(results)
        return results

    def find_hits(self, queries: Ragged) -> list[Hits]:
        return self._finish_hits(self._search_packed(queries))

    def _decode_matches(self, matches: Matches, with_values: bool) -> list[Hits]:
        results = _unpack_hits(self.reader.pack_hits(matches))
        if with_values:
            records = self.reader.read_records(VALUES, matches.global_rows).split()
            values = map(self.algorithm.kind.decode_value, records)
            for hits in results:
                hits[:] = [Hit(hit.id, hit.score, hit.meta, next(values)) for hit in hits]
        return results

    def query_one(self, value: Any, with_values: bool = False) -> Hits:
        if with_values:
            query = encode_query(self.algorithm.kind, value)
            return self._decode_matches(self.find_matches(query), with_values)[0]
        if (prepared_query := self._prepared_query) is None:
            prepared_query = self.algorithm.prepare_query(self.reader, self._unfiltered_parameters)
            self._prepared_query = prepared_query
        if (packed_hits := prepared_query(value)) is None:
            return self.find_hits(encode_query(self.algorithm.kind, value))[0]
        data, recall, guaranteed = packed_hits
        if self._post_filter is not None or type(recall) is not float:
            return self._finish_hits(packed_hits)[0]
        hits = Hits(_decode_hits(data)[0])
        hits.recall, hits.guaranteed = recall, guaranteed
        return hits

    def query_stored(self, global_row: int, with_values: bool) -> Hits:
        """Query with the value of a stored item."""
        stored_value = self.reader.read_records(VALUES, np.array([global_row]))
        query = self.algorithm.kind.convert_to_queries(stored_value)
        if with_values:
            return self._decode_matches(self.find_matches(query), with_values)[0]
        return self.find_hits(query)[0]

    def explain_query(self, value: Any) -> Explanation:
        start_time = time.perf_counter()
        matches = self.find_matches(encode_query(self.algorithm.kind, value))
        [hits] = self._decode_matches(matches, with_values=False)
        seconds = time.perf_counter() - start_time
        counts = dict(zip(self.algorithm.counters, matches.counts.tolist(), strict=False))
        work = counts["buckets"], counts["candidates"], counts["reranked"]
        return Explanation(hits, matches.plan, *work, seconds, hits.recall, hits.guaranteed, counts)

    def encode_queries(self, values: Any, *, as_stored: bool = False) -> Iterator[Ragged]:
        """Yield the encoded queries in chunks, each of which is one task of the thread pool."""
        source = ChunkReader(values, "the queries")
        max_rows = self.algorithm.max_batch_rows
        if source.row_count is not None:  # Even a few slow queries are shared among the threads.
            max_rows = min(max_rows, max(8, -(-source.row_count // (2 * get_thread_count()))))
        chunk_rows = min(max_rows, 16 if source.row_count is None else 256)
        while True:
            chunk, row_count = source.read_chunk(chunk_rows)
            if not row_count:
                return
            try:
                queries = encode_values(self.algorithm.kind, chunk, as_queries=not as_stored)
            except Error as error:
                row = source.rows_read - row_count + (error.row or 0)
                error.subject = f"query {row}"
                raise attach_row(error, row) from None
            yield queries
            chunk_rows = choose_chunk_rows(row_count, queries.byte_count, max_rows)

    def query_many(self, values: Any, with_values: bool = False) -> list[Hits]:
        # Hits are decoded on this thread, so that the pool's threads seldom need the GIL.
        if with_values:
            with closing(map_ordered(self.find_matches, self.encode_queries(values))) as results:
                return [hits for chunk in results for hits in self._decode_matches(chunk, True)]
        with closing(map_ordered(self._search_packed, self.encode_queries(values))) as chunks:
            return list(chain.from_iterable(map(self._finish_hits, chunks)))

    def _find_matches_and_ids(self, queries: Ragged) -> tuple[Matches, NDArray[Any]]:
        matches = self.find_matches(queries)
        return matches, _make_id_array(read_ids(self.reader, matches.global_rows))

    def query_many_as_arrays(self, values: Any) -> HitArrays:
        with closing(map_ordered(self._find_matches_and_ids, self.encode_queries(values))) as tasks:
            results = list(tasks)
        chunks = [matches for matches, _ in results]
        hit_counts = _concatenate_arrays((np.diff(chunk.starts) for chunk in chunks), np.int64)
        recalls = (np.broadcast_to(chunk.recall, len(chunk.starts) - 1) for chunk in chunks)
        return HitArrays(
            _concatenate_arrays((ids for _, ids in results), np.int64),
            _concatenate_arrays((chunk.scores for chunk in chunks), np.float64),
            np.concatenate(([0], np.cumsum(hit_counts))),
            _concatenate_arrays(recalls, np.float64),
            all(chunk.guaranteed for chunk in chunks),
        )


_SEARCHERS = Cache[tuple[Any, ...], Searcher](max_entries=16)


def get_searcher(
    state: IndexState, k: Any, threshold: Any, recall: Any, where: Any, measure: Any
) -> Searcher:
    """Return a searcher. One without a filter is reused by later queries of the same state."""
    if where is not None:
        return Searcher(state, k, threshold, recall, where, measure)
    # The types are in the key because True and 1.0 equal 1, but are not valid wherever 1 is.
    key = (
        ()
        if k is threshold is recall is measure is None
        else (k, threshold, recall, measure, type(k), type(threshold), type(recall))
    )
    try:
        searcher = _SEARCHERS.get(state, key)
    except TypeError:  # An argument is not hashable.
        return Searcher(state, k, threshold, recall, None, measure)
    return searcher or _SEARCHERS.put(
        state, key, Searcher(state, k, threshold, recall, None, measure)
    )
