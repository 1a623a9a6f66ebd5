"""Feature extraction for TF-IDF matching: the character trigrams of each word.

A word is padded with two spaces on each side, so "cat" has the terms "  c", " ca", "cat", "at " and
"t  ". Chinese, Japanese and Korean characters give unigrams and bigrams instead. A word that
has a digit is also a term as a whole, and its hash has `NUMBER_TERM_BIT` set.

A feature is `2 * term_id` for a term's first occurrence in a text, and `2 * term_id + 1` for its
second. Later occurrences add nothing, so every text is a set of features.
"""

import numpy as np

from lshdb.common.arrays import Bytes, Ints, Keys, Words
from lshdb.kernels.runtime.hashing import GOLDEN_RATIO, create_hash_set, find_slot, mix_hash
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.memory import grow_array, i64, u64
from lshdb.kernels.sets.features import Tokeniser, normalise_text
from lshdb.kernels.sets.unicode import BOUNDARY

NUMBER_TERM_BIT = u64(2)

_HYPHEN, _SLASH, _APOSTROPHE, _PERIOD = b"-/'."
# U+3000 and above, as big-endian UTF-8 bytes.
_FIRST_CJK_CHARACTER = 0xE38080
_INITIAL_TERM_CAPACITY = 4096


@inlined
def _is_letter(byte: int) -> bool:
    return byte >= 0x80 or ord("a") <= (byte | 0x20) <= ord("z")


@inlined
def _is_alphanumeric(byte: int) -> bool:
    return _is_letter(byte) or ord("0") <= byte <= ord("9")


@leaf
def _remove_inner_punctuation(text: Bytes, output: Bytes) -> int:
    """Copy `text` so that "PS-LX350" equals "PSLX350" and "I.B.M" equals "IBM"; return the size."""
    size = 0
    for index in range(len(text)):
        byte = text[index]
        if _APOSTROPHE <= byte <= _SLASH and 0 < index < len(text) - 1:
            previous, following = i64(text[index - 1]), i64(text[index + 1])
            if byte == _PERIOD:
                if _is_letter(previous) and _is_letter(following):
                    continue
            elif (
                (byte == _HYPHEN or byte == _SLASH or byte == _APOSTROPHE)  # noqa: SIM109
                and _is_alphanumeric(previous)
                and _is_alphanumeric(following)
            ):
                continue
        output[size] = byte
        size += 1
    return size


@inlined
def _hash_term(first: int, second: int, third: int) -> int:
    term_hash = mix_hash(u64(first << 32 | second) * GOLDEN_RATIO, u64(third))
    return term_hash & ~NUMBER_TERM_BIT | u64(1)


@leaf
def _hash_terms(words: Bytes, size: int, hashes: Words) -> int:
    """Hash the terms of zero-separated `words`; return their count, at most `2 * size + 2`."""
    first = second = count = offset = 0
    word_hash, has_digit = GOLDEN_RATIO, False
    while offset <= size:
        character = i64(words[offset])
        offset += 1
        if character == BOUNDARY:
            continue
        while character and words[offset] & 0xC0 == 0x80:
            character = (character << 8 | words[offset]) & 0xFFFFFFFF
            offset += 1
        if 0 < character < _FIRST_CJK_CHARACTER:
            word_hash = mix_hash(word_hash, u64(character))
            has_digit |= ord("0") <= character <= ord("9")
        else:
            if has_digit:
                hashes[count] = word_hash | NUMBER_TERM_BIT
                count += 1
            word_hash, has_digit = GOLDEN_RATIO, False
        if character >= _FIRST_CJK_CHARACTER:
            hashes[count] = _hash_term(1, 0, character)
            count += 1
            first = 0
        if character or second:
            hashes[count] = _hash_term(first, second, character)
            count += 1
        if second and not character:
            hashes[count] = _hash_term(second, 0, 0)
            count += 1
        first, second = (second, character) if character else (0, 0)
    return count


@helper
def _build_term_table(term_hashes: Words, capacity: int) -> tuple[Words, Keys]:
    """Return a hash set for `capacity` terms, and the term id in each of its slots."""
    slots = create_hash_set(capacity)
    term_ids = np.empty(len(slots), np.uint32)
    for term_id in range(len(term_hashes)):
        slot = find_slot(slots, term_hashes[term_id])
        slots[slot], term_ids[slot] = term_hashes[term_id], term_id
    return slots, term_ids


@kernel
def extract_trigram_features(
    texts: Bytes, starts: Ints, tokeniser: Tokeniser
) -> tuple[Keys, Ints, Words]:
    """Return the features of all texts, each text's start in them, and each term id's hash."""
    features = np.empty(3 * (starts[-1] - starts[0]) // 2, np.uint32)
    feature_starts = np.zeros(len(starts), np.int64)
    term_hashes = np.empty(_INITIAL_TERM_CAPACITY, np.uint64)
    # For each term, `2 * row + is_repeat` of the last feature that was written for it.
    last_occurrences = np.empty(_INITIAL_TERM_CAPACITY, np.int64)
    slots, term_ids = _build_term_table(term_hashes[:0], len(term_hashes))
    term_count = feature_count = 0
    for row in range(len(starts) - 1):
        text = np.empty(starts[row + 1] - starts[row], np.uint8)
        size = _remove_inner_punctuation(texts[starts[row] : starts[row + 1]], text)
        words, size = normalise_text(text[:size], tokeniser)
        hashes = np.empty(2 * size + 2, np.uint64)
        hash_count = _hash_terms(words, size, hashes)
        if feature_count + hash_count > len(features):
            features = grow_array(features, feature_count + hash_count)
        if term_count + hash_count > len(term_hashes):
            term_hashes = grow_array(term_hashes, term_count + hash_count)
            last_occurrences = grow_array(last_occurrences, len(term_hashes))
            slots, term_ids = _build_term_table(term_hashes[:term_count], len(term_hashes))
        for index in range(hash_count):
            slot = u64(find_slot(slots, hashes[index]))
            if slots[slot] == u64(0):
                slots[slot], term_ids[slot] = hashes[index], term_count
                term_hashes[term_count], last_occurrences[term_count] = hashes[index], -1
                term_count += 1
            term_id = term_ids[slot]
            occurrence = max(2 * row, last_occurrences[term_id] + 1)
            if occurrence <= 2 * row + 1:
                last_occurrences[term_id] = occurrence
                features[u64(feature_count)] = 2 * term_id + (occurrence & 1)
                feature_count += 1
        feature_starts[row + 1] = feature_count
    return features[:feature_count], feature_starts, term_hashes[:term_count].copy()
