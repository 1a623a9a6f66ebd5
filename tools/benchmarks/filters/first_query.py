"""The first filtered queries of a database handle, in a process that has loaded its kernels."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import lshdb
from tools.benchmarks.filters.workload import TENANT_COUNT, K, Workload
from tools.benchmarks.harness import time_call


def time_first_queries(path: Path, workload: Workload, thread_count: int) -> float:
    """Return the seconds until one query on each thread has finished, with the opening included.

    No other handle of `path` may be open, so that no block has been mapped or verified.
    """
    predicates = workload.make_predicates(1 / TENANT_COUNT)
    with ThreadPoolExecutor(thread_count) as pool:
        barrier = Barrier(thread_count)
        list(pool.map(lambda _: barrier.wait(), range(thread_count)))  # Starts every thread.

        def run_queries() -> lshdb.Database:
            db = lshdb.open(path, readonly=True)
            index = db["chunks"]

            def run_query(query: int) -> lshdb.Hits:
                return index.query(workload.queries[query], K, where=predicates[query].to_where())

            assert all(len(hits) == K for hits in pool.map(run_query, range(thread_count)))
            return db

        seconds, db = time_call(run_queries)
    db.close()
    return seconds
