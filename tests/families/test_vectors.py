"""The kinds "cosine" and "euclidean": their input, their exact scores and their plans."""

import math
from operator import methodcaller

import numpy as np
import pytest
import scipy.sparse

import lshdb
from lshdb.families.random_projection import planner
from lshdb.kernels.random_projection.plan import SketchPlan
from tests.support.vectors import (
    KINDS,
    compute_scores,
    compute_top_k_recall,
    create_loaded_index,
    draw_noise,
    force_method,
    get_ids,
    load_source_vectors,
    plant_neighbours,
    rank_rows,
)

each_kind = pytest.mark.parametrize("kind", KINDS)

DTYPES = ["f2", "f8", "g", "i1", "u2", "i8", ">f4", ">i4", "O"]
FORMS = {
    **{dtype: methodcaller("astype", dtype) for dtype in DTYPES},
    "Fortran order": np.asfortranarray,
    "strided": lambda a: np.repeat(np.repeat(a, 2, axis=0), 3, axis=1)[::2, ::3],
    "backwards": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "unaligned": lambda a: np.ndarray(a.shape, a.dtype, bytearray(b"." + a.tobytes()), 1),
    "lists": np.ndarray.tolist,
    "tuples": lambda a: tuple(map(tuple, a)),
    "generator": lambda a: (row for row in a),
    "sparse": scipy.sparse.csr_matrix,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_dtype_and_layout_equals_contiguous_float32(db, form):
    clean = np.float32(np.random.default_rng(0).integers(1, 100, (300, 7)))
    expected = create_loaded_index(db, "cosine", clean, "clean").query_many(clean[:20])
    index = db.create_index("other", "cosine", dim=7)
    index.insert_many(np.arange(300, dtype=np.int16), FORMS[form](clean))
    assert index.query_many(FORMS[form](clean[:20])) == expected
    assert index.query(next(iter(FORMS[form](clean)))) == expected[0]
    np.testing.assert_array_equal([item.value for item in index.items()], clean, strict=True)


def test_stored_vector_shares_no_memory_with_the_caller(db):
    vectors = draw_noise(0, 400, 5)
    index = create_loaded_index(db, "cosine", vectors)
    index.insert("one", vectors[0])
    expected = vectors[0].copy()
    vectors[:] = 1
    index[0].value[:] = 2
    np.testing.assert_array_equal([index[0].value, index["one"].value], [expected, expected])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1, math.nan, 3], "coordinate 1 is NaN"),
        ([1, 2, -math.inf], "coordinate 2 is infinite"),
        ([1e39, 2, 3], "coordinate 0 is infinite as a float32"),
        ([0, 0, -0.0], "zero vector"),
        ([1, 2], "3 dimensions, but this one has 2"),
        ([], "3 dimensions, but this one has 0"),
        ([[1, 2, 3], [4, 5, 6]], r"the shape \(2, 3\)"),
        ([1, [2, 3], 4], "sequence of 3 floats"),
        ([1, None, 3], "sequence of 3 floats"),
        (["1", "2", "3"], "sequence of 3 floats"),
        ([1j, 2, 3], "complex"),
        ("abc", "not str"),
        (None, "not NoneType"),
    ],
)
def test_a_bad_vector_names_its_item_and_nothing_is_written(db, bad, message):
    index = db.create_index("vectors", "cosine", dim=3)
    good = draw_noise(0, 600, 3).tolist()
    with pytest.raises(ValueError, match=f"item 'id500'.*{message}") as raised:
        index.insert_many([f"id{n}" for n in range(601)], [*good[:500], bad, *good[500:]])
    assert isinstance(raised.value, lshdb.Error)
    with pytest.raises(lshdb.Error, match=f"item 'alone'.*{message}"):
        index.insert("alone", bad)
    with pytest.raises(lshdb.Error, match=f"query 2: .*{message}"):
        index.query_many([*good[:2], bad])
    assert len(index) == 0


def test_thresholds_are_inclusive_and_zero_is_a_point(db):
    points = create_loaded_index(db, "euclidean", np.array([[0, 0], [3, 4], [6, 8], [0, 0]]))
    assert [(h.id, h.score) for h in points.query([0, 0], threshold=5)] == [(0, 0), (3, 0), (1, 5)]
    assert get_ids(points.query([0, 0], threshold=0)) == [0, 3]
    lines = create_loaded_index(db, "cosine", np.array([[3, 4], [-1, 0], [0, 2], [7, 0]]), "lines")
    assert [hit.score for hit in lines.query([5, 0], threshold=-1)] == [1, 0.6, 0, -1]
    assert get_ids(lines.query([5, 0], threshold=0.6)) == [3, 0]


