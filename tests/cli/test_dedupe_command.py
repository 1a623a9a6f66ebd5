import csv
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lshdb
from lshdb.cli.commands import dedupe
from lshdb.cli.dedupe_job import local, run_tags
from lshdb.formats import text_files
from tests.cli.oracle import keep_first
from tests.support.cli import (
    compute_text_jaccard,
    make_corpus,
    make_text,
    read_jsonl,
    run_cli,
    run_cli_json,
    start_cli,
    use_empty_directory,  # noqa: F401
    write_jsonl,
)
from tests.support.datasets import write_file

CORPUS = make_corpus()
EXACT = ("--recall", 1)


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(text_files, "BATCH_BYTES", 10_000)
    monkeypatch.setattr(local, "BATCHES_PER_CALL", 2)


def read_stored_ids(path):
    with lshdb.open(path) as db:
        return list(db["main"])


@pytest.mark.parametrize("threshold", [0.8, 0.9])
def test_kept_records_match_brute_force(threshold):
    write_jsonl("a.jsonl", CORPUS[:50])
    write_jsonl("b.jsonl", CORPUS[50:])
    options = ("--threshold", threshold, "--removed", "removed.csv", *EXACT)
    [summary] = run_cli_json("dedupe", "a.jsonl", "b.jsonl", "-o", "out", *options)
    kept = keep_first(CORPUS, threshold)
    assert Path("out").read_bytes() == Path(write_jsonl("expected", kept)).read_bytes()
    assert (summary["records"], summary["kept"]) == (len(CORPUS), len(kept))

    rows = list(csv.DictReader(Path("removed.csv").read_text().splitlines()))
    assert [row["dropped"] for row in rows] == [r["id"] for r in CORPUS if r not in kept]
    texts, kept_texts = ({r["id"]: r["text"] for r in records} for records in (CORPUS, kept))
    for row in rows:
        score = compute_text_jaccard(texts[row["dropped"]], kept_texts[row["kept"]])
        assert float(row["score"]) == score >= threshold


def test_largest_groups_are_printed_without_output_options():
    texts = [make_text(size) for size in range(2, 10) for _ in range(size)]
    texts[-1] += " and more"
    Path("a.txt").write_text("\n".join(texts))
    result = run_cli("dedupe", "a.txt")
    rows = [line.split()[:3] for line in result.stdout.splitlines()]
    first = make_text(9).split()[0]
    assert (rows[1], rows[5:7]) == (
        ["kept", "a.txt:36", first],
        [[f"{58 / 60:.4f}", "a.txt:44", first], ["and", "4", "more"]],
    )
    assert [row[1] for row in rows if row[:1] == ["kept"]] == [
        f"a.txt:{line}" for line in (36, 28, 21, 15, 10, 6)
    ]
    assert "the 6 largest of 8 groups" in result.stdout
    assert "Found 36 duplicates among 44 lines" in result.stderr
    assert os.listdir() == ["a.txt"]


def test_keep_longest_writes_in_input_order():
    run_cli("dedupe", write_jsonl("a.jsonl", CORPUS), "-o", "out", "--keep", "longest", *EXACT)
    kept = keep_first(sorted(CORPUS, key=lambda record: -len(record["text"])))
    assert (
        read_jsonl("out") == [record for record in CORPUS if record in kept] != keep_first(CORPUS)
    )


def test_duplicates_do_not_chain_and_ids_may_repeat():
    sets = [{"id": 1, "tokens": list(range(start, start + 90))} for start in (0, 10, 20)]
    run_cli("dedupe", write_jsonl("a.jsonl", sets), "-o", "out", *EXACT)
    assert read_jsonl("out") == [sets[0], sets[2]]


@pytest.mark.parametrize(
    ("content", "kept"),
    [("A\nA\na\nB", "A\nB"), ("", ""), ("id;text\r\n1;A\r\n2;A\r\n", "id;text\r\n1;A\r\n")],
)
def test_standard_input_to_standard_output(content, kept):
    assert run_cli("dedupe", "-", "-o", "-", input=content).stdout_bytes == kept.encode()


@pytest.mark.parametrize(
    ("kind", "threshold"), [("cosine", 0.999), ("euclidean", 20), ("hamming", 2)]
)
def test_dedupe_of_vectors_and_bit_codes(kind, threshold):
    rows = np.random.default_rng(1).integers(256, size=(40, 16), dtype=np.uint8)
    copies = rows[:10].copy()
    copies[:, 0] ^= 1
    np.save("a.npy", np.concatenate([rows, copies]))
    assert (
        "--threshold" in run_cli("dedupe", "a.npy", "-o", "out.npy", "--kind", kind, code=2).stderr
    )
    options = ("--kind", kind, "--threshold", threshold, "--report", "report.html", *EXACT)
    run_cli("dedupe", "a.npy", "-o", "out.npy", "--db", "db", *options)
    assert np.array_equal(np.load("out.npy"), rows)
    assert len(read_stored_ids("db")) == 40


