"""`export` and `add` round-trip every kind, id type and metadata type, in both formats."""

import datetime
import decimal
import json
import uuid

import numpy as np
import pyarrow.parquet as pq
import pytest

import lshdb
from tests.support.cli import run_cli, run_cli_json, use_empty_directory  # noqa: F401

VECTORS = np.random.default_rng(0).normal(size=(3, 5))
KINDS = {
    "text": ({"shingle": "char:4", "threshold": 0.5}, ["é\u2028b", "", "half \ud83d"]),
    "set": ({"seed": 5}, [{"a", 1}, {b"\xff", "b"}, {2**63}]),
    "weighted": ({}, [{"a": 0.1}, {1: 2.0, "1": 3.0, b"x": 4.0}, {"1": 1.0}]),
    "cosine": ({"dim": 5}, VECTORS),
    "euclidean": ({"dim": 5, "threshold": 2}, VECTORS * 1e-20),
    "dot": ({"dim": 5, "dtype": "float16"}, VECTORS),
    "hamming": ({"bits": 16}, [b"\0\1", b"\xff\0", b"[{"]),
}
METAS = [{"id": 1, "text": b"\0", "lshdb": [float("inf")]}, None, {"vector": None}]


def read_index(path):
    with lshdb.open(path) as db:
        index = db["things"]
        items = [(id, np.array(value).tolist(), repr(meta)) for id, value, meta in index.items()]
        return index.spec, items


@pytest.mark.parametrize("suffix", ["parquet", "jsonl.zst"])
@pytest.mark.parametrize("kind", KINDS)
def test_export_round_trip(kind, suffix):
    options, values = KINDS[kind]
    with lshdb.open("db", create=True) as db:
        index = db.create_index("things", kind, **options)
        for copy_name in ("empty", "copy"):
            run_cli("export", "db", "-o", f"out.{suffix}")
            run_cli("add", copy_name, f"out.{suffix}")
            assert read_index(copy_name) == read_index("db")
            index.upsert_many([5, "5", ',"vector":null'], values, METAS)
    if kind != "dot":  # An item need not be its own best match by dot product.
        [result] = run_cli_json("query", "copy", "--like", "5")
        assert result["hits"][0]["id"] == "5"


def test_export_to_standard_output_round_trips_empty_metadata():
    with lshdb.open("db", create=True) as db:
        db.create_index("things", "text").insert_many([1, 2], ["a", "b"], [{}, None])
    run_cli("add", "copy", "-", input=run_cli("export", "db").stdout)
    assert read_index("copy") == read_index("db")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("other_id", [uuid.UUID(int=2), str(uuid.UUID(int=1))])
def test_typed_metadata_and_uuid_ids_round_trip(other_id, suffix):
    timestamp = datetime.datetime(2024, 1, 2, 3, 4, 5, 6)
    zone = datetime.timezone(datetime.timedelta(hours=-3))
    meta = {
        "times": [
            timestamp,
            timestamp.replace(tzinfo=zone),
            timestamp.date(),
            timestamp.isoformat(),
        ],
        "nested": {"owner": uuid.UUID(int=7), "price": decimal.Decimal("19.90")},
    }
    with lshdb.open("db", create=True) as db:
        index = db.create_index("things", "cosine", dim=5)
        index.insert_many([uuid.UUID(int=1), other_id], VECTORS[:2], [None, meta])
    run_cli("export", "db", "-o", f"out.{suffix}")
    run_cli("add", "copy", f"out.{suffix}")
    assert read_index("copy") == read_index("db")


def test_add_creates_dot_index_with_dtype():
    np.save("a.npy", VECTORS)
    run_cli("add", "db", "a.npy", "--index", "things", "--kind", "dot", "--dtype", "float16")
    spec, items = read_index("db")
    assert (spec.kind, [value for _, value, _ in items]) == ("dot", np.float16(VECTORS).tolist())


def test_parquet_export_has_plain_columns():
    with lshdb.open("db", create=True) as db:
        db.create_index("things", "cosine", dim=5).insert_many(range(3), VECTORS, [{"n": 1}] * 3)
    run_cli("export", "db", "-o", "out.parquet")
    columns = pq.read_table("out.parquet").to_pydict()
    assert (columns["id"], columns["vector"]) == ([0, 1, 2], np.float32(VECTORS).tolist())
    assert list(map(json.loads, columns["meta"])) == [{"n": 1}] * 3
