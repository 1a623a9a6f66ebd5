"""Partitions of vectors into inverted lists, compared by the rows that a query must scan."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lshdb.common.arrays import Ints
from lshdb.families.ivf import kmeans
from lshdb.families.ivf.builder import KMEANS_ITERATIONS
from lshdb.kernels.ivf.quantized_vectors import SOAR_LAMBDA
from tools.benchmarks.harness import print_table
from tools.benchmarks.nearest.curves import RECALLS
from tools.benchmarks.nearest.task import K, Vectors


def compute_squared_distances(left: Vectors, right: Vectors) -> Vectors:
    squares = np.square(left).sum(axis=1)[:, None] + np.square(right).sum(axis=1)
    return np.asarray(squares - 2 * left @ right.T)


def find_nearest(left: Vectors, right: Vectors, count: int) -> Ints:
    """For each row of `left`, the `count` nearest rows of `right`."""
    import faiss

    return np.asarray(faiss.knn(left, right, count)[1])


@dataclass(frozen=True)
class Sample:
    points: Vectors
    queries: Vectors

    @property
    def bits(self) -> int:
        """The bits of a list ID: hashing needs a power of two of lists."""
        return kmeans.choose_list_count(len(self.points)).bit_length() - 1

    @cached_property
    def centroids(self) -> Vectors:
        import faiss

        model = faiss.Kmeans(self.points.shape[1], 1 << self.bits, niter=KMEANS_ITERATIONS)
        model.train(self.points)
        return np.asarray(model.centroids)

    @cached_property
    def list_ids(self) -> Ints:
        return find_nearest(self.points, self.centroids, 1)[:, 0]


def _compute_spectral_bits(points: Vectors, bits: int) -> Vectors:
    """Spectral hashing: the slowest cosine waves along the principal axes of the points' box."""
    centred = points - points.mean(axis=0)
    along = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -bits:]
    along -= along.min(axis=0)
    frequencies = np.pi * np.arange(1, bits + 1)[:, None] / along.max(axis=0)
    modes, axes = np.unravel_index(frequencies.argsort(axis=None)[:bits], frequencies.shape)
    return np.asarray(np.cos(frequencies[modes, axes] * along[:, axes]))


def _assign_soar_lists(sample: Sample) -> Ints:
    """For each point, a near list whose residual is about orthogonal to its primary one."""
    spill_ids = []
    for rows in np.array_split(np.arange(len(sample.points)), 16):
        points, list_ids = sample.points[rows], sample.list_ids[rows]
        first = points - sample.centroids[list_ids]
        first /= np.linalg.norm(first, axis=1, keepdims=True) + 1e-12
        along = (first * points).sum(axis=1, keepdims=True) - first @ sample.centroids.T
        losses = compute_squared_distances(points, sample.centroids) + SOAR_LAMBDA * along**2
        losses[np.arange(len(rows)), list_ids] = np.inf
        spill_ids.append(losses.argmin(axis=1))
    return np.concatenate(spill_ids)


def _generate_partitions(sample: Sample) -> Iterator[tuple[str, Ints, Vectors]]:
    """Yield each partition's name, the lists of each point, and each list's mean."""
    points, centroids = sample.points, sample.centroids
    planes = np.random.default_rng(0).standard_normal((points.shape[1], sample.bits))
    for name, sides in (
        ("random hyperplanes", (points - points.mean(axis=0)) @ planes),
        ("spectral hashing", _compute_spectral_bits(points, sample.bits)),
    ):
        keys = (sides > 0) @ (1 << np.arange(sample.bits))
        _, list_ids, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        sums = np.add.reduceat(points[list_ids.argsort()], sizes.cumsum() - sizes)
        yield name, list_ids[:, None], (sums / sizes[:, None]).astype(np.float32)
    yield "k-means", sample.list_ids[:, None], centroids
    yield "k-means, spilling to the second nearest", find_nearest(points, centroids, 2), centroids
    soar_ids = np.column_stack((sample.list_ids, _assign_soar_lists(sample)))
    yield "k-means, with SOAR spilling", soar_ids, centroids


def compare_partitions(sample: Sample) -> None:
    """Every query scans the same number of lists, nearest first."""
    neighbours, rows = find_nearest(sample.queries, sample.points, K), []
    for name, list_ids, means in _generate_partitions(sample):
        order = compute_squared_distances(sample.queries, means).argsort(axis=1)
        read = (
            np.bincount(list_ids.ravel(), minlength=len(means))[order].cumsum(axis=1).mean(axis=0)
        )
        ranks = order.argsort(axis=1)[np.arange(len(order))[:, None, None], list_ids[neighbours]]
        last_ranks = np.quantile(ranks.min(axis=2), RECALLS, method="higher")
        rows.append([name, *(f"{read[last]:,.0f} in {last + 1}" for last in last_ranks)])
    print_table(["rows scanned, in lists", *(f"recall {recall}" for recall in RECALLS)], rows)
