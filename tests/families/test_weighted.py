import math
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

import numpy as np
import pytest
from scipy import sparse, stats

import lshdb
from lshdb.common.banding import compute_hit_probability
from lshdb.common.spec import make_spec
from lshdb.families.weighted_minhash import WeightedMinHash
from lshdb.kinds import make_kind
from tests.support.oracle import get_scored_ids, search_brute_force


def compute_weighted_jaccard(a, b):
    pairs = [(a.get(token, 0), b.get(token, 0)) for token in a.keys() | b.keys()]
    union_weight = math.fsum(map(max, pairs))
    return math.fsum(map(min, pairs)) / union_weight if union_weight else 1.0


def find_expected_hits(items, query, threshold, k=None):
    return search_brute_force(items, query, threshold, k, compute_weighted_jaccard)


def make_variants(rng, count):
    """Return weighted sets in clusters of ten that differ in some weights and tokens."""
    values = []
    for number in range(count):
        if number % 10 == 0:
            tokens = [f"w{token}" for token in rng.choice(300, rng.integers(1, 120), replace=False)]
            weights = rng.lognormal(size=len(tokens))
        changed = weights * rng.uniform(0.8, 1.2, len(tokens)) * (rng.random(len(tokens)) > 0.05)
        values.append(dict(zip(tokens, changed.tolist(), strict=True)))
    return values


def compute_keys(values, **options):
    spec = make_spec("weighted", options)
    family = WeightedMinHash(make_kind(spec), WeightedMinHash.draw(spec))
    return family.compute_stored_keys(family.kind.encode_values(values))


def make_disjoint_copy(weights, copy):
    return {copy * len(weights) + token: weight for token, weight in enumerate(weights)}


def test_scores_equal_brute_force_to_the_last_bit(db):
    items = dict(enumerate(make_variants(np.random.default_rng(0), 400)))
    index = db.create_index("bags", "weighted", threshold=0.7)
    index.insert_many(list(items), items.values())
    queries = list(items.values())[::20]
    for threshold, k in (0.7, None), (0.05, None), (0, 12), (1, None):
        results = index.query_many(queries, k, threshold, recall=1)
        assert list(map(get_scored_ids, results)) == [
            find_expected_hits(items, query, threshold, k) for query in queries
        ]
    expected = [set(find_expected_hits(items, query, 0.7)) for query in queries]
    results = [set(get_scored_ids(hits)) for hits in index.query_many(queries)]
    assert all(map(set.issubset, results, expected, strict=True))
    assert sum(map(len, results)) >= 0.98 * sum(map(len, expected)) > 100
    explanation = index.explain(queries[0])
    assert explanation.plan == "tables" and explanation.reranked < 30


def test_results_equal_brute_force_with_filters_deletes_and_merges(db, small):
    rng = np.random.default_rng(1)
    values, items = make_variants(rng, 300), {}
    index = db.create_index("bags", "weighted", threshold=0.7, recall=0.999999)
    for start in range(0, 300, 30):
        ids = rng.choice(200, 30, replace=False).tolist()
        index.upsert_many(ids, values[start : start + 30], [{"odd": id % 2} for id in ids])
        items = {id: value for id, value in items.items() if id not in ids}
        items |= zip(ids, values[start:], strict=False)
        for id in list(items)[::7]:
            assert index.delete(id) and items.pop(id)
        odd = {id: value for id, value in items.items() if id % 2}
        assert get_scored_ids(index.query(values[start])) == find_expected_hits(
            items, values[start], 0.7
        )
        hits = index.query(values[start], 4, 0, where={"odd": 1})
        assert get_scored_ids(hits) == find_expected_hits(odd, values[start], 0, 4)
    assert [(item.id, item.value) for item in index.items()] == list(items.items())
    assert db.check() == []


@pytest.mark.parametrize("scale", [1, 1e-320, 1e-303, 1e297])
def test_histogram_filter_rejects_most_rows_and_no_match(db, scale):
    rng = np.random.default_rng(3)
    dense = rng.integers(1, 9, size=(300, 100)) * (rng.random((300, 100)) < 0.6)
    dense[::3, 0] = 200
    index = db.create_index("bags", "weighted", recall=1)
    index.insert_many(range(300), dense * scale)
    for query in dense[:12] * scale:
        all_hits = index.query(query, threshold=0)
        for threshold in 1, all_hits[1].score, all_hits[150].score:
            expected = [hit for hit in all_hits if hit.score >= threshold]
            assert index.query(query, threshold=threshold) == expected
    assert scale < 1 or index.explain(dense[1] * scale).reranked < 5


