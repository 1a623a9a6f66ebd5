"""`dedupe`: mirrored directories, compression, --mark and --keep by a field."""

import bz2
import datetime
import gzip
import json
import lzma
import os
import random
import threading
from compression import zstd
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from lshdb.formats import text_files
from lshdb.formats.lines import LineReader
from tests.cli.oracle import keep_first
from tests.support.cli import (
    make_corpus,
    read_jsonl,
    run_cli,
    use_empty_directory,  # noqa: F401
)
from tests.support.datasets import (
    KEPT_RECORDS,
    KEPT_ROWS,
    RECORDS,
    TABLE,
    encode_jsonl,
    list_files,
    write_file,
)

CODECS = {".gz": gzip, ".zst": zstd, ".bz2": bz2, ".xz": lzma}
CORPUS = make_corpus()


@pytest.mark.parametrize("suffix", CODECS)
def test_output_is_compressed_by_its_suffix(suffix):
    run_cli("dedupe", write_file("a.jsonl", encode_jsonl(RECORDS)), "-o", f"out.jsonl{suffix}")
    content = Path(f"out.jsonl{suffix}").read_bytes()
    assert CODECS[suffix].decompress(content) == encode_jsonl(KEPT_RECORDS)


def test_mirror_has_the_same_names_formats_and_compression(monkeypatch):
    monkeypatch.setattr(text_files, "BATCH_BYTES", 300)
    shards = {
        f"day={n}/part.jsonl{suffix}": CORPUS[25 * n :][:25] for n, suffix in enumerate(CODECS)
    }
    for name, records in shards.items():
        write_file(f"in/{name}", CODECS[Path(name).suffix].compress(encode_jsonl(records)))
    write_file("in/day=8/part.parquet", pa.Table.from_pylist(CORPUS[100:]), compression="zstd")
    write_file("in/day=9/all-dropped.jsonl", encode_jsonl(CORPUS[:1]))
    write_file("in/LICENSE", "Public domain")
    mirrored_files = list_files("in")
    write_file("in/SHA256SUMS", "checksums of the input")
    write_file("in/_metadata", "row counts of the input")
    assert "SHA256SUMS" in run_cli("dedupe", "in", "-o", "out/", "--recall", 1).stderr

    kept = keep_first(CORPUS)
    assert list_files("out") == mirrored_files
    for name, records in shards.items():
        content = CODECS[Path(name).suffix].decompress(Path("out", name).read_bytes())
        assert content == encode_jsonl(record for record in records if record in kept)
    file = pq.ParquetFile("out/day=8/part.parquet")
    assert file.read().to_pylist() == [record for record in CORPUS[100:] if record in kept]
    assert file.metadata.row_group(0).column(0).compression == "ZSTD"
    assert Path("out/day=9/all-dropped.jsonl").read_bytes() == b""


def test_trailing_slash_mirrors_file_arguments():
    paths = [write_file(f"{n}.jsonl", encode_jsonl(RECORDS[n : n + 2])) for n in (0, 2)]
    run_cli("dedupe", *paths, "-o", "out/")
    assert [read_jsonl(f"out/{path}") for path in paths] == [RECORDS[:2], RECORDS[3:]]
    assert "new directory" in run_cli("dedupe", *paths, "-o", "out/", code=2).stderr


@pytest.mark.parametrize("codec", ["zstd", "lz4", "uncompressed"])
def test_feather_keeps_its_schema_and_compression(codec):
    table = TABLE.append_column("label", pa.array(list("abab")).dictionary_encode())
    pyarrow.feather.write_feather(table, "a.feather", codec, chunksize=2)
    run_cli("dedupe", "a.feather", "-o", "out.feather")
    result = pyarrow.feather.read_table("out.feather")
    assert (result.schema, result.to_pylist()) == (table.schema, table.take(KEPT_ROWS).to_pylist())
    content = Path("out.feather").read_bytes()
    frames = (b"\x28\xb5\x2f\xfd" in content, b"\x04\x22\x4d\x18" in content)
    assert frames == (codec == "zstd", codec == "lz4")


