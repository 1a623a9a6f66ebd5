"""The geometry of the report's charts; the template draws them as SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Floats

# The plotting area. The template reserves a margin for the labels around it.
WIDTH = 300
HEIGHT = 150

_SCORE_BINS = 20
_MAX_LABELS = 6
_LETTER_WIDTH = 7


class Tick(NamedTuple):
    offset: float
    label: str


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    title: str


class Chart(NamedTuple):
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    bars: Sequence[Bar] = ()
    line: str = ""
    marker: float | None = None


def make_curve_chart(
    scores: Sequence[float], probabilities: Sequence[float], threshold: float | None
) -> Chart:
    """Plot probabilities against ascending scores, with a marker at the threshold."""
    low, high = scores[0], scores[-1]

    def get_x(score: float) -> float:
        return round(WIDTH * (score - low) / (high - low), 1)

    points = zip(scores, probabilities, strict=True)
    labelled = [low + (high - low) * step / 5 for step in range(6)]
    return Chart(
        [Tick(get_x(score), f"{score:.3g}") for score in labelled],
        [Tick(HEIGHT * (1 - step / 4), f"{step / 4:.0%}") for step in range(5)],
        line=" ".join(
            f"{get_x(score)},{HEIGHT * (1 - probability):.1f}" for score, probability in points
        ),
        marker=None if threshold is None else get_x(threshold),
    )


def make_bar_chart(labels: Sequence[str], counts: Sequence[int], *, logarithmic: bool) -> Chart:
    """Plot one labelled bar for each count; at least one count must be positive."""
    if logarithmic:
        decades = max(1, math.ceil(math.log10(max(counts))))
        levels = [10**power for power in range(0, decades + 1, 1 + decades // _MAX_LABELS)]
    else:
        unit = 10 ** math.floor(math.log10(max(counts) / 4)) if max(counts) > 4 else 1
        step = next(unit * m for m in (1, 2, 5, 10) if 4 * unit * m >= max(counts))
        levels = list(range(0, max(counts) + step, step))

    top: int = levels[-1]

    def get_y(count: int) -> float:
        if not logarithmic:
            return round(HEIGHT * (1 - count / top), 1)
        # The axis starts below 1, so that a count of 1 shows.
        return round(HEIGHT * (1 - (math.log10(count) + 0.5) / (decades + 0.5)), 1)

    width = WIDTH / len(counts)
    label_width = max(WIDTH / _MAX_LABELS, _LETTER_WIDTH * (max(map(len, labels)) + 1))
    label_stride = math.ceil(label_width / width)
    return Chart(
        [
            Tick(round((index + 0.5) * width, 1), labels[index])
            for index in range(0, len(labels), label_stride)
        ],
        [Tick(get_y(level), _abbreviate_count(level)) for level in levels],
        [
            Bar(
                round(index * width, 1),
                min(get_y(count), HEIGHT - 1),
                width,
                f"{labels[index]}: {count:,}",
            )
            for index, count in enumerate(counts)
            if count
        ],
    )


def make_score_histogram(
    scores: Floats, low: float, high: float, *, is_integer: bool = False
) -> Chart:
    """Bins are centred on round scores, so that identical items get a bar labelled 1 or 0."""
    if not low < high:
        return make_bar_chart([f"{high:g}"], [len(scores)], logarithmic=False)
    step_count = _SCORE_BINS
    if is_integer:
        bin_width = math.ceil(high / step_count)
        step_count = math.ceil(high / bin_width)
        high = step_count * bin_width
    centres = np.linspace(low, high, step_count + 1)
    bins = np.rint((scores.clip(low, high) - low) / (high - low) * step_count).astype(int)
    counts = np.bincount(bins, minlength=len(centres)).tolist()
    return make_bar_chart([f"{centre:.4g}" for centre in centres], counts, logarithmic=False)


def _abbreviate_count(count: int) -> str:
    for size, suffix in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if count >= size:
            return f"{count / size:g}{suffix}"
    return str(count)
