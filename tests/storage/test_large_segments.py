"""Code paths of very large segments: spilled keys, and merges that span many commits."""

import errno
import random
from unittest.mock import Mock, patch

import numpy as np
import pytest

import lshdb
from lshdb.common.kernel_abi import HEADERS, VALUES
from lshdb.families.minhash import MinHash
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import SegmentState
from lshdb.write import merge_builders, segment_writer
from lshdb.write.segment_merger import MergeProgress
from tests.support.storage import get_index_state


def assert_valid_tables(index):
    """Compare each table with the items' keys, sorted in plain Python."""

    def check_state(state):
        for segment in (each.segment for each in state.segments.states):
            reader = MultiSegmentReader.from_states([SegmentState(segment)])
            rows = np.arange(segment.row_count)
            keys = state.definition.algorithm.compute_stored_keys(reader.read_records(VALUES, rows))
            tables = [sorted(key << 32 | row for row, key in enumerate(t)) for t in keys.T.tolist()]
            stored = segment.columns["postings"].to_array(np.uint64)
            assert stored.reshape(len(tables), -1).tolist() == tables
            ids = segment.columns["ids"].to_array(np.uint64).tolist()
            assert ids == sorted(ids)
            assert sorted(posting & 0xFFFFFFFF for posting in ids) == rows.tolist()
            assert (reader.find_ids(reader.read_records(HEADERS, rows)) >= 0).all()

    index._read(check_state)


@pytest.mark.parametrize("distinct_count", [1, 5, 10**6])
@pytest.mark.parametrize("slice_postings", [7, 150])
def test_sliced_merges_resume_at_every_commit(distinct_count, slice_postings, small, db):
    rng, model, unfinished_count = random.Random(distinct_count), {}, 0
    index = db.create_index("main", "set", rows=2, tables=3)
    with patch.object(merge_builders, "SLICE_POSTINGS", slice_postings):
        for batch_index in range(60):
            if batch_index % 12 == 11:  # A range of rows, so that whole slices are dropped.
                deleted_ids = list(model)[: len(model) * 2 // 5]
                assert index.delete_many(deleted_ids) == len([model.pop(id) for id in deleted_ids])
            ids = range(1000 * batch_index, 1000 * batch_index + rng.choice([1, 5, 40, 150]))
            sets = [{rng.randrange(distinct_count)} for _ in ids]
            index.insert_many(ids, sets)
            model |= dict(zip(ids, sets, strict=True))
            assert batch_index % 7 or db.check() == []
            unfinished_count += index.stats()["merging"]
    assert unfinished_count >= 5
    assert [(item.id, item.value) for item in index.items()] == list(model.items())
    assert_valid_tables(index)
    assert db.check() == []


def test_spilled_keys_make_one_segment_and_leave_no_file(small, db):
    index = db.create_index("main", "set")
    files = sorted(db.path.iterdir())
    with patch.object(segment_writer, "_spill_keys", wraps=segment_writer._spill_keys) as spill:
        index.insert_many(range(5000), ([n, n + 1] for n in range(5000)))
    assert spill.call_count > 1
    assert len(index.stats()["segments"]) == 1
    assert sorted(db.path.iterdir()) == files
    assert_valid_tables(index)


def test_a_load_above_max_segment_rows_makes_several_segments(small, db):
    index = db.create_index("main", "set")
    with patch.object(MinHash, "max_segment_rows", 200):
        index.insert_many(range(5000), ([n] for n in range(5000)))
    assert len(index.stats()["segments"]) > 1
    assert list(index) == list(range(5000))
    assert_valid_tables(index)


def test_a_full_disk_during_a_spill_writes_nothing(small, db):
    index = db.create_index("main", "set")
    full = OSError(errno.ENOSPC, "No space left on device")
    with patch("tempfile.TemporaryFile", side_effect=full), pytest.raises(lshdb.DiskFullError):
        index.insert_many(range(500), ([n] for n in range(500)))
    assert len(index) == 0


def start_merge(index):
    index.insert_many(range(600), ([row, row + 1] for row in range(600)))
    index.delete_many(range(0, 600, 3))
    for _ in range(3):
        index.upsert("extra", [-1])
    assert index.stats()["merging"]


@pytest.mark.parametrize(
    "constant",
    [
        "write.merge_builders.STEP_BLOCKS",
        "write.merge_builders.SLICE_POSTINGS",
        "storage.builders.STEP_WORK",
    ],
)
def test_a_merge_restarts_when_its_steps_change(constant, small, db):
    index = db.create_index("main", "set", rows=2, tables=3)
    start_merge(index)
    expected = list(index.items())
    begin = Mock(wraps=MergeProgress.begin)
    with patch(f"lshdb.{constant}", 11), patch.object(MergeProgress, "begin", begin):
        while index.stats()["merging"]:
            index.upsert("extra", [-1])
    assert begin.call_count >= 1
    assert list(index.items()) == expected
    assert_valid_tables(index)
    assert db.check() == []


def test_a_merge_copies_only_the_row_ranges_with_many_deleted_rows(small, db):
    index = db.create_index("main", "cosine", dim=64)
    vectors = np.random.default_rng(0).normal(size=(600, 64)).astype(np.float32)
    index.insert_many(range(600), vectors)
    [old_state] = get_index_state(index).segments.states
    deleted_ids = [*range(0, 200, 2), *range(200, 400, 50)]
    with patch.multiple("lshdb.write.merge_policy", STEP_BYTES=1 << 30, ROW_RANGE_BYTES=16 << 10):
        index.delete_many(deleted_ids)
    [state] = get_index_state(index).segments.states
    old_ids, new_ids = (each.segment.columns["values"].block_ids for each in (old_state, state))
    assert state.segment.row_count < 600
    assert 0 < state.deleted_count < 0.15 * 600
    assert set(old_ids[len(old_ids) * 2 // 3 :]) <= set(new_ids)
    assert np.array_equal(
        [item.value for item in index.items()], np.delete(vectors, deleted_ids, 0)
    )
    assert db.check() == []
