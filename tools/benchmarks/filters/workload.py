"""A multi-tenant store of document chunks, and filters of known selectivity."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tools.benchmarks.harness import load_corpus, load_vectors

K = 10
TENANT_COUNT = 1000
DAY_COUNT = 10_000
CHUNKS_PER_DOCUMENT = 10
_QUERY_COUNT = 200
_CHUNK_CHARACTERS = 500


class Predicate(NamedTuple):
    """`field == low` if `high` is None, and otherwise `low <= field < high`."""

    field: str
    low: Any
    high: int | None = None

    def to_where(self) -> dict[str, Any]:
        bounds = {"$gte": self.low, "$lt": self.high}
        return {self.field: self.low if self.high is None else bounds}

    def to_sql(self) -> str:
        if self.high is None:
            return f"{self.field} = {self.low!r}"
        return f"{self.field} >= {self.low} AND {self.field} < {self.high}"


class Workload:
    """Chunks of one document are adjacent, and share its tenant and its day.

    Beyond the size of the data set, its vectors are repeated with Gaussian noise.
    """

    def __init__(self, data_directory: Path, name: str, item_count: int) -> None:
        rng = np.random.default_rng(0)
        vectors = rng.permutation(load_vectors(data_directory, name))
        self.queries, originals = vectors[:_QUERY_COUNT], vectors[_QUERY_COUNT:]
        self.vectors = originals[np.arange(item_count) % len(originals)]
        copies = self.vectors[len(originals) :]
        copies += 0.5 * originals.std() * rng.standard_normal(copies.shape, np.float32)
        self.vectors /= np.linalg.norm(self.vectors, axis=1, keepdims=True)
        documents = np.arange(item_count) // CHUNKS_PER_DOCUMENT
        tenant_names = np.array([f"tenant-{tenant}" for tenant in range(TENANT_COUNT)])
        self.columns: dict[str, NDArray[Any]] = {
            "tenant": tenant_names[rng.permutation(documents[-1] + 1) % TENANT_COUNT][documents],
            "day": (rng.permutation(documents[-1] + 1) % DAY_COUNT)[documents],
            "doc": documents,
        }
        self._text = " ".join(load_corpus(data_directory, "gcide").values)
        self._text_starts = rng.integers(len(self._text) - _CHUNK_CHARACTERS, size=item_count)

    def __len__(self) -> int:
        return len(self.vectors)

    def make_metas(self, start: int, end: int) -> list[dict[str, Any]]:
        columns = [column[start:end].tolist() for column in self.columns.values()]
        offsets = self._text_starts[start:end].tolist()
        texts = [self._text[offset : offset + _CHUNK_CHARACTERS] for offset in offsets]
        names = [*self.columns, "text"]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, texts, strict=True)]

    def make_predicates(self, selectivity: float) -> list[Predicate]:
        """Return a different predicate for each query, which passes this fraction of the items."""
        if selectivity == 1 / TENANT_COUNT:
            return [Predicate("tenant", f"tenant-{query}") for query in range(_QUERY_COUNT)]
        width = round(selectivity * DAY_COUNT)
        day_count = int(self.columns["day"].max()) + 1
        lows = np.linspace(0, day_count - width, _QUERY_COUNT, dtype=int).tolist()
        return [Predicate("day", low, low + width) for low in lows]

    def find_nearest(self, query: NDArray[np.float32], predicate: Predicate) -> set[int]:
        """Return the ids of the exact top K."""
        field, low, high = predicate
        column = self.columns[field]
        rows = np.flatnonzero(column == low if high is None else (low <= column) & (column < high))
        scores = (self.vectors @ query)[rows] if high else self.vectors[rows] @ query
        return set(rows[np.argsort(-scores)[:K]].tolist())
