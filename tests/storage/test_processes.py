"""Concurrent processes and threads, locks and reader slots, on every operating system."""

import contextvars
import itertools
import pickle
import shutil
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest

import lshdb
from lshdb.common.locks import poll_until
from lshdb.storage.lmdb_environment import READER_SLOTS
from lshdb.storage.lmdb_pages import read_used_bytes
from tests.support.storage import (
    count_open_descriptors,
    fill_index,
    find_data_file,
    get_store,
    ignore_fork_warning,
    kill_child,
    make_expected_contents,
    make_text,
    read_contents,
    set_published_commit,
    start_paused_child,
)
from tools.fault_injection.child_process import CAN_FORK, CONTEXT, ChildProcess

pytestmark = ignore_fork_warning


def commit_repeatedly(db, stop):
    counter = db["count"]
    while not stop.is_set():
        with db.transaction():
            time.sleep(0.002)
            counter.insert(len(counter), "")


def test_writers_in_tight_loops_starve_no_other(db):
    index, stop = fill_index(db), CONTEXT.Event()
    count = db.create_index("count", "text")
    write = partial(commit_repeatedly, db, stop)
    child, thread = ChildProcess(write), threading.Thread(target=write)
    thread.start()
    try:
        while len(count) < 4:
            time.sleep(0.01)
        before = len(count)
        for id in range(20):
            index.delete(id)
        other_commit_count = len(count) - before
    finally:
        stop.set()
        thread.join()
        assert child.wait_for_result() == ""
    assert other_commit_count < 200
    assert list(count) == list(range(len(count)))


def test_many_threads_open_one_path_concurrently(path):
    barrier = threading.Barrier(6)
    link = path.parent  # Creating a symbolic link needs a privilege on Windows.
    if CAN_FORK:
        (link := path.with_name("link")).symlink_to(path.parent)

    def open_and_insert(id):
        barrier.wait()
        with lshdb.open(link / path.name if id % 2 else path, create=True) as db:
            db.create_index("docs", "text", exist_ok=True).insert(id, make_text(id))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(open_and_insert, range(6)))
    with lshdb.open(path) as db, lshdb.open(link / path.name) as other, db.transaction():
        assert sorted(db["docs"]) == list(range(6))
        with pytest.raises(lshdb.TransactionError, match="another handle"):
            other["docs"].delete(0)


def test_close_lets_running_queries_finish(db, path):
    index, begun, closed = fill_index(db, 2000), threading.Event(), threading.Event()

    def generate_queries():
        begun.set()
        closed.wait()
        yield from map(make_text, range(100))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(index.query_many, generate_queries())
        begun.wait()
        db.close()
        closed.set()
        assert [hits[0].score for hits in running.result()] == [1] * 100
    with pytest.raises(lshdb.ClosedError):
        index.query(make_text(0))


def test_close_rolls_back_and_releases_every_descriptor(path):
    before = count_open_descriptors()
    with lshdb.open(path, create=True) as db:
        index = fill_index(db, 300)
        index.query(make_text(0))
        db.compact()
    assert count_open_descriptors() <= before
    db = lshdb.open(path)
    with pytest.raises(lshdb.ClosedError), db.transaction():
        db["docs"].delete(0)
        db.close()
    assert len(lshdb.open(path)["docs"]) == 300


def open_iterators(index, count):
    return [iter(index) for _ in range(count)]


def test_full_reader_table_raises_until_its_process_exits(db):
    index = fill_index(db, 3)
    child = start_paused_child(partial(open_iterators, index, READER_SLOTS))
    try:
        with pytest.raises(lshdb.StorageError, match="open readers"):
            len(index)
    finally:
        kill_child(child)
    if not CAN_FORK:  # To LMDB, a Windows process exists until the system has freed its object.
        assert poll_until(get_store(db)._clear_stale_readers, time.monotonic() + 60)
    assert len(index) == 3


def test_killed_reader_does_not_prevent_page_reuse(db, path):
    index = fill_index(db, 3)
    kill_child(start_paused_child(index.items))
    sizes = []
    for _ in range(2):
        for _ in range(40):
            index.upsert(0, make_text(0))
        sizes.append(read_used_bytes(find_data_file(path)))
    assert sizes[0] == sizes[1]


