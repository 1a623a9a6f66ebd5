"""Opening, writing and reading through the public API."""

import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import lshdb
from lshdb.common import limits
from tests.support.oracle import compute_jaccard, get_scored_ids, make_shingles
from tests.support.scale import OPTIONS


@pytest.fixture
def sets(db):
    return db.create_index("sets", "set", threshold=0.5)


def test_scores_are_exact_and_the_threshold_is_inclusive(path):
    with lshdb.open(path, create=True) as db:
        index = db.create_index("sets", "set", threshold=0.5)
        index.insert_many(["five", "four"], [set("abcdf"), set("abcd")], [None, {"n": 4}])
        assert get_scored_ids(index.query(set("ab"), recall=1)) == [("four", 0.5)]
    with lshdb.open(path, readonly=True) as db:
        assert db["sets"].query(set("abc"), k=1) == [lshdb.Hit("four", 0.75, {"n": 4})]


def test_set_value_accepts_any_iterable(sets):
    iterables = [{1, 2, 3}, [3, 1, 1, 2], iter((1, 2, 3)), np.array([1, 2, 3], ">i2"), range(1, 4)]
    sets.insert_many(range(5), iterables)
    sets.insert(5, ["1", "2", "3"])
    assert get_scored_ids(sets.query([np.int8(1), 2, 3], threshold=1)) == [(n, 1) for n in range(5)]
    assert [sets[n].value for n in range(5)] == [{1, 2, 3}] * 5


@pytest.mark.parametrize("value", ["a bare string", b"bytes", 7, [1.5], [None], [[1]], [2**70]])
def test_invalid_set_reports_its_item_and_rolls_back_the_batch(sets, value):
    with pytest.raises(lshdb.Error, match="'bad'") as raised:
        sets.insert_many([*range(3000), "bad"], [*([n] for n in range(3000)), value])
    assert isinstance(raised.value, TypeError | ValueError)
    assert (raised.value.id, raised.value.row, len(sets)) == ("bad", 3000, 0)


@pytest.mark.parametrize("count", [0, 300])
def test_ids_keep_their_type(sets, count):
    ids = [1, "1", -(2**63), 2**64 - 1, "", "é" * 100, np.int16(9), *range(100, 100 + count)]
    sets.insert_many(ids, [[0]] * len(ids))
    expected = [1, "1", -(2**63), 2**64 - 1, "", "é" * 100, 9, *range(100, 100 + count)]
    for returned_ids in list(sets), [hit.id for hit in sets.query([0])]:
        assert list(map(repr, returned_ids)) == list(map(repr, expected))
    assert sets.query_many([[0], [5]], arrays=True).ids.tolist() == expected


@pytest.mark.parametrize("id", [1.0, True, None, b"x", (1,), 2**64, "x" * (limits.ID_BYTES + 1)])
def test_invalid_ids_are_rejected(sets, id):
    with pytest.raises(lshdb.Error, match=r"an id|64 bits"):
        sets.insert(id, [1])
    with pytest.raises(lshdb.Error, match=r"an id|64 bits"):
        sets.insert_many([0, id], [[1], [1]])
    assert len(sets) == 0


@pytest.mark.parametrize("count", [2, 1000])
def test_insert_rejects_existing_and_repeated_ids(sets, count):
    sets.insert("taken", [1])
    for repeated in "taken", 0:
        with pytest.raises(lshdb.ExistsError, match=repr(repeated)):
            sets.insert_many([*range(count), repeated], [[2]] * (count + 1))
    assert list(sets.items()) == [("taken", {1}, None)]


def test_iterables_of_unequal_length_are_rejected(sets):
    with pytest.raises(ValueError, match="values ended after 999"):
        sets.insert_many(range(1000), ([n] for n in range(999)))
    assert len(sets) == 0


@pytest.mark.parametrize("kind", OPTIONS)
def test_oversized_lazy_value_raises_limit_error(db, kind):
    index = db.create_index("main", kind, **OPTIONS[kind])
    for value in iter(range(10**9)), range(10**9), range(10**30):
        with pytest.raises(lshdb.LimitError, match="item 1"):
            index.insert(1, value)
        with pytest.raises(lshdb.LimitError, match="query 0"):
            index.query_many([value])


