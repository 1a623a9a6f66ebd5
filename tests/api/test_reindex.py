"""Loading in steps, and reindexing."""

import random
import threading

import pytest

import lshdb
from tests.support.oracle import get_scored_ids, make_shingles, search_brute_force


def make_sets(count):
    return [set(range(start, start + 20)) for start in range(count)]


def fail_after(values, count):
    yield from values[:count]
    raise OSError("the source failed")


def test_a_failed_load_keeps_whole_steps_and_resumes(db, small):
    index, values = db.create_index("sets", "set"), make_sets(100)
    with pytest.raises(OSError, match="failed"):
        index.load(range(100), fail_after(values, 75), step=30)
    assert list(index) == list(range(60))
    reordered = [sorted(value, reverse=True) for value in values]
    assert index.load(range(100), reordered, step=25) == 40
    assert [(item.id, item.value) for item in index.items()] == list(enumerate(values))
    assert index.load(range(100), values) == 0


@pytest.mark.parametrize(("value", "meta"), [("other", None), ("two", {"new": 1})])
def test_a_load_does_not_skip_an_id_with_other_content(db, value, meta):
    index = db.create_index("docs", "text")
    index.insert(2, "two")
    with pytest.raises(lshdb.ExistsError, match=r"first 2 items are stored.*id 2 is stored with"):
        index.load([0, 1, 2, 3], ["a", "b", value, "d"], [None, None, meta, None], step=2)
    assert list(index) == [2, 0, 1]


def test_reindex_changes_the_spec_and_keeps_the_items(db, small):
    index = db.create_index("docs", "text")
    texts = {f"t{n}": " ".join(f"w{word}" for word in range(n, n + 12)) for n in range(90)}
    index.insert_many(list(texts), texts.values(), ({"n": n} for n in range(90)))
    index.delete("t7")
    index.insert("last", texts["t8"])
    items, old_spec = list(index.items()), index.spec
    index.reindex(threshold=0.5, shingle="word:1")
    assert list(index.items()) == items
    assert index.spec == db.create_index("new", "text", threshold=0.5, shingle="word:1").spec
    assert (index.spec.rows, index.spec.tables) != (old_spec.rows, old_spec.tables)
    model = {item.id: make_shingles(item.value, "word:1") for item in items}
    assert get_scored_ids(index.query(texts["t8"])) == search_brute_force(model, model["t8"], 0.5)


def test_reindex_keeps_rows_and_tables_unless_a_banding_option_changes(db):
    index = db.create_index("sets", "set", rows=3, tables=7)
    index.reindex(seed=5)
    assert (index.spec.seed, index.spec.rows, index.spec.tables) == (5, 3, 7)
    index.reindex(rows=6)
    assert (index.spec.seed, index.spec.rows, index.spec.tables) == (5, 6, 16)


@pytest.mark.parametrize("options", [{"kind": "text"}, {"threshold": 2}, {"treshold": 0.5}])
def test_an_invalid_reindex_changes_nothing(db, options):
    index = db.create_index("sets", "set")
    index.insert(1, {1, 2})
    old_spec = index.spec
    with pytest.raises(lshdb.Error, match=next(iter(options))):
        index.reindex(**options)
    assert (index.spec, len(index)) == (old_spec, 1)


def test_a_snapshot_is_unaffected_by_a_concurrent_reindex(db, small):
    index = db.create_index("sets", "set")
    index.insert_many(range(200), make_sets(200))
    with db.snapshot():
        writer = threading.Thread(target=index.reindex, kwargs={"threshold": 0.95, "seed": 1})
        writer.start()
        writer.join()
        assert [hit.id for hit in index.query(range(20))] == [0, 1, 2]
    assert [hit.id for hit in index.query(range(20))] == [0]


@pytest.mark.parametrize(("existing_count", "expected_sizes"), [(0, [700]), (3000, [3000, 700])])
def test_a_load_merges_the_segments_of_its_steps(existing_count, expected_sizes, db, small):
    index = db.create_index("docs", "text", rows=1, tables=2)
    texts = [
        f"{row} " + random.Random(row).randbytes(200).hex() for row in range(existing_count + 700)
    ]
    index.insert_many(range(existing_count), texts[:existing_count])
    assert index.load(range(len(texts)), texts, step=100) == 700
    stats = index.stats()
    assert ([segment["items"] for segment in stats["segments"]], stats["merging"]) == (
        expected_sizes,
        False,
    )
    assert [item.value for item in index.items()] == texts
    assert db.check() == []


def test_properties_survive_reindex_compact_backup_and_merge(db, tmp_path):
    index = db.create_index("sets", "set")
    index.insert(1, {1, 2})
    index.set_properties({"fields": ["title"]})
    index.reindex(threshold=0.5)
    db.compact()
    db.backup(tmp_path / "copy")
    with lshdb.open(tmp_path / "merged", create=True) as merged:
        merged.merge(tmp_path / "copy")
        assert merged["sets"].properties == {"fields": ["title"]}
