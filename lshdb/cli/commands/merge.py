"""The command `lshdb merge`."""

from pathlib import Path
from typing import Literal

import click

from lshdb.api.compilation import prepare_transaction
from lshdb.cli.options import database_argument, json_option, open_database, timeout_option
from lshdb.cli.terminal import format_count, print_json, print_line
from lshdb.errors import ExistsError


@click.command()
@database_argument
@click.argument(
    "sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "--index", "names", metavar="NAME", multiple=True, help="Take only this index. Repeatable."
)
@click.option(
    "--on-clash",
    type=click.Choice(["error", "replace", "skip"]),
    default="error",
    show_default=True,
    help="For an id that is already stored: stop, take the source's item, or keep the stored one.",
)
@timeout_option
@json_option
def merge(
    database: Path,
    sources: tuple[Path, ...],
    names: tuple[str, ...],
    on_clash: Literal["error", "replace", "skip"],
    as_json: bool,
) -> None:
    """Add other databases to one, without hashing again.

    Each index of each SOURCE goes to the index of its name in DB, and their specs must be equal.
    DB and its indexes are created if they are missing. All the sources are merged or none is.
    """
    for source in sources:  # A mistyped one must not leave a new, empty database behind.
        with open_database(source) as other:
            for name in names or other:
                prepare_transaction(other[name].spec.kind, other[name].spec.family)
    added: dict[str, int] = {}
    with open_database(database, create=True) as db, db.transaction():
        for source in sources:
            with open_database(source) as other:
                try:
                    counts = db.merge(other, indexes=names or None, on_clash=on_clash)
                except ExistsError as error:
                    raise ExistsError(
                        f"the id {error.id!r} of {source} is also in {database} or an earlier "
                        "source; nothing was written. Choose with --on-clash replace or skip",
                        id=error.id,
                    ) from None
            added |= {name: added.get(name, 0) + count for name, count in counts.items()}
        item_counts = {name: len(db[name]) for name in added}
    for name, count in added.items():
        if as_json:
            print_json({"index": name, "added": count, "items": item_counts[name]})
        else:
            added_items = format_count(count, "item")
            print_line(f"Added {added_items}; the index {name!r} now has {item_counts[name]:,}.")
