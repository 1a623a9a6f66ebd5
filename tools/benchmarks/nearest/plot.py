"""Draw throughput against recall."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tools.benchmarks.nearest.curves import MODES, Curve, interpolate_rate

_LOWEST_RECALL = 0.8


def plot_curves(title: str, curves: Mapping[str, Sequence[Curve]], path: Path) -> None:
    """Save one panel a mode, with each library's best throughput at each recall it reached."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, len(MODES), sharey=True)
    for panel, mode in zip(panels, MODES, strict=True):
        for index, (name, library_curves) in enumerate(curves.items()):
            reached = [point.recall for curve in library_curves for point in curve]
            recalls = np.linspace(max(_LOWEST_RECALL, min(reached)), max(reached), 100)
            panel.plot(
                recalls,
                [interpolate_rate(library_curves, mode, recall) or np.nan for recall in recalls],
                color=f"C{index}",
                linewidth=2.5 if name.startswith("lshdb") else 1.2,
                marker="o" if min(reached) > 0.999 else None,
                label=name,
            )
        panel.set(title=f"{title}: {mode}", xlabel="measured recall", yscale="log")
        panel.set_xlim(_LOWEST_RECALL, 1.005)
        panel.grid(alpha=0.3, which="both")
    panels[0].set_ylabel("queries a second")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)
