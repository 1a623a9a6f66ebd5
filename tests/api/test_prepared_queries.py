"""Repeated single queries reuse a prepared search, which must act as the general pipeline does."""

import numpy as np
import pytest

import lshdb

VECTORS = np.random.default_rng(0).standard_normal((700, 9)).astype(np.float32)


@pytest.fixture
def vectors(db):
    index = db.create_index("vectors", "cosine", dim=9)
    index.insert_many(range(len(VECTORS)), VECTORS)
    return index


@pytest.mark.parametrize(
    "invalid", [{"k": True}, {"k": 1.0}, {"k": [1]}, {"recall": True}, {"threshold": True}]
)
def test_argument_that_equals_a_valid_one_is_still_rejected(vectors, invalid):
    valid = dict.fromkeys(invalid, 1)
    vectors.query(VECTORS[0], **valid)
    with pytest.raises(lshdb.InvalidTypeError):
        vectors.query(VECTORS[0], **invalid)


@pytest.mark.parametrize(("coordinate", "cause"), [(np.nan, "NaN"), (np.inf, "inf"), (0, "zero")])
def test_invalid_vector_is_rejected_after_a_valid_one(vectors, coordinate, cause):
    vectors.query(VECTORS[0])
    with pytest.raises(lshdb.InvalidValueError, match=cause):
        vectors.query(np.full(9, coordinate, np.float32))


@pytest.mark.parametrize("match_count", [0, 255, 256, 257, 700])
def test_strided_query_finds_all_matches_around_the_initial_heap_size(vectors, match_count):
    query = np.repeat(VECTORS[0] + 1, 2)[::2]
    items = VECTORS.astype(float)
    scores = items @ query / np.linalg.norm(items, axis=1) / np.linalg.norm(query.astype(float))
    bounds = np.concatenate(([1], np.sort(scores)[::-1], [-1]))
    hits = vectors.query(query, threshold=bounds[match_count : match_count + 2].mean(), recall=1)
    assert [hit.id for hit in hits] == np.argsort(-scores)[:match_count].tolist()


def test_each_query_sees_the_latest_write(db, vectors):
    assert vectors.query(VECTORS[0], 1)[0].id == 0
    with db.transaction():
        vectors.delete(0)
        assert vectors.query(VECTORS[0], 1)[0].id != 0
        vectors.insert("copy", VECTORS[0])
        assert vectors.query(VECTORS[0], 1)[0].id == "copy"
    assert vectors.query(VECTORS[0], 1)[0].id == "copy"


@pytest.mark.parametrize("token", [1.5, None, ["nested"], 2**64, "\ud800", object()])
def test_invalid_token_is_rejected_after_a_valid_set(db, token):
    index = db.create_index("sets", "set")
    index.insert("a", {"first token", 2})
    assert [(hit.id, hit.score) for hit in index.query([2, "first token", 2])] == [("a", 1)]
    with pytest.raises(lshdb.Error, match="token"):
        index.query(["first token", token])
