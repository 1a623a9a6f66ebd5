"""Items that share a template: parity signatures reject their candidates, and lose no match."""

import numpy as np
import pytest

from lshdb.families.minhash_builders import ParitySignatureBuilder
from lshdb.kernels.sets.signatures import mark_hot_rows
from lshdb.storage.columns import ColumnFactory
from tests.support.oracle import get_scored_ids, make_shingles, search_brute_force


def make_sets(rng, count, template_size):
    """Return lists of template tokens and of 0 to `template_size` others, with repeats."""
    return [
        [*range(template_size), *rng.integers(template_size, 9 * template_size, size).tolist(), 0]
        for size in rng.integers(template_size, size=count)
    ]


def test_candidates_that_share_only_the_template_are_not_read(db):
    rng = np.random.default_rng(0)
    template = " ".join(f"t{number}" for number in range(80))
    texts = [" ".join([template, *map(str, rng.integers(10**6, size=20))]) for _ in range(2000)]
    index = db.create_index("pages", "text")
    index.insert_many(range(2000), texts)
    query = f"{texts[7]} changed"
    explanation = index.explain(query)
    items = dict(enumerate(map(make_shingles, texts[:50])))
    assert get_scored_ids(explanation.hits) == search_brute_force(items, make_shingles(query), 0.8)
    assert explanation.candidates > 500 and explanation.reranked < 10


@pytest.mark.parametrize("template_size", [20, 300])
def test_no_match_on_the_threshold_is_rejected(db, small, template_size):
    values = make_sets(np.random.default_rng(template_size), 400, template_size)
    index = db.create_index("sets", "set", rows=2, tables=5)
    for start in range(0, 400, 100):
        index.insert_many(range(start, start + 100), values[start : start + 100])
    db.compact()
    items = dict(enumerate(map(set, values)))
    for query in *values[:6], range(template_size // 2), range(3 * template_size):
        all_hits = search_brute_force(items, query, 0)
        for _, threshold in all_hits[::57]:
            hits = index.query(query, threshold=threshold, recall=1)
            assert get_scored_ids(hits) == [hit for hit in all_hits if hit[1] >= threshold]
    assert index.explain(values[0], threshold=1, recall=1).reranked < 100  # Most rows are hot.
    assert db.check() == []


def test_corrupt_signatures_are_read_within_bounds_and_fail_the_check(db, monkeypatch):
    rng = np.random.default_rng(1)

    def write_noise(self, build, row_ranges):
        build.append_array("parity_signatures", rng.integers(256, size=(300, 29), dtype=np.uint8))

    values = make_sets(rng, 300, 200)
    index = db.create_index("sets", "set")
    with monkeypatch.context() as patch:
        patch.setattr(ParitySignatureBuilder, "_write_signatures", write_noise)
        index.insert_many(range(300), values)
    assert all(hit.score >= 0.8 for hit in index.query(values[0]))
    assert "parity_signatures" in str(db.check())


def test_hot_rows_are_those_in_buckets_of_the_minimum_size():
    keys = np.random.default_rng(2).zipf(1.3, 3000) % 100
    postings = np.sort(keys << 32 | np.arange(3000))
    column, is_hot = ColumnFactory.in_memory().write_array(postings), np.zeros(3000, np.bool_)
    for min_size in np.unique(np.bincount(keys))[[1, 10, -5, -1]]:
        is_hot[:] = False
        mark_hot_rows(column.pointer, 0, min_size, is_hot)
        assert np.array_equal(is_hot, np.bincount(keys)[keys] >= min_size)
