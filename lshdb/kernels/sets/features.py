"""From a stored text or set to its features: the 64-bit hashes of its shingles or tokens.

Features are never 0, an item has at least one, and a feature may repeat.
"""

import numpy as np

from lshdb.common.arrays import Bytes, Ints, Words
from lshdb.kernels.runtime.hashing import GOLDEN_RATIO, hash_bytes, mix_hash
from lshdb.kernels.runtime.jit import helper, inlined, kernel, leaf
from lshdb.kernels.runtime.memory import (
    copy_bytes,
    count_trailing_zeros,
    get_array_address,
    grow_array,
    i64,
    keep_alive,
    load_u8,
    load_u64,
    store_u64,
    u64,
)
from lshdb.kernels.sets.ascii_lanes import (
    LANES,
    find_nonzero_lanes,
    fold_lanes,
    fold_lanes_keeping_symbols,
    move_symbol_lanes,
)
from lshdb.kernels.sets.punctuation import remove_sentence_punctuation
from lshdb.kernels.sets.unicode import (
    BOUNDARY,
    BUFFER_TOO_SMALL,
    HIGH_BITS,
    MAY_COMBINE,
    NEEDS_COMPOSITION,
    NO_BOUNDARY,
    fold_text,
    normalise_nfkc,
)
from lshdb.kernels.storage.msgpack_walker import read_object_header

#: The unit, the shingle size, the address of the Unicode table and the tokeniser's version. It is
#: a plain tuple because numba takes much longer to dispatch on a named one.
type Tokeniser = tuple[int, int, int, int]
TOKENS, WORDS, CHARACTERS = range(3)

# A text is followed by this many zeros, and then by at least `LANES` more readable bytes.
_ZERO_PADDING = LANES + 8
_PADDING = _ZERO_PADDING + LANES
_LOW_BITS = u64(0x0101010101010101)


@inlined
def _write_padding(end: int) -> None:
    for offset in range(0, _ZERO_PADDING, 8):
        store_u64(end + offset, u64(0))


@helper
def _fold_ascii(text: Bytes, keeps_symbols: bool, copy_count: int) -> tuple[Bytes, bool]:
    """Return a padded copy of `text` with its ASCII folded, and whether it is all ASCII."""
    padded, non_ascii = np.empty(copy_count * (len(text) + _PADDING), np.uint8), u64(0)
    start = get_array_address(padded)
    copy_bytes(start, get_array_address(text), len(text))
    _write_padding(start + len(text))
    for block in range(start, start + len(text), LANES):
        non_ascii |= fold_lanes_keeping_symbols(block) if keeps_symbols else fold_lanes(block)
    return padded, not non_ascii


@helper
def _fold_characters(text: Bytes, tokeniser: Tokeniser) -> tuple[Bytes, int]:
    """Apply NFKC and case folding, and zero the separators. Returns a padded buffer and a size."""
    unit, _, table, version = tokeniser
    boundary = BOUNDARY if version > 1 else 0 if unit == WORDS else NO_BOUNDARY
    # Few texts have a character that may combine, and only those are composed first.
    stop_flag, capacity = MAY_COMBINE, 2 * len(text) + 256
    # The second half of such a buffer is for `_hash_words_and_symbols`.
    copy_count = 2 if version > 1 and unit == WORDS else 1
    while True:
        padded, is_ascii = _fold_ascii(text, version > 1, copy_count)
        if is_ascii:
            return padded, len(text)
        start, end = get_array_address(padded), get_array_address(padded) + len(text)
        folded = np.empty(copy_count * (capacity + _PADDING), np.uint8)
        target = get_array_address(folded)
        size = fold_text(start, end, table, boundary, stop_flag, target, capacity)
        if size == NEEDS_COMPOSITION:
            copy_bytes(start, get_array_address(text), len(text))
            text, stop_flag = normalise_nfkc(start, end, table), 0
        keep_alive(padded)
        if size >= 0:
            _write_padding(target + size)
            return folded, size
        if size == BUFFER_TOO_SMALL:
            capacity *= 2


@helper
def normalise_text(text: Bytes, tokeniser: Tokeniser) -> tuple[Bytes, int]:
    """Return the folded UTF-8 of `text`, with a zero for each separator, and its size.

    Tokeniser 2 puts a BOUNDARY byte on each side of a standalone character that has no separator
    there. At least `LANES` zeros follow the text.
    """
    folded, size = _fold_characters(text, tokeniser)
    if tokeniser[3] > 1:
        remove_sentence_punctuation(get_array_address(folded), size)
    return folded, size