@pytest.mark.parametrize("stage", ["read", "write"])
def test_failed_mirror_leaves_no_output_and_no_threads(stage, monkeypatch):
    def write_unless_last(cls, selections, *arguments):
        if selections[0].reader.name.endswith("3.jsonl"):
            raise OSError(28, "No space left on device")
        write_records(selections, *arguments)

    write_records = LineReader.write_records
    monkeypatch.setattr(LineReader, "write_records", classmethod(write_unless_last))
    monkeypatch.setattr(text_files, "BATCH_BYTES", 100)
    for index in range(4):
        bad_line = b"{" * (stage == "read" and index == 1)
        write_file(f"in/{index}.jsonl", encode_jsonl(CORPUS[:1]) + bad_line + encode_jsonl(CORPUS))
    threads = set(threading.enumerate())
    run_cli("dedupe", "in", "-o", "out/", code=2 if stage == "read" else 3)
    assert os.listdir() == ["in"]
    assert not [one for one in set(threading.enumerate()) - threads if "_produce" in one.name]


MARKED_RECORDS = [record | {"copy_of": 1 if record["id"] == 3 else None} for record in RECORDS]


def test_mark_adds_the_id_of_the_original():
    null_record = {"id": 0, "text": None}
    write_file("in/0.jsonl", encode_jsonl([null_record, *RECORDS[:2]]))
    write_file("in/1.json.gz", gzip.compress(json.dumps(RECORDS[2:], indent=1).encode()))
    write_file("in/2.parquet", TABLE[1:2])
    run_cli("dedupe", "in", "-o", "out/", "--mark", "copy_of")
    assert read_jsonl("out/0.jsonl") == [null_record | {"copy_of": None}, *MARKED_RECORDS[:2]]
    assert json.loads(gzip.decompress(Path("out/1.json.gz").read_bytes())) == MARKED_RECORDS[2:]
    assert pq.read_table("out/2.parquet").to_pylist() == [RECORDS[1] | {"copy_of": 2}]
    message = run_cli("dedupe", "out", "-o", "again/", "--mark", "copy_of", code=2).stderr
    assert "already has a field 'copy_of'" in message


def test_mark_is_declared_in_hugging_face_features():
    write_file("in/data.parquet", TABLE)
    write_file("in/dataset_info.json", '{"features": {"id": {}}}')
    run_cli("dedupe", "in", "-o", "out/", "--mark", "copy_of")
    features = json.loads(Path("out/dataset_info.json").read_text())["features"]
    assert features == {"id": {}, "copy_of": {"dtype": "int64", "_type": "Value"}}


def test_mark_aligns_ragged_csv_rows():
    path = write_file("a.csv", 'Title\r\nid,text,note\r\n"x,1",a\r\n2,a,n,,\r\n3,"b\nc",n')
    run_cli("dedupe", path, "-o", "out.csv", "--mark", "copy_of")
    expected = 'Title\r\nid,text,note,copy_of\r\n"x,1",a,,\r\n2,a,n,"x,1"\r\n3,"b\nc",n,'
    assert Path("out.csv").read_bytes().decode() == expected


def test_mark_needs_records_with_fields():
    path = write_file("a.txt", "a\na\n")
    assert "--removed" in run_cli("dedupe", path, "-o", "out", "--mark", "x", code=2).stderr


@pytest.mark.parametrize("policy", ["max", "min"])
def test_keep_by_field_matches_brute_force(policy):
    rng = random.Random(0)
    records = [record | {"q": {"score": rng.choice([None, 1, 2.5, 10])}} for record in CORPUS]
    sign = -1 if policy == "max" else 1
    kept = keep_first(sorted(records, key=lambda r: sign * (r["q"]["score"] or sign * 99)))
    path = write_file("a.jsonl", encode_jsonl(records))
    run_cli("dedupe", path, "-o", "out", "--keep", f"{policy}:q.score", "--recall", 1)
    assert read_jsonl("out") == [record for record in records if record in kept]


