"""The summary that docs/benchmarks/matrix.md holds, and the tables of every cell."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tools.benchmarks.harness import print_heading, print_table
from tools.benchmarks.matrix.calls import LOAD
from tools.benchmarks.matrix.scenarios import SCENARIOS
from tools.benchmarks.matrix.timings import Results, exceeds_expected_growth
from tools.benchmarks.matrix.worker import CALLS


class SummaryTable(NamedTuple):
    title: str
    scenarios: Sequence[str]
    calls: Sequence[str]
    # Otherwise a scenario has one column, for its largest size.
    has_all_sizes: bool = False


KINDS = SummaryTable(
    "Each kind, at the largest size",
    ["text", "set", "weighted", "cosine", "euclidean", "dot", "learned", "hamming"],
    [
        *(LOAD, "open-and-query", "get", "query", "query_many-each", "match_many-each"),
        *("duplicates", "insert", "insert-then-query", "upsert_many-100", "check", "compact"),
    ],
)
SUMMARY_TABLES = (
    KINDS,
    SummaryTable(
        "Items with metadata, by size",
        ["metadata", "cosine-metadata"],
        [
            *(LOAD, "query", "query-where-half", "query-where-thousandth", "count-where"),
            *("items-page-100", "update_meta", "update_meta_where", "delete_where"),
            *("lshdb-query", "lshdb-update", "lshdb-export", "lshdb-add", "lshdb-dedupe"),
        ],
        has_all_sizes=True,
    ),
    SummaryTable(
        "Matching, by size",
        ["one-line", "text"],
        [
            *("join-1000", "join-halves", "drop_duplicates", "drop_duplicates-jaccard"),
            *("decontaminate", "lshdb-join-1000", "lshdb-decontaminate"),
        ],
        has_all_sizes=True,
    ),
    SummaryTable(
        "Other shapes of data, at the largest size",
        ["long-documents", "one-line", "non-latin", "string-ids", "skewed-sets", "float16"],
        [LOAD, "query", "query_many-each", "duplicates"],
    ),
)


def print_summary_table(table: SummaryTable, results: Results) -> None:
    columns = [
        (name, timing.size)
        for name in table.scenarios
        if name in results
        for timing in results[name][LOAD][0 if table.has_all_sizes else -1 :]
    ]
    rows = []
    for call in table.calls:
        cells = [
            next((timing for timing in results[name].get(call, ()) if timing.size == size), None)
            for name, size in columns
        ]
        if any(cells):
            rows.append([call, *cells])
    headers = [f"{name}, {size:,}" if table.has_all_sizes else name for name, size in columns]
    if rows:
        print_heading(table.title)
        print_table(["call", *headers], rows)


def print_excess_growth(results: Results) -> None:
    """Print a row for each call whose time grew faster than its job in some scenario."""
    factors: dict[str, list[str]] = defaultdict(list)
    for name, timings in results.items():
        for call, row in timings.items():
            exponent = CALLS[call].get_growth_exponent(SCENARIOS[name])
            factors[call] += [
                f"{name} {current.status}{current.seconds / previous.seconds:,.0f}x"
                for previous, current in itertools.pairwise(row)
                if exceeds_expected_growth(previous, current, exponent)
            ]
    print_heading("Calls that grew faster than their job")
    print_table(
        ["call", "growth from one size to the next"],
        [[call, ", ".join(cells)] for call, cells in factors.items() if cells],
    )


def print_summary(results: Results) -> None:
    for table in SUMMARY_TABLES:
        print_summary_table(table, results)
    print_excess_growth(results)


def print_scenario(name: str, results: Results) -> None:
    title = f"{name}: {SCENARIOS[name].description}"
    print_summary_table(SummaryTable(title, [name], list(CALLS), has_all_sizes=True), results)
