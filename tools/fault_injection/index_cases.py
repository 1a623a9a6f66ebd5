"""Each kind and family, with seeded values and a score that shares no code with lshdb."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_DIM, _BITS = 12, 64
# Values whose seeds agree modulo this are similar, so that queries have matches.
_CLUSTER_COUNT = 23


class IndexCase(NamedTuple):
    options: dict[str, Any]
    #: A value, in the form in which `get` returns it.
    make_value: Callable[[int], Any]
    compute_score: Callable[[Any, Any], float]
    is_distance: bool = False


def _make_tokens(seed: int) -> list[str]:
    item_rng, cluster_rng = random.Random(seed), random.Random(-1 - seed % _CLUSTER_COUNT)
    shared = [f"w{cluster_rng.randrange(999)}" for _ in range(20)]
    return shared + [f"x{item_rng.randrange(999)}" for _ in range(item_rng.randrange(1, 5))]


def _make_vector(seed: int) -> Any:
    item_rng, cluster_rng = random.Random(seed), random.Random(-1 - seed % _CLUSTER_COUNT)
    return np.array(
        [cluster_rng.gauss(0, 1) + item_rng.gauss(0, 0.2) for _ in range(_DIM)], np.float32
    )


def _make_unit_vector(seed: int) -> Any:
    """Return a vector that float16 stores exactly, and whose best match is nearly always itself."""
    vector = _make_vector(seed)
    return (vector / np.linalg.norm(vector)).astype(np.float16).astype(np.float32)


def _make_bit_code(seed: int) -> bytes:
    item_rng, cluster_rng = random.Random(seed), random.Random(-1 - seed % _CLUSTER_COUNT)
    noise = sum({1 << item_rng.randrange(_BITS) for _ in range(3)})
    return (cluster_rng.getrandbits(_BITS) ^ noise).to_bytes(_BITS // 8)


def _compute_jaccard(a: set[Any], b: set[Any]) -> float:
    return len(a & b) / len(a | b)


@functools.cache
def _make_shingles(text: str) -> set[tuple[str, ...]]:
    words = text.split()
    return set(zip(words, words[1:], words[2:], strict=False))


def _compute_weighted_jaccard(a: dict[str, float], b: dict[str, float]) -> float:
    min_sum = sum(min(weight, b.get(token, 0)) for token, weight in a.items())
    return min_sum / (sum(a.values()) + sum(b.values()) - min_sum)


def _compute_cosine(a: Any, b: Any) -> float:
    a, b = a.tolist(), b.tolist()
    return float(sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b))


def _compute_dot(a: Any, b: Any) -> float:
    return math.sumprod(a.tolist(), b.tolist())


def _compute_euclidean(a: Any, b: Any) -> float:
    return math.dist(a.tolist(), b.tolist())


INDEX_CASES = {
    name: case._replace(make_value=functools.lru_cache(1 << 14)(case.make_value))
    for name, case in {
        "text": IndexCase(
            {"kind": "text"},
            lambda seed: " ".join(_make_tokens(seed)),
            lambda a, b: _compute_jaccard(_make_shingles(a), _make_shingles(b)),
        ),
        "cosine": IndexCase({"kind": "cosine", "dim": _DIM}, _make_vector, _compute_cosine),
        "set": IndexCase({"kind": "set"}, lambda seed: set(_make_tokens(seed)), _compute_jaccard),
        "euclidean": IndexCase(
            {"kind": "euclidean", "dim": _DIM}, _make_vector, _compute_euclidean, True
        ),
        "weighted": IndexCase(
            {"kind": "weighted"},
            lambda seed: {token: float(len(token)) for token in _make_tokens(seed)},
            _compute_weighted_jaccard,
        ),
        "hamming": IndexCase(
            {"kind": "hamming", "bits": _BITS},
            _make_bit_code,
            lambda a, b: (int.from_bytes(a) ^ int.from_bytes(b)).bit_count(),
            True,
        ),
        "containment": IndexCase(
            {"kind": "set", "containment": True},
            lambda seed: set(_make_tokens(seed)),
            _compute_jaccard,
        ),
        "dot": IndexCase(
            {"kind": "dot", "dim": _DIM, "dtype": "float16"}, _make_unit_vector, _compute_dot
        ),
        "learned": IndexCase(
            {"kind": "cosine", "dim": _DIM, "family": "learned"}, _make_vector, _compute_cosine
        ),
    }.items()
}
