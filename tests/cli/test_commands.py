import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest

import lshdb
from lshdb.cli.main import COMMANDS, cli
from tests.support.cli import (
    ROOT,
    compute_text_jaccard,
    make_corpus,
    make_text,
    run_cli,
    run_cli_json,
    start_cli,
    use_empty_directory,  # noqa: F401
    write_jsonl,
)

CORPUS = make_corpus()
CONTROL_SEQUENCES = "\x1b]0;title\x07\x1b[2J\x9b31m\rover\u202ewritten"


@pytest.fixture
def db(tmp_path):
    records = [record | {"n": n} for n, record in enumerate(CORPUS)]
    run_cli("add", tmp_path / "db", write_jsonl(tmp_path / "a.jsonl", records))
    return tmp_path / "db"


def read_index(path):
    with lshdb.open(path) as db:
        [name] = db
        items = [(id, np.array(value).tolist(), meta) for id, value, meta in db[name].items()]
        return name, db[name].spec, items


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_docs(command):
    assert f"Usage: cli {command}" in run_cli(command, "--help").stdout
    result = cli.get_command(None, command)
    assert result.help and not result.get_short_help_str(68).endswith("...")
    assert [p.name for p in result.params if isinstance(p, click.Option) and not p.help] == []
    assert f"`lshdb {command}" in (ROOT / "docs/cli.md").read_text()


def test_commands_in_the_manual_use_options_that_exist():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    manual = "\n".join(page.read_text("utf-8") for page in pages)
    examples = re.findall(rf"\blshdb ({'|'.join(COMMANDS)}) ([^`|#\n]*)", manual)
    assert examples
    for command, rest in examples:
        known = {name for option in cli.get_command(None, command).params for name in option.opts}
        assert set(re.findall(r" (--[a-z][a-z-]*)", f" {rest}")) <= known | {"--help"}, rest


def test_query_gives_exact_scores_with_metadata(db):
    text = CORPUS[0]["text"]
    scores = {record["id"]: compute_text_jaccard(text, record["text"]) for record in CORPUS}
    [result] = run_cli_json("query", db, text, "--threshold", 0.5, "--recall", 1)
    assert {hit["id"]: hit["score"] for hit in result["hits"]} == {
        id: score for id, score in scores.items() if score >= 0.5
    }
    assert result["hits"][0] == {"id": "d0", "score": 1, "meta": {"n": 0}}
    assert run_cli_json("query", db, "-", "-k", 1, input=text)[0]["hits"] == result["hits"][:1]
    filtered = run_cli_json("query", db, "--like", "d0", "--threshold", 0.5, "--where", '{"n": 0}')
    assert filtered[0]["hits"] == result["hits"][:1]
    table = run_cli("query", db, text, "--explain").stdout
    assert table.splitlines()[1].startswith("1.0000  d0")
    assert "candidates" in table


def test_query_takes_a_file_of_queries(db):
    write_jsonl("q.jsonl", [{"id": 1, "text": CORPUS[5]["text"]}, {"id": 2, "text": "other"}])
    result = run_cli_json("query", db, "--file", "q.jsonl", "-k", 1)
    assert [(r["query"], [hit["id"] for hit in r["hits"]]) for r in result] == [
        (1, ["d5"]),
        (2, []),
    ]


def test_containment_finds_the_texts_that_contain_a_passage():
    run_cli("add", "db", write_jsonl("a.jsonl", CORPUS), "--containment")
    passage = " ".join(CORPUS[0]["text"].split()[:12])
    assert run_cli_json("query", "db", passage)[0]["hits"] == []
    [result] = run_cli_json("query", "db", passage, "--measure", "containment", "--recall", 1)
    assert {hit["id"]: hit["score"] for hit in result["hits"]} == {
        record["id"]: 1 for record in CORPUS if passage in record["text"]
    }


def test_buckets_lists_the_largest_bucket_and_its_items():
    texts = [make_text(1), make_text(2), make_text(1), make_text(1)]
    run_cli(
        "add", "db", write_jsonl("a.jsonl", [{"id": n, "text": t} for n, t in enumerate(texts)])
    )
    [result] = run_cli_json("buckets", "db", "--top", 1, "--samples", 2)
    [largest], tables = result["hottest"], result["tables"]
    assert {size: n for size, n in result["sizes"].items() if n} == {"1": tables, "3-4": tables}
    assert (largest["size"], largest["ids"]) == (3, [0, 2])
    fields = run_cli("buckets", "db", "--top", 1).stdout.splitlines()[-3].split()
    assert run_cli_json("buckets", "db", "--show", *fields[:2])[0]["ids"] == [0, 2, 3]


