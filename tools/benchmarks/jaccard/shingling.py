"""Fast shingling in Python, for peers that take only tokens."""

import re
from collections.abc import Callable
from typing import Any

from tools.benchmarks.harness import Corpus

# Translating bytes and splitting takes half the time of a regular expression.
_LOWER_OR_SPACE = bytes(
    byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in bytes(range(256)).lower()
)


def make_word_shingles(text: str) -> list[bytes]:
    words = text.encode().translate(_LOWER_OR_SPACE).split()
    shingles = list(map(b" ".join, zip(words, words[1:], words[2:], strict=False)))
    return shingles or [b" ".join(words) or text.encode()]


def make_character_shingles(text: str) -> list[str]:
    text = text.lower()
    return [text[start : start + 3] for start in range(len(text) - 2)] or [text]


SHINGLERS: dict[str, Callable[[Any], list[Any]]] = {
    "words": make_word_shingles,
    "characters": make_character_shingles,
    "tokens": lambda tokens: tokens,
}


def get_peer_unit(corpus: Corpus) -> str:
    """Return what a peer should make its shingles of.

    No peer splits Chinese into words: left to itself, it would take a whole clause for one.
    """
    if corpus.kind == "set":
        return "tokens"
    sample = corpus.values[:: 1 + len(corpus.values) // 100]
    chinese = sum(bool(re.search("[\u4e00-\u9fff]", text)) for text in sample)
    return "characters" if chinese > len(sample) / 2 else "words"
