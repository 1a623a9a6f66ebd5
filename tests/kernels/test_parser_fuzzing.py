"""The LZ4 decoder and the msgpack walker, compared with the libraries on seeded random input.

Set LSHDB_FUZZ_CASES to run more cases than the default.
"""

import os
import random

import lz4.block
import msgpack
import numpy as np

import lshdb
from lshdb import kernels
from lshdb.common.arrays import Ragged
from lshdb.common.kernel_abi import COMPRESSED, VALUES
from lshdb.storage.columns import ColumnFactory, PackedBlocks
from lshdb.storage.multi_segment_reader import MultiSegmentReader
from lshdb.storage.segments import Segment, SegmentState

CASE_COUNT = int(os.environ.get("LSHDB_FUZZ_CASES", 1500))


def decompress_with_kernel(record):
    """Read `record` as the only, compressed, record of a column."""
    builder = ColumnFactory.in_memory().create_builder(0)
    offsets = np.array([8, 8 + len(record) | COMPRESSED], "<u4")
    builder.append_blocks(PackedBlocks([offsets.tobytes() + record], [1]))
    reader = MultiSegmentReader.from_states(
        [SegmentState(Segment(1, {"values": builder.finish()}))]
    )
    return reader.read_records(VALUES, np.zeros(1, np.int64)).split()[0]


def make_compressible_bytes(rng):
    """Return literals and matches whose lengths and distances surround the format's limits."""
    data = bytearray()
    for _ in range(rng.randrange(8)):
        length = rng.choice([1, 4, 15, 16, 19, 270, 274, 700]) + rng.randrange(-1, 2)
        if data and rng.random() < 0.6:
            distance = min(len(data), rng.choice([1, 2, 15, 16, 17, 300]))
            data += (data[-distance:] * length)[:length]
        else:
            data += rng.randbytes(length)
    return bytes(data)


def mutate_bytes(rng, data):
    mutated = bytearray(data)
    for _ in range(rng.randrange(1, 4)):
        start = rng.randrange(len(mutated) + 1)
        replacement = rng.choice([b"", b"\0", b"\xff", b"\x0f", b"\xf0", rng.randbytes(1)])
        mutated[start : start + rng.choice([0, 1, 1, 1, len(mutated)])] = replacement
    return bytes(mutated)


def test_lz4_decoder_reads_what_the_library_writes():
    rng = random.Random(0)
    for _ in range(CASE_COUNT):
        data = make_compressible_bytes(rng)
        mode = rng.choice(["default", "fast", "high_compression"])
        assert decompress_with_kernel(lz4.block.compress(data, mode=mode)) == data


def test_lz4_decoder_rejects_damaged_input_or_agrees_with_the_library():
    rng = random.Random(1)
    accepted_count = rejected_count = 0
    for _ in range(CASE_COUNT):
        record = mutate_bytes(rng, lz4.block.compress(make_compressible_bytes(rng)))
        try:
            actual = decompress_with_kernel(record)
        except lshdb.CorruptionError:
            rejected_count += 1
            continue
        accepted_count += 1
        assert len(actual) == int.from_bytes(record[:4], "little")
        # The library also rejects a block whose last match is too near the end. With a larger
        # output buffer it applies only the checks that affect the result.
        expected = lz4.block.decompress(record[4:], uncompressed_size=len(actual) + 64)
        assert actual == expected
    assert min(accepted_count, rejected_count) > CASE_COUNT // 20


def make_object(rng, depth=0):
    """Return a value whose size is near a boundary between two msgpack encodings."""
    size = rng.choice([0, 1, 2, 4, 8, 15, 16, 31, 32, 255, 256])
    if rng.random() < 0.003:
        size = rng.choice([65535, 65536])
    match rng.randrange(8 if depth < 2 else 6):
        case 0:
            return rng.choice([None, True, False, rng.random()])
        case 1:
            return rng.getrandbits(rng.choice([5, 7, 8, 16, 32, 64]))
        case 2:
            return -rng.getrandbits(rng.choice([5, 7, 15, 31, 63]))
        case 3:
            return "x" * size
        case 4:
            return rng.randbytes(size)
        case 5:
            return msgpack.ExtType(rng.randrange(128), rng.randbytes(size))
        case 6:
            return [make_object(rng, depth + 1) for _ in range(min(size, 3))] + [0] * size
    return dict.fromkeys(range(size)) | {"nested": make_object(rng, depth + 1)}


def split_with_kernel(packed):
    data = np.frombuffer(bytearray(packed), np.uint8)
    return Ragged(data, kernels.storage.msgpack_walker.split_array(data, 1, False)[0])


def test_msgpack_walker_finds_the_boundaries_that_the_library_writes():
    rng = random.Random(2)
    for _ in range(CASE_COUNT):
        pack = msgpack.Packer(use_single_float=rng.random() < 0.5).pack
        objects = [make_object(rng) for _ in range(rng.choice([0, 1, 3, 16]))]
        assert split_with_kernel(pack(objects)).split() == list(map(pack, objects))


def test_msgpack_walker_stays_in_bounds_on_damaged_input():
    rng = random.Random(3)
    compared_count = 0
    for _ in range(CASE_COUNT):
        body = mutate_bytes(rng, b"".join(msgpack.packb(make_object(rng)) for _ in range(3)))
        packed = b"\x93" + body
        starts = split_with_kernel(packed).starts.tolist()
        assert starts == sorted(starts)
        assert starts[-1] <= len(packed)
        unpacker = msgpack.Unpacker()
        unpacker.feed(body)
        expected = [1]
        try:
            for _ in range(3):
                unpacker.skip()
                expected.append(1 + unpacker.tell())
        except ValueError, msgpack.OutOfData:
            pass
        assert starts[: len(expected)] == expected
        compared_count += len(expected) - 1
    assert compared_count > CASE_COUNT
