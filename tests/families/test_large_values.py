"""Values near the size limit are scored exactly, in bounded memory."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from lshdb.kernels.sets import distinct
from lshdb.kinds import large_values
from tests.support.oracle import (
    compute_containment,
    get_scored_ids,
    make_shingles,
    search_brute_force,
)


@pytest.fixture
def low_size_limits(monkeypatch):
    monkeypatch.setattr(large_values, "MAX_BATCH_BYTES", 400)
    monkeypatch.setattr(large_values, "_MAX_CONCURRENT_BYTES", 400)


def make_texts(rng, count):
    words = [f"w{number}" for number in rng.integers(300, size=400)]
    return [" ".join(words[start : start + rng.integers(1, 300)]) for start in range(count)]


@pytest.mark.parametrize("containment", [False, True])
def test_large_queries_equal_brute_force(db, low_size_limits, containment):
    texts = make_texts(np.random.default_rng(0), 40)
    items = {id: make_shingles(text, "char:4") for id, text in enumerate(texts)}
    index = db.create_index("texts", "text", shingle="char:4", containment=containment)
    index.insert_many(list(items), texts)
    index.delete(3)
    del items[3]
    queries = [make_shingles(text, "char:4") for text in texts]
    for k, threshold in (None, 0.6), (5, 0.0):
        results = index.query_many(texts, k, threshold, recall=1)
        assert list(map(get_scored_ids, results)) == [
            search_brute_force(items, query, threshold, k) for query in queries
        ]
        results = index.query_many(texts, k, threshold, measure="containment")
        assert list(map(get_scored_ids, results)) == [
            search_brute_force(items, query, threshold, k, compute_containment) for query in queries
        ]


def test_large_values_have_the_same_hits_and_pairs_as_small_ones(db, request):
    texts = make_texts(np.random.default_rng(1), 40)

    def run_searches(name):
        index = db.create_index(name, "text", shingle="char:4")
        index.insert_many(range(len(texts)), texts)
        return [get_scored_ids(index.query(text)) for text in texts], sorted(index.pairs())

    expected = run_searches("small")
    request.getfixturevalue("low_size_limits")
    assert len(expected[1]) > 10
    assert run_searches("large") == expected


@pytest.mark.parametrize("stride", [1, 4])  # With 4, all features fall in one partition.
def test_partitioned_duplicate_removal_keeps_first_occurrences(stride):
    count = distinct.MAX_HASH_SET_SIZE + 1000
    features = np.random.default_rng(2).integers(1, 1 << 60, count, np.uint64) * np.uint64(stride)
    expected = features.copy()
    features = np.concatenate([features[:500], features[:100], features[500:], features[::1000]])
    result, _ = distinct.remove_batch_duplicates(features, np.array([0, len(features)]))
    assert np.array_equal(result, expected)


def read_peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_query_memory_is_under_24_bytes_per_character(db):
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, 6 << 20, np.uint8)
    text = letters.tobytes().decode()
    index = db.create_index("texts", "text", shingle="char:7", rows=2, tables=4, recall=0.9)
    index.insert(1, text)
    assert get_scored_ids(index.query(text)) == [
        (1, 1.0)
    ]  # Compiling would count towards the peak.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the current size.
    baseline = read_peak_memory()
    index.query(text)
    assert read_peak_memory() - baseline < 24 * len(text)
