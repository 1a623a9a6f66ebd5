import csv
import datetime
import decimal
import gzip
import io
import json
import random
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tqdm import tqdm

from lshdb.cli import input_files
from lshdb.formats import text_files
from lshdb.formats.atomic_output import publish_atomically
from lshdb.formats.base import InputError, ReadOptions
from lshdb.formats.dataset import DatasetReader
from lshdb.formats.escaping import encode_json, escape_control_characters
from lshdb.formats.streams import FileReader
from lshdb.formats.table_writer import write_table
from tests.support.cli import use_empty_directory  # noqa: F401
from tests.support.datasets import copy_records, read_records, write_file

RECORDS = [("a", "café, au lait", {"lang": "fr"}), ("007", 'say "hi"; ok', {"lang": "en"})]
OBJECTS = [{"id": id, "text": text, **meta} for id, text, meta in RECORDS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in OBJECTS)
CSV = 'id,text,lang\na,"café, au lait",fr\n007,"say ""hi""; ok",en\n'
SEMICOLONS = 'id;text;lang\na;café, au lait;fr\n007;"say ""hi""; ok";en\n'
TSV = 'id\ttext\tlang\na\tcafé, au lait\tfr\n007\t"say ""hi""; ok"\ten\n'


FILE_VARIANTS = {
    "plain.jsonl": JSONL,
    "bom-crlf.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n  \n").rstrip(),
    "joined-boms.jsonl": "\ufeff" + JSONL.replace("\n", "\n\ufeff", 1),
    "cr.jsonl": JSONL.replace("\n", "\r"),
    "lines.json": JSONL,
    "no-extension": JSONL,
    "array.json": json.dumps(OBJECTS),
    "indented.jsonl": json.dumps(OBJECTS, indent=2),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in OBJECTS),
    "trailing-comma.json": json.dumps(OBJECTS)[:-1] + ",]",
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "plain.csv": CSV,
    "CAPITALS.CSV": "\ufeff" + CSV.replace("id,text", "ID , Text ").replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Comment,,\nDescription,Exported today,\n,,\n" + CSV + ",,\n\n",
    "spaces.csv": 'id, text, lang\na, "café, au lait", fr\n007, "say ""hi""; ok", en\n',
    "empty-column.csv": CSV.replace("\n", ",\n"),
    "header-again.csv": CSV.replace("fr\n", "fr\nid,text,lang\n"),
    "plain.tsv": TSV,
    "excel.txt": TSV,
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_equal_records(name):
    assert read_records(write_file(name, FILE_VARIANTS[name])) == RECORDS


