"""The classic audio-fingerprint case, run through a real index beside the S-curve's formula.

A clip is a set of 38 features. Against one query clip, 10 stored clips score above 0.9, 10,000
score between 0.7 and 0.9, and the rest are spread evenly from sharing no feature to just under 0.7.
The index has 25 rows and 40 tables. Ten million clips take about 7 GB in the temporary directory.

    python -m tools.audio_fingerprints [--items 100000]
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lshdb
from lshdb.tuning import Curve, curve
from tools.benchmarks.harness import (
    describe_hardware,
    format_bytes,
    format_seconds,
    measure_disk_bytes,
    print_table,
)

ROWS, TABLES, THRESHOLD = 25, 40, 0.9
FEATURES = 38
QUERY = list(range(FEATURES))
# How many clips share so many features with the query. Sharing 36 would score exactly 0.9.
PLANTED = {37: 10, 35: 2500, 34: 2500, 33: 2500, 32: 2500}
ON_THRESHOLD = 36
PROBES = 2000
_CHUNK = 10_000


def compute_jaccard(shared: int) -> float:
    return shared / (2 * FEATURES - shared)


def draw_overlaps(items: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """For each clip, the number of features that it shares with the query."""
    planted = np.repeat(list(PLANTED), list(PLANTED.values()))
    others = rng.integers(min(PLANTED), size=items - len(planted))
    return rng.permutation(np.concatenate([planted, others]))


def draw_clips(overlaps: NDArray[np.int64], rng: np.random.Generator) -> Iterator[list[int]]:
    """A clip's feature `i` is the query's, or another number that leaves the remainder `i`."""
    for start in range(0, len(overlaps), _CHUNK):
        shared = overlaps[start : start + _CHUNK, None]
        indices = np.broadcast_to(QUERY, (len(shared), FEATURES))
        offsets = rng.integers(1, 1 << 26, indices.shape) * FEATURES
        yield from (indices + offsets * (rng.permuted(indices, axis=1) >= shared)).tolist()


def count_matches_by_overlap(index: lshdb.Index, overlaps: NDArray[np.int64]) -> Counter[int]:
    # A recall near 0 prevents further probing, so the hits are exactly the tables' candidates.
    hits = index.query(QUERY, threshold=0.2, recall=1e-17)
    return Counter(int(overlaps[int(hit.id)]) for hit in hits)


def count_matches_on_threshold(index: lshdb.Index, rng: np.random.Generator) -> int:
    """Query with other clips, each changed so as to score exactly 0.9 against its original."""
    ids = rng.choice(len(index), PROBES, replace=False).tolist()
    changed = FEATURES - ON_THRESHOLD
    queries = [
        [*rng.permutation(sorted(index[id].value))[changed:], *-rng.integers(1, 1 << 40, changed)]
        for id in ids
    ]
    results = index.query_many(queries)
    return sum(id in [hit.id for hit in hits] for id, hits in zip(ids, results, strict=True))


def _format_row(label: str, count: int, expected: float, actual: int) -> list[str]:
    rates = (f"{amount / count:.4g}" for amount in (expected, actual))
    return [label, f"{count:,}", f"{expected:,.1f}", f"{actual:,}", *rates]


def _format_rows(
    formula: Curve, counts: Counter[int], match_counts: Counter[int]
) -> Iterator[list[str]]:
    def format_group(label: str, overlaps: list[int]) -> list[str]:
        population = {compute_jaccard(shared): counts[shared] for shared in overlaps}
        hits = sum(match_counts[shared] for shared in overlaps)
        return _format_row(label, sum(population.values()), formula.candidates(population), hits)

    for shared in [*PLANTED, 31, 30]:
        yield format_group(f"{compute_jaccard(shared):.3f}", [shared])
    yield format_group(f"0 to {compute_jaccard(29):.3f}", list(range(30)))
    yield format_group("all", list(counts))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--items", type=int, default=10_000_000, help="the number of clips")
    parser.add_argument("--seed", type=int, default=0, help="of the clips and the hash functions")
    args = parser.parse_args(arguments)
    if args.items < (min_items := 2 * sum(PLANTED.values())):
        parser.error(
            f"--items must be at min_items {min_items}, to exceed the number of planted clips"
        )

    rng = np.random.default_rng(args.seed)
    overlaps = draw_overlaps(args.items, rng)
    formula = curve("set", rows=ROWS, tables=TABLES)
    options: dict[str, Any] = {
        "threshold": THRESHOLD,
        "recall": 0.94,
        "rows": ROWS,
        "tables": TABLES,
    }
    with (
        tempfile.TemporaryDirectory(prefix="lshdb-fingerprints-") as directory,
        lshdb.open(Path(directory, "clips.lsh"), create=True) as db,
    ):
        index = db.create_index("clips", "set", seed=args.seed, **options)
        start = time.perf_counter()
        index.insert_many(range(args.items), draw_clips(overlaps, rng))
        seconds, size = time.perf_counter() - start, measure_disk_bytes(db.path)
        match_counts, probed = (
            count_matches_by_overlap(index, overlaps),
            count_matches_on_threshold(index, rng),
        )
        explanation = min(
            (index.explain(QUERY) for _ in range(3)), key=lambda explained: explained.seconds
        )

    print(f"Measured on {describe_hardware()}.")
    print(
        f"Made and stored {args.items:,} clips in {format_seconds(seconds)}: {format_bytes(size)}."
    )
    rows = list(
        _format_rows(
            formula, Counter(dict(enumerate(np.bincount(overlaps).tolist()))), match_counts
        )
    )
    expected = PROBES * formula.probability(THRESHOLD)
    rows.append(_format_row("0.900, other queries", PROBES, expected, probed))
    print_table(["score", "clips", "expected", "candidates", "formula", "measured"], rows)
    print(
        f"\nThe query checked {explanation.candidates:,} candidates and returned "
        f"{len(explanation.hits)} clips in {format_seconds(explanation.seconds)}."
    )


if __name__ == "__main__":
    main()
