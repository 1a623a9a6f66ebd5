"""LangChain's standard vector store tests, and what they do not cover."""

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from langchain_tests.integration_tests import VectorStoreIntegrationTests

import lshdb
from lshdb.integrations.langchain import LshdbVectorStore


class TestStandardSuite(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, db):
        return LshdbVectorStore(db, self.get_embeddings())


class LiteralEmbeddings(Embeddings):
    """A text is the coordinates of its own embedding."""

    def embed_query(self, text):
        return list(map(float, text.split()))

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


def get_texts(documents):
    return [document.page_content for document in documents]


def test_filters_scores_and_marginal_relevance(path):
    texts, metadatas = ["1 0", "1 0.01", "0.6 0.8", "-1 0"], [{"n": n} for n in range(4)]
    store = LshdbVectorStore.from_texts(texts, LiteralEmbeddings(), metadatas, database=path)
    with store.database:
        retriever = store.as_retriever(search_kwargs={"k": 2, "filter": {"n": {"$gte": 1}}})
        assert get_texts(retriever.invoke("1 0")) == texts[1:3]
        scores = [score for _, score in store.similarity_search_with_relevance_scores("1 0")]
        assert scores == pytest.approx([1, 1, 0.6, 0], abs=1e-3)
        diverse = store.max_marginal_relevance_search("1 0", k=2, fetch_k=3, lambda_mult=0.1)
        assert get_texts(diverse) == ["1 0", "0.6 0.8"]
        store.delete(filter={"n": {"$lt": 3}})
        assert get_texts(store.similarity_search("1 0")) == ["-1 0"]


def test_invalid_calls_raise_and_write_nothing(db):
    store = LshdbVectorStore(db, DeterministicFakeEmbedding(size=4))
    for call in (
        store.delete,
        lambda: store.add_texts(["a"], [{"page_content": "b"}]),
        lambda: store.add_texts(["a", "b"], ids=["1"]),
        lambda: store.add_texts(["a"], [{"tags": {1}}]),
    ):
        with pytest.raises(lshdb.Error):
            call()
    assert list(db) == []