def test_missing_extra_prints_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "lshdb.formats.columnar", raising=False)
    monkeypatch.delitem(sys.modules, "lshdb.formats.pyarrow_support", raising=False)
    Path("a.parquet").touch()
    command = run_cli("add", "db", "a.parquet", code=2).stderr.partition("install it with: ")[2]
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", "pyarrow"]


def test_pairs_match_brute_force(db):
    scored = (
        (a["id"], b["id"], compute_text_jaccard(a["text"], b["text"]))
        for a, b in itertools.combinations(CORPUS, 2)
    )
    expected = sorted(pair for pair in scored if pair[2] >= 0.8)
    assert (
        sorted(tuple(pair.values()) for pair in run_cli_json("pairs", db, "--recall", 1))
        == expected
    )
    top = [pair["score"] for pair in run_cli_json("pairs", db, "--top", 3)]
    assert top == sorted((score for _, _, score in expected), reverse=True)[:3]


def test_invalid_record_is_located_and_nothing_is_written(db):
    before = read_index(db)
    new = [{"id": n, "text": make_text(n)} for n in range(400)]
    for last, message in [
        ({"id": "x", "text": 5}, "b.jsonl, line 401: in the field 'text'"),
        ({"id": "d7", "text": "x"}, "b.jsonl, line 401: the id 'd7' is already stored"),
        ({"id": 3, "text": "x"}, "b.jsonl, line 4 and b.jsonl, line 401: the id 3"),
        ({"id": "x", "text": "x", "n": 2**70}, "b.jsonl, line 401: item 'x': an integer"),
    ]:
        assert message in run_cli("add", db, write_jsonl("b.jsonl", [*new, last]), code=2).stderr
        assert read_index(db) == before


def test_replace_and_step(db):
    write_jsonl("b.jsonl", [{"id": "x", "text": "y"}, {"id": "d1", "text": "new"}])
    assert "b.jsonl, line 2" in run_cli("add", db, "b.jsonl", "--step", 1, code=2).stderr
    assert run_cli_json("get", db, "d1")[0]["text"] == CORPUS[1]["text"]
    assert run_cli_json("add", db, "b.jsonl", "--replace")[0]["replaced"] == 2
    assert run_cli_json("get", db, "d1") == [{"id": "d1", "text": "new"}]


def test_stepped_load_resumes_after_an_invalid_record():
    records = [{"id": n, "text": make_text(n, 300)} for n in range(1200)]
    write_jsonl("a.jsonl", [*records, {"id": -1, "text": 5}])
    assert "same command resumes" in run_cli("add", "db", "a.jsonl", "--step", 100, code=2).stderr
    stored = len(read_index("db")[2])
    assert stored and stored % 100 == 0
    [result] = run_cli_json("add", "db", write_jsonl("a.jsonl", records), "--step", 100)
    assert (result["skipped"], result["items"]) == (stored, 1200)


def test_get_and_delete_distinguish_str_and_int_ids():
    run_cli(
        "add", "db", "-", input='{"id":7,"text":"a"}\n{"id":"7","text":"b"}\n{"id":8,"text":"c"}'
    )
    assert [item["id"] for item in run_cli_json("get", "db", 7, 8)] == ["7", 8]
    assert run_cli_json("delete", "db", 7, 9, "--int", code=1) == [
        {"deleted": 1, "missing": [9], "items": 2}
    ]
    assert "No item has the id 7" in run_cli("get", "db", 7, "--int", code=1).stderr


def test_vectors_from_npy_are_searched_from_the_command_line():
    vectors = np.random.default_rng(0).normal(size=(50, 4))
    np.save("v.npy", vectors)
    run_cli("add", "db", "v.npy", "--kind", "euclidean")
    [result] = run_cli_json("query", "db", "[0, 1, 0, 1]", "-k", 3, "--recall", 1)
    nearest = np.argsort(np.linalg.norm(vectors - [0, 1, 0, 1], axis=1))[:3]
    assert [hit["id"] for hit in result["hits"]] == [f"v.npy:{row}" for row in nearest]
    assert "--threshold" in run_cli("pairs", "db", code=2).stderr
    vectors[31, 2] = np.nan
    np.save("w.npy", vectors)
    assert "w.npy, row 31: " in run_cli("add", "db", "w.npy", code=2).stderr
    assert "w.npy, row 31: " in run_cli("query", "db", "--file", "w.npy", code=2).stderr


