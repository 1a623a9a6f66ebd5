"""A LangChain `VectorStore` on an lshdb vector index. It needs the extra `langchain`."""

import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

import lshdb
from lshdb.common.results import Where
from lshdb.errors import InvalidValueError, make_missing_extra_error

try:
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import VectorStore
    from langchain_core.vectorstores.utils import maximal_marginal_relevance
except ModuleNotFoundError as error:
    raise make_missing_extra_error("lshdb.integrations.langchain", "langchain-core") from error

__all__ = ["LshdbVectorStore"]


class LshdbVectorStore(VectorStore):
    """Stores each document as an item: its embedding is the value, and its text is metadata.

    `database` is an open `Database`, or the path of one, which is created if it is missing. The
    index is created by the first write, with `kind`, `index_options` and the embeddings' dimension.
    A document's text is stored under the metadata key `text_key`. Every `filter` argument is a
    `where=` filter.
    """

    def __init__(
        self,
        database: lshdb.Database | str | os.PathLike[str],
        embedding: Embeddings,
        *,
        index_name: str = "langchain",
        kind: str = "cosine",
        text_key: str = "page_content",
        **index_options: Any,
    ) -> None:
        if not isinstance(database, lshdb.Database):
            database = lshdb.open(database, create=True)
        self.database = database
        self.index_name = index_name
        self._embedding = embedding
        self._kind = kind
        self._text_key = text_key
        self._index_options = index_options

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Return a store with these texts. `kwargs` go to the constructor, and need `database`."""
        store = cls(embedding=embedding, **kwargs)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    def _find_index(self) -> lshdb.Index | None:
        try:
            return self.database[self.index_name]
        except lshdb.NotFoundError:
            return None

    def _make_document(self, item: lshdb.Item | lshdb.Hit) -> Document:
        metadata = dict(item.meta or {})
        text = metadata.pop(self._text_key, "")
        return Document(id=str(item.id), page_content=text, metadata=metadata)

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """Embed and upsert texts in one transaction. A text without an id gets a random UUID."""
        texts = list(texts)
        for name, column in ("metadatas", metadatas), ("ids", ids):
            if column and len(column) != len(texts):
                raise InvalidValueError(f"{name} has {len(column)} elements for {len(texts)} texts")
        if not texts:
            return []
        item_ids = [str(uuid.uuid4()) if id is None else id for id in ids or [None] * len(texts)]
        metadatas = metadatas or [{}] * len(texts)
        metas = []
        for id, text, metadata in zip(item_ids, texts, metadatas, strict=True):
            if self._text_key in metadata:
                raise InvalidValueError(
                    f"the metadata of {id!r} has the key {self._text_key!r}, which stores the "
                    "text; choose another text_key",
                    id=id,
                )
            metas.append({**metadata, self._text_key: text})
        vectors = self._embedding.embed_documents(texts)
        with self.database.transaction():
            if (index := self._find_index()) is None:
                index = self.database.create_index(
                    self.index_name, self._kind, dim=len(vectors[0]), **self._index_options
                )
            index.upsert_many(item_ids, vectors, metas)
        return item_ids

    def delete(
        self, ids: list[str] | None = None, *, filter: Where = None, **kwargs: Any
    ) -> bool | None:
        """Delete the documents with these `ids`, or those that pass `filter`."""
        if (ids is None) == (filter is None):
            raise InvalidValueError("delete needs exactly one of ids and filter")
        if (index := self._find_index()) is not None:
            index.delete_many(ids or ()) if filter is None else index.delete_where(filter)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        index = self._find_index()
        items = [] if index is None else index.get_many(ids)
        return [self._make_document(item) for item in items if item is not None]

    def _query(
        self, embedding: list[float], k: int, filter: Where = None, **options: Any
    ) -> list[lshdb.Hit]:
        index = self._find_index()
        return [] if index is None else index.query(embedding, k, where=filter, **options)

    def similarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        """`kwargs` are `filter`, and `threshold` and `recall` of `Index.query`."""
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, **kwargs)

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[Document]:
        return list(map(self._make_document, self._query(embedding, k, **kwargs)))

    def similarity_search_with_score(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        """The score is the index's own: a similarity, or a distance for "euclidean"."""
        hits = self._query(self._embedding.embed_query(query), k, **kwargs)
        return [(self._make_document(hit), hit.score) for hit in hits]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        index = self._find_index()
        is_distance = index is not None and index.spec.is_distance
        to_similarity = self._euclidean_relevance_score_fn if is_distance else float
        return lambda score: min(1.0, max(0.0, to_similarity(score)))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        embedding = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(
            embedding, k, fetch_k, lambda_mult, **kwargs
        )

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        **kwargs: Any,
    ) -> list[Document]:
        hits = self._query(embedding, fetch_k, with_values=True, **kwargs)
        vectors = [hit.value for hit in hits]
        selected_indices = maximal_marginal_relevance(np.array(embedding), vectors, lambda_mult, k)
        return [self._make_document(hits[hit_index]) for hit_index in selected_indices]
