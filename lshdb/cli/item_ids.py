"""Item ids as command-line arguments, which are always strings."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import click

import lshdb
from lshdb.cli.exit_codes import ExitCode
from lshdb.cli.json_options import parse_uuid
from lshdb.cli.terminal import print_notice
from lshdb.common.results import Id

optional_ids_argument = click.argument("ids", metavar="[ID...]", nargs=-1)
integer_option = click.option(
    "--int", "prefer_integer", is_flag=True, help='Select the id 7 even if the id "7" is stored.'
)


def resolve_id(index: lshdb.Index, text: str, prefer_integer: bool = False) -> Id:
    """Return `text` as a str id, or as the int or UUID that it spells if only that is stored.

    With `prefer_integer`, the int is returned even if the str is stored.
    """
    typed_id: Id | None = parse_uuid(text)
    if re.fullmatch(r"0|-?[1-9][0-9]{0,19}", text) and -(2**63) <= int(text) < 2**64:
        typed_id = int(text)
        if prefer_integer:
            return typed_id
    return typed_id if typed_id is not None and text not in index and typed_id in index else text


def partition_ids(
    index: lshdb.Index, texts: Iterable[str], prefer_integer: bool
) -> tuple[list[Id], list[Id]]:
    """Return the distinct ids that `texts` name: those that are stored, and those that are not."""
    is_stored = {id: id in index for id in (resolve_id(index, t, prefer_integer) for t in texts)}
    return [id for id in is_stored if is_stored[id]], [id for id in is_stored if not is_stored[id]]


def require_ids_or_filter(ids: Sequence[str], where: Any) -> None:
    if bool(ids) == (where is not None):
        raise click.UsageError("give either ids or --where")


def exit_if_missing(missing_ids: list[Id]) -> None:
    """Print each id that is not stored, and exit with 1 if there is any."""
    for id in missing_ids:
        print_notice(f"No item has the id {id!r}.")
    if missing_ids:
        raise click.exceptions.Exit(ExitCode.NEGATIVE_RESULT)