def test_database_inside_the_input_directory_is_skipped():
    Path("a.txt").write_text("one two three")
    Path(os.fsdecode(b"caf\xe9.txt")).write_text("four")
    run_cli("add", "db", ".")
    result = run_cli("add", "db", ".", "--replace")
    assert result.stderr == ""
    assert [id.partition("/")[2] for id, _, _ in read_index("db")[2]] == ["a.txt", "caf\\xe9.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["info", "typo"], "no database at typo"),
        (["delete", "typo", "x"], "no database at typo"),
        (["add", "typo", "missing.jsonl"], "does not exist"),
        (["add", "typo", "empty"], "no records"),
        (["add", "typo", "a.jsonl", "--text-field", "body"], "no field 'body'"),
        (["add", "typo", "a.jsonl", "--encoding", "hex"], "is unknown"),
        (["add", "typo", "a.jsonl", "--threshold", "80"], "between 0 and 1"),
        (["export", "db", "-o", "typo.csv"], "JSON Lines"),
        (["add", "db", "a.jsonl", "--shingle", "char:5"], "has shingle word:3, not char:5"),
        (["add", "a.jsonl", "a.jsonl"], "is a file"),
        (["query", "db"], "give one of"),
        (["query", "db", "x", "--index", "typo"], "typo"),
        (["query", "db", "x", "--threshold", "80"], "between 0 and 1"),
        (["query", "db", "x", "--where", "n=1"], "not JSON"),
        (["export", "db", "-o", "db/data.mdb"], "is inside db"),
    ],
)
def test_usage_error_prints_a_message_and_creates_nothing(db, arguments, message):
    Path("empty").touch()
    assert message in run_cli(*arguments, code=2).stderr
    assert not Path("typo").exists()


def test_several_indexes_require_the_index_option(db):
    run_cli("add", db, "-", "--index", "other", input="a b c")
    assert "--index: 'main', 'other'" in run_cli("query", db, "x", code=2).stderr
    [stats] = run_cli_json("info", db)
    assert {name: index["items"] for name, index in stats["indexes"].items()} == {
        "main": len(CORPUS),
        "other": 1,
    }


def test_stored_text_cannot_control_the_terminal():
    records = [
        {
            "id": f"{n}{CONTROL_SEQUENCES}",
            "text": CONTROL_SEQUENCES,
            CONTROL_SEQUENCES: CONTROL_SEQUENCES,
        }
        for n in range(2)
    ]
    run_cli("add", "db", write_jsonl("a.jsonl", records))
    for arguments, code in [
        (["get", "db", f"0{CONTROL_SEQUENCES}"], 0),
        (["get", "db", f"0{CONTROL_SEQUENCES}", "--json"], 0),
        (["query", "db", CONTROL_SEQUENCES], 0),
        (["pairs", "db"], 0),
        (["buckets", "db"], 0),
        (["export", "db"], 0),
        (["add", "db", "a.jsonl"], 2),
    ]:
        result = run_cli(*arguments, code=code)
        output = result.stdout + result.stderr
        assert "title" in output
        assert output.replace("\n", "").isprintable()


def test_lock_timeout_exits_with_4(db):
    with lshdb.open(db) as locked_db, locked_db.transaction():
        assert start_cli("delete", db, "d0", "--timeout", 0, stderr=subprocess.DEVNULL).wait() == 4


def test_broken_pipe_exits_with_141_silently(db):
    with start_cli("export", db, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_info_and_help_load_no_numba(db):
    script = f"""
import sys
from lshdb.cli.main import cli
cli(["--help"], standalone_mode=False)
cli(["info", {str(db)!r}, "--json"], standalone_mode=False)
assert not {{"numba", "pyarrow", "tqdm", "jinja2"}} & set(sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)
    assert json.loads(output.splitlines()[-1])["indexes"]["main"]["items"] == len(CORPUS)


@pytest.mark.parametrize("arguments", [["--help"], ["info", "x.lsh"]])
def test_sigint_during_command_import_exits_with_130(arguments):
    program = """
import importlib, signal, sys
from lshdb.cli import main
def import_interrupted(name):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise ImportError(name) from None
signal.signal(signal.SIGINT, signal.default_int_handler)
importlib.import_module = import_interrupted
main()
"""
    process = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert (process.returncode, "Traceback" in process.stderr) == (130, False)


def test_query_on_standard_input_ignores_a_byte_order_mark():
    run_cli("add", "db", write_jsonl("a.jsonl", [{"id": 1, "tokens": ["a", "b"]}]))
    [result] = run_cli_json("query", "db", "-", input="\ufeffa b")
    assert [hit["score"] for hit in result["hits"]] == [1]
