"""Time every public call and the main commands, for each kind of index, at several sizes.

The data is synthetic and seeded, and one item in twenty is a near copy of another. A cell is the
time of one call; single reads are timed on a second pass over their inputs. Standard error gets
every cell, as each scenario ends, and standard output gets the summary.

By default each call runs once for each kind; filters and commands run on the two scenarios with
metadata, and the matching functions on two of texts. --all-cells runs every combination.

A cell that exceeds --timeout is stopped and shown as "> 5 s". A dash marks one that was not
started, because it would clearly exceed that or because --time-limit had passed. The last table
lists the times that grew over four times as much as their job. The job is constant for a call on
one item, linear for a call on the whole index, and a square root for a search for the nearest.
"""

import argparse
import math
import sys
import time
from contextlib import closing, redirect_stdout

from tools.benchmarks.harness import add_choices, reset_path
from tools.benchmarks.matrix.calls import LOAD, READS, WRITES
from tools.benchmarks.matrix.commands import MATCHING_COMMANDS, READ_COMMANDS, WRITE_COMMANDS
from tools.benchmarks.matrix.matching import MATCHING
from tools.benchmarks.matrix.scenarios import SCENARIOS
from tools.benchmarks.matrix.tables import KINDS, SUMMARY_TABLES, print_scenario, print_summary
from tools.benchmarks.matrix.timings import (
    FAILED,
    SKIPPED,
    TIMED_OUT,
    Results,
    Timing,
    predict_timeout,
)
from tools.benchmarks.matrix.worker import CALLS, Worker


def select_default_calls(name: str) -> set[str]:
    """Return a scenario's calls: those of its summary tables, and the rest of their groups."""
    calls = {call for table in SUMMARY_TABLES if name in table.scenarios for call in table.calls}
    for group in {*MATCHING, *MATCHING_COMMANDS}, {*READ_COMMANDS, *WRITE_COMMANDS}:
        if not calls.isdisjoint(group):
            calls.update(group)
    if name in KINDS.scenarios:
        calls.update(READS, WRITES)
    return calls | {call for call in CALLS if "where" in call}


def time_cell(worker: Worker, call: str, size: int, timeout_seconds: float) -> Timing:
    try:
        return Timing(size, worker.time_call(size, call, timeout_seconds))
    except TimeoutError:
        return Timing(size, timeout_seconds, TIMED_OUT)
    except Exception as error:  # One broken call should not hide the other cells.
        print(f"{call} failed at {size:,} items: {error!r}", file=sys.stderr)
        return Timing(size, math.nan, FAILED)


def run_scenario(name: str, args: argparse.Namespace, deadline: float) -> dict[str, list[Timing]]:
    """Return each call's timings, by size."""
    scenario = SCENARIOS[name]
    selected = {LOAD} | {*args.calls} & (
        set(CALLS) if args.all_cells else select_default_calls(name)
    )
    timings: dict[str, list[Timing]] = {
        call: [] for call in CALLS if call in selected and CALLS[call].applies_to(scenario)
    }
    with closing(Worker(name, args.scratch / name)) as worker:
        for size in sorted({min(size, scenario.max_items or size) for size in args.sizes}):
            for call, previous in timings.items():
                timeout_seconds = args.timeout * CALLS[call].timeout_factor
                exponent = CALLS[call].get_growth_exponent(scenario)
                if time.monotonic() > deadline or predict_timeout(
                    previous, size, exponent, timeout_seconds
                ):
                    previous.append(Timing(size, math.nan, SKIPPED))
                else:
                    previous.append(time_cell(worker, call, size, timeout_seconds))
                if call == LOAD and previous[-1].status:
                    return timings
    return timings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sizes",
        type=lambda text: [int(float(size)) for size in text.split(",")],
        default=[100, 10_000, 1_000_000],
        metavar="N,N",
        help="numbers of items (default: 100,1e4,1e6)",
    )
    # In the order of the summary, so that --time-limit affects its last tables only.
    ordered_names = [name for table in SUMMARY_TABLES for name in table.scenarios]
    add_choices(parser, "--scenarios", dict.fromkeys([*ordered_names, *SCENARIOS]))
    add_choices(parser, "--calls", CALLS)
    parser.add_argument("--all-cells", action="store_true", help="run each call in every scenario")
    parser.add_argument(
        "--timeout",
        type=float,
        default=5,
        help="seconds for one cell; 2x for matching, 3x for a command, 30x for the load",
    )
    parser.add_argument(
        "--time-limit", type=float, default=math.inf, help="seconds after which no cell starts"
    )


def run(args: argparse.Namespace) -> None:
    deadline = time.monotonic() + args.time_limit
    results: Results = {}
    for name in args.scenarios:
        start = time.monotonic()
        results[name] = run_scenario(name, args, deadline)
        reset_path(args.scratch, name)
        with redirect_stdout(sys.stderr):
            print_scenario(name, results)
            print(f"\nThe scenario took {time.monotonic() - start:.0f} s.")
    print_summary(results)
    rows = [row for timings in results.values() for row in timings.values()]
    if failure_count := sum(timing.status == FAILED for row in rows for timing in row):
        raise SystemExit(f"{failure_count} cells failed; their errors are above.")
