"""Reading several files concurrently on background threads, for a consumer that needs order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any

from lshdb.common.thread_pool import get_thread_count

_MAX_CONCURRENT_FILES = 8
_MAX_BUFFERED_CHUNKS = 16


class _Prefetcher[Chunk]:
    """Advances one iterator on its own thread, by one chunk for each credit.

    The shared thread pool is not suitable: a prefetcher waits for the consumer, which itself waits
    for pool tasks. Only `SimpleQueue` is used, because an interrupt cannot leave it locked.
    """

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._credits: SimpleQueue[None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self._is_cancelled = False
        for _ in range(_MAX_BUFFERED_CHUNKS):
            self._credits.put(None)
        self._thread = Thread(target=self._produce, args=(chunks,), daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Chunk]:
        while not isinstance(result := self._results.get(), BaseException):
            self._credits.put(None)
            yield result
        if not isinstance(result, StopIteration):
            raise result

    def cancel(self) -> None:
        self._is_cancelled = True
        self._credits.put(None)
        self._thread.join()

    def _produce(self, chunks: Iterator[Chunk]) -> None:
        try:
            while not self._is_cancelled:
                self._results.put(next(chunks))
                self._credits.get()
        except BaseException as error:
            self._results.put(error)


def prefetch_chunks[Chunk](streams: Iterable[Iterator[Chunk]]) -> Generator[Iterable[Chunk]]:
    """Yield an equivalent of each stream, while the following ones are already being read.

    Each must be consumed before the next is requested. Closing the generator stops the threads.
    """
    remaining = map(_Prefetcher, streams)
    active: deque[_Prefetcher[Chunk]] = deque()
    try:
        active.extend(islice(remaining, min(get_thread_count(), _MAX_CONCURRENT_FILES)))
        while active:
            yield active[0]
            active.popleft().cancel()
            active.extend(islice(remaining, 1))
    finally:
        for prefetcher in active:
            prefetcher.cancel()
