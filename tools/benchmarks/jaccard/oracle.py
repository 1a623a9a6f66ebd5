"""Exact Jaccard search in plain Python, sharing no code with lshdb or any peer."""

import functools
import itertools
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import regex

THRESHOLD = 0.8
SHINGLE_LENGTH = 3

type ToSet = Callable[[Any], frozenset[Hashable]]

_LETTER = r"[\p{L}\p{N}\p{M}]"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
WORD = regex.compile(
    rf"[{_LETTER}--{_UNSPACED}]+|{_LETTER}|\p{{Extended_Pictographic}}", regex.VERSION1
)

# lshdb's default tokeniser also counts symbols, by the rules of docs/api/text.md.
_SYMBOL = r"[#$%&*+/<=>@\\\^\|\~]"
_STANDALONE = (
    rf"[[{_LETTER}&&[{_UNSPACED}ー]]\p{{Extended_Pictographic}}\p{{Emoji_Presentation}}"
    r"[[\p{Sm}\p{Sc}\p{So}§¶†‡‰‱]--\p{ASCII}]]"
)
_WORD_PART = f"[{_LETTER}--{_STANDALONE}]"
_NON_DIGIT = f"[{_WORD_PART}--[0-9]]"
_NON_GAP = rf"[{_LETTER}{_STANDALONE}{_SYMBOL}\-.!]"
_GAP = f"[^{_NON_GAP}]"
_COUNTED_PUNCTUATION = (
    rf"(?<![{_NON_DIGIT}{_STANDALONE}.])\.[0-9]"
    rf"|!=|(?<=^|{_GAP}|{_SYMBOL})!{_NON_DIGIT}"
    rf"|(?<={_SYMBOL})-|-{_SYMBOL}"
    rf"|(?<![{_NON_DIGIT}\-])-\.?[0-9]|(?<!{_NON_GAP})-[{_LETTER}{_STANDALONE}]"
    rf"|(?<=(?:[0-9]|(?<!{_WORD_PART})[a-z]){_GAP})-{_GAP}(?:[0-9]|[a-z](?!{_WORD_PART}))"
)
_IGNORED_PUNCTUATION = regex.compile(rf"(?V1)[\-.!](?<=(?!{_COUNTED_PUNCTUATION}).)")
_WORD_OR_SYMBOLS = regex.compile(rf"(?V1)[{_WORD_PART}.]+|[{_SYMBOL}\-!]+|{_STANDALONE}\p{{M}}*")
_VARIANTS = str.maketrans("\u2010\u2012\u2013\u2212\u2044\u02bc", "----/'", "\ufe0e\ufe0f")


def _make_shingles(items: Sequence[str]) -> frozenset[Hashable]:
    shingles = zip(*(items[start:] for start in range(SHINGLE_LENGTH)), strict=False)
    return frozenset(map(" ".join, shingles)) or frozenset([" ".join(items)])


def make_word_shingles(text: str) -> frozenset[Hashable]:
    """Return the shingles of a text without its symbols, as the peers split it."""
    words = WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return _make_shingles(words) if words else frozenset([text])


def make_symbol_shingles(text: str) -> frozenset[Hashable]:
    """Return the shingles of a text as lshdb documents them."""
    folded = unicodedata.normalize("NFKC", text.replace("\N{ACUTE ACCENT}", " ")).casefold()
    words = _WORD_OR_SYMBOLS.findall(_IGNORED_PUNCTUATION.sub(" ", folded.translate(_VARIANTS)))
    return _make_shingles(words) if words else frozenset([text])


def make_character_shingles(text: str) -> frozenset[Hashable]:
    return _make_shingles(text.lower())


# The ways to read a value as a set, by the unit that shingles are made of.
TO_SET: dict[str, ToSet] = {
    "words": make_word_shingles,
    "words and symbols": make_symbol_shingles,
    "characters": make_character_shingles,
    "tokens": frozenset,
}


def is_similar(first: frozenset[Hashable], second: frozenset[Hashable]) -> bool:
    overlap = len(first & second)
    return overlap / (len(first) + len(second) - overlap) >= THRESHOLD


class ExactIndex:
    """An exact index with a prefix filter.

    A match lacks at most the fraction 1 - THRESHOLD of an added set's members, so it has a member
    of any larger prefix. Only that prefix is indexed. Members are ordered by their frequency in a
    sample of `values`, which affects only the speed.
    """

    def __init__(self, values: Sequence[Any], to_set: ToSet) -> None:
        self._members = functools.lru_cache(maxsize=8192)(lambda row: to_set(values[row]))
        self._sizes: dict[int, int] = {}
        self._posting_lists: defaultdict[Hashable, list[int]] = defaultdict(list)
        sample = values[:: 1 + len(values) // 5000]
        self._frequency = Counter(itertools.chain.from_iterable(map(to_set, sample)))

    def add(self, row: int) -> None:
        members = self._members(row)
        self._sizes[row] = len(members)
        max_missing = math.floor(len(members) * (1 - Fraction(str(THRESHOLD))))
        for member in sorted(members, key=self._frequency.__getitem__)[: max_missing + 1]:
            self._posting_lists[member].append(row)

    def find_matches(self, members: frozenset[Hashable]) -> list[int]:
        """Return the added rows that are similar to `members`, ascending."""
        posting_lists = map(self._posting_lists.__getitem__, self._posting_lists.keys() & members)
        size = len(members)
        return sorted(
            row
            for row in set(itertools.chain.from_iterable(posting_lists))
            if min(size, self._sizes[row]) / max(size, self._sizes[row]) >= THRESHOLD
            and is_similar(members, self._members(row))
        )

    def add_all_matching_earlier(self, count: int) -> Iterator[list[int]]:
        """Add the first `count` rows; yield for each the earlier rows that are similar to it."""
        for row in range(count):
            yield self.find_matches(self._members(row))
            self.add(row)


def find_all_matches(
    values: Sequence[Any], queries: Sequence[Any], to_set: ToSet
) -> list[list[int]]:
    """Return the rows of `values` that are similar to each query."""
    # The queries are the smaller side, so they are indexed and the values stream past.
    index = ExactIndex(queries, to_set)
    for query_index in range(len(queries)):
        index.add(query_index)
    matches: list[list[int]] = [[] for _ in queries]
    for row, value in enumerate(values):
        for query_index in index.find_matches(to_set(value)):
            matches[query_index].append(row)
    return matches


def find_duplicates(values: Sequence[Any], to_set: ToSet) -> tuple[list[int], list[int]]:
    """Return the rows that keep-first deduplication drops, and the rows that have any match."""
    dropped: set[int] = set()
    matched: set[int] = set()
    index = ExactIndex(values, to_set)
    for row, earlier in enumerate(index.add_all_matching_earlier(len(values))):
        if earlier:
            matched.update(earlier, [row])
        if not dropped.issuperset(earlier):
            dropped.add(row)
    return sorted(dropped), sorted(matched)
