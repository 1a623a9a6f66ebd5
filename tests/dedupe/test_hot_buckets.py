"""Hot buckets take linear work. The tests count operations, because times vary between machines."""

from collections import Counter

import numpy as np
import pytest

from lshdb.cli.dedupe_job import local
from lshdb.dedupe import batch_match, bucket_join
from lshdb.dedupe.search_join import SearchJoin
from lshdb.kernels.join import candidate_pairs
from tests.support.cli import run_cli_json, write_jsonl

COUNT = 20_000
TEMPLATE = [f"word{n}" for n in range(60)]


def fill_template(row, word_indices):
    return " ".join(
        f"own{row}at{n}" if n in word_indices else word for n, word in enumerate(TEMPLATE)
    )


# For each input: its text generator, its expected kept count and its expected cluster count.
HOT_BUCKET_CASES = {
    "identical": (lambda row: fill_template(row, ()), 1, 1),
    "near copies": (lambda row: fill_template(row, (30,)), 1, 1),
    "below threshold": (lambda row: fill_template(row, (10, 30, 50)), COUNT, 0),
    "both": (lambda row: fill_template(row, (30,) if row % 2 else (10, 30, 50)), COUNT // 2 + 1, 1),
}


@pytest.fixture
def operation_counts(monkeypatch):
    """Fail a join once it has used more rounds or comparisons than a linear one would."""
    counts = Counter()
    generate_candidates = candidate_pairs.generate_candidates

    def count_calls(*arguments):
        sizes, candidates = generate_candidates(*arguments)
        counts.update(rounds=1, pairs=len(candidates))
        assert counts["rounds"] < 200 and counts["pairs"] < 50 * COUNT
        return sizes, candidates

    monkeypatch.setattr(candidate_pairs, "generate_candidates", count_calls)
    # With this, the limit on rounds also limits the list entries that are read.
    monkeypatch.setattr(bucket_join, "MAX_STEPS_PER_ROUND", 5 * COUNT)
    yield counts
    assert counts["rounds"]


@pytest.mark.parametrize("name", HOT_BUCKET_CASES)
def test_hot_text_buckets_take_linear_work(db, operation_counts, name):
    make_text, kept, clusters = HOT_BUCKET_CASES[name]
    texts = list(map(make_text, range(COUNT)))
    index = db.create_index("items", "text", recall=1 - 1e-7)
    index.insert_many(range(COUNT), texts)
    assert len(list(index.duplicates())) == COUNT - kept
    operation_counts.clear()
    assert len(list(index.clusters())) == clusters
    operation_counts.clear()
    assert all(index.match_many(texts[:2000]))
    assert index.delete_many(range(COUNT)) == COUNT
    operation_counts.clear()
    assert index.insert_many_if_new(range(COUNT), texts).count(None) == kept == len(index)


def test_pairs_does_not_truncate_a_hot_bucket(db):
    index = db.create_index("items", "text")
    index.insert_many(range(400), ["same"] * 400)
    assert sum(1 for _ in index.pairs()) == 400 * 399 // 2


def test_dense_vector_cluster_needs_few_searches(db, monkeypatch):
    search, searched = SearchJoin._search_rows, []

    def count_calls(join, query_rows, target_mask, k):
        searched.append(len(query_rows) * target_mask.any())
        return search(join, query_rows, target_mask, k)

    monkeypatch.setattr(SearchJoin, "_search_rows", count_calls)
    index = db.create_index("items", "cosine", dim=8, threshold=0.99)
    index.insert_many(range(COUNT), 1 + np.random.default_rng(0).random((COUNT, 8)) / 100)
    assert {kept for _, kept, _ in index.duplicates()} == {0}
    assert list(index.clusters()) == [list(range(COUNT))]
    assert 0 < sum(searched) < 200


def test_match_many_samples_dense_stored_clusters(db, monkeypatch):
    search, compared = SearchJoin._search_rows, []

    def count_calls(join, query_rows, target_mask, k):
        compared.append(len(query_rows) * np.count_nonzero(target_mask))
        return search(join, query_rows, target_mask, k)

    monkeypatch.setattr(SearchJoin, "_search_rows", count_calls)
    axes = np.tile(np.eye(8)[:2], (COUNT // 2, 1))
    stored, new = axes + np.random.default_rng(0).random((2, COUNT, 8)) / 100
    index = db.create_index("items", "cosine", dim=8, threshold=0.99, recall=1)
    index.insert_many(range(COUNT), stored)
    index.insert("isolated", np.eye(8)[2])
    *hits, isolated, other = index.match_many(np.concatenate((new, np.eye(8)[2:4])))
    assert [hit.id % 2 for hit in hits] == [0, 1] * (COUNT // 2)
    assert (isolated.id, other) == ("isolated", None)
    assert sum(compared) < 200 * COUNT


def test_stored_hot_bucket_is_listed_few_times(tmp_path, path, db, monkeypatch):
    shared_buckets, listings = bucket_join.read_shared_buckets, []

    def count_calls(*arguments):
        listings.append(arguments)
        return shared_buckets(*arguments)

    monkeypatch.setattr(bucket_join, "read_shared_buckets", count_calls)
    monkeypatch.setattr(batch_match, "GROUP_BYTES", 1)
    monkeypatch.setattr(local, "BATCHES_PER_CALL", 1)
    texts = [fill_template(row, (30,)) for row in range(COUNT)]
    db.create_index("main", "text").insert_many(range(COUNT), texts)
    source = write_jsonl(tmp_path / "new.jsonl", texts)
    assert run_cli_json("dedupe", source, "--against", path)[0]["known"] == COUNT
    assert 0 < len(listings) < 7
