"""Listing the files of a directory tree, subject to --glob, --exclude and --all-files."""

import os
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from lshdb.formats.base import ReadOptions
from lshdb.formats.fields import format_names

_GENERATED_DIRECTORIES = {"__pycache__", "site-packages", "dist-packages", "node_modules"}


class DirectoryListing:
    """The files under `root`, sorted by name; or `root` alone if it is a file."""

    def __init__(self, root: str, options: ReadOptions, ignored: Collection[Path] = ()) -> None:
        self.root = root
        self._options = options
        self._ignored_directories = set(map(os.path.realpath, ignored))
        self._skipped_names: set[str] = set()
        is_directory = os.path.isdir(root)
        self._prefix = os.path.join(root, "") if is_directory else root
        self.paths = list(self._walk_directory(root)) if is_directory else [root]

    def get_relative_path(self, path: str) -> str:
        return path.removeprefix(self._prefix).replace(os.sep, "/")

    def get_notices(self) -> Iterator[str]:
        if self._skipped_names:
            names = format_names(sorted(self._skipped_names))
            yield f"{self.root}: skipped {names}; --all-files includes them"

    def _walk_directory(self, directory: str) -> Iterator[str]:
        options = self._options
        with os.scandir(directory) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if self._matches_any(entry, options.excludes):
                continue
            is_generated = entry.name in _GENERATED_DIRECTORIES
            if not options.all_files and (is_generated or entry.name.startswith(".")):
                self._skipped_names.add(entry.name if is_generated else ".*")
            elif entry.is_dir(follow_symlinks=False):
                # Opening and closing a database's lock file would release this process's locks.
                if os.path.realpath(entry) not in self._ignored_directories:
                    yield from self._walk_directory(entry.path)
            elif entry.is_file() and (not options.globs or self._matches_any(entry, options.globs)):
                yield entry.path

    def _matches_any(self, entry: os.DirEntry[str], patterns: Iterable[str]) -> bool:
        return any(
            fnmatch(name, pattern.removeprefix("**/").rstrip("/"))
            for pattern in patterns
            for name in (entry.name, self.get_relative_path(entry.path))
        )