@pytest.mark.parametrize(
    ("low", "high"),
    [
        ("9", "10"),
        (2**60, 2**60 + 1),
        ("2024-01-02T01:00+02:00", "2024-01-02"),
        (datetime.date(1969, 1, 1), datetime.date(2024, 1, 1)),
    ],
)
def test_keep_max_compares_by_value(low, high):
    path = write_file("a.parquet", TABLE.append_column("rank", pa.array([low, None, high, low])))
    run_cli("dedupe", path, "--keep", "max:rank", "--removed", "removed.parquet")
    assert pq.read_table("removed.parquet").to_pylist() == [{"dropped": 1, "kept": 3, "score": 1}]


@pytest.mark.parametrize(
    ("policy", "message"),
    [("max:typo", "no record has a value"), ("max:text", "line 1: --keep needs"), ("best", "max:")],
)
def test_invalid_keep_policy_is_rejected(policy, message):
    path = write_file("a.jsonl", encode_jsonl(RECORDS))
    assert message in run_cli("dedupe", path, "--keep", policy, code=2).stderr


def test_tfidf_scoring_keeps_number_conflicts_unless_allowed():
    addresses = ["12 High Street, Leeds", "14 High Street, Leeds"]
    arguments = ("dedupe", write_file("a.txt", "\n".join(addresses)), "--threshold", 0.5, "-o")
    run_cli(*arguments, "both", "--scoring", "tfidf")
    run_cli(*arguments, "first", "--scoring", "tfidf", "--allow-number-conflicts")
    assert Path("both").read_text().splitlines() == addresses
    assert Path("first").read_text().splitlines() == addresses[:1]
    assert "tfidf" in run_cli(*arguments, "none", "--allow-number-conflicts", code=2).stderr


def test_tfidf_scoring_finds_short_duplicates():
    names = ["Acme Corporation Ltd", "Borealis Mining", "ACME Corporation Limited", "Zenith"]
    path = write_file("a.txt", "\n".join(names))
    options = ("--scoring", "tfidf", "--threshold", 0.5)
    run_cli("dedupe", path, *options, "--keep", "longest", "-o", "out", "--report", "report.html")
    assert Path("out").read_text().splitlines() == names[1:]
    assert "Acme Corporation Ltd" in run_cli("dedupe", path, *options).stdout
    assert "--shingle" in run_cli("dedupe", path, *options, "--shingle", "char:3", code=2).stderr


def test_mirror_rejects_an_input_that_is_given_twice():
    path = write_file("a.jsonl", encode_jsonl(RECORDS))
    result = run_cli("dedupe", path, f"./{path}", "-o", "out/", code=2)
    assert "would both be written to a.jsonl" in result.stderr
    assert os.listdir() == [path]


@pytest.mark.parametrize(
    "cells", [("NA", "0,9", "0,85"), ("999", "1.000", "2,5"), ("n/a", "2024-01-02", "2023-12-31")]
)
def test_keep_max_reads_csv_cells_as_add_does(cells):
    rows = "".join(f"{row};same;{cell}\n" for row, cell in enumerate(cells))
    run_cli("dedupe", write_file("a.csv", f"id;text;rank\n{rows}"), "--keep=max:rank", "-o", "out")
    assert Path("out").read_text().splitlines()[1:] == [f"1;same;{cells[1]}"]


@pytest.mark.parametrize("suffix", ["jsonl", "json"])
def test_mark_does_not_overwrite_a_field_that_first_occurs_late(suffix):
    records = [{"text": "x" * (1 << 20)}] * 2 + [{"text": "b", "copy_of": "original"}]
    content = encode_jsonl(records) if suffix == "jsonl" else json.dumps(records)
    arguments = "dedupe", write_file(f"a.{suffix}", content), "-o", "out", "--mark", "copy_of"
    assert "already has a field 'copy_of'" in run_cli(*arguments, code=2).stderr
    assert os.listdir() == [f"a.{suffix}"]
