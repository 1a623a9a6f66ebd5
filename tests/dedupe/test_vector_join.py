"""The self-join of large vector indexes, against brute force."""

import numpy as np
import pytest
from scipy import stats
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lshdb.families.vector_join import VectorJoin
from tests.support.vectors import compute_scores, create_loaded_index, draw_noise, plant_neighbours


@pytest.fixture
def outcomes(monkeypatch):
    """Whether each call of the vector join returned pairs, and did not fall back to searches."""
    find_pairs, results = VectorJoin.find_pairs, []

    def record_outcome(join, probe_count):
        pairs = find_pairs(join, probe_count)
        results.append(pairs is not None)
        return pairs

    monkeypatch.setattr("lshdb.families.vector_join.MIN_PROBE_ROWS", 100)
    monkeypatch.setattr(VectorJoin, "find_pairs", record_outcome)
    return results


@pytest.mark.parametrize("recall", [0.5, 0.9, 0.99])
@pytest.mark.parametrize(("kind", "score"), [("cosine", 0.93), ("euclidean", 0.35)])
def test_pairs_on_the_threshold_are_found_as_often_as_requested(db, outcomes, kind, score, recall):
    """Points in opposite pairs on the unit sphere make the bound on the angle nearly tight."""
    points = draw_noise(0, 3000, 200)
    points[1::2] = -points[::2]
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    cosine = score if kind == "cosine" else 1 - score**2 / 2
    index = create_loaded_index(
        db, kind, np.concatenate([points, plant_neighbours("cosine", points, cosine)])
    )
    threshold = score + (-1e-5 if kind == "cosine" else 1e-5)
    pairs = [(a, b) for a, b, _ in index.pairs(threshold=threshold, recall=recall)]
    assert outcomes == [True]
    assert len(set(pairs)) == len(pairs)
    assert set(pairs) <= {(row, 3000 + row) for row in range(3000)}
    assert stats.binom.cdf(len(pairs), 3000, recall) > 1e-4
    assert recall > 0.5 or len(pairs) < 0.7 * 3000, "the tables are needlessly many"


def test_recall_holds_at_each_distance_from_the_centre(db, outcomes):
    """The filter allows fewer mismatches far from the centre, where a match's angle is smaller."""
    directions, norms = draw_noise(0, 3000, 200), np.repeat([1, 2, 6], 1000)
    directions[1::2] = -directions[::2]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    neighbours = [
        plant_neighbours("cosine", directions[norms == norm], 1 - (0.35 / norm) ** 2 / 2)
        for norm in (1, 2, 6)
    ]
    stored = np.concatenate([directions, *neighbours]) * np.tile(norms, 2)[:, None]
    pairs = create_loaded_index(db, "euclidean", stored).pairs(threshold=0.3501, recall=0.9)
    found_counts = np.bincount([a // 1000 for a, b, _ in pairs if b == a + 3000], minlength=3)
    assert outcomes == [True]
    assert (stats.binom.cdf(found_counts, 1000, 0.9) > 1e-4).all()


@pytest.mark.parametrize(("family", "dtype"), [(None, "float32"), ("learned", "float16")])
def test_results_equal_brute_force_with_points_at_the_centre(db, outcomes, family, dtype):
    points = draw_noise(0, 700, 32)
    points[:8] *= 0.01
    stored = (np.tile(points, (3, 1)) + 0.04 * draw_noise(1, 2100, 32) + 5).astype(dtype)
    index = create_loaded_index(db, "euclidean", stored[:1500], family=family, dtype=dtype)
    index.insert_many(range(1500, 2100), stored[1500:])
    index.delete_many(range(20, 60))
    distances = compute_scores("euclidean", stored, stored)
    distances[20:60] = distances[:, 20:60] = np.inf
    is_match, options = np.triu(distances <= 0.32, 1), {"threshold": 0.32, "recall": 1 - 1e-6}
    expected = {(a, b): distances[a, b] for a, b in np.argwhere(is_match).tolist()}
    assert {(a, b): score for a, b, score in index.pairs(**options)} == pytest.approx(expected)

    is_kept, expected_duplicates = np.ones(2100, bool), []
    for row in np.flatnonzero(is_match.any(axis=0)):
        if len(kept_rows := np.flatnonzero(is_match[:, row] & is_kept)):
            is_kept[row] = False
            expected_duplicates.append((row, kept_rows[distances[row, kept_rows].argmin()]))
    assert [(id, kept) for id, kept, _ in index.duplicates(**options)] == expected_duplicates

    labels = connected_components(coo_array(is_match), directed=False)[1]
    components = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
    expected_clusters = sorted(rows for rows in components if len(rows) > 1)
    assert sorted(map(list, index.clusters(**options))) == expected_clusters
    assert outcomes == [True] * 3


def test_large_group_of_copies_falls_back_to_searches(db, outcomes):
    stored = draw_noise(0, 8000, 16)
    stored[5000:] = stored[0]
    index = create_loaded_index(db, "cosine", stored)
    duplicates = [(id, kept) for id, kept, _ in index.duplicates(threshold=0.9999)]
    assert duplicates == [(row, 0) for row in range(5000, 8000)]
    assert outcomes == [False]
