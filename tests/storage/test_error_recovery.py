"""Races and I/O errors inside LMDB, after which a healthy database must keep working."""

import os
import sys
import types
from contextlib import contextmanager

import pytest

import lshdb
from lshdb.common.fsync import sync_descriptor
from lshdb.storage import block_store
from tests.support.storage import (
    fill_index,
    find_data_file,
    get_store,
    make_expected_contents,
    make_text,
    read_contents,
    set_published_commit,
)

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/full and /proc")


class DescheduledEnvironment:
    """Its first `begin` registers commit n - 2, and copies the tree of the latest commit n."""

    def __init__(self, environment, table):
        self.environment, self.table = environment, table

    def begin(self, **options):
        if self.table is None:
            return self.environment.begin(**options)
        table, self.table = self.table, None
        commit_id = self.environment.info()["last_txnid"]
        set_published_commit(table, commit_id, commit_id - 2)
        transaction = self.environment.begin(**options)
        set_published_commit(table, commit_id - 2, commit_id)
        assert transaction.id() == commit_id - 2
        return transaction

    def __getattr__(self, name):
        return getattr(self.environment, name)


@pytest.mark.parametrize("has_cached_snapshot", [False, True])
def test_reader_descheduled_across_two_commits_reads_latest(db, path, has_cached_snapshot):
    index = fill_index(db, 3)
    with lshdb.open(path) as other, open(f"{find_data_file(path)}-lock", "r+b", 0) as table:
        other_index = lshdb.Index(other._connection, "docs")  # Its state is not loaded yet.
        for id in range(3, 5 if has_cached_snapshot else 6):
            index.insert(id, make_text(id))
        store = get_store(db)
        store._environment = DescheduledEnvironment(store._environment, table)
        assert list(other_index) == list(index)
        assert store._environment.table is None


@contextmanager
def fail_header_writes(path, device):
    """Redirect LMDB's descriptor for header writes to a failing device."""
    import fcntl

    def is_target(descriptor):
        link = f"/proc/self/fd/{descriptor}"
        if not (os.path.exists(link) and os.path.samefile(link, find_data_file(path))):
            return False
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        return bool(flags & os.O_DSYNC)

    [descriptor] = filter(is_target, map(int, os.listdir("/proc/self/fd")))
    with open(os.dup(descriptor), "wb", 0) as original, open(device, "wb", 0) as failing:
        os.dup2(failing.fileno(), descriptor)
        try:
            yield
        finally:
            os.dup2(original.fileno(), descriptor)


@requires_linux
def test_every_handle_recovers_from_full_disk_at_header_write(db, path):
    index, other = fill_index(db, 3000), lshdb.open(path)["docs"]
    assert other.query(make_text(7))[0].id == 7  # Caches addresses in the old map.
    with fail_header_writes(path, "/dev/full"), pytest.raises(lshdb.DiskFullError):
        index.insert(3000, make_text(1))
    assert other.query(make_text(7))[0].id == 7
    assert (len(lshdb.open(path)["docs"]), db.check()) == (3000, [])
    index.insert(3000, make_text(3000))
    assert read_contents(other) == make_expected_contents(range(3001))


@requires_linux
def test_open_iterator_delays_recovery_and_stays_valid(db, path, monkeypatch):
    monkeypatch.setattr(block_store, "_REOPEN_TIMEOUT_SECONDS", 0.01)
    index = fill_index(db, 3000)
    ids = iter(index)
    with fail_header_writes(path, "/dev/full"), pytest.raises(lshdb.DiskFullError):
        index.delete(0)
    with pytest.raises(lshdb.StorageError, match="iterators"):
        len(index)
    assert list(ids) == list(range(3000))
    assert index.delete(0)


@requires_linux
def test_io_error_is_not_reported_as_full_disk(db, path):
    index = fill_index(db, 3)
    # A write to this file at a low offset, which is an unmapped address, fails with EIO.
    with (
        fail_header_writes(path, "/proc/self/mem"),
        pytest.raises(lshdb.StorageError, match="Input/output error") as raised,
    ):
        index.delete(0)
    assert not isinstance(raised.value, lshdb.DiskFullError)
    assert (index.delete(0), db.check()) == (True, [])


def test_scopes_work_while_asyncio_is_partly_imported(db, monkeypatch):
    index = fill_index(db, 3)
    monkeypatch.setitem(sys.modules, "asyncio", types.ModuleType("asyncio"))
    with db.transaction():
        index.delete(0)
    with db.snapshot():
        assert list(index) == [1, 2]


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_sync_uses_full_fsync_where_supported(monkeypatch, is_supported):
    calls = []

    def call_fcntl(descriptor, command):
        if not is_supported:
            raise OSError
        calls.append((command, descriptor))

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fcntl", types.SimpleNamespace(fcntl=call_fcntl, F_FULLFSYNC=51))
        patch.setattr(os, "fsync", lambda descriptor: calls.append(("fsync", descriptor)))
        patch.setattr(sys, "platform", "darwin")
        sync_descriptor(7)
    assert calls == [(51 if is_supported else "fsync", 7)]
