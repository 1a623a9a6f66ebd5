"""The command `lshdb compile`."""

import sys
import time
from pathlib import Path

import click

import lshdb
from lshdb.cli.options import json_option
from lshdb.cli.terminal import format_count, open_progress_bar, print_json, print_line
from lshdb.common.spec import KINDS


@click.command()
@click.option(
    "--kind",
    "kinds",
    type=click.Choice(KINDS),
    multiple=True,
    help="Compile only what this kind of index needs. Repeatable. [default: all kinds]",
)
@click.option(
    "--cpu",
    "cpus",
    metavar="LEVEL",
    multiple=True,
    default=["native"],
    show_default=True,
    help="native, or a level that other machines can run: x86-64, x86-64-v2, x86-64-v3, "
    "x86-64-v4 or armv8-a. Repeatable.",
)
@click.option(
    "-o",
    "--output",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write to this directory; set LSHDB_CACHE_DIR to it to use the kernels. "
    "[default: LSHDB_CACHE_DIR, or inside the package]",
)
@json_option
def compile(
    kinds: tuple[str, ...], cpus: tuple[str, ...], output_directory: Path | None, as_json: bool
) -> None:
    """Compile the kernels now, so that no later call has to."""
    start_time = time.perf_counter()
    bar = open_progress_bar("compiling", unit=" kernels", disable=not sys.stderr.isatty())
    kernel_count = 0

    def update_progress(finished_count: int, total_count: int) -> None:
        nonlocal kernel_count
        kernel_count = bar.total = total_count
        bar.update()

    directory = lshdb.compile_kernels(
        kinds or None, output_directory=output_directory, cpu=cpus, progress=update_progress
    )
    bar.close()
    seconds = time.perf_counter() - start_time
    if as_json:
        print_json({"directory": str(directory), "kernels": kernel_count, "seconds": seconds})
    else:
        print_line(f"{format_count(kernel_count, 'kernel')} ready in {directory} ({seconds:.1f} s)")
