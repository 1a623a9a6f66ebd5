"""The compression codecs, recognised by magic number on input and by file suffix on output."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from compression import zstd
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

DECOMPRESSION_ERRORS = (EOFError, OSError, zlib.error, zstd.ZstdError, lzma.LZMAError)

_WRITE_BUFFER_BYTES = 1 << 20
_ZSTD_WRITE_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


class Codec(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    magic_pattern: bytes
    open_reader: Callable[[Any], Any]
    open_writer: Callable[[Path], Any]


def _open_zstd_reader(file: Any) -> zstd.ZstdFile:
    # Public dumps are often compressed with `zstd --long=31`, beyond the default window limit.
    parameter = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdFile(file, options={parameter: parameter.bounds()[1]})


CODECS = (
    Codec(
        "gzip",
        (".gz", ".gzip"),
        rb"\x1f\x8b",
        lambda file: gzip.GzipFile(fileobj=file),
        lambda path: gzip.GzipFile(path, "xb", compresslevel=6, mtime=0),
    ),
    Codec(
        "zstd",
        (".zst", ".zstd"),
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # A frame, or a skippable frame.
        _open_zstd_reader,
        lambda path: zstd.ZstdFile(path, "xb", options=_ZSTD_WRITE_OPTIONS),
    ),
    Codec(
        "bzip2",
        (".bz2",),
        rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",  # A block, or the end of an empty stream.
        bz2.BZ2File,
        partial(bz2.BZ2File, mode="xb"),
    ),
    Codec("xz", (".xz",), rb"\xfd7zXZ\0", lzma.LZMAFile, partial(lzma.LZMAFile, mode="xb")),
)


def detect_codec(head: bytes) -> Codec | None:
    return next((codec for codec in CODECS if re.match(codec.magic_pattern, head)), None)


def get_codec_from_name(name: str) -> Codec | None:
    return next((codec for codec in CODECS if name.lower().endswith(codec.suffixes)), None)


def get_content_suffix(name: str) -> str:
    """Return the lower-case suffix that precedes any compression suffix: ".csv" for "a.CSV.gz"."""
    path = Path(name.lower())
    return Path(path.stem).suffix if get_codec_from_name(name) else path.suffix


def open_output(path: Path, codec: Codec | None = None) -> BinaryIO:
    """Create a file that is compressed with `codec`, or else as the suffix of `path` implies.

    `path` must not exist, so that names that differ only in case cannot overwrite each other.
    """
    if codec := codec or get_codec_from_name(path.name):
        return cast(BinaryIO, codec.open_writer(path))
    return path.open("xb", _WRITE_BUFFER_BYTES)
