"""Options that many commands share, and opening the database and index that they name."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

import lshdb
from lshdb.api.compilation import prepare_transaction
from lshdb.cli.json_options import parse_json_option
from lshdb.errors import DatabaseNotFoundError, NotFoundError, SpecError

type Command = Callable[..., None]

_TIMEOUT_KEY = "lshdb.timeout"
_DEFAULT_TIMEOUT_SECONDS = 30.0

database_argument = click.argument("database", metavar="DB", type=click.Path(path_type=Path))
index_option = click.option(
    "--index", "index_name", metavar="NAME", help="The index, if the database has several."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, one value a line.")
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    default=_DEFAULT_TIMEOUT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for another writer.",
    expose_value=False,
    callback=lambda context, _, seconds: context.meta.update({_TIMEOUT_KEY: seconds}),
)
threshold_option = click.option(
    "--threshold",
    type=float,
    metavar="SCORE",
    help="The lowest similarity, or the greatest distance, of a match.  [default: the index's]",
)
recall_option = click.option(
    "--recall",
    type=float,
    metavar="PROBABILITY",
    help="The minimum probability of finding each match; 1 is an exact search.  "
    "[default: the index's]",
)
where_option = click.option(
    "--where",
    metavar="JSON",
    callback=parse_json_option,
    help="""A filter on metadata, such as '{"lang": "en", "year": {"$gte": 2020}}'.""",
)


def _parse_size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    parsed = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not parsed:
        raise click.BadParameter(f"{text!r} is not a size; write it like 500MB, 2GB or 1.5GiB")
    power = " kmgt".index(parsed[2] or " ")
    return round(float(parsed[1]) * int((1024 if parsed[3] else 1000) ** power))


def make_max_bytes_option(help_text: str) -> Callable[[Command], Command]:
    return click.option("--max-bytes", metavar="SIZE", callback=_parse_size, help=help_text)


def get_lock_timeout() -> float:
    """Return the command's --timeout."""
    seconds: float = click.get_current_context().meta.get(_TIMEOUT_KEY, _DEFAULT_TIMEOUT_SECONDS)
    return seconds


def open_database(path: Path, *, write: bool = False, create: bool = False) -> lshdb.Database:
    """Open a database, waiting for writers as long as the command's --timeout says."""
    timeout = get_lock_timeout()
    try:
        return lshdb.open(path, create=create, readonly=not (write or create), timeout=timeout)
    except DatabaseNotFoundError:
        if create:
            raise
        raise DatabaseNotFoundError(
            f"there is no database at {path}; `lshdb add` creates one"
        ) from None


@contextmanager
def open_index(
    path: Path, name: str | None, *, write: bool = False
) -> Iterator[tuple[lshdb.Database, lshdb.Index]]:
    with open_database(path, write=write) as db:
        index_name = choose_index(db, path, name)
        if index_name is None:
            raise NotFoundError(f"{path} has no index yet; `lshdb add` creates one")
        yield db, db[index_name]


@contextmanager
def open_index_transaction(
    path: Path, name: str | None, *, writes_only: bool = True
) -> Iterator[lshdb.Index]:
    """Open an index in a transaction. Its kernels are compiled before the lock is taken."""
    with open_index(path, name, write=True) as (db, index):
        prepare_transaction(index.spec.kind, index.spec.family, writes_only=writes_only)
        with db.transaction():
            yield index


def choose_index(db: lshdb.Database, path: Path, name: str | None) -> str | None:
    """Return the name given, else that of the only index, else None if there is no index."""
    if name is not None:
        return name
    names = list(db)
    if len(names) > 1:
        raise NotFoundError(
            f"{path} has several indexes; choose with --index: {', '.join(map(repr, names))}"
        )
    return names[0] if names else None


def require_threshold(index: lshdb.Index, threshold: float | None) -> float:
    threshold = index.spec.threshold if threshold is None else threshold
    if threshold is None:
        score = "greatest distance" if index.spec.is_distance else "lowest similarity"
        raise SpecError(
            f"{index.spec.kind} values have no default threshold; give the {score} of two "
            "duplicates with --threshold"
        )
    return threshold
