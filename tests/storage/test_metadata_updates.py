"""Metadata updates, which are stored as header patches until a merge applies them."""

import random
from unittest.mock import patch

import pytest

import lshdb
from lshdb.families.minhash import MinHash


def count_patches(index):
    return index._read(lambda state: [len(each.patches) for each in state.segments.states])


@pytest.mark.parametrize("seed", range(3))
def test_updates_keep_order_and_survive_merges_that_span_commits(seed, small, db):
    rng, model = random.Random(seed), {}
    index = db.create_index("items", "set", rows=2, tables=2)
    updates_during_merges = 0
    for turn in range(70):
        ids = range(1000 * turn, 1000 * turn + rng.choice([1, 5, 40, 90]))
        metas = [rng.choice([None, {"text": f"the text of the item {id}"}]) for id in ids]
        index.insert_many(ids, [[id] for id in ids], metas)
        model |= dict(zip(ids, metas, strict=True))
        updates_during_merges += index.stats()["merging"]
        ids = rng.choices(list(model), k=rng.choice([1, 3, 60]))
        changes = [{rng.choice(["text", "tag"]): f"updated in turn {turn}" * 3} for _ in ids]
        index.update_meta_many(ids, changes)
        for id, each in zip(ids, changes, strict=True):
            model[id] = (model[id] or {}) | each
        for id in rng.sample(list(model), min(len(model) - 1, rng.choice([0, 2, 25]))):
            del model[id]
            ids.append(id)
        index.delete_many([id for id in ids if id not in model])
        assert [(item.id, item.meta) for item in index.items()] == list(model.items())
        assert max(count_patches(index), default=0) <= 4
        assert turn % 10 or db.check() == []
    assert updates_during_merges >= 5
    assert [hits[0].meta for hits in index.query_many([id] for id in model)] == [*model.values()]
    assert [index[id].meta for id in model] == [*model.values()]
    db.compact()
    assert count_patches(index) == [0]
    assert [(item.id, item.meta) for item in index.items()] == list(model.items())


def test_an_update_hashes_no_value(db):
    index = db.create_index("items", "text")
    index.insert_many(range(2000), map(str, range(2000)))
    index.insert("buffered", "a buffered item")
    with patch.object(MinHash, "keys", side_effect=AssertionError):
        index.update_meta_many(["buffered", *range(2000)], [{"seen": True}] * 2001)
    assert all(item.meta == {"seen": True} for item in index.items())
    assert index.query("1234")[0].meta == {"seen": True}


@pytest.mark.parametrize(
    ("ids", "changes", "error", "message"),
    [
        ([1, "absent"], [{"a": 1}, {"a": 1}], lshdb.NotFoundError, "no item 'absent'"),
        ([1, 2], [{"a": 1}, ["a"]], lshdb.InvalidTypeError, "item 2: .* not list"),
        ([1, 2], [{"a": 1}, {"a": object()}], lshdb.InvalidTypeError, "item 2: .*object"),
        ([1, 2], [{"a": 1}, {"a": "x" * 2**20}], lshdb.LimitError, "item 2: metadata takes"),
        ([1, 2], [{"a": 1}], lshdb.InvalidValueError, "changes ended after 1"),
    ],
)
def test_a_failed_update_writes_nothing(ids, changes, error, message, db):
    index = db.create_index("items", "set")
    index.insert_many(range(300), [[row] for row in range(300)])
    with pytest.raises(error, match=message):
        index.update_meta_many(ids, changes)
    assert all(item.meta is None for item in index.items())


def test_rows_are_updated_and_deleted_in_segments_and_in_the_write_buffer(db):
    index = db.create_index("items", "set")
    for ids in range(600), range(600, 900), range(900, 910):
        index.insert_many(ids, [[id] for id in ids])
    updated, deleted = [905, 0, 599, 600], [909, 1, 899, 900, 600]
    assert index.update_meta_where({"$id": updated}, {"a": 1}) == 4
    assert index.delete_where({"$id": deleted}) == 5
    expected = [(id, {"a": 1} if id in updated else None) for id in range(910) if id not in deleted]
    assert [(item.id, item.meta) for item in index.items()] == expected
