"""Differential fuzzing of the streaming JSON array parser against `json.loads`."""

import json
import os
import random
import re
from contextlib import ExitStack

import pytest

from lshdb.formats import streams, text_files
from lshdb.formats.base import InputError, InputSpec, ReadOptions
from lshdb.formats.json_array import JsonArrayReader

CASE_COUNT = int(os.environ.get("LSHDB_FUZZ_CASES", 150))
SCALARS = [None, True, False, 0, -1, 10**40, 1.5e-300, -0.25, float("-inf"), "", "\ud83d"]
SYNTAX = '[]{},:"\\ \n\r-.e0tu'


def generate_value(rng, depth=0):
    match rng.randrange(4 if depth < 3 else 2):
        case 0:
            return rng.choice(SCALARS)
        case 1:
            return "".join(rng.choices(SYNTAX + "é😀\0", k=rng.randrange(60)))
        case 2:
            return [generate_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {f"key{index}": generate_value(rng, depth + 1) for index in range(rng.randrange(4))}


def generate_document(rng):
    values = [generate_value(rng) for _ in range(rng.randrange(6))]
    text = json.dumps(values, indent=rng.choice([None, 0, 2]))
    for _ in range(rng.randrange(3)):
        offset = rng.randint(1, len(text))
        inserted = rng.choice(["", *SYNTAX, " " * 70, "9" * 70])
        text = text[:offset] + inserted + text[offset + rng.choice([0, 1, 1, 10**6]) :]
    return text


def parse_with_library(text):
    try:
        # The streaming parser deliberately accepts a comma after the last element.
        return json.loads(re.sub(r"(?<=[^\s\[]),\s*\]\s*\Z|(?<=[^\s\[])\s+,\s*\]\s*\Z", "]", text))
    except ValueError:
        return None


def parse_streaming(path):
    with ExitStack() as cleanup:
        stream, spec = streams.InputStream(str(path), cleanup), InputSpec(str(path), "", "")
        reader = JsonArrayReader(stream, spec, ReadOptions(), "[")
        try:
            return [
                record
                for batch in reader.parse_chunks(reader.read_chunks())
                for record in batch.records
            ]
        except InputError:
            return None


@pytest.mark.parametrize("batch_bytes", [1, 5, 33, 1 << 20])
def test_parser_agrees_with_json_loads(batch_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BATCH_BYTES", batch_bytes)
    rng, path, outcomes = random.Random(batch_bytes), tmp_path / "fuzz.json", set()
    for _ in range(CASE_COUNT):
        text = generate_document(rng)
        path.write_bytes(text.encode())
        expected = parse_with_library(text)
        assert parse_streaming(path) == expected, text
        outcomes.add(expected is None)
    assert outcomes == {True, False}
