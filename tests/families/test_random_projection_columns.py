"""The columns that SimHash and p-stable hashing derive: reproducible, checked and rebuilt."""

import itertools

import numpy as np
import pytest
import xxhash

import lshdb
from lshdb.families.random_projection.builder import HashBuilder
from lshdb.storage.builders import Step
from tests.support.vectors import (
    KINDS,
    compute_scores,
    create_loaded_index,
    draw_noise,
    force_method,
    get_ids,
)

COLUMNS = ["slots", "shells", "signs", "sketches", "buckets"]
STORED = draw_noise(0, 3000, 50)


@pytest.mark.parametrize(
    ("kind", "digest"), [("cosine", "5bd31560a0a0b429"), ("euclidean", "4c4d71233e4b80fb")]
)
def test_the_hashes_of_a_segment_are_pinned(db, kind, digest):
    index = create_loaded_index(
        db, kind, np.arange(150_000).reshape(3000, 50) ** 2 % 1009 - 400, seed=7
    )

    def read_columns(state):
        columns = state.reader.segments[0].columns
        return b"".join(columns[name].to_array(np.uint8).tobytes() for name in COLUMNS)

    assert xxhash.xxh3_64_hexdigest(index._read(read_columns)) == digest


def test_merge_resumes_hashing_after_reopening(path, monkeypatch):
    monkeypatch.setattr("lshdb.write.merge_policy.STEP_BYTES", 1)
    monkeypatch.setattr("lshdb.write.merge_policy._MERGE_BYTES_PER_WRITTEN_BYTE", 1)
    monkeypatch.setattr("lshdb.storage.builders.STEP_WORK", 1)
    monkeypatch.setattr("lshdb.families.random_projection.reader._MAX_GROUP_BLOCKS", 2)
    with lshdb.open(path, create=True) as db:
        create_loaded_index(db, "euclidean", STORED).insert_many(range(3000, 6000), -STORED)
    for commit in itertools.count():
        with lshdb.open(path) as db:
            index = db["vectors"]
            assert index.query(STORED[7])[0].id == 7
            if not index.stats()["merging"]:
                assert commit > 8
                assert [segment["items"] for segment in index.stats()["segments"]] == [6000]
                assert "keys" not in index.stats()["bytes"]
                assert db.check() == []
                return
            index.insert(str(commit), STORED[0])


def create_corrupt_index(db, kind, corrupt):
    """Return an index whose segment was changed before it was stored, so its checksums hold."""
    iter_steps = HashBuilder.iter_steps

    def iter_steps_then_corrupt(builder, build):
        yield from iter_steps(builder, build)
        yield Step(0, lambda: corrupt(build))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HashBuilder, "iter_steps", iter_steps_then_corrupt)
        return create_loaded_index(db, kind, STORED)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("min_byte", [0, 255])
def test_corrupt_columns_give_no_wrong_score_and_are_repaired(db, kind, name, min_byte):
    def randomise_column(build):
        column = build.segment.columns[name]
        shape = column.row_count, column.width
        garbage = np.random.default_rng(0).integers(min_byte, 256, shape, np.uint8)
        build.replace_array(name, garbage)

    index = create_corrupt_index(db, kind, randomise_column)
    scores = compute_scores(kind, STORED[:20], STORED)
    for method in "tables", "sketch scan":
        force_method(index, method)
        for parameters in {"k": 5}, {"threshold": 0.95}:
            for hits, query_scores in zip(
                index.query_many(STORED[:20], **parameters), scores, strict=True
            ):
                assert [hit.score for hit in hits] == pytest.approx(query_scores[get_ids(hits)])
    assert any(name in fault.message for fault in db.check())
    assert db.repair().losses == []
    assert db.check() == []
    assert index.query_many(STORED[:20], 1, arrays=True).ids.tolist() == list(range(20))


MALFORMATIONS = {
    "no column": lambda build: build.segment.columns.pop("signs"),
    "few rows": lambda build: build.replace_array("slots", np.zeros(9, np.uint32)),
    "narrow": lambda build: build.replace_array("sketches", np.zeros(3000)),
    "short centre": lambda build: build.segment.metadata.update(centre=bytes(8)),
    "NaN centre": lambda build: build.segment.metadata.update(centre=b"\xff" * 200),
    "long keys": lambda build: build.segment.metadata.update(rows=1000),
    "NaN width": lambda build: build.segment.metadata.update(width=float("nan")),
}


@pytest.mark.parametrize("fault", MALFORMATIONS)
def test_hashes_of_the_wrong_size_are_an_error_until_repaired(db, fault):
    index = create_corrupt_index(db, "euclidean", MALFORMATIONS[fault])
    with pytest.raises(lshdb.CorruptionError, match="lshdb check"):
        index.query(STORED[7])
    assert db.check()
    assert db.repair().losses == []
    assert index.query(STORED[7])[0].id == 7


@pytest.mark.parametrize("kind", KINDS)
def test_buckets_cover_every_item_in_every_table_of_the_spec(db, kind):
    index = create_loaded_index(db, kind, np.concatenate([STORED, STORED[[7] * 60]]), tables=3)
    index.insert("buffered", STORED[0])
    index.delete(3000)
    summary = index.buckets(top=10**6, samples=0)
    assert summary.tables == index.spec.tables == 3
    for table in range(3):
        assert sum(bucket.size for bucket in summary.hottest if bucket.table == table) == len(index)
    largest = summary.hottest[0]
    ids = index.bucket(largest.table, largest.key)
    assert len(ids) == largest.size
    assert {7, *range(3001, 3060)} <= set(ids) - {3000} == set(ids)