def test_document_directory_is_copied_without_duplicates():
    Path("in/sub").mkdir(parents=True)
    for name, text in {
        "a": make_text(1),
        "sub/b": make_text(1) + " x",
        "sub/c": make_text(2),
    }.items():
        Path("in", name).write_text(text)
    run_cli("dedupe", "in", "-o", "out", "--removed", "removed")
    assert sorted(path.as_posix() for path in Path("out").rglob("?")) == ["out/a", "out/sub/c"]
    assert read_jsonl("removed") == [{"dropped": "in/sub/b", "kept": "in/a", "score": 58 / 59}]
    assert "new directory" in run_cli("dedupe", "in", "-o", "out", code=2).stderr
    assert "is inside in" in run_cli("dedupe", "in", "-o", "in/out", code=2).stderr


def test_against_names_the_stored_item_and_only_reads():
    run_cli("add", "db", write_jsonl("old.jsonl", CORPUS[:40]))
    before = Path("db/data.mdb").read_bytes()
    new = write_jsonl("new.jsonl", CORPUS[40:])
    outputs = "-o", "out", "--removed", "removed", "--report", "report.html"
    run_cli("dedupe", new, "--against", "db", *outputs, *EXACT)
    assert read_jsonl("out") == keep_first(CORPUS[40:], stored=CORPUS[:40])
    texts = {record["id"]: record["text"] for record in CORPUS}
    for removal in read_jsonl("removed"):
        assert removal["score"] == compute_text_jaccard(
            texts[removal["dropped"]], texts[removal["kept"]]
        )
    assert Path("db/data.mdb").read_bytes() == before
    assert "no database" in run_cli("dedupe", new, "--against", "typo", "-o", "out", code=2).stderr


def test_db_persists_across_runs_and_rerun_is_idempotent():
    monday, tuesday = CORPUS[:60], CORPUS[50:]
    run_cli("dedupe", write_jsonl("day.jsonl", monday), "-o", "out", "--db", "db", *EXACT)
    write_jsonl("day.jsonl", tuesday)
    for _ in range(2):
        run_cli("dedupe", "day.jsonl", "-o", "out", "--db", "db")
        assert read_jsonl("out") == keep_first(tuesday, stored=keep_first(monday))
        assert read_stored_ids("db") == [record["id"] for record in keep_first(CORPUS)]
    run_cli("dedupe", "day.jsonl", "-o", "delivered-again", "--db", "db")
    assert read_jsonl("delivered-again") == []


@pytest.mark.parametrize("change", ["add_file", "append", "rename"])
def test_db_rerun_with_more_input_keeps_earlier_result(change):
    options = ("-o", "out", "--db", "db", *EXACT)
    run_cli("dedupe", write_jsonl("a.jsonl", CORPUS[:60]), *options)
    if change == "append":
        inputs = [write_jsonl("a.jsonl", CORPUS)]
    else:
        first_name = "a.jsonl" if change == "add_file" else "renamed.jsonl"
        inputs = [write_jsonl(first_name, CORPUS[:60]), write_jsonl("b.jsonl", CORPUS[60:])]
    run_cli("dedupe", *inputs, *options)
    assert read_jsonl("out") == keep_first(CORPUS)
    assert read_stored_ids("db") == [record["id"] for record in keep_first(CORPUS)]


@pytest.mark.parametrize("option", [("--keep", "longest"), ("--against", "other")])
def test_db_rerun_with_other_options_stores_new_result(option):
    run_cli("add", "other", write_jsonl("other.jsonl", CORPUS[:10]))
    command = ("dedupe", write_jsonl("a.jsonl", CORPUS), *EXACT)
    run_cli(*command, "-o", "expected", *option)
    run_cli(*command, "-o", "out", "--db", "db")
    run_cli(*command, "-o", "out", "--db", "db", *option)
    assert read_jsonl("out") == read_jsonl("expected") != keep_first(CORPUS)
    assert read_stored_ids("db") == [record["id"] for record in read_jsonl("expected")]


def test_db_does_not_replace_an_output_whose_run_has_a_format_1_tag():
    command = ("dedupe", write_jsonl("a.jsonl", CORPUS), "-o", "out", "--db", "db", *EXACT)
    run_cli(*command)
    with lshdb.open("db") as db:
        db["main"].update_meta_where({"lshdb_run": {"$exists": True}}, {"lshdb_run": "0f" * 8})
    assert "give another -o" in run_cli(*command, code=2).stderr
    assert read_jsonl("out") == keep_first(CORPUS)
    Path("out").unlink()
    run_cli(*command)
    assert read_jsonl("out") == []


def test_db_with_standard_output_writes_only_new_records():
    options = ("-o", "-", "--db", "db", *EXACT)
    first = run_cli("dedupe", write_jsonl("a.jsonl", CORPUS[:20]), *options).stdout
    second = run_cli("dedupe", "a.jsonl", write_jsonl("b.jsonl", CORPUS[20:]), *options).stdout
    assert first + second == Path(write_jsonl("expected", keep_first(CORPUS))).read_text()


