"""One table for lshdb against one peer, on a build and on threshold queries."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tools.benchmarks.harness.report import Targets, format_seconds, print_table


class LibraryResult(NamedTuple):
    """Seconds for the build and for each query, and the ids that each query found."""

    library: str
    build: float
    single: float
    batch: float
    result_ids: Sequence[Sequence[Any]]


def print_peer_comparison(
    name: str,
    results: Sequence[LibraryResult],
    truth: Sequence[set[int]],
    targets: Targets,
    ratio: float,
) -> None:
    """Print `results`, with the target that the first is `ratio` times as fast as the last."""
    rows = []
    for result in results:
        correct_count = sum(
            len(expected.intersection(ids))
            for expected, ids in zip(truth, result.result_ids, strict=True)
        )
        wrong_count = sum(len(set(ids)) for ids in result.result_ids) - correct_count
        times = map(format_seconds, (result.build, result.single, result.batch))
        rows.append(
            [
                result.library,
                *times,
                f"{correct_count / sum(map(len, truth)):.3f}",
                f"{wrong_count:,}",
            ]
        )
    print(f"\n{len(truth):,} queries have {sum(map(len, truth)):,} matches.")
    print_table(["library", "build", "one query", "in a batch", "recall", "wrong hits"], rows)
    for measure in "build", "single", "batch":
        speedup = getattr(results[-1], measure) / getattr(results[0], measure)
        targets.check_at_least(f"{name}, {measure}", speedup, ratio)
