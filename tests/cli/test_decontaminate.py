"""`lshdb decontaminate`."""

import gzip
from pathlib import Path

import pytest

from tests.support.cli import (
    make_text,
    read_jsonl,
    run_cli,
    run_cli_json,
    use_empty_directory,  # noqa: F401
    write_jsonl,
)

QUESTIONS = [make_text(-seed, 40) for seed in range(1001, 1004)]
EDITED_QUESTION = " ".join(["<script>", *QUESTIONS[1].split()[1:]])


@pytest.fixture
def records():
    write_jsonl("first.jsonl", [{"question": text, "answer": "4"} for text in QUESTIONS[:2]])
    Path("second.csv").write_text(f"id,text\nq7,{QUESTIONS[2]}\n")
    passages = {3: QUESTIONS[2].upper(), 8500: EDITED_QUESTION}
    records = [
        {"id": f"d{n}", "text": f"{make_text(n, 3)} {passages.get(n, '')} {make_text(n + 1, 3)}"}
        for n in range(8600)
    ]
    records[1]["text"] = None
    return records


def test_records_with_items_are_removed_and_named(records):
    write_jsonl("corpus.jsonl", records)
    outputs = "-o", "clean.jsonl", "--removed", "removed.jsonl", "--report", "report.html"
    [summary] = run_cli_json(
        "decontaminate", "corpus.jsonl", "--benchmark", "first.jsonl", "second.csv", *outputs
    )
    assert read_jsonl("clean.jsonl") == [r for r in records if r["id"] not in ("d3", "d8500")]
    assert read_jsonl("removed.jsonl") == [
        {"dropped": "d3", "benchmark": "second.csv", "item": "q7", "score": 1.0},
        {"dropped": "d8500", "benchmark": "first.jsonl", "item": "first.jsonl:2", "score": 0.975},
    ]
    assert (summary["removed"], summary["items"], summary["items_found"]) == (2, 3, 2)
    page = Path("report.html").read_text()
    assert page.index("record d8500") < page.index("record d3")
    assert "script" in page and "<script" not in page


def test_directory_of_shards_is_mirrored(records):
    Path("corpus").mkdir()
    shard = Path(write_jsonl("shard", records[:5])).read_bytes()
    Path("corpus/a.jsonl.gz").write_bytes(gzip.compress(shard))
    write_jsonl("corpus/b.jsonl", records[5:9])
    run_cli("decontaminate", "corpus", "--benchmark=first.jsonl", "second.csv", "-o", "clean/")
    assert gzip.decompress(Path("clean/a.jsonl.gz").read_bytes()).count(b"\n") == 4
    assert read_jsonl("clean/b.jsonl") == records[5:9]


def test_without_outputs_the_items_are_listed(records):
    result = run_cli(
        "decontaminate", "-", "--benchmark", "second.csv", input=f"a {QUESTIONS[2]}\nb\n"
    )
    assert "q7" in result.stdout and "Found 1 of 2 records" in result.stderr


def test_unusable_input_writes_nothing(records):
    write_jsonl("corpus.jsonl", records[:5])
    write_jsonl("other.jsonl", [{"stem": QUESTIONS[2], "key": "A"}])
    Path("empty.jsonl").touch()
    arguments = "decontaminate", "corpus.jsonl", "-o", "clean.jsonl", "--benchmark"
    assert "--benchmark-field" in run_cli(*arguments, "other.jsonl", code=2).stderr
    assert "no item" in run_cli(*arguments, "first.jsonl", "empty.jsonl", code=2).stderr
    assert (
        "also an input"
        in run_cli(*arguments, "first.jsonl", "--removed", "first.jsonl", code=2).stderr
    )
    assert not Path("clean.jsonl").exists()
    assert run_cli_json(*arguments, "other.jsonl", "--benchmark-field", "stem")[0]["removed"] == 1


def test_benchmark_error_says_that_input_options_do_not_apply():
    Path("items.csv").write_text("text\ncafé au lait\n", "cp1252")
    arguments = "decontaminate", "-", "--benchmark", "items.csv", "--encoding", "cp1252"
    assert "apply only to CORPUS" in run_cli(*arguments, input="a\n", code=2).stderr
