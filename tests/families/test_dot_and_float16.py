"""The kind "dot" and the option dtype="float16", against brute force."""

import numpy as np
import pytest
from scipy import stats

import lshdb
from tests.support.vectors import (
    ALL_KINDS,
    compute_scores,
    compute_top_k_recall,
    create_loaded_index,
    draw_noise,
    force_method,
    get_ids,
    load_source_vectors,
    rank_rows,
)

METHODS = {"simhash": "sketch scan", "learned": "learned buckets"}


def draw_scaled_vectors(count, dim, decades):
    """Return real vectors whose norms are log-normal, with a standard deviation of `decades`."""
    vectors = load_source_vectors(6000, dim)[:count]
    return np.float32(
        (vectors - vectors.mean(axis=0) / 2) * 10 ** (decades * draw_noise(3, count, 1))
    )


@pytest.mark.parametrize("dim", [1, 7, 16, 45])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("dot", "float32"), *((kind, "float16") for kind in ALL_KINDS)]
)
def test_exact_search_equals_brute_force_on_the_stored_values(db, kind, dtype, dim):
    source = draw_noise(dim, 900, dim) * 10 ** draw_noise(1, 900, 1).clip(-2, 3)
    stored, queries = source.astype(dtype), draw_noise(2, 70, dim)
    index = create_loaded_index(db, kind, source, dtype=dtype)
    np.testing.assert_array_equal(index[5].value, np.float32(stored[5]), strict=True)
    batch = index.query_many(queries, 20, recall=1)
    assert batch[:3] == [index.query(query, 20, recall=1) for query in queries[:3]]
    for hits, scores in zip(batch, compute_scores(kind, queries, stored), strict=True):
        best_rows = rank_rows(kind, scores.round(13))[:20]
        assert get_ids(hits) == best_rows.tolist()
        np.testing.assert_allclose([hit.score for hit in hits], scores[best_rows], rtol=1e-12)


@pytest.mark.parametrize("family", METHODS)
@pytest.mark.parametrize(("dim", "decades"), [(64, 0), (64, 0.3), (64, 2), (200, 0.3)])
def test_dot_product_recall_at_any_spread_of_norms(db, family, dim, decades):
    vectors = draw_scaled_vectors(6000, dim, decades)
    stored, held_out = vectors[:5800], vectors[5800:]
    index = create_loaded_index(db, "dot", stored, family=family)
    force_method(index, METHODS[family])
    explanation = index.explain(held_out[0])
    assert (explanation.plan, explanation.guaranteed) == (METHODS[family], family == "simhash")
    assert explanation.reranked < len(stored) / 4
    for queries in held_out, -held_out, 1e6 * draw_noise(0, 200, dim):
        scores = compute_scores("dot", queries, stored)
        for recall in 0.9, 0.99:
            results = index.query_many(queries, recall=recall)
            assert compute_top_k_recall("dot", results, scores) >= recall - 0.02 * (
                family == "learned"
            )
        for hits, query_scores in zip(results, scores, strict=True):
            assert [hit.score for hit in hits] == pytest.approx(
                query_scores[get_ids(hits)], rel=1e-9
            )
    assert db.check() == []


@pytest.mark.parametrize("family", METHODS)
def test_dot_product_on_the_threshold_is_found(db, family):
    stored, queries = draw_scaled_vectors(5000, 64, 0.3), np.float64(draw_noise(0, 400, 64))
    scores = compute_scores("dot", queries, stored)
    fifth_rows = rank_rows("dot", scores)[:, 4]
    queries = np.float32(queries / scores[range(400), fifth_rows][:, None])
    index = create_loaded_index(db, "dot", stored, family=family)
    force_method(index, METHODS[family])
    results = index.query_many(queries, threshold=0.99999)
    assert min(hit.score for hits in results for hit in hits) >= 0.99999
    found_count = sum(row in get_ids(hits) for row, hits in zip(fifth_rows, results, strict=True))
    assert stats.binom.cdf(found_count, 400, 0.9) > 1e-3


@pytest.mark.parametrize("family", METHODS)
def test_dot_product_accepts_zero_vectors_and_negative_thresholds(db, family):
    stored = np.concatenate([np.zeros((1, 64)), np.abs(draw_noise(0, 3000, 64))])
    index = create_loaded_index(db, "dot", stored, family=family)
    force_method(index, METHODS[family])
    assert [hit[:2] for hit in map(tuple, index.query(np.zeros(64), 3))] == [(0, 0), (1, 0), (2, 0)]
    assert get_ids(index.query(-np.ones(64), threshold=-1)) == [0]
    assert len(index.query(-np.ones(64), threshold=-1e9)) == len(stored)


def test_dot_product_index_has_no_tables(db):
    with pytest.raises(lshdb.SpecError, match="leave out rows= and tables="):
        db.create_index("vectors", "dot", dim=4, tables=3)


@pytest.mark.parametrize("family", [None, "learned"])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_float16_index_equals_float32_index_of_the_rounded_values(db, kind, family):
    vectors = load_source_vectors(6000, 200)
    source, queries = vectors[:3000], vectors[3000:3050] + draw_noise(0, 50, 200) / 1000
    half = create_loaded_index(db, kind, source, "half", dtype="float16", family=family)
    full = create_loaded_index(db, kind, np.float16(source), "full", family=family)
    for index in half, full:
        force_method(index, METHODS[family or "simhash"])
        index.insert("copy", np.float16(source[0]))
    assert half.query_many(queries, recall=0.999) == full.query_many(queries, recall=0.999)
    assert half.stats()["bytes"]["values"] < 0.51 * full.stats()["bytes"]["values"]
    threshold = half.query(np.float16(source[0]), 1)[0].score
    pairs = [list(index.pairs(threshold=threshold, recall=1)) for index in (half, full)]
    assert pairs[0] == pairs[1] != []
    assert db.check() == []


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([1, -7e4], r"coordinate 1 is -70000.0, which overflows float16"),
        ([1e-9, 0], "rounds to zero as a float16"),
    ],
)
def test_value_outside_float16_names_its_id_but_is_a_valid_query(db, vector, message):
    index = db.create_index("vectors", "cosine", dim=2, dtype=np.float16)
    with pytest.raises(lshdb.InvalidValueError, match=f"item 'b'.*{message}"):
        index.insert_many(["a", "b"], [[1, 2], vector])
    assert len(index) == 0
    index.insert("a", [65504, 6e-8])
    assert index.query(vector)[0].score == pytest.approx(vector[0] / np.hypot(*vector))


def test_dtype_is_part_of_the_spec(db):
    index = db.create_index("vectors", "euclidean", dim=2)
    assert index.spec.dtype == "float32"
    with pytest.raises(lshdb.Error, match="dtype"):
        db.create_index("vectors", "euclidean", dim=2, dtype="float16", exist_ok=True)
    with pytest.raises(lshdb.SpecError, match="dtype"):
        index.reindex(dtype="float16")
    with pytest.raises(lshdb.SpecError, match="'float32' or 'float16', not 'int8'"):
        db.create_index("other", "euclidean", dim=2, dtype="int8")