@pytest.mark.parametrize("tokens", [30, 500, 20_000])
def test_histogram_filter_keeps_matches_for_any_size_and_unit(db, tokens):
    rng = np.random.default_rng(tokens)
    dense = rng.uniform(0.9, 1, (40, tokens)) * (rng.random((40, tokens)) < rng.random((40, 1)))
    dense[:, 0] = 2.0 ** rng.integers(8, size=40)
    index = db.create_index("bags", "weighted", recall=1)
    index.insert_many(range(300), np.vstack([dense, np.zeros((260, tokens))]))
    for query in dense[:3]:
        all_hits = index.query(query, threshold=0)
        for last in all_hits[:40:3]:
            expected = [hit for hit in all_hits if hit.score >= last.score]
            assert index.query(query, threshold=last.score) == expected


PAIRS = {
    "one token": ([4], [5]),
    "nearly equal": ([1, 2], [1.01, 2]),
    "far apart": ([1], [20]),
    "one heavy token": ([900, 1, 50, 49], [700, 1, 0, 99]),
    "plain sets": ([1] * 90 + [0] * 20, [0] * 10 + [1] * 90 + [0] * 10),
    "tiny": ([4e-310, 1e-310], [3e-310, 2e-310]),
    "huge": ([4e299, 1e-300], [5e299, 1]),
    "many tokens": ([1.5, 0.2] * 1000, [1, 0.3] * 1000),
}


@pytest.mark.parametrize("name", PAIRS)
def test_collision_probability_equals_weighted_jaccard(name):
    copies = 20 if name == "many tokens" else 200
    left, right = (
        [make_disjoint_copy(side, copy) for copy in range(copies)] for side in PAIRS[name]
    )
    collisions = compute_keys(left, rows=1, tables=512) == compute_keys(right, rows=1, tables=512)
    expected = compute_weighted_jaccard(left[0], right[0])
    assert stats.binomtest(int(collisions.sum()), collisions.size, expected).pvalue > 1e-4
    # Correlated hashes would give a pair's collision count more than binomial variance.
    chi_squared = (
        collisions.sum(axis=1).var(ddof=1) / (512 * expected * (1 - expected)) * (copies - 1)
    )
    assert stats.chi2.sf(chi_squared, copies - 1) > 1e-4


@pytest.mark.parametrize("recall", [0.5, 0.9, 0.99])
@pytest.mark.parametrize("pair", [([4], [5]), ([8, 1, 0, 7], [8, 0, 1, 8.75])], ids=str)
def test_recall_holds_exactly_on_the_threshold(db, pair, recall):
    stored, queries = ([make_disjoint_copy(side, copy) for copy in range(4000)] for side in pair)
    assert compute_weighted_jaccard(stored[0], queries[0]) == 0.8
    index = db.create_index("bags", "weighted", recall=recall)
    index.insert_many(range(4000), stored)
    results = index.query_many(queries, arrays=True)
    expected_recall = compute_hit_probability(0.8, index.spec.rows, index.spec.tables)
    assert results.recall.min() == expected_recall >= recall
    assert stats.binomtest(len(results.ids), 4000, expected_recall).pvalue > 1e-4


def test_keys_do_not_depend_on_the_draw_cache():
    rng = np.random.default_rng(4)
    bags = [dict.fromkeys(rng.integers(9000, size=100).tolist(), 0.3) for _ in range(200)]
    separate_keys = [compute_keys([bag], rows=5, tables=12)[0] for bag in bags]
    assert np.array_equal(compute_keys(bags, rows=5, tables=12), separate_keys)


def test_bucket_keys_are_pinned():
    values = [{"a": 1, "b": 2.5, 7: 1e-3, b"c": 40}, {"tiny": 5e-324}, {"huge": 1e300}, {}]
    assert compute_keys(values, rows=20, tables=2, seed=7).tolist() == [
        [3340711719, 766444460],
        [1147847888, 244458080],
        [2700741439, 2619575591],
        [1860135918, 2269575642],
    ]
    many = {token: (token % 97 + 1) / 7 for token in range(5000)}
    assert np.bitwise_xor.reduce(compute_keys([many], rows=8, tables=1024)[0]) == 1782537906


