"""Runs ScaNN for the benchmarks, under another Python: it has no build for 3.14.

Standard input and output carry pickles. The first request describes the index, and its reply is
the seconds of the build. Each later request is a search setting, and its reply is the seconds of a
batch, the seconds of one query, and the rows found.
"""

import math
import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import scann


def build_searcher(stored: Any, kind: str, k: int, cache: Path | None) -> tuple[Any, float]:
    if cache and (cache / "seconds").exists():
        seconds = float((cache / "seconds").read_text())
        return scann.scann_ops_pybind.load_searcher(str(cache)), seconds
    start_time = time.perf_counter()
    tree: dict[str, float] = {
        "num_leaves": round(3 * math.sqrt(len(stored))),
        "num_leaves_to_search": 10,
        "training_sample_size": min(len(stored), 150_000),
        "quantize_centroids": True,
        "spherical": kind == "cosine",
    }
    # SOAR and the anisotropic loss exist only for the dot product.
    measure, threshold = "squared_l2", math.nan
    if kind != "euclidean":
        tree |= {"soar_lambda": 1.5, "overretrieve_factor": 2.0}
        measure, threshold = "dot_product", 0.2 if kind == "cosine" else math.nan
    builder = scann.scann_ops_pybind.builder(stored, k, measure).tree(**tree)
    searcher = (
        builder.score_ah(2, anisotropic_quantization_threshold=threshold).reorder(4 * k).build()
    )
    seconds = time.perf_counter() - start_time
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
        searcher.serialize(str(cache))
        (cache / "seconds").write_text(str(seconds))
    return searcher, seconds


def measure_setting(searcher: Any, queries: Any, setting: dict[str, int]) -> tuple[Any, ...]:
    batch_times, single_times = [], []
    for _ in range(2):
        start_time = time.perf_counter()
        rows = searcher.search_batched_parallel(queries, batch_size=64, **setting)[0]
        batch_times.append(time.perf_counter() - start_time)
        start_time = time.perf_counter()
        for query in queries[:300]:
            searcher.search(query, **setting)
        single_times.append((time.perf_counter() - start_time) / len(queries[:300]))
    return min(batch_times), min(single_times), rows


def main() -> None:
    def send_reply(reply: object) -> None:
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()

    stored, queries, kind, k, cache = pickle.load(sys.stdin.buffer)
    searcher, seconds = build_searcher(stored, kind, k, cache and Path(cache))
    searcher.set_num_threads(os.cpu_count())
    send_reply(seconds)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        send_reply(measure_setting(searcher, queries, pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    main()
