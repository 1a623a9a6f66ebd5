"""The probabilities that vector search rests on, measured against their formulas."""

import math

import numpy as np
import pytest
from scipy import stats

import lshdb
from lshdb.families.collision_probability import get_collision_function
from lshdb.families.random_projection.probabilities import compute_cosine_bounds, compute_jl_factor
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
)

each_kind = pytest.mark.parametrize("kind", KINDS)
# Each method, and the scores at which it can miss a match.
each_method = pytest.mark.parametrize(
    ("method", "cosine", "distance"), [("tables", 0.93, 3.0), ("sketch scan", 0.6, 6.0)]
)
RECALLS = (0.5, 0.9, 0.99, 1)


def read_stored_hashes(index):
    """The width, and by row the keys [row, table] and JL sketches, of an index's one segment."""

    def read_segment(state):
        [segment] = state.reader.segments
        rows = segment.columns["slots"].to_array(np.uint32)
        postings = segment.columns["buckets"].to_array(np.uint64).reshape(-1, segment.row_count)
        keys = np.empty(postings.shape, np.uint64)
        np.put_along_axis(keys, rows[postings.astype(np.uint32)], postings >> np.uint64(32), axis=1)
        sketches = segment.columns["sketches"].to_array(np.float32).reshape(segment.row_count, -1)
        return segment.metadata["width"], keys.T, sketches[np.argsort(rows)]

    return index._read(read_segment)


def is_plausible(found, trials, probability):
    """False if so few successes would come less than once in 10,000 runs."""
    return stats.binom.cdf(found, trials, probability) > 1e-4


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("kind", "score"),
    [*(("cosine", s) for s in (-0.5, 0.3, 0.9)), *(("euclidean", s) for s in (2.0, 10.0, 40.0))],
)
def test_collision_rate_matches_the_formula(db, kind, score, rows):
    points = draw_noise(0, 1500, 128)
    pairs = np.concatenate([points, plant_neighbours(kind, points, score)])
    index = create_loaded_index(db, kind, pairs, rows=rows, tables=64)
    width, keys, _ = read_stored_hashes(index)
    single = get_collision_function(index.spec)(score / (width or 1))
    assert np.mean(keys[:1500] == keys[1500:]) == pytest.approx(single**rows, abs=0.015)


def test_jl_sketch_distances_are_chi_squared(db):
    points = draw_noise(0, 500, 400) + 1000
    pairs = np.concatenate([points, plant_neighbours("euclidean", points, 3.0)])
    squares = []
    for seed in range(8):
        width, _, sketches = read_stored_hashes(
            create_loaded_index(db, "euclidean", pairs, str(seed), seed=seed)
        )
        squares += list(np.sum(((sketches[:500] - sketches[500:]) * width / 3) ** 2, axis=1))
    assert np.mean(squares) == pytest.approx(16, rel=0.03)
    for miss in 0.5, 0.1, 0.01:
        assert compute_jl_factor(16, miss) == pytest.approx(stats.chi2.isf(miss, 16))
        assert np.mean(np.array(squares) > compute_jl_factor(16, miss)) == pytest.approx(
            miss, rel=0.4
        )
    for error in 0.5, 0.9:
        bound = 2 * math.exp(-16 * (error**2 / 4 - error**3 / 6))
        assert np.mean(np.abs(np.array(squares) / 16 - 1) > error) <= bound


@pytest.mark.parametrize("read", [96, 240])
def test_cosine_bound_fails_with_the_stated_probability(read):
    own, other = draw_noise(0, 2, 5000, 512)
    own = np.sort(np.abs(own))[:, -read:]
    for angle in 0.3, 0.7, 1.2, 1.6, 2.2:
        counts = np.sum(math.cos(angle) * own + math.sin(angle) * other[:, :read] < 0, axis=1)
        for miss in 0.5, 0.1, 0.01:
            failed = np.sum(compute_cosine_bounds(512, read, miss)[counts] < math.cos(angle))
            assert is_plausible(5000 - failed, 5000, 1 - miss)
            assert angle < 1 or failed > 5000 * miss / 4, "the bound is needlessly loose"


@pytest.fixture(scope="module", params=KINDS)
def random_points(request, tmp_path_factory):
    """In two segments, so that the second reuses the first's projections."""
    points = draw_noise(0, 14_000, 64)
    with lshdb.open(tmp_path_factory.mktemp("points") / "points.lsh", create=True) as db:
        index = create_loaded_index(db, request.param, points[:10_000])
        index.insert_many(range(10_000, 14_000), points[10_000:])
        assert len(index.stats()["segments"]) == 2
        yield request.param, index, points


