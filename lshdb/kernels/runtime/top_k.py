"""Top-k selection: best first, ties by row. `sign` is 1 for a similarity, else -1."""

from lshdb.common.arrays import Floats, Ints
from lshdb.kernels.runtime.jit import helper, inlined


@inlined
def is_worse(score: float, row: int, other_score: float, other_row: int, sign: int) -> bool:
    return sign * score < sign * other_score or (score == other_score and row > other_row)


@helper
def sift_down(
    rows: Ints, scores: Floats, heap_size: int, row: int, score: float, sign: int, index: int
) -> None:
    """Insert a candidate at `index` of a heap that has its worst candidate at the root."""
    while 2 * index + 1 < heap_size:
        child = 2 * index + 1
        if child + 1 < heap_size and is_worse(
            scores[child + 1], rows[child + 1], scores[child], rows[child], sign
        ):
            child += 1
        if not is_worse(scores[child], rows[child], score, row, sign):
            break
        rows[index], scores[index] = rows[child], scores[child]
        index = child
    rows[index], scores[index] = row, score


@helper
def sort_top_k(rows: Ints, scores: Floats, k: int, sign: int) -> int:
    """Move the best `k` matches (all, if `k` is 0) to the front, in order; return their count."""
    heap_size = min(k, len(rows)) if k else len(rows)
    for index in range(heap_size // 2 - 1, -1, -1):
        sift_down(rows, scores, heap_size, rows[index], scores[index], sign, index)
    for candidate in range(heap_size, len(rows)):
        if is_worse(scores[0], rows[0], scores[candidate], rows[candidate], sign):
            sift_down(rows, scores, heap_size, rows[candidate], scores[candidate], sign, 0)
    for last in range(heap_size - 1, 0, -1):
        row, score = rows[last], scores[last]
        rows[last], scores[last] = rows[0], scores[0]
        sift_down(rows, scores, last, row, score, sign, 0)
    return heap_size
