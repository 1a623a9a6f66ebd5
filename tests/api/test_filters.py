"""`where=`, as a post-filter on decoded metadata and as a lookup in the metadata columns."""

import operator
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import reduce
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lshdb
from lshdb.common import limits, term_layout
from lshdb.search import cold_start
from lshdb.state.definition import IndexDefinition
from lshdb.storage import lazy_metadata_columns
from tests.support.filter_oracle import evaluate_filter

METAS = [
    {"n": 1, "lang": "en", "tags": ["a"]},
    {"n": 2.5, "lang": "de"},
    {"n": "3", "lang": None},
    {"n": True},
    None,
    {"n": 1.0, "lang": "en"},
]


@pytest.fixture
def index(db, small):
    index = db.create_index("sets", "set")
    for id, meta in enumerate(METAS):
        index.insert(id, range(20 + id), meta)
    return index


@pytest.mark.parametrize("options", [{}, {"threshold": 0, "k": 5}])
@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ({"lang": "en"}, [0, 5]),
        ({"n": 1}, [0, 5]),
        ({"n": True}, [3]),
        ({"tags": ["a"]}, [0]),
        ({"lang": None}, [2, 3, 4]),
        ({"lang": {"$ne": "en"}}, [1, 2, 3, 4]),
        ({"lang": {"$in": ("de", "fr")}}, [1]),
        ({"lang": {"$in": []}}, []),
        ({"n": {"$gt": 1}}, [1]),
        ({"n": {"$gte": 1, "$lt": 2.5}}, [0, 5]),
        ({"n": {"$lte": 2.5}, "lang": {"$lt": "e"}}, [1]),
    ],
)
def test_operators(index, options, where, ids):
    assert [hit.id for hit in index.query(range(20), where=where, recall=1, **options)] == ids


@pytest.mark.parametrize("threshold", [0, 0.8])
def test_filter_applies_before_truncation_to_k(index, threshold):
    [hits] = index.query_many([range(20)], k=2, threshold=threshold, where={"lang": None}, recall=1)
    assert [hit.id for hit in hits] == [2, 3]


@pytest.mark.parametrize(
    "where",
    [
        *("lang", {1: 1}, {"$nor": []}, {"$or": []}, {"$and": {"n": 1}}, {"$not": [1]}),
        *({"$id": "a"}, {"n": {"$like": 1}}, {"n": {"$in": "en"}}, {"n": {"$gt": None}}),
        *({"n": {"$exists": 1}}, {"n": {"$eq": 1, "m": 2}}, {"n": {1, 2}}, {"n": "\udc80"}),
    ],
)
def test_malformed_filter_raises(index, where):
    with pytest.raises(lshdb.Error, match=r"where=|\$"):
        index.query(range(20), where=where)


@pytest.mark.parametrize("meta", [{1: 2}, {"a": {1, 2}}, {"a": 2**64}, {"a": "\udc80"}, "text"])
def test_unstorable_metadata_is_rejected(index, meta):
    with pytest.raises(lshdb.Error, match="'bad'"):
        index.insert_many(["good", "bad"], [[1], [2]], [None, meta])
    assert len(index) == len(METAS)


NUMBERS = [*range(-15, 15), 0.5, -2.0, 2**53, 2**53 + 1, float("inf")]
VALUES = [*NUMBERS, float("nan"), *"abcdef", b"a", None, [1], {"a": 1}]


@pytest.mark.parametrize("stored", [VALUES, VALUES[:32]], ids=["mixed", "floats"])
def test_field_with_many_values_matches_python_operators(db, small, stored):
    index = db.create_index("sets", "set")
    values = [*stored, *reversed(stored)]
    index.insert_many(range(len(values)), [[0]] * len(values), [{"v": value} for value in values])

    def query_ids(condition):
        return [hit.id for hit in index.query([0], k=999, threshold=0, where={"v": condition})]

    @given(st.lists(st.sampled_from([*NUMBERS, "c", None, [1], 99]), max_size=20))
    def check_membership(members):
        assert query_ids({"$in": members}) == [
            n for n, value in enumerate(values) if value in members
        ]

    @given(st.sampled_from(["gt", "ge", "lt", "le"]), st.sampled_from([*NUMBERS, 0.25, "c"]))
    def check_ordering(name, bound):
        types, compare = str if bound == "c" else int | float, getattr(operator, name)
        expected = [n for n, v in enumerate(values) if isinstance(v, types) and compare(v, bound)]
        assert query_ids({f"${name}".replace("e", "te"): bound}) == expected

    check_membership()
    check_ordering()


