"""Lloyd's k-means on quantized vectors."""

import math
from contextlib import closing
from functools import partial

import numpy as np

from lshdb.common.arrays import Bytes, Keys, split_chunks
from lshdb.common.thread_pool import map_ordered
from lshdb.kernels.ivf.quantized_vectors import (
    CENTROID_LEVELS,
    COORDINATES,
    LIST_MASK,
    MAX_LISTS,
    SQUARED_NORM,
    STEP,
    Centroids,
    accumulate_vectors,
    assign_lists,
    quantize_vectors,
)
from lshdb.kernels.ivf.residual_codes import GROUP_SIZE
from lshdb.kernels.runtime.simd import STRIP_LANES, copy_aligned
from lshdb.kernels.vectors.projection import PANEL

_CHUNK_ROWS = 4096
# This many centroids add little to the fixed cost of a query.
_CHEAP_LIST_COUNT = 512


def choose_list_count(row_count: int) -> int:
    """More lists mean fewer codes to scan, but more centroids, and more half-empty groups."""
    cheap_count = min(row_count // (2 * GROUP_SIZE), _CHEAP_LIST_COUNT)
    max_count = min(max(row_count // (4 * GROUP_SIZE), cheap_count), MAX_LISTS)
    count = min(round(6 * math.sqrt(row_count)), max_count)
    return count // PANEL * PANEL or max(count, min(row_count // 2, 4), 2)


def interleave_centroids(centroids: Bytes, projected_dim: int) -> Centroids:
    padding = (0, -len(centroids) % PANEL)
    fields = centroids[:, :COORDINATES].view(np.float32)
    biased = centroids[:, COORDINATES:] + np.uint8(CENTROID_LEVELS + 1)
    words = np.pad(biased.view(np.uint32)[:, : -(-projected_dim // 4)], (padding, (0, 0)))
    return Centroids(
        copy_aligned(words.reshape(-1, STRIP_LANES, words.shape[1]).swapaxes(1, 2)),
        np.pad(fields[:, STEP // 4], padding),
        np.pad(fields[:, SQUARED_NORM // 4], padding, constant_values=np.inf),
        0.0,
    )


def _compute_means(vectors: Bytes, list_ids: Keys, list_count: int, projected_dim: int) -> Bytes:
    sums = np.zeros((list_count, vectors.shape[1] - COORDINATES), np.float32)
    accumulate_vectors(vectors, list_ids, sums)
    sizes = np.bincount(list_ids, minlength=list_count)
    # An empty list restarts from one of the vectors.
    empty_ids = np.flatnonzero(sizes == 0)
    accumulate_vectors(vectors[-1 - empty_ids % len(vectors)], empty_ids.astype(np.uint32), sums)
    sums /= np.maximum(sizes, 1).astype(np.float32)[:, None]
    return quantize_vectors(np.ones(list_count), sums, 1.0, projected_dim, CENTROID_LEVELS)


def initialize_centroids(vectors: Bytes, list_count: int, projected_dim: int) -> Bytes:
    """`vectors` must be in random order."""
    list_ids = np.arange(list_count, dtype=np.uint32)
    return _compute_means(vectors[:list_count], list_ids, list_count, projected_dim)


def update_centroids(vectors: Bytes, centroids: Bytes, projected_dim: int) -> Bytes:
    """Move each centroid to the mean of the vectors that are nearest to it."""
    chunks = split_chunks(vectors, _CHUNK_ROWS)
    interleaved = interleave_centroids(centroids, projected_dim)
    assign_chunk = partial(assign_lists, centroids=interleaved, centroid_vectors=centroids[:0])
    with closing(map_ordered(assign_chunk, chunks)) as keys:
        list_ids = np.concatenate(list(keys))[:, 0] & np.uint32(LIST_MASK)
    return _compute_means(vectors, list_ids, len(centroids), projected_dim)
