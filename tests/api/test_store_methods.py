"""Counting, listing, updating and deleting by filter, and queries that involve stored values."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

import lshdb
from tests.support.scale import OPTIONS, make_values


def fill_index(db, kind, ids, values):
    index = db.create_index("main", kind, **OPTIONS[kind])
    index.insert_many(ids, [values[id] for id in ids], [{"tenant": id % 3} for id in ids])
    return index


def get_ids(results):
    return [result.id for result in results]


def assert_same_value(first, second):
    assert np.asarray(first).tolist() == np.asarray(second).tolist()


@pytest.mark.parametrize("source", ["index", "shards"])
@pytest.mark.parametrize("kind", OPTIONS)
def test_reads_by_filter_and_by_id(tmp_path, small, kind, source):
    values = make_values(kind, 60)
    for shard, ids in enumerate([range(60)] if source == "index" else [range(57), range(57, 60)]):
        with lshdb.open(tmp_path / f"{shard}.lsh", create=True) as db:
            fill_index(db, kind, ids, values).update_meta(ids[0], {"first": True})
            db["main"].delete(4)
    with lshdb.open_shards(tmp_path) if source == "shards" else lshdb.open(db.path) as opened:
        index = opened if source == "shards" else opened["main"]
        expected = [id for id in range(1, 60, 3) if id != 4]
        assert (index.count(), index.count({}), index.count({"tenant": 1})) == (59, 59, 19)
        assert get_ids(index.items({"first": True})) == [0, 57][: 1 + (source == "shards")]
        assert get_ids(index.items({"tenant": 1}, limit=5, after=expected[2])) == expected[3:8]
        assert get_ids(index.items(after=56)) == [57, 58, 59]
        items = index.get_many(iter([58, 4, 1, 58, "1"]))
        assert [item and item.id for item in items] == [58, None, 1, 58, None]
        assert_same_value(items[0].value, index[58].value)

        options = {"recall": 1, "where": {"tenant": {"$ne": 0}}}
        all_hits = index.query(values[1], **options)
        assert len(all_hits) > 1
        assert index.query_by_id(1, include_self=True, **options) == all_hits
        others = [hit for hit in all_hits if hit.id != 1]
        assert index.query_by_id(1, **options) == others
        assert index.query_by_id(1, k=1, **options) == others[:1]
        for hits in (
            index.query(values[1], with_values=True, **options),
            index.query_many([values[2], values[1]], with_values=True, **options)[1],
        ):
            assert list(map(tuple, hits)) == list(map(tuple, all_hits))
            for hit in hits:
                assert_same_value(hit.value, index[hit.id].value)
        record = json.loads(json.dumps(hits.to_dict(), allow_nan=False))
        if kind != "text":  # The JSON form of a value is valid as a query.
            assert index.query(record["hits"][0]["value"], k=1, recall=1)[0].score == pytest.approx(
                index.spec.best_score, abs=1e-6
            )


@pytest.mark.parametrize("kind", OPTIONS)
def test_writes_by_filter(db, small, kind):
    values = make_values(kind, 60)
    index = fill_index(db, kind, range(58), values)
    index.insert(58, values[58], {"tenant": 1})
    assert index.update_meta_where({"tenant": 1}, {"state": "old"}) == 20
    index.update_meta_many([1, 2], [{"state": None}, {"tenant": 1}])
    assert [item.meta for item in index.items(limit=3)] == [
        {"tenant": 0},
        {"tenant": 1, "state": None},
        {"tenant": 1},
    ]
    assert index.delete_where({"state": "old"}) == 19
    assert index.delete_where({"state": "old"}) == 0
    assert list(index) == [id for id in range(58) if id % 3 != 1 or id == 1]
    assert 58 not in get_ids(index.query(values[58], recall=1))
    assert db.check() == []


def test_pages_cover_every_item_once(db):
    index = db.create_index("sets", "set")
    index.insert_many(range(20_000), [[0]] * 20_000, [{"n": id % 7} for id in range(20_000)])
    ids, page = [], []
    while page := get_ids(index.items({"n": {"$ne": 0}}, 9000, page[-1] if page else None)):
        ids += page
    assert ids == [id for id in range(20_000) if id % 7]
    assert list(index.items(limit=0)) == []


def test_invalid_arguments_raise_and_write_nothing(db):
    index = fill_index(db, "set", range(8), make_values("set", 8))
    for where in None, {}, {"$and": [{}]}, {"$or": [{"tenant": 1}, {}]}:
        with pytest.raises(lshdb.InvalidValueError, match="delete_where needs a filter"):
            index.delete_where(where)
        with pytest.raises(lshdb.InvalidValueError, match="update_meta_where needs a filter"):
            index.update_meta_where(where, {"n": 1})
    for call in (
        lambda: index.items(after=99),
        lambda: index.query_by_id(99),
        lambda: index.update_meta_many([1, 99], [{"n": 1}] * 2),
    ):
        with pytest.raises(lshdb.NotFoundError, match="99"):
            call()
    with pytest.raises(lshdb.InvalidValueError, match="limit"):
        index.items(limit=-1)
    with pytest.raises(lshdb.InvalidValueError, match="get_many"):
        index.query_many([[0]], arrays=True, with_values=True)
    assert index.count({"n": {"$exists": False}}) == 8
    assert index.delete_where({"$not": {"$id": []}}) == 8
    assert (index.count({"n": 1}), list(index.items(limit=1)), index.get_many([1])) == (
        0,
        [],
        [None],
    )


def test_to_dict_converts_typed_values(db):
    index = db.create_index("sets", "set")
    meta = {"at": datetime(2024, 1, 2, tzinfo=UTC), "price": Decimal("1.50"), "x": [b"a", np.nan]}
    index.insert(id := UUID(int=5), [7], meta)
    expected_meta = {"at": "2024-01-02T00:00:00Z", "price": "1.50", "x": ["YQ==", None]}
    hits = index.query([7], recall=1, where={"$id": [id]})
    assert (hits[0].id, hits[0].meta["price"]) == (id, Decimal("1.50"))
    assert hits.to_dict() == {
        "hits": [{"id": str(id), "score": 1.0, "meta": expected_meta}],
        "recall": 1.0,
        "guaranteed": True,
    }
    assert index[id].to_dict() == {"id": str(id), "value": [7], "meta": expected_meta}


def test_properties_are_stored_and_copied(path, db):
    index = db.create_index("sets", "set")
    index.set_properties({"model": {"name": "small"}})
    index.properties["model"].clear()
    with lshdb.open(path, readonly=True) as other:
        assert other["sets"].properties == index.properties == {"model": {"name": "small"}}
