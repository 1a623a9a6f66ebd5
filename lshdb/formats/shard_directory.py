"""Deciding whether a directory is a data set, and which of its files are shards of records."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

from lshdb.formats.base import InputError, ReadOptions
from lshdb.formats.compression import get_codec_from_name, get_content_suffix
from lshdb.formats.detection import contains_records, get_format_from_name
from lshdb.formats.directory_listing import DirectoryListing
from lshdb.formats.fields import format_names

# A file in one of these formats is never one document; a JSON or CSV file may be.
_SHARD_FORMATS = {"jsonl", "parquet", "arrow", "npy"}
# Treating these as shards produces an error that names the format.
_UNSUPPORTED_SHARD_SUFFIXES = {".orc", ".avro", ".npz", ".tar", ".tgz", ".lz4"}
_SNIFFED_FILE_COUNT = 3
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

_has_shard_name = re.compile(r"(^|/)part-\d{5}|-\d+-of-\d+[.-]|(^|/)[^/=]+=[^/]*/").search
# These remain true of a filtered copy, or are needed to load it, so a mirror includes them.
_is_descriptor = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|data(set)?[-_]?card|datasheet)"
    r"([-_]\w+)?(\.(md|txt|rst|html|pdf|cff|bib))?|(state|dataset_info|dataset_dict)\.json|_success",
    re.IGNORECASE,
).fullmatch
_is_manifest = re.compile(
    r"(.*[-_.])?(manifest|checksums?|(md5|sha\d+)(sums?)?|crc)(\.\w+)?"
    r"|(dataset_infos|metadata|croissant|datapackage|schema|stats|index)\.(json|ya?ml)",
    re.IGNORECASE,
).fullmatch
_is_integer = re.compile(r"0|-?[1-9][0-9]{0,17}").fullmatch


class ShardDirectory(NamedTuple):
    #: Empty if each file of the directory is one document.
    shards: list[str]
    #: Cards, licences and loader state.
    descriptors: list[str]
    notices: list[str]


def classify_files(listing: DirectoryListing, options: ReadOptions) -> ShardDirectory:
    descriptors, manifests, candidates = [], [], []
    for path in listing.paths:
        *directories, name = listing.get_relative_path(path).split("/")
        # Spark, Hive and Dask keep uncommitted output and summaries under such names.
        if any(part.startswith("_") and "=" not in part for part in directories):
            continue
        if _is_descriptor(name):
            descriptors.append(path)
        elif _is_manifest(name) or _is_loader_cache(path):
            manifests.append(path)
        elif not name.startswith("_"):
            candidates.append(path)
    # A lone manifest.jsonl is the data.
    candidates = candidates or [path for path in manifests if _is_table(path)]
    shards = _select_shards(listing, candidates, options)
    others = sorted(set(candidates).difference(shards))
    if not shards:
        return ShardDirectory([], [], [])
    if len(shards) < len(others) and not (options.format or options.implies_records):
        return ShardDirectory([], [], [_check_mostly_documents(listing, shards, others)])
    if os.path.isdir(os.path.join(listing.root, "_delta_log")):
        raise InputError(
            f"{listing.root} is a Delta Lake table, whose files include deleted rows; export its "
            "current version as Parquet"
        )
    unread = sorted({*others, *manifests}.difference(shards))
    names = format_names(list(map(listing.get_relative_path, unread)))
    notices = [f"{listing.root}: did not read {len(unread):,} file(s) beside the shards: {names}"]
    return ShardDirectory(shards, descriptors, notices if unread else [])


def parse_partition_values(relative_paths: Sequence[str]) -> list[dict[str, str | int | None]]:
    """Return the Hive partition values of each path. A key is integer-typed in all or in none."""
    rows: list[dict[str, str | int | None]] = []
    string_keys = set()
    for path in relative_paths:
        rows.append({})
        for key, separator, value in (part.partition("=") for part in path.split("/")[:-1]):
            if key and separator:
                rows[-1][unquote(key)] = None if value == _HIVE_NULL else unquote(value)
                if value != _HIVE_NULL and not _is_integer(value):
                    string_keys.add(unquote(key))
    return [
        {key: value if key in string_keys else value and int(value) for key, value in row.items()}
        for row in rows
    ]


def _select_shards(listing: DirectoryListing, paths: list[str], options: ReadOptions) -> list[str]:
    named = [path for path in paths if _has_record_suffix(path)]
    if options.format:
        matching = [path for path in named if get_format_from_name(path) == options.format]
        return named if matching else paths
    if options.implies_records:
        return named or paths
    certain = {path for path in paths if _is_certainly_shard(listing.get_relative_path(path))}
    if certain:
        # JSON and CSV files beside shards are more shards only if their content shows it.
        uncertain = [path for path in named if path not in certain]
        if len(uncertain) <= len(certain) or _contain_records(uncertain, options):
            certain.update(path for path in uncertain if contains_records(path, options))
        return [path for path in paths if path in certain]
    return named if 2 * len(named) >= len(paths) and _contain_records(named, options) else []


def _contain_records(paths: list[str], options: ReadOptions) -> bool:
    return any(contains_records(path, options) for path in paths[:_SNIFFED_FILE_COUNT])


def _has_record_suffix(path: str) -> bool:
    return bool(get_format_from_name(path)) or _is_certainly_shard(os.path.basename(path))


def _is_certainly_shard(relative_path: str) -> bool:
    format, suffix = get_format_from_name(relative_path), get_content_suffix(relative_path)
    if format in _SHARD_FORMATS or suffix in _UNSUPPORTED_SHARD_SUFFIXES:
        return True
    if get_codec_from_name(relative_path):
        return bool(format) or suffix in ("", ".txt")
    is_spark_text = suffix in ("", ".txt") and re.search(r"(^|/)part-\d{5}", relative_path)
    return bool(is_spark_text or (format and _has_shard_name(relative_path)))


def _is_table(path: str) -> bool:
    return get_format_from_name(path) not in (None, "json")


def _is_loader_cache(path: str) -> bool:
    """Recognise the derived files that Hugging Face `datasets` leaves beside a saved data set."""
    directory, name = os.path.split(path)
    return name.startswith("cache-") and os.path.exists(os.path.join(directory, "state.json"))


def _check_mostly_documents(listing: DirectoryListing, shards: list[str], others: list[str]) -> str:
    """Return the notice for a few shards among many documents, or raise if it is ambiguous."""
    names = format_names(list(map(listing.get_relative_path, shards)))
    if sum(map(os.path.getsize, shards)) > sum(map(os.path.getsize, others)):
        raise InputError(
            f"{listing.root} contains files of records ({names}) among {len(others):,} other "
            "files; use --glob to select the former, or --format files to compare whole files"
        )
    return f"{listing.root}: each file is one text; --glob selects the records in {names} instead"
