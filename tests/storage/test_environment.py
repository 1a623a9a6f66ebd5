"""Full disks, read-only directories, memory limits, and the stated limits."""

import functools
import mmap
import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import lmdb
import numpy as np
import pytest

import lshdb
from lshdb.common import limits
from lshdb.common.arrays import get_address
from lshdb.storage.block_store import BLOCK_BYTES, BlockStore
from lshdb.storage.records import IMMOVABLE_BYTES, Head
from tests.support.storage import (
    fill_index,
    find_data_file,
    ignore_fork_warning,
    kill_child,
    make_expected_contents,
    make_text,
    read_block_extents,
    read_contents,
    run_in_child,
    run_script,
    start_paused_child,
)

resource = pytest.importorskip("resource", reason="these tests need POSIX")
pytestmark = ignore_fork_warning
MOUNT_NAMESPACE = ["unshare", "--map-root-user", "--mount"]


def test_large_block_keeps_its_address_across_commits(tmp_path):
    """Kernels keep the addresses of blocks from one read transaction to the next."""
    (tmp_path / "data").touch()
    store, rng = BlockStore(tmp_path / "data"), np.random.default_rng(0)
    sizes = {1000: IMMOVABLE_BYTES + 1, 2000: BLOCK_BYTES, 3000: 1 << 20}
    contents = {block_id: rng.bytes(size) for block_id, size in sizes.items()}
    store.commit_blocks(Head(1, 0, b""), contents)
    views = {block_id: np.frombuffer(store.read_block(block_id), np.uint8) for block_id in contents}
    neighbours = [block_id for block_id in range(900, 3100) if block_id not in contents]
    for commit in range(2, 150):  # Splits and merges the pages that hold their keys.
        sampled_ids = rng.choice(neighbours, 400, replace=False).tolist()
        blocks = {block_id: bytes(rng.choice([10, 900, 5000])) for block_id in sampled_ids[:100]}
        store.commit_blocks(
            Head(commit, 0, b""), blocks, neighbours if commit % 20 == 0 else sampled_ids[100:]
        )
        for block_id, view in views.items():
            assert get_address(np.frombuffer(store.read_block(block_id), np.uint8)) == get_address(
                view
            )
    for block_id, view in views.items():
        assert (view.tobytes(), get_address(view) % 8) == (contents[block_id], 0)
    store.close()


def test_full_disk_loses_nothing_and_writing_resumes(db, path, tmp_path, small):
    index = fill_index(db)

    def run_test():
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        size = find_data_file(path).stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 10_000, unlimited[1]))
        with pytest.raises(lshdb.DiskFullError, match="Free some space"):
            index.insert_many(range(100, 2000), map(make_text, range(100, 2000)))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 4, unlimited[1]))
        for call in (db.compact, lambda: db.backup(tmp_path / "copy")):
            with pytest.raises(lshdb.DiskFullError):
                call()
        assert (read_contents(index), db.check()) == (make_expected_contents(range(100)), [])
        assert list(tmp_path.glob("*/*.mdb")) == [find_data_file(path)]
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        index.insert_many(range(100, 200), map(make_text, range(100, 200)))
        db.backup(tmp_path / "copy")

    run_in_child(run_test)
    assert (read_contents(index), db.check()) == (make_expected_contents(range(200)), [])


def test_blocks_of_failed_load_are_reclaimed(db, path, small):
    index = fill_index(db, 3)
    live_ids = read_block_extents(path).keys()
    last_orphan_id = 0
    for _ in range(3):
        with pytest.raises(lshdb.ExistsError):
            index.insert_many([*range(3, 502), 0], map(make_text, range(500)))
        orphans = read_block_extents(path).keys() - live_ids
        assert min(orphans) > last_orphan_id
        last_orphan_id = max(orphans)
    assert db.check() == []
    index.upsert(0, make_text(0))
    assert len(read_block_extents(path)) == len(live_ids)


