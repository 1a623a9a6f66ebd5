"""Pairs, duplicates, clusters and insert-if-new, for every kind, against brute force."""

import math
import multiprocessing
import operator
import random
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import lshdb
from tests.support import kinds
from tests.support.oracle import compute_jaccard, make_shingles


class Case(NamedTuple):
    """Values are made from lists of 24 numbers, so one generator of near copies serves all."""

    options: dict
    make_value: Callable
    score: Callable
    is_within: Callable = operator.ge


def make_vector(numbers):
    return np.array([n % 11 - 5 for n in numbers], np.float32)


def compute_cosine(a, b):
    return float(a @ b) / math.sqrt(float(a @ a) * float(b @ b))


def make_weights(numbers):
    return {n: 0.5 + n % 3 + item_index % 2 for item_index, n in enumerate(numbers)}


def make_code(numbers):
    return bytes(n % 256 for n in numbers)


weighted_jaccard, hamming = kinds.CASES["weighted"].score, kinds.CASES["hamming"].score
CASES = {
    "text": Case(
        {"threshold": 0.6},
        lambda numbers: " ".join(f"w{n}" for n in numbers),
        lambda a, b: compute_jaccard(make_shingles(a), make_shingles(b)),
    ),
    "set": Case({"threshold": 0.8}, frozenset, compute_jaccard),
    "weighted": Case({"threshold": 0.75}, make_weights, weighted_jaccard),
    "hamming": Case({"bits": 192, "threshold": 6}, make_code, hamming, operator.le),
    "cosine": Case({"dim": 24, "threshold": 0.9123}, make_vector, compute_cosine),
    "euclidean": Case({"dim": 24, "threshold": 7.5}, make_vector, math.dist, operator.le),
}
# At this recall a miss among a few thousand pairs is negligible, and the tables are still used.
RECALL = 1 - 1e-9


