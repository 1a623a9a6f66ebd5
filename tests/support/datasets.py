"""Small data sets on disk, and helpers that read and copy them through `DatasetReader`."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from lshdb.formats.base import ReadOptions
from lshdb.formats.dataset import DatasetReader
from tests.support.cli import make_text

# The third record duplicates the first.
TEXTS = [make_text(seed, 12) for seed in (1, 2, 1, 3)]
RECORDS = [{"id": index + 1, "text": text} for index, text in enumerate(TEXTS)]
KEPT_ROWS = [0, 1, 3]
KEPT_RECORDS = [RECORDS[row] for row in KEPT_ROWS]
TABLE = pa.Table.from_pylist(RECORDS)


def encode_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def write_file(name, content, **parquet_options):
    """Write a string, bytes, or an Arrow table as Parquet. Creates parent directories."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pa.Table):
        pq.write_table(content, name, **parquet_options)
    else:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def list_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def read_records(*paths, kind=None, **options):
    with DatasetReader(paths, ReadOptions(**options), kind) as reader:
        return [
            record
            for batch in reader.read_batches()
            for record in zip(batch.ids, batch.values, batch.metas, strict=True)
        ]


def copy_records(paths, keep_mask, target, **options):
    with DatasetReader(paths, ReadOptions(**options), rereadable=True) as reader:
        reader.check_output(reader.has_documents)
        mask = bytes(map(bool, keep_mask))
        reader.write_kept_records(mask, target, as_directory=reader.has_documents)
    return target