def test_real_full_and_read_only_mounts(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*MOUNT_NAMESPACE, *mount]).returncode:
        pytest.skip("this user cannot mount a file system of its own")
    script = """
        import contextlib, gc, pathlib, subprocess, sys
        import lshdb, pytest

        subprocess.run(sys.argv[1:], check=True)
        disk = pathlib.Path(sys.argv[-1])
        with lshdb.open(disk / "db", create=True) as db:
            db.create_index("docs", "text").insert(0, "kept")
        with contextlib.suppress(OSError):
            (disk / "filler").write_bytes(bytes(3 << 20))
        with pytest.raises(lshdb.DiskFullError):
            lshdb.open(disk / "new", create=True)
        with lshdb.open(disk / "db") as db:
            with pytest.raises(lshdb.DiskFullError):
                db["docs"].insert(1, "large " * 50_000)
            readers = [iter(db["docs"]) for _ in range(500)]  # They touch fresh reader slots.
            (disk / "filler").unlink()
            db["docs"].insert(1, "large " * 50_000)
            del readers
        lshdb.open(disk / "new", create=True).close()
        gc.collect()
        subprocess.run(["mount", "-o", "remount,ro,bind", disk], check=True)
        with lshdb.open(disk / "db") as db:
            with pytest.raises(lshdb.ReadOnlyError):
                db["docs"].delete(0)
            print([hit.id for hit in db["docs"].query("kept")], len(db["docs"]), db.check())
    """
    assert run_script(script, *mount, before=MOUNT_NAMESPACE) == "[0] 2 []\n"


def test_reader_without_write_access_excludes_writers():
    """It cannot register in the reader table, so a writer would reuse its pages."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory)
        with lshdb.open(path, create=True) as db:
            fill_index(db).query(make_text(0))
            db.check()
        for file in (*path.iterdir(), path):
            file.chmod(0o555)

        def read_as_nobody():
            if os.geteuid() == 0:
                os.setuid(65534)
            db = lshdb.open(path)
            assert (db["docs"].query(make_text(5))[0].id, db.check()) == (5, [])
            with pytest.raises(lshdb.ReadOnlyError):
                db["docs"].delete(0)
            return db

        child = start_paused_child(read_as_nobody)
        for file in (*path.iterdir(), path):
            file.chmod(0o755)
        with lshdb.open(path, timeout=0) as db:
            try:
                with pytest.raises(lshdb.LockTimeoutError, match="reader"):
                    db["docs"].delete(0)
            finally:
                kill_child(child)
            assert db["docs"].delete(0)


def test_new_files_follow_the_umask(path):
    def run_test():
        os.umask(0o077)
        lshdb.open(path, create=True).compact()

    run_in_child(run_test)
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.iterdir()} == {0o600}


def test_calls_work_under_address_space_limit(db, path):
    fill_index(db).query(make_text(0))
    script = """
        import mmap, resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
        import lshdb

        with lshdb.open(sys.argv[1]) as db:
            db["docs"].insert("new", "one two three")
            db.compact()
            print(db["docs"].query("one two three")[0].id, db.check())
            mmap.mmap(-1, 1 << 30)  # Address space is left for the application.
    """
    assert run_script(script, path, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}) == "new []\n"


def test_full_map_raises_until_reopened(path, monkeypatch):
    monkeypatch.setattr("lshdb.storage.lmdb_environment._MAX_MAP_BYTES", 1 << 18)
    value = np.random.default_rng(0).bytes(20_000).hex()

    def fill_map():
        with lshdb.open(path, create=True) as db:
            index = db.create_index("docs", "text", exist_ok=True)
            for id in range(len(index), 1000):
                try:
                    index.insert(id, value)
                except lshdb.StorageError as error:
                    assert "open it again" in str(error)
                    break
            return len(index)

    assert 0 < fill_map() < fill_map() < 1000


def test_hundreds_of_databases_can_be_open_at_once(db, path, tmp_path):
    fill_index(db, 3)
    with ExitStack() as stack:
        for copy_index in range(160):
            (directory := tmp_path / str(copy_index)).mkdir()
            shutil.copy(find_data_file(path), directory)
            assert len(stack.enter_context(lshdb.open(directory))["docs"]) == 3
        mmap.mmap(-1, 1 << 40, mmap.MAP_PRIVATE, 0).close()  # Address space is left.


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    """As from a read-only install directory, for a user with no home."""
    shutil.copytree(
        Path(lshdb.__file__).parent, tmp_path / "lshdb", ignore=lambda *_: ["__pycache__"]
    )
    (tmp_path / "lshdb" / "kernels" / "__pycache__").touch()  # A file, which stops even root.
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from lshdb.common.arrays import Ragged
        from lshdb.kernels.storage.item_headers import compute_id_keys

        print(len(compute_id_keys(*Ragged.join([b"ab"]))))
    """
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "LSHDB_CACHE_DIR"), "/dev/null/none")
    nowhere["LSHDB_FORBID_COMPILE"] = ""
    assert run_script(script, tmp_path, env=os.environ | nowhere) == "1\n"


