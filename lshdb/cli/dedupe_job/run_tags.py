"""Tags that link each item stored by `dedupe --db` to its input file and its output path.

A run that replaces an output must write again the records that the previous run wrote there. It
therefore recognizes the items that came from its own input files, and does not match against them.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import xxhash

RUN_FIELD = "lshdb_run"

_READ_BYTES = 1 << 20
_MAX_PREFIX_BYTES = 1 << 16


class RunTags:
    """Creates and recognizes tags of the form OUTPUT-NAME-PREFIX-SIZE-CONTENT.

    All but SIZE are digests. NAME and PREFIX narrow down which inputs may be the tagged file after
    an append, since many shards can have one name.

    `output` is None for a stream, whose earlier content a rerun does not replace. Only a run with
    exactly the same inputs is then a rerun.
    """

    def __init__(self, paths: Sequence[str], output: Path | None) -> None:
        self.output = output
        sizes = {path: os.path.getsize(path) for path in paths}
        self._contents = {path: (size, _digest_file(path, size)) for path, size in sizes.items()}
        self._known_contents = set(self._contents.values())
        identity = os.fsencode(output.resolve() if output else str(list(self._contents.values())))
        self._output_digest = xxhash.xxh3_64_hexdigest(identity)
        self._paths_by_name = defaultdict(list)
        for path in paths:
            self._paths_by_name[_digest_name(path)].append(path)
        self._is_own_tag = functools.cache(self._matches_an_input)
        self._get_paths_by_prefix = functools.cache(self._group_paths_by_prefix)

    def get_tag(self, path: str) -> str:
        size, content_digest = self._contents[path]
        prefix_digest = _digest_file(path, _get_prefix_size(size))[:8]
        return f"{self._output_digest}-{_digest_name(path)}-{prefix_digest}-{size}-{content_digest}"

    def make_output_filter(self) -> dict[str, object]:
        """Return a `where=` filter for the items that any run wrote to this output."""
        return {RUN_FIELD: {"$gte": f"{self._output_digest}-", "$lt": f"{self._output_digest}."}}

    def is_own(self, meta: object) -> bool:
        """Return whether the item with metadata `meta` came from these inputs and this output."""
        tag = meta.get(RUN_FIELD) if isinstance(meta, dict) else None
        is_same_output = isinstance(tag, str) and tag.startswith(self._output_digest)
        return is_same_output and self._is_own_tag(tag)

    def _matches_an_input(self, tag: str) -> bool:
        _, name_digest, prefix_digest, size_text, content_digest = tag.split("-")
        if (size := int(size_text), content_digest) in self._known_contents:
            return True
        # A file that was appended to still starts with the content that was tagged.
        paths = self._get_paths_by_prefix(name_digest, _get_prefix_size(size))[prefix_digest]
        return any(_digest_file(path, size) == content_digest for path in paths)

    def _group_paths_by_prefix(self, name_digest: str, prefix_size: int) -> dict[str, list[str]]:
        paths_by_prefix = defaultdict(list)
        for path in self._paths_by_name[name_digest]:
            paths_by_prefix[_digest_file(path, prefix_size)[:8]].append(path)
        return paths_by_prefix


def has_unknown_output(meta: object) -> bool:
    """Return whether the item's tag is a bare digest, as in format 1, which names no output."""
    tag = meta.get(RUN_FIELD) if isinstance(meta, dict) else None
    return isinstance(tag, str) and "-" not in tag


def _get_prefix_size(file_size: int) -> int:
    """Round down to a power of two, so that each input is digested for only a few prefix sizes."""
    return min(1 << file_size.bit_length() >> 1, _MAX_PREFIX_BYTES)


def _digest_name(path: str) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(os.path.basename(path)))


def _digest_file(path: str, size: int) -> str:
    """Return a digest of the first `size` bytes of the file."""
    digest, remaining = xxhash.xxh3_64(), size
    with open(path, "rb") as file:
        while block := file.read(min(remaining, _READ_BYTES)):
            digest.update(block)
            remaining -= len(block)
    return digest.hexdigest()
