"""Compressing the metadata in item headers with FSST, a static table of up to 255 symbols.

Unlike LZ4 or zstd, FSST halves text of a few hundred bytes, and a kernel can decompress one record
without its neighbours. Each block ends with a copy of its symbol table, so that merges can reuse
blocks. `lshdb.kernels.storage.fsst` has the encoder and the decoder.
"""

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Bytes, Ints, Ragged, Words
from lshdb.common.kernel_abi import ESCAPE_CODE, SYMBOL_COUNT
from lshdb.storage.columns import PackedBlocks, pack_variable_records

# Shorter headers are stored as they are, because hits are read faster that way.
MIN_HEADER_BYTES = 96
# Training takes milliseconds, so a stream of headers is compressed only from this size on. Merges
# compress the small segments later.
MIN_STREAM_BYTES = 1 << 20
# A symbol table is trained only on a batch with this many bytes in long headers.
MIN_TRAINING_BYTES = 24 << 10
# A symbol table serves this many bytes of headers before the next is trained.
_RETRAINING_BYTES = 16 << 20
_SAMPLE_BYTES = 48 << 10
_SAMPLE_RUN_BYTES = 256
_TRAINING_ROUNDS = 5
# A byte without a symbol costs two bytes, so a symbol of one byte counts as if it had this length.
_SINGLE_BYTE_GAIN = 4
# In training, a token is a code, or SYMBOL_COUNT plus an escaped byte.
_TOKEN_COUNT = 2 * SYMBOL_COUNT


def _encode_symbol_table(symbols: Words, lengths: Ints) -> Bytes:
    """Unused codes get the symbol b"\\0", which is harmless to the encoder."""
    padding = 0, SYMBOL_COUNT - len(symbols)
    stored_lengths = np.pad(lengths - 1, padding).astype(np.uint8)
    return np.concatenate((np.pad(symbols, padding).view(np.uint8), stored_lengths))


def _improve_symbol_table(table: Bytes, sample: Bytes) -> Bytes:
    """Encode `sample`, and select the tokens and pairs of tokens that cover the most bytes."""
    codes = kernels.storage.fsst.encode_bytes(table, sample)
    is_escape = codes == ESCAPE_CODE
    tokens = (codes + SYMBOL_COUNT * np.roll(is_escape, 1))[~is_escape]
    literals = np.arange(SYMBOL_COUNT, dtype=np.uint64)
    token_symbols = np.concatenate((table[:-SYMBOL_COUNT].view(np.uint64), literals))
    token_lengths = np.pad(table[-SYMBOL_COUNT:], (0, SYMBOL_COUNT)).astype(np.int64) + 1
    pairs, pair_counts = np.unique(tokens[:-1] * _TOKEN_COUNT + tokens[1:], return_counts=True)
    left, right = np.divmod(pairs, _TOKEN_COUNT)
    # numpy defines a shift by 64 bits as 0, so a pair is truncated to 8 bytes.
    shifts = (8 * token_lengths[left]).astype(np.uint64)
    symbols = np.append(token_symbols, token_symbols[left] | token_symbols[right] << shifts)
    lengths = np.append(token_lengths, np.minimum(token_lengths[left] + token_lengths[right], 8))
    counts = np.append(np.bincount(tokens, minlength=_TOKEN_COUNT), pair_counts)
    gains = counts * np.where(lengths == 1, _SINGLE_BYTE_GAIN, lengths)
    best = np.argsort(-gains, kind="stable")[: 4 * SYMBOL_COUNT]
    # The encoder has one slot for each prefix of three bytes.
    prefixes = (symbols[best] & 0xFFFFFF).astype(np.int64) << 2 | np.minimum(lengths[best], 3)
    best = best[np.sort(np.unique(prefixes, return_index=True)[1])[:ESCAPE_CODE]]
    return _encode_symbol_table(symbols[best], lengths[best])


def train_symbol_table(headers: Ragged) -> Bytes | None:
    """Return a symbol table for the long records of `headers`, or None if there are too few."""
    if headers.byte_count < MIN_TRAINING_BYTES:
        return None
    is_long = np.diff(headers.starts) >= MIN_HEADER_BYTES
    data = (headers if is_long.all() else headers.select_rows(is_long)).get_flat_data()
    if len(data) < MIN_TRAINING_BYTES:
        return None
    runs = data[: len(data) - len(data) % _SAMPLE_RUN_BYTES].reshape(-1, _SAMPLE_RUN_BYTES)
    run_count = min(len(runs), _SAMPLE_BYTES // _SAMPLE_RUN_BYTES)
    # Without the byte 255 in the sample, that byte in the encoded sample is always an escape.
    sample = np.minimum(runs[np.arange(run_count) * len(runs) // run_count], ESCAPE_CODE - 1)
    table = _encode_symbol_table(np.empty(0, np.uint64), np.empty(0, np.int64))
    for _ in range(_TRAINING_ROUNDS):
        table = _improve_symbol_table(table, sample.reshape(-1))
    return table


class SymbolTableTrainer:
    """Supplies the symbol table for each batch of a stream, and retrains it at intervals.

    A table holds fragments of the headers that it was trained on. Use a new trainer for each
    segment, so that deleting a segment's rows leaves none of their bytes in another segment.
    """

    def __init__(self) -> None:
        self._table: Bytes | None = None
        self._stream_bytes = 0
        self._next_training_offset = MIN_STREAM_BYTES

    def select_table(self, headers: Ragged) -> Bytes | None:
        self._stream_bytes += headers.byte_count
        if self._stream_bytes >= self._next_training_offset:
            table = train_symbol_table(headers)
            if table is not None:
                self._table = table
                self._next_training_offset = self._stream_bytes + _RETRAINING_BYTES
        return self._table


def pack_headers(headers: Ragged, symbol_table: Bytes | None) -> PackedBlocks:
    """Split `headers` into blocks, compressed with `symbol_table` if that saves 10%."""
    if symbol_table is not None:
        data, starts, is_compressed = kernels.storage.fsst.compress_headers(
            symbol_table, *headers, MIN_HEADER_BYTES
        )
        if starts[-1] < 0.9 * headers.byte_count:
            trailer = symbol_table.tobytes()
            return pack_variable_records(Ragged(data, starts), is_compressed, trailer)
    return pack_variable_records(headers)
