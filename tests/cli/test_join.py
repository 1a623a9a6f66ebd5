"""`lshdb join`."""

import csv
import gzip
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import lshdb
from tests.matching.oracle import generate_names
from tests.support.cli import (
    read_jsonl,
    run_cli,
    run_cli_json,
    use_empty_directory,  # noqa: F401
    write_jsonl,
)

COLUMN_OPTIONS = "--left-on", "name,city", "--right-on", "firm", "--right-on", "town"


@pytest.fixture
def inputs():
    Path("left.csv").write_text(
        "id,name,city\na,Acme Tools,Berlin\nb,,\nc,Globex,Paris\nd,<script>Initech,Rome\n"
    )
    right = [
        {"id": "x", "firm": "Globex SA", "town": "Paris"},
        {"id": "y", "firm": None, "town": None},
        {"id": "z", "firm": "ACME tools", "town": "Berlin", "note": "=1+1"},
        {"id": "w", "firm": "Initech", "town": "Oslo"},
    ]
    return "left.csv", write_jsonl("right.jsonl", right)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, ()),
        ({"one_to_one": False}, ("--no-one-to-one",)),
        ({"k": 3, "threshold": 0.3}, ("-k", 3, "--threshold", 0.3)),
        ({"k": None}, ("-k", 0)),
    ],
)
def test_output_equals_the_library_result(options, arguments):
    left, right = generate_names(60, 0), generate_names(50, 1)
    for name, texts in ("left.jsonl", left), ("right.jsonl", right):
        write_jsonl(name, [{"row": row, "name": text} for row, text in enumerate(texts)])
    outputs = "-o", "out.jsonl", "--report", "report.html"
    [summary] = run_cli_json(
        "join", "left.jsonl", "right.jsonl", "--on", "name", *outputs, *arguments
    )
    expected = list(lshdb.join(left, right, **options))
    assert [(r["row"], r["row_right"], r["score"]) for r in read_jsonl("out.jsonl")] == expected
    assert summary["matches"] == len(expected) > 20


def test_left_join_in_each_format(inputs):
    arguments = "join", *inputs, *COLUMN_OPTIONS, "--threshold", 0.6, "--how", "left", "-o"
    records = list(map(json.loads, run_cli(*arguments, "-").stdout.splitlines()))
    assert list(records[0]) == ["id", "name", "city", "id_right", "firm", "town", "note", "score"]
    assert [(r["id"], r["id_right"]) for r in records] == [
        ("a", "z"),
        ("b", None),
        ("c", "x"),
        ("d", None),
    ]
    run_cli(*arguments, "out.parquet")
    assert pq.read_table("out.parquet").to_pylist() == records
    run_cli(*arguments, "out.csv.gz")
    with gzip.open("out.csv.gz", "rt", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id_right"] for row in rows] == ["z", "", "x", ""]
    assert rows[0]["note"] == "'=1+1"


def test_standard_input_and_preview(inputs):
    line = '{"name": "globex", "city": "paris"}\n'
    result = run_cli("join", "-", inputs[1], *COLUMN_OPTIONS, "--format", "jsonl", input=line)
    assert "Globex SA Paris" in result.stdout and "Matched 1 of 1 row" in result.stderr


def test_report_shows_both_sides_of_the_threshold(inputs):
    arguments = "join", *inputs, *COLUMN_OPTIONS, "--threshold"
    lines = run_cli(*arguments, 0.1, "-o", "-").stdout.splitlines()
    threshold = min(json.loads(line)["score"] for line in lines) + 0.05
    page = run_cli(*arguments, threshold, "--report", "-").stdout
    matches, near_misses = page.split("Just below the threshold")
    assert "Globex" in matches and "Initech" not in matches and "Initech" in near_misses
    assert "<script" not in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--on", "name"), "give --on one of these: 'id', 'firm', 'town'"),
        ((*COLUMN_OPTIONS, "-k", 2, "--one-to-one"), "needs -k 1"),
        ((*COLUMN_OPTIONS, "--report", "left.csv"), "also an input"),
    ],
)
def test_invalid_options_write_nothing(inputs, arguments, message):
    assert message in run_cli("join", *inputs, "-o", "out.csv", *arguments, code=2).stderr
    assert not Path("out.csv").exists()


def test_csv_cells_are_copied_to_csv_unchanged():
    Path("left.csv").write_text("text;section;price\nAcme;1.10;-19,90\nGlobex;1.1;n/a\n")
    run_cli("join", "left.csv", write_jsonl("right.jsonl", ["Acme", "Globex"]), "-o", "out.csv")
    rows = list(csv.reader(Path("out.csv").read_text().splitlines()))
    assert [row[:3] for row in rows[1:]] == [["Acme", "1.10", "-19,90"], ["Globex", "1.1", "n/a"]]


def test_ids_of_any_type_and_empty_objects_are_written_to_parquet():
    path = write_jsonl("a.jsonl", [{"id": 1.5, "text": "Acme", "extra": [{"tags": {}}]}])
    run_cli("join", path, path, "-o", "out.parquet")
    [record] = pq.read_table("out.parquet").to_pylist()
    assert (record["id"], json.loads(record["extra"])) == (1.5, [{"tags": {}}])


@pytest.mark.parametrize("content", ["", "id,text\n", "id,text\n1,\n"])
def test_input_without_any_text_is_an_error(content):
    Path("left.csv").write_text(content)
    arguments = write_jsonl("right.jsonl", ["Acme"]), "-o", "out.csv"
    assert "left.csv has no text" in run_cli("join", "left.csv", *arguments, code=2).stderr
    assert not Path("out.csv").exists()
    run_cli("join", "-", *arguments, input="")
