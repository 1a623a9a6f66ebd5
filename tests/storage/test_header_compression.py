"""FSST compression of the metadata in item headers."""

import random

import msgpack
import numpy as np
import pytest

import lshdb
from lshdb.common.arrays import Ragged
from lshdb.common.kernel_abi import HEADER_COLUMN, HEADERS, SYMBOL_TABLE_BYTES
from lshdb.storage.columns import ColumnFactory
from lshdb.storage.header_compression import pack_headers, train_symbol_table
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment, SegmentState

TEXT = "the of a database stores each vector and its chunk text with naïve 日本語 \0 \x7f"


def make_text(rng, word_count):
    return " ".join(rng.choices(TEXT.split(" "), k=word_count))


def make_headers(rng, count):
    """Return headers with text, incompressible bytes, escape bytes, and no metadata."""
    generators = [
        lambda: {"text": make_text(rng, rng.randrange(200))},
        lambda: {"text": make_text(rng, 60), "digest": rng.randbytes(rng.randrange(20))},
        lambda: {"text": make_text(rng, 60), "fill": rng.choice([b"\xff", b"\0"]) * 9},
        lambda: {"blob": rng.randbytes(100)},
        lambda: None,
    ]
    ids = [rng.choice([row, "x" * rng.randrange(120)]) for row in range(count)]
    return [msgpack.packb(id) + msgpack.packb(rng.choice(generators)()) for id in ids]


def read_headers(packed):
    column = ColumnFactory.in_memory().write_blocks(packed)
    segment = Segment(column.row_count, {HEADER_COLUMN: column})
    reader = MultiSegmentReader.from_states([SegmentState(segment)])
    return reader.read_records(HEADERS, np.arange(column.row_count)).split()


@pytest.mark.parametrize("seed", range(5))
def test_headers_round_trip_under_a_table_trained_on_other_data(seed):
    rng = random.Random(seed)
    table = train_symbol_table(Ragged.join(make_headers(rng, 300)))
    headers = make_headers(rng, 1500)
    packed = pack_headers(Ragged.join([b"skipped", *headers]).slice_rows(1, 1501), table)
    assert sum(map(len, packed.blocks)) < 0.6 * sum(map(len, headers))
    assert read_headers(packed) == headers


def test_damaged_blocks_raise_corruption_error_or_decode_within_bounds():
    rng = random.Random(0)
    headers = Ragged.join(make_headers(rng, 300))
    packed = pack_headers(headers.slice_rows(0, 20), train_symbol_table(headers))
    [original] = packed.blocks
    error_count = 0
    for _ in range(300):
        block = bytearray(original)
        block[rng.randrange(len(block))] = rng.randrange(256)
        truncated_size = len(block) - rng.choice([0, 0, 0, 1, SYMBOL_TABLE_BYTES])
        packed.blocks[0] = bytes(block[:truncated_size])
        try:
            assert len(read_headers(packed)) == 20
        except lshdb.CorruptionError:
            error_count += 1
    assert 100 < error_count < 300


def test_long_text_is_stored_compressed_and_read_back_after_merges(db):
    rng = random.Random(0)
    metas = [{"text": make_text(rng, 80), "page": row} for row in range(8000)]
    metas[7]["text"] = make_text(rng, 100_000)  # Larger than a block, even when compressed.
    index = db.create_index("chunks", "set")
    for start in range(0, 8000, 1000):
        rows = range(start, start + 1000)
        index.insert_many(rows, [[row] for row in rows], metas[start : start + 1000])
    assert index.stats()["bytes"][HEADER_COLUMN] < 0.5 * len(msgpack.packb(metas))
    assert [item.meta for item in index.items()] == metas
    assert [hits[0].meta for hits in index.query_many([[7], [7999]])] == [metas[7], metas[7999]]
    assert index[7].meta == metas[7]
    assert db.check() == []