@leaf
def _hash_words(start: int, size: int, symbol_offset: int, units: Words) -> int:
    """Hash each run of non-zero bytes, in order; return the count.

    Unless `symbol_offset` is 0, runs of symbols are that many bytes after the words.
    """
    count, word_carry, symbol_carry = 0, u64(0), u64(0)
    for block in range(start, start + size, LANES):
        words = find_nonzero_lanes(block)
        symbols = find_nonzero_lanes(block + symbol_offset) if symbol_offset else u64(0)
        run_starts = words & ~(words << u64(1) | word_carry)
        run_starts |= symbols & ~(symbols << u64(1) | symbol_carry)
        word_carry, symbol_carry = words >> u64(LANES - 1), symbols >> u64(LANES - 1)
        while run_starts:
            lane, state = count_trailing_zeros(run_starts), GOLDEN_RATIO
            address = block + lane + (symbol_offset & -i64(symbols >> u64(lane) & u64(1)))
            run_starts &= run_starts - u64(1)
            while True:
                chunk = load_u64(address)
                zeros = (chunk - _LOW_BITS) & ~chunk & HIGH_BITS  # Exact for the lowest zero.
                state = mix_hash(state, chunk & (zeros ^ (zeros - u64(1))))
                if zeros:
                    break
                address += 8
            units[u64(count)] = state
            count += 1
    return count


@leaf
def _hash_words_and_symbols(start: int, size: int, units: Words) -> int:
    # With the symbols moved behind the text's padding, a zero ends every run, even in "a+b".
    symbol_offset = size + _PADDING
    _write_padding(start + symbol_offset + size)
    for block in range(start, start + size, LANES):
        move_symbol_lanes(block, block + symbol_offset)
    return _hash_words(start, size, symbol_offset, units)


@helper
def _hash_characters(start: int, size: int, units: Words) -> int:
    """Hash each character, and each run of zeros between two words; return the count."""
    count, address = 0, start
    while address < start + size:
        character = load_u8(address)
        address += 1
        while load_u8(address) & 0xC0 == 0x80:
            character = (character << 8 | load_u8(address)) & 0xFFFFFFFF
            address += 1
        if character > BOUNDARY or (character == 0 and count and load_u8(address)):
            units[count] = mix_hash(GOLDEN_RATIO, u64(character))
            count += 1
    return count


@leaf
def _roll_shingles(units: Words, count: int, length: int) -> int:
    """Replace the hashes of units by those of each run of `length`; return their count."""
    length = min(length, count)
    state, outgoing_factor = u64(0), u64(1)
    for unit in range(length - 1):
        state = state * GOLDEN_RATIO + units[unit]
        outgoing_factor *= GOLDEN_RATIO
    for start_unit in range(count - length + 1):
        shingle = state * GOLDEN_RATIO + units[u64(start_unit + length - 1)]
        state = shingle - units[u64(start_unit)] * outgoing_factor
        units[u64(start_unit)] = max(shingle, u64(1))
    return count - length + 1


@helper
def _hash_tokens(packed: Bytes) -> Words:
    address = get_array_address(packed)
    end = address + len(packed)
    _, size, count = read_object_header(address, end) if address < end else (0, 0, 0)
    tokens = np.empty(min(count, len(packed)) + 1, np.uint64)
    address += size
    count = 0
    while address < end and count < len(tokens):
        size = read_object_header(address, end)[1]
        tokens[count] = max(hash_bytes(address, size), u64(1))
        address += size
        count += 1
    if count == 0:  # So that empty sets equal each other and nothing else.
        tokens[0] = GOLDEN_RATIO
    return tokens[: max(count, 1)]


@helper
def extract_features(value: Bytes, tokeniser: Tokeniser) -> Words:
    unit, length, _, version = tokeniser
    if unit == TOKENS:
        return _hash_tokens(value)
    folded, size = normalise_text(value, tokeniser)
    units = np.empty(size + 1, np.uint64)
    if unit == CHARACTERS:
        count = _hash_characters(get_array_address(folded), size, units)
    elif version == 1:
        count = _hash_words(get_array_address(folded), size, 0, units)
    else:
        count = _hash_words_and_symbols(get_array_address(folded), size, units)
    keep_alive(folded)
    if count == 0:  # A text with no words matches only an equal text.
        units[0] = max(hash_bytes(get_array_address(value), len(value)), u64(1))
        return units[:1]
    return units[: _roll_shingles(units, count, length)]


@kernel
def extract_batch_features(values: Bytes, starts: Ints, tokeniser: Tokeniser) -> tuple[Words, Ints]:
    """Return the features of a batch, and each item's offset in them."""
    feature_starts = np.zeros(len(starts), np.int64)
    if len(starts) == 2:  # A copy would double the memory of a large value.
        features = extract_features(values[starts[0] : starts[1]], tokeniser)
        feature_starts[1] = len(features)
        return features, feature_starts
    features = np.empty((starts[-1] - starts[0]) // 4 + 8, np.uint64)
    count = 0
    for row in range(len(starts) - 1):
        item_features = extract_features(values[starts[row] : starts[row + 1]], tokeniser)
        if count + len(item_features) > len(features):
            features = grow_array(features, count + len(item_features))
        copy_bytes(
            get_array_address(features) + 8 * count,
            get_array_address(item_features),
            8 * len(item_features),
        )
        count += len(item_features)
        keep_alive(item_features)
        feature_starts[row + 1] = count
    return features[:count], feature_starts