def stop_before_publishing_commit(db):
    """Leave the state of a writer between LMDB's header write and its reader table update."""
    db["docs"].insert(3, make_text(3))
    transaction = get_store(db)._environment.begin(write=True)
    table = open(f"{find_data_file(db.path)}-lock", "r+b", 0)  # noqa: SIM115
    set_published_commit(table, transaction.id() - 1, transaction.id() - 2)
    return transaction, table


def test_unpublished_commit_of_killed_writer_is_kept(db):
    index = fill_index(db, 3)
    kill_child(start_paused_child(partial(stop_before_publishing_commit, db)))
    assert len(index) == 3
    index.insert(4, make_text(4))
    assert read_contents(index) == make_expected_contents(range(5))


def test_commits_during_validation_are_not_reported_as_damage(db, path):
    """Beside a thread that computes, each system call costs a wait for the GIL."""
    index, ids = fill_index(db, 3), itertools.count(3)
    padding = {"padding": bytes(10_000)}  # So that each commit makes the file longer.
    with ThreadPoolExecutor(1) as pool:

        def commit_twice(frame, event, function):
            is_read = frame.f_code.co_name in ("_seek_and_read", "_read", "_read_at")
            if (
                event == "c_return"
                and is_read
                and function.__name__ == "read"
                and not lock._wait_queue
            ):
                for id in itertools.islice(ids, 2 * (frame.f_locals.get("off", 0) == 0)):
                    pool.submit(index.insert, id, "", padding).result()

        lock = db._connection.directory._lock
        try:
            sys.setprofile(commit_twice)
            lshdb.open(path).close()
            assert lshdb.check(path) == []
        finally:
            sys.setprofile(None)
    assert len(index) > 20


def test_other_context_on_same_thread_cannot_join_transaction(db):
    """Web frameworks run each step of each request on any thread, in a context of its own."""
    index, transaction = fill_index(db, 3), db.transaction()
    first, second = contextvars.copy_context(), contextvars.copy_context()
    first.run(transaction.__enter__)
    with pytest.raises(lshdb.TransactionError, match="context"):
        second.run(index.delete, 0)
    first.run(index.delete, 1)
    first.run(transaction.__exit__, None, None, None)
    assert second.run(list, index) == [0, 2]


def test_killed_writer_releases_the_lock(db, path):
    index = fill_index(db, 3)
    child = start_paused_child(partial(begin_and_delete, db))
    try:
        with lshdb.open(path, timeout=0) as other, pytest.raises(lshdb.LockTimeoutError):
            other["docs"].delete(1)
    finally:
        kill_child(child)
    assert (index.delete(1), list(index)) == (True, [0, 2])


def begin_and_delete(db):
    transaction = db.begin()
    transaction["docs"].delete(0)
    return transaction


def test_handles_pickle_as_their_path_and_options(db, path):
    index = fill_index(db, 3)
    with ProcessPoolExecutor(1) as pool:  # The default start method pickles its arguments.
        assert pool.submit(index.delete, 0).result()
        assert pool.submit(list, db).result() == ["docs"]
    assert list(index) == [1, 2]

    readonly_db = lshdb.open(path, readonly=True, timeout=7)
    copy = pickle.loads(pickle.dumps(readonly_db))
    readonly_db.close()
    assert (copy.path, copy._connection.timeout, len(copy["docs"])) == (path, 7, 2)
    with pytest.raises(lshdb.ReadOnlyError):
        copy["docs"].delete(1)
    with pytest.raises(lshdb.ClosedError):
        pickle.dumps(readonly_db)


def test_unpickled_handle_reports_missing_database_at_first_call(db, path):
    content = pickle.dumps(fill_index(db, 3))
    db.close()
    shutil.rmtree(path)
    index = pickle.loads(content)
    with pytest.raises(lshdb.DatabaseNotFoundError):
        len(index)


def test_stats_counts_open_readers(db):
    assert db.stats()["readers"] == 0
    with db.transaction():
        assert db.stats()["readers"] == 0
    with db.snapshot():
        assert db.stats()["readers"] == 1
