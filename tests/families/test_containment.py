import numpy as np
import pytest

import lshdb
from lshdb.families import containment
from tests.support.oracle import (
    compute_containment,
    get_scored_ids,
    make_shingles,
    search_brute_force,
)


def find_expected_hits(items, query, threshold, k=None):
    return search_brute_force(items, query, threshold, k, compute_containment)


def make_skewed_sets(rng, count):
    """Lists of 1 to 2,000 tokens, with repeats. A few tokens are in most of them."""
    sizes = np.exp(rng.uniform(0, np.log(2000), count)).astype(int)
    return [rng.zipf(1.3, size).tolist() for size in sizes]


def query_containment(index, query, threshold, k=None, **options):
    return get_scored_ids(index.query(query, k, threshold, measure="containment", **options))


@pytest.fixture
def short_stripes(monkeypatch):
    monkeypatch.setattr(containment, "STRIPE_POSTINGS", 3000)
    monkeypatch.setattr(containment, "STRIPE_ROWS", 25)


@pytest.mark.parametrize("layout", ["lists", "short stripes", "scan"])
def test_results_equal_brute_force(db, request, layout):
    if layout == "short stripes":
        request.getfixturevalue("short_stripes")
    rng = np.random.default_rng(0)
    values = make_skewed_sets(rng, 1200)
    index = db.create_index("sets", "set", containment=layout != "scan")
    index.insert_many(range(1150), values[:1150])
    index.insert_many(range(1150, 1200), values[1150:])
    items = dict(enumerate(map(set, values)))
    queries = [
        *(value[::2] for value in values[::80]),
        *make_skewed_sets(rng, 5),
        [1],
        [-1],
        [-1, 1, 2],
    ]
    for threshold, k in (
        (1, None),
        (0.8, None),
        (2 / 3, None),
        (0.1, None),
        (0.5, 3),
        (0, 7),
        (0, None),
    ):
        results = index.query_many(queries, k, threshold, measure="containment")
        assert list(map(get_scored_ids, results)) == [
            find_expected_hits(items, query, threshold, k) for query in queries
        ]
        assert {hits.recall for hits in results} == {1.0}
    explanation = index.explain(values[3], measure="containment")
    assert explanation.plan == ("scan" if layout == "scan" else "inverted lists")


@pytest.mark.parametrize("has_inverted_index", [True, False])
def test_results_equal_brute_force_with_filters_deletes_and_merges(
    db, small, short_stripes, has_inverted_index
):
    rng = np.random.default_rng(1)
    values, items = make_skewed_sets(rng, 300), {}
    index = db.create_index("sets", "set", containment=has_inverted_index)
    assert query_containment(index, [1], 0) == []
    for start in range(0, 300, 30):
        ids = rng.choice(200, 30, replace=False).tolist()
        index.upsert_many(
            ids[1:], values[start + 1 : start + 30], [{"n": id % 3} for id in ids[1:]]
        )
        index.upsert(ids[0], values[start], {"n": ids[0] % 3})
        items = {id: value for id, value in items.items() if id not in ids}
        items |= zip(ids[1:], values[start + 1 :], strict=False)
        items[ids[0]] = values[start]
        for id in list(items)[::7]:
            assert index.delete(id) and items.pop(id)
        filtered_items = {id: value for id, value in items.items() if id % 3 == 1}
        for query in values[start][::3], values[start + 1][::3]:
            assert query_containment(index, query, 0.6) == find_expected_hits(items, query, 0.6)
            assert query_containment(index, query, 0, 4, where={"n": 1}) == find_expected_hits(
                filtered_items, query, 0, 4
            )
            assert query_containment(index, query, 0.8, 2, where={"n": 1}) == find_expected_hits(
                filtered_items, query, 0.8, 2
            )
    assert db.check() == []


