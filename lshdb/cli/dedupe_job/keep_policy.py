"""The option --keep, which orders the records. Of two duplicates, the earlier one is kept."""

from typing import NamedTuple

import click

from lshdb.formats.dataset import DatasetReader
from lshdb.formats.sort_keys import FieldOrder


class KeepPolicy(NamedTuple):
    #: "first", "longest", "max" or "min".
    name: str
    field: str | None = None

    def make_field_order(self, reader: DatasetReader) -> FieldOrder | None:
        return FieldOrder.create(reader, self.field, self.name == "max") if self.field else None


def parse_keep_policy(_context: click.Context, _option: click.Parameter, text: str) -> KeepPolicy:
    match text.partition(":"):
        case ("first" | "longest") as name, "", "":
            return KeepPolicy(name)
        case ("max" | "min") as name, ":", field if field:
            return KeepPolicy(name, field)
    raise click.BadParameter(f"{text!r} is not first, longest, max:FIELD or min:FIELD")
