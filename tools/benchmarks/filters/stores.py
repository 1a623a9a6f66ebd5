"""lshdb and its peers behind one interface, each with its vector and metadata indexes."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lshdb
from tools.benchmarks.filters.workload import K, Predicate, Workload

type Vector = NDArray[np.float32]
type Metas = list[dict[str, Any]]


def _iter_batches(workload: Workload, size: int) -> Iterator[tuple[range, Vector, Metas]]:
    for start in range(0, len(workload), size):
        end = min(start + size, len(workload))
        yield range(start, end), workload.vectors[start:end], workload.make_metas(start, end)


class Store(ABC):
    """The constructor opens the store in a directory. A query also fetches each hit's metadata."""

    #: Settings of `query`, from the fastest to the most accurate.
    efforts: tuple[int, ...] = (0,)

    @abstractmethod
    def __init__(self, path: Path) -> None: ...

    @staticmethod
    @abstractmethod
    def build(path: Path, workload: Workload) -> None: ...

    @abstractmethod
    def query(self, vector: Vector, predicate: Predicate, effort: int) -> list[int]: ...

    @abstractmethod
    def upsert(self, id: int, vector: Vector, meta: dict[str, Any]) -> None: ...

    @abstractmethod
    def count(self, predicate: Predicate) -> int: ...

    @abstractmethod
    def update(self, predicate: Predicate, day: int) -> None: ...

    @abstractmethod
    def delete(self, predicate: Predicate) -> None: ...

    def warm_up(self, workload: Workload) -> None:
        """Fill the caches, as a server's earlier requests would have."""
        for predicate in workload.make_predicates(0.5)[:: len(workload.queries) // 2]:
            self.query(workload.queries[0], predicate, self.efforts[-1])

    def close(self) -> None:  # noqa: B027
        """Close a store that writes files when it is garbage-collected."""


class Lshdb(Store):
    def __init__(self, path: Path) -> None:
        self.index = lshdb.open(path)["chunks"]

    @staticmethod
    def build(path: Path, workload: Workload) -> None:
        metas = (meta for _, _, metas in _iter_batches(workload, 10_000) for meta in metas)
        dim = workload.vectors.shape[1]
        with lshdb.open(path, create=True) as db:
            index = db.create_index("chunks", "cosine", dim=dim, family="learned")
            index.insert_many(range(len(workload)), workload.vectors, metas)

    def query(self, vector: Vector, predicate: Predicate, effort: int) -> list[Any]:
        return [hit.id for hit in self.index.query(vector, K, where=predicate.to_where())]

    def upsert(self, id: int, vector: Vector, meta: dict[str, Any]) -> None:
        self.index.upsert(id, vector, meta)

    def count(self, predicate: Predicate) -> int:
        return self.index.count(predicate.to_where())

    def update(self, predicate: Predicate, day: int) -> None:
        self.index.update_meta_where(predicate.to_where(), {"day": day})

    def delete(self, predicate: Predicate) -> None:
        self.index.delete_where(predicate.to_where())

    def warm_up(self, workload: Workload) -> None:
        """Read every item, because the first access to a block maps it and verifies it."""
        super().warm_up(workload)
        self.index.query(workload.queries[0], recall=1)
        deque(self.index, maxlen=0)


class LanceDb(Store):
    """An IVF_SQ index, a bitmap index on the tenant and B-trees on the other fields."""

    efforts = 4, 10, 20, 40, 80, 160, 320

    def __init__(self, path: Path) -> None:
        import lancedb

        self._table = lancedb.connect(path).open_table("chunks")

    @staticmethod
    def _make_table(ids: range, vectors: Vector, metas: Metas) -> Any:
        import pyarrow

        lists = pyarrow.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
        table = pyarrow.Table.from_pylist(metas).append_column("id", pyarrow.array(ids))
        return table.append_column("vector", lists)

    @staticmethod
    def build(path: Path, workload: Workload) -> None:
        import lancedb
        from lancedb.index import Bitmap, BTree, IvfSq

        [batch] = _iter_batches(workload, len(workload))
        table = lancedb.connect(path).create_table("chunks", LanceDb._make_table(*batch))
        partition_count = round(len(workload) ** 0.5)
        table.create_index("vector", config=IvfSq("cosine", num_partitions=partition_count))
        for field in "id", "tenant", "day", "doc":
            table.create_index(field, config=Bitmap() if field == "tenant" else BTree())

    def query(self, vector: Vector, predicate: Predicate, effort: int) -> list[int]:
        search = self._table.search(vector).distance_type("cosine").limit(K).nprobes(effort)
        search = search.where(predicate.to_sql(), prefilter=True)
        table = search.select(["id", "tenant", "day", "doc", "text", "_distance"]).to_arrow()
        return list(table["id"].to_pylist())

    def upsert(self, id: int, vector: Vector, meta: dict[str, Any]) -> None:
        merge = self._table.merge_insert("id").when_matched_update_all()
        merge.execute(self._make_table(range(id, id + 1), vector[None], [meta]))

    def count(self, predicate: Predicate) -> int:
        return int(self._table.count_rows(predicate.to_sql()))

    def update(self, predicate: Predicate, day: int) -> None:
        self._table.update(predicate.to_sql(), {"day": day})

    def delete(self, predicate: Predicate) -> None:
        self._table.delete(predicate.to_sql())


class Chroma(Store):
    """Its default HNSW index and metadata indexes."""

    def __init__(self, path: Path) -> None:
        import chromadb

        client = chromadb.PersistentClient(path, chromadb.Settings(anonymized_telemetry=False))
        self._collection = client.get_or_create_collection(
            "chunks", embedding_function=None, configuration={"hnsw": {"space": "cosine"}}
        )

    def _write(self, ids: range, vectors: Vector, metas: Metas) -> None:
        texts = [meta.pop("text") for meta in metas]
        self._collection.upsert(list(map(str, ids)), vectors, metas, texts)

    @staticmethod
    def _make_where(predicate: Predicate) -> dict[str, Any]:
        field, low, high = predicate
        if high is None:
            return {field: low}
        return {"$and": [{field: {"$gte": low}}, {field: {"$lt": high}}]}

    @staticmethod
    def build(path: Path, workload: Workload) -> None:
        store = Chroma(path)
        for batch in _iter_batches(workload, 5000):
            store._write(*batch)

    def query(self, vector: Vector, predicate: Predicate, effort: int) -> list[int]:
        result = self._collection.query([vector], n_results=K, where=self._make_where(predicate))
        return list(map(int, result["ids"][0]))

    def upsert(self, id: int, vector: Vector, meta: dict[str, Any]) -> None:
        self._write(range(id, id + 1), vector[None], [meta])

    def _find_ids(self, predicate: Predicate) -> list[str]:
        return list(self._collection.get(where=self._make_where(predicate), include=[])["ids"])

    def count(self, predicate: Predicate) -> int:
        return len(self._find_ids(predicate))

    def update(self, predicate: Predicate, day: int) -> None:
        ids = self._find_ids(predicate)
        self._collection.update(ids, metadatas=[{"day": day}] * len(ids))

    def delete(self, predicate: Predicate) -> None:
        self._collection.delete(where=self._make_where(predicate))


class Zvec(Store):
    """An HNSW index, and inverted indexes on the fields. Writes are not flushed."""

    efforts = 10, 20, 40, 80, 160, 320, 640
    _MAX_RESULTS = 100_000

    def __init__(self, path: Path) -> None:
        import zvec

        self._zvec = zvec
        self._collection = zvec.open(str(path))

    @staticmethod
    def build(path: Path, workload: Workload) -> None:
        import zvec

        types, inverted = zvec.DataType, zvec.InvertIndexParam(enable_range_optimization=True)
        fields = [
            zvec.FieldSchema("tenant", types.STRING, index_param=zvec.InvertIndexParam()),
            zvec.FieldSchema("day", types.INT64, index_param=inverted),
            zvec.FieldSchema("doc", types.INT64, index_param=inverted),
            zvec.FieldSchema("text", types.STRING),
        ]
        hnsw = zvec.HnswIndexParam(zvec.MetricType.COSINE, m=16, ef_construction=100)
        vectors = zvec.VectorSchema("vector", types.VECTOR_FP32, workload.vectors.shape[1], hnsw)
        collection = zvec.create_and_open(
            str(path), zvec.CollectionSchema("chunks", fields, vectors)
        )
        for batch in _iter_batches(workload, 1000):
            collection.insert(
                [
                    zvec.Doc(str(id), vectors={"vector": vector}, fields=meta)
                    for id, vector, meta in zip(*batch, strict=True)
                ]
            )
        collection.optimize()
        collection.close()

    def query(self, vector: Vector, predicate: Predicate, effort: int) -> list[int]:
        query = self._zvec.Query("vector", vector=vector, param=self._zvec.HnswQueryParam(effort))
        return [
            int(doc.id) for doc in self._collection.query(query, topk=K, filter=predicate.to_sql())
        ]

    def upsert(self, id: int, vector: Vector, meta: dict[str, Any]) -> None:
        self._collection.upsert(self._zvec.Doc(str(id), vectors={"vector": vector}, fields=meta))

    def _find_documents(self, predicate: Predicate) -> Any:
        return self._collection.query(
            topk=self._MAX_RESULTS, filter=predicate.to_sql(), output_fields=[]
        )

    def count(self, predicate: Predicate) -> int:
        return len(self._find_documents(predicate))

    def update(self, predicate: Predicate, day: int) -> None:
        documents = self._find_documents(predicate)
        self._collection.update([self._zvec.Doc(doc.id, fields={"day": day}) for doc in documents])

    def delete(self, predicate: Predicate) -> None:
        self._collection.delete_by_filter(predicate.to_sql())

    def close(self) -> None:
        self._collection.close()


PEERS: dict[str, type[Store]] = {"LanceDB": LanceDb, "Chroma": Chroma, "zvec": Zvec}
