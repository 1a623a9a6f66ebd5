"""Banded LSH: the public base class of hash families."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Keys, Ragged
from lshdb.common.banding import choose_banding, compute_hit_probability
from lshdb.common.search_types import Matches, Probe, SearchParameters
from lshdb.common.spec import Spec, replace_banding
from lshdb.errors import InvalidValueError, SpecError
from lshdb.families.algorithm import IndexAlgorithm
from lshdb.kinds import large_values
from lshdb.kinds.base import Kind
from lshdb.storage.builders import SegmentBuilder
from lshdb.storage.multi_segment_reader import MultiSegmentReader

if TYPE_CHECKING:
    from lshdb.families.containment import ContainmentIndex


class ProbeDepth(NamedTuple):
    """A way to read the tables: compare `hashes_per_key` hashes by ignoring a key's low bits."""

    hashes_per_key: int
    ignored_bits: int


class TablePlan(NamedTuple):
    """A search of the tables. `name` is shown by `explain`, and `recall` is the achieved bound."""

    name: str
    depth: ProbeDepth
    recall: float


def _concatenate_matches(batches: list[Matches]) -> Matches:
    lengths = np.concatenate([np.diff(batch.starts) for batch in batches])
    return Matches(
        np.concatenate(([0], np.cumsum(lengths))),
        np.concatenate([batch.global_rows for batch in batches]),
        np.concatenate([batch.scores for batch in batches]),
        np.sum([batch.counts for batch in batches], axis=0),
        batches[0].plan,
        np.concatenate([np.broadcast_to(batch.recall, len(batch.starts) - 1) for batch in batches]),
    )


