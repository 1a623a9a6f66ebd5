"""Locking and waiting that are safe when a signal handler raises an exception.

On Python 3.14, a KeyboardInterrupt can be raised after `with lock:` has acquired the lock and
before the statement protects its body. Code that can run on the main thread uses `call_with_lock`.
"""

import time
from collections.abc import Callable
from threading import RLock

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.0001, 0.002


def call_with_lock[*Arguments, Result](
    lock: RLock, function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Return `function(*arguments)`, called with `lock` held.

    `lock` must be an RLock, which records its owner, so that only this thread's hold is released.
    """
    try:
        lock.acquire()
        return function(*arguments)
    finally:
        # Python runs signal handlers at function entry, so no Python function may be called here.
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:  # `acquire` was interrupted while it waited.
            pass


def poll_until(
    condition: Callable[[], bool], deadline: float, interval: float = MIN_POLL_SECONDS
) -> bool:
    """Call `condition`, with backoff, until it is true or `time.monotonic()` passes `deadline`."""
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval)
        interval = min(1.3 * interval, MAX_POLL_SECONDS)
    return True
