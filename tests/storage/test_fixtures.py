"""A database of each released format opens, returns the same hits, and accepts further writes.

The fixtures were written by the release that introduced their format, and are never regenerated.
In "format-1-merges", 0.1.0 left each index in the middle of a merge: inside the auxiliary columns
of its family, or for the index "tables" inside a posting table.
"""

import json
import shutil
from pathlib import Path

import pytest

import lshdb
from lshdb.storage.catalog import FORMAT_VERSION
from tests.support.storage import find_data_file, get_index_state
from tests.support.write_fixture import PROPERTIES, tag_types, to_json

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = {"format-1": 1, "format-1-merges": 1, "format-2": 2}
EXPECTED = {
    (fixture, name): expected
    for fixture in VERSIONS
    for name, expected in json.loads((FIXTURES / fixture / "expected.json").read_text()).items()
}


def copy_fixture(fixture, path):
    return shutil.copytree(FIXTURES / fixture / "database", path, copy_function=shutil.copyfile)


def collect_scores(hits):
    return {tag_types(hit.id): hit.score for hit in hits}


def assert_expected_results(index, expected):
    items = [[id, to_json(value), meta] for id, value, meta in index.items()]
    assert tag_types(items) == expected["items"]
    values = {tag_types(item.id): item.value for item in index.items()}
    passing_ids = {id for id, _, meta in expected["items"] if (meta or {}).get("n", 0) >= 20}
    assert {tag_types(item.id) for item in index.items({"n": {"$gte": 20}})} == passing_ids
    hit_count = expected_count = 0
    for query_id, hits in expected["hits"]:
        value, scores = values[query_id], dict(map(tuple, hits))
        assert collect_scores(index.query(value, recall=1)) == pytest.approx(scores, abs=1e-6)
        filtered_hits = index.query(value, recall=1, where={"n": {"$gte": 20}})
        assert collect_scores(filtered_hits).keys() == scores.keys() & passing_ids
        ids = collect_scores(index.query(value)).keys()
        assert ids <= scores.keys()
        assert query_id in ids or index.spec.kind == "dot"
        hit_count, expected_count = hit_count + len(ids), expected_count + len(hits)
    assert hit_count >= 0.85 * expected_count


@pytest.mark.parametrize("readonly", [True, False])
@pytest.mark.parametrize("fixture", VERSIONS)
def test_reading_leaves_a_released_database_unchanged(fixture, readonly, path):
    original = find_data_file(copy_fixture(fixture, path)).read_bytes()
    with lshdb.open(path, readonly=readonly) as db:
        assert {(fixture, name) for name in db} == {key for key in EXPECTED if key[0] == fixture}
        for name in db:
            assert_expected_results(db[name], EXPECTED[fixture, name])
            assert db[name].properties == (PROPERTIES if VERSIONS[fixture] > 1 else {})
        assert db.stats()["format"] == VERSIONS[fixture]
    assert find_data_file(path).read_bytes() == original


@pytest.mark.parametrize("fixture", VERSIONS)
def test_writes_upgrade_a_released_database_and_finish_its_merges(fixture, path):
    with lshdb.open(copy_fixture(fixture, path)) as db:
        assert db.check() == []
        for name in db:
            index, expected = db[name], EXPECTED[fixture, name]
            assert index.stats()["merging"] or fixture != "format-1-merges"
            index.insert("new", next(index.items()).value)
            assert index.delete("new")
            assert not index.stats()["merging"]
            assert index.stats()["deleted"] == 0 or fixture != "format-1-merges"
            assert_expected_results(index, expected)
        assert db.stats()["format"] == FORMAT_VERSION
        assert db.check() == []


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_compaction_gives_a_released_database_all_columns(fixture, path):
    with lshdb.open(copy_fixture(fixture, path)) as db:
        db.compact()
        assert db.check() == []
        for name in db:
            assert_expected_results(db[name], EXPECTED[fixture, name])
            state = get_index_state(db[name])
            [segment] = state.reader.segments
            assert all(builder.is_built(segment) for builder in state.definition.header_builders)
