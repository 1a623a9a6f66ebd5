"""A query never does much more work than an exact search, however full its buckets are."""

from collections import Counter

import numpy as np
import pytest

from tests.support.oracle import get_scored_ids


def make_overlapping_sets(count):
    """Return sets with similarities around 0.15, so that they share many buckets at 0.2."""
    return np.random.default_rng(0).integers(100, size=(count, 30)).tolist()


@pytest.mark.parametrize(("kind", "convert"), [("set", list), ("weighted", Counter)])
def test_one_query_scans_instead_of_reading_too_many_postings(db, kind, convert):
    values = list(map(convert, make_overlapping_sets(2000)))
    index = db.create_index("items", kind, threshold=0.2, rows=1, tables=40)
    index.insert_many(range(2000), values)
    default, exact = index.explain(values[0]), index.explain(values[0], recall=1)
    assert get_scored_ids(default.hits) == get_scored_ids(exact.hits)
    assert (default.counts["postings"], default.candidates) == (0, 2000)


@pytest.mark.parametrize("arrays", [False, True])
def test_a_batch_scans_only_if_its_candidates_outnumber_the_items(db, arrays):
    values = make_overlapping_sets(2000)
    index = db.create_index("sets", "set")
    index.insert_many(range(2000), values)

    def get_recalls(threshold):
        results = index.query_many(values[:64], 5, threshold, recall=0.9, arrays=arrays)
        return set(results.recall if arrays else [hits.recall for hits in results])

    assert index.explain(values[0], threshold=0.2, recall=0.9).plan.startswith("tables")
    assert get_recalls(0.2) == {1}
    assert max(get_recalls(0.8)) < 1


@pytest.mark.parametrize(("kind", "value"), [("text", "a b"), ("set", [1]), ("weighted", {1: 2})])
def test_an_index_without_segments_has_no_hits(db, kind, value):
    index = db.create_index("items", kind)
    for recall in 0.9, 1:
        assert index.query(value, recall=recall) == []
        assert index.query_many([value] * 3, recall=recall) == [[], [], []]
