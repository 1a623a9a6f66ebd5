"""Corrupt data raises an error, `check` reports it, and `repair` recovers the readable items."""

import errno
import json
import mmap
import os
from dataclasses import replace
from unittest.mock import Mock

import lmdb
import numpy as np
import pytest

import lshdb
from lshdb.common.kernel_abi import CORE_COLUMNS
from lshdb.state.index_state import SegmentList
from lshdb.storage.catalog import Root
from lshdb.storage.lmdb_pages import read_used_bytes
from lshdb.storage.records import HEAD_ID, KEY, Head, append_checksum
from lshdb.storage.segments import SegmentState
from lshdb.write.segment_writer import make_column_factory
from tests.support.cli import run_cli
from tests.support.storage import (
    corrupt_block,
    fill_index,
    find_data_file,
    get_index_state,
    make_expected_contents,
    make_text,
    overwrite_bytes,
    read_block_extents,
    read_contents,
)

COMMIT_OFFSET = 144  # Of the transaction id in an LMDB header page.


@pytest.fixture
def segment(path, small):
    """The block ids and row offsets of each column, in a closed database of 100 items."""
    with lshdb.open(path, create=True) as db:
        index = fill_index(db)
        db.compact()
        [state] = get_index_state(index).segments.states
        columns = state.segment.columns.items()
        return {name: (c.block_ids.tolist(), c.row_offsets.tolist()) for name, c in columns}


def assert_contains_items(path, ids):
    with lshdb.open(path) as db:
        assert db.check() == []
        assert read_contents(db["docs"]) == make_expected_contents(ids)
        assert db["docs"].query(make_text(ids[0]))[0].id == ids[0]


@pytest.mark.parametrize("fraction", [0, 0.001, 0.3, 0.6, 0.97])
def test_open_detects_a_truncated_file(path, segment, fraction):
    os.truncate(find_data_file(path), int(fraction * read_used_bytes(find_data_file(path))))
    for create in (False, True):
        with pytest.raises(lshdb.CorruptionError, match="truncated" if fraction else "emptied"):
            lshdb.open(path, create=create)
    assert lshdb.check(path)


def test_check_accepts_arbitrary_file_content(path, segment):
    for content in (b"", b"text", bytes(40_000), np.random.default_rng(0).bytes(40_000)):
        find_data_file(path).write_bytes(content)
        assert lshdb.check(path)[0].index is None
        with pytest.raises(lshdb.CorruptionError, match="restore"):
            lshdb.repair(path)
        assert find_data_file(path).read_bytes() == content
    for call in (lshdb.check, lshdb.repair):
        with pytest.raises(lshdb.DatabaseNotFoundError):
            call(path / "missing")


@pytest.mark.parametrize("commit_count", range(2, 6))
def test_a_corrupt_lmdb_header_never_reverts_a_commit(path, commit_count):
    with lshdb.open(path, create=True) as db:
        index = db.create_index("docs", "text")
        for id in range(commit_count):
            index.insert(id, make_text(id))
    file = find_data_file(path)
    original = file.read_bytes()
    for page in (0, mmap.PAGESIZE):
        for bit in (1, 2, 4, 128):
            content = bytearray(original)
            content[page + COMMIT_OFFSET] ^= bit
            find_data_file(path).write_bytes(content)
            with pytest.raises(lshdb.CorruptionError, match="header"):
                lshdb.open(path)
    assert lshdb.repair(path).losses == []
    assert_contains_items(path, range(commit_count))


def test_repair_recovers_from_the_loss_of_both_header_pages(path, segment):
    overwrite_bytes(path, 0, lambda _: bytes(2 * mmap.PAGESIZE))
    with pytest.raises(lshdb.FormatError, match="repair"):
        lshdb.open(path)
    assert lshdb.repair(path).losses == []
    assert_contains_items(path, range(100))


def test_check_lists_every_fault_and_repair_rebuilds_tables(path, segment):
    corrupted_ids = [segment["postings"][0][0], segment["postings"][0][-1], segment["ids"][0][0]]
    for block_id in corrupted_ids:
        corrupt_block(path, block_id)
    with lshdb.open(path) as db:
        with pytest.raises(lshdb.CorruptionError, match=f"block {corrupted_ids[2]} .* checksum"):
            [id in db["docs"] for id in range(100)]
        faults = db.check()
        assert [fault.index for fault in faults] == ["docs"] * 3
        assert sorted(fault.message.split()[2] for fault in faults) == ["ids", *["postings"] * 2]
        with lshdb.open(path) as other:
            assert db.repair() == (faults, [])
            assert all(id in other["docs"] for id in range(100))
        assert db.repair() == ([], [])
    assert_contains_items(path, range(100))
    assert not list(path.glob("*.damaged"))


