"""count, items, update and delete --where."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest

import lshdb
from tests.support.cli import run_cli, run_cli_json, use_empty_directory  # noqa: F401

ID = UUID(int=7)
METAS = {
    "aware": {"t": datetime(2024, 1, 2, tzinfo=UTC), "price": Decimal("19.90")},
    "naive": {"t": datetime(2024, 1, 3), "owners": [ID]},
    "date": {"t": date(2024, 1, 1), "price": 20},
    "text": {"t": "2024-01-02"},
    ID: None,
}


@pytest.fixture(autouse=True)
def create_database(use_empty_directory):  # noqa: F811
    with lshdb.open("db", create=True) as db:
        db.create_index("main", "text").insert_many(list(METAS), ["a b c"] * 5, METAS.values())


def list_ids(*options):
    return [record["id"] for record in run_cli_json("items", "db", *options)]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"t": "2024-01-02"}, ["aware", "text"]),
        ({"t": "2024-01-02T01:00:00+01:00"}, ["aware"]),
        ({"t": {"$gte": "2024-01-01", "$lt": "2024-01-03"}}, ["aware", "date", "text"]),
        ({"t": {"$ne": "2024-01-02", "$exists": True}}, ["naive", "date"]),
        ({"t": {"$not": {"$in": ["2024-01-01", "2024-01-02", None]}}}, ["naive"]),
        ({"$or": [{"price": 19.9}, {"owners": {"$contains": str(ID)}}]}, ["aware", "naive"]),
        ({"price": {"$gt": 19.9}}, ["date"]),
        ({"$id": [str(ID), "text"], "$not": {"t": "2024-01-02"}}, [str(ID)]),
    ],
)
def test_json_strings_match_typed_values(where, expected):
    assert list_ids("--where", json.dumps(where)) == expected
    assert run_cli("count", "db", "--where", json.dumps(where)).stdout == f"{len(expected)}\n"


def test_items_prints_pages():
    assert list_ids("--limit", 2, "--after", "aware") == ["naive", "date"]
    assert list_ids("--after", ID) == []
    assert run_cli("items", "db").stdout.splitlines()[-1].split() == [str(ID), "-", "a", "b", "c"]


def test_update_and_delete():
    assert run_cli_json("update", "db", ID, "absent", "--set", '{"n": 1}', code=1) == [
        {"updated": 1, "missing": ["absent"]}
    ]
    assert (
        "Updated 1 item"
        in run_cli("update", "db", "--where", '{"price": 20}', "--set", '{"n": 1}').stdout
    )
    assert run_cli_json("get", "db", ID)[0]["meta"] == {"n": 1}
    [result] = run_cli_json("query", "db", "--like", ID, "--where", '{"n": 1}', "--with-values")
    assert [(hit["id"], hit["value"]) for hit in result["hits"]] == [
        ("date", "a b c"),
        (str(ID), "a b c"),
    ]
    assert run_cli_json("delete", "db", "--where", '{"n": 1}')[0]["deleted"] == 2
    assert list_ids() == ["aware", "naive", "text"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["delete", "db"],
        ["delete", "db", "--where", "{}"],
        ["delete", "db", "--where", "null"],
        ["delete", "db", "text", "--where", '{"n": 1}'],
        ["update", "db", "text", "--set", "[1]"],
        ["count", "db", "--where", '{"$or": 1}'],
    ],
)
def test_usage_errors_write_nothing(arguments):
    run_cli(*arguments, code=2)
    assert run_cli_json("count", "db") == [{"count": 5}]
