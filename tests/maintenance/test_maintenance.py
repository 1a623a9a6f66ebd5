"""Backup and compaction."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import lshdb
from lshdb.families.minhash import MinHash
from lshdb.storage.lmdb_pages import read_used_bytes
from tests.support.cli import run_cli, run_cli_json
from tests.support.storage import (
    fill_index,
    find_data_file,
    ignore_fork_warning,
    make_expected_contents,
    make_text,
    read_contents,
    run_in_child,
)

pytestmark = ignore_fork_warning


def test_compacted_size_is_near_that_of_a_fresh_build(db, path, tmp_path):
    index = fill_index(db, 5000)
    index.delete_many(id for id in range(5000) if id % 10)
    index.insert(5000, make_text(5000))
    db.create_index("empty", "text")
    before = read_used_bytes(find_data_file(path))
    db.compact()
    live_ids = range(0, 5001, 10)
    with lshdb.open(tmp_path / "fresh", create=True) as fresh:
        fresh.create_index("docs", "text").insert_many(live_ids, map(make_text, live_ids))
    [file] = path.glob("*.mdb")
    assert (
        read_used_bytes(file)
        < 1.25 * read_used_bytes(find_data_file(tmp_path / "fresh"))
        < before / 4
    )
    assert read_contents(index) == make_expected_contents(live_ids)
    assert (len(index.stats()["segments"]), index.stats()["tail_items"]) == (1, 0)
    assert (list(db), db.check()) == (["docs", "empty"], [])


def test_compaction_erases_deleted_text(db, path):
    fill_index(db).insert("secret", "a confidential remark")
    db["docs"].delete("secret")
    db.compact()
    assert not any(b"confidential" in file.read_bytes() for file in path.iterdir())


def test_another_process_follows_compactions(db, path):
    index = fill_index(db)
    items = index.items()

    def compact_twice():
        for id in (100, 101):
            db.compact()
            index.insert(id, make_text(id))

    with db.snapshot():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run_in_child, compact_twice).result()
        assert len(index) == 100
    assert len(index) == 102
    run_in_child(db.compact)
    index.insert(102, make_text(102))
    run_in_child(
        lambda: (
            read_contents(lshdb.open(path)["docs"]) == make_expected_contents(range(103)) or 1 / 0
        )
    )
    assert [item.id for item in items] == list(range(100))


def test_openers_readers_and_writers_race_with_compaction(db, path):
    index = fill_index(db, 20)

    def write_items():
        for id in range(20, 50):
            with lshdb.open(path) as handle:
                handle["docs"].insert(id, make_text(id))
                assert id in index
                assert id % 10 or handle.check() == []

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write_items)
        while not writer.done():
            run_in_child(db.compact)
        writer.result()
    assert read_contents(index) == make_expected_contents(range(50))


def test_maintenance_raises_in_transaction_and_when_readonly(db, path, tmp_path):
    with db.transaction():
        for call in (db.compact, db.repair, lambda: db.backup(tmp_path / "copy")):
            with pytest.raises(lshdb.TransactionError, match="inside"):
                call()
    with db.snapshot(), pytest.raises(lshdb.ReadOnlyError):
        db.compact()
    with lshdb.open(path, readonly=True) as reader:
        for call in (reader.compact, reader.repair):
            with pytest.raises(lshdb.ReadOnlyError):
                call()
    with pytest.raises(lshdb.ClosedError):
        reader.check()


def test_backup_is_consistent_during_concurrent_writes(db, tmp_path, small):
    left, right = fill_index(db, 30, "left"), fill_index(db, 30, "right")

    def write_items():
        for id in range(30, 70):
            with db.transaction():
                left.insert(id, make_text(id))
                right.insert(id, make_text(id))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write_items)
        for number in range(5):
            db.backup(tmp_path / str(number))
            with lshdb.open(tmp_path / str(number)) as copy:
                assert copy.check() == []
                expected = make_expected_contents(range(len(copy["left"])))
                assert read_contents(copy["left"]) == read_contents(copy["right"]) == expected
                copy["left"].insert("new", "the copy can be written")
        writer.result()


def test_backup_inside_a_snapshot_copies_the_snapshot(db, tmp_path):
    index = fill_index(db)
    with db.snapshot(), ThreadPoolExecutor(1) as pool:
        pool.submit(index.delete_many, range(100)).result()
        db.backup(tmp_path / "deep" / "copy")
    assert read_contents(lshdb.open(tmp_path / "deep" / "copy")["docs"]) == make_expected_contents(
        range(100)
    )


def test_backup_rejects_a_target_that_is_in_use(db, path, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(lshdb.ExistsError):
        db.backup(path)
    for target in (tmp_path, tmp_path / "file"):
        with pytest.raises(lshdb.FormatError):
            db.backup(target)
    assert sorted(os.listdir(tmp_path)) == ["file", path.name]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
@pytest.mark.parametrize("private", ["file", "directory"])
def test_backup_and_compact_preserve_permissions(db, path, tmp_path, private):
    fill_index(db)
    find_data_file(path).chmod(0o600) if private == "file" else path.chmod(0o700)
    db.backup(tmp_path / "copy")
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "copy").iterdir()} == {0o600}
    find_data_file(path).chmod(0o640)
    if os.geteuid() == 0:
        os.chown(find_data_file(path), 1234, 1234)
    before = find_data_file(path).stat()
    db.compact()
    for file in path.glob("*.mdb*"):
        assert (file.stat().st_mode, file.stat()[4:6]) == (before.st_mode, before[4:6])


def test_an_index_of_an_unregistered_family_survives_maintenance(db, path, tmp_path, monkeypatch):
    monkeypatch.setattr("lshdb.families._registered_families", {})
    family = lshdb.register_family(type("Custom", (MinHash,), {"name": "custom"}))
    db.create_index("docs", "text", family="custom")
    fill_index(db, 300).delete(0)
    lshdb.families._registered_families.clear()
    with lshdb.open(path) as reopened:
        reopened.compact()
        reopened.backup(tmp_path / "copy")
        assert reopened.check() == []
    lshdb.register_family(family)
    assert read_contents(lshdb.open(tmp_path / "copy")["docs"]) == make_expected_contents(
        range(1, 300)
    )


def test_backup_and_compact_commands(db, path, tmp_path):
    fill_index(db, 1000).delete_many(range(10, 1000))
    assert "copied" in run_cli("backup", path, tmp_path / "copy").stdout
    assert "already" in run_cli("backup", path, tmp_path / "copy", code=2).stderr
    [sizes] = run_cli_json("compact", path)
    assert sizes["bytes_after"] == read_used_bytes(find_data_file(path)) < sizes["bytes_before"]
    assert read_contents(lshdb.open(tmp_path / "copy")["docs"]) == read_contents(db["docs"])
    with db.transaction(), ThreadPoolExecutor(1) as pool:
        pool.submit(run_cli, "compact", path, "--timeout", 0, code=4).result()
