"""The write buffer's in-memory segment, which each commit extends from the previous one."""

import numpy as np
import pytest

import lshdb
from lshdb import kernels
from lshdb.common.arrays import Ragged
from lshdb.common.kernel_abi import HEADERS, VALUES
from tests.support.storage import get_index_state


def assert_segment_matches_items(state):
    items, reader = list(state.write_buffer.values()), state.reader
    headers, values = [item.header for item in items], [item.value for item in items]
    rows = np.arange(len(items))
    assert reader.read_records(HEADERS, rows).split() == headers
    assert reader.read_records(VALUES, rows).split() == values
    id_keys = kernels.storage.item_headers.compute_id_keys(*Ragged.join(headers))
    bucket_keys = state.definition.algorithm.compute_stored_keys(Ragged.join(values))
    for name, tables in ("ids", [id_keys]), ("postings", bucket_keys.T):
        expected = [
            posting
            for keys in tables
            for posting in sorted(key << 32 | row for row, key in enumerate(keys.tolist()))
        ]
        assert reader.segments[0].columns[name].to_array(np.uint64).tolist() == expected


@pytest.mark.parametrize("kind", ["text", "cosine"])
def test_extended_segments_equal_their_items_and_leave_earlier_ones_intact(tmp_path, kind):
    rng, states = np.random.default_rng(0), []

    def make_value():
        if kind == "cosine":
            return rng.standard_normal(5)
        return " ".join(rng.choice(list("abc"), rng.integers(6)))

    with lshdb.open(tmp_path / "db", create=True) as db:
        index = db.create_index("items", kind=kind, **({"dim": 5} if kind == "cosine" else {}))
        for step in range(40):
            index.upsert(step, make_value(), {"padding": "x" * step})
            if step % 7 == 3:
                index.update_meta(step - 2, {"step": step})
            elif step % 7 == 4:
                index.delete(step - 4)
            elif step % 7 == 5:
                with pytest.raises(KeyError), db.transaction():
                    index.insert("rolled back", make_value())
                    assert_segment_matches_items(get_index_state(index))
                    raise KeyError
            elif step % 7 == 6:
                index.insert_many([f"a{step}", f"b{step}"], [make_value(), make_value()])
            states.append(get_index_state(index))
            assert_segment_matches_items(states[-1])
        for state in states:
            assert_segment_matches_items(state)
        assert db.check() == []


def test_vector_queries_after_each_commit_find_stored_and_buffered_items(db):
    vectors = np.random.default_rng(0).standard_normal((310, 8), np.float32)
    index = db.create_index("items", kind="euclidean", dim=8)
    index.insert_many(range(300), vectors[:300])
    for id in range(300, 310):
        index.insert(id, vectors[id])
        distances = np.linalg.norm(vectors[: id + 1] - vectors[id], axis=1)
        for k in (3, 400):
            hits = index.query(vectors[id], k, recall=1)
            assert [hit.id for hit in hits] == distances.argsort()[:k].tolist()
