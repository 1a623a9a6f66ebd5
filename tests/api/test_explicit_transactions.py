"""`db.begin()`: transactions that move between threads and tasks."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import lshdb
from tests.support.storage import ignore_fork_warning, requires_fork, run_in_child


@pytest.fixture
def index(db):
    index = db.create_index("sets", "set")
    index.insert("old", [1])
    return index


@pytest.fixture
def nonblocking_index(path, index):
    with lshdb.open(path, timeout=0) as db:
        yield db["sets"]


def run_on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_each_step_may_run_on_another_thread(db, index):
    transaction = run_on_new_thread(db.begin)
    run_on_new_thread(transaction["sets"].insert, "new", [1])
    run_on_new_thread(transaction.create_index, "texts", "text").insert(1, "a text")
    assert [hit.id for hit in transaction["sets"].query([1])] == ["old", "new"]
    assert (list(transaction), list(db), list(index)) == (["sets", "texts"], ["sets"], ["old"])
    run_on_new_thread(transaction.commit)
    assert (list(index), list(db["texts"]), transaction.is_active) == (["old", "new"], [1], False)


@pytest.mark.parametrize("ending", ["rollback", "exception", "deallocation"])
def test_uncommitted_transaction_rolls_back_and_unlocks(db, nonblocking_index, ending):
    transaction = db.begin()
    transaction["sets"].insert_many(range(1000), [[2]] * 1000)
    transaction.drop_index("sets")
    with pytest.raises(lshdb.LockTimeoutError, match=r"db\.begin"):
        nonblocking_index.insert("other", [3])
    if ending == "rollback":
        transaction.rollback()
    elif ending == "exception":
        with pytest.raises(ZeroDivisionError), transaction:
            raise ZeroDivisionError
    else:
        del transaction
    nonblocking_index.insert("other", [3])
    assert list(nonblocking_index) == ["old", "other"]


def test_closing_the_database_rolls_back(db, nonblocking_index):
    with pytest.raises(lshdb.ClosedError), db.begin() as transaction:
        transaction["sets"].delete("old")
        db.close()
        nonblocking_index.insert("other", [3])
    assert list(nonblocking_index) == ["old", "other"]


def test_failed_call_leaves_the_transaction_usable(db, index):
    with db.begin() as transaction:
        with pytest.raises(lshdb.ExistsError):
            transaction["sets"].insert_many(["lost", "old"], [[2], [3]])
        assert transaction["sets"].insert_if_new("new", [4]) is None
        assert transaction["sets"].insert_if_new("copy", [4]).id == "new"
    assert list(index) == ["old", "new"]


@pytest.mark.parametrize("readonly", [False, True])
def test_handles_raise_after_the_end(db, index, readonly):
    with db.begin(readonly=readonly) as transaction:
        handle = transaction["sets"]
        items = handle.items()
        transaction.commit()
    for call in (lambda: len(handle), lambda: next(items), transaction.commit):
        with pytest.raises(lshdb.TransactionError, match="ended"):
            call()
    transaction.rollback()
    assert db.stats()["readers"] == 0


def test_readonly_transaction_sees_one_commit_and_blocks_no_writer(db, nonblocking_index):
    with db.begin(readonly=True) as transaction:
        nonblocking_index.upsert_many(["old", *range(999)], [[2]] * 1000)
        db.compact()
        assert run_on_new_thread(list, transaction["sets"].items()) == [("old", {1}, None)]
        with pytest.raises(lshdb.ReadOnlyError):
            transaction["sets"].delete("old")


def test_begin_raises_where_it_cannot_work(db, path, index):
    with db.transaction():
        with pytest.raises(lshdb.TransactionError, match=r"inside db\.transaction"):
            db.begin()
        with pytest.raises(lshdb.LockTimeoutError):
            run_on_new_thread(lshdb.open(path, timeout=0).begin)
    with pytest.raises(lshdb.ReadOnlyError):
        lshdb.open(path, readonly=True).begin()
    with db.begin() as transaction, pytest.raises(lshdb.TransactionError, match="pickled"):
        pickle.dumps(transaction["sets"])


def test_concurrent_calls_are_serialized(db, index):
    with db.begin() as transaction, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda id: transaction["sets"].insert(id, [2]), range(600)))
    assert set(index) == {"old", *range(600)}


def test_rollback_during_a_call_takes_effect_when_it_returns(db, nonblocking_index):
    transaction, has_started, may_continue = db.begin(), threading.Event(), threading.Event()

    def generate_values():
        with pytest.raises(lshdb.TransactionError, match="iterable"):
            transaction.commit()
        has_started.set()
        may_continue.wait(60)
        yield [2]

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(transaction["sets"].insert_many, ["new"], generate_values())
        assert has_started.wait(60)
        transaction.rollback()
        with pytest.raises(lshdb.LockTimeoutError):
            nonblocking_index.delete("old")
        may_continue.set()
        future.result()
    assert (nonblocking_index.delete("old"), list(nonblocking_index)) == (True, [])


def test_async_with_lets_the_lock_holder_run(db, index):
    async def append_id():
        async with db.begin() as transaction:
            count = await asyncio.to_thread(len, transaction["sets"])
            await asyncio.sleep(0)
            await asyncio.to_thread(transaction["sets"].insert, count, [2])

    async def run_tasks():
        await asyncio.gather(*(append_id() for _ in range(50)))

    asyncio.run(run_tasks())
    assert list(index) == ["old", *range(1, 51)]


def test_task_cancelled_while_waiting_releases_the_lock(db, index):
    async def cancel_waiter():
        waiter = db.begin()
        async with db.begin():
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.02), waiter:
                    pytest.fail("two writers hold the lock")
        return waiter

    waiter = asyncio.run(cancel_waiter())
    assert index.delete("old")
    assert not waiter.is_active


@requires_fork
@ignore_fork_warning
def test_forked_child_cannot_use_or_end_the_transaction(db, index, nonblocking_index):
    def use_in_child():
        for call in (transaction.commit, lambda: transaction["sets"]):
            with pytest.raises(lshdb.TransactionError, match="forked"):
                call()
        transaction.rollback()
        with pytest.raises(lshdb.LockTimeoutError):
            nonblocking_index.delete("old")

    with db.begin() as transaction:
        transaction["sets"].insert("new", [2])
        run_in_child(use_in_child)
    assert list(index) == ["old", "new"]