@pytest.mark.parametrize("block_size", [1, 2, 7, 64])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_records_span_block_boundaries(name, block_size, monkeypatch, tmp_path):
    monkeypatch.setattr(text_files, "BATCH_BYTES", block_size)
    rng = random.Random(block_size)
    texts = [
        "a" + "".join(rng.choices('ab ,"\\\n\ré😀\u2028', k=rng.randrange(80))) for _ in range(30)
    ]
    objects = [{"id": str(n), "text": text} for n, text in enumerate(texts)]

    def encode_records(records):
        if name == "a.jsonl":
            return "".join(json.dumps(r, ensure_ascii=False) + "\r\n" for r in records)
        if name == "a.json":
            return json.dumps(records, indent=1) + "\n"
        table = io.StringIO()
        csv.writer(table).writerows([("id", "text"), *(r.values() for r in records)])
        return table.getvalue()

    write_file(name, encode_records(objects))
    assert read_records(name) == [(str(n), text, None) for n, text in enumerate(texts)]
    out = copy_records([name], [n % 3 for n in range(30)], tmp_path / "out")
    assert out.read_bytes() == encode_records([r for n, r in enumerate(objects) if n % 3]).encode()


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encoding_needs_option_and_is_preserved(encoding, tmp_path):
    write_file("a.csv", CSV.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read_records("a.csv")
    assert read_records("a.csv", encoding=encoding) == RECORDS
    out = copy_records(["a.csv"], [1, 1], tmp_path / "out.csv", encoding=encoding)
    assert out.read_bytes() == CSV.encode(encoding)


INVALID_FILES = {
    "cut.jsonl": (JSONL + '\n{"id": 3, "text": "ab', "line 4: this is not valid JSON"),
    "number.jsonl": (JSONL + '{"text": 5}', "line 3: .* a number, but must be a string"),
    "bare.jsonl": (JSONL + "[1]", "line 3: the record is a list"),
    "id.jsonl": (JSONL + '{"id": 1.5, "text": "a"}', "line 3: the id 1.5"),
    "latin.jsonl": (JSONL.encode() + b'{"text": "\xe9"}', "line 3: this is not utf-8"),
    "deep.jsonl": (JSONL + "[" * 100_000, "line 3: .* nested too deeply"),
    "unnamed.jsonl": ('{"a": "x", "b": "y"}', "line 1: .*'a', 'b'.* --text-field"),
    "two.jsonl": ('{"body": "x", "message": "y"}', "line 1: any of the fields 'body', 'message'"),
    "cut.json": ('[\n{"text": "a"},\n{"text": "b"}', "line 3: .* truncated"),
    "comma.json": ('[\n{"text": "a"}\n{"text": "b"}]', "line 3: .* comma is missing"),
    "inner.json": ('[\n{"text": "a"},\n{"id": 1,\n"text": b}]', "line 4: this is not valid JSON"),
    "wide.csv": ('id,text\n1,"two\nlines"\n2,a,b\n', "line 4: the row has 3 cells"),
    "wrapped.json": ('{"items": [{"text": "a"}]}', "line 1: the records seem to be inside"),
    "columns.json": ('{"id": {"0": 1}, "text": {"0": "a"}}', "line 1: .* column by column"),
    "array.csv": ("id,tags\n1,['a' 'b']\n", "line 2: .* no commas between its strings"),
    "commas.csv": ("id;vector\n1;0,5 1,5\n", "line 2: .* a list of numbers"),
    "quote.csv": ('id,text\n1,a\n2,"open\n3,b\n', "line 3: a quote is unmatched"),
    "headless.csv": ("1,hello\n2,comment\n3,bye\n", "--columns id,text"),
    "twice.csv": ("id,text,text\n1,a,b\n", "two columns have the same name"),
    "book.xlsx": (b"PK\x03\x04....", "save it as CSV"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "truncated or damaged"),
    "not.npy": ("hello", "not a complete .npy file"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_record_error_has_file_and_line(name):
    content, message = INVALID_FILES[name]
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        read_records(write_file(name, content))


def test_oversized_record_is_rejected(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(InputError, match="line 2: the record is longer than 1 MiB"):
        read_records(write_file("a.txt", "short\n" + "x" * (3 << 20)))


def test_field_options_select_fields():
    write_file("a.jsonl", '{"Doc ID": 4.0, "url": "u", "Body": "b", "title": "t", "x": NaN}')
    [(id, text, meta)] = read_records("a.jsonl")
    assert (id, type(id), text, list(meta)) == (4, int, "b", ["url", "title", "x"])
    assert read_records("a.jsonl", text_field="TITLE", id_field="url", with_meta=False) == [
        ("u", "t", None)
    ]
    assert read_records("a.jsonl", id_field="")[0][0] == "a.jsonl:1"
    with pytest.raises(InputError, match="no field 'link'; give --id-field one of"):
        read_records("a.jsonl", id_field="link")
    write_file("b.tsv", '1\t"Hi" she said\n')
    assert read_records("b.tsv", columns=("id", "text"), unquoted=True) == [
        ("1", '"Hi" she said', None)
    ]


def test_plain_lines_have_file_and_line_ids(tmp_path):
    for directory in "ab":
        (tmp_path / directory).mkdir()
        write_file(f"{directory}/x.txt", "[info] first, text\r\n\n second\x0cline")
    assert read_records("a/x.txt") == [
        ("x.txt:1", "[info] first, text", None),
        ("x.txt:3", " second\x0cline", None),
    ]
    assert [id for id, _, _ in read_records("a/x.txt", "b/x.txt")][1:3] == [
        "a/x.txt:3",
        "b/x.txt:1",
    ]
    out = copy_records(["a/x.txt", "b/x.txt"], [0, 1, 1, 0], tmp_path / "out.gz")
    assert gzip.decompress(out.read_bytes()) == b" second\x0cline\n[info] first, text\r\n"


@pytest.mark.parametrize(
    ("line", "requested_kind", "kind", "value", "options"),
    [
        ('{"tokens": ["a", 1]}', None, "set", ["a", 1], {}),
        ('["a", "b"]', None, "set", ["a", "b"], {}),
        ('{"weights": {"a": 2}}', None, "weighted", {"a": 2}, {}),
        ('{"embedding": [1, 0]}', None, "cosine", [1, 0], {"dim": 2}),
        ("[0.5, 1, 2]", None, "cosine", [0.5, 1, 2], {"dim": 3}),
        ('{"text": "t", "vector": "1, 2"}', "euclidean", "euclidean", [1, 2], {"dim": 2}),
        ("id,embedding\n1,[ 0.5 -1. ]", None, "cosine", [0.5, -1], {"dim": 2}),
        ('id,Tags\n1,"a, b;c d|e"', None, "set", list("abcde"), {}),
        ("id,tags\n1,\"['a b', 'c']\"", None, "set", ["a b", "c"], {}),
        ("id,tags\n1,{'a'}", None, "set", ["a"], {}),
        ("id,counts\n1,{'a': 2}", None, "weighted", {"a": 2}, {}),
        ("id,code\n1,\n2,ff00", None, "hamming", b"\xff\0", {"bits": 16}),
        ('id,weights\n1,"{""a"": 2}"', None, "weighted", {"a": 2}, {}),
        ('{"phash": "ff00"}', None, "hamming", b"\xff\0", {"bits": 16}),
        ('{"hash": 258}', "hamming", "hamming", b"\0\0\0\0\0\0\1\2", {"bits": 64}),
        ('{"code": "x = 1"}', None, "text", "x = 1", {}),
    ],
)
def test_first_record_determines_kind(line, requested_kind, kind, value, options):
    with DatasetReader(
        [write_file("a.csv" if "\n" in line else "a.jsonl", line)], ReadOptions(), requested_kind
    ) as reader:
        assert (reader.infer_index_options(), reader.kind) == (options, kind)
        assert [batch.values for batch in reader.read_batches()] == [[value]]


@pytest.mark.parametrize(
    ("cells", "base"),
    [
        (["1234567890123456", "18446744073709551615", "7"], 10),
        (["1234567890123456", "-5"], 10),
        (["1234567890123456", "0000000000000007"], 16),
        (["1234567890123456", "ff00ff00ff00ff00"], 16),
    ],
)
def test_hash_column_has_one_base(cells, base):
    codes = [
        code for _, code, _ in read_records(write_file("a.csv", "\n".join(["simhash", *cells])))
    ]
    assert codes == [(int(cell, base) % 2**64).to_bytes(8) for cell in cells]


def test_tables_are_concatenated_only_with_equal_headers(tmp_path):
    write_file("a.csv", "\ufeffTitle\r\nid,text\r\n1,a\r\n2,b")
    write_file("b.csv", "id,text\n3,c\n")
    out = copy_records([write_file("empty.txt", ""), "a.csv", "b.csv"], [0, 1, 1], tmp_path / "out")
    assert out.read_bytes().decode() == "\ufeffTitle\r\nid,text\r\n2,b\n3,c\n"
    with pytest.raises(InputError, match="differ in their columns"):
        copy_records(["a.csv", write_file("c.csv", CSV)], [], out)
    with pytest.raises(InputError, match=r"a\.csv and d\.jsonl differ in format"):
        copy_records(["a.csv", write_file("d.jsonl", JSONL)], [], out)


def test_rows_with_an_empty_text_cell_are_not_compared_but_are_copied(tmp_path):
    write_file("a.csv", "id,text,kg\n,,(kg)\n1,a,2\n2,a,3\nTotal, ,5\n")
    assert [id for id, _, _ in read_records("a.csv")] == ["1", "2"]
    out = copy_records(["a.csv"], [1, 0], tmp_path / "out")
    assert out.read_text() == "id,text,kg\n,,(kg)\n1,a,2\nTotal, ,5\n"


def test_row_that_ends_before_text_column_is_not_compared():
    assert read_records(write_file("a.csv", "id,text\n1,a\nTotal\n")) == [("1", "a", None)]


def test_records_on_one_line_have_distinct_default_ids():
    path = write_file("a.json", '[{"text": "a"}, {"text": "b"},\n{"text": "c"}]')
    assert [id for id, _, _ in read_records(path)] == ["a.json:1", "a.json:1.2", "a.json:2"]


def test_read_records_yields_every_row():
    path = write_file("a.csv", "name,city,age\nAda,,36\n, ,7\n")
    with DatasetReader([path], ReadOptions(text_field=("name", "city"))) as reader:
        assert list(reader.read_records()) == [
            ("Ada", {"name": "Ada", "city": "", "age": 36}),
            ("", {"name": "", "city": " ", "age": 7}),
        ]


def test_input_changed_between_passes_is_rejected(tmp_path):
    with DatasetReader([write_file("a.txt", "a\nb\n")], ReadOptions(), rereadable=True) as reader:
        list(reader.read_batches())
        write_file("a.txt", "new\na\nb\n")
        with pytest.raises(InputError, match="changed while"):
            reader.write_kept_records(bytearray([1, 0]), tmp_path / "out")


@pytest.mark.parametrize("name", ["existing.txt", "added.txt"])
def test_dask_worker_detects_change_in_subdirectory(name, tmp_path):
    from lshdb.dask.file_partitions import list_whole_files

    (tmp_path / "in/sub").mkdir(parents=True)
    write_file("in/sub/existing.txt", "old")
    with DatasetReader(["in"], ReadOptions()) as reader:
        [file_range] = list_whole_files(reader)
    file_range.require_unchanged()
    write_file(f"in/sub/{name}", "changed")
    with pytest.raises(InputError, match="changed during the run"):
        file_range.require_unchanged()


def test_npy_output_keeps_dtype(tmp_path):
    array = np.asfortranarray(np.arange(12, dtype=">f8").reshape(4, 3))
    np.save("a.npy", array)
    write_file("b.npy.gz", gzip.compress((tmp_path / "a.npy").read_bytes()))
    assert [(id, row.tolist()) for id, row, _ in read_records("b.npy.gz")][1] == (
        "b.npy.gz:1",
        [3, 4, 5],
    )
    kept = np.load(
        copy_records(["a.npy", "b.npy.gz"], [1, 0, 0, 1, 0, 1, 0, 0], tmp_path / "out.npy")
    )
    assert kept.dtype == array.dtype
    assert kept.tolist() == array[[0, 3, 1]].tolist()


def test_npy_bit_codes_and_invalid_dtypes():
    np.save("bits.npy", np.array([[True] + [False] * 15]))
    np.save("hashes.npy", np.array([258], np.uint64))
    assert bytes(read_records("bits.npy")[0][1]) == b"\x80\0"
    assert bytes(read_records("hashes.npy", kind="hamming")[0][1]) == (258).to_bytes(8)
    with pytest.raises(InputError, match="--kind"):
        read_records("hashes.npy")
    np.save("objects.npy", np.array([[{}]], object))
    with pytest.raises(InputError, match="file of numbers"):
        read_records("objects.npy")


def test_parquet_keeps_its_schema(tmp_path):
    days = [datetime.date(2020, 1, n) for n in (1, 2, 3)]
    price = [decimal.Decimal("1.50")] * 3
    table = pa.table({"id": [1, 2, 3], "text": list("abc"), "day": days, "price": price})
    pq.write_table(table, "a.parquet", row_group_size=2)
    assert read_records("a.parquet")[2] == (3, "c", {"day": days[2], "price": price[2]})
    assert pq.read_table(copy_records(["a.parquet"], [1, 0, 1], tmp_path / "out")) == table.take(
        [0, 2]
    )
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read_records(write_file("cut.parquet", (tmp_path / "a.parquet").read_bytes()[:-9]))


def test_parquet_vectors_are_read_and_null_cells_are_not_compared_but_are_copied(tmp_path):
    vectors = [None, [1.0, 2.0], [3.0, 4.0], None, [5.0, 6.0]]
    table = pa.table({"embedding": pa.array(vectors, pa.list_(pa.float32()))})
    pq.write_table(table, "a.parquet", row_group_size=3)
    assert [(id, list(row)) for id, row, _ in read_records("a.parquet")] == [
        (f"a.parquet:{row}", vectors[row]) for row in (1, 2, 4)
    ]
    kept = pq.read_table(copy_records(["a.parquet"], [1, 0, 1], tmp_path / "out"))
    assert kept.to_pylist() == table.take([0, 1, 3, 4]).to_pylist()


def test_directory_yields_text_files_and_reports_skipped_ones(tmp_path):
    files = {
        "a.py": b"\xef\xbb\xbfone\r\n",
        "sub/b.txt": b"two",
        "sub/__init__.py": b"",
        "image.png": b"\x89PNG\0",
        "latin.py": b"caf\xe9",
        "__pycache__/a.txt": b"x",
        "site-packages/c.py": b"x",
        ".git/config": b"x",
    }
    for name, content in files.items():
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_bytes(content)
    with DatasetReader(["src/"], ReadOptions()) as reader:
        [batch] = reader.read_batches()
        notices = "\n".join(reader.get_notices())
    assert (batch.ids, batch.values) == (["src/a.py", "src/sub/b.txt"], ["one\r\n", "two"])
    for expected in ("site-packages", "1 binary and 1 empty", "not utf-8 (src/latin.py)"):
        assert expected in notices
    assert [id for id, _, _ in read_records("src", globs=("**/*.py",))] == ["src/a.py"]
    assert len(read_records("src", all_files=True, excludes=("sub",))) == 4

    out = copy_records(["src"], [0, 1], tmp_path / "out")
    copied = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert copied == {"sub/b.txt", "sub/__init__.py", "image.png", "latin.py"}


def test_shard_directory_yields_records(tmp_path):
    (tmp_path / "set").mkdir()
    write_file("set/_SUCCESS", "")
    write_file("set/part-0.jsonl", JSONL)
    write_file("set/part-1.jsonl.gz", gzip.compress(b'{"text": "last"}'))
    assert read_records("set") == [*RECORDS, ("set/part-1.jsonl.gz:1", "last", None)]
    assert read_records("set", format="files") == [("set/part-0.jsonl", JSONL, None)]
    write_file("set/README", "notes")
    assert read_records("set") == [*RECORDS, ("set/part-1.jsonl.gz:1", "last", None)]


def test_failed_output_leaves_only_previous_file(tmp_path):
    target = tmp_path / write_file("out", "old")
    with pytest.raises(KeyboardInterrupt), publish_atomically(target) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_csv_output_escapes_formulas(tmp_path):
    removals = [("=1+1", " @SUM(A1)", 1.0), ("x;=cmd", -5, 0.5), ("\t=1", "a\nb", 0.9)]
    removals.append(("-1,5", "-1+A1", 0.8))
    write_table(tmp_path / "removed.csv", ("dropped", "kept", "score"), removals)
    assert (tmp_path / "removed.csv").read_text().splitlines() == [
        "dropped,kept,score",
        '"\'=1+1","\' @SUM(A1)",1.0',
        '"x;=cmd",-5,0.5',
        '"\'\t=1","a',
        'b",0.9',
        '"-1,5","\'-1+A1",0.8',
    ]


@pytest.mark.parametrize("text", ["\x1b[2J", "\x9b2J", "a\rb", "\u202eab", "\ud83d", "\x7f"])
def test_control_characters_are_escaped(text):
    assert escape_control_characters(text, keep_lines=True).isprintable()
    assert encode_json(text).decode().isprintable()
    assert json.loads(encode_json(text)) == text


def test_progress_takes_constant_work_per_shard(monkeypatch):
    shard_count, calls = 50, []
    for index in range(shard_count):
        write_file(f"set/{index}.jsonl", JSONL)
    get_progress = FileReader.get_progress
    monkeypatch.setattr(
        FileReader, "get_progress", lambda reader: calls.append(reader) or get_progress(reader)
    )
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with DatasetReader(["set"], ReadOptions()) as reader, tqdm(file=io.StringIO()) as bar:
        monkeypatch.setattr(input_files, "open_progress_bar", lambda *_, **__: bar)
        assert len(list(input_files.read_with_progress(reader, "reading"))) == shard_count
    assert bar.n == shard_count * len(JSONL.encode())
    assert len(calls) <= 3 * shard_count
