"""Time the engines on one corpus, and score what they find."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tools.benchmarks.harness import Corpus, Targets, time_best_of, time_per_call
from tools.benchmarks.jaccard.engines import Engine
from tools.benchmarks.jaccard.truth import GroundTruth

# A timing is not repeated once it has taken this many seconds in all.
TIME_BUDGET_SECONDS = 3.0


@dataclass
class Accuracy:
    """Hits counted against the oracle's."""

    expected: int = 0
    found: int = 0
    wrong: int = 0

    def add(self, engine: Engine, results: Sequence[Any], expected: Sequence[list[int]]) -> None:
        for hits, rows in zip(results, expected, strict=True):
            returned = set(engine.get_row_ids(hits))
            self.expected += len(rows)
            self.found += len(returned.intersection(rows))
            self.wrong += len(returned.difference(rows))

    @property
    def recall(self) -> float:
        return self.found / self.expected if self.expected else float("nan")

    def format_cells(self) -> list[str]:
        return [f"{self.recall:.4f} of {self.expected:,}", f"{self.wrong:,}"]


@dataclass
class Trial:
    corpus: Corpus
    args: argparse.Namespace
    targets: Targets
    truth: GroundTruth = field(init=False)

    def __post_init__(self) -> None:
        self.truth = GroundTruth(self.corpus, self.args.data)

    def format_label(self, measure: str) -> str:
        return f"{self.corpus.name}: {measure}"

    def time_build(self, engine: Engine) -> float:
        """Return the seconds to index the engine's corpus, and leave the index built."""
        return time_best_of(
            self.args.repeat, engine.build, TIME_BUDGET_SECONDS, prepare=engine.reset
        )[0]

    def time_queries(self, engine: Engine, batch: bool) -> tuple[float, Accuracy]:
        """Return the seconds per query, asked one by one or as one batch."""
        queries = self.truth.get_queries()[: engine.max_queries]
        if batch:
            seconds, results = time_best_of(
                self.args.repeat, lambda: engine.query_many(queries), TIME_BUDGET_SECONDS
            )
            seconds /= len(queries)
        else:
            seconds, results = time_per_call(
                self.args.repeat, engine.query, queries, TIME_BUDGET_SECONDS
            )
        matches = self.truth.get_matches(engine.unit)[: len(queries)]
        accuracy = Accuracy()
        accuracy.add(engine, results, [list(filter(engine.contains_row, rows)) for rows in matches])
        return seconds, accuracy


def warm_up(engine_type: type[Engine], corpus: Corpus, args: argparse.Namespace) -> None:
    """Load a library's code and start its threads, so that no timing pays for that."""
    engine = engine_type(corpus.take_prefix(1000, size=1e6), args.scratch)
    engine.reset()
    engine.build()
    engine.query(corpus.values[0])
    engine.query_many(corpus.values[:100])
    engine.close()
