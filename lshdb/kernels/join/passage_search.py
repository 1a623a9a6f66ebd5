"""Approximate substring search over word hashes: seed lookup, then banded edit distance.

An edit is the insertion, deletion or substitution of one word, and changes at most one of an
item's disjoint n-grams. So if `max_edits + required_hits` of them are indexed as seeds, a passage
within `max_edits` of the item contains `required_hits` seeds unchanged, and no match is missed.
"""

from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Floats, Ints, Words
from lshdb.kernels.join.binary_search import find_first_at_least
from lshdb.kernels.runtime.hashing import GOLDEN_RATIO
from lshdb.kernels.runtime.jit import helper, kernel, leaf
from lshdb.kernels.runtime.memory import u64

#: An item with fewer words matches only a text that has no other words.
MIN_PASSAGE_WORDS = 3

_UNREACHABLE = -(1 << 40)


class SeedIndex(NamedTuple):
    """Item `i` has the word hashes `words[starts[i]:starts[i + 1]]`.

    `seed_hashes` is ascending; `seed_items` and `seed_offsets` give each seed's item and first
    word. `seed_filter` is a bitmap with the bit `hash >> filter_shift` set for every seed.
    """

    words: Words
    starts: Ints
    max_edits: Ints
    required_hits: Ints
    seed_length: int
    seed_hashes: Words
    seed_items: Ints
    seed_offsets: Ints
    seed_filter: Words
    filter_shift: int


@leaf
def _hash_ngram(words: Words, start: int, length: int) -> int:
    state = u64(0)
    for index in range(start, start + length):
        state = (state + words[u64(index)]) * GOLDEN_RATIO
    return state


@kernel
def hash_ngrams(words: Words, starts: Ints, lengths: Ints) -> Words:
    hashes = np.empty(len(starts), np.uint64)
    for index in range(len(starts)):
        hashes[index] = _hash_ngram(words, starts[index], lengths[index])
    return hashes


@helper
def _count_edits(item: Words, text: Words, diagonal: int, max_edits: int) -> int:
    """Return the edit distance from `item` to the closest passage of `text`, or `max_edits + 1`.

    This is the Landau-Vishkin algorithm. It covers every alignment that touches a diagonal (text
    offset minus item offset) within `max_edits` of `diagonal`.
    """
    first_diagonal = diagonal - 2 * max_edits
    diagonal_count = min(4 * max_edits, len(text) - first_diagonal) + 1
    # For each diagonal, the longest prefix of the item that the edits so far can align.
    prefix_lengths = np.empty(diagonal_count + 1, np.int64)
    for index in range(diagonal_count):
        prefix_lengths[index] = -1 if first_diagonal + index >= 0 else _UNREACHABLE
    prefix_lengths[diagonal_count] = _UNREACHABLE
    for edit_count in range(max_edits + 1):
        previous = _UNREACHABLE
        for index in range(diagonal_count):
            shift, length = first_diagonal + index, prefix_lengths[index] + 1
            if edit_count:
                length = max(length, previous, prefix_lengths[index + 1] + 1)
            max_length = min(len(item), len(text) - shift)
            length = min(length, max_length)
            while 0 <= length < max_length and item[u64(length)] == text[u64(shift + length)]:
                length += 1
            if length == len(item):
                return edit_count
            previous, prefix_lengths[index] = prefix_lengths[index], length
    return max_edits + 1


@leaf
def _find_next_seed(index: SeedIndex, text: Words, offset: int, length: int) -> tuple[int, int]:
    """Return the next offset whose n-gram passes the filter, or -1, and the n-gram's hash."""
    for start in range(offset, len(text) - length + 1):
        ngram_hash = _hash_ngram(text, start, length)
        bit = ngram_hash >> u64(index.filter_shift)
        if index.seed_filter[bit >> u64(6)] >> (bit & u64(63)) & u64(1):
            return start, ngram_hash
    return -1, u64(0)


@kernel
def find_best_items(index: SeedIndex, words: Words, starts: Ints) -> tuple[Ints, Floats]:
    """Return each text's best item, or -1, and the score `1 - edits / item words`."""
    best_items, best_scores = np.empty(len(starts) - 1, np.int64), np.zeros(len(starts) - 1)
    # Positions are `(row + 1) << 32 | offset`, so no item's state carries over to the next text.
    hit_counts = np.zeros(len(index.max_edits), np.int64)
    last_hits = np.zeros(len(index.max_edits), np.int64)
    verified_diagonals = np.zeros(len(index.max_edits), np.int64)
    for row in range(len(best_items)):
        text, best_items[row] = words[starts[row] : starts[row + 1]], -1
        seed_length, offset = min(index.seed_length, len(text)), -1
        while best_scores[row] < 1:
            offset, ngram_hash = _find_next_seed(index, text, offset + 1, seed_length)
            if offset < 0:
                break
            position = (row + 1) << 32 | offset
            first_seed = find_first_at_least(
                index.seed_hashes, 0, len(index.seed_hashes), ngram_hash
            )
            for seed in range(first_seed, len(index.seed_hashes)):
                if index.seed_hashes[seed] != ngram_hash:
                    break
                item = index.seed_items[seed]
                start, end = index.starts[item], index.starts[item + 1]
                word_count, max_edits = end - start, index.max_edits[item]
                is_chained = position - last_hits[item] <= word_count + max_edits
                hit_counts[item], last_hits[item] = hit_counts[item] * is_chained + 1, position
                diagonal = position - index.seed_offsets[seed]
                if (
                    hit_counts[item] < index.required_hits[item]
                    or abs(diagonal - verified_diagonals[item]) <= max_edits
                    or word_count < min(MIN_PASSAGE_WORDS, len(text))
                ):
                    continue
                verified_diagonals[item] = diagonal
                edit_count = _count_edits(
                    index.words[start:end], text, offset - index.seed_offsets[seed], max_edits
                )
                score = (word_count - edit_count) / word_count
                if edit_count <= max_edits and score > best_scores[row]:
                    best_items[row], best_scores[row] = item, score
    return best_items, best_scores