def test_equal_pids_in_two_containers_raise_with_the_cause(db, path):
    container = ["unshare", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("this user cannot have process ids of its own")
    script = """
        import lshdb, subprocess, sys

        second = [*sys.argv[2:], sys.executable, "-c", f"import lshdb; lshdb.open({sys.argv[1]!r})"]
        with lshdb.open(sys.argv[1]):
            print(subprocess.run(second, capture_output=True, text=True).stderr)
    """
    assert "share their process ids" in run_script(script, path, *container, before=container)


def make_nested_dict(depth):
    return functools.reduce(lambda inner, _: {"a": inner}, range(depth), 1)


def test_stated_limits_are_enforced(db):
    index = db.create_index("docs", "text")
    longest_id = "é" * (limits.ID_BYTES // 2)
    index.insert(longest_id, "a", make_nested_dict(limits.META_DEPTH))
    index.insert(2**64 - 1, "b", {"a": "x" * (limits.META_BYTES - 10)})
    for id, value, meta in (
        (longest_id + "x", "a", None),
        (2**64, "a", None),
        (1, "a" * (limits.VALUE_BYTES + 1), None),
        (1, "a", {"a": "x" * limits.META_BYTES}),
        (1, "a", make_nested_dict(limits.META_DEPTH + 1)),
        (1, "a", make_nested_dict(100_000)),
    ):
        with pytest.raises(lshdb.LimitError):
            index.insert(id, value, meta)
        with pytest.raises(lshdb.LimitError):
            index.insert_many([0, id], ["a", value], [None, meta])
    assert list(index) == [longest_id, 2**64 - 1]
    for kind, options in (
        ("cosine", {"dim": limits.DIM + 1}),
        ("hamming", {"bits": limits.BITS + 8}),
        ("text", {"rows": 1, "tables": limits.TABLES + 1}),
        ("text", {"rows": limits.HASHES // 100 + 1, "tables": 100}),
        ("text", {"shingle": f"word:{limits.SHINGLE + 1}"}),
    ):
        with pytest.raises(lshdb.LimitError, match="limit"):
            db.create_index("large", kind, **options)
    assert (list(db), db.check()) == (["docs"], [])


@pytest.mark.parametrize("path", ["", "a\0b", None, 3])
def test_invalid_path_raises(path):
    with pytest.raises(lshdb.Error, match="path"):
        lshdb.open(path, create=True)


@pytest.mark.skipif(os.name != "posix", reason="only POSIX readers take the shared lock")
def test_failed_open_without_write_access_does_not_block_writers(path, monkeypatch):
    lshdb.open(path, create=True).close()
    with monkeypatch.context() as patch:
        patch.setattr("os.access", lambda *_: False)
        patch.setattr("lmdb.open", Mock(side_effect=lmdb.Error("too many open files")))
        with pytest.raises(lshdb.StorageError, match="too many") as _retained_traceback:
            lshdb.open(path)
    with lshdb.open(path, timeout=0) as db:
        db.create_index("docs", "text")
