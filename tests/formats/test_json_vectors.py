"""The vector kernels against Python's own conversions between floats and text."""

import json
import random

import numpy as np
import pytest

from lshdb.formats import lines, text_files
from lshdb.formats.base import InputError
from lshdb.formats.json_vectors import VectorField, encode_vectors, parse_vector_lines
from tests.support.cli import use_empty_directory  # noqa: F401
from tests.support.datasets import encode_jsonl, read_records, write_file


def parse_array(text, dim):
    batch = parse_vector_lines([b'{"vector": %s}' % text], [1], VectorField("vector", dim))
    return batch and batch.get_column("vector")[0]


def test_encoded_floats_round_trip_bit_for_bit():
    bits = np.random.default_rng(0).integers(2**32, size=40_000, dtype=np.uint32)
    powers = np.float32(10.0 ** np.arange(-45, 39))
    edges = [powers, np.nextafter(powers, 0), np.float32([0, -0.0, 7.038531e-26, 3.4028235e38])]
    values = np.concatenate([bits.view(np.float32), *edges])
    values = values[np.isfinite(values)]
    [text] = map(bytes, encode_vectors(values[None]))
    assert np.float32(json.loads(text)).tobytes() == values.tobytes()
    assert parse_array(text, len(values)).tobytes() == values.tobytes()
    assert bytes(*encode_vectors(np.float32([[0.1, -25, 1e-7]]))) == b"[0.1,-2.5e+01,1.0e-07]"


def test_parser_agrees_with_json_loads_or_declines():
    rng, accepted_count = random.Random(0), 0
    for _ in range(5000):
        numbers = [
            rng.choice([rng.gauss(0, 1) * 10 ** rng.randint(-50, 30), 7, 12_345_678]) for _ in "ab"
        ]
        text = json.dumps(numbers)
        offset = rng.randrange(len(text))
        text = text[:offset] + rng.choice(["", *"0-+.eE, []9"]) + text[offset + rng.randrange(2) :]
        if (vector := parse_array(text.encode(), 2)) is not None:
            assert vector.tolist() == np.float32(json.loads(text)).tolist(), text
            accepted_count += 1
    assert accepted_count > 500


def test_irregular_lines_are_read_like_regular_ones(monkeypatch):
    monkeypatch.setattr(text_files, "BATCH_BYTES", 100)
    monkeypatch.setattr(lines, "_MIN_KERNEL_NUMBERS", 1)
    records = [{"id": index, "vector": [index, 0.5], "n": [0.1]} for index in range(30)]
    records[10] = {"old": {"vector": [9, 9]}} | records[10]
    records[15] = {"note": '"vector" [8, 8]'} | records[15]
    records[20]["vector"] = None
    rows = read_records(write_file("a.jsonl", encode_jsonl(records)))
    assert any(isinstance(vector, np.ndarray) for _, vector, _ in rows)
    assert [{"id": id, "vector": list(vector), **meta} for id, vector, meta in rows] == (
        records[:20] + records[21:]
    )
    with pytest.raises(InputError, match="line 31: this is not valid JSON"):
        read_records(write_file("a.jsonl", encode_jsonl(records) + b'{"vector": [01, 2]}'))
