"""What a transaction or a snapshot sees, and which thread it belongs to."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import lshdb


@pytest.fixture
def index(db):
    index = db.create_index("sets", "set")
    index.insert("old", [1])
    return index


def run_on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_exception_rolls_back_every_index(db, index):
    with pytest.raises(ZeroDivisionError), db.transaction():
        db.create_index("new", "text").insert(1, "text")
        index.delete("old")
        index.insert_many(range(1000), [[2]] * 1000)
        assert (len(index.query([2])), index.query([1])) == (1000, [])
        raise ZeroDivisionError
    assert (list(db), list(index)) == (["sets"], ["old"])


@pytest.mark.parametrize("count", [3, 3000])
def test_failed_batch_has_no_effect_on_its_transaction(db, index, small, count):
    with db.transaction():
        index.insert("before", [2])
        with pytest.raises(TypeError):
            index.upsert_many(["old", *range(count)], [*[[3]] * count, "no set"])
        index.insert("after", [4])
    assert [item[:2] for item in index.items()] == [("old", {1}), ("before", {2}), ("after", {4})]


def test_nested_transaction_rolls_back_independently(db, index):
    with db.transaction():
        index.insert("outer", [2])
        with pytest.raises(KeyError), db.transaction():
            index.delete_many(["old", "outer"])
            raise KeyError
    assert list(index) == ["old", "outer"]


def test_other_threads_neither_wait_for_a_transaction_nor_see_it(db, index):
    with db.transaction():
        index.insert("new", [1])
        assert run_on_new_thread(list, index) == ["old"]
    assert run_on_new_thread(list, index) == ["old", "new"]


def test_snapshot_and_iterator_ignore_later_commits(db, index):
    items = index.items()
    with db.snapshot():
        run_on_new_thread(index.upsert_many, ["old", *range(999)], [[2]] * 1000)
        assert (len(index), index["old"].value, index.query([2])) == (1, {1}, [])
        with pytest.raises(lshdb.ReadOnlyError):
            index.delete("old")
    assert (list(items), len(index)) == ([("old", {1}, None)], 1000)


def test_iterator_raises_after_its_transaction_ends(db, index):
    with db.transaction():
        items = index.items()
    with pytest.raises(lshdb.TransactionError):
        next(items)


def test_another_asyncio_task_does_not_join_a_transaction(db, index):
    async def insert_from_other_task():
        index.insert("other", [3])

    async def main():
        with db.transaction():
            index.insert("mine", [2])
            with pytest.raises(lshdb.TransactionError, match="asyncio"):
                await asyncio.create_task(insert_from_other_task())

    asyncio.run(main())
    assert list(index) == ["old", "mine"]


def test_loading_state_concurrently_does_not_fail_a_write(index, path, monkeypatch):
    load, loading, may_continue = (
        lshdb.state.snapshot.load_state,
        threading.Event(),
        threading.Event(),
    )

    def load_slowly(*arguments):
        if not loading.is_set():
            loading.set()
            may_continue.wait(60)
        return load(*arguments)

    def generate_values():
        may_continue.set()
        assert reader.result() == 2
        yield [3]

    with lshdb.open(path) as other:  # A handle does not load the state of its own commit.
        other["sets"].insert("unread", [2])
    monkeypatch.setattr(lshdb.state.snapshot, "load_state", load_slowly)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(len, index)
        assert loading.wait(60)
        index.insert_many(["new"], generate_values())
    assert len(index) == 3
