"""The options that describe a new index, and finding or creating the index that they describe."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

import lshdb
from lshdb.api.compilation import prepare_transaction
from lshdb.cli.options import Command, choose_index, open_database
from lshdb.common.spec import KINDS, check_options
from lshdb.errors import DatabaseNotFoundError, SpecError
from lshdb.formats.dataset import DatasetReader

_DEFAULT_INDEX_NAME = "main"

_OPTIONS: dict[str, dict[str, Any]] = {
    "kind": {
        "type": click.Choice(KINDS),
        "metavar": "KIND",
        "help": f"One of {', '.join(KINDS)}.  [default: by the first record]",
    },
    "threshold": {
        "type": float,
        "metavar": "SCORE",
        "help": "The lowest similarity, or the greatest distance, of a match.  "
        "[default: 0.8 for texts and sets]",
    },
    "recall": {
        "type": float,
        "metavar": "PROBABILITY",
        "help": "The minimum probability of finding each match; 1 is an exact search.",
    },
    "shingle": {"metavar": "UNIT:N", "help": "The shingles of a text.  [default: word:3]"},
    "tokeniser": {
        "type": int,
        "metavar": "VERSION",
        "help": "The rules that split a text into words; 1 ignores symbols.  [default: 2]",
    },
    "containment": {
        "is_flag": True,
        "default": None,
        "help": "Store the posting lists that make `query --measure containment` fast.",
    },
    "dtype": {
        "type": click.Choice(["float32", "float16"]),
        "help": "The stored precision of vectors.  [default: float32]",
    },
    "rows": {"type": int, "help": "Hashes in a bucket key.  [default: derived]"},
    "tables": {"type": int, "help": "Hash tables.  [default: derived]"},
    "seed": {"type": int, "help": "The seed of the hash functions."},
    "family": {"metavar": "NAME", "help": "The hash family.  [default: the kind's]"},
}


def add_spec_options(*names: str) -> Callable[[Command], Command]:
    """Add these options, or all. The command receives the given ones as `spec_options`."""
    option_names = names or tuple(_OPTIONS)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def collect_options(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in option_names}
            command(spec_options={k: v for k, v in values.items() if v is not None}, **arguments)

        for name in reversed(option_names):
            click.option(f"--{name}", **_OPTIONS[name])(collect_options)
        return collect_options

    return decorate


class Destination:
    """The index that a command adds to. Nothing is created until `ensure_index` is called."""

    def __init__(self, stack: ExitStack, path: Path, name: str | None) -> None:
        self._stack = stack
        self._path = path
        self._db: lshdb.Database | None = None
        self.name = name
        self.existing_index: lshdb.Index | None = None
        try:
            self._db = stack.enter_context(open_database(path, write=True))
        except DatabaseNotFoundError:
            return
        self.name = choose_index(self._db, path, name)
        if self.name is not None and self.name in self._db:
            self.existing_index = self._db[self.name]

    def resolve_kind(self, spec_options: dict[str, Any]) -> str | None:
        """Return the kind that the records must be read as, if that is known."""
        if self.existing_index is None:
            return spec_options.get("kind")
        require_matching_spec(self.existing_index, self._path, spec_options)
        return self.existing_index.spec.kind

    def ensure_database(self) -> lshdb.Database:
        if self._db is None:
            self._db = self._stack.enter_context(open_database(self._path, create=True))
        return self._db

    def begin_transaction(self, options: dict[str, Any], *, writes_only: bool = True) -> None:
        """Begin a transaction that ends with the stack. `options` are those of a new index."""
        if self.existing_index is not None:
            spec = self.existing_index.spec
            prepare_transaction(spec.kind, spec.family, writes_only=writes_only)
        elif self._db is not None:
            # A new database has no writer to delay, so it compiles only the kernels that it calls.
            prepare_transaction(options["kind"], options.get("family"), writes_only=writes_only)
        self._stack.enter_context(self.ensure_database().transaction())

    def ensure_index(self, reader: DatasetReader, options: dict[str, Any]) -> lshdb.Index:
        if self.existing_index is not None:
            return self.existing_index
        self.name = self.name or (reader.exported or {}).get("index") or _DEFAULT_INDEX_NAME
        return self.ensure_database().create_index(self.name, **options, exist_ok=True)


def infer_index_options(
    reader: DatasetReader, spec_options: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the `create_index` keywords for a reader's records, or None if there are none."""
    inferred = reader.infer_index_options()
    if inferred is None:
        return None
    if any(
        inferred.get(name, value) != value for name, value in spec_options.items() if name != "seed"
    ):
        # An export's rows and tables were derived for options that are now overridden.
        inferred = {
            name: value for name, value in inferred.items() if name not in ("rows", "tables")
        }
    # Checked now, so that a mistyped option leaves no empty database behind.
    options = {name: value for name, value in (inferred | spec_options).items() if name != "kind"}
    return check_options(reader.kind, options) | {"kind": reader.kind}


def require_matching_spec(index: lshdb.Index, path: Path, spec_options: dict[str, Any]) -> None:
    stored = index.spec.options()
    for name, value in spec_options.items():
        if stored.get(name) != value:
            raise SpecError(
                f"the index {index.name!r} in {path} has {name} {stored.get(name, 'unset')}, not "
                f"{value}; omit --{name}, or use another database or --index"
            )