@each_kind
@pytest.mark.parametrize("dim", [1, 2, 15, 16, 33, 300])
def test_a_recall_of_one_is_brute_force(db, kind, dim):
    stored, queries = draw_noise(dim, 1500, dim), draw_noise(0, 70, dim)
    index = create_loaded_index(db, kind, stored)
    deleted = np.random.default_rng(0).random(1500) < np.linspace(-0.5, 1.2, 1500) ** 3
    index.delete_many(np.flatnonzero(deleted))
    live = np.flatnonzero(~deleted)
    scores = compute_scores(kind, queries, stored[live])
    batch = index.query_many(queries, 25, recall=1)
    assert batch[:3] == [index.query(query, 25, recall=1) for query in queries[:3]]
    for hits, own in zip(batch, scores, strict=True):
        best = rank_rows(kind, own.round(14))[:25]
        assert (get_ids(hits), hits.recall) == (live[best].tolist(), 1)
        np.testing.assert_allclose([hit.score for hit in hits], own[best], rtol=1e-12, atol=1e-14)


@each_kind
@pytest.mark.parametrize("method", ["scan", "sketch scan", "tables"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-38, 0), (1e-19, 0), (1e37, 0), (1, 1e5)])
def test_search_works_at_any_scale_and_far_from_the_origin(db, kind, method, scale, offset):
    points = draw_noise(0, 7000, 64)
    stored = np.float32(points * np.float64(scale) + offset)
    queries = np.float32((points[:40] + 0.03 * draw_noise(1, 40, 64)) * np.float64(scale) + offset)
    index = create_loaded_index(db, kind, stored[:5000])
    index.insert_many(range(5000, 7000), stored[5000:])
    force_method(index, method)
    results = index.query_many(queries, 1, recall=0.9999)
    assert [get_ids(hits) for hits in results] == [[row] for row in range(40)]
    expected = compute_scores(kind, queries, stored[:40]).diagonal()
    np.testing.assert_allclose([hits[0].score for hits in results], expected, rtol=1e-12)
    if kind == "euclidean" and method != "scan":
        explained = index.explain(queries[0], threshold=1.01 * expected[0], recall=0.9999)
        assert (explained.plan, get_ids(explained.hits)) == (method, [0])
        assert explained.reranked < 60


@each_kind
@pytest.mark.parametrize("method", ["scan", "sketch scan", "tables"])
def test_every_copy_comes_back_in_insertion_order(db, kind, method):
    stored = draw_noise(0, 12_000, 16)
    stored[1::4] = stored[1]
    index = create_loaded_index(db, kind, stored)
    force_method(index, method)
    equal = 1 if kind == "cosine" else 0
    assert get_ids(index.query(stored[1], threshold=equal)) == list(range(1, 12_000, 4))
    assert get_ids(index.query(stored[1], 5)) == [1, 5, 9, 13, 17]
    results = index.query_many(stored[:12], threshold=equal)
    assert list(map(len, results)) == [1, 3000, 1, 1] * 3


@each_kind
def test_an_index_of_one_repeated_point_is_searchable(db, kind):
    index = create_loaded_index(db, kind, np.ones((8000, 16)))
    force_method(index, "sketch scan")
    for query in np.ones(16), np.arange(16):
        assert get_ids(index.query(query, 3)) == [0, 1, 2]
    assert db.check() == []


@each_kind
def test_there_is_no_hidden_k_and_no_padding(db, kind):
    stored = draw_noise(0, 9000, 8)
    index = create_loaded_index(db, kind, stored)
    everything = rank_rows(kind, compute_scores(kind, stored[:1], stored)[0]).tolist()
    assert (
        get_ids(index.query(stored[0], threshold=-1 if kind == "cosine" else math.inf))
        == everything
    )
    assert get_ids(index.query(stored[0], 10**12)) == everything
    assert db.create_index("empty", kind, dim=8).query_many(stored[:9]) == [[]] * 9


def test_a_selective_filter_is_searched_directly(db):
    stored, queries = load_source_vectors(12_000)[100:], load_source_vectors(12_000)[:100]
    metas = [{"rare": row in (77, 9000), "half": row % 2} for row in range(len(stored))]
    index = create_loaded_index(db, "cosine", stored, metas=metas)
    rare = index.explain(queries[0], 5, where={"rare": True})
    assert (rare.plan, rare.reranked, rare.recall) == ("scan", 2, 1)
    assert sorted(get_ids(rare.hits)) == [77, 9000]

    force_method(index, "sketch scan")
    scores = compute_scores("cosine", queries, stored)
    scores[:, 1::2] = -2
    results = index.query_many(queries, where={"half": 0})
    assert {hit.meta["half"] for hits in results for hit in hits} == {0}
    assert compute_top_k_recall("cosine", results, scores) >= 0.9


