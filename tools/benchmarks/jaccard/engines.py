"""lshdb and its MinHash peers behind one interface, each used in its fastest way.

Every library gets the same values, with their positions as ids. Peers are imported only when used.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import lshdb
from tools.benchmarks.harness import Corpus, reset_path
from tools.benchmarks.jaccard.oracle import SHINGLE_LENGTH, THRESHOLD
from tools.benchmarks.jaccard.shingling import SHINGLERS, get_peer_unit

# 16 bands of 6 hashes find a pair at 0.8 with probability 0.992, as lshdb's defaults promise.
BANDS = 16
BAND_SIZE = 6
HASHES = BANDS * BAND_SIZE
SEED = 1


class Engine(ABC):
    """One library's index of a corpus. `reset` comes before each `build`, and is not timed."""

    name: ClassVar[str]
    has_batch_query: ClassVar[bool] = True
    max_queries: ClassVar[int | None] = None

    def __init__(self, corpus: Corpus, scratch: Path) -> None:
        self.corpus = corpus
        self.path = scratch / self.name
        self.unit = get_peer_unit(corpus)
        self.shingle = SHINGLERS[self.unit]
        self.index: Any = None
        self.deleted: set[int] = set()

    @abstractmethod
    def reset(self) -> None:
        """Start again with an empty index."""

    @abstractmethod
    def build(self) -> None:
        """Index the corpus."""

    @abstractmethod
    def query(self, value: Any) -> Any:
        """Return the library's own form of the hits."""

    def query_many(self, values: list[Any]) -> Sequence[Any]:
        return [self.query(value) for value in values]

    def get_row_ids(self, hits: Any) -> Iterable[int]:
        return list(hits)

    def contains_row(self, row: int) -> bool:
        return row < len(self.corpus.values) and row not in self.deleted

    def close(self) -> None:
        self.index = None
        reset_path(self.path.parent, self.path.name)

    def iter_shingle_batches(self, values: list[Any]) -> Iterator[list[list[Any]]]:
        """Yield token lists in chunks, so that shingles are hashed while still in the cache."""
        if self.unit == "tokens":
            yield values
        else:
            for start in range(0, len(values), 512):
                yield list(map(self.shingle, values[start : start + 512]))


class Lshdb(Engine):
    name = "lshdb"

    def __init__(self, corpus: Corpus, scratch: Path, string_ids: bool = False) -> None:
        super().__init__(corpus, scratch)
        self.unit = "words and symbols" if corpus.kind == "text" else "tokens"
        self.ids: list[Any] = corpus.ids if string_ids else list(range(len(corpus.ids)))
        self.database: Any = None

    def reset(self) -> None:
        self.close()
        self.database = lshdb.open(self.path, create=True)
        self.index = self.database.create_index("items", self.corpus.kind)

    def build(self) -> None:
        self.index.insert_many(self.ids, self.corpus.values)

    def query(self, value: Any) -> Any:
        return self.index.query(value)

    def query_many(self, values: list[Any]) -> Sequence[Any]:
        return list(self.index.query_many(values))

    def get_row_ids(self, hits: Any) -> Iterable[int]:
        return [hit.id for hit in hits]

    def close(self) -> None:
        if self.database is not None:
            self.database.close()
            self.database = None
        super().close()


class Gaoya(Engine):
    """Shingles in Rust on every core, and keeps the hits whose estimate reaches `threshold`."""

    name = "gaoya"
    threshold = THRESHOLD

    def reset(self) -> None:
        from gaoya.minhash import MinHashStringIndex

        # The inner index has the parallel calls for tokens, and saves a Python call per query.
        self.index = MinHashStringIndex(
            jaccard_threshold=self.threshold,
            num_bands=BANDS,
            band_size=BAND_SIZE,
            analyzer="char" if self.unit == "characters" else "word",
            lowercase=True,
            ngram_range=(SHINGLE_LENGTH, SHINGLE_LENGTH),
            id_container="smallvec",
        ).minhash_index
        self._ids = list(range(len(self.corpus.ids)))

    def build(self) -> None:
        if self.unit == "tokens":
            self.index.par_bulk_insert_tokens(self._ids, self.corpus.values)
        else:
            self.index.par_bulk_insert_docs(self._ids, self.corpus.values)

    def query(self, value: Any) -> Any:
        return self.index.query_tokens(value) if self.unit == "tokens" else self.index.query(value)

    def query_many(self, values: list[Any]) -> Any:
        if self.unit == "tokens":
            return self.index.par_bulk_query_tokens(values)
        return self.index.par_bulk_query(values)