def test_db_requires_an_output():
    command = ("dedupe", write_jsonl("a.jsonl", CORPUS), "--db", "db", *EXACT)
    assert "--against" in run_cli(*command, "--report", "report.html", code=2).stderr
    run_cli(*command, "-o", "out")
    assert read_jsonl("out") == keep_first(CORPUS)


def test_unstorable_metadata_error_suggests_no_meta():
    records = [{"text": "whole", "title": "cut \ud83d"}]
    command = ("dedupe", write_jsonl("a.jsonl", records), "--db", "db", "-o", "out")
    assert "--no-meta" in run_cli(*command, code=2).stderr
    run_cli(*command, "--no-meta")
    assert read_jsonl("out") == records


def test_rerun_is_idempotent_with_hot_bucket():
    near_copies = [{"id": n, "text": f"{make_text(0)} {n}"} for n in range(200)]
    run_cli("add", "db", write_jsonl("old.jsonl", near_copies[:100]))
    new = [*near_copies[100:], {"id": "new", "text": make_text(1)}]
    for _ in range(2):
        run_cli(
            "dedupe", write_jsonl("a.jsonl", new), "-o", "out", "--db", "db", "--removed", "removed"
        )
        assert read_jsonl("out") == new[-1:]
        assert {(one["kept"] < 100, one["score"]) for one in read_jsonl("removed")} == {
            (1, 58 / 60)
        }


def test_db_keeps_different_records_that_share_an_id():
    for day in range(2):
        records = [{"id": 1, "text": make_text(2 * day + n)} for n in range(2)]
        run_cli("dedupe", write_jsonl("day.jsonl", records), "-o", "out", "--db", "db")
        assert read_jsonl("out") == records
    assert len(read_stored_ids("db")) == 4


def test_write_failure_leaves_outputs_and_database_unchanged(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    write_jsonl("a.jsonl", CORPUS)
    Path("out").write_text("old")
    command = ("dedupe", "a.jsonl", "-o", "out", "--removed", "removed", "--db", "db", *EXACT)
    with monkeypatch.context() as patch:
        patch.setattr(dedupe, "write_table", raise_disk_full)
        assert "No space left" in run_cli(*command, code=3).stderr
    assert (sorted(os.listdir()), Path("out").read_text()) == (["a.jsonl", "db", "out"], "old")
    run_cli(*command)
    assert read_jsonl("out") == keep_first(CORPUS)


def test_rerun_after_kill_before_commit(tmp_path):
    records = [{"id": n, "text": make_text(n % 600)} for n in range(900)]
    command = ("dedupe", write_jsonl(tmp_path / "a", records), "--db", tmp_path / "db", "-o", "-")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    # The output is larger than a pipe holds, so the process waits in the middle of writing it.
    with start_cli(*command, stdout=subprocess.PIPE, env=environment) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGKILL)
    assert len(run_cli(*command).stdout.splitlines()) == len(read_stored_ids("db")) == 600


@pytest.mark.parametrize(
    "outputs",
    [
        ["-o", "a.jsonl"],
        ["-o", "./link"],
        ["-o", "hard-link"],
        ["-o", "out", "--removed", "a.jsonl"],
        ["-o", "out", "--report", "out"],
        ["-o", "missing/out"],
        ["-o", "db/out", "--db", "db"],
    ],
)
def test_outputs_that_overwrite_inputs_are_rejected(outputs):
    before = Path(write_jsonl("a.jsonl", CORPUS)).read_bytes()
    os.symlink("a.jsonl", "link")
    os.link("a.jsonl", "hard-link")
    run_cli("dedupe", "a.jsonl", *outputs, code=2)
    assert Path("a.jsonl").read_bytes() == before
    assert len(os.listdir()) == 3


def test_library_error_has_file_and_line():
    write_jsonl("a.jsonl", [{"tokens": ["a"]}, {"tokens": ["b", None]}])
    assert run_cli("dedupe", "a.jsonl", "-o", "out", code=2).stderr.startswith(
        "Error: a.jsonl, line 2"
    )
    assert os.listdir() == ["a.jsonl"]


def test_tags_of_files_with_one_name_are_recognized_with_linear_reads(monkeypatch):
    def write_shards(seed):
        return [write_file(f"day={n}/part.txt", make_text(seed + n)) for n in range(40)]

    paths = write_shards(0)
    tags = list(map(run_tags.RunTags(paths, Path("out")).get_tag, paths))
    write_shards(100)
    write_file(paths[7], f"{make_text(7)}\nappended")
    rerun_tags, digest_file, calls = run_tags.RunTags(paths, Path("out")), run_tags._digest_file, []
    monkeypatch.setattr(run_tags, "_digest_file", lambda *a: calls.append(a) or digest_file(*a))
    assert [tag for tag in tags if rerun_tags.is_own({"lshdb_run": tag})] == [tags[7]]
    assert len(calls) <= 3 * len(paths)