def test_filter_limits(index):
    nested = reduce(lambda where, _: {"$not": where}, range(limits.FILTER_DEPTH), {"lang": "de"})
    assert index.count(nested) == 1
    cyclic = {}
    cyclic["$and"] = [cyclic, cyclic]
    wide = {"$or": [{"n": 1}] * limits.FILTER_CONDITIONS}
    for where in {"$not": nested}, cyclic, wide, {"$id": range(10**9)}:
        with pytest.raises(lshdb.LimitError, match="where="):
            index.count(where)


NOON = datetime(2024, 5, 1, 12)
LONG = "x" * 200
ORDERED = [
    *(0, -0.0, 1, 1.0, -1, 2.5, 19.9, -19.9, 127, 128, -32, -33, -129, 70_000, -70_000, 1e-300),
    *(2**53, 2**53 + 1, -(2**53) - 1, 2**63 - 1, 2**63, float(2**63), 2**64 - 1, float(2**64)),
    *(-(2**63), 1 - 2**63, -float(2**63), float("inf"), float("-inf")),
    *map(Decimal, ["0", "1.00", "2.50", "19.90", "-19.9", "-19.91", "19.9000000000000000001"]),
    *map(Decimal, [2**53 + 1, 2**64 + 1, f"{2**63}.5", "1e40", "-1e40", "1e-300", "Infinity"]),
    *("", "a", "a\0", "ab", "é", "x" * 31, "x" * 32, "x" * 128, "x" * 129, "y" * 300),
    *(f"{LONG}a{LONG}", f"{LONG}b{LONG}", b"", b"a", b"\xff", LONG.encode()),
    *(NOON, NOON + timedelta(microseconds=1), NOON.replace(year=1900), NOON.replace(tzinfo=UTC)),
    NOON.replace(hour=14, tzinfo=timezone(timedelta(hours=2))),
    NOON.replace(tzinfo=timezone(timedelta(hours=-5))),
    *(NOON.date(), date(1969, 1, 1), UUID(int=1), UUID(int=2**127)),
]
SCALARS = [*ORDERED, None, True, False, float("nan")]
CONTAINERS = [[], {}, [1, "a"], [1.0, "a"], ["a", 1], [[1], {"b": 1}], {"b": 1}, {"b": None}]
CONTAINERS += [[1], {"b": {"c": 1}}, list(range(300))]
LONG_KEY = "k" * 127
KEYS = ["a", "b", "a.b", "", LONG_KEY, LONG]
FIELDS = [*KEYS, "a", "a", "a.b.c", "b.b", "a.", f"{LONG_KEY}.b", f"a.{LONG}", "absent"]


def draw_value(rng, depth=0):
    choice = rng.random()
    if choice < 0.6 or depth == 2:
        return rng.choice(SCALARS)
    if choice < 0.7:
        return rng.choice(CONTAINERS)
    if choice < 0.85:
        return [draw_value(rng, depth + 1) for _ in range(rng.randrange(8))]
    return draw_meta(rng, depth + 1)


def draw_meta(rng, depth=0):
    return {key: draw_value(rng, depth) for key in rng.sample(KEYS, rng.randrange(5))}


def draw_condition(rng):
    operands = {
        **{name: rng.choice(SCALARS + CONTAINERS) for name in ("$eq", "$ne", "$contains")},
        **{name: rng.sample(SCALARS + CONTAINERS, rng.randrange(9)) for name in ("$in", "$nin")},
        **{name: rng.choice(ORDERED) for name in ("$gt", "$gte", "$lt", "$lte")},
        "$exists": rng.random() < 0.5,
    }
    condition = dict(rng.sample(list(operands.items()), rng.choice([1, 1, 2])))
    return {"$not": condition} if rng.random() < 0.1 else condition


