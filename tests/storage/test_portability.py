"""One insert and one query for each kind: the slice that `tools.cross_platform` runs on ARM."""

import pytest

import lshdb
from tests.storage.test_fixtures import EXPECTED, copy_fixture
from tools.fault_injection.index_cases import INDEX_CASES


@pytest.mark.parametrize("name", [name for fixture, name in EXPECTED if fixture == "format-1"])
def test_index_written_on_x86_is_searched_and_extended(name, path):
    expected = EXPECTED["format-1", name]
    with lshdb.open(copy_fixture("format-1", path)) as db, db.begin() as transaction:
        index = transaction[name]
        for query_id, hits in expected["hits"]:
            scores = {hit.id: hit.score for hit in index.query(index[query_id].value)}
            assert query_id in scores
            assert scores == pytest.approx({id: s for id, s in hits if id in scores}, abs=1e-6)
        index.insert("new", value := index[query_id].value)
        assert "new" in [hit.id for hit in index.query(value)]
        transaction.rollback()  # A commit would also run the fixture's unfinished merge.


def test_dot_product_index_of_float16_scores_exactly(db):
    case = INDEX_CASES["dot"]
    index, values = db.create_index("dot", **case.options), [*map(case.make_value, range(20))]
    index.insert_many(range(20), values)
    expected = {id: case.compute_score(values[0], value) for id, value in enumerate(values)}
    scores = {hit.id: hit.score for hit in index.query(values[0], k=20)}
    assert scores == pytest.approx(expected, abs=1e-6)
