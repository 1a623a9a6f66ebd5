"""The HTML report of `lshdb join` and `lshdb decontaminate`: pairs of texts side by side."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lshdb.report.charts import make_score_histogram
from lshdb.report.differences import compare_texts
from lshdb.report.rendering import render_template

#: The number of pairs that a section should have at most.
MAX_SECTION_PAIRS = 25


class TextPair(NamedTuple):
    left_label: str
    left_text: str
    right_label: str
    right_text: str
    score: float


class Section(NamedTuple):
    title: str
    description: str
    pairs: Sequence[TextPair]


class MatchReport(NamedTuple):
    title: str
    score_description: str
    counts: Mapping[str, int]
    threshold: float
    scores: ArrayLike
    sections: Sequence[Section]

    def render(self) -> bytes:
        scores = np.asarray(self.scores, np.float64)
        return render_template(
            "matches.html",
            report=self,
            score_chart=len(scores) and make_score_histogram(scores, self.threshold, 1),
            compare_texts=compare_texts,
        )
