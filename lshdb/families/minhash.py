"""MinHash: each hash is the minimum of `a * x + b` over an item's features x."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from lshdb.common.arrays import Keys, Ragged, get_address
from lshdb.common.search_types import Matches, PackedHits, PreparedQuery, Probe, SearchParameters
from lshdb.families.minhash_base import BucketOffsetsBuilder, MinHashBase
from lshdb.families.minhash_builders import BitmapSignatureBuilder, ParitySignatureBuilder
from lshdb.families.minhash_planner import SegmentCosts, get_segment_costs, is_batch_scan_faster
from lshdb.kernels.sets.minhash import LANES, compute_bucket_keys
from lshdb.kernels.sets.minhash_query import PLAN_FORMAT, query_packed_hits
from lshdb.kinds import large_values
from lshdb.kinds.base import Kind
from lshdb.kinds.jaccard import COLLECTION_TYPES, TOKEN_ERRORS, SetKind, encode_tokens
from lshdb.kinds.set_scoring import JaccardKind
from lshdb.storage.builders import SegmentBuilder
from lshdb.storage.cache import Cache
from lshdb.storage.multi_segment_reader import MultiSegmentReader


class _FusedSearch(NamedTuple):
    """`fields` start a plan of `query_packed_hits`, and have addresses in the last two members."""

    fields: list[float]
    recall: float
    costs: SegmentCosts
    coefficients: Keys

    def pack_plan(self, max_cost: float = 0.0) -> bytes:
        return PLAN_FORMAT.pack(*self.fields, max_cost)


_FUSED_SEARCHES = Cache[SearchParameters, _FusedSearch](max_entries=16)


class MinHash(MinHashBase):
    name = "minhash"
    kinds = ("text", "set")
    kind: JaccardKind

    def __init__(self, kind: Kind, parameters: dict[str, Any]) -> None:
        super().__init__(kind, parameters)
        self.coefficients = self.group_coefficients(LANES)

    @property
    def hash_count(self) -> int:
        return len(self.coefficients) * LANES

    def keys(self, values: Ragged) -> Keys:
        return compute_bucket_keys(*values, self.coefficients, self.rows, self.tables)

    @cached_property
    def segment_builders(self) -> Sequence[SegmentBuilder]:
        builders: list[SegmentBuilder] = [BucketOffsetsBuilder(self.tables)]
        if isinstance(self.kind, SetKind):
            builders.append(BitmapSignatureBuilder(self.kind.tokeniser))
        builders.append(ParitySignatureBuilder(self.kind.tokeniser, self.tables))
        return [*builders, *super().segment_builders]

    def is_scan_faster(
        self,
        reader: MultiSegmentReader,
        queries: Ragged,
        parameters: SearchParameters,
        probe: Probe,
    ) -> bool:
        return is_batch_scan_faster(reader, self.kind, queries, probe, parameters.threshold or 0.0)

    def search_buckets(
        self,
        reader: MultiSegmentReader,
        queries: Ragged,
        parameters: SearchParameters,
        probe: Probe,
    ) -> Matches:
        auxiliary = get_segment_costs(reader, self.kind).auxiliary
        return self.kind.score_candidates(reader, queries, parameters, probe, auxiliary)

    def _get_fused_search(
        self, reader: MultiSegmentReader, parameters: SearchParameters
    ) -> _FusedSearch | None:
        """Return the arguments of `query_packed_hits`; None if the tables cannot be used."""
        if search := _FUSED_SEARCHES.get(reader, parameters):
            return search
        if (plan := self.find_table_plan(parameters)) is None:
            return None
        costs = get_segment_costs(reader, self.kind)
        arrays = reader.segment_table, costs.auxiliary, self.coefficients
        fields: list[float] = [
            field for array in arrays for field in (get_address(array), *array.shape[:2])
        ]
        fields += *self.kind.tokeniser, self.rows, self.tables, plan.depth.ignored_bits
        fields += parameters.k or 0, parameters.threshold or 0.0
        search = _FusedSearch(fields, plan.recall, costs, self.coefficients)
        return _FUSED_SEARCHES.put(reader, parameters, search)

    def search_packed(
        self, reader: MultiSegmentReader, queries: Ragged, parameters: SearchParameters
    ) -> PackedHits:
        search = self._get_fused_search(reader, parameters)
        if search and len(queries.data) <= large_values.MAX_BATCH_BYTES:
            plan = search.pack_plan(search.costs.get_max_table_cost(queries.row_count))
            packed_hits = query_packed_hits(plan, queries.data.tobytes(), queries.starts.tobytes())
            if packed_hits:
                return packed_hits, search.recall, True
        return super().search_packed(reader, queries, parameters)

    def prepare_query(
        self, reader: MultiSegmentReader, parameters: SearchParameters
    ) -> PreparedQuery:
        if (search := self._get_fused_search(reader, parameters)) is None:
            return super().prepare_query(reader, parameters)
        plan, max_bytes = search.pack_plan(), large_values.MAX_BATCH_BYTES
        max_length = max_bytes // 4  # A character takes at most 4 bytes.

        def search_text(value: Any) -> PackedHits | None:
            if type(value) is not str or len(value) > max_length:
                return None
            text = value.encode("utf-8", "surrogatepass")
            return query_packed_hits(plan, text, b""), search.recall, True

        def search_set(value: Any) -> PackedHits | None:
            if type(value) not in COLLECTION_TYPES or len(value) > max_length:
                return None
            try:
                tokens = encode_tokens((value,))
            except TOKEN_ERRORS:
                return None
            packed_hits = len(tokens) <= max_bytes and query_packed_hits(plan, tokens, b"")
            return (packed_hits, search.recall, True) if packed_hits else None

        return search_set if isinstance(self.kind, SetKind) else search_text