def generate_near_duplicates(count, seed):
    """Return unrelated rows, exact copies, chains of edits and one dense cluster around row 0."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        if not rows or rng.random() < 0.3:
            numbers = [rng.randrange(10**6) for _ in range(24)]
        else:
            numbers = list(rows[0] if rng.random() < 0.4 else rng.choice(rows))
            for _ in range(rng.randrange(4)):
                numbers[rng.randrange(24)] = rng.randrange(rng.choice([8, 10**6]))
        rows.append(numbers)
    return rows


class BruteForceJoin:
    def __init__(self, case, items):
        self.ids = list(items)
        sign = -1 if case.is_within is operator.ge else 1
        self.matches = {}
        for item_index, id in enumerate(self.ids):
            scored = [(a, case.score(items[a], items[id])) for a in self.ids[:item_index]]
            matches = [hit for hit in scored if case.is_within(hit[1], case.options["threshold"])]
            self.matches[id] = sorted(matches, key=lambda hit: sign * round(hit[1], 9))

    def list_pairs(self):
        return [(a, b, score) for b in self.ids for a, score in self.matches[b]]

    def list_duplicates(self, stored=(), hidden=()):
        dropped = {}
        for id in self.ids:
            kept = [hit for hit in self.matches[id] if hit[0] not in {*dropped, *hidden}]
            if kept and id not in stored:
                dropped[id] = (id, *kept[0])
        return list(dropped.values())

    def list_clusters(self):
        component_by_id = {id: item_index for item_index, id in enumerate(self.ids)}
        for a, b, _ in self.list_pairs():
            low, high = sorted((component_by_id[a], component_by_id[b]))
            component_by_id = {
                id: low if old == high else old for id, old in component_by_id.items()
            }
        groups = [
            [id for id in self.ids if component_by_id[id] == n]
            for n in sorted(set(component_by_id.values()))
        ]
        return [group for group in groups if len(group) > 1]


def round_scores(triples):
    return [(a, b, round(score, 6)) for a, b, score in triples]


def make_items(kind, count, seed=0):
    return dict(enumerate(map(CASES[kind].make_value, generate_near_duplicates(count, seed))))


def create_index(db, kind):
    return db.create_index("items", kind, recall=RECALL, **CASES[kind].options)


@pytest.mark.parametrize("recall", [None, 1])
@pytest.mark.parametrize("kind", CASES)
def test_joins_equal_brute_force(db, small, kind, recall):
    index, items = create_index(db, kind), make_items(kind, 130)
    for start, end in (0, 90), (90, 120), (120, 128), (128, 130):
        ids = range(start, end)
        index.insert_many(ids, [items[id] for id in ids])
    for id in 0, 7, 95, 129:
        index.delete(id)
        del items[id]
    oracle = BruteForceJoin(CASES[kind], items)
    assert (
        len(oracle.list_pairs()) > len(oracle.list_duplicates()) > len(oracle.list_clusters()) > 3
    )
    assert round_scores(index.pairs(recall=recall)) == round_scores(oracle.list_pairs())
    assert round_scores(index.duplicates(recall=recall)) == round_scores(oracle.list_duplicates())
    assert list(index.clusters(recall=recall)) == oracle.list_clusters()


@pytest.mark.parametrize(("batch", "recall"), [(1, None), (3, 1), (100, None), (100, 1)])
@pytest.mark.parametrize("kind", CASES)
def test_insert_if_new_equals_brute_force(db, small, kind, batch, recall):
    index, items = create_index(db, kind), make_items(kind, 90, seed=1)
    metas = [{"visible": id % 5 > 0} for id in items]
    values = list(items.values())
    index.insert_many(range(30), values[:30], metas[:30])
    hits = []
    with db.transaction():
        for start in range(30, 90, batch):
            rows = slice(start, start + batch)
            if batch == 1:
                new = start, values[start], metas[start]
                hits.append(index.insert_if_new(*new, recall=recall, where={"visible": True}))
            else:
                new = range(90)[rows], values[rows], metas[rows]
                hits += index.insert_many_if_new(*new, recall=recall, where={"visible": True})
    expected = BruteForceJoin(CASES[kind], items).list_duplicates(
        stored=range(30), hidden=range(0, 90, 5)
    )
    actual = [(id, hit.id, hit.score) for id, hit in enumerate(hits, 30) if hit]
    assert len(hits) == 60 and 10 < len(actual) < 50
    assert round_scores(actual) == round_scores(expected)
    assert all(hit.meta == {"visible": True} for hit in hits if hit)
    assert list(index) == [id for id in items if id < 30 or hits[id - 30] is None]
    assert db.check() == []


@pytest.mark.parametrize("kind", CASES)
def test_match_many_returns_the_best_stored_item(db, small, kind):
    index, items = create_index(db, kind), make_items(kind, 70, seed=2)
    values = list(items.values())
    index.insert_many(range(25), values[:25])
    expected = BruteForceJoin(CASES[kind], items).list_duplicates(
        stored=range(25), hidden=range(25, 70)
    )
    hits = index.match_many(iter(values[25:]))
    actual = [(id, hit.id, hit.score) for id, hit in enumerate(hits, 25) if hit]
    assert len(hits) == 45 and 5 < len(actual) < 40
    assert round_scores(actual) == round_scores(expected)
    assert len(index) == 25


@pytest.mark.parametrize("kind", CASES)
def test_empty_index_and_empty_batch_give_empty_results(db, kind):
    index = create_index(db, kind)
    assert [*index.pairs(), *index.duplicates(), *index.clusters(recall=1)] == []
    assert index.insert_many_if_new([], []) == index.match_many([]) == []
    assert index.match_many([make_items(kind, 1)[0]]) == [None]
    assert index.buckets().count == 0


@pytest.mark.parametrize("threshold", [0, 0.05, 0.5, 0.8, 1])
@pytest.mark.parametrize("kind", ["set", "weighted"])
def test_prefix_filter_loses_no_pair(db, small, kind, threshold):
    """A small vocabulary puts many pairs on the threshold, and sizes span several sketches."""
    rng = random.Random(threshold)
    items = {}
    for id in range(70):
        size = rng.choice([0, 1, 4, 5, 9, 10, 80, 90, 170, 180])
        tokens = {n if rng.random() < 0.9 else rng.randrange(200, 230) for n in range(size)}
        scale = rng.choice([1, 1, 1, 0.125])
        items[id] = tokens if kind == "set" else {n: scale * (1 + n % 2) for n in tokens}
    index = db.create_index("items", kind)
    index.insert_many(list(items), items.values())

    def score(a, b):
        return CASES[kind].score(a, b) if a or b else 1.0

    oracle = BruteForceJoin(Case({"threshold": threshold}, None, score), items)
    assert round_scores(index.pairs(threshold, recall=1)) == round_scores(oracle.list_pairs())
    assert list(index.clusters(threshold, recall=1)) == oracle.list_clusters()


def test_pairs_are_the_matches_that_share_a_bucket_even_if_it_is_hot(db, small):
    index = db.create_index("items", "set", recall=0.5)
    items = make_items("set", 150)
    index.insert_many(list(items), items.values())
    algorithm = index._read(lambda state: state.definition.algorithm)
    keys = algorithm.compute_stored_keys(algorithm.kind.encode_values(list(items.values())))
    all_pairs = BruteForceJoin(CASES["set"], items).list_pairs()
    expected = [(a, b, score) for a, b, score in all_pairs if (keys[a] == keys[b]).any()]
    assert round_scores(index.pairs()) == round_scores(expected)
    assert len(expected) < len(all_pairs)


def test_matching_works_with_float16_storage(db):
    index = db.create_index("items", "cosine", dim=3, threshold=0.99, dtype="float16")
    index.insert_many(["x", "y"], [[1, 0, 0], [0, 1, 0]])
    values = [[0, 2, 0], [0, 0, 1], [3, 0, 0]]
    assert [hit and hit.id for hit in index.match_many(values)] == ["y", None, "x"]
    assert index.insert_if_new("z", values[0]).id == "y"
    assert [hit and hit.id for hit in index.insert_many_if_new(range(3), values)] == [
        "y",
        None,
        "x",
    ]


def test_where_restricts_the_joined_items(db):
    index = db.create_index("items", "text")
    index.insert_many(range(4), ["same"] * 4, [{"lang": lang} for lang in "ab" * 2])
    assert list(index.pairs(where={"lang": "b"})) == [(1, 3, 1.0)]
    assert list(index.duplicates(where={"lang": "a"})) == [(2, 0, 1.0)]
    assert list(index.clusters(where={"lang": "c"})) == []
    assert index.match_many(["same"], where={"lang": "b"})[0].id == 1


def test_exactly_one_of_equal_items_remains(db):
    index = db.create_index("items", "text")
    index.insert_many(range(9), ["A", "A", "A", "B", "cat", "dog", "cat", "", "!!!"])
    assert list(index.duplicates()) == [(1, 0, 1.0), (2, 0, 1.0), (6, 4, 1.0)]


def test_only_clusters_are_transitive(db):
    index = db.create_index("items", "set", recall=RECALL)
    sets = [range(90), range(10, 100), range(20, 110)]
    assert [hit and hit.id for hit in index.insert_many_if_new(["x", "y", "z"], sets)] == [
        None,
        "x",
        None,
    ]
    index.delete_many(["x", "z"])
    index.insert_many(["a", "b", "c"], sets)
    assert list(index.duplicates()) == [("b", "a", 0.8)]
    assert list(index.clusters()) == [["a", "b", "c"]]


def test_pairs_on_the_threshold_are_found_at_the_stated_recall(db):
    index = db.create_index("items", "set")
    starts = [200 * copy + shift for copy in range(3000) for shift in (0, 10)]
    index.insert_many(starts, (range(start, start + 90) for start in starts))
    # 30 misses are allowed on average, and 50 are more than three deviations above that.
    assert 2950 <= len(list(index.pairs())) <= 3000


def test_threshold_is_required_and_validated_eagerly(db):
    index = db.create_index("items", "cosine", dim=2)
    for call in index.pairs, index.duplicates, index.clusters:
        with pytest.raises(lshdb.InvalidValueError, match="pass threshold="):
            call()
        with pytest.raises(lshdb.InvalidValueError, match="between"):
            call(2)
    with pytest.raises(lshdb.InvalidValueError, match="pass threshold="):
        index.insert_if_new("a", [1, 0])
    assert index.insert_if_new("a", [1, 0], threshold=0.9) is None


def test_an_iterator_keeps_its_snapshot(db):
    index = db.create_index("items", "text")
    index.insert_many(range(300), ["same"] * 300)
    assert index.delete_many(duplicate.dropped for duplicate in index.duplicates()) == 299
    index.insert(1, "same")
    pairs = index.pairs()
    index.delete(1)
    assert list(pairs) == [(0, 1, 1.0)]


@pytest.mark.parametrize("count", [2, 300])
def test_existing_id_raises_only_for_an_unmatched_value(db, count):
    index = db.create_index("items", "text")
    texts = [f"text {n}" for n in range(count)]
    assert index.insert_many_if_new(range(count), texts) == [None] * count
    assert [hit.id for hit in index.insert_many_if_new(range(count), texts)] == list(range(count))
    with pytest.raises(lshdb.ExistsError):
        index.insert_many_if_new([*range(-count, -1), 0], [f"new {text}" for text in texts])
    with pytest.raises(lshdb.InvalidTypeError, match="item -1"):
        index.insert_many_if_new(range(-count, 0), [*["new"] * (count - 1), None])
    assert index.insert_if_new(0, texts[1]).id == 1
    with pytest.raises(lshdb.ExistsError):
        index.insert_if_new(0, "new")
    assert list(index) == list(range(count))
    assert db.check() == []


def insert_texts_if_new(path, name, start):
    with lshdb.open(path) as db:
        index = db["items"]
        index.query("so that the kernels are loaded before the race")
        start.wait()
        hits = [index.insert_if_new(f"{name}{n}", f"text {n}") for n in range(40)]
        batch = range(40, 400)
        hits += index.insert_many_if_new(
            [f"{name}{n}" for n in batch], map("text {}".format, batch)
        )
    return [hit and hit.id for hit in hits]


def test_racing_processes_insert_each_text_once(db, path):
    index = db.create_index("items", "text")
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
        a, b = pool.map(insert_texts_if_new, [path] * 2, "ab", [manager.Barrier(2)] * 2)
    for n, outcome in enumerate(zip(a, b, strict=True)):
        assert outcome in [(None, f"a{n}"), (f"b{n}", None)]
    assert len(index) == 400
    db.close()
    with lshdb.open(path) as reopened:
        assert reopened["items"].insert_if_new("c", "text 7").id in ("a7", "b7")


def test_buckets_agree_with_their_posting_lists(db, small):
    index = db.create_index("items", "text", rows=4, tables=3)
    texts = ["one"] * 6 + ["two"] * 3 + [f"text {n}" for n in range(10)] + ["one"]
    for id, text in enumerate(texts):
        index.insert(id, text)
    index.delete(1)
    buckets = index.buckets(top=4, samples=2)
    assert (buckets.tables, buckets.count) == (3, 36)
    assert buckets.sizes == {"1": 30, "2": 0, "3-4": 3, "5-8": 3}
    assert Counter((b.size, *b.ids) for b in buckets.hottest) == {(6, 0, 2): 3, (3, 6, 7): 1}
    bucket = buckets.hottest[2]
    assert index.bucket(bucket.table, bucket.key) == [0, 2, 3, 4, 5, 19]
    assert index.bucket(bucket.table, bucket.key ^ 1) == index.buckets(top=0).hottest == []
    with pytest.raises(lshdb.InvalidValueError, match="0 to 2"):
        index.bucket(3, 0)