COLUMNS = [0, 127, 128, 255, 256, 65_535, 65_536, 2**32 - 1, 2**32]
ROW = sparse.csr_array((np.arange(1, 10), COLUMNS, [0, 9]), shape=(1, 2**33))
MAPPING = dict(zip(COLUMNS, range(1, 10), strict=True))


@pytest.mark.parametrize(
    "value",
    [
        ROW,
        ROW[0],
        ROW.tocoo().astype(np.float32),
        sparse.csr_matrix(ROW),
        Counter(MAPPING),
        MappingProxyType(MAPPING),
        dict(reversed(MAPPING.items())),
        {np.int64(token): np.float32(weight) for token, weight in MAPPING.items()},
        {token: Decimal(weight) for token, weight in MAPPING.items()},
        {token: Fraction(weight) for token, weight in MAPPING.items()},
    ],
    ids=lambda value: type(value).__name__,
)
def test_all_input_types_encode_to_the_same_value(db, value):
    index = db.create_index("bags", "weighted")
    index.insert("given", value)
    assert index["given"].value == MAPPING
    assert get_scored_ids(index.query(MAPPING, threshold=1)) == [("given", 1.0)]


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_array, sparse.lil_array, np.array])
def test_the_rows_of_a_matrix_are_items(db, form):
    rng = np.random.default_rng(2)
    dense = rng.integers(300, size=(300, 200)) * (rng.random((300, 200)) < 0.1)
    items = {id: {t: w for t, w in enumerate(row) if w} for id, row in enumerate(dense.tolist())}
    index = db.create_index("bags", "weighted")
    index.insert_many(list(items), form(dense))
    assert {item.id: item.value for item in index.items()} == items
    results = index.query_many(form(dense[:3]), 5, 0)
    assert list(map(get_scored_ids, results)) == [
        find_expected_hits(items, items[id], 0, 5) for id in range(3)
    ]
    assert get_scored_ids(index.query(dense[7].astype(">f4"))) == [(7, 1.0)]


def test_duplicate_sparse_entries_are_summed_without_changing_the_input(db):
    matrix = sparse.csr_array((np.uint8([200, 1, 200]), [5, 2, 5], [0, 3]), shape=(1, 9))
    index = db.create_index("bags", "weighted")
    index.insert_many(["row"], matrix)
    assert index["row"].value == {2: 1, 5: 400}
    assert matrix.indices.tolist() == [5, 2, 5]


def test_a_weight_of_zero_is_an_absent_token(db):
    index = db.create_index("bags", "weighted")
    index.insert_many(["empty", "zeros", "a"], [{}, {"a": 0, "b": -0.0}, {"a": 2**70, "z": 0}])
    assert get_scored_ids(index.query({})) == [("empty", 1.0), ("zeros", 1.0)]
    assert get_scored_ids(index.query({"a": 2.0**70})) == [("a", 1.0)]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": -1}, "weight of 'a' is -1, but must be finite and not negative"),
        ({"a": -1e-9}, "not negative"),
        ({"a": math.nan}, "is nan"),
        ({"a": np.float32("inf")}, "finite"),
        ({"a": Decimal("nan")}, "finite"),
        ({"a": 1e301}, "limit is 1e"),
        ({"a": 10**400}, "limit is 1e"),
        ({"a": "1"}, "must be a number"),
        ({"a": True}, "must be a number"),
        ({"a": None}, "must be a number"),
        ({"a": [1]}, "must be a number"),
        ({1.5: 1}, "tokens must be str, bytes or int, not float"),
        ({("a", "b"): 1}, "not tuple"),
        ({2**64: 1}, "cannot be stored"),
        ({"\ud800": 1}, "cannot be stored"),
        (["a", "b"], "not list; collections.Counter"),
        ("a b", "not str"),
        (np.array([1, -2]), "weight of 1 is -2"),
        (np.array([1j]), "not complex128"),
        (np.ones((2, 2)), "this matrix has 2"),
    ],
)
def test_invalid_value_error_names_the_item_and_writes_nothing(db, value, message):
    index = db.create_index("bags", "weighted")
    with pytest.raises(lshdb.Error, match=f"'bad'.*{message}"):
        index.insert_many(["good", "bad"], [{"a": 1}, value])
    assert len(index) == 0


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
def test_invalid_matrix_row_error_names_the_item(db, weight):
    index = db.create_index("bags", "weighted")
    with pytest.raises(ValueError, match=r"item 'c': the weight of 1 is"):
        index.insert_many(list("abcd"), sparse.csr_array([[1, 2], [0, 0], [0, weight], [1, 1]]))
