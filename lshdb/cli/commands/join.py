"""The command `lshdb join`."""

import csv
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np

import lshdb
from lshdb.cli.input_files import INPUT_PATH, add_file_options, format_input_name
from lshdb.cli.options import Command, json_option
from lshdb.cli.output_files import (
    OUTPUT_PATH,
    STANDARD_OUTPUT,
    check_outputs,
    report_option,
    stage_outputs,
)
from lshdb.cli.terminal import (
    format_count,
    format_preview,
    print_json,
    print_notice,
    print_table,
    show_status,
)
from lshdb.formats.base import InputError, ReadOptions
from lshdb.formats.dataset import DatasetReader
from lshdb.formats.detection import get_format_from_name
from lshdb.formats.fields import format_names
from lshdb.formats.table_writer import write_table
from lshdb.matching.fuzzy_join import DEFAULT_JOIN_THRESHOLD, name_joined_columns

type _Match = tuple[int, int, float]

# The report also shows the pairs that miss the threshold by at most this.
_NEAR_MISS_MARGIN = 0.1
_PREVIEW_ROWS = 20
_PREVIEW_CHARACTERS = 50


def _split_column_names(
    _context: click.Context, _option: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    return tuple(name for names in csv.reader(values, skipinitialspace=True) for name in names)


def _make_columns_option(flag: str, help_text: str) -> Callable[[Command], Command]:
    return click.option(
        flag, multiple=True, metavar="A,B,...", callback=_split_column_names, help=help_text
    )


class _Input:
    """One side of the join. Only its compared texts stay in memory; records are read again."""

    def __init__(self, name: str, reader: DatasetReader) -> None:
        self.name = format_input_name(name)
        self.texts: list[str] = []
        self._reader = reader
        column_names: dict[str, Any] = {}
        for text, record in reader.read_records():
            self.texts.append(text)
            column_names.update(record)
        self.column_names = list(column_names)
        for notice in reader.get_notices():
            print_notice(notice)
        # An empty pipe is valid, as for any filter.
        if not any(self.texts) and (self.texts or name != "-"):
            raise InputError(f"{self.name} has no text to compare; check the input and --on")

    def iter_rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield each record's values, in the order of `column_names`."""
        expected_texts = iter(self.texts)
        for text, record in self._reader.read_records():
            if text != next(expected_texts, None):
                break
            yield tuple(map(record.get, self.column_names))
        else:
            if next(expected_texts, None) is None:
                return
        raise InputError(f"{self.name} changed while it was being read; run again")


@click.command()
@click.argument("left", type=INPUT_PATH)
@click.argument("right", type=INPUT_PATH)
@_make_columns_option(
    "--on", "The columns to compare. Repeatable.  [default: one with a usual name]"
)
@_make_columns_option("--left-on", "The columns of LEFT, instead of --on.")
@_make_columns_option("--right-on", "The columns of RIGHT, instead of --on.")
@click.option(
    "-o",
    "--output",
    type=OUTPUT_PATH,
    metavar="FILE",
    help="Write the joined rows, in the format that the name gives, or - for JSON Lines on "
    "standard output.",
)
@click.option(
    "--how",
    type=click.Choice(["inner", "left"]),
    default="inner",
    show_default=True,
    help="left also writes the rows of LEFT that have no match.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    default=DEFAULT_JOIN_THRESHOLD,
    show_default=True,
    help="The lowest score of a match.",
)
@click.option(
    "-k",
    type=click.IntRange(0),
    default=1,
    show_default=True,
    help="The number of matches for each row of LEFT, or 0 for all.",
)
@click.option(
    "--one-to-one/--no-one-to-one",
    default=None,
    help="Use each row of RIGHT at most once.  [default: if -k is 1]",
)
@report_option
@add_file_options
@json_option
def join(
    left: str,
    right: str,
    on: tuple[str, ...],
    left_on: tuple[str, ...],
    right_on: tuple[str, ...],
    output: Path | None,
    how: str,
    threshold: float,
    k: int,
    one_to_one: bool | None,
    report: Path | None,
    read_options: ReadOptions,
    as_json: bool,
) -> None:
    """Match the rows of two tables by similar text.

    LEFT and RIGHT are anything that `lshdb add` reads. The score is the exact cosine similarity of
    TF-IDF character trigrams. The output has the columns of LEFT, those of RIGHT, and the score.
    Without -o, the first matches are printed.
    """
    if left == right == "-":
        raise click.UsageError("only one of LEFT and RIGHT can be standard input")
    if one_to_one and k != 1:
        raise click.UsageError(f"--one-to-one needs -k 1, not -k {k}")
    check_outputs({"--output": output, "--report": report}, [left, right], as_json=as_json)
    if output and get_format_from_name(output.name) in ("csv", "tsv"):
        # Parsing a cell as a number would change it, such as the section "1.10" to 1.1.
        read_options = replace(read_options, all_strings=True)
    with ExitStack() as stack:

        def read_input(name: str, columns: tuple[str, ...], flag: str) -> _Input:
            options = replace(
                read_options,
                text_field=columns or on or None,
                text_field_flag=flag if columns else "--on",
            )
            reader = stack.enter_context(DatasetReader([name], options, "text", rereadable=True))
            side = _Input(name, reader)
            if not options.text_field and reader.value_fields:
                names = format_names(reader.value_fields)
                print_notice(f"Comparing {names} of {side.name}; --on selects other columns.")
            return side

        with show_status("reading"):
            inputs = (
                read_input(left, left_on, "--left-on"),
                read_input(right, right_on, "--right-on"),
            )
        # Lowering the threshold only adds matches, so one join also finds the near misses.
        min_score = max(0, threshold - _NEAR_MISS_MARGIN) if report else threshold
        with show_status("joining"):
            result = lshdb.join(
                inputs[0].texts,
                inputs[1].texts,
                threshold=min_score,
                k=k or None,
                one_to_one=one_to_one,
            )
        is_match = result.scores >= threshold
        counts = {
            "left_rows": len(inputs[0].texts),
            "right_rows": len(inputs[1].texts),
            "matches": int(is_match.sum()),
            "unmatched_left_rows": len(inputs[0].texts) - len(np.unique(result.left[is_match])),
        }
        matches = (match for match in result if match[2] >= threshold)
        with stage_outputs() as stage_output:
            if output:
                write_table(
                    stage_output(output),
                    name_joined_columns(inputs[0].column_names, inputs[1].column_names),
                    _iter_joined_rows(*inputs, matches, set(result.right.tolist()), how == "left"),
                )
            if report:
                stage_output(report).write_bytes(_render_report(*inputs, result, threshold, counts))
    if as_json:
        print_json(counts | {"threshold": threshold})
        return
    if not output and report != STANDARD_OUTPUT:
        _print_preview(*inputs, matches)
    matched_count = counts["left_rows"] - counts["unmatched_left_rows"]
    print_notice(
        f"Matched {matched_count:,} of {format_count(counts['left_rows'], 'row')} in "
        f"{inputs[0].name} at threshold {threshold:g}."
    )
    if counts["matches"] and not (output or report):
        print_notice(
            "Next: -o FILE writes the joined rows, and --report FILE.html shows weak matches."
        )


def _iter_joined_rows(
    left: _Input, right: _Input, matches: Iterator[_Match], right_rows: set[int], is_left_join: bool
) -> Iterator[tuple[Any, ...]]:
    right_values = {
        row: values for row, values in enumerate(right.iter_rows()) if row in right_rows
    }
    nulls = (None,) * (len(right.column_names) + 1)
    match = next(matches, None)
    for row, values in enumerate(left.iter_rows()):
        if is_left_join and not (match and match[0] == row):
            yield values + nulls
        while match and match[0] == row:
            yield *values, *right_values[match[1]], match[2]
            match = next(matches, None)


def _print_preview(left: _Input, right: _Input, matches: Iterator[_Match]) -> None:
    print_table(
        ["score", left.name, right.name],
        (
            (
                score,
                format_preview(left.texts[left_row], "text")[:_PREVIEW_CHARACTERS],
                format_preview(right.texts[right_row], "text"),
            )
            for left_row, right_row, score in islice(matches, _PREVIEW_ROWS)
        ),
    )


def _render_report(
    left: _Input, right: _Input, result: lshdb.JoinResult, threshold: float, counts: dict[str, int]
) -> bytes:
    from lshdb.report.matches import MAX_SECTION_PAIRS, MatchReport, Section, TextPair

    def make_pair(index: int) -> TextPair:
        left_row, right_row = result.left[index], result.right[index]
        return TextPair(
            f"{left.name}, record {left_row + 1:,}",
            left.texts[left_row],
            f"{right.name}, record {right_row + 1:,}",
            right.texts[right_row],
            result.scores[index],
        )

    order = np.argsort(result.scores, kind="stable")
    near_misses, matches = np.split(order, [np.count_nonzero(result.scores < threshold)])
    sections = [
        Section(
            "Weakest matches",
            "If these are wrong, raise --threshold.",
            list(map(make_pair, matches[:MAX_SECTION_PAIRS])),
        ),
        Section(
            "Just below the threshold",
            "These are not in the output. If they are right, lower --threshold.",
            list(map(make_pair, near_misses[::-1][:MAX_SECTION_PAIRS])),
        ),
    ]
    return MatchReport(
        f"Join of {left.name} and {right.name}",
        "Exact cosine similarity of TF-IDF character trigrams",
        counts,
        threshold,
        result.scores[matches],
        sections,
    ).render()
