"""Plots of a probability against evenly spaced scores, as text or as an image file."""

import os
from collections.abc import Sequence
from pathlib import Path

from lshdb.errors import InvalidValueError, make_missing_extra_error

#: The columns that the labels of a text plot take.
MARGIN = 10

_LINE_COUNT = 13
_SUFFIXES = (".svg", ".png", ".pdf")


def draw_text_plot(
    scores: Sequence[float], probabilities: Sequence[float], marker: float | None
) -> str:
    """Draw an ASCII plot with one column per score and a dotted line at `marker`."""
    last_column, span = len(scores) - 1, scores[-1] - scores[0]
    marker_column = None if marker is None else round(last_column * (marker - scores[0]) / span)
    point_levels = [round(probability * (_LINE_COUNT - 1)) for probability in probabilities]
    lines = []
    for level in reversed(range(_LINE_COUNT)):
        cells = [
            "*" if point_level == level else ":" if column == marker_column else " "
            for column, point_level in enumerate(point_levels)
        ]
        label = f"{level / (_LINE_COUNT - 1):.0%}" if level % 3 == 0 else ""
        lines.append(f"{label:>4} |{''.join(cells)}".rstrip())
    axis, labels = ["-"] * len(scores), ""
    ticks = 5 if last_column >= 40 else 2
    for tick in range(ticks + 1):
        column, label = round(last_column * tick / ticks), f"{scores[0] + span * tick / ticks:.3g}"
        axis[column] = "+"
        labels = labels.ljust(6 + column - len(label) // 2) + label
    return "\n".join([*lines, " " * 6 + "".join(axis), labels])


def save_plot_file(
    path: str | os.PathLike[str],
    scores: Sequence[float],
    probabilities: Sequence[float],
    marker: float | None,
    title: str,
    axis: str,
) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise InvalidValueError(f"plot path {str(path)!r} must end in {', '.join(_SUFFIXES)}")
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise make_missing_extra_error("a plot in a file", "matplotlib") from error
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(scores, probabilities)
    if marker is not None:
        axes.axvline(marker, color="grey", linestyle=":", label=f"threshold {marker:g}")
        axes.legend()
    axes.set(title=title, xlabel=axis, ylabel="candidate probability")
    axes.margins(x=0)
    axes.grid(alpha=0.3)
    figure.savefig(os.fspath(path), dpi=150)
