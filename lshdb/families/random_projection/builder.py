"""Hashing a segment: its row order, sketches and tables."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from lshdb.common.arrays import Floats, Keys, Vectors, split_chunks
from lshdb.common.kernel_abi import POSTING_BYTES
from lshdb.common.thread_pool import map_ordered
from lshdb.errors import CorruptionError
from lshdb.families.random_projection.coefficients import Coefficients
from lshdb.families.random_projection.reader import (
    CENTRE,
    DISTANCE_RANGES,
    HASHES_PER_KEY,
    JL_SKETCHES,
    POSTINGS,
    ROW_ORDER,
    SIGNS,
    WIDTH,
    count_group_blocks,
    create_grid,
    load_centre,
)
from lshdb.kernels.random_projection.hashing import (
    JL_SIZE,
    SIGN_PLANES,
    PointColumn,
    hash_rows,
    measure_distances,
)
from lshdb.kernels.random_projection.mismatch_counts import BLOCK_ROWS
from lshdb.kernels.vectors.metrics import COSINE, EUCLIDEAN
from lshdb.kernels.vectors.projection import PANEL, compute_directions
from lshdb.kinds.vectors import VectorKind
from lshdb.storage.builders import SegmentBuild, SegmentBuilder, Step, split_steps
from lshdb.storage.columns import PackedBlocks, pack_array
from lshdb.storage.postings import build_sorted_postings, get_rows
from lshdb.storage.segments import Segment

# A segment is hashed once it has this many rows, and an exact scan of it reads this many bytes,
# counting an overhead for each row.
_MIN_HASHED_ROWS = 256
_MIN_HASHED_SCAN_BYTES = 560_000
_ROW_OVERHEAD_BYTES = 60
# Rows are sorted by distance within windows, so that hashing reads only one window at random.
_WINDOW_ROWS = 1 << 16
_SAMPLE_ROWS = 256
# A task for the thread pool: at most this many distance blocks, and about this many coordinates.
_TASK_BLOCKS, _TASK_COORDINATES = 8, 1 << 19
# The scratch column in which keys wait for their sort: uint32 by block group, table and sorted row.
_KEYS = "keys"


class HashBuilder(SegmentBuilder):
    columns = ROW_ORDER, DISTANCE_RANGES, SIGNS, JL_SKETCHES, POSTINGS
    scratch_columns = (_KEYS,)
    metadata_keys = CENTRE, WIDTH, HASHES_PER_KEY

    def __init__(self, kind: VectorKind, get_coefficients: Callable[[], Coefficients]) -> None:
        self._kind, self._get_coefficients = kind, get_coefficients
        self._table_count = kind.spec.tables or 0
        plane_count = SIGN_PLANES + (kind.spec.rows or 0) * self._table_count
        self.work_per_row = kind.dim * plane_count // 100

    def should_build(self, segment: Segment) -> bool:
        scan_bytes = segment.row_count * (self._kind.value_bytes + _ROW_OVERHEAD_BYTES)
        return segment.row_count >= _MIN_HASHED_ROWS and scan_bytes >= _MIN_HASHED_SCAN_BYTES

    def iter_steps(self, build: SegmentBuild) -> Iterator[Step]:
        row_count = build.segment.row_count
        yield Step(row_count * self._kind.value_bytes // 8, partial(self._sort_rows, build))
        group_rows = count_group_blocks(row_count) * BLOCK_ROWS
        hash_groups = partial(self._hash_groups, build)
        yield from split_steps(row_count, self.work_per_row, hash_groups, group_rows)
        sort_tables = partial(self._sort_tables, build)
        yield from split_steps(self._table_count, POSTING_BYTES * row_count // 4, sort_tables)

    def _choose_metadata(self, segment: Segment) -> dict[str, Any]:
        """These affect speed only. They must not depend on the planes, or the guarantee would."""
        kind, values = self._kind, segment.columns["values"]
        rows = [index * segment.row_count // _SAMPLE_ROWS for index in range(_SAMPLE_ROWS)]
        points = np.array([values.to_array(kind.dtype, row, row + 1) for row in rows], np.float32)
        if kind.metric == COSINE:
            directions = compute_directions(points, COSINE, np.zeros(kind.dim))[1]
            points = directions[:_SAMPLE_ROWS, : kind.dim].copy()

        def measure_from(point: Vectors) -> Floats:
            return compute_directions(points, EUCLIDEAN, point.astype(np.float64))[0]

        # One outlier could move the mean so far that all other points lay in one direction.
        distances = measure_from(np.sort(points[::8], axis=0)[_SAMPLE_ROWS // 16])
        centre = points[distances <= 4 * np.median(distances)].mean(axis=0, dtype=np.float64)
        width = 0.0
        if kind.metric == EUCLIDEAN:
            distances = np.array([measure_from(point) for point in points[::16]])
            nearest = float(np.median(np.where(distances > 0, distances, np.inf).min(axis=1)))
            # One hash then agrees about half the time on unrelated points, as a SimHash bit does.
            width = 1.5 * nearest if nearest < np.inf else 1.0
        return {
            CENTRE: centre.astype("<f4").tobytes(),
            WIDTH: width,
            HASHES_PER_KEY: min(kind.spec.rows or 0, segment.row_count.bit_length() + 2),
        }

    def _get_points(self, segment: Segment) -> PointColumn:
        pointer, kind = segment.columns["values"].pointer, self._kind
        return PointColumn(pointer, kind.dtype.itemsize, kind.metric, load_centre(segment.metadata))

    def _sort_rows(self, build: SegmentBuild) -> None:
        segment, task_rows = build.segment, _TASK_BLOCKS * BLOCK_ROWS
        segment.metadata.update(self._choose_metadata(segment))
        points, row_count = self._get_points(segment), segment.row_count

        def measure_chunk(start_row: int) -> Floats:
            return measure_distances(points, start_row, min(start_row + task_rows, row_count))

        with closing(map_ordered(measure_chunk, range(0, row_count, task_rows))) as chunks:
            distances = np.concatenate(list(chunks))
        # Ties are broken by row, so the order is the same on every machine.
        keys = np.minimum(distances, 1e38).astype(np.float32).view(np.uint32)
        row_order = np.concatenate(
            [
                get_rows(build_sorted_postings(keys[start : start + _WINDOW_ROWS]))
                + np.uint32(start)
                for start in range(0, row_count, _WINDOW_ROWS)
            ]
        )
        distances, block_starts = distances[row_order], np.arange(0, row_count, BLOCK_ROWS)
        ranges = [ufunc.reduceat(distances, block_starts) for ufunc in (np.minimum, np.maximum)]
        build.replace_array(ROW_ORDER, row_order)
        build.replace_array(DISTANCE_RANGES, np.stack(ranges, axis=1))

    def _hash_groups(self, build: SegmentBuild, start: int, end: int) -> None:
        """Hash the sorted rows `start:end`, which are whole block groups."""
        segment, coefficients = build.segment, self._get_coefficients()
        grid = create_grid(segment.metadata, coefficients)
        panels = coefficients.panels[: -(-(SIGN_PLANES + JL_SIZE + len(grid.shifts)) // PANEL)]
        run_task = partial(hash_rows, self._get_points(segment), panels=panels, grid=grid)
        task_blocks = min(_TASK_COORDINATES // (BLOCK_ROWS * self._kind.dim) + 1, _TASK_BLOCKS)
        task_rows = task_blocks * BLOCK_ROWS
        group_rows = count_group_blocks(segment.row_count) * BLOCK_ROWS
        for group_start in range(start, end, group_rows):
            group_end = min(group_start + group_rows, end)
            rows = segment.columns[ROW_ORDER].to_array(np.uint32, group_start, group_end)
            if rows.max() >= segment.row_count:
                raise CorruptionError(
                    f"an unfinished merge lists row {rows.max()} of {segment.row_count}; "
                    "run `lshdb check`"
                )
            tasks = split_chunks(rows, task_rows)
            with closing(map_ordered(run_task, tasks)) as results:
                signs, jl_sketches, keys = zip(*results, strict=True)
            words = np.hstack(signs)
            build.append_array(
                SIGNS, np.pad(words, ((0, 0), (0, group_rows // 32 - words.shape[1])))
            )
            if self._table_count:
                build.append_array(JL_SKETCHES, np.vstack(jl_sketches))
                build.append_array(_KEYS, np.hstack(keys).reshape(-1))

    def _sort_tables(self, build: SegmentBuild, start_table: int, end_table: int) -> None:
        row_count, keys = build.segment.row_count, build.segment.columns[_KEYS]
        group_rows = count_group_blocks(row_count) * BLOCK_ROWS

        def sort_table(table: int) -> PackedBlocks:
            chunks: list[Keys] = []
            for group_start in range(0, row_count, group_rows):
                count = min(group_rows, row_count - group_start)
                start = group_start * self._table_count + table * count
                chunks.append(keys.to_array(np.uint32, start, start + count))
            return pack_array(build_sorted_postings(np.concatenate(chunks)))

        with closing(map_ordered(sort_table, range(start_table, end_table))) as tables:
            for blocks in tables:
                build.append_blocks(POSTINGS, blocks, POSTING_BYTES)
