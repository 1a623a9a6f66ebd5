"""Wall-clock timing."""

import gc
import time
from collections.abc import Callable, Sequence


def time_call[Result](action: Callable[[], Result]) -> tuple[float, Result]:
    """Run `action` once; return its seconds and its result.

    The collector stays on, as in an application, but ignores the objects that exist already:
    otherwise whoever allocates most pays for walking the benchmark's own data.
    """
    gc.freeze()
    try:
        start = time.perf_counter()
        result = action()
        return time.perf_counter() - start, result
    finally:
        gc.unfreeze()


def time_best_of[Result](
    repeat: int,
    action: Callable[[], Result],
    budget: float = float("inf"),
    prepare: Callable[[], object] = lambda: None,
) -> tuple[float, Result]:
    """Return the minimum seconds of `repeat` runs, and the last run's result.

    No run starts once `budget` seconds are spent. Before each run, and outside its timing, the
    previous result is freed and `prepare` is called.
    """
    times: list[float] = []
    while True:
        prepare()
        seconds, result = time_call(action)
        times.append(seconds)
        if len(times) >= repeat or sum(times) >= budget:
            return min(times), result
        del result


def time_per_call[Input, Result](
    repeat: int,
    call: Callable[[Input], Result],
    inputs: Sequence[Input],
    budget: float = float("inf"),
) -> tuple[float, list[Result]]:
    """Return the mean seconds of `call` in the best pass over `inputs`, and the results."""
    seconds, results = time_best_of(repeat, lambda: [call(value) for value in inputs], budget)
    return seconds / len(inputs), results
