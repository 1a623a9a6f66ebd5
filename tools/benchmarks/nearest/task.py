"""A nearest-neighbour task: stored vectors, queries and the true answers."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tools.benchmarks.harness import load_vectors

K = 10
QUERY_COUNT = 1000
#: "-dot" marks a data set's unnormalised vectors under the dot product.
KINDS = {
    "glove100": "cosine",
    "fashion-mnist": "euclidean",
    "minilm": "cosine",
    "mpnet": "cosine",
    "glove100-dot": "dot",
}

type Vectors = NDArray[np.float32]


@dataclass(frozen=True)
class Task:
    """Under cosine stored vectors have length 1, as faiss needs, so the dot product ranks them."""

    name: str
    kind: str
    stored: Vectors
    queries: Vectors
    k: int = K

    @property
    def dim(self) -> int:
        return int(self.stored.shape[1])

    @cached_property
    def _kth_losses(self) -> NDArray[np.float64]:
        """Shortlisted in float32, and then ranked in float64."""
        half_squares = (
            np.einsum("ij,ij->i", self.stored, self.stored) / 2 * (self.kind == "euclidean")
        )
        size = min(self.k + 20, len(self.stored) - 1)
        shortlists = [
            np.argpartition(half_squares - queries @ self.stored.T, size)[:, :size].copy()
            for queries in np.array_split(self.queries, 20)
        ]
        return np.sort(self._compute_losses(np.concatenate(shortlists)))[:, self.k - 1 : self.k]

    def _compute_losses(self, rows: NDArray[np.integer[Any]]) -> NDArray[np.float64]:
        """Return the distance, or the negated dot product, of each query and each of its rows."""
        losses = np.empty(rows.shape)
        for index, query in enumerate(self.queries.astype(np.float64)):
            items = self.stored[rows[index]]
            is_distance = self.kind == "euclidean"
            losses[index] = (
                np.linalg.norm(items - query, axis=1) if is_distance else -(items @ query)
            )
        return losses

    def compute_recall(self, rows: NDArray[np.integer[Any]]) -> float:
        """Return the share of answers that are as good as the true k-th; -1 is no answer."""
        limits = self._kth_losses + 1e-6 * np.abs(self._kth_losses)
        return float(np.mean((self._compute_losses(rows) <= limits) & (rows >= 0)))

    def with_random_queries(self) -> Task:
        """Return the same items, with queries of Gaussian noise that have the same norms."""
        noise = np.random.default_rng(0).standard_normal(self.queries.shape, np.float32)
        scales = np.linalg.norm(self.queries, axis=1) / np.linalg.norm(noise, axis=1)
        return replace(self, queries=noise * scales[:, None])


def load_task(directory: Path, name: str, limit: int | None, k: int = K) -> Task:
    """The queries are held-out vectors."""
    vectors = load_vectors(directory, name.removesuffix("-dot"), limit)
    if KINDS[name] == "cosine":
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    query_count = min(QUERY_COUNT, len(vectors) // 8)
    held_out = np.random.default_rng(0).choice(len(vectors), query_count, replace=False)
    return Task(name, KINDS[name], np.delete(vectors, held_out, axis=0), vectors[held_out], k)


def load_questions(directory: Path, task: Task) -> Task | None:
    """Return the task with short questions as its queries, if its data set has any."""
    if task.name != "minilm":
        return None
    return replace(task, queries=load_vectors(directory, "minilm-questions"))