@pytest.mark.parametrize(("overlap", "size"), [(8, 10), (7, 100), (29, 100), (1, 3), (570, 1000)])
def test_every_item_exactly_on_the_threshold_is_found(db, overlap, size):
    index = db.create_index("sets", "set", containment=True, recall=0.5)
    starts = range(0, 300 * 10_000, 10_000)
    index.insert_many(starts, [range(start - start % 997, start + overlap) for start in starts])
    queries = [range(start, start + size) for start in starts]
    results = index.query_many(queries, threshold=overlap / size, measure="containment")
    assert list(map(get_scored_ids, results)) == [[(start, overlap / size)] for start in starts]
    above = np.nextafter(overlap / size, 1)
    assert not any(index.query_many(queries, threshold=above, measure="containment"))


def test_a_quotation_is_found_in_its_book(db):
    rng = np.random.default_rng(2)
    words = [[f"w{word}" for word in rng.zipf(1.2, 20_000)] for _ in range(12)]
    books = db.create_index("books", "text", containment=True)
    books.insert_many(range(12), map(" ".join, words))
    quotation = ", ".join([*words[5][700:720], "misremembered", *words[5][721:740]]).upper()
    items = {id: make_shingles(" ".join(book)) for id, book in enumerate(words)}
    assert query_containment(books, quotation, 0.8) == [
        (5, compute_containment(make_shingles(quotation), items[5]))
    ]
    assert query_containment(books, quotation, 0.01) == find_expected_hits(
        items, make_shingles(quotation), 0.01
    )
    assert books.query(quotation) == []


def test_common_tokens_add_no_candidates(db):
    index = db.create_index("sets", "set", containment=True)
    index.insert_many(range(20_000), ([id, -id - 1, "the", "of", "and"] for id in range(20_000)))
    explanation = index.explain([77, -78, "the", "of", "and"], measure="containment")
    assert (get_scored_ids(explanation.hits), explanation.candidates) == ([(77, 1.0)], 1)


def test_empty_query_matches_only_empty_sets(db):
    index = db.create_index("sets", "set", containment=True)
    index.insert_many(["empty", "full"], [[], [1, 2]])
    assert query_containment(index, [], 0.1) == [("empty", 1.0)]
    assert query_containment(index, [1], 0) == [("full", 1.0), ("empty", 0.0)]


def test_unsupported_measure_raises(db):
    with pytest.raises(lshdb.InvalidValueError, match="measure must be jaccard, not 'containment'"):
        db.create_index("bags", "weighted").query({"a": 1}, measure="containment")
    with pytest.raises(lshdb.InvalidValueError, match="jaccard or containment"):
        db.create_index("sets", "set").query([1], measure="overlap")


@pytest.mark.parametrize(
    "damaged", ["containment_directory", "containment_postings", "containment"]
)
def test_corrupt_inverted_index_is_read_within_bounds(db, monkeypatch, damaged):
    write_stripe, rng = containment.ContainmentIndex._write_stripe, np.random.default_rng(3)

    def write_corrupt_stripe(self, build, start_row):
        write_stripe(self, build, start_row)
        if damaged == "containment":
            build.segment.metadata["containment"][0][3] += 1
            return
        column = build.segment.columns[damaged]
        records = column.to_array(f"u{column.width}")
        noise = rng.integers(2**32, size=len(records)) >> rng.integers(32, size=len(records))
        build.replace_array(damaged, records ^ noise.astype(records.dtype))

    values = make_skewed_sets(rng, 300)
    index = db.create_index("sets", "set", containment=True)
    with monkeypatch.context() as patch:
        patch.setattr(containment.ContainmentIndex, "_write_stripe", write_corrupt_stripe)
        index.insert_many(range(300), values)
    if damaged == "containment":
        with pytest.raises(lshdb.CorruptionError, match="lshdb check"):
            query_containment(index, [1], 0.5)
    else:
        results = index.query_many(values, threshold=0.1, measure="containment", arrays=True)
        assert set(results.ids) <= set(range(300))
    assert damaged in str(db.check())
