"""Data sets as they are distributed, through `dedupe`, `add`, `query --file` and Dask."""

import bz2
import datetime
import decimal
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import uuid
from compression import zstd
from pathlib import Path

import dask.bag
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import lshdb.dask
from tests.support.cli import (
    ROOT,
    read_jsonl,
    run_cli,
    run_cli_json,
    use_empty_directory,  # noqa: F401
)
from tests.support.datasets import (
    KEPT_RECORDS,
    KEPT_ROWS,
    RECORDS,
    TABLE,
    TEXTS,
    encode_jsonl,
    read_records,
    write_file,
)

LINES = [encode_jsonl(RECORDS[:2]), encode_jsonl(RECORDS[2:])]
TABLES = [TABLE[:2], TABLE[2:]]
CARD = {"README.md": "# Notices\n", "LICENSE": "Public domain\n", "manifest.json": '{"rows": 4}'}


def add_column(values, data_type=None, table=TABLE):
    return table.append_column("extra", pa.array(values, data_type))


def encode_ipc(table, new_writer):
    buffer = io.BytesIO()
    with new_writer(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()


def encode_chat(make_message):
    return encode_jsonl({"id": r["id"], "messages": [make_message(r["text"])]} for r in RECORDS)


def make_shards(name_pattern, contents):
    return {name_pattern.format(index): content for index, content in enumerate(contents)}


LARGE_STRINGS = pa.schema({"id": pa.int64(), "text": pa.large_string()})
# Each maps file names to contents, and has the records 1 to 4.
DATASETS = {
    "readme-jsonl": make_shards("train-{}.jsonl", LINES) | CARD | {"load.py": "pass"},
    "readme-parquet": make_shards("data/train-{}.parquet", TABLES) | CARD,
    "gzip": make_shards("{}.json.gz", map(gzip.compress, LINES)),
    "zstd": make_shards("{}.jsonl.zst", map(zstd.compress, LINES)),
    "xz-and-bzip2": {"0.jsonl.xz": lzma.compress(LINES[0]), "1.jsonl.bz2": bz2.compress(LINES[1])},
    "spark": make_shards("part-{}.json", LINES) | {"_SUCCESS": ""},
    "spark-one-record": make_shards("part-0000{}.json", [encode_jsonl([r]) for r in RECORDS]),
    "hive": make_shards("region={}/part-0.parquet", TABLES)
    | {"region=1/_temporary/0/part-9.parquet": TABLE},
    "feather": {"a.arrow": encode_ipc(TABLE, pa.ipc.new_file)},
    "hugging-face": {
        "train/data-00000-of-00001.arrow": encode_ipc(TABLE, pa.ipc.new_stream),
        "train/cache-1f.arrow": encode_ipc(TABLE, pa.ipc.new_stream),
        "train/state.json": "{}",
        "dataset_dict.json": "{}",
    },
    "pandas-index": {
        "a.parquet": pd.DataFrame({"text": TEXTS}, pd.RangeIndex(1, 5, name="id")).to_parquet()
    },
    "far-date": {"a.parquet": add_column([4_000_000] * 4, pa.date32())},
    "string-view": {"a.parquet": add_column(["a"] * 4, pa.string_view())},
    "mixed-strings": make_shards("{}.parquet", [TABLES[0], TABLES[1].cast(LARGE_STRINGS)]),
    "null-column": make_shards(
        "{}.parquet",
        [add_column([value] * 2, None, t) for value, t in zip(("x", None), TABLES, strict=False)],
    ),
    "empty-shard": make_shards("{}.parquet", [pa.table({"other": pa.array([], "int8")}), TABLE]),
    "binary-text": {"a.parquet": TABLE.cast(pa.schema({"id": pa.int64(), "text": pa.binary()}))},
    "integer-map": {"a.parquet": add_column([[(1, "a")]] * 4, pa.map_(pa.int32(), pa.string()))},
    "null-text": {"a.jsonl": encode_jsonl([{"id": 0}, *RECORDS, {"id": 5, "text": None}])},
    "chat": {"a.jsonl": encode_chat(lambda text: {"role": "user", "content": text})},
    "sharegpt": {"a.jsonl": encode_chat(lambda text: {"from": "human", "value": text})},
    "chat-parts": {
        "a.jsonl": encode_chat(lambda text: {"content": [{"type": "text", "text": text}]})
    },
}


def write_dataset(name):
    for path, content in DATASETS[name].items():
        write_file(f"in/{path}", content)
    return "in"


def read_metadata(id=1):
    with lshdb.open("db") as db:
        return db["main"][id].meta


def query_ids(where):
    [result] = run_cli_json("query", "db", TEXTS[0], "--where", json.dumps(where))
    return [hit["id"] for hit in result["hits"]]


@pytest.mark.parametrize("name", DATASETS)
def test_every_command_reads_the_records(name):
    run_cli("dedupe", write_dataset(name), "-o", "out")
    assert [record[:2] for record in read_records("out")] == [
        (record["id"], record["text"]) for record in KEPT_RECORDS
    ]
    assert run_cli_json("add", "db", "in")[0]["added"] == 4
    results = run_cli_json("query", "db", "--file", "in")
    hit_ids = {result["query"]: [hit["id"] for hit in result["hits"]] for result in results}
    assert hit_ids == {1: [1, 3], 2: [2], 3: [1, 3], 4: [4]}
    assert lshdb.dask.duplicates(["in"]).compute(scheduler="sync") == [(3, 1, 1.0)]


@pytest.mark.parametrize("name", ["mixed-strings", "null-column", "empty-shard", "pandas-index"])
def test_parquet_shards_are_concatenated(name):
    run_cli("dedupe", write_dataset(name), "-o", "out.parquet")
    assert pq.read_table("out.parquet", columns=["id", "text"]).to_pylist() == KEPT_RECORDS


def test_partition_values_are_in_metadata_and_in_single_file_output():
    for shard, path in enumerate(["region=a%20b/year=2024", "region=07/year=2025"]):
        write_file(f"parquet/{path}/0.parquet", TABLES[shard])
        write_file(f"jsonl/{path}/0.jsonl", LINES[shard])
    partitions = [{"region": "07", "year": 2025}, {"region": "a b", "year": 2024}]
    expected = [RECORDS[row] | partitions[row < 2] for row in (2, 3, 1)]
    run_cli("dedupe", "parquet", "-o", "out.parquet")
    run_cli("dedupe", "jsonl", "-o", "out.jsonl")
    assert pq.read_table("out.parquet").to_pylist() == read_jsonl("out.jsonl") == expected
    run_cli("add", "db", "parquet")
    assert read_metadata() == partitions[1]


@pytest.mark.parametrize("index", [pd.RangeIndex(1, 5, name="id"), pd.RangeIndex(10, 2, -2)])
def test_pandas_range_index_is_preserved(index):
    frame = pd.DataFrame({"text": TEXTS}, index)
    run_cli("dedupe", write_file("a.parquet", frame.to_parquet()), "-o", "out.parquet")
    assert pd.read_parquet("out.parquet").equals(frame.iloc[KEPT_ROWS])


@pytest.mark.parametrize(
    ("value", "unit"), [(datetime.datetime(9999, 12, 31), "us"), (1_704_207_600_000_000_001, "ns")]
)
def test_int96_timestamps_are_preserved(value, unit):
    table = add_column([value] * 4, pa.timestamp(unit))
    write_file("a.parquet", table, use_deprecated_int96_timestamps=True, store_schema=False)
    run_cli("dedupe", "a.parquet", "-o", "out.parquet")
    assert pq.read_table("out.parquet") == table.take(KEPT_ROWS)


def test_parquet_works_without_pandas(tmp_path):
    table = add_column([1_704_207_600_000_000_001] * 4, pa.timestamp("ns"))
    write_file("a.parquet", table)
    write_file("blocked/pandas.py", "raise ModuleNotFoundError('pandas')")
    script = f"""
import os, sys
from lshdb.cli.main import cli
os.chdir({str(tmp_path)!r})
sys.path.insert(0, "blocked")
cli(["dedupe", "a.parquet", "-o", "out.parquet", "--mark", "copy_of"], standalone_mode=False)
cli(["add", "db", "a.parquet"], standalone_mode=False)
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    assert pq.read_table("out.parquet", columns=table.column_names) == table
    assert read_metadata() == {"extra": datetime.datetime(2024, 1, 2, 15)}


TIMESTAMP = datetime.datetime(2024, 1, 2, 15)


@pytest.mark.parametrize(
    ("value", "data_type", "expected"),
    [
        *((TIMESTAMP, pa.timestamp(unit), TIMESTAMP) for unit in ("ms", "us", "ns")),
        (
            [TIMESTAMP],
            pa.list_(pa.timestamp("ns", "UTC")),
            [TIMESTAMP.replace(tzinfo=datetime.UTC)],
        ),
        (uuid.UUID(int=1), pa.uuid(), uuid.UUID(int=1)),
        (TIMESTAMP.time(), pa.time64("ns"), "15:00:00"),
        (4_000_000, pa.date32(), "12921-08-18"),
        ([(1, TIMESTAMP)], pa.map_(pa.int8(), pa.timestamp("ns")), {"1": TIMESTAMP}),
    ],
)
def test_arrow_types_become_python_types(value, data_type, expected):
    [(_, _, meta), *_] = read_records(write_file("a.parquet", add_column([value] * 4, data_type)))
    assert (meta["extra"], type(meta["extra"])) == (expected, type(expected))


def test_numeric_csv_columns_have_one_type_across_files():
    header = "id;text;year;zip;price;size\n;;;;(EUR);\n"
    write_file("a.csv", f"{header}1;{TEXTS[0]};2024;75001;19,90;1,234\n2;{TEXTS[1]};;75002;5;7\n")
    write_file("b.csv", f"{header}3;{TEXTS[2]};2025;01234;7;8\n")
    run_cli("add", "db", "a.csv", "b.csv")
    assert read_metadata("1") == {"year": 2024, "zip": "75001", "price": 19.9, "size": "1,234"}
    assert read_metadata("2") == {"year": None, "zip": "75002", "price": 5.0, "size": "7"}
    assert query_ids({"year": {"$gt": 2024}}) == query_ids({"zip": "01234"}) == ["3"]
    assert read_records("a.csv", all_strings=True)[0][2]["year"] == "2024"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3", "NA", "n/a", "#DIV/0!"], [3, None, None, None]),
        (["1,250.50", "1,234", "NaN"], [1250.5, 1234, None]),
        (["1.250,50", "1 000,5", "1.234"], [1250.5, 1000.5, 1234]),
        (["1.234", "2"], [1.234, 2]),
        (["NA", "-"], None),
        (["555 123 456"], None),
        (["12345678901234567890"], None),
    ],
)
def test_csv_number_notations(cells, expected):
    path = write_file("a.csv", "text;n\n" + "".join(f"a;{cell}\n" for cell in cells))
    assert [meta["n"] for _, _, meta in read_records(path)] == (expected or cells)


def test_mostly_numeric_string_column_is_reported():
    result = run_cli("add", "db", write_file("a.csv", "text,n,city\na,1,Oslo\nb,about 2,Rome\n"))
    assert (
        result.stderr == "The column 'n' is read as strings, not numbers, because of 'about 2'.\n"
    )


def test_index_remembers_its_fields():
    write_file("a.csv", f"sku,name,zip\nx,{TEXTS[0]},01234\n")
    run_cli("add", "db", "a.csv", "--text-field", "name", "--id-field", "sku")
    write_file("b.csv", f"id,sku,description,name,zip\n1,y,{TEXTS[1]},{TEXTS[0]},75001\n")
    run_cli("export", "db", "-o", "export.jsonl")
    run_cli("add", "copy", "export.jsonl")
    for database in ("db", "copy"):
        [result] = run_cli_json("query", database, "--file", "b.csv")
        assert (result["query"], [hit["id"] for hit in result["hits"]]) == ("y", ["x"])
    assert run_cli_json("dedupe", "b.csv", "--against", "db")[0]["known"] == 1
    run_cli("add", "db", "b.csv")
    assert read_metadata("y") == {"id": 1, "description": TEXTS[1], "zip": "75001"}
    result = run_cli("query", "db", "--file", write_file("c.jsonl", LINES[0]))
    assert "loaded from the field 'name'; this input has 'text'" in result.stderr


def test_where_matches_decimal_and_timestamp_columns():
    prices = pa.array(map(decimal.Decimal, ["19.90", "1", "5.00", "1"]))
    table = add_column([TIMESTAMP.replace(day=day) for day in (1, 2, 3, 4)], pa.timestamp("ns"))
    run_cli("add", "db", write_file("a.parquet", table.append_column("price", prices)))
    assert query_ids({"price": {"$gt": 10}}) == query_ids({"price": 19.9}) == [1]
    assert query_ids({"extra": {"$gt": "2024-01-02T00:00:00"}}) == [3]


def test_piped_csv_has_typed_columns():
    run_cli("add", "db", "-", input="id,text,year\n1,a,2024\n")
    assert read_metadata("1") == {"year": 2024}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_missing_texts_are_kept_and_counted_in_every_format(suffix):
    frame = pd.DataFrame({"id": range(6), "text": [None, "", "a", " ", "", "a"]})
    writers = {
        "jsonl": lambda rows: rows.to_json(orient="records", lines=True),
        "json": lambda rows: rows.to_json(orient="records"),
        "csv": lambda rows: rows.to_csv(index=False),
        "parquet": lambda rows: rows.to_parquet(index=False),
    }
    path = write_file(f"in.{suffix}", writers[suffix](frame))
    assert "Did not compare 4 record(s)" in run_cli("dedupe", path, "-o", f"out.{suffix}").stderr
    output_ids = read_records(f"out.{suffix}", text_field=("id", "text"), id_field="id")
    assert [int(id) for id, _, _ in output_ids] == [0, 1, 2, 3, 4]
    assert run_cli_json("add", "db", path)[0]["added"] == 2


def test_dask_collections_keep_missing_texts_and_follow_paths():
    records = [{"doc": {"body": text}} for text in [None, *TEXTS, ""]]
    kept = lshdb.dask.drop_duplicates(dask.bag.from_sequence(records, 3), text_field="doc.body")
    assert kept.compute(scheduler="sync") == records[:3] + records[4:]


@pytest.mark.parametrize("command", [("dedupe", "in", "-o", "out"), ("add", "db", "in")])
@pytest.mark.parametrize(("name", "content"), [("a.png", b"\0"), ("a.jsonl", '{"text": null}')])
def test_run_that_compares_nothing_is_an_error(command, name, content):
    write_file(f"in/{name}", content)
    assert "no records to compare" in run_cli(*command, code=2).stderr
    assert [path.name for path in Path().iterdir()] == ["in"]


@pytest.mark.parametrize("header", ["name,description,format", ",description,format"])
def test_data_row_is_not_taken_for_the_header(header):
    rows = f"key,{TEXTS[0]},text\nvalue,{TEXTS[1]},text\nindex,{TEXTS[3]},text\n"
    run_cli("dedupe", write_file("a.csv", f"{header}\n{rows}"), "-o", "out.csv")
    assert Path("out.csv").read_text() == f"{header}\n{rows}"
    write_file("a.csv", f"name,note,format\n{rows}")
    assert "the first row has 'name'" in run_cli("dedupe", "a.csv", code=2).stderr


def test_repeated_text_fields_are_compared_together():
    path = write_file("a.csv", "first,last\nMira,Okafor\nTomas,Okafor\nMira,Okafor\n")
    run_cli("dedupe", path, "--text-field", "first", "--text-field", "last", "-o", "out.csv")
    assert Path("out.csv").read_text() == "first,last\nMira,Okafor\nTomas,Okafor\n"


def test_paths_reach_nested_fields():
    records = [{"doc": {"body": r["text"]}, "metadata": {"url": f"u{r['id']}"}} for r in RECORDS]
    options = ("--text-field", "doc.body", "--id-field", "metadata.url")
    for path in (
        write_file("a.jsonl", encode_jsonl(records)),
        write_file("a.parquet", pa.Table.from_pylist(records)),
    ):
        run_cli("dedupe", path, *options, "--removed", "removed")
        assert read_jsonl("removed") == [{"dropped": "u3", "kept": "u1", "score": 1}]
        assert (
            "'doc' are: 'body'" in run_cli("dedupe", path, "--text-field", "doc.x", code=2).stderr
        )


def test_chats_with_different_images_or_tool_calls_differ():
    def make_chat(url, city):
        parts = [{"type": "text", "text": "Describe"}, {"type": "image_url", "image_url": url}]
        call = {"role": "assistant", "content": None, "tool_calls": [{"city": city}]}
        return {"messages": [{"role": "user", "content": parts}, call]}

    chats = [make_chat("a", "Oslo"), make_chat("b", "Oslo"), make_chat("a", "Rome")]
    path = write_file("a.jsonl", encode_jsonl([*chats, chats[0], {"messages": []}]))
    run_cli("dedupe", path, "-o", "out.jsonl")
    assert read_jsonl("out.jsonl") == [*chats, {"messages": []}]


def test_delimiter_option():
    path = write_file("a.csv", "id%title\n1%a, b\n2%a, b\n")
    assert "--delimiter" in run_cli("dedupe", path, code=2).stderr
    run_cli("dedupe", path, "--delimiter", "%", "--text-field", "title", "-o", "out.csv")
    assert Path("out.csv").read_text() == "id%title\n1%a, b\n"


def test_stray_quote_in_tsv_does_not_merge_rows():
    path = write_file("a.tsv", 'id\ttext\n1\t"open\n2\tplain\n3\tsize 5"\n')
    assert "a.tsv, line 2: a quote joins 3 lines" in run_cli("add", "db", path, code=2).stderr
    assert run_cli_json("add", "db", path, "--unquoted")[0]["added"] == 3
    assert run_cli_json("add", "other", path, "--quoted")[0]["added"] == 1


def test_hashes_that_lost_leading_zeros_are_padded():
    path = write_file(
        "a.csv", "id,phash\na,f0e1d2c3b4a596\nb,8ff0e1d2c3b4a596\nc,00f0e1d2c3b4a596\n"
    )
    run_cli("dedupe", path, "--threshold", 2, "--removed", "removed")
    assert read_jsonl("removed") == [{"dropped": "c", "kept": "a", "score": 0}]
    run_cli("add", "db", path)
    write_file("query.csv", "phash\nf0e1d2c3b4a596\n")
    [result] = run_cli_json("query", "db", "--file", "query.csv", "--threshold", 0)
    assert [hit["id"] for hit in result["hits"]] == ["a", "c"]
    write_file("mixed.csv", f"phash\n{'f' * 64}\n{'f' * 16}\n")
    assert "line 3" in run_cli("dedupe", "mixed.csv", "--threshold", 2, code=2).stderr


@pytest.mark.parametrize("row", [0, 1])
def test_empty_vector_is_named(row):
    records = [{"vector": [] if index == row else [1.0, 2.0]} for index in range(2)]
    message = run_cli("add", "db", write_file("a.jsonl", encode_jsonl(records)), code=2).stderr
    assert f"line {row + 1}: in the field 'vector', the vector is empty" in message


def encode_tar():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("records.jsonl"))
    return buffer.getvalue()


def encode_npz():
    np.savez(buffer := io.BytesIO(), np.eye(2))
    return buffer.getvalue()


@pytest.mark.parametrize("argument", ["in", "in/{}"])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar.gz", encode_tar(), "a tar archive; unpack it"),
        ("a.npz", encode_npz(), "a NumPy .npz archive"),
        ("a.orc", b"ORC\n\x0b\n\x03\0\0\0", "an ORC file"),
        ("a.avro", b"Obj\x01\x04\x14avro.codec", "an Avro file"),
        ("a.jsonl.zst", zstd.compress(LINES[0])[:-5], "zstd data is truncated"),
        ("a.jsonl.bz2", bz2.compress(LINES[0])[:30] + b"x" * 99, "bzip2 data is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_format_is_named(name, content, message, argument):
    write_file(f"in/{name}", content)
    assert message in run_cli("dedupe", argument.format(name), "-o", "out", code=2).stderr


def test_directory_of_documents_with_few_shards():
    for index in range(3):
        write_file(f"in/{index}.py", TEXTS[index] * 9)
    write_file("in/fixture.jsonl", LINES[0])
    assert "among 4 files" in run_cli("dedupe", "in").stderr
    write_file("in/fixture.jsonl", LINES[0] * 99)
    assert "--format files" in run_cli("dedupe", "in", code=2).stderr


def test_delta_table_is_rejected():
    write_file("in/_delta_log/0.json", "{}")
    assert "Delta Lake" in run_cli("dedupe", write_dataset("hive"), code=2).stderr
