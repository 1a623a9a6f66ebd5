"""The columns and metadata of a hashed segment. docs/file-format/vectors.md describes them."""

from typing import Any

import numpy as np

from lshdb.common.arrays import Floats, Words, get_address
from lshdb.common.kernel_abi import POSTING_BYTES
from lshdb.errors import CorruptionError
from lshdb.families.random_projection.coefficients import Coefficients
from lshdb.kernels.random_projection.hashing import JL_SIZE, SIGN_PLANES, HashGrid
from lshdb.kernels.random_projection.mismatch_counts import BLOCK_ROWS
from lshdb.kernels.random_projection.plan import SegmentFields
from lshdb.kernels.vectors.metrics import DOT, EUCLIDEAN, Metric
from lshdb.kernels.vectors.projection import PANEL, project_vectors
from lshdb.storage.postings import get_keys, get_rows, make_postings, read_table
from lshdb.storage.segments import Segment

# The stored names of the columns,
ROW_ORDER, DISTANCE_RANGES, SIGNS = "slots", "shells", "signs"
JL_SKETCHES, POSTINGS = "sketches", "buckets"
# and of the metadata. The bucket width is 0 for SimHash.
CENTRE, WIDTH, HASHES_PER_KEY = "centre", "width", "rows"

_MAX_GROUP_BLOCKS = 32


def count_group_blocks(row_count: int) -> int:
    """Return the distance blocks in a group: about equal, so the last is not mostly padding."""
    block_count = -(-row_count // BLOCK_ROWS)
    return -(-block_count // -(-block_count // _MAX_GROUP_BLOCKS))


def load_centre(metadata: dict[str, Any]) -> Floats:
    return np.frombuffer(metadata[CENTRE], "<f4").astype(np.float64)


def create_grid(metadata: dict[str, Any], coefficients: Coefficients) -> HashGrid:
    table_count = coefficients.table_count
    hash_count = metadata[HASHES_PER_KEY] * table_count
    multipliers = coefficients.multipliers[:hash_count]
    if metadata[WIDTH] or not table_count:
        offsets = coefficients.offsets[:hash_count]
        return HashGrid(table_count, metadata[WIDTH] or 1.0, 1e9, offsets, multipliers)
    # SimHash planes pass through the origin, so each is shifted by the centre's projection.
    centre, origin = load_centre(metadata)[None].astype(np.float32), np.zeros(coefficients.dim)
    panels = coefficients.panels[SIGN_PLANES // PANEL :]
    distances, products = project_vectors(centre, EUCLIDEAN, origin, panels)
    shifts = (products[0, JL_SIZE : JL_SIZE + hash_count] * distances[:1]).astype(np.float32)
    return HashGrid(table_count, 1.0, 0.5, shifts, multipliers)


def validate_segment(segment: Segment, coefficients: Coefficients) -> None:
    """Check the sizes of the columns and the range of the metadata, which kernels do not."""
    row_count, metadata = segment.row_count, segment.metadata
    block_count, group_blocks = -(-row_count // BLOCK_ROWS), count_group_blocks(row_count)
    expected_shapes = {
        ROW_ORDER: (row_count, 4),
        DISTANCE_RANGES: (block_count, 16),
        SIGNS: (-(-block_count // group_blocks) * SIGN_PLANES, group_blocks * BLOCK_ROWS // 8),
    }
    if coefficients.table_count:
        expected_shapes[JL_SKETCHES] = row_count, 4 * JL_SIZE
        expected_shapes[POSTINGS] = coefficients.table_count * row_count, POSTING_BYTES
    for name, expected in expected_shapes.items():
        column = segment.columns.get(name)
        if (actual := column and (column.row_count, column.width)) != expected:
            raise CorruptionError(
                f"column {name!r} of segment {segment.block_id} has (records, bytes each) = "
                f"{actual}, expected {expected}; run `lshdb check`"
            )
    centre, width, hashes_per_key = map(metadata.get, (CENTRE, WIDTH, HASHES_PER_KEY))
    if not (
        isinstance(centre, bytes)
        and len(centre) == 4 * coefficients.dim
        and np.isfinite(np.frombuffer(centre, "<f4")).all()
        and isinstance(width, float)
        and (width == 0 or 1e-50 < width < 1e50)
        and isinstance(hashes_per_key, int)
        and min(1, coefficients.table_count) <= hashes_per_key <= coefficients.max_hashes_per_key
    ):
        raise CorruptionError(
            f"segment {segment.block_id} has an invalid centre, bucket width ({width!r}) or key "
            f"length ({hashes_per_key!r}); run `lshdb check`"
        )


def read_postings(segment: Segment, table: int) -> Words:
    """Return one table of a hashed segment, with rows in place of sorted rows."""
    postings = read_table(segment.columns[POSTINGS], segment.row_count, table)
    row_order = segment.columns[ROW_ORDER].to_array(np.uint32)
    return make_postings(get_keys(postings), row_order.take(get_rows(postings), mode="clip"))


class HashedSegment:
    """The arrays of a hashed segment that a search needs, and their addresses in `fields`."""

    def __init__(self, segment: Segment, coefficients: Coefficients, metric: Metric) -> None:
        validate_segment(segment, coefficients)
        centre, grid = load_centre(segment.metadata), create_grid(segment.metadata, coefficients)
        query_origin = np.zeros_like(centre) if metric == DOT else centre
        self._arrays = {
            "centre": centre,
            "query_origin": query_origin,
            "origin_products": np.einsum("pdl,d->pl", coefficients.panels, query_origin, order="C"),
            "panels": coefficients.panels,
            "float16_panels": coefficients.float16_panels,
            "shifts": grid.shifts,
            "multipliers": grid.multipliers,
        }
        pointers = {name: column.pointer for name, column in segment.columns.items()}
        self.fields = SegmentFields(
            **{name: get_address(array) for name, array in self._arrays.items()},
            signs=pointers[SIGNS],
            row_order=pointers[ROW_ORDER],
            distance_ranges=pointers[DISTANCE_RANGES],
            group_blocks=count_group_blocks(segment.row_count),
            postings=pointers.get(POSTINGS, 0),
            jl_sketches=pointers.get(JL_SKETCHES, 0),
            table_count=grid.table_count,
            hash_count=len(grid.shifts),
            unit=grid.unit,
            limit=grid.limit,
        )
