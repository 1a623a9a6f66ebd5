"""Reproducible texts, generated much faster than they are indexed."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

LENGTH = 256
_CHUNK_TEXTS = 500
# One character in eight is a space.
_ALPHABET = b"abcdefghijklmnopqrstuvwxyzet    " * 8


def _make_chunk(index: int) -> list[str]:
    noise = np.random.PCG64(index).random_raw(_CHUNK_TEXTS * LENGTH // 8).tobytes()
    letters = noise.translate(_ALPHABET).decode()
    return [letters[offset : offset + LENGTH] for offset in range(0, len(letters), LENGTH)]


def iter_texts(start: int, end: int) -> Iterator[str]:
    """Yield the texts `start:end`, which are random words and so are dissimilar."""
    chunks = map(_make_chunk, range(start // _CHUNK_TEXTS, end // _CHUNK_TEXTS + 1))
    return islice(
        chain.from_iterable(chunks), start % _CHUNK_TEXTS, start % _CHUNK_TEXTS + end - start
    )


def make_queries(size: int, count: int, seed: int) -> tuple[list[int], list[str]]:
    """Return random ids below `size`, and those texts with a word added."""
    ids = np.random.default_rng(seed).integers(size, size=count).tolist()
    return ids, [f"{_make_text(index)} query" for index in ids]


def _make_text(index: int) -> str:
    generator = np.random.PCG64(index // _CHUNK_TEXTS).advance(index % _CHUNK_TEXTS * LENGTH // 8)
    return generator.random_raw(LENGTH // 8).tobytes().translate(_ALPHABET).decode()


def write_jsonl(path: Path, size: int) -> None:
    with path.open("w") as file:
        file.writelines(
            f'{{"id":{n},"text":"{text}"}}\n' for n, text in enumerate(iter_texts(0, size))
        )
