"""Fuzzing lshdb's parser of LMDB pages against the LMDB library."""

import random
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import lmdb

from lshdb.errors import CorruptionError
from lshdb.storage.lmdb_pages import PageReader
from lshdb.storage.records import HEAD_ID, KEY, Head, append_checksum, verify_checksum
from lshdb.storage.salvage import RawBlockReader
from tools.fault_injection.child_process import TrialReport
from tools.fault_injection.corruption import CORRUPTION_MODES, corrupt_content
from tools.fault_injection.oracle import MismatchError, require

_COMMITS_PER_FILE = 25
# On 4 KiB pages, a value moves to overflow pages above 2,014 bytes, and needs a second above 4,072.
_BLOCK_SIZES = (0, 1, 7, 100, 700, 2013, 2014, 2015, 4071, 4072, 4073, 20_000)


def _commit_random_changes(environment: Any, blocks: dict[int, bytes], rng: random.Random) -> None:
    """Add and delete records. `blocks` collects every block that has ever been stored."""
    with environment.begin(write=True) as transaction:
        keys = list(transaction.cursor().iternext(values=False))[:-1]
        for key in rng.sample(keys, int(len(keys) * rng.choice((0, 0, 0.05, 0.3, 1)))):
            transaction.delete(key)
        for _ in range(rng.choice((0, 1, 20, 400))):
            block_id = rng.getrandbits(rng.choice((16, 40, 63)))
            block = blocks.setdefault(block_id, rng.randbytes(rng.choice(_BLOCK_SIZES)))
            transaction.put(KEY.pack(block_id), append_checksum(block_id, block))
        head = Head(transaction.id(), 0, b"").encode()
        transaction.put(KEY.pack(HEAD_ID), append_checksum(HEAD_ID, head))


def _compare_with_library(environment: Any, path: Path) -> None:
    with environment.begin() as transaction, closing(PageReader(path)) as pages:
        expected = [(KEY.unpack(key)[0], value) for key, value in transaction.cursor()]
        meta_page, info = pages.meta_pages[0], environment.info()
        require(
            (meta_page.commit_id, meta_page.last_page, pages.page_size)
            == (info["last_txnid"], info["last_pgno"], environment.stat()["psize"]),
            "the meta page differs from LMDB's",
        )
        records = list(pages.walk_tree(meta_page))
        actual = [(id, pages.read_extent(extent).tobytes()) for id, extent in reversed(records)]
        require(actual == expected, "the records differ from LMDB's")
        require(set(records) <= set(pages.scan_leaves()), "the leaf scan misses a record")
        fault = pages.find_header_fault() or pages.find_commit_fault()
        require(not fault, f"a valid file was reported: {fault}")


def _parse_corrupted(path: Path, blocks: dict[int, bytes]) -> None:
    """The parser must not raise, and a block that passes its checksum must be one written."""
    with closing(PageReader(path)) as pages:
        if not pages.find_header_fault():
            pages.find_commit_fault()
        for block_id, extent in pages.scan_leaves():
            block = verify_checksum(block_id, pages.read_extent(extent))
            require(
                block is None or block_id == HEAD_ID or block == blocks[block_id], "wrong block"
            )
    with closing(RawBlockReader(path)) as reader:
        for block_id in reader.extents:
            try:
                require(reader.read_block(block_id) == blocks.get(block_id), "wrong block")
            except CorruptionError:
                continue


def run_trial(directory: Path, names: Sequence[str], count: int, seed: int) -> TrialReport:
    """Check `count` commits, and a corrupted copy of each. `names` is unused."""
    rng, report = random.Random(seed), TrialReport()
    path, corrupted_path = directory / "valid.mdb", directory / "corrupted.mdb"
    for first_commit in range(0, count, _COMMITS_PER_FILE):
        path.unlink(missing_ok=True)
        blocks: dict[int, bytes] = {}
        options: dict[str, Any] = {"subdir": False, "sync": False, "lock": False, "lib_version": 0}
        with lmdb.open(str(path), map_size=1 << 26, **options) as environment:
            for commit_index in range(first_commit, min(count, first_commit + _COMMITS_PER_FILE)):
                _commit_random_changes(environment, blocks, rng)
                with path.open("rb") as file:
                    used_pages = environment.info()["last_pgno"] + 1
                    content = bytearray(file.read(used_pages * environment.stat()["psize"]))
                corrupt_content(content, rng.choice(CORRUPTION_MODES), rng)
                corrupted_path.write_bytes(content)
                try:
                    _compare_with_library(environment, path)
                    _parse_corrupted(corrupted_path, blocks)
                except MismatchError as error:
                    report.failures.append(f"commit {commit_index}: {error}")
                    return report
                report.counts.update(["commits", f"trees of depth {environment.stat()['depth']}"])
    return report
