"""The command `lshdb decontaminate`."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click

import lshdb
from lshdb.cli.input_files import INPUT_PATH, add_input_options, read_with_progress
from lshdb.cli.options import json_option
from lshdb.cli.output_files import (
    DATASET_OUTPUT_PATH,
    OUTPUT_PATH,
    STANDARD_OUTPUT,
    check_outputs,
    plan_dataset_output,
    report_option,
    stage_outputs,
)
from lshdb.cli.terminal import format_count, format_preview, print_json, print_notice, print_table
from lshdb.formats.base import Id, InputError, ReadOptions
from lshdb.formats.dataset import DatasetReader, InputBatch
from lshdb.formats.fields import format_names
from lshdb.formats.table_writer import write_table
from lshdb.matching.decontamination import (
    DEFAULT_CONTAMINATION_THRESHOLD,
    MIN_CONTAMINATION_THRESHOLD,
)

_EXAMPLE_COUNT = 25


class _Item(NamedTuple):
    path: str
    id: Id
    text: str


class _Removal(NamedTuple):
    id: Id
    item_index: int
    score: float


class _Scan:
    """Reads the corpus once. It holds one byte for each record, and the ids of the dropped ones."""

    def __init__(self, reader: DatasetReader, decontaminator: lshdb.Decontaminator) -> None:
        self.keep_mask = bytearray()
        self.removals: list[_Removal] = []
        #: The lowest-scoring removals, as a heap of (-score, -index in `removals`, record text).
        self.examples: list[tuple[float, int, str]] = []
        pending_batches: deque[InputBatch] = deque()

        def iter_texts() -> Iterator[Sequence[str]]:
            for batch in read_with_progress(reader, "scanning"):
                pending_batches.append(batch)
                yield batch.values

        for matches in decontaminator.scan_batches(iter_texts()):
            batch, start_row = pending_batches.popleft(), len(self.keep_mask)
            self.keep_mask += b"\1" * len(batch.ids)
            for row, item_index, score in matches:
                self.keep_mask[row] = False
                example = -score, -len(self.removals), batch.values[row - start_row]
                heapq.heappush(self.examples, example)
                if len(self.examples) > _EXAMPLE_COUNT:
                    heapq.heappop(self.examples)
                self.removals.append(_Removal(batch.ids[row - start_row], item_index, score))


class _VariadicBenchmarkCommand(click.Command):
    """Gives `--benchmark` every file that follows it, so a shell glob adds none to the corpus."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        for argument in args:
            if argument.startswith("--benchmark="):
                expanded_args += argument.split("=", 1)
                continue
            follows_benchmark = expanded_args[-2:-1] == ["--benchmark"]
            if follows_benchmark and not argument.startswith("-"):
                expanded_args.append("--benchmark")
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)


