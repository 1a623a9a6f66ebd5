"""MinHash: the stated recall on the threshold itself, and buckets that never change."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import binom

import lshdb
from lshdb.state.definition import IndexDefinition
from tests.support.oracle import get_scored_ids, search_brute_force


def make_pair(threshold, union, start):
    """Two ranges of integers whose Jaccard similarity is exactly `threshold`."""
    difference_size = union - int(Fraction(str(threshold)) * union)
    return range(start, start + union - difference_size // 2), range(
        start + difference_size - difference_size // 2, start + union
    )


def assert_recall(index, pairs, min_recall, **options):
    results = index.query_many([query for _, query in pairs], **options)
    found_count = sum(number in [hit.id for hit in hits] for number, hits in enumerate(results))
    assert min(hits.recall for hits in results) >= min_recall
    assert found_count >= binom.ppf(1e-4, len(pairs), results[0].recall)


@pytest.mark.parametrize(
    ("threshold", "union"),
    [(0.5, 2), (0.75, 4), (0.8, 5), (0.3, 10), (0.9, 10), (1, 2), (0.8, 100), (0.99, 100)],
)
@pytest.mark.parametrize("token", [int, str])
def test_pairs_on_the_threshold_are_found_at_the_stated_recall(db, threshold, union, token):
    index = db.create_index("sets", "set", threshold=threshold)
    ranges = [make_pair(threshold, union, number * union) for number in range(4000)]
    pairs = [[list(map(token, tokens)) for tokens in pair] for pair in ranges]
    index.insert_many(range(len(pairs)), [stored for stored, _ in pairs])
    assert index.query(pairs[0][1], recall=1)[0].score == threshold
    assert_recall(index, pairs, 0.99)


@pytest.mark.parametrize(("union", "count"), [(1000, 1000), (100_000, 60)])
@pytest.mark.parametrize("threshold", [0.3, 0.8])
def test_large_sets_of_consecutive_integers_keep_the_recall(db, threshold, union, count):
    index = db.create_index("sets", "set", threshold=threshold, recall=0.9)
    pairs = [make_pair(threshold, union, number * union) for number in range(count)]
    index.insert_many(range(count), [stored for stored, _ in pairs])
    assert_recall(index, pairs, 0.9)


@pytest.mark.parametrize(
    ("threshold", "recall"), [(0.65, 0.99), (0.55, 0.99), (0.35, 0.99), (0.05, 0.99), (0.8, 0.9999)]
)
def test_recall_holds_for_a_lower_threshold_or_higher_recall_than_the_spec(db, threshold, recall):
    index = db.create_index("sets", "set", threshold=0.8)
    pairs = [make_pair(threshold, 20, number * 20) for number in range(1500)]
    index.insert_many(range(len(pairs)), [stored for stored, _ in pairs])
    assert_recall(index, pairs, recall, threshold=threshold, recall=recall)


@pytest.mark.parametrize(("union", "threshold"), [(2, 0.5), (10, 0.3), (100, 0.7)])
def test_hits_follow_the_curve_so_tables_are_independent(db, union, threshold):
    index = db.create_index("sets", "set", rows=4, tables=6, threshold=threshold, recall=0.01)
    pairs = [make_pair(threshold, union, number * union) for number in range(6000)]
    index.insert_many(range(len(pairs)), [stored for stored, _ in pairs])
    found_count = sum(map(len, index.query_many([query for _, query in pairs])))
    low, high = binom.interval(0.9999, len(pairs), 1 - (1 - threshold**4) ** 6)
    assert low <= found_count <= high


def test_threshold_zero_gives_the_true_top_k(db):
    index = db.create_index("sets", "set")
    random = np.random.default_rng(0)
    sets = {n: set(random.integers(0, 300, 20).tolist()) for n in range(400)}
    index.insert_many(list(sets), sets.values())
    hits = index.query(range(25), k=7, threshold=0)
    assert (get_scored_ids(hits), hits.recall) == (search_brute_force(sets, range(25), 0, k=7), 1)


@pytest.mark.parametrize(
    ("kind", "options", "value", "keys"),
    [
        ("set", {}, ["a", b"b", 3, -(2**40)], [4268724522, 4137622656, 3991793690]),
        ("set", {"seed": 7}, ["a", b"b", 3, -(2**40)], [1704954517, 2554369865, 3916847732]),
        (
            "text",
            {"tokeniser": 1},
            "The quick brown fox jumps over the extraordinarily lazy dog",
            [1121077248, 3827757388, 722051267],
        ),
        (
            "text",
            {"shingle": "char:5", "tokeniser": 1},
            "Größe 今天 😀 café",
            [360002860, 2555446844, 2083222319],
        ),
        ("text", {"tokeniser": 1}, "?!", [919509059, 2607191930, 332597416]),
        (
            "text",
            {},
            "if (x != -2.5e3) y->z += 5€; // well-known ½ 今天",
            [2861486524, 1640607242, 3344709710],
        ),
        (
            "text",
            {"shingle": "char:5"},
            "C++ ≥ 3.14, don’t 今天 😀",
            [2371206312, 3596824890, 3988067423],
        ),
    ],
)
def test_bucket_keys_are_pinned(kind, options, value, keys):
    family = IndexDefinition(
        IndexDefinition.encode_new(kind, {"rows": 5, "tables": 3, **options}), 0
    ).algorithm
    assert family.compute_stored_keys(family.kind.encode_values([value])).tolist() == [keys]


def test_explain_reports_plan_and_counters(db):
    index = db.create_index("sets", "set")
    index.insert_many(range(1000), [range(n * 10, n * 10 + 10) for n in range(1000)])
    tables, scan = index.explain(range(10)), index.explain(range(10), recall=1)
    assert isinstance(tables, lshdb.Explanation)
    assert (tables.plan, tables.buckets, tables.reranked) == ("tables", index.spec.tables, 1)
    assert (scan.plan, scan.candidates, scan.recall) == ("scan", 1000, 1)
    assert get_scored_ids(tables.hits) == get_scored_ids(scan.hits) == [(0, 1)]
    assert tables.seconds > 0
