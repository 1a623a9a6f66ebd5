"""The interface between an index and the algorithm that builds, searches and verifies it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from lshdb.common.arrays import Floats, Ints, Keys, Ragged, Words
from lshdb.common.cost_model import Costs
from lshdb.common.kernel_abi import COUNTERS
from lshdb.common.search_types import (
    Matches,
    PackedHits,
    PreparedQuery,
    SearchParameters,
    make_search_parameters,
)
from lshdb.common.spec import Spec
from lshdb.kinds.base import Kind
from lshdb.storage.builders import SegmentBuilder
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.postings import read_table
from lshdb.storage.segments import Segment


class IndexAlgorithm(ABC):
    """Builds the search structures of each segment, and searches them with a stated recall.

    `Family` is the public subclass, for banded LSH. Methods may run on several threads at once.
    """

    #: The value of the option `family=` that selects this algorithm.
    name: ClassVar[str]
    kinds: ClassVar[tuple[str, ...]]
    #: False if the recall is an average over queries, not a bound for each match.
    guaranteed: ClassVar[bool] = True
    #: The names of the elements of `Matches.counts`.
    counters: ClassVar[tuple[str, ...]] = COUNTERS
    #: Nanoseconds per unit of each counter. Coefficients fitted by `tune` replace these on the
    #: instance after `__init__`. They may select a query plan, but must not affect stored bytes.
    costs = Costs(
        query=12_000,
        query_bytes=3,
        hashed_bytes=0.005,
        buckets=60,
        postings=2,
        candidates=8,
        reranked=150,
        reranked_bytes=3,
    )
    #: The number of hash tables in a segment's `postings` column.
    tables = 0
    #: The maximum number of rows in a segment.
    max_segment_rows: int = 1 << 24
    #: The size at which a segment stops growing. Its header lists its blocks, and the first query
    #: reads that list.
    max_segment_bytes: int = 8 << 30
    #: The maximum number of queries in one call of `search`.
    max_batch_rows: ClassVar[int] = 1024

    def __init__(self, kind: Kind, parameters: dict[str, Any]) -> None:
        self.kind = kind
        self.spec = kind.spec
        #: The search parameters of a query that gives none.
        self.default_parameters = make_search_parameters(self.spec)
        #: The result of `draw`.
        self.parameters = parameters

    @classmethod
    def draw(cls, spec: Spec) -> dict[str, Any]:
        """Return the random parameters for `spec.seed`, in types that msgpack can store.

        They are drawn once, stored with the index, and available as `self.parameters`.
        """
        return {}

    @classmethod
    def complete_spec(cls, spec: Spec) -> Spec:
        """Return `spec` with defaults for the options `rows` and `tables`."""
        return spec

    @classmethod
    def get_trial_options(cls, spec: Spec) -> list[dict[str, Any]]:
        """Return the `create_index` options for which `tune` must build a trial index."""
        return [{}]

    @property
    def hash_count(self) -> int:
        """The number of hashes computed for the keys of one value, including SIMD padding."""
        return 0

    @cached_property
    def segment_builders(self) -> Sequence[SegmentBuilder]:
        """The builders of this algorithm's auxiliary columns, in the order in which they run."""
        return ()

    @property
    def table_count(self) -> int:
        """The number of hash tables that `Index.buckets` shows, in whichever column they are."""
        return self.tables

    def read_postings(self, segment: Segment, table: int) -> Words:
        """Return a copy of one of those tables, sorted by key."""
        return read_table(segment.columns["postings"], segment.row_count, table)

    def compute_stored_keys(self, values: Ragged) -> Keys:
        """Return the bucket keys of encoded values, in the shape (values, `tables`)."""
        return np.empty((values.row_count, 0), np.uint32)

    @abstractmethod
    def search(
        self, reader: MultiSegmentReader, queries: Ragged, parameters: SearchParameters
    ) -> Matches:
        """Return the matches of encoded queries, with exact scores and the requested recall."""

    def search_packed(
        self, reader: MultiSegmentReader, queries: Ragged, parameters: SearchParameters
    ) -> PackedHits:
        """Return the result of `search` as packed hits. An override may fuse the two steps."""
        return reader.pack_hits(self.search(reader, queries, parameters))

    def prepare_query(
        self, reader: MultiSegmentReader, parameters: SearchParameters
    ) -> PreparedQuery:
        """Return the fast path of `search_packed` for single queries, which callers may reuse."""
        return lambda value: None

    def count_probed_hashes(self, parameters: SearchParameters) -> int:
        """Return how many hashes of each key in `postings` a search compares; 0 if none."""
        return 0

    def find_all_pairs(
        self, reader: MultiSegmentReader, parameters: SearchParameters, probe_count: int
    ) -> tuple[Ints, Ints, Floats] | None:
        """Return the later row, earlier row and score of each matching pair, in any order.

        Returns None if a general join, which checks `probe_count` rows, is expected to be faster.
        """
        return None

    def get_join_ignored_bits(self, parameters: SearchParameters) -> int | None:
        """Return how many low key bits a join on `postings` must ignore to reach the recall.

        Returns None if no such join reaches it.
        """
        return None
