"""Draw throughput against recall: a column for each data set, and a row for each mode."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmarks.nearest.comparison import Result

_TICKS = (0.8, 0.9, 0.95, 0.98, 0.99)
_ROWS = {"batch": "a batch, all cores", "one query": "one at a time, one core"}
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = (
    "#D55E00",
    "#0072B2",
    "#56B4E9",
    "#009E73",
    "#999999",
    "#CC79A7",
    "#E69F00",
    "#000000",
    "#F0E442",
)


def _draw_panel(panel: Any, results: Mapping[str, Result], mode: str) -> None:
    # The axis is the logarithm of the share that is missed, which spreads out the high recalls.
    misses = np.geomspace(1 - _TICKS[0], 1 - _TICKS[-1], 60)
    for (name, result), colour in zip(results.items(), _COLOURS, strict=False):
        rates = [result.get_rate(mode, 1 - miss) or np.nan for miss in misses]
        panel.plot(misses, rates, color=colour, linewidth=3 if name == "lshdb" else 1.4, label=name)
    panel.set(xscale="log", yscale="log", xlim=(misses[0], misses[-1]))
    panel.set_xticks([1 - tick for tick in _TICKS], map(str, _TICKS))
    low, high = panel.get_ylim()
    round_numbers = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]
    ticks = [tick for tick in round_numbers if low <= tick <= high]
    panel.set_yticks(ticks, [f"{tick:,}" for tick in ticks])
    panel.minorticks_off()
    panel.grid(alpha=0.3)
    panel.spines[["top", "right"]].set_visible(False)


def plot_results(results_by_title: Mapping[str, Mapping[str, Result]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(8, 3.8 * len(results_by_title)), 6.2), layout="constrained")
    panels = figure.subplots(len(_ROWS), len(results_by_title), squeeze=False)
    for column, (title, results) in zip(panels.T, results_by_title.items(), strict=True):
        for panel, mode in zip(column, _ROWS, strict=True):
            _draw_panel(panel, results, mode)
        column[0].set_title(title, fontsize=10)
        column[-1].set_xlabel("measured recall of the top 10")
    for panel, label in zip(panels[:, 0], _ROWS.values(), strict=True):
        panel.set_ylabel(f"queries a second\n{label}")
    entries = panels[0, 0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    # Text as text and no date: the file stays small, and changes only with the figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lshdb"}):
        figure.savefig(path, metadata={"Date": None})
