"""Types for the metadata columns of delimited files, whose cells are all strings.

A column is numeric only if every value in every file is written as a plain number,
so postal codes such as "01234" and long account numbers remain strings.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import filterfalse
from typing import Any, NamedTuple

STRING = "string"


class _NumberType(NamedTuple):
    matches: Callable[[str], object]
    parse: Callable[[str], int | float]


def _make_float_type(decimal_mark: str, group_mark: str) -> _NumberType:
    fraction = rf"[{decimal_mark}][0-9]{{1,20}}"
    plain = rf"(0|[1-9][0-9]{{0,14}})({fraction})?([eE][-+][0-9]{{1,2}})?"
    grouped = rf"[1-9][0-9]{{0,2}}([{group_mark}'\xa0\u202f][0-9]{{3}}){{1,4}}({fraction})?"
    # Without a fraction, digits grouped by spaces are more likely a telephone number.
    spaced = rf"[1-9][0-9]{{0,2}}( [0-9]{{3}}){{1,4}}{fraction}"
    table = str.maketrans(decimal_mark, ".", f"{group_mark}'\xa0\u202f ")
    matches = re.compile(rf"\s*-?({plain}|{grouped}|{spaced})\s*").fullmatch
    return _NumberType(matches, lambda cell: float(cell.translate(table)))


# In order of preference.
_NUMBER_TYPES = {
    "integer": _NumberType(re.compile(r"\s*(0|-?[1-9][0-9]{0,17})\s*").fullmatch, int),
    "float": _make_float_type(".", ","),
    "decimal-comma": _make_float_type(",", "."),
}
# How R, pandas, databases and spreadsheets write a missing number.
is_null_marker = re.compile(r"(?i)\s*(|-|n/?a|nan|null|none|\\N|#[a-z/0]+[!?]?)\s*").fullmatch


def infer_column_types(
    batches: Iterable[Mapping[str, list[str | None]]],
) -> tuple[dict[str, str], list[str]]:
    """Return the type of each column that has a value, and notices about mostly numeric ones."""
    candidates: dict[str, list[str]] = {}
    # For each column, a cell that prevents or may prevent a numeric type.
    examples: dict[str, str] = {}
    for batch in batches:
        for name, column in batch.items():
            if candidates.get(name) == []:
                continue
            cells = [cell for cell in dict.fromkeys(column) if cell and not is_null_marker(cell)]
            if not cells:
                continue
            previous = candidates.get(name, list(_NUMBER_TYPES))
            remaining = [one for one in previous if all(map(_NUMBER_TYPES[one].matches, cells))]
            if remaining:
                example = next((cell for cell in cells if "," in cell), None)
            else:
                others = list(filterfalse(_NUMBER_TYPES["float"].matches, cells))
                is_mostly_numeric = name in candidates or 2 * len(others) <= len(cells)
                example = others[0] if others and is_mostly_numeric else None
            candidates[name] = remaining
            if example:
                examples[name] = example
    types = {}
    for name, type_names in candidates.items():
        # "1,234" has either a decimal comma or a thousands separator.
        is_ambiguous = len(type_names) > 1 and name in examples
        types[name] = type_names[0] if type_names and not is_ambiguous else STRING
    notices = [
        f"The column {name!r} is read as strings, not numbers, because of {cell[:40]!r}."
        for name, cell in examples.items()
        if types[name] == STRING
    ]
    return types, notices


def merge_column_types(stored: Mapping[str, str], inferred: Mapping[str, str]) -> dict[str, str]:
    """Keep a column string-typed, or numeric, if an index already stores it so."""
    merged = {**stored, **inferred}
    for name, type_name in stored.items():
        if STRING in (type_name, merged[name]):
            merged[name] = type_name
    return merged


def convert_cell(cell: Any, type_name: str) -> Any:
    """In a numeric column, a null marker becomes None, and any other text remains a string."""
    if type_name not in _NUMBER_TYPES or not isinstance(cell, str):
        return cell
    matches, parse = _NUMBER_TYPES[type_name]
    return parse(cell) if matches(cell) else None if is_null_marker(cell) else cell


def apply_column_types(records: list[dict[str, Any]], types: Mapping[str, str]) -> None:
    """Convert the cells of `records` in place."""
    for name, type_name in types.items():
        for record in records if type_name in _NUMBER_TYPES else ():
            if name in record:
                record[name] = convert_cell(record[name], type_name)
