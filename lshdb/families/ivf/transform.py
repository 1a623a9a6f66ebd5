"""The transform of a segment's vectors: a centre, a unit of length and an orthonormal basis.

The basis is rotated at random, so that all coordinates vary alike and one quantization step suits
them. For long vectors it spans only the principal components. Projection lengthens no distance, so
apart from its noise an estimate errs only towards reranking an item.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lshdb.common.arrays import Bytes, Floats, Vectors, split_chunks
from lshdb.common.thread_pool import map_ordered
from lshdb.kernels.ivf.quantized_vectors import VECTOR_LEVELS, orthonormalise_rows, quantize_vectors
from lshdb.kernels.runtime.simd import copy_aligned
from lshdb.kernels.vectors.metrics import DOT, EUCLIDEAN, Metric
from lshdb.kernels.vectors.projection import PANEL, compute_directions, pack_panels, project_vectors

# The stored names of the metadata.
CENTRE, UNIT, PROJECTED_DIM = "centre", "unit", "dims"

# Vectors of up to this many dimensions keep them all, and no basis is shorter.
_MIN_PROJECTED_DIM = 128
_MAX_PROJECTED_DIM = 512
_MAX_BASIS_FLOATS = 1 << 20
_MAX_SAMPLE_ROWS = 4096
# A basis is long enough when it holds this fraction of the squared distance between neighbours.
_KEPT_FRACTION = 0.7
_POWER_ITERATIONS = 2
_CHUNK_ROWS = 132


def get_max_projected_dim(dim: int) -> int:
    return min(dim, max(_MIN_PROJECTED_DIM, min(_MAX_PROJECTED_DIM, _MAX_BASIS_FLOATS // dim)))


def get_sample_size(dim: int) -> int:
    """Return the number of vectors that `VectorTransform.train` should be given."""
    return min(_MAX_SAMPLE_ROWS, 4 * _MAX_BASIS_FLOATS // dim)


@dataclass(frozen=True, eq=False)
class VectorTransform:
    metric: Metric
    centre: Floats
    unit: float
    #: The basis.
    panels: Vectors
    projected_dim: int

    @classmethod
    def train(cls, sample: Vectors, metric: Metric, row_count: int, seed: int) -> VectorTransform:
        """Return the transform for a segment of `row_count` vectors like those of `sample`."""
        dim = sample.shape[1]
        # Quantiles, so that an outlier neither moves the centre nor shrinks the rest to nothing.
        norms, directions = compute_directions(sample[:256], metric, np.zeros(dim))
        points = directions[: len(norms), :dim] * norms[:, None]
        centre = np.sort(points, axis=0)[len(points) // 2].copy()
        distances, directions = compute_directions(sample, metric, centre)
        distances = np.sort(distances[distances > 0])
        # The longest vectors have the greatest dot products, so they must not be clipped.
        percentile = 99 if metric == DOT else 50
        unit = float(distances[len(distances) * percentile // 100]) if len(distances) else 1.0
        generator = np.random.PCG64(seed)
        # Projecting a query must cost much less than scoring every row.
        projected_dim = min(get_max_projected_dim(dim), max(_MIN_PROJECTED_DIM, row_count // 8))
        basis = _orthonormalise(draw_uniform(generator, projected_dim, dim))
        if dim > _MIN_PROJECTED_DIM:
            directions = np.ascontiguousarray(directions[: len(sample), :dim])
            basis = _find_principal_components(directions, basis)
            rotation = draw_uniform(generator, len(basis), len(basis))
            basis = _orthonormalise(_multiply_transposed(rotation, basis.T))
        return cls(metric, centre, unit, pack_panels(_orthonormalise(basis)), len(basis))

    def to_metadata(self) -> dict[str, Any]:
        centre = self.centre.astype("<f8").tobytes()
        return {CENTRE: centre, UNIT: self.unit, PROJECTED_DIM: self.projected_dim}

    @classmethod
    def load(cls, metric: Metric, metadata: dict[str, Any], basis: Vectors) -> VectorTransform:
        centre = np.frombuffer(metadata[CENTRE], "<f8").astype(np.float64)
        projected_dim = metadata[PROJECTED_DIM]
        panels = copy_aligned(basis.reshape(-(-projected_dim // PANEL), len(centre), PANEL))
        return cls(metric, centre, metadata[UNIT], panels, projected_dim)

    def project_vectors(self, vectors: Vectors) -> tuple[Floats, Vectors]:
        return project_vectors(vectors, self.metric, self.centre, self.panels)

    def quantize_projection(
        self, projection: tuple[Floats, Vectors], max_level: int = VECTOR_LEVELS
    ) -> Bytes:
        return quantize_vectors(*projection, self.unit, self.projected_dim, max_level)


def draw_uniform(generator: np.random.PCG64, row_count: int, column_count: int) -> Vectors:
    """Return a matrix of values in [-1, 1)."""
    # Only a bit generator's raw output is the same in every numpy release.
    draws = generator.random_raw(row_count * column_count) >> np.uint64(40)
    return (draws / 2**23 - 1).astype(np.float32).reshape(row_count, column_count)


def _multiply_transposed(left: Vectors, right: Vectors) -> Vectors:
    """Return `left @ right.T`, rounded alike on every machine."""
    origin, panels = np.zeros(left.shape[1]), pack_panels(right)

    def multiply_chunk(rows: Vectors) -> Vectors:
        norms, products = project_vectors(np.ascontiguousarray(rows), EUCLIDEAN, origin, panels)
        return products[: len(rows), : len(right)] * norms.astype(np.float32)[:, None]

    chunks = split_chunks(left, _CHUNK_ROWS)
    return np.concatenate(list(map_ordered(multiply_chunk, chunks)))


def _orthonormalise(rows: Vectors) -> Vectors:
    padded = np.ascontiguousarray(np.pad(rows, ((0, 0), (0, -rows.shape[1] % PANEL))))
    orthonormalise_rows(padded)
    return padded[:, : rows.shape[1]]


def _find_principal_components(directions: Vectors, basis: Vectors) -> Vectors:
    """Rotate `basis` towards the principal components, strongest first, and keep enough of them."""
    # The shift keeps the rows independent even if the sample spans fewer dimensions than they do.
    shift = np.float32(1e-4 * len(directions))
    for _ in range(_POWER_ITERATIONS):
        scores = _multiply_transposed(basis, directions)
        basis = _orthonormalise(_multiply_transposed(scores, directions.T) + shift * basis)
    # Total variance would be the wrong measure: it may all lie between clusters.
    count = min(256, len(directions) // 2)
    queries, items = directions[:count], directions[count:]
    offsets = queries - items[_multiply_transposed(items, queries).argmax(axis=0)]
    # Unlike `sum`, `cumsum` adds in the same order on every CPU.
    squares = np.square(_multiply_transposed(offsets, basis), dtype=np.float64)
    kept = squares.cumsum(axis=0)[-1].cumsum()
    total = np.square(offsets, dtype=np.float64).cumsum()[-1]
    required_dim = int(kept.searchsorted(_KEPT_FRACTION * total)) + 1
    return basis[: max(_MIN_PROJECTED_DIM, -(-required_dim // PANEL) * PANEL)]
