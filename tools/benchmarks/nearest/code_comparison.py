"""Codes for the residuals from k-means centroids, compared by accuracy and by speed."""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

from lshdb.common.arrays import Bytes, Keys
from lshdb.kernels.ivf.quantized_vectors import CENTROID_LEVELS, quantize_vectors
from lshdb.kernels.ivf.residual_codes import (
    GROUP_SIZE,
    HEADER_WORDS,
    encode_residuals,
    estimate_group,
    get_dot_terms,
    multiply_digits,
)
from lshdb.kernels.runtime.lanes import minimum, reduce_min, splat
from lshdb.kernels.runtime.memory import get_array_address
from tools.benchmarks.harness import format_seconds, print_table, time_best_of
from tools.benchmarks.nearest.curves import RECALLS
from tools.benchmarks.nearest.partition_comparison import Sample, find_nearest
from tools.benchmarks.nearest.task import K, Vectors

_CANDIDATES = 2000
_SCANNED = 16_384
_PASSES = 200


def _train_product_quantizer(residuals: Vectors, dims_per_table: int) -> Any:
    import faiss

    dims = residuals.shape[1]
    index = faiss.IndexPQFastScan(dims, dims // dims_per_table, 4)
    index.train(residuals)
    return index


def _generate_decodings(residuals: Vectors) -> Iterator[tuple[str, int, Vectors]]:
    """Each code's name, its bits a coordinate, and the residuals that it stands for."""
    deviations = np.sqrt(np.square(residuals).mean(axis=1, keepdims=True)) + 1e-12
    by_bits = {
        1: np.sign(residuals),
        2: np.floor(residuals / deviations).clip(-2, 1) + 0.5,
    }
    for bits, digits in by_bits.items():
        yield "signs" if bits == 1 else "signs and magnitudes", bits, digits
        quantiser = _train_product_quantizer(residuals, 4 // bits)
        codes = quantiser.pq.compute_codes(residuals)
        yield "4-bit product quantisation", bits, quantiser.pq.decode(codes)


def compare_codes(sample: Sample) -> None:
    """Rank each query's nearest points by estimate, and see where the true top 10 come.

    Every code is given its residual's length, and a scale that makes it exact along the residual.
    """
    centres = sample.centroids[sample.list_ids]
    residuals = sample.points - centres
    squares = np.square(residuals).sum(axis=1)
    candidates = find_nearest(sample.queries, sample.points, min(_CANDIDATES, len(residuals)))
    rows = []
    for name, bits, decoded in _generate_decodings(residuals):
        scales = squares / ((decoded * residuals).sum(axis=1) + 1e-12)
        ranks = []
        for query, candidate_rows in zip(sample.queries, candidates, strict=True):
            offsets = query - centres[candidate_rows]
            products = scales[candidate_rows] * np.einsum(
                "ij,ij->i", offsets, decoded[candidate_rows]
            )
            estimates = (
                np.einsum("ij,ij->i", offsets, offsets) + squares[candidate_rows] - 2 * products
            )
            ranks.append((estimates <= estimates[:K, None]).sum(axis=1))
        rows.append([name, bits, *np.quantile(ranks, RECALLS, method="higher")])
    print_table(["scored", "bits a coordinate", *(f"recall {recall}" for recall in RECALLS)], rows)


@numba.njit  # type: ignore[untyped-decorator]
def _find_min_estimate(groups: Keys, point: Bytes) -> float:
    best, size = splat(np.float32(np.inf), GROUP_SIZE), 4 * GROUP_SIZE * groups.shape[1]
    query, start = get_array_address(point), get_array_address(groups)
    factor, addend = get_dot_terms(query)
    for group in range(start, start + size * len(groups), size):
        dots = multiply_digits(group, groups.shape[1] - HEADER_WORDS, query, group + size)
        best = minimum(best, estimate_group(group, dots, factor, addend))
    return float(reduce_min(best))


def compare_speed(sample: Sample) -> None:
    """One thread; the codes stay in cache, and each query scans them by itself."""
    import faiss

    faiss.omp_set_num_threads(1)
    count, dims = (
        min(_SCANNED, len(sample.points) // GROUP_SIZE * GROUP_SIZE),
        sample.points.shape[1],
    )
    points, query, ones = sample.points[:count], sample.queries[:1], np.ones(count)
    padded = np.pad(points, ((0, 0), (0, -dims % 16)))
    origin = quantize_vectors(ones[:1], np.zeros_like(padded), 1.0, dims, CENTROID_LEVELS)
    list_ids = np.zeros((count, 1), np.uint32)
    encoding_seconds, codes = time_best_of(
        3, lambda: encode_residuals(ones, padded, 1.0, dims, origin, list_ids, 0)
    )
    groups = np.ascontiguousarray(codes.reshape(-1, GROUP_SIZE, codes.shape[1]).swapaxes(1, 2))
    point = quantize_vectors(ones[:1], padded, 1.0, dims, 127)
    lshdb_times = [
        encoding_seconds,
        time_best_of(_PASSES, lambda: _find_min_estimate(groups, point))[0],
    ]
    training, index = time_best_of(1, lambda: _train_product_quantizer(points, 2))
    faiss_times = [time_best_of(3, lambda: index.add(points), prepare=index.reset)[0]]
    faiss_times.append(time_best_of(_PASSES, lambda: index.search(query, 1))[0])
    rows = [
        [name, training_time, *(f"{1e9 * seconds / count:,.2f} ns" for seconds in times)]
        for name, training_time, times in (
            ("signs and magnitudes", "none", lshdb_times),
            ("4-bit product quantisation, faiss", format_seconds(training), faiss_times),
        )
    ]
    print_table(["2 bits a coordinate", "training", "encoding a code", "scanning a code"], rows)