@each_method
def test_a_planted_neighbour_on_the_threshold_is_found_as_often_as_requested(
    random_points, method, cosine, distance
):
    kind, index, points = random_points
    force_method(index, method)
    score, slack = (cosine, -1e-6) if kind == "cosine" else (distance, 1e-5)
    rows = range(0, 14_000, 10)
    queries = plant_neighbours(kind, points[rows], score)
    parameters = {"threshold": score + slack}
    plans = [index.explain(query, recall=0.9, **parameters).plan for query in queries[:20]]
    assert sum(plan.startswith(method) for plan in plans) > 15
    for recall in RECALLS:
        results = index.query_many(queries, recall=recall, **parameters)
        found = sum(row in get_ids(hits) for row, hits in zip(rows, results, strict=True))
        assert is_plausible(found, len(rows), recall)
        assert min(hits.recall for hits in results) >= recall
        assert recall > 0.5 or found < len(rows), "the shortcut under test was never taken"


@each_kind
@each_method
def test_top_k_finds_the_best_among_nearly_equal_neighbours(
    db, kind, method, cosine, distance, monkeypatch
):
    queries = draw_noise(0, 300, 96)
    best, decoy = (cosine + 1e-4, cosine) if kind == "cosine" else (distance - 1e-3, distance)
    decoys = [plant_neighbours(kind, queries, decoy, seed) for seed in range(2, 60)]
    index = create_loaded_index(
        db, kind, np.concatenate([plant_neighbours(kind, queries, best), *decoys])
    )
    monkeypatch.setattr("lshdb.families.random_projection.planner._TRIAL_FRACTION", 0.5)
    force_method(index, method)
    assert sum(index.explain(query, 1).plan == method for query in queries[:20]) > 15
    for recall in RECALLS:
        found = np.sum(index.query_many(queries, 1, recall=recall, arrays=True).ids == range(300))
        assert is_plausible(found, 300, recall)
        assert recall > 0.5 or found < 300, "the shortcut under test was never taken"


@each_kind
def test_top_k_keeps_its_recall_on_real_data_and_on_queries_unlike_it(db, kind):
    stored, alike = load_source_vectors(12_000)[150:], load_source_vectors(12_000)[:150]
    index = create_loaded_index(db, kind, stored)
    force_method(index, "sketch scan")
    for queries in alike, draw_noise(0, 150, 64), -100 * alike, np.eye(64):
        scores = compute_scores(kind, queries, stored)
        assert index.explain(queries[0]).plan == "sketch scan"
        for recall in RECALLS:
            assert (
                compute_top_k_recall(kind, index.query_many(queries, recall=recall), scores)
                >= recall
            )


@each_kind
def test_one_query_keeps_its_recall_over_the_draw_of_the_planes(db, kind):
    """The guarantee is for each query, not an average: here the worst of them must meet it."""
    stored, queries = load_source_vectors(2500)[8:], load_source_vectors(2500)[:8].copy()
    queries[4:] = draw_noise(0, 4, 64)
    scores = compute_scores(kind, queries, stored)
    nearest = (scores if kind == "cosine" else -scores).argmax(axis=1)
    found = np.zeros(8)
    for seed in range(30):
        index = create_loaded_index(db, kind, stored, str(seed), seed=seed)
        force_method(index, "sketch scan")
        found += index.query_many(queries, 1, recall=0.7, arrays=True).ids == nearest
    assert is_plausible(found.min(), 30, 0.7)
    assert found.min() < 30


@each_kind
def test_candidates_grow_more_slowly_than_the_index(db, kind):
    points = draw_noise(0, 64_000, 32)
    score = 0.97 if kind == "cosine" else 1.0
    queries = plant_neighbours(kind, points[:100], score)
    examined = []
    for size in 4000, 64_000:
        index = create_loaded_index(db, kind, points[:size], str(size))
        force_method(index, "tables")
        explained = [index.explain(query, threshold=score) for query in queries]
        assert {each.plan for each in explained} == {"tables"}
        examined.append(np.mean([each.candidates + each.buckets for each in explained]))
    assert math.log(examined[1] / examined[0], 16) < 0.6
