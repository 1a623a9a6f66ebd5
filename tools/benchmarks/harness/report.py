"""Print results as Markdown."""

from collections.abc import Iterable, Sequence


def _format_scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    """Write `value` to about three digits in the largest unit that it reaches."""
    size, unit = next((pair for pair in units if value >= pair[0]), units[-1])
    value /= size
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}{unit}"


def format_seconds(seconds: float) -> str:
    return _format_scaled(seconds, [(1, " s"), (1e-3, " ms"), (1e-6, " µs")])


def format_bytes(size: float) -> str:
    return _format_scaled(size, [(1e9, " GB"), (1e6, " MB"), (1e3, " kB")])


def format_rate(per_second: float) -> str:
    return _format_scaled(per_second, [(1e6, "M/s"), (1e3, "k/s"), (1, "/s")])


def print_heading(title: str) -> None:
    print(f"\n## {title}", flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, padded so that it also reads in a terminal; nothing if it has no rows."""
    body = [["" if cell is None else str(cell) for cell in row] for row in rows]
    if not body:
        return
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    print()
    for row in (header, ["-" * width for width in widths], *body):
        print("|", " | ".join(map(str.ljust, row, widths, strict=True)), "|", flush=True)


class Targets:
    """Collects one row per target: what was measured, the bound, and whether it was met."""

    def __init__(self) -> None:
        self._rows: list[tuple[str, str, str, str]] = []

    def check_at_least(self, measure: str, value: float, target: float, unit: str = "x") -> None:
        self.record_result(measure, f"{value:,.2f}{unit}", f"≥ {target:g}{unit}", value >= target)

    def check_at_most(self, measure: str, value: float, target: float, unit: str = "x") -> None:
        self.record_result(measure, f"{value:,.2f}{unit}", f"≤ {target:g}{unit}", value <= target)

    def record_result(self, measure: str, measured: str, target: str, met: bool) -> None:
        self._rows.append((measure, measured, target, "met" if met else "**missed**"))

    def print_results(self) -> None:
        print_table(["measure", "measured", "target", "result"], self._rows)
