"""KeyboardInterrupt, raised in turn at each point where Python can deliver a signal."""

import dis
import itertools
import signal
import sys
import threading
import time
from pathlib import Path
from types import CodeType

import pytest

import lshdb
from lshdb.common.thread_pool import map_ordered
from lshdb.storage.block_store import BlockStore
from lshdb.storage.block_writer import BlockWriter
from tests.support.storage import (
    fill_index,
    ignore_fork_warning,
    make_text,
    read_contents,
    requires_fork,
    run_in_child,
    run_script,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    ignore_fork_warning,
    requires_fork,
]

# Elsewhere a write only creates new states, so a sample of the points is enough.
EXHAUSTIVE_MODULES = {
    *("block_store", "block_writer", "directory", "writer_lock", "locks", "guard", "contextlib"),
    *("connection", "explicit_connection", "data_file", "write_session", "transaction"),
}


class Interrupter:
    """Raises at the nth distinct function entry or return from a built-in function."""

    def __init__(self, point):
        self.remaining, self.seen = point, set()

    def __call__(self, frame, event, method):
        del method  # It would keep its object alive in the traceback.
        location = frame.f_code, frame.f_lasti, frame.f_back and frame.f_back.f_code
        if event not in ("call", "c_return") or location in self.seen:
            return
        self.seen.add(location)
        module = Path(frame.f_code.co_filename).stem
        if module in EXHAUSTIVE_MODULES or "thread" in module or len(self.seen) % 16 == 0:
            self.remaining -= 1
            if self.remaining < 0:
                raise KeyboardInterrupt


def run_explicit_transaction(db, index):
    transaction = db.begin()
    try:
        with transaction:
            transaction["docs"].delete(0)
    except KeyboardInterrupt:
        if not transaction._is_entered:  # The interrupt came before the statement began.
            transaction.rollback()
        raise


def run_transaction(db, index):
    with db.transaction():
        index.delete(0)
        with db.transaction():
            index.upsert(1, make_text(50))


def read_snapshot(db, index):
    with db.snapshot():
        list(index)
    index.query(make_text(0))
    list(index)


def upsert_batch(db, index):
    index.upsert_many(range(40), map(make_text, range(100, 140)))


def compact(db, index):
    db.compact()


@pytest.mark.parametrize(
    "action", [run_transaction, run_explicit_transaction, read_snapshot, upsert_batch, compact]
)
def test_interrupt_leaves_consistent_state_and_usable_handle(path, small, action):
    def interrupt_at_each_point():
        lshdb.set_threads(2)
        db, other = lshdb.open(path, create=True, timeout=0), lshdb.open(path, timeout=0)
        index = fill_index(db, 8)
        old = read_contents(index)
        action(db, index)
        new = read_contents(index)
        for point in itertools.count():
            with other.transaction():  # Fails if the lock was kept.
                if read_contents(other["docs"]) != old:
                    other["docs"].delete_many(range(40))
                    fill_index(other, 8)
            interrupter = Interrupter(point)
            try:
                sys.setprofile(interrupter)
                action(db, index)
            except KeyboardInterrupt:
                # Here the traceback still holds every frame, as at an interactive prompt.
                assert read_contents(index) in (old, new), point
                index.upsert("probe", "")
                assert other["docs"].delete("probe"), point
                assert db.stats()["readers"] == 0, point
            finally:
                sys.setprofile(None)
            if interrupter.remaining >= 0:
                break
        assert point > 30
        assert db.check() == []

    run_in_child(interrupt_at_each_point)


def test_no_task_outlives_a_batch_that_is_interrupted_twice():
    def run_batch():
        lshdb.set_threads(2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        main, ended = threading.get_ident(), []

        def run_task(number):
            for _ in range(0 if number else 2):
                time.sleep(0.05)
                signal.pthread_kill(main, signal.SIGINT)
            time.sleep(0.05)
            ended.append(number)

        with pytest.raises(KeyboardInterrupt):
            list(map_ordered(run_task, range(2)))
        assert 0 in ended

    run_in_child(run_batch)


def test_batches_run_after_the_main_thread_has_ended():
    script = """
        import threading
        from lshdb.common.thread_pool import map_ordered, set_threads

        def run_batch():
            threading.main_thread().join()
            print(list(map_ordered(abs, [-1, -2])))

        set_threads(2)
        threading.Thread(target=run_batch).start()
    """
    assert run_script(script) == "[1, 2]\n"


def test_interrupted_close_does_not_prevent_reopening(db, path, monkeypatch):
    close_store = BlockStore.close

    def close_and_interrupt(store):
        close_store(store)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(BlockStore, "close", close_and_interrupt)
        db.close()
    assert list(lshdb.open(path)) == []


@pytest.mark.parametrize("method", ["transaction", "begin"])
def test_signal_in_a_loop_that_ends_in_if_releases_the_lock(db, path, method):
    """Python 3.14 does not call `__exit__` for an exception raised at such a loop's jump."""

    def loop_in_transaction():
        with getattr(db, method)() as _transaction:
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            for number in itertools.repeat(0):
                if number:
                    break

    def interrupt_loop():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt) as _raised:
            loop_in_transaction()
        lshdb.open(path, timeout=0).create_index("docs", "text")

    run_in_child(interrupt_loop)


def iter_unprotected_loop_lines(code):
    """Yield the line of each back jump that has no exception handler, although its loop has one."""
    bytecode = dis.Bytecode(code)
    handlers = {
        offset: entry.target
        for entry in bytecode.exception_entries
        for offset in range(entry.start, entry.end)
    }
    instructions = {each.offset: each for each in bytecode} if handlers else {}
    for offset, jump in instructions.items():
        if jump.opname == "JUMP_BACKWARD" and offset not in handlers:
            handler = instructions.get(handlers.get(jump.jump_target))
            if handler and handler.opname == "PUSH_EXC_INFO":  # Of a `try` or a `with` statement.
                yield jump.positions.lineno
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_unprotected_loop_lines(constant)


def test_no_loop_of_the_storage_layers_can_skip_its_cleanup():
    root = Path(lshdb.__file__).parent
    locations = [
        f"{file}:{line}"
        for package in ("storage", "state", "write", "transaction", "maintenance")
        for file in (root / package).glob("*.py")
        for line in iter_unprotected_loop_lines(compile(file.read_bytes(), file, "exec"))
    ]
    assert locations == []


def test_flush_after_an_interrupted_commit_writes_no_garbage(db, monkeypatch):
    close = BlockWriter._close

    def interrupt_commit(writer):
        monkeypatch.setattr(BlockWriter, "_close", flush_then_close)
        raise KeyboardInterrupt

    def flush_then_close(writer):
        writer._flush()  # A flush thread that was waiting for the lock.
        close(writer)

    monkeypatch.setattr(BlockWriter, "_close", interrupt_commit)
    with pytest.raises(KeyboardInterrupt), db.transaction():
        db.create_index("kept", "text")
        db.create_index("dropped", "text")
        db.drop_index("dropped")
    monkeypatch.undo()
    assert list(db) == ["kept"]
    assert db.check() == []
