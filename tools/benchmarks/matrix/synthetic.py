"""Seeded synthetic values, made in bulk by numpy so that a million take a second or two."""

import itertools
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

VOCABULARY_SIZE = 100_000
DIMENSIONS = 64
BITS = 256
CLUSTERS = 1000


def _list_letters(first: str, last: str) -> str:
    return "".join(map(chr, range(ord(first), ord(last) + 1)))


LATIN = (_list_letters("a", "z"),)
NON_LATIN = (
    _list_letters("А", "я"),
    _list_letters("α", "ω"),
    _list_letters("ا", "غ"),
    _list_letters("क", "ह"),
    _list_letters("一", "咖"),
    _list_letters("가", "낗"),
)


def draw_zipf_ranks(rng: Generator, shape: int | tuple[int, int]) -> NDArray[np.int32]:
    """Draw ranks from 1 to VOCABULARY_SIZE, with probability about 1 / rank."""
    return (np.float32(VOCABULARY_SIZE) ** rng.random(shape, np.float32)).astype(np.int32)


def make_vocabulary(alphabets: tuple[str, ...]) -> list[str]:
    """Return a word of 2 to 7 letters for each rank; the ranks cycle through `alphabets`."""
    rng = np.random.default_rng(0)
    codes = np.empty((VOCABULARY_SIZE + 1, 7), np.uint32)
    for alphabet_index, alphabet in enumerate(alphabets):
        words = codes[alphabet_index :: len(alphabets)]
        words[:] = rng.choice(list(map(ord, alphabet)), words.shape)
    codes[np.arange(7) >= rng.integers(2, 8, (len(codes), 1))] = 0
    vocabulary_words: list[str] = codes.view("U7").ravel().tolist()
    return vocabulary_words


def draw_texts(
    rng: Generator, count: int, words: int, alphabets: tuple[str, ...] = LATIN
) -> list[str]:
    """Draw texts of between half of `words` words and all of them."""
    # Words are gathered as fixed-width bytes, whose padding is then deleted in one pass.
    padded = np.array([f" {word}".encode() for word in make_vocabulary(alphabets)])
    padded[0] = b""
    values: list[str] = []
    step = 1 + 500_000 // words
    for start in range(0, count, step):
        ranks = draw_zipf_ranks(rng, (min(step, count - start), words + 1))
        ranks[np.arange(words + 1) >= rng.integers(words // 2, words + 1, (len(ranks), 1))] = 0
        lines = padded[ranks]
        lines[:, -1] = b"\n"
        values += lines.tobytes().translate(None, b"\0").decode().split("\n")[:-1]
    return values


def _split_by_sizes(flat: list[Any], sizes: NDArray[np.int64]) -> list[list[Any]]:
    return [flat[start:end] for start, end in itertools.pairwise([0, *sizes.cumsum().tolist()])]


def draw_string_sets(rng: Generator, count: int) -> list[list[str]]:
    """Draw sets of 5 to 20 words that are all equally common."""
    sizes = rng.integers(5, 21, count)
    return _split_by_sizes(
        rng.choice(np.array(make_vocabulary(LATIN), object), sizes.sum()).tolist(), sizes
    )


def draw_skewed_sets(rng: Generator, count: int) -> list[list[int]]:
    """Draw sets of integers: most are tiny, a few huge, and some tokens are in very many."""
    sizes = np.minimum(3 * (1 + rng.pareto(1.3, count)), 20_000).astype(np.int64)
    tokens = np.arange(VOCABULARY_SIZE + 1).astype(object)
    return _split_by_sizes(tokens[draw_zipf_ranks(rng, int(sizes.sum()))].tolist(), sizes)


def draw_weighted_sets(rng: Generator, count: int) -> list[dict[str, float]]:
    """Draw mappings of up to 10 words to weights."""
    words = np.array(make_vocabulary(LATIN), object)[draw_zipf_ranks(rng, 10 * count)].tolist()
    weights = rng.choice(rng.lognormal(size=1000).astype(object), 10 * count).tolist()
    entries = zip(words, weights, strict=True)
    return [dict(itertools.islice(entries, 10)) for _ in range(count)]


def draw_vectors(rng: Generator, count: int) -> NDArray[np.float32]:
    """Draw vectors around centres, spread mostly along a few axes as embeddings are."""
    centres = rng.standard_normal((CLUSTERS, DIMENSIONS), np.float32)
    values = rng.standard_normal((count, DIMENSIONS), np.float32)
    values *= (1 + np.arange(DIMENSIONS, dtype=np.float32) / 4) ** -0.5
    values += centres[rng.integers(CLUSTERS, size=count)]
    return values


def draw_bit_codes(rng: Generator, count: int) -> NDArray[np.uint8]:
    """Draw packed bits that differ from one of the centres in an eighth of their bits."""

    def draw_uniform(rows: int) -> NDArray[np.uint8]:
        return np.frombuffer(rng.bytes(rows * BITS // 8), np.uint8).reshape(rows, -1)

    centres = draw_uniform(CLUSTERS)[rng.integers(CLUSTERS, size=count)]
    return centres ^ (draw_uniform(count) & draw_uniform(count) & draw_uniform(count))


def draw_string_ids(rng: Generator, count: int) -> list[str]:
    """Draw ids of 32 hexadecimal digits, in no order."""
    return rng.bytes(16 * count).hex(" ", 16).split()


def draw_metadata(rng: Generator, count: int) -> list[dict[str, Any]]:
    """Draw records in which a language selects a half, and a user a thousandth."""
    fields = rng.integers((2, 1000, 1900), size=(count, 3)).T.tolist()
    return [
        {"language": ("en", "fr")[language], "user": user, "length": 100 + length}
        for language, user, length in zip(*fields, strict=True)
    ]


def make_near_duplicate(rng: Generator, value: Any) -> Any:
    """Return a value of the same kind that differs a little."""
    extra = int(rng.integers(VOCABULARY_SIZE, 2**31))
    if isinstance(value, str):
        return f"{value} {extra}"
    if isinstance(value, list):
        return [*value, type(value[0])(extra)]
    if isinstance(value, dict):
        return {**value, str(extra): 0.5}
    changed = value.copy()
    changed[[extra % len(changed)]] += 1  # As an array, so that a byte wraps round quietly.
    return changed
