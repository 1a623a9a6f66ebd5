"""Small values of every kind, in clusters of similar ones."""

import random

import numpy as np

OPTIONS = {
    "text": {"threshold": 0.6},
    "set": {"threshold": 0.6},
    "weighted": {"threshold": 0.6},
    "hamming": {"bits": 64, "threshold": 6},
    "cosine": {"dim": 16, "threshold": 0.9},
    "euclidean": {"dim": 16, "threshold": 1.5},
}


def make_values(kind, count, seed=0):
    """Return noisy copies of `count // 4` original values."""
    rng = random.Random(seed)
    return [_make_value(kind, rng.randrange(count // 4), rng) for _ in range(count)]


def _make_value(kind, original, rng):
    original_rng = random.Random(original)
    if kind in ("cosine", "euclidean"):
        return np.array(
            [original_rng.gauss(0, 1) + rng.gauss(0, 0.25) for _ in range(16)], np.float32
        )
    if kind == "hamming":
        flips = sum(1 << bit for bit in rng.sample(range(64), rng.randrange(6)))
        return (original_rng.getrandbits(64) ^ flips).to_bytes(8)
    start = rng.randrange(12)
    words = [f"w{original}x{n}" for n in range(start, start + rng.randrange(22, 30))]
    return {"text": " ".join(words), "set": words, "weighted": dict.fromkeys(words, 2.0)}[kind]


def read_contents(index):
    return [(item.id, np.asarray(item.value).tolist(), item.meta) for item in index.items()]
