"""The command `lshdb curve`."""

import shutil
from pathlib import Path
from typing import Any

import click

from lshdb import tuning
from lshdb.cli.index_options import add_spec_options
from lshdb.cli.options import index_option, json_option, make_max_bytes_option, open_index
from lshdb.cli.terminal import format_bytes, print_fields, print_json, print_line, print_table
from lshdb.errors import SpecError
from lshdb.formats.atomic_output import publish_atomically

_MAX_PLOT_WIDTH = 91


def _parse_population(
    _context: click.Context, _option: click.Parameter, groups: tuple[str, ...]
) -> dict[float, float]:
    population: dict[float, float] = {}
    for group in groups:
        try:
            score, count = map(float, group.split(":"))
        except ValueError:
            raise click.BadParameter(f"{group!r} is not SCORE:COUNT, such as 0.7:10000") from None
        population[score] = population.get(score, 0) + count
    return population


@click.command()
@click.argument("database", metavar="[DB]", required=False, type=click.Path(path_type=Path))
@index_option
@click.option("--kind", metavar="KIND", help="The kind of values.  [default: text]")
@add_spec_options("threshold", "recall", "rows", "tables", "family")
@click.option("--bits", type=int, help="The length of the codes, for the kind hamming.")
@click.option("--skip", type=float, metavar="SCORE", help="The score of the items to exclude.")
@click.option(
    "--leak",
    type=float,
    metavar="FRACTION",
    help="The fraction of the items at --skip that may still be candidates.  [default: 0.01]",
)
@click.option("--items", type=click.IntRange(min=0), metavar="N", help="The number of items.")
@make_max_bytes_option("The maximum size of the tables for --items items, such as 2GB.")
@click.option(
    "--at",
    "scores",
    multiple=True,
    type=float,
    metavar="SCORE",
    help="Show the probability at this score. Repeatable.",
)
@click.option(
    "--population",
    multiple=True,
    metavar="SCORE:COUNT",
    callback=_parse_population,
    help="A query has COUNT items at SCORE; shows its expected candidates. Repeatable.",
)
@click.option(
    "--plot",
    "plot_path",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Draw the curve in a .svg, .png or .pdf file, not in the terminal.",
)
@json_option
def curve(
    database: Path | None,
    index_name: str | None,
    spec_options: dict[str, Any],
    items: int | None,
    scores: tuple[float, ...],
    population: dict[float, float],
    plot_path: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Show the probability of finding an item, by its score.

    The curve is that of a stored index, of --rows and --tables, or of the rows and tables that find
    the items at --threshold and exclude those at --skip. For the kind euclidean, distances are in
    bucket widths.
    """
    spec_options |= {name: value for name, value in options.items() if value is not None}
    if "leak" in spec_options and "skip" not in spec_options:
        raise click.UsageError("--leak is the fraction of the items at --skip; give that too")
    if database is None:
        if index_name is not None:
            raise click.UsageError("--index names an index of a database; give DB too")
        s_curve = tuning.curve(items=items, **spec_options)
    elif spec_options:
        flag = next(iter(spec_options)).replace("_", "-")
        raise click.UsageError(f"a stored index has its own curve; omit DB or --{flag}")
    else:
        s_curve, stored_count = _load_index_curve(database, index_name)
        items = stored_count if items is None else items
    listed_scores = {*scores, *population, s_curve.spec.threshold, options["skip"]}
    if not (scores or population):
        listed_scores.update(s_curve.points(11)[0])
    rounded_scores = {round(score, 12) for score in listed_scores if score is not None}
    probabilities = {score: s_curve.probability(score) for score in sorted(rounded_scores)}
    fields: dict[str, Any] = {
        "family": s_curve.spec.family,
        "rows": s_curve.rows,
        "tables": s_curve.tables,
        "half_found_at": s_curve.score_at(0.5),
        "bytes_per_item": s_curve.bytes(),
    }
    if items is not None:
        fields["table_bytes"] = s_curve.bytes(items)
    if population:
        fields["candidates"] = s_curve.candidates(population)
    if plot_path is not None:
        with publish_atomically(plot_path) as temporary_path:
            s_curve.save_plot(temporary_path)
    if as_json:
        points = [{"score": score, "chance": value} for score, value in probabilities.items()]
        print_json(fields | {"points": points})
        return
    if items is not None:
        fields["table_bytes"] = format_bytes(fields["table_bytes"])
    print_fields(fields)
    if plot_path is None:
        width = min(shutil.get_terminal_size().columns, _MAX_PLOT_WIDTH)
        for line in ["", *s_curve.plot(width).splitlines()]:
            print_line(line)
    print_line()
    print_table(["score", "chance"], probabilities.items())


def _load_index_curve(database: Path, index_name: str | None) -> tuple[tuning.Curve, int]:
    with open_index(database, index_name) as (_, index):
        spec, items = index.spec, len(index)
    if (s_curve := tuning.Curve.of(spec)) is None:
        raise SpecError(
            f"an index of the family {spec.family} has no fixed S-curve: each search widens until "
            "it meets its recall. `lshdb audit` measures that"
        )
    return s_curve, items
