"""Brute force, planted neighbours and forced plans for the tests of vector search."""

import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

from lshdb.common.cost_model import Costs

KINDS = ["cosine", "euclidean"]
ALL_KINDS = [*KINDS, "dot"]

# Costs under which every other method looks more costly to the planner.
_SLOW_SCAN = {"reranked": 3e4, "products": 30, "passes": 0, "fetched_bytes": 0}
_COSTS_BY_METHOD = {
    "sketch scan": _SLOW_SCAN | {"buckets": 1e15},
    "tables": _SLOW_SCAN | {"sketch_bits": 1e6, "buckets": 1e4},
    "learned buckets": {"passes": 1e15},
    "scan": {"sketch_bits": 1e15, "buckets": 1e15},
}


def draw_noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compute_scores(kind, queries, stored):
    if kind == "dot":
        return np.float64(queries) @ np.float64(stored).T
    distances = cdist(np.float64(queries), np.float64(stored), kind)
    return 1 - distances if kind == "cosine" else distances


def rank_rows(kind, scores):
    """Return the rows best first, with ties in row order."""
    return np.argsort(scores if kind == "euclidean" else -scores, axis=-1, kind="stable")


def get_ids(hits):
    return [hit.id for hit in hits]


def compute_top_k_recall(kind, results, scores, k=10):
    """Return the share of `k` hits per query that are as good as the true k-th. Ids are rows."""
    gains = -scores if kind == "euclidean" else scores
    kth = np.partition(gains, -k)[:, -k]
    match_counts = [
        np.sum(query_gains[get_ids(hits)] >= min_gain - 1e-12 * abs(min_gain))
        for hits, query_gains, min_gain in zip(results, gains, kth, strict=True)
    ]
    return np.mean(match_counts) / k


def plant_neighbours(kind, points, score, seed=1):
    """For each point, another in a random direction that has this score with it."""
    points = np.float64(points)
    steps = np.float64(draw_noise(seed, *points.shape))
    if kind == "cosine":
        points = points / np.linalg.norm(points, axis=1, keepdims=True)
        steps -= points * np.sum(points * steps, axis=1, keepdims=True)
    steps /= np.linalg.norm(steps, axis=1, keepdims=True)
    if kind == "cosine":
        return np.float32(score * points + np.sqrt(1 - score**2) * steps)
    return np.float32(points + score * steps)


@cache
def load_source_vectors(count, dim=64):
    """Real data that is on every machine: byte pairs counted in passages of Python's library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = np.frombuffer(b"".join(map(Path.read_bytes, files)), np.uint8)
    passages = source[: count * 300].reshape(count, 300).astype(np.int64)
    pairs = (passages[:, :-1] * 131 + passages[:, 1:]) % dim + dim * np.arange(count)[:, None]
    vectors = np.sqrt(np.bincount(pairs.ravel(), minlength=count * dim)).reshape(count, dim)
    return np.random.default_rng(0).permutation(np.float32(vectors))


def create_loaded_index(db, kind, vectors, name="vectors", metas=None, **options):
    index = db.create_index(name, kind, dim=vectors.shape[1], **options)
    index.insert_many(range(len(vectors)), vectors, metas)
    return index


def force_method(index, method):
    """Make the planner prefer one method, so that a small index can test it."""
    state = index._read(lambda state: state)
    state.cache_entries.clear()  # Its searchers hold plans for the previous costs.
    algorithm = state.definition.algorithm
    algorithm.costs = Costs(type(algorithm).costs | _COSTS_BY_METHOD[method])