class Family(IndexAlgorithm):
    """A locality-sensitive hash family, indexed as `tables` hash tables with `rows` hashes per key.

    A subclass sets `name` and `kinds`, and defines `draw`, `keys` and `collision_probability`. Pass
    it to `lshdb.register_family`. Methods may run on several threads at once.
    """

    def __init__(self, kind: Kind, parameters: dict[str, Any]) -> None:
        super().__init__(kind, parameters)
        self.rows = self.spec.rows or 0
        self.tables = self.spec.tables or 0
        self._get_table_plan = lru_cache(64)(self._make_table_plan)
        self._containment: ContainmentIndex | None = None
        if self.spec.containment:  # Imported here because `import lshdb` must not load numba.
            module = import_module("lshdb.families.containment")
            self._containment = module.ContainmentIndex(kind)
            self.max_segment_bytes = module.MAX_SEGMENT_BYTES

    @classmethod
    @abstractmethod
    def draw(cls, spec: Spec) -> dict[str, Any]:
        """Return the random parameters for `spec.seed`, in types that msgpack can store.

        They are drawn once, stored with the index, and available as `self.parameters`.
        """

    @classmethod
    @abstractmethod
    def collision_probability(cls, spec: Spec, score: float) -> float:
        """Return the probability that one hash is equal for two values with this score."""

    @abstractmethod
    def keys(self, values: Any) -> Keys:
        """Return a uint32 key for each value and table, made of `rows` independent hashes.

        `values` are as the kind prepares them.
        """

    @classmethod
    def complete_spec(cls, spec: Spec) -> Spec:
        rows, tables = spec.rows, spec.tables
        if rows and tables:
            return replace_banding(spec, rows, tables)
        if spec.threshold is None:
            raise SpecError(f"family {cls.name!r} needs a threshold=, or both rows= and tables=")
        probability = cls.collision_probability(spec, spec.threshold)
        return replace_banding(spec, *choose_banding(probability, spec.recall, rows, tables))

    @classmethod
    def get_trial_options(cls, spec: Spec) -> list[dict[str, Any]]:
        """Return no options: `tune` predicts the work of each setting from the S-curve."""
        return []

    @property
    def hash_count(self) -> int:
        return self.rows * self.tables

    @cached_property
    def segment_builders(self) -> Sequence[SegmentBuilder]:
        if self.spec.kind == "hamming":  # The kind scores through these columns.
            return [import_module("lshdb.families.bit_sampling.builder").PlaneBuilder(self.kind)]
        return [self._containment] if self._containment else []

    def compute_stored_keys(self, values: Ragged) -> Keys:
        def hash_batch(batch: Ragged) -> Keys:
            return self._compute_checked_keys(self.kind.prepare_values(batch), batch.row_count)

        keys = self._map_batches(hash_batch, values)
        return keys[0] if len(keys) == 1 else np.concatenate(keys)

    def _map_batches[Result](
        self, function: Callable[[Ragged], Result], values: Ragged
    ) -> list[Result]:
        """Apply `function` to batches of `values` whose features take bounded memory."""
        if self.kind.value_bytes or values.byte_count <= large_values.MAX_BATCH_BYTES:
            return [function(values)]
        results = []
        sizes = np.diff(values.starts)
        for start_row, end_row in large_values.split_within_limit(
            sizes, large_values.MAX_BATCH_BYTES
        ):
            batch = values.slice_rows(start_row, end_row)
            with large_values.limit_concurrency(batch.byte_count):
                results.append(function(batch))
        return results

    def _compute_checked_keys(self, values: Any, value_count: int) -> Keys:
        keys = np.ascontiguousarray(self.keys(values), np.uint32)
        if keys.shape != (value_count, self.tables):  # Kernels would read out of bounds.
            raise InvalidValueError(
                f"family {self.name!r} gave keys of shape {keys.shape}, "
                f"not {value_count, self.tables}"
            )
        return keys

    def list_probe_depths(self) -> list[ProbeDepth]:
        """Return each way to read the tables, the most selective first."""
        return [ProbeDepth(self.rows, 0)]

    def _make_table_plan(self, threshold: float, recall: float) -> TablePlan | None:
        probability = self.collision_probability(self.spec, threshold)
        if recall == 1 and probability < 1:
            return None
        for depth in self.list_probe_depths():
            achieved = compute_hit_probability(probability, depth.hashes_per_key, self.tables)
            if achieved >= recall:
                detail = f", on {depth.hashes_per_key} of {self.rows} rows"
                return TablePlan(f"tables{detail if depth.ignored_bits else ''}", depth, achieved)
        return None

    def find_table_plan(self, parameters: SearchParameters) -> TablePlan | None:
        """Return the most selective plan that reaches the recall; None if only a scan does."""
        # The S-curve holds only for the kind's own score.
        if parameters.threshold is None or parameters.measure:
            return None
        return self._get_table_plan(parameters.threshold, parameters.recall)

    def count_probed_hashes(self, parameters: SearchParameters) -> int:
        plan = self.find_table_plan(parameters)
        return plan.depth.hashes_per_key if plan else 0

    def get_join_ignored_bits(self, parameters: SearchParameters) -> int | None:
        plan = self.find_table_plan(parameters)
        return plan.depth.ignored_bits if plan else None

    def search(
        self, reader: MultiSegmentReader, queries: Ragged, parameters: SearchParameters
    ) -> Matches:
        """Probe the hash tables if they reach the requested recall; otherwise scan."""
        batches = self._map_batches(partial(self._search_batch, reader, parameters), queries)
        return batches[0] if len(batches) == 1 else _concatenate_matches(batches)

    def _search_batch(
        self, reader: MultiSegmentReader, parameters: SearchParameters, queries: Ragged
    ) -> Matches:
        prepared = self.kind.prepare_queries(queries)
        # The inverted index takes 24 bytes for each feature of a query, so a large one scans.
        if parameters.measure and self._containment and not large_values.is_large_set(prepared):
            return self._containment.search(reader, prepared, parameters)
        plan = self.find_table_plan(parameters)
        if plan is None:
            return self.kind.score_candidates(reader, prepared, parameters)
        keys = self._compute_checked_keys(prepared, queries.row_count)
        probe = Probe(keys, plan.depth.ignored_bits)
        if self.is_scan_faster(reader, prepared, parameters, probe):
            return self.kind.score_candidates(reader, prepared, parameters)
        matches = self.search_buckets(reader, prepared, parameters, probe)
        matches.plan, matches.recall = plan.name, plan.recall
        return matches

    def is_scan_faster(
        self, reader: MultiSegmentReader, queries: Any, parameters: SearchParameters, probe: Probe
    ) -> bool:
        """Return whether prepared `queries` should scan although `probe` reaches the recall."""
        return False

    def search_buckets(
        self, reader: MultiSegmentReader, queries: Any, parameters: SearchParameters, probe: Probe
    ) -> Matches:
        """Return the matches of prepared `queries` among at least the rows in their buckets."""
        return self.kind.score_candidates(reader, queries, parameters, probe)