def test_repair_names_the_items_whose_values_are_lost(path, segment):
    block_ids, row_offsets = segment["values"]
    with lshdb.open(path) as db:
        db["docs"].delete(row_offsets[3])
        fill_index(db, 5, "intact")
    corrupt_block(path, block_ids[3])
    damaged = find_data_file(path).read_bytes()
    [loss] = lshdb.repair(path).losses
    assert (loss.index, loss.ids, loss.unnamed) == (
        "docs",
        [*range(row_offsets[3] + 1, row_offsets[4])],
        0,
    )
    assert_contains_items(path, [*range(row_offsets[3]), *range(row_offsets[4], 100)])
    assert [file.read_bytes() for file in path.glob("*.damaged")] == [damaged]
    with lshdb.open(path) as db:
        assert list(db) == ["docs", "intact"]
        assert read_contents(db["intact"]) == make_expected_contents(range(5))


def test_repair_counts_and_locates_items_whose_ids_are_lost(path, segment):
    block_ids, row_offsets = segment["labels"]
    corrupt_block(path, block_ids[0])
    [loss] = lshdb.repair(path).losses
    assert (loss.ids, loss.unnamed) == ([], row_offsets[1])
    assert f"before {row_offsets[1]}" in loss.message
    assert_contains_items(path, range(row_offsets[1], 100))


def test_repair_corrects_one_flipped_bit_in_every_block(path, small):
    with lshdb.open(path, create=True) as db:
        fill_index(db, 20).delete(3)
        db["docs"].insert(20, make_text(20))
    for block_id in read_block_extents(path):
        corrupt_block(path, block_id, one_bit=True)
    assert lshdb.repair(path).losses == []
    assert_contains_items(path, [id for id in range(21) if id != 3])


def commit_changed_segment(index, change):
    """Commit a segment state that passes its checksums, as a bug would."""

    def mutate(state, block_writer):
        [segment_state] = state.segments.states
        changed_state = change(segment_state, make_column_factory(block_writer))
        return state.with_segments(SegmentList((changed_state,)))

    index._connection.apply_mutation(index.name, mutate)


def save_changed_column(segment, name, change, factory):
    column = segment.columns[name]
    array = change(column.to_array(np.uint8).reshape(column.row_count, -1))
    return replace(segment, columns=segment.columns | {name: factory.write_array(array)}).save(
        factory
    )


def change_column(name, change):
    return lambda state, factory: SegmentState(
        save_changed_column(state.segment, name, change, factory)
    )


def flip_first_bit(array):
    array[0, 0] ^= 1
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_column("postings", flip_first_bit), "postings table 0 disagrees"),
        (change_column("ids", flip_first_bit), "table of ids disagrees"),
        (change_column("ids", lambda postings: postings[::-1]), "out of order"),
        (change_column("postings", lambda postings: postings[1:]), "postings instead of"),
        (lambda state, _: replace(state, deleted_count=1), "the count is 1"),
    ],
)
def test_check_finds_inconsistent_columns_with_valid_checksums(db, path, small, change, message):
    index = fill_index(db)
    db.compact()
    commit_changed_segment(index, change)
    assert message in db.check()[0].message
    assert db.repair().losses == []
    assert_contains_items(path, range(100))


def test_check_verifies_auxiliary_columns(db, small):
    index = db.create_index("vectors", "cosine", dim=8)
    index.insert_many(range(300), np.random.default_rng(0).normal(size=(300, 8)))
    db.compact()
    assert db.check() == []
    columns = get_index_state(index).segments.states[0].segment.columns
    name = max(
        columns.keys() - set(CORE_COLUMNS), key=lambda name: (columns[name].byte_count, name)
    )
    commit_changed_segment(index, change_column(name, flip_first_bit))
    assert db.check() == [("vectors", f"segment 0: {name} disagrees with the items")]
    assert db.repair().losses == db.check() == []


