"""For each kind and family: index options, a generator of clustered values, and an exact score."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.support.oracle import compute_jaccard, make_shingles


class Case(NamedTuple):
    options: dict
    draw_value: Callable  # From a numpy Generator.
    score: Callable
    threshold: float

    @property
    def sign(self):
        return -1 if self.options["kind"] in ("euclidean", "hamming") else 1


def _draw_tokens(random):
    first = int(random.integers(6))
    return {*range(first, first + int(random.integers(1, 12))), f"t{random.integers(3)}"}


def _draw_text(random):
    return " ".join(f"wörd{token}" for token in sorted(_draw_tokens(random), key=str))


def _draw_weights(random):
    return {token: float(random.integers(1, 4)) for token in sorted(_draw_tokens(random), key=str)}


def _draw_vector(random):
    return (random.normal(size=8) + 2 * np.eye(8)[random.integers(4)]).astype(np.float32)


def _draw_half_vector(random):
    return _draw_vector(random).astype(np.float16).astype(np.float32)


def _draw_code(random):
    return np.packbits(random.random(64) < 0.06).tobytes()


def _score_weighted_jaccard(a, b):
    pairs = [(a.get(token, 0), b.get(token, 0)) for token in {*a, *b}]
    return sum(map(min, pairs)) / sum(map(max, pairs))


def _score_cosine(a, b):
    a, b = a.tolist(), b.tolist()
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def _score_dot(a, b):
    return math.sumprod(a.tolist(), b.tolist())


def _score_hamming(a, b):
    return (int.from_bytes(a) ^ int.from_bytes(b)).bit_count()


CASES = {
    "text": Case(
        {"kind": "text"},
        _draw_text,
        lambda a, b: compute_jaccard(make_shingles(a), make_shingles(b)),
        0.6,
    ),
    "set": Case({"kind": "set"}, _draw_tokens, compute_jaccard, 0.7),
    "weighted": Case({"kind": "weighted"}, _draw_weights, _score_weighted_jaccard, 0.5),
    "cosine": Case({"kind": "cosine", "dim": 8}, _draw_vector, _score_cosine, 0.8),
    "euclidean": Case({"kind": "euclidean", "dim": 8}, _draw_vector, math.dist, 2.5),
    "learned": Case(
        {"kind": "cosine", "dim": 8, "family": "learned"}, _draw_vector, _score_cosine, 0.8
    ),
    "dot": Case({"kind": "dot", "dim": 8}, _draw_vector, _score_dot, 9),
    "float16": Case(
        {"kind": "euclidean", "dim": 8, "dtype": "float16"}, _draw_half_vector, math.dist, 2.5
    ),
    "hamming": Case({"kind": "hamming", "bits": 64}, _draw_code, _score_hamming, 4),
}