def test_infinite_iterable_raises_limit_error(db, sets, monkeypatch):
    monkeypatch.setattr(limits, "VALUE_BYTES", 100_000)
    weighted = db.create_index("weighted", "weighted")
    for call in (
        lambda: sets.insert(1, itertools.count()),
        lambda: sets.query(itertools.repeat("token")),
        lambda: weighted.insert(
            1, SimpleNamespace(items=lambda: zip(itertools.count(), itertools.repeat(1.0)))
        ),
        lambda: sets.query([1], where={"n": {"$in": itertools.count()}}),
        lambda: lshdb.open_shards(itertools.repeat("shard.lsh")),
    ):
        with pytest.raises(lshdb.LimitError):
            call()
    sets.insert(1, iter(range(1000)))
    assert sets[1].value == set(range(1000))


@pytest.mark.parametrize("array", [np.zeros((2, 2), int), np.zeros((2, 1), int), np.array(0)])
def test_ids_and_metas_must_be_one_dimensional(sets, array):
    for call in (
        lambda: sets.delete_many(array),
        lambda: sets.insert_many(array, [[1], [2]]),
        lambda: sets.upsert_many([1, 2], [[1], [2]], array),
    ):
        with pytest.raises(lshdb.InvalidTypeError, match=r"(ids|metas) must be"):
            call()


def test_error_fields_survive_pickling(sets):
    with pytest.raises(lshdb.InvalidTypeError) as raised:
        sets.insert_many(["a", "b"], [[1], 2])
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.id, error.row, error.subject) == ("b", 1, "item 'b'")
    assert str(error) == f"item 'b': {error.message}. Nothing was written."


@pytest.mark.parametrize("library", ["pyarrow", "polars", "pandas", "pandas-arrow"])
@pytest.mark.parametrize("list_type", [pa.list_(pa.float32(), 4), pa.list_(pa.float64())], ids=str)
def test_frame_columns_equal_python_lists(db, library, list_type):
    vectors = np.random.default_rng(0).random((600, 4), np.float32).tolist()
    metas = [{"n": row, "name": f"n{row}"} for row in range(600)]
    tokens = [list(range(row % 3 + 1)) for row in range(600)]
    table = pa.Table.from_pylist(metas).append_column("vector", pa.array(vectors, list_type))
    table = table.append_column("tokens", pa.array(tokens))
    table = pa.concat_tables([table.slice(0, 100), table.slice(100)])

    def convert_table(table):
        if library == "polars":
            return pl.from_arrow(table, rechunk=False)
        types_mapper = pd.ArrowDtype if library == "pandas-arrow" else None
        return table if library == "pyarrow" else table.to_pandas(types_mapper=types_mapper)

    frame = convert_table(table)
    index = db.create_index("vectors", "euclidean", dim=4)
    index.insert_many(frame["name"], frame["vector"], convert_table(table.select(["n", "name"])))
    stored = [(id, value.tolist(), meta) for id, value, meta in index.items()]
    assert stored == [
        (meta["name"], *pair) for meta, *pair in zip(metas, vectors, metas, strict=True)
    ]
    assert index.query_many(frame["vector"], 1, recall=1) == index.query_many(vectors, 1, recall=1)
    assert index.delete_many(frame["name"]) == 600
    sets = db.create_index("sets", "set")
    sets.insert_many(frame["n"], frame["tokens"])
    assert list(sets.items()) == [(row, set(tokens[row]), None) for row in range(600)]
    for invalid in None, [1, 2, None, 4]:
        column = convert_table(pa.table({"v": pa.array([*vectors, invalid], list_type)}))["v"]
        with pytest.raises(lshdb.Error, match="item 600"):
            index.insert_many(range(601), column)


def test_threshold_query_returns_all_matches(sets):
    sets.insert_many(range(500), [[*range(10), -n] for n in range(1, 501)])
    assert [hit.id for hit in sets.query(range(10))] == list(range(500))


def test_upserting_one_id_leaves_one_item_and_a_bounded_file(db):
    index = db.create_index("docs", "text")
    for number in range(1000):
        index.upsert("one", f"version {number} " * 100)
    assert (len(index), index.query("version 998 " * 100)) == (1, [])
    assert get_scored_ids(index.query("version 999 " * 100)) == [("one", 1)]
    assert db.stats()["file_bytes"] < 200_000