def test_check_finds_a_repeated_id_and_a_leaked_block(db, small):
    index = fill_index(db, 10)
    index.insert(10, make_text(10))
    [item] = get_index_state(index).write_buffer.values()
    duplicate = replace(item, id=3, header=b"\3" + item.header[1:], block_id=0)
    index._connection.apply_mutation(
        "docs", lambda state, _: replace(state, write_buffer={3: duplicate}, buffer_block_ids=())
    )
    assert "1 items have the id of another" in str(db.check()[0])
    db.repair()
    with db._connection.open_transaction() as transaction:
        block_id = transaction.block_writer.add_block(b"stray")
        transaction.block_writer.commit(
            Root(block_id + 1, transaction.base.root.manifests).encode(), set()
        )
    assert "belong to no index" in str(db.check()[0])


def test_check_names_an_exception_that_has_no_message(path, segment, monkeypatch):
    monkeypatch.setattr("lshdb.maintenance.check.find_segment_faults", Mock(side_effect=IndexError))
    assert str(lshdb.check(path)[0]).endswith("segment 0 cannot be read: IndexError")


def test_a_later_format_raises_an_error_with_its_version(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lshdb.storage.catalog.FORMAT_VERSION", 99)
        lshdb.open(path, create=True).close()
    for call in (lshdb.open, lshdb.check, lshdb.repair):
        with pytest.raises(lshdb.FormatError, match="version 99"):
            call(path)


@pytest.mark.skipif(os.name == "nt", reason="LMDB extends the file to the size of its map")
def test_a_valid_file_may_end_before_its_last_page(db, path):
    fill_index(db, 3)
    db.close()
    with lmdb.open(str(find_data_file(path)), subdir=False) as environment:
        store = environment.begin(write=True)
        key = KEY.pack(HEAD_ID)
        head = Head.decode(store.get(key)[:-8])
        store.put(b"large", bytes(1 << 20))
        store.delete(b"large")
        new_head = head._replace(commit_id=store.id()).encode()
        store.put(key, append_checksum(HEAD_ID, new_head))
        store.commit()
        assert find_data_file(path).stat().st_size < environment.info()["last_pgno"] * mmap.PAGESIZE
    assert_contains_items(path, range(3))


def test_check_and_repair_commands(path, segment):
    assert run_cli("check", path).stdout == "0 faults found\n"
    assert "nothing was changed" in run_cli("repair", path).stdout
    block_ids, row_offsets = segment["values"]
    corrupt_block(path, block_ids[0])
    assert "index 'docs': segment 0: values 0 to" in run_cli("check", path, code=1).stdout
    [fault] = json.loads(run_cli("check", path, "--json", code=1).stdout)["faults"]
    assert fault["index"] == "docs"
    run_cli("backup", path, path.with_name("copy"), code=3)
    [loss] = json.loads(run_cli("repair", path, "--json", code=1).stdout)["losses"]
    assert loss["ids"] == list(range(row_offsets[1]))
    run_cli("check", path)
    os.truncate(find_data_file(path), 0)
    assert "emptied" in run_cli("check", path, code=1).stdout
    run_cli("repair", path, code=3)
    run_cli("check", path / "missing", code=2)


@pytest.mark.parametrize("has_free_space", [True, False])
def test_repair_keeps_the_original_without_hard_links(path, segment, monkeypatch, has_free_space):
    block_ids, row_offsets = segment["values"]
    corrupt_block(path, block_ids[0])
    original = find_data_file(path).read_bytes()
    earlier_copy = find_data_file(path).with_name(f"{find_data_file(path).name}.damaged")
    earlier_copy.write_bytes(b"from an earlier repair")
    monkeypatch.setattr(os, "link", Mock(side_effect=OSError(errno.EPERM, "not supported")))
    if has_free_space:
        assert lshdb.repair(path).losses[0].ids == list(range(row_offsets[1]))
        expected_copies = {b"from an earlier repair", original}
    else:
        monkeypatch.setattr("shutil.copyfileobj", Mock(side_effect=OSError(errno.ENOSPC, "full")))
        with pytest.raises(lshdb.DiskFullError):
            lshdb.repair(path)
        assert find_data_file(path).read_bytes() == original
        expected_copies = {b"from an earlier repair"}
    assert {file.read_bytes() for file in path.glob("*.damaged")} == expected_copies
