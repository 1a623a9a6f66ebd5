"""No byte that came from a deleted item reaches a backup or the target of a database merge."""

from itertools import pairwise, starmap
from unittest.mock import patch

import numpy as np
import pytest

import lshdb
from lshdb.families.minhash import MinHash
from tests.support.kinds import CASES
from tests.support.storage import find_data_file, get_index_state

INDEX_OPTIONS = {name: case.options for name, case in CASES.items()}
INDEX_OPTIONS["containment"] = {"kind": "set", "containment": True}


def copy_database(db, target_path, method):
    if method == "backup":
        db.backup(target_path)
    else:
        with lshdb.open(target_path, create=True) as target:
            target.merge(db)


def read_columns(segment):
    """Return each column's bytes, without the block boundaries of fixed-width columns."""
    return {
        name: column.to_array(np.uint8).tobytes()
        for name, column in segment.columns.items()
        if column.width
    }


@pytest.mark.parametrize("method", ["backup", "merge"])
@pytest.mark.parametrize("name", INDEX_OPTIONS)
def test_copied_columns_equal_those_of_an_index_without_the_deleted_items(
    name, method, small, db, tmp_path
):
    case, rng = CASES.get(name, CASES["set"]), np.random.default_rng(0)
    values = [case.draw_value(rng) for _ in range(80)]
    index = db.create_index("items", threshold=case.threshold, **INDEX_OPTIONS[name])
    index.insert_many(range(80), values)
    db.compact()
    index.delete_many([3, 40])
    copy_database(db, tmp_path / "copy", method)
    live_ids = list(index)
    with lshdb.open(tmp_path / "copy") as copy:
        fresh = copy.create_index("fresh", threshold=case.threshold, **INDEX_OPTIONS[name])
        fresh.insert_many(live_ids, [values[id] for id in live_ids])
        assert copy.check() == []
        [actual], [expected] = (
            get_index_state(each).segments.states for each in (copy["items"], fresh)
        )
        assert read_columns(actual.segment) == read_columns(expected.segment)
        assert actual.segment.metadata == expected.segment.metadata


@pytest.mark.parametrize("method", ["backup", "merge", "unregistered family"])
def test_deleted_and_replaced_items_are_absent_from_the_copied_file(
    method, small, db, path, tmp_path, monkeypatch
):
    monkeypatch.setattr("lshdb.families._registered_families", {})
    family = lshdb.register_family(type("Custom", (MinHash,), {"name": "custom"}))
    index = db.create_index("docs", "text", family="custom")
    secret_ids = [f"SECRET-id-{row}" for row in (1, 151, 299)]
    ids = [f"SECRET-id-{row}" if row in (1, 151, 299) else row for row in range(300)]
    markers = ["SECRET" if isinstance(id, str) or id == 7 else "public" for id in ids]
    with db.transaction():
        for rows in starmap(range, pairwise([0, 75, 150, 225, 295, 300])):
            index.insert_many(
                [ids[row] for row in rows],
                [f"{markers[row]} text {row}" for row in rows],
                [{"note": f"{markers[row]} note"} for row in rows],
            )
        index.insert("SECRET-buffered", "SECRET buffered text")
        index.delete_many([*secret_ids, "SECRET-buffered"])
        index.upsert(7, "replacement")
    assert index.stats()["merging"]
    assert b"SECRET" in find_data_file(path).read_bytes()
    expected = list(index.items())
    if method == "unregistered family":
        db.close()
        lshdb.families._registered_families.clear()
        with lshdb.open(path) as reopened:
            reopened.backup(tmp_path / "copy")
        lshdb.register_family(family)
    else:
        copy_database(db, tmp_path / "copy", method)
    assert b"SECRET" not in find_data_file(tmp_path / "copy").read_bytes()
    with lshdb.open(tmp_path / "copy") as copy:
        assert list(copy["docs"].items()) == expected
        assert copy["docs"].query("public text 200")[0].id == 200
        assert copy.check() == []


@pytest.mark.parametrize("method", ["backup", "merge"])
def test_superseded_metadata_is_absent_from_the_copied_file(method, db, path, tmp_path):
    index = db.create_index("items", "set")
    metas = [{"note": "SECRET" if row == 5 else "public"} for row in range(300)]
    index.insert_many(range(300), [[row] for row in range(300)], metas)
    index.update_meta(5, {"note": "redacted"})
    assert b"SECRET" in find_data_file(path).read_bytes()
    copy_database(db, tmp_path / "copy", method)
    assert b"SECRET" not in find_data_file(tmp_path / "copy").read_bytes()
    with lshdb.open(tmp_path / "copy") as copy:
        assert list(copy["items"].items()) == list(index.items())


@pytest.mark.parametrize("method", ["backup", "merge"])
def test_symbols_trained_on_deleted_rows_are_absent_from_the_copied_file(
    method, small, db, tmp_path
):
    index = db.create_index("items", "set", rows=1, tables=1)
    metas = [
        {"text": ("ZQJXZQJX" if row < 150 else "") * 4 + "public text " * 4} for row in range(400)
    ]
    index.insert_many(range(400), [[row] for row in range(400)], metas)
    with patch.multiple("lshdb.write.merge_policy", STEP_BYTES=1 << 30, MIN_COPY_BYTES=1 << 30):
        index.delete_many(range(150))
    [state] = get_index_state(index).segments.states
    column = state.segment.columns["labels"]
    assert state.deleted_count == 0
    assert index._read(lambda _: b"ZQJX" in bytes(column.load_block(len(column.block_ids) - 1)))
    copy_database(db, tmp_path / "copy", method)
    assert b"ZQJX" not in find_data_file(tmp_path / "copy").read_bytes()