def test_missing_items(sets):
    sets.insert("here", [1])
    assert (sets.get("gone"), "gone" in sets, sets.delete("gone")) == (None, False, False)
    with pytest.raises(KeyError, match="gone"):
        sets["gone"]
    assert (sets.delete_many(["here", "here", "gone"]), len(sets)) == (1, 0)


def test_unknown_path_name_or_option_raises(path, db, sets):
    with pytest.raises(FileNotFoundError, match="create=True"):
        lshdb.open(path.with_name("typo.lsh"))
    assert not path.with_name("typo.lsh").exists()
    with pytest.raises(KeyError, match="'sets'"):
        db["stes"]
    with pytest.raises(TypeError, match="treshold"):
        db.create_index("other", "text", treshold=0.5)
    with pytest.raises(ValueError, match="txt"):
        db.create_index("other", "txt")
    assert list(db) == ["sets"]


@pytest.mark.parametrize(("kind", "options"), [("text", {}), ("set", {"seed": 1})])
def test_exist_ok_shows_both_specs_when_they_differ(db, sets, kind, options):
    with pytest.raises(lshdb.ExistsError):
        db.create_index("sets", "set")
    assert db.create_index("sets", "set", exist_ok=True).spec == sets.spec
    with pytest.raises(lshdb.SpecError, match=rf"kind='set'.*seed=0.*kind='{kind}'"):
        db.create_index("sets", kind, exist_ok=True, **options)


def test_dropped_index_name_can_be_reused(db, sets):
    sets.insert_many(range(300), [[1]] * 300)
    db.drop_index("sets")
    assert "sets" not in db
    with pytest.raises(KeyError):
        len(sets)
    assert len(db.create_index("sets", "text")) == 0


def test_closed_and_readonly_databases_raise(path, db, sets):
    with lshdb.open(path, readonly=True) as reader, pytest.raises(lshdb.ReadOnlyError):
        reader["sets"].insert(1, [1])
    db.close()
    with pytest.raises(lshdb.ClosedError):
        sets.query([1])


def test_unknown_format_version_is_named_in_the_error(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lshdb.storage.catalog.FORMAT_VERSION", 99)
        lshdb.open(path, create=True).close()
    with pytest.raises(lshdb.FormatError, match="version 99"):
        lshdb.open(path)


class Parity(lshdb.Family):
    """Buckets that are no good, but easy to predict."""

    name = "parity"
    kinds = ("set",)

    @classmethod
    def draw(cls, spec):
        return {"salt": spec.seed}

    @classmethod
    def collision_probability(cls, spec, score):
        return 1.0

    def keys(self, values):
        return (np.diff(values.starts)[:, None] + self.parameters["salt"]) % 2


def test_registered_family_is_used_and_required(path, monkeypatch):
    with monkeypatch.context() as patch, lshdb.open(path, create=True) as db:
        patch.setattr("lshdb.families._registered_families", {})
        lshdb.register_family(Parity)
        index = db.create_index("own", "set", family="parity", rows=1, tables=1, threshold=0.5)
        index.insert_many(range(300), map(range, range(300)))
        assert get_scored_ids(index.query(range(4))) == [(4, 1), (6, 4 / 6), (2, 0.5), (8, 0.5)]
    with lshdb.open(path) as db, pytest.raises(lshdb.UnknownFamilyError, match="'parity'"):
        db["own"]


@pytest.mark.parametrize("padding", [1, 400], ids=["plain", "compressed"])
def test_values_of_equal_size_are_scored_separately(db, padding):
    middle = " e f" * padding
    texts = [f"{first} b c{middle} d {last}" for first in "ax" for last in "yyzz"]
    index = db.create_index("docs", "text", threshold=0.1)
    index.insert_many(range(400), texts * 50)
    scores = [compute_jaccard(make_shingles(texts[0]), make_shingles(text)) for text in texts * 50]
    assert {hit.id: hit.score for hit in index.query(texts[0], recall=1)} == dict(enumerate(scores))
