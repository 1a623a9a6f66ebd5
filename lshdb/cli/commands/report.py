"""The command `lshdb report`."""

from pathlib import Path

import click

from lshdb.cli.options import (
    database_argument,
    index_option,
    open_index,
    recall_option,
    require_threshold,
    threshold_option,
)
from lshdb.cli.output_files import OUTPUT_PATH, check_outputs, stage_outputs
from lshdb.cli.terminal import format_count, print_notice, track_progress


@click.command()
@database_argument
@click.option(
    "-o",
    "--output",
    type=OUTPUT_PATH,
    required=True,
    metavar="FILE",
    help="The HTML file to write, or - for standard output.",
)
@index_option
@threshold_option
@recall_option
def report(
    database: Path,
    output: Path,
    index_name: str | None,
    threshold: float | None,
    recall: float | None,
) -> None:
    """Write an HTML report of an index's duplicates.

    The page is self-contained. It shows the S-curve, the sizes of the buckets, the scores of the
    duplicates, and the largest groups side by side with their differences marked.
    """
    from lshdb.report.page import ReportData, render_report

    check_outputs({"--output": output}, [database])
    with open_index(database, index_name) as (db, index), db.snapshot():
        threshold = require_threshold(index, threshold)
        duplicates = track_progress(index.duplicates(threshold, recall=recall), "duplicates")
        data = ReportData(
            title=db.path.name if len(list(db)) == 1 else f"{db.path.name} ({index.name})",
            index=index,
            item_count=len(index),
            threshold=threshold,
            duplicates=list(duplicates),
            fetch_items=lambda ids: {id: index[id] for id in ids},
        )
        with stage_outputs() as stage_output:
            stage_output(output).write_bytes(render_report(data))
    duplicate_count = format_count(len(data.duplicates), "duplicate")
    print_notice(f"Found {duplicate_count} in {format_count(data.item_count, 'item')}.")
