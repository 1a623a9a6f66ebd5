"""The option --scoring: how the duplicates among the input records are found."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np

import lshdb
from lshdb.cli.options import require_threshold
from lshdb.cli.terminal import show_status, track_progress

scoring_option = click.option(
    "--scoring",
    "scoring_name",
    type=click.Choice(["jaccard", "tfidf"]),
    help="How texts are compared. tfidf is the score of `lshdb join`, for short records such as "
    "names, titles and addresses; it holds the texts in memory.  [default: jaccard]",
)
number_conflicts_option = click.option(
    "--allow-number-conflicts",
    is_flag=True,
    help="With --scoring tfidf, let two texts be duplicates although each has a number that the "
    "other lacks.",
)

type Scoring = IndexScoring | TfidfScoring


class IndexScoring:
    """Scores by the index kind, in a temporary index whose ids are record numbers."""

    def __init__(self, stack: ExitStack, options: dict[str, Any]) -> None:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="lshdb-"))
        self._db = stack.enter_context(lshdb.open(Path(directory, "scratch.lsh"), create=True))
        self.index = self._db.create_index("input", **options)
        self.spec = self.index.spec
        self.threshold = require_threshold(self.index, None)

    def find_duplicates(
        self, numbers: Iterator[int], values: Iterator[Any]
    ) -> Iterable[tuple[Any, Any, float]]:
        """Return (dropped number, kept number, score); the earlier of two duplicates is kept."""
        # Outside a transaction, a streaming write would first compile every kernel it could need.
        with self._db.transaction():
            self.index.insert_many(numbers, values)
        return track_progress(self.index.duplicates(), "duplicates")


class TfidfScoring:
    """Scores texts by TF-IDF cosine similarity, which depends on all of them."""

    index = None

    def __init__(self, threshold: float | None, allow_number_conflicts: bool) -> None:
        from lshdb.matching.duplicates import DEFAULT_TFIDF_THRESHOLD

        self.threshold = DEFAULT_TFIDF_THRESHOLD if threshold is None else threshold
        self._allow_number_conflicts = allow_number_conflicts
        self.spec = lshdb.Spec("text", family="tfidf", recall=1, threshold=self.threshold)

    def find_duplicates(
        self, numbers: Iterator[int], values: Iterator[Any]
    ) -> Iterable[tuple[Any, Any, float]]:
        from lshdb.matching.duplicates import find_tfidf_duplicates

        records = list(zip(numbers, values, strict=True))
        with show_status("comparing"):
            texts = [text for _, text in records]
            edges = find_tfidf_duplicates(texts, self.threshold, self._allow_number_conflicts)
        record_numbers = np.array([number for number, _ in records], np.int64)
        dropped, kept = record_numbers[edges.later], record_numbers[edges.earlier]
        return zip(dropped.tolist(), kept.tolist(), edges.scores.tolist(), strict=True)
