"""Expanding the paths on a command line to one reader for each input."""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from lshdb.formats.base import FormatReader, InputError, InputSpec, ReadOptions
from lshdb.formats.detection import open_file
from lshdb.formats.directory_listing import DirectoryListing
from lshdb.formats.documents import DocumentReader
from lshdb.formats.shard_directory import classify_files, parse_partition_values


@dataclass
class Inputs:
    readers: list[FormatReader] = field(default_factory=list)
    #: The path of each file that a mirror copies unchanged, by its path inside the mirror.
    descriptors: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def open_inputs(
    paths: Sequence[str], options: ReadOptions, ignored: Collection[Path], cleanup: ExitStack
) -> Inputs:
    """Open files, directories and "-". Directories in `ignored` are never entered."""
    if paths.count("-") > 1:
        raise InputError("standard input can be read only once; give - once")
    inputs = Inputs()
    for path, label in zip(paths, _make_labels(paths), strict=True):
        is_directory = path != "-" and os.path.isdir(path)
        if not is_directory and (path == "-" or options.format != "files"):
            inputs.readers.append(open_file(InputSpec(path, label, label), options, cleanup))
            continue
        # The content of a single input directory goes directly into the output directory.
        prefix = "" if is_directory and len(paths) == 1 else label
        spec = InputSpec(path, label, prefix, is_documents=True)
        _add_directory(inputs, DirectoryListing(path, options, ignored), spec, options, cleanup)
    if not options.format and sum(reader.format == "lines" for reader in inputs.readers) > 1:
        inputs.notices.append("Each line is a record; with --format files, each file is one.")
    return inputs


def reopen_input(spec: InputSpec, options: ReadOptions, cleanup: ExitStack) -> Inputs:
    """Open one input that `open_inputs` found in another process."""
    if spec.is_documents:
        return Inputs([DocumentReader(DirectoryListing(spec.path, options), spec, options)])
    return Inputs([open_file(spec, options, cleanup)])


def _add_directory(
    inputs: Inputs,
    listing: DirectoryListing,
    spec: InputSpec,
    options: ReadOptions,
    cleanup: ExitStack,
) -> None:
    shards, descriptors, notices = (
        ([], [], []) if options.format == "files" else classify_files(listing, options)
    )
    inputs.notices += notices
    if not shards:
        inputs.notices += listing.get_notices()
        inputs.readers.append(DocumentReader(listing, spec, options))
        return
    names = list(map(listing.get_relative_path, shards))
    for path, name, values in zip(shards, names, parse_partition_values(names), strict=True):
        shard = InputSpec(
            path, f"{spec.label}/{name}", os.path.join(spec.relative_path, name), values
        )
        inputs.readers.append(open_file(shard, options, cleanup))
    for path in descriptors:
        inputs.descriptors[os.path.join(spec.relative_path, listing.get_relative_path(path))] = path


def _make_labels(names: Sequence[str]) -> list[str]:
    """Return the base names if they are distinct, else the paths from the common parent."""
    paths = [os.path.abspath("stdin" if name == "-" else name) for name in names]
    labels = list(map(os.path.basename, paths))
    if len(set(labels)) == len(set(paths)):
        return labels
    common_parent = os.path.commonpath(paths)
    return [Path(path).relative_to(common_parent).as_posix() for path in paths]
