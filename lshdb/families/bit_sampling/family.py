"""Bit sampling: a table's key is a sample of the code's bits, disjoint from others' if possible."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lshdb.common.arrays import Floats, Ints, Keys, Ragged, Words
from lshdb.common.kernel_abi import BUCKETS, HAMMING_COUNTERS, SCANNED_BYTES, SKETCHED
from lshdb.common.search_types import Matches, PackedHits, SearchParameters
from lshdb.common.spec import Spec, replace_banding
from lshdb.errors import CorruptionError, SpecError
from lshdb.families.banded_lsh import Family, ProbeDepth, TablePlan
from lshdb.families.bit_sampling.builder import BucketBoundsBuilder
from lshdb.families.bit_sampling.probabilities import compute_miss_probabilities
from lshdb.families.bit_sampling.reader import SearchPlanner
from lshdb.families.collision_probability import compute_bit_sampling_probability
from lshdb.kernels.hamming.tables import compute_sampled_keys
from lshdb.kernels.storage.item_headers import pack_hits
from lshdb.kinds.base import Kind
from lshdb.kinds.bit_planes import HAMMING_COSTS, run_search
from lshdb.kinds.hamming import HammingKind
from lshdb.storage.builders import SegmentBuilder
from lshdb.storage.multi_segment_reader import MultiSegmentReader

_MAX_KEY_BITS = 32
# About one key for each row of a full segment. A longer key would only need more probes.
_DEFAULT_KEY_BITS = 21
_MAX_DEFAULT_TABLES = 16


class BitSampling(Family):
    name = "bitsampling"
    kinds = ("hamming",)
    counters = HAMMING_COUNTERS
    costs = HAMMING_COSTS
    max_segment_rows = 1 << 22
    kind: HammingKind

    def __init__(self, kind: Kind, parameters: dict[str, Any]) -> None:
        super().__init__(kind, parameters)
        sampled_bits = np.frombuffer(parameters["bits"], "<u4")
        if len(sampled_bits) != self.tables * self.rows or sampled_bits.max() >= self.kind.bits:
            raise CorruptionError(
                f"the index's sampled bits do not match tables={self.tables}, rows={self.rows} and "
                f"bits={self.kind.bits}; run `lshdb check`"
            )
        self._sampled_bits = sampled_bits.astype(np.uint32).reshape(self.tables, self.rows)
        self._planner = SearchPlanner(self.kind.plane_layout, self._sampled_bits)

    @classmethod
    def complete_spec(cls, spec: Spec) -> Spec:
        bits, key_bits, table_count = spec.bits or 0, spec.rows, spec.tables
        if key_bits and key_bits > (max_key_bits := min(bits, _MAX_KEY_BITS)):
            raise SpecError(
                f"rows={key_bits} is more bits than a key can sample; use at most {max_key_bits}"
            )
        if not table_count:
            disjoint_count = bits // key_bits if key_bits else round(bits / _DEFAULT_KEY_BITS)
            table_count = min(max(disjoint_count, 1), _MAX_DEFAULT_TABLES)
            key_bits = key_bits or min(bits // table_count, _DEFAULT_KEY_BITS)
        key_bits = key_bits or min(max(bits // table_count, min(bits, 16)), _DEFAULT_KEY_BITS)
        return replace_banding(spec, key_bits, table_count)

    @classmethod
    def get_trial_options(cls, spec: Spec) -> list[dict[str, Any]]:
        return [{}, *({"rows": min(rows, spec.bits or 1)} for rows in (10, 13, 16, _MAX_KEY_BITS))]

    @classmethod
    def draw(cls, spec: Spec) -> dict[str, Any]:
        bits, key_bits, table_count = spec.bits or 0, spec.rows or 1, spec.tables or 1
        tables_per_round = bits // key_bits
        # Only a bit generator's raw output is the same in every numpy release.
        generator = np.random.PCG64(spec.seed)
        rounds = [
            generator.random_raw(bits).argsort(kind="stable")[: tables_per_round * key_bits]
            for _ in range(-(-table_count // tables_per_round))
        ]
        return {"bits": np.concatenate(rounds)[: key_bits * table_count].astype("<u4").tobytes()}

    @classmethod
    def collision_probability(cls, spec: Spec, score: float) -> float:
        return compute_bit_sampling_probability(spec, score)

    def keys(self, values: Words) -> Keys:
        return compute_sampled_keys(values, self._sampled_bits)

    @cached_property
    def segment_builders(self) -> Sequence[SegmentBuilder]:
        return [BucketBoundsBuilder(self.tables, self.rows), *super().segment_builders]

    def _make_table_plan(self, threshold: float, recall: float) -> TablePlan | None:
        """Plan for callers that compare whole keys, which is a probe without flipped bits."""
        bits, depth = self.kind.bits, ProbeDepth(self.rows, 0)
        distance = math.floor(min(threshold, bits))
        disjoint_count = min(self.tables, bits // self.rows)
        if distance < disjoint_count:
            return TablePlan("tables", depth, 1.0)
        table_miss = compute_miss_probabilities(bits, self.rows, 0)[1, distance]
        achieved_recall = float(1 - table_miss**self.tables)
        if distance >= 2 * disjoint_count and recall <= achieved_recall and recall < 1:
            return TablePlan("tables", depth, achieved_recall)
        return None

    def _run_search(
        self, reader: MultiSegmentReader, queries: Ragged, parameters: SearchParameters
    ) -> tuple[Ints, Ints, Floats, Ints, Floats]:
        plan = self._planner.get_plan(reader, parameters.recall, self.costs)
        return run_search(plan, reader, self.kind.prepare_values(queries), parameters)

    def search_packed(
        self, reader: MultiSegmentReader, queries: Ragged, parameters: SearchParameters
    ) -> PackedHits:
        # Constructing `Matches` would take a tenth of the time of a fast query.
        starts, global_rows, scores, _, recalls = self._run_search(reader, queries, parameters)
        return pack_hits(reader.segment_table, starts, global_rows, scores), recalls, True

    def search(
        self, reader: MultiSegmentReader, queries: Ragged, parameters: SearchParameters
    ) -> Matches:
        starts, global_rows, scores, counts, recalls = self._run_search(reader, queries, parameters)
        if counts[BUCKETS]:
            plan_name = "tables and scan" if counts[SCANNED_BYTES] else "tables"
        else:
            plan_name = "sketch scan" if counts[SKETCHED] else "scan"
        return Matches(starts, global_rows, scores, counts, plan_name, recalls)