@each_kind
def test_the_plan_follows_the_query(db, kind):
    stored = draw_noise(0, 40_000, 48)
    index = create_loaded_index(db, kind, stored)
    near, far = (0.995, 0.6) if kind == "cosine" else (0.5, 6.0)
    parameters_by_plan = {
        "tables": {"threshold": near},
        "sketch scan": {"threshold": far},
        "scan": {"recall": 1},
    }
    for plan, parameters in parameters_by_plan.items():
        explained = index.explain(stored[5], **parameters)
        assert (explained.plan, explained.hits[0].id, explained.guaranteed) == (plan, 5, True)
        assert explained.recall == (1 if plan == "scan" else 0.9)
        assert (explained.reranked == 40_000) == (plan == "scan")


def test_a_batch_is_scanned_for_many_costly_queries_but_not_for_a_few(db, monkeypatch):
    stored = draw_noise(0, 20_000, 48)
    stored[:2000] = stored[0]
    index = create_loaded_index(db, "cosine", stored)
    force_method(index, "sketch scan")
    monkeypatch.setattr(
        planner, "SketchPlan", lambda planes, bounds, _: SketchPlan(planes, bounds, 400)
    )
    for rows, recall in ([*range(3000, 3039), 0] * 4, 0.9), ([0] * 60, 1):
        results = index.query_many(stored[rows], threshold=0.99)
        assert get_ids(results[-1]) == list(range(2000))
        assert {hits.recall for hits in results} == {recall}
    assert index.explain(stored[0], threshold=0.99).plan == "scan"


@each_kind
def test_an_index_stays_tuned_while_it_grows_and_drifts(db, kind):
    stored = load_source_vectors(12_000) * np.linspace(1, 3, 12_000, dtype=np.float32)[:, None]
    index = db.create_index("vectors", kind, dim=64)
    size = 0
    for stop in 1, 12, 120, 1200, 4000, 12_000:
        with db.transaction():
            for first in range(size, stop, 150):
                last = min(first + 150, stop)
                index.insert_many(range(first, last), stored[first:last])
        size, k = stop, min(stop, 10)
        queries = stored[np.arange(50) * size // 50] + 0.2 * draw_noise(size, 50, 64)
        explained = [index.explain(query) for query in queries]
        scores = compute_scores(kind, queries, stored[:size])
        assert compute_top_k_recall(kind, [each.hits for each in explained], scores, k) >= 0.9
    assert np.median([each.reranked for each in explained]) < size / 3
    assert db.check() == []


def test_projections_are_not_shifted_between_distant_segments(db):
    """The second segment's extent is below the rounding error of the first's projections."""
    wide, tiny_cluster = 1e4 * draw_noise(0, 9000, 32), 1e-3 * draw_noise(1, 4000, 32)
    index = create_loaded_index(db, "euclidean", wide + 1e5)
    index.insert_many(range(9000, 13_000), tiny_cluster)
    assert len(index.stats()["segments"]) == 2
    for method in "sketch scan", "tables":
        force_method(index, method)
        queries = plant_neighbours("euclidean", tiny_cluster[:100], 1e-4)
        results = index.query_many(queries, threshold=1.001e-4, recall=0.9999)
        assert [get_ids(hits) for hits in results] == [[row] for row in range(9000, 9100)]


def test_arrays_equal_hits(db):
    stored = draw_noise(0, 500, 6)
    index = create_loaded_index(db, "euclidean", stored)
    arrays, results = (index.query_many(stored[:40], 3, arrays=flag) for flag in (True, False))
    assert arrays.ids.reshape(-1, 3).tolist() == [get_ids(hits) for hits in results]
    assert arrays.scores.tolist() == [hit.score for hits in results for hit in hits]


@lshdb.register_family
class Hyperplanes(lshdb.Family):
    name = "test-hyperplanes"
    kinds = ("cosine",)

    @classmethod
    def draw(cls, spec):
        return {"planes": draw_noise(spec.seed, spec.dim, spec.rows * spec.tables).tolist()}

    @classmethod
    def collision_probability(cls, spec, score):
        return 1 - math.acos(score) / math.pi

    def keys(self, values):
        signs = (values @ self.parameters["planes"] > 0).reshape(len(values), self.tables, -1)
        return signs @ np.random.default_rng(0).integers(2**32, size=self.rows) % 2**32


def test_registered_family_searches_vectors(db):
    stored = draw_noise(0, 3000, 32)
    index = create_loaded_index(
        db, "cosine", stored, family=Hyperplanes.name, threshold=0.97, recall=0.95
    )
    index.insert("new", stored[0])
    explained = index.explain(stored[0])
    assert (explained.plan, get_ids(explained.hits)) == ("tables", [0, "new"])
    assert explained.reranked < 600
    results = index.query_many(plant_neighbours("cosine", stored[:1000], 0.97001))
    assert np.mean([row in get_ids(hits) for row, hits in enumerate(results)]) > 0.93
    assert index.explain(stored[0], threshold=0.2).plan == "scan"
    assert db.check() == []
