"""Selecting the reader of a file from --format, its magic number, its name and its first lines."""

import json
import re
from contextlib import ExitStack

from lshdb.formats.base import InputError, InputSpec, ReadOptions
from lshdb.formats.compression import get_content_suffix
from lshdb.formats.delimited import DelimitedReader
from lshdb.formats.fields import has_value_name
from lshdb.formats.json_array import JsonArrayReader
from lshdb.formats.lines import JsonLinesReader, LineReader
from lshdb.formats.streams import FileReader, InputStream
from lshdb.formats.table_layout import detect_layout
from lshdb.formats.text_files import BYTE_ORDER_MARK, decode_blocks

_FORMAT_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".npy": "npy",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
}
_FORMAT_BY_MAGIC = {
    b"\x93NUMPY": "npy",
    b"PAR1\x15": "parquet",
    b"ARROW1\0\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",  # The continuation marker of the IPC stream format.
}
# The first matching pattern applies.
_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04.{26}.{1,200}?\.npy": "a NumPy .npz archive; save one array with numpy.save",
    rb"PK\x03\x04": "a workbook or a zip archive; save it as CSV, or unpack it",
    rb"\xd0\xcf\x11\xe0": "an Office document; save it as CSV",
    rb".{257}ustar[\0 ]": "a tar archive; unpack it and give the directory",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07": "a 7z or RAR archive; unpack it",
    rb"ORC.{0,64}[\0-\x08]": "an ORC file; convert it to Parquet",
    rb"Obj\x01": "an Avro file; convert it to Parquet or JSON Lines",
    rb"FEA1.{0,64}\0": "a Feather version 1 file; save it as Feather version 2",
    rb"\x04\x22\x4d\x18": "compressed with LZ4; pipe it in: lz4 -dc FILE | lshdb ... -",
    rb"SQLite format 3\0": "an SQLite database; export the table as CSV",
    rb"\x89HDF\r\n": "an HDF5 file; save the array with numpy.save",
    rb"\x80[\x04\x05]\x95": "a pickle; save the data as Parquet or JSON Lines",
    rb"%PDF-\d": "a PDF document; extract its text first",
}
_starts_as_json = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*\[').match


def get_format_from_name(name: str) -> str | None:
    return _FORMAT_BY_SUFFIX.get(get_content_suffix(name))


def open_file(spec: InputSpec, options: ReadOptions, cleanup: ExitStack) -> FileReader:
    if options.format == "files":
        raise InputError("--format files applies to files and directories, not to standard input")
    stream = InputStream(spec.path, cleanup)
    head = stream.peek_head()
    format = options.format or _detect_binary_format(head) or get_format_from_name(spec.path)
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            raise InputError(f"{stream.name} is {description}")
    if format == "npy":
        from lshdb.formats.npy import NpyReader

        return NpyReader(stream, spec, options)
    if format in ("parquet", "arrow"):
        from lshdb.formats.columnar import ArrowIpcReader, ParquetReader

        return (ParquetReader if format == "parquet" else ArrowIpcReader)(stream, spec, options)

    text = "".join(decode_blocks([head], options.encoding, stream.name, is_complete=False))
    content = text.removeprefix(BYTE_ORDER_MARK)
    format = format or _detect_text_format(content, options)
    if format in ("csv", "tsv"):
        return DelimitedReader(stream, spec, options, text, is_tsv=format == "tsv")
    if format == "lines":
        return LineReader(stream, spec, options, text)
    # Files named .json often contain JSON Lines, and the reverse also occurs.
    is_json_lines = options.format == "jsonl" or _is_json_lines(content, format == "jsonl")
    return (JsonLinesReader if is_json_lines else JsonArrayReader)(stream, spec, options, text)


def contains_records(path: str, options: ReadOptions) -> bool:
    """Return whether a JSON or CSV file is a collection of records rather than one document."""
    with ExitStack() as cleanup:
        try:
            reader = open_file(InputSpec(path, path, path), options, cleanup)
            rows = next(reader.parse_chunks(reader.read_chunks()), None)
        except InputError:
            return False
    if rows is None or not rows.has_fields:
        return False
    is_one_object = len(rows) == 1 and reader.format != "csv"
    return not is_one_object and has_value_name(rows.get_field_names(1), options)


def _detect_binary_format(head: bytes) -> str | None:
    return next((name for magic, name in _FORMAT_BY_MAGIC.items() if head.startswith(magic)), None)


def _detect_text_format(head: str, options: ReadOptions) -> str:
    if _starts_as_json(head) or (head.lstrip().startswith("[") and _is_json_lines(head, True)):
        return "json"
    if options.implies_records:
        return "csv"
    layout = detect_layout(head, options)
    # Prose also contains commas, but followed by spaces.
    if layout and layout.preamble_row_count == 1 and len(layout.columns) > 1:
        return "lines" if layout.is_padded else "csv"
    return "lines"


def _is_json_lines(head: str, has_jsonl_suffix: bool) -> bool:
    first_line, terminator, rest = head.lstrip().partition("\n")
    record = _try_parse_json(first_line)
    if not first_line.startswith("["):
        return first_line.strip() != "{" and (record is not None or not terminator)
    if not isinstance(record, list):
        return False
    # An array on the only line contains the records, unless it is one list of tokens.
    is_flat = not any(isinstance(element, dict | list) for element in record)
    return bool(rest.strip()) or (has_jsonl_suffix and is_flat)


def _try_parse_json(line: str) -> object:
    try:
        return json.loads(line)
    except ValueError, RecursionError:
        return None