def draw_filter(rng, depth=0):
    choice = rng.random()
    if choice < 0.55 or depth == 3:
        return {rng.choice(FIELDS): draw_condition(rng)}
    if choice < 0.6:
        return {"$id": rng.sample(range(400), 150)}
    if choice < 0.7:
        return {"$not": draw_filter(rng, depth + 1)}
    children = [draw_filter(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    return {rng.choice(["$and", "$or"]): children}


def assert_matches_oracle(index, metas, where):
    expected = [id for id, meta in metas.items() if evaluate_filter(where, id, meta)]
    assert [item.id for item in index.items(where)] == expected, where
    assert [hit.id for hit in index.query([0], where=where)] == expected, where  # Post-filter.


def test_every_pair_of_values_compares_as_the_oracle_does(db):
    index = db.create_index("sets", "set")
    metas = {id: {"v": v, "list": [v]} for id, v in enumerate(SCALARS + CONTAINERS)}
    index.insert_many(list(metas), [[0]] * len(metas), metas.values())
    for operand in SCALARS + CONTAINERS:
        assert_matches_oracle(index, metas, {"v": {"$eq": operand}})
        assert_matches_oracle(index, metas, {"list": {"$contains": operand}})
    for operand in ORDERED:
        for name in "$gt", "$gte", "$lt", "$lte":
            assert_matches_oracle(index, metas, {"v": {name: operand}})


def test_random_filters_match_the_oracle_across_writes(db, monkeypatch):
    monkeypatch.setattr(term_layout, "MAX_STRIPE_ROWS", 100)
    rng = random.Random(0)
    index = db.create_index("sets", "set")
    metas = {id: draw_meta(rng) if id % 9 else None for id in range(340)}
    for ids in range(300), range(300, 340):  # A segment, and the write buffer.
        index.insert_many(ids, [[0]] * len(ids), map(metas.get, ids))
    for round_index in range(5):
        for _ in range(50):
            assert_matches_oracle(index, metas, draw_filter(rng))
        changes = {id: draw_meta(rng) for id in rng.sample(list(metas), 80 >> round_index)}
        index.update_meta_many(list(changes), changes.values())
        metas |= {id: (metas[id] or {}) | changes[id] for id in changes}
        where = {"$id": rng.sample(range(340), 30), **draw_filter(rng)}
        deleted_ids = [id for id in metas if evaluate_filter(where, id, metas[id])]
        assert index.delete_where(where) == len(deleted_ids)
        metas = {id: meta for id, meta in metas.items() if id not in deleted_ids}
        if round_index == 3:
            db.compact()
    assert db.check() == []


def test_concurrent_first_queries_find_their_own_items(db, monkeypatch):
    monkeypatch.setattr(cold_start, "MIN_READER_ROWS", 1)
    index = db.create_index("sets", "set")
    index.insert_many(range(400), [[0]] * 400, [{"n": id % 200} for id in range(400)])
    with ThreadPoolExecutor(16) as pool:
        results = pool.map(lambda n: index.query([0], 5, 0, where={"n": n}), range(200))
        assert [[hit.id for hit in hits] for hits in results] == [[n, n + 200] for n in range(200)]


def test_thousands_of_keys_take_space_in_proportion_to_the_metadata(db):
    index = db.create_index("sets", "set")
    metas = [{f"key{(3 * row + n) % 9000}": row for n in range(3)} for row in range(6000)]
    index.insert_many(range(6000), [[0]] * 6000, metas)
    assert [item.id for item in index.items({"key8999": {"$gte": 0}})] == [2999, 5999]
    [segment] = index._read(lambda state: state.reader.segments)
    assert sum(segment.columns[name].byte_count for name in term_layout.COLUMNS) < 30 * 18_000


def test_stripe_ends_at_the_term_limit(db):
    index = db.create_index("sets", "set")
    metas = ({"list": list(range(250 * row, 250 * row + 250))} for row in range(1100))
    index.insert_many(range(1100), [[0]] * 1100, metas)
    [segment] = index._read(lambda state: state.reader.segments)
    assert segment.columns["meta_stripes"].row_count == 2
    for row in 0, 1047, 1048, 1049, 1099:
        assert [item.id for item in index.items({"list": {"$contains": 250 * row}})] == [row]


@pytest.mark.parametrize("stripe_rows", [100, 1 << 16], ids=["temporary-file", "heap"])
def test_segment_without_columns_is_indexed_once_for_all_threads(db, monkeypatch, stripe_rows):
    index = db.create_index("sets", "set")
    with monkeypatch.context() as patch:
        patch.setattr(IndexDefinition, "segment_builders", [])
        index.insert_many(range(300), [[0]] * 300, [{"n": id % 30, "m": 1} for id in range(300)])
    monkeypatch.setattr(term_layout, "MAX_STRIPE_ROWS", stripe_rows)
    run_builders, built_segments = lazy_metadata_columns.run_builders, []

    def record_build(builders, segment, factory):
        built_segments.append(segment)
        time.sleep(0.02)  # The other threads arrive during the build.
        run_builders(builders, segment, factory)

    monkeypatch.setattr(lazy_metadata_columns, "run_builders", record_build)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda n: index.count({"n": n}), range(16))) == [10] * 16
    index.insert(300, [0])
    index.delete_many([0, 300])
    assert (index.count({"m": 1}), len(built_segments)) == (299, 1)
    db.compact()
    assert (index.count({"m": 1}), len(built_segments)) == (299, 1)


def test_iterator_in_a_filter_is_read_once(index):
    audit = index.audit([range(20)], recall=1, where={"lang": {"$in": iter(["en"])}})
    assert audit == index.audit([range(20)], recall=1, where={"lang": "en"})
