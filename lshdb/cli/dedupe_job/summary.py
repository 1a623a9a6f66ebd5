"""The terminal output of `lshdb dedupe`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import lshdb
from lshdb.cli.input_files import describe_value_fields
from lshdb.cli.terminal import format_count, format_preview, print_line, print_notice, print_table
from lshdb.formats.dataset import DatasetReader
from lshdb.report.groups import Removal, select_largest_groups

_MAX_GROUPS = 6
_MAX_MEMBERS = 4


def print_groups(
    removals: Sequence[Removal],
    spec: lshdb.Spec,
    fetch_items: Callable[[set[Any]], Mapping[Any, lshdb.Item]],
    with_values: bool,
) -> None:
    """Print the largest groups. A key that `fetch_items` omits is printed as the id."""
    groups, group_count = select_largest_groups(
        removals, _MAX_GROUPS, _MAX_MEMBERS, spec.is_distance
    )
    items = fetch_items({key for group in groups for one in group.members for key in one[:2]})
    headers = ["distance" if spec.is_distance else "score", "id", "value"][: 2 + with_values]

    def format_row(first_cell: str, key: Any) -> list[str]:
        cells = [first_cell, str(items[key].id if key in items else key)]
        return [*cells, format_preview(items[key].value, spec.kind)] if with_values else cells

    def iter_rows() -> Iterator[list[str]]:
        for index, (kept, size, members) in enumerate(groups):
            if index:
                yield [""]
            yield format_row("kept", kept)
            for dropped, _, score in reversed(members):
                yield format_row(f"{score:g}" if spec.bits else f"{score:.4f}", dropped)
            if size > len(members):
                yield ["", f"and {size - len(members):,} more"]

    print_table(headers, (cells + [""] * (len(headers) - len(cells)) for cells in iter_rows()))
    if groups:
        print_line()
    if group_count > len(groups):
        print_line(f"These are the {len(groups)} largest of {group_count:,} groups.")


def print_summary(
    counts: Mapping[str, int], reader: DatasetReader, threshold: float, are_removed: bool
) -> None:
    """`counts` has the keys of the JSON output."""
    noun = {"files": "file", "lines": "line"}.get(reader.readers[0].format, "record")
    records = format_count(counts["records"], noun)
    if are_removed:
        message = f"Kept {counts['kept']:,} of {records} and removed {counts['removed']:,}"
    else:
        message = f"Found {format_count(counts['removed'], 'duplicate')} among {records}"
    if counts["known"]:
        message += f", {counts['known']:,} of them already in a database"
    if counts["records"]:
        location = f" in {describe_value_fields(reader)}" if reader.value_fields else ""
        message += f" ({reader.kind}{location}, threshold {threshold:g})"
    print_notice(f"{message}.")
