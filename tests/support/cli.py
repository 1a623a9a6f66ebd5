"""What the tests of the command line share."""

import functools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from lshdb.cli.main import cli
from tests.support import oracle

shingles = functools.cache(oracle.make_shingles)

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "lshdb"]


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_cli(*arguments, input=None, code=0):
    """Run a command in this process. An exception that would be a traceback fails the test."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_cli_json(*arguments, **options):
    return [
        json.loads(line) for line in run_cli(*arguments, "--json", **options).stdout.splitlines()
    ]


def start_cli(*arguments, **options):
    """Run a command as a process of its own; paths must be absolute."""
    return subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=ROOT, **options)


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def make_text(seed, count=60):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(10**6)}" for _ in range(count))


def make_corpus(count=120, seed=0):
    """Records of which many are another with a few words added."""
    rng = random.Random(seed)
    return [
        {
            "id": f"d{n}",
            "text": f"{make_text(rng.randrange(count // 3))} {make_text(-n, rng.randrange(16))}",
        }
        for n in range(count)
    ]


def compute_text_jaccard(a, b):
    return oracle.compute_jaccard(shingles(a), shingles(b))