@click.command(cls=_VariadicBenchmarkCommand)
@click.argument("corpus", metavar="CORPUS...", nargs=-1, required=True, type=INPUT_PATH)
@click.option(
    "--benchmark",
    "benchmarks",
    multiple=True,
    required=True,
    type=INPUT_PATH,
    metavar="FILE...",
    help="The test items: every file up to the next option.",
)
@click.option(
    "--benchmark-field",
    "benchmark_fields",
    multiple=True,
    metavar="NAME",
    help="The field with an item's text. Repeat it to join several.  "
    "[default: one with a usual name]",
)
@click.option(
    "-o",
    "--output",
    "output_name",
    type=DATASET_OUTPUT_PATH,
    help="Where the kept records go: a file, a new directory, or - for standard output.",
)
@click.option(
    "--removed",
    type=OUTPUT_PATH,
    metavar="FILE",
    help="List each dropped id with its benchmark, item and score, in the format of the name.",
)
@report_option
@click.option(
    "--threshold",
    type=click.FloatRange(MIN_CONTAMINATION_THRESHOLD, 1),
    default=DEFAULT_CONTAMINATION_THRESHOLD,
    show_default=True,
    help="The lowest score of a match: 1 minus the word edits per word of the item.",
)
@add_input_options
@json_option
def decontaminate(
    corpus: tuple[str, ...],
    benchmarks: tuple[str, ...],
    benchmark_fields: tuple[str, ...],
    output_name: str | None,
    removed: Path | None,
    report: Path | None,
    threshold: float,
    read_options: ReadOptions,
    as_json: bool,
) -> None:
    """Copy a corpus without the records that contain test items.

    CORPUS and the benchmarks are anything that `lshdb add` reads; the input options apply to
    CORPUS. A record is dropped if a passage of it is an item, verbatim or lightly edited. An item
    of under 10 words must occur verbatim, and one of under 3 must be the whole record.
    """
    if (*corpus, *benchmarks).count("-") > 1:
        raise click.UsageError("only one input can be standard input")
    corpus_options = replace(read_options, with_meta=False)
    with DatasetReader(corpus, corpus_options, "text", rereadable=bool(output_name)) as reader:
        output = plan_dataset_output(output_name, reader) if output_name else None
        outputs = {"--output": output and output.path, "--removed": removed, "--report": report}
        is_directory = bool(output and output.is_directory)
        check_outputs(outputs, [*corpus, *benchmarks], is_directory=is_directory, as_json=as_json)
        items = [item for name in benchmarks for item in _read_items(name, benchmark_fields)]
        scan = _Scan(reader, lshdb.Decontaminator([item.text for item in items], None, threshold))
        record_counts = Counter(removal.item_index for removal in scan.removals)
        counts = {
            "records": len(scan.keep_mask),
            "kept": len(scan.keep_mask) - len(scan.removals),
            "removed": len(scan.removals),
            "items": len(items),
            "items_found": len(record_counts),
        }
        with stage_outputs() as stage_output:
            if output:
                temporary_path = stage_output(output.path)
                reader.write_kept_records(scan.keep_mask, temporary_path, as_directory=is_directory)
            if removed:
                write_table(
                    stage_output(removed),
                    ("dropped", "benchmark", "item", "score"),
                    ((id, *items[index][:2], score) for id, index, score in scan.removals),
                )
            if report:
                stage_output(report).write_bytes(_render_report(scan, items, threshold, counts))
    if as_json:
        print_json(counts | {"threshold": threshold})
        return
    if not (output or removed or report == STANDARD_OUTPUT):
        print_table(
            ["records", "item", "text"],
            (
                (count, items[index].id, format_preview(items[index].text, "text"))
                for index, count in record_counts.most_common(_EXAMPLE_COUNT)
            ),
        )
    fields = f" in {format_names(reader.value_fields)}" if reader.value_fields else ""
    print_notice(
        f"{'Removed' if output else 'Found'} {counts['removed']:,} of "
        f"{format_count(counts['records'], 'record')}, which contain "
        f"{counts['items_found']:,} of {format_count(len(items), 'test item')}{fields}."
    )


def _read_items(name: str, fields: tuple[str, ...]) -> list[_Item]:
    options = ReadOptions(
        text_field=fields or None,
        with_meta=False,
        text_field_flag="--benchmark-field",
        fallback_text_fields=("problem", "prompt", "instruction"),
    )
    items: list[_Item] = []
    try:
        with DatasetReader([name], options, "text") as reader:
            for batch in reader.read_batches():
                items += (_Item(name, *item) for item in zip(batch.ids, batch.values, strict=True))
    except InputError as error:
        error.add_note(
            "Input options other than --benchmark-field apply only to CORPUS; save a benchmark "
            "that needs one as UTF-8 JSON Lines, or as CSV with a header."
        )
        raise
    for notice in reader.get_notices():
        print_notice(notice)
    if not items:
        raise InputError(f"the benchmark {name} has no item with any text")
    return items


def _render_report(
    scan: _Scan, items: Sequence[_Item], threshold: float, counts: dict[str, int]
) -> bytes:
    from lshdb.report.differences import extract_passage
    from lshdb.report.matches import MatchReport, Section, TextPair

    pairs = []
    for _, negated_index, text in sorted(scan.examples, reverse=True):
        id, item_index, score = scan.removals[-negated_index]
        item = items[item_index]
        passage = extract_passage(text, item.text)
        pairs.append(TextPair(f"item {item.id}", item.text, f"record {id}", passage, score))
    description = "If these records do not contain their items, raise --threshold."
    file_names = dict.fromkeys(Path(item.path).name for item in items)
    return MatchReport(
        f"Decontamination against {', '.join(file_names)}",
        "The score is 1 minus the word edits per word of the item",
        counts,
        threshold,
        [removal.score for removal in scan.removals],
        [Section("Weakest matches", description, pairs)],
    ).render()
