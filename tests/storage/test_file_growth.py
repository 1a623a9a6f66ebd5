"""Data files of a fixed size. They are the default on Windows, and are enabled here everywhere."""

import os
import random
from contextlib import closing
from functools import partial

import pytest

import lshdb
from lshdb.storage import file_growth
from lshdb.storage.lmdb_pages import PageReader, read_used_bytes
from tests.support.storage import (
    fill_index,
    find_data_file,
    ignore_fork_warning,
    make_expected_contents,
    make_text,
    overwrite_bytes,
    read_contents,
    requires_fork,
    run_in_child,
)
from tools.fault_injection import kills

pytestmark = ignore_fork_warning
PADDING = {"padding": random.Random(0).randbytes(20_000)}


@pytest.fixture(autouse=True)
def fixed_size_files(monkeypatch):
    monkeypatch.setattr(file_growth, "HAS_FIXED_SIZE_FILES", True)


def insert_padded(index, ids):
    for id in ids:
        index.insert(id, make_text(id), PADDING)


def assert_size_is_proportional(path):
    [file] = path.glob("*.mdb")
    assert file.stat().st_size <= 2 * read_used_bytes(file) + (1 << 18)


def test_file_grows_while_snapshots_stay_valid(db, path):
    index = fill_index(db, 3000)
    assert_size_is_proportional(path)
    first_file = find_data_file(path)
    with db.begin(readonly=True) as snapshot:
        assert snapshot["docs"].query(make_text(5))[0].id == 5
        insert_padded(index, range(3000, 3150))
        assert find_data_file(path) != first_file
        assert read_contents(snapshot["docs"]) == make_expected_contents(range(3000))
    assert_size_is_proportional(path)
    assert (read_contents(index), db.check()) == (make_expected_contents(range(3150)), [])


def test_file_grows_across_processes(db, path):
    index = fill_index(db, 3)
    ids, first_file = iter(index), find_data_file(path)
    run_in_child(partial(insert_padded_by_path, path))
    assert find_data_file(path) != first_file
    index.insert(60, make_text(60))
    assert list(ids) == [0, 1, 2]
    assert read_contents(index) == make_expected_contents(range(61))
    assert_size_is_proportional(path)


def insert_padded_by_path(path):
    with lshdb.open(path) as db:
        insert_padded(db["docs"], range(3, 60))


@pytest.mark.parametrize("commits", [True, False])
def test_transaction_larger_than_file_reads_its_spilled_blocks(db, path, monkeypatch, commits):
    monkeypatch.setattr("lshdb.storage.block_writer.FLUSH_BYTES", 1 << 17)
    fill_index(db, 3)
    with db.begin() as transaction:
        index, ids = transaction["docs"], range(3, 6000)
        index.insert_many(ids, map(make_text, ids))
        assert transaction._connection._provider.store.spilled_blocks
        assert index.query(make_text(5000))[0].id == 5000
        if not commits:
            transaction.rollback()
    expected = make_expected_contents(range(6000 if commits else 3))
    assert (read_contents(db["docs"]), db.check()) == (expected, [])
    assert_size_is_proportional(path)
    assert len(list(path.iterdir())) == 4


def test_compact_and_backup_leave_one_small_file(db, path, tmp_path):
    index = fill_index(db, 3)
    insert_padded(index, range(3, 60))
    index.delete_many(range(3, 60))
    db.compact()
    db.backup(tmp_path / "copy")
    for directory in (path, tmp_path / "copy"):
        [file] = directory.glob("*.mdb")
        assert file.stat().st_size < 1 << 19


def test_file_with_the_size_of_a_huge_map_is_truncated_at_open(db, path):
    fill_index(db, 300)
    db.close()
    os.truncate(find_data_file(path), 1 << 28)
    with lshdb.open(path) as reopened:
        assert_size_is_proportional(path)
        assert read_contents(reopened["docs"]) == make_expected_contents(range(300))


@pytest.mark.parametrize("is_header_lost", [False, True])
def test_leaf_scan_skips_unused_space(db, path, monkeypatch, is_header_lost):
    monkeypatch.setattr("lshdb.storage.lmdb_pages._MAX_HEADER_GAP_BYTES", 1 << 20)
    fill_index(db, 300)
    db.close()
    file = find_data_file(path)
    used_bytes = read_used_bytes(file)
    with closing(PageReader(file)) as pages:
        records, page_size = set(pages.walk_tree(pages.meta_pages[0])), pages.page_size
    os.truncate(file, 1 << 28)
    for offset in (16, page_size + 16) if is_header_lost else ():
        overwrite_bytes(path, offset, lambda _: bytes(8))
    with closing(PageReader(file)) as pages:
        assert records <= set(pages.scan_leaves())
        assert pages.file.tell() <= used_bytes + is_header_lost * (1 << 20)


@requires_fork
def test_kills_during_growth_lose_no_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(file_growth, "_compute_capacity", read_used_bytes)  # Most commits grow it.
    report = kills.run_trial(tmp_path, ["text"], 20, seed=2)
    assert report.failures == []