class Lance(Engine):
    """Writes ids and texts (without syncing them), then builds a MINHASHLSH index."""

    name = "Lance"
    has_batch_query = False
    max_queries = 300
    # A query returns this many best estimates; those under the threshold are dropped afterwards.
    _LIMIT = 1000

    def reset(self) -> None:
        os.environ.setdefault("LANCE_LOG", "error")
        import lance
        import pyarrow

        self.close()
        self._lance, self._arrow = lance, pyarrow

    def build(self) -> None:
        values = self.corpus.values
        texts = list(map(" ".join, values)) if self.unit == "tokens" else values
        table = self._arrow.table({"id": range(len(texts)), "text": texts})
        # In one file, a row's id is its position.
        self.index = self._lance.write_dataset(table, self.path, max_rows_per_file=len(texts))
        tokenizer = {"words": "simple", "characters": "ngram", "tokens": "whitespace"}[self.unit]
        parameters = {
            "num_hashes": HASHES,
            "num_bands": BANDS,
            # The ngram tokenizer's tokens are runs of three characters already.
            "shingle_size": SHINGLE_LENGTH if self.unit == "words" else 1,
            "tokenizer": {
                "base_tokenizer": tokenizer,
                "ascii_folding": False,
                "max_token_length": None,
            },
        }
        self.index.create_scalar_index(
            "text", self._lance.indices.IndexConfig("minhashlsh", parameters)
        )

    def query(self, value: Any) -> Any:
        text = " ".join(value) if self.unit == "tokens" else value
        return self.index.to_table(
            nearest=self._lance.query.MinHashQuery(text, "text"),
            limit=self._LIMIT,
            columns=["_distance"],
            with_row_id=True,
        )

    def get_row_ids(self, hits: Any) -> Iterable[int]:
        return [hit["_rowid"] for hit in hits.to_pylist() if 1 - hit["_distance"] >= THRESHOLD]


class Rensa(Engine):
    """Returns every candidate."""

    name = "rensa"

    def reset(self) -> None:
        from rensa import RMinHash, RMinHashLSH

        self.close()
        self.minhash = RMinHash
        self.index = RMinHashLSH(THRESHOLD, HASHES, BANDS)

    def build(self) -> None:
        start = 0
        for chunk in self.iter_shingle_batches(self.corpus.values):
            matrix = self.minhash.digest_matrix_from_token_sets(chunk, HASHES, SEED)
            self.index.insert_matrix(matrix, start)
            start += len(chunk)

    def make_sketches(self, values: list[Any]) -> list[Any]:
        return [
            sketch
            for chunk in self.iter_shingle_batches(values)
            for sketch in self.minhash.from_token_sets(chunk, HASHES, SEED)
        ]

    def query(self, value: Any) -> Any:
        sketch = self.minhash(HASHES, SEED)
        sketch.update(self.shingle(value))
        return self.index.query(sketch)

    def query_many(self, values: list[Any]) -> Any:
        return self.index.query_all(self.make_sketches(values))


class FastSketch(Engine):
    """Returns every candidate. Its sketch sizes are powers of two, so its bands are of 8 hashes."""

    name = "FastSketchLSH"
    _HASHES = 128

    def reset(self) -> None:
        from FastSketchLSH import LSH, FastSimilaritySketch

        self._sketcher = FastSimilaritySketch(self._HASHES, SEED)
        self.index = LSH(self._HASHES, BANDS)

    def make_sketches(self, values: list[Any]) -> Any:
        return np.concatenate(
            [self._sketcher.batch(chunk) for chunk in self.iter_shingle_batches(values)]
        )

    def build(self) -> None:
        self.index.insert(self.make_sketches(self.corpus.values))

    def query(self, value: Any) -> Any:
        return self.index.query(self._sketcher(self.shingle(value)))

    def query_many(self, values: list[Any]) -> Any:
        return self.index.query(self.make_sketches(values))


class Datasketch(Engine):
    """Returns every candidate. It indexes only the start of a corpus: the whole takes minutes."""

    name = "datasketch"
    has_batch_query = False
    max_queries = 1000

    def __init__(self, corpus: Corpus, scratch: Path) -> None:
        super().__init__(corpus.take_prefix(15_000, size=5e6), scratch)

    def reset(self) -> None:
        from datasketch import MinHash, MinHashLSH

        # Copying an empty sketch is quicker than drawing its permutations again.
        self._empty = MinHash(HASHES, SEED)
        self.index = MinHashLSH(num_perm=HASHES, params=(BANDS, BAND_SIZE))

    def make_sketch(self, value: Any) -> Any:
        tokens = self.shingle(value)
        sketch = self._empty.copy()
        sketch.update_batch(tokens if self.unit == "words" else list(map(str.encode, tokens)))
        return sketch

    def build(self) -> None:
        for row, value in enumerate(self.corpus.values):
            self.index.insert(row, self.make_sketch(value), check_duplication=False)

    def query(self, value: Any) -> Any:
        return self.index.query(self.make_sketch(value))


PEERS: dict[str, type[Engine]] = {
    peer.name.lower(): peer for peer in (Gaoya, Lance, Rensa, FastSketch, Datasketch)
}
