"""Helpers for tests of storage."""

import os
import subprocess
import sys
import textwrap
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest

from lshdb.storage.directory import DatabaseDirectory
from lshdb.storage.salvage import RawBlockReader
from tools.fault_injection.child_process import CAN_FORK, CONTEXT, KILLED, ChildProcess
from tools.fault_injection.index_cases import INDEX_CASES

make_text = INDEX_CASES["text"].make_value

requires_fork = pytest.mark.skipif(not CAN_FORK, reason="needs fork")
# Python warns of every fork in a multithreaded process, which these tests do on purpose.
ignore_fork_warning = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def fill_index(db, count=100, name="docs"):
    index = db.create_index(name, "text", exist_ok=True)
    index.insert_many(range(count), map(make_text, range(count)))
    return index


def read_contents(index):
    return [(item.id, item.value) for item in index.items()]


def make_expected_contents(ids):
    return [(id, make_text(id)) for id in ids]


def _discard_result(function):
    function()


def run_in_child(function):
    """Run assertions in a child process. Without fork, a local `function` skips the test."""
    if not CAN_FORK and "<locals>" in getattr(function, "__qualname__", ""):
        pytest.skip("a local function cannot be pickled")
    result = ChildProcess(partial(_discard_result, function)).wait_for_result()
    assert not result, result


def _run_and_pause(function, is_ready):
    try:
        _result = function()
    finally:
        is_ready.set()
    threading.Event().wait()


def start_paused_child(function):
    """Return a child that has run `function`, references its result, and waits to be killed."""
    is_ready = CONTEXT.Event()
    child = ChildProcess(partial(_run_and_pause, function, is_ready))
    is_ready.wait()
    return child


def kill_child(child):
    child.kill()
    assert child.wait_for_result() == KILLED


def enter_context(manager):
    manager.__enter__()
    return manager


def get_store(db):
    return db._connection.get_data_file().store


def set_published_commit(reader_table, old_commit_id, new_commit_id):
    """Edit the commit id in LMDB's open lock file. Closing that file drops POSIX locks."""
    reader_table.seek(0)
    words = memoryview(reader_table.read(64)).cast("Q").tolist()
    reader_table.seek(8 * words.index(old_commit_id))
    reader_table.write(new_commit_id.to_bytes(8, sys.byteorder))


def run_script(script, *arguments, before=(), **options):
    """Run Python code in a new process, and return what it prints."""
    command = [*before, sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    root = Path(__file__).parents[2]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def find_data_file(path):
    return DatabaseDirectory(path, 0).find_data_file()


def overwrite_bytes(path, offset, change):
    with find_data_file(path).open("r+b") as file:
        file.seek(offset)
        changed = change(file.read(8))
        file.seek(offset)
        file.write(changed)


def read_block_extents(path):
    with closing(RawBlockReader(find_data_file(path))) as blocks:
        return blocks.extents


def corrupt_block(path, block_id, one_bit=False):
    flips = b"\1" if one_bit else b"\xff\xff"
    extent = read_block_extents(path)[block_id]
    overwrite_bytes(
        path, extent.offset + 1, lambda old: bytes(map(int.__xor__, old, flips, strict=False))
    )


def get_index_state(index):
    return index._read(lambda state: state)


def count_open_descriptors():
    return len(os.listdir("/dev/fd")) if CAN_FORK else len(psutil.Process().open_files())
