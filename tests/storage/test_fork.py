"""Forked children, signals, and files that are deleted while open. These need POSIX."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import lshdb
from lshdb.maintenance import rewrite
from tests.support.storage import (
    enter_context,
    fill_index,
    find_data_file,
    ignore_fork_warning,
    kill_child,
    make_expected_contents,
    make_text,
    read_contents,
    requires_fork,
    run_in_child,
    start_paused_child,
)

pytestmark = [ignore_fork_warning, requires_fork]


def overwrite_pages(index):
    """Free the pages of all items, and write enough to reuse them."""
    for round_index in range(4):
        index.upsert_many(range(300), map(make_text, range(round_index + 1, round_index + 301)))


def test_forked_child_reads_and_writes(db):
    index = fill_index(db)

    def use_in_child():
        for _ in range(200):
            assert index.query(make_text(5))[0].id == 5
        index.insert(100, make_text(100))
        run_in_child(lambda: index.insert(101, make_text(101)))
        db.close()

    run_in_child(use_in_child)
    assert read_contents(index) == make_expected_contents(range(102))
    assert db.stats()["readers"] == 0


def test_child_cannot_use_or_release_parent_snapshot(db, path):
    index = fill_index(db, 300)
    snapshot, items = db.snapshot(), index.items()

    def use_in_child():
        for use in (lambda: len(index), lambda: next(items)):
            with pytest.raises(lshdb.TransactionError, match="forked"):
                use()
        with lshdb.open(path) as child_db:
            snapshot.__exit__(None, None, None)
            items.close()
            overwrite_pages(child_db["docs"])
        assert len(index) == 300
        db.close()

    with snapshot:
        run_in_child(use_in_child)
        assert read_contents(index) == make_expected_contents(range(300))
    assert [(item.id, item.value) for item in items] == make_expected_contents(range(300))


def test_child_cannot_commit_or_unlock_parent_transaction(db, path):
    index, transaction = fill_index(db), db.transaction()

    def use_in_child():
        with pytest.raises(lshdb.TransactionError, match="forked"):
            index.insert(101, make_text(101))
        with pytest.raises(lshdb.TransactionError, match="forked"):
            transaction.__exit__(None, None, None)
        with pytest.raises(lshdb.LockTimeoutError):
            lshdb.open(path, timeout=0)["docs"].delete(1)

    with pytest.raises(ZeroDivisionError), transaction:
        index.insert(100, make_text(100))
        run_in_child(use_in_child)
        raise ZeroDivisionError
    assert read_contents(index) == make_expected_contents(range(100))


def test_fork_while_other_threads_read_and_write(db):
    index, stop = fill_index(db), threading.Event()

    def call_repeatedly(call):
        while not stop.is_set():
            call()

    with ThreadPoolExecutor(2) as pool:
        calls = lambda: index.query(make_text(5)), lambda: index.upsert(0, make_text(0))
        workers = [pool.submit(call_repeatedly, call) for call in calls]
        try:
            for id in range(100, 110):
                run_in_child(lambda: index.insert(id, make_text(id)))  # noqa: B023
        finally:
            stop.set()
        [worker.result() for worker in workers]
    assert (len(index), db.check()) == (110, [])


def test_killed_writer_releases_lock_while_its_child_runs(db, path):
    index = fill_index(db)
    reader, writer = os.pipe()

    def hold_lock():
        transaction = enter_context(db.transaction())
        index.delete(0)
        if not os.fork():
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        return transaction

    child = start_paused_child(hold_lock)
    try:
        start = time.monotonic()
        with pytest.raises(lshdb.LockTimeoutError, match=r"0\.05 s"):
            lshdb.open(path, timeout=0.05)["docs"].delete(1)
        assert time.monotonic() - start >= 0.05
        assert len(index) == 100
    finally:
        kill_child(child)
    index.insert(100, make_text(100))
    os.close(writer)
    os.close(reader)
    assert read_contents(index) == make_expected_contents(range(101))


@pytest.mark.parametrize("holder", ["thread", "process"])
def test_sigint_ends_wait_for_writer_lock(db, path, holder):
    fill_index(db)

    def wait_for_lock():
        waiter = lshdb.open(path, timeout=None)
        if holder == "thread":
            _kept = ThreadPoolExecutor(1).submit(enter_context, db.transaction()).result()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            waiter["docs"].delete(0)
        assert len(waiter["docs"]) == 100

    if holder == "thread":
        run_in_child(wait_for_lock)
    else:
        with db.transaction():
            run_in_child(wait_for_lock)


def test_deleted_lock_files_lose_no_commit(db, path):
    index = fill_index(db, 3)
    with pytest.raises(lshdb.StorageError, match="lock files"), db.transaction():
        db.create_index("other", "text")
        for name in ("writer.lock", "queue.lock"):
            (path / name).unlink()
        run_in_child(lambda: lshdb.open(path)["docs"].insert(3, make_text(3)))
    assert read_contents(index) == make_expected_contents(range(4))


def test_close_lets_running_compaction_finish(path, monkeypatch):
    def use_in_child():
        db, merge_fully = lshdb.open(path, create=True), rewrite.merge_all_segments
        fill_index(db, 2000).delete(0)
        monkeypatch.setattr(
            rewrite, "merge_all_segments", lambda *run: db.close() or merge_fully(*run)
        )
        db.compact()

    run_in_child(use_in_child)
    assert find_data_file(path).name == "data.1.mdb"
    assert read_contents(lshdb.open(path)["docs"]) == make_expected_contents(range(1, 2000))


@pytest.mark.parametrize("has_written", [False, True])
def test_write_to_deleted_or_replaced_database_raises(db, path, tmp_path, has_written):
    fill_index(db, 3)
    db.backup(tmp_path / "copy")
    db.close()
    index = lshdb.open(path)["docs"]
    if has_written:
        index.delete(0)
    shutil.rmtree(path)
    with pytest.raises(lshdb.Error, match=r"deleted|gone"):
        index.insert(3, make_text(3))
    (tmp_path / "copy").rename(path)
    with pytest.raises(lshdb.StorageError, match="open it again"):
        index.insert(3, make_text(3))
    assert read_contents(fill_index(lshdb.open(path), 0)) == make_expected_contents(range(3))
