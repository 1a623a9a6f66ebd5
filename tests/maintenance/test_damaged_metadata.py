"""`check` and `repair` on header patches and metadata columns."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import lshdb
from lshdb.common.kernel_abi import HEADER_COLUMN
from lshdb.state.index_state import SegmentList
from lshdb.storage.segments import HeaderPatch
from lshdb.write.segment_writer import make_column_factory
from tests.support.storage import corrupt_block, get_index_state

UPDATED_IDS = range(0, 100, 2)


def make_meta(id, is_updated):
    return {"state": "new" if is_updated else "old", "text": f"the chunk with the number {id}"}


@pytest.fixture
def state(path, small):
    """The state of the only segment of a closed database, which has one patch."""
    with lshdb.open(path, create=True) as db:
        index = db.create_index("items", "set", rows=1, tables=1)
        ids = range(100)
        index.insert_many(ids, [[id] for id in ids], [make_meta(id, False) for id in ids])
        with (
            patch("lshdb.write.merge_policy.MIN_REWRITE_PATCHED_ROWS", 1000),
            # Several flushes could leave copies of a block on free pages, which `repair` finds.
            patch("lshdb.storage.block_writer.FLUSH_BYTES", 1 << 30),
        ):
            index.update_meta_many(UPDATED_IDS, [{"state": "new"}] * len(UPDATED_IDS))
        [segment_state] = get_index_state(index).segments.states
        assert len(segment_state.patches[0].rows) == len(UPDATED_IDS)
        return segment_state


def assert_updated_ids(path, updated_ids):
    with lshdb.open(path) as db:
        assert db.check() == []
        metas = [item.meta for item in db["items"].items()]
        assert metas == [make_meta(id, id in updated_ids) for id in range(100)]
        assert [item.id for item in db["items"].items({"state": "new"})] == list(updated_ids)


@pytest.mark.parametrize("location", ["segment 0: meta_terms", "segment 0: patch 0: meta_terms"])
def test_repair_rebuilds_metadata_columns_without_loss(location, path, state):
    segment = state.patches[0].segment if "patch" in location else state.segment
    corrupt_block(path, segment.columns["meta_terms"].block_ids[0])
    [fault] = lshdb.check(path)
    assert fault.message.startswith(location)
    assert lshdb.repair(path).losses == []
    assert_updated_ids(path, UPDATED_IDS)


def test_repair_names_the_items_whose_update_is_lost(path, state):
    headers = state.patches[0].segment.columns[HEADER_COLUMN]
    corrupt_block(path, headers.block_ids[1])
    [loss] = lshdb.repair(path).losses
    assert loss.ids == list(UPDATED_IDS[slice(*headers.row_offsets[1:3])])
    assert_updated_ids(path, [id for id in UPDATED_IDS if id not in loss.ids])


def test_repair_reports_a_patch_whose_rows_are_lost(path, state):
    corrupt_block(path, state.patches[0].segment.columns["values"].block_ids[0])
    [loss] = lshdb.repair(path).losses
    assert "earlier metadata" in loss.message
    assert_updated_ids(path, [])


@pytest.mark.parametrize(
    ("rows", "message"),
    [(UPDATED_IDS[::-1], "out of order"), (range(51, 101), "outside"), (range(50), "ids differ")],
)
def test_check_and_repair_reject_a_patch_of_the_wrong_rows(rows, message, path, state):
    def mutate(index_state, block_writer):
        [old_state], factory = index_state.segments.states, make_column_factory(block_writer)
        segment = old_state.patches[0].segment
        columns = segment.columns | {"values": factory.write_array(np.array(rows, np.uint32))}
        patches = (HeaderPatch(replace(segment, columns=columns).save(factory)),)
        return index_state.with_segments(SegmentList((replace(old_state, patches=patches),)))

    with lshdb.open(path) as db:
        db["items"]._connection.apply_mutation("items", mutate)
    [fault] = lshdb.check(path)
    assert message in fault.message
    assert len(lshdb.repair(path).losses) == 1
    assert_updated_ids(path, [])
