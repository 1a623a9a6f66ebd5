"""Load the data sets that `tools.benchmark_data` writes."""

import bisect
import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Corpus:
    """Texts (`kind` is "text") or token lists (`kind` is "set"), with their ids."""

    name: str
    kind: str
    ids: list[str]
    values: list[Any]

    @property
    def size(self) -> int:
        """The number of characters or tokens."""
        return sum(map(len, self.values))

    @property
    def title(self) -> str:
        unit = "characters" if self.kind == "text" else "tokens"
        return f"{self.name}: {len(self.ids):,} {self.kind}s, {self.size:,} {unit}"

    def take_prefix(self, count: int, size: float = float("inf")) -> Corpus:
        """Return the first records: at most `count`, and just enough to reach `size`."""
        ends = list(itertools.accumulate(map(len, self.values[:count])))
        count = min(count, bisect.bisect_left(ends, size) + 1)
        return replace(self, ids=self.ids[:count], values=self.values[:count])


def find_data_file(directory: Path, name: str, suffix: str) -> Path:
    """Return a data set's file, or exit with the command that makes it."""
    path = directory / f"{name}{suffix}"
    if not path.exists():
        raise SystemExit(
            f"{path} is missing: python -m tools.benchmark_data --out {directory} {name}"
        )
    return path


def load_corpus(directory: Path, name: str, limit: int | None = None) -> Corpus:
    with find_data_file(directory, name, ".jsonl").open("rb") as lines:
        records = [msgspec.json.decode(line) for line in itertools.islice(lines, limit)]
    kind, field = ("text", "text") if "text" in records[0] else ("set", "tokens")
    ids = [record["id"] for record in records]
    return Corpus(name, kind, ids, [record[field] for record in records])


def load_vectors(directory: Path, name: str, limit: int | None = None) -> NDArray[np.float32]:
    return np.array(np.load(find_data_file(directory, name, ".npy"), mmap_mode="r")[:limit])
