"""A cell's result, and how it compares with the same call at smaller sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tools.benchmarks.harness import format_seconds

# What larger indexes may cost beyond their job, in cache misses and further segments.
GROWTH_TOLERANCE = 4
# A cell is not started if its estimate exceeds the timeout by this factor.
SKIP_TIMEOUT_FACTOR = 3

TIMED_OUT, SKIPPED, FAILED = ">", "–", "failed"


@dataclass(frozen=True)
class Timing:
    """A cell's seconds, which were measured unless it has a status."""

    size: int
    seconds: float
    status: str = ""

    def __str__(self) -> str:
        if self.status == TIMED_OUT:
            return f"> {self.seconds:g} s"
        return self.status or format_seconds(self.seconds)


#: Timings by scenario, then by call, in ascending order of size.
type Results = dict[str, dict[str, list[Timing]]]


def exceeds_expected_growth(previous: Timing, current: Timing, exponent: float) -> bool:
    allowed: float = GROWTH_TOLERANCE * (current.size / previous.size) ** exponent
    return (
        not previous.status
        and current.status != SKIPPED
        and current.seconds > allowed * previous.seconds
    )


def predict_timeout(
    previous: Sequence[Timing], size: int, exponent: float, timeout_seconds: float
) -> bool:
    """Return whether the timings at smaller sizes show that a cell is not worth starting."""
    if previous and previous[-1].status in (TIMED_OUT, SKIPPED):
        return True
    if exponent < 1 or len(previous) < 2:
        return False
    small, large = previous[-2:]
    slope = (large.seconds - small.seconds) / (large.size - small.size)
    return large.seconds + slope * (size - large.size) > SKIP_TIMEOUT_FACTOR * timeout_seconds
