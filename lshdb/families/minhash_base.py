"""What MinHash and weighted MinHash share: their coefficients, key layout and bucket offsets."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from lshdb.common.arrays import Keys
from lshdb.common.kernel_abi import POSTINGS
from lshdb.common.spec import Spec
from lshdb.families.banded_lsh import Family, ProbeDepth
from lshdb.families.collision_probability import compute_jaccard_probability
from lshdb.kernels.sets.minhash import FIELD_BITS, FIELD_COUNT
from lshdb.kernels.sets.search import POSTING_COST
from lshdb.kernels.storage.postings import compute_bucket_offsets
from lshdb.kinds.set_scoring import BUCKET_OFFSETS_COLUMN
from lshdb.storage.builders import SegmentBuild, SegmentBuilder, Step, split_steps
from lshdb.storage.segments import Segment

# The records of this many blocks of values are packed together, which is part of the format.
_TASK_BLOCKS = 16
# Postings are read as long as that adds at most this fraction to the cost of a scan.
_MAX_POSTING_OVERHEAD = 0.1


def compute_max_postings(row_count: int, live_count: int, row_cost: float) -> int:
    """Return the number of postings in a query's buckets above which it should scan the segment.

    `row_cost` is the nanoseconds that a scan spends on a live row. Up to one posting per row, the
    rows that the tables skip pay for reading the postings.
    """
    return max(row_count, int(_MAX_POSTING_OVERHEAD * live_count * row_cost / POSTING_COST))


def split_value_steps(
    segment: Segment, run: Callable[[list[tuple[int, int]]], None]
) -> Iterator[Step]:
    """Yield steps that read all values. Each calls `run` with the row ranges of its tasks."""
    values = segment.columns["values"]
    row_ranges = list(pairwise([*values.row_offsets[:-1:_TASK_BLOCKS].tolist(), values.row_count]))
    work_per_task = values.byte_count // (2 * len(row_ranges))
    return split_steps(
        len(row_ranges), work_per_task, lambda start, end: run(row_ranges[start:end])
    )


class BucketOffsetsBuilder(SegmentBuilder):
    """Indexes each table by key prefix. MinHash keys cluster, which misleads interpolation."""

    columns = (BUCKET_OFFSETS_COLUMN,)

    def __init__(self, table_count: int) -> None:
        self._table_count = table_count

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        row_count = build.segment.row_count

        def write_offsets(start_table: int, end_table: int) -> None:
            postings = build.reader.segment_table[0, POSTINGS]
            offsets = [
                compute_bucket_offsets(postings, row_count, table)
                for table in range(start_table, end_table)
            ]
            build.append_array(BUCKET_OFFSETS_COLUMN, np.concatenate(offsets))

        # Reading a posting takes as long as writing two bytes.
        return split_steps(self._table_count, 2 * row_count, write_offsets)


class MinHashBase(Family):
    """A family whose hashes are seeded by pairs (a, b) and combined by `band_signature`."""

    @classmethod
    def draw(cls, spec: Spec) -> dict[str, Any]:
        # Only a bit generator's raw output is the same in every numpy release.
        raw = np.random.PCG64(spec.seed).random_raw((spec.rows or 0) * (spec.tables or 0))
        multipliers, offsets = raw >> np.uint64(32) | np.uint64(1), raw
        return {
            "multipliers": multipliers.astype("<u4").tobytes(),
            "offsets": offsets.astype("<u4").tobytes(),
        }

    @classmethod
    def collision_probability(cls, spec: Spec, score: float) -> float:
        return compute_jaccard_probability(spec, score)

    def group_coefficients(self, lane_count: int) -> Keys:
        """Return the parameters in the shape (groups, 2, lane_count): multipliers, then offsets."""
        names = "multipliers", "offsets"
        pairs = np.array([np.frombuffer(self.parameters[name], "<u4") for name in names])
        padded = np.pad(pairs, ((0, 0), (0, -pairs.shape[1] % lane_count)))
        return np.ascontiguousarray(padded.reshape(2, -1, lane_count).swapaxes(0, 1), np.uint32)

    def list_probe_depths(self) -> list[ProbeDepth]:
        return [
            ProbeDepth(self.rows - dropped_count, FIELD_BITS * dropped_count)
            for dropped_count in range(min(self.rows - 1, FIELD_COUNT) + 1)
        ]
