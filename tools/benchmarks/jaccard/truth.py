"""Queries and their exact results, computed once and cached beside the data."""

import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from tools.benchmarks.harness import Corpus
from tools.benchmarks.jaccard import oracle

QUERY_COUNT = 5000
REPLACED_FRACTION = 1 / 35


def make_queries(corpus: Corpus) -> list[Any]:
    """Return stored values with about one word or token in 35 replaced by another."""
    rng = random.Random(0)
    sources = rng.sample(corpus.values, min(QUERY_COUNT, len(corpus.values)))
    split = oracle.WORD.findall if corpus.kind == "text" else list
    replacements = [word for source in sources[:500] for word in split(source)]

    def replace_sometimes(word: str) -> str:
        return rng.choice(replacements) if rng.random() < REPLACED_FRACTION else word

    if corpus.kind == "text":
        return [
            oracle.WORD.sub(lambda word: replace_sometimes(word[0]), source) for source in sources
        ]
    return [list(dict.fromkeys(map(replace_sometimes, source))) for source in sources]


class GroundTruth:
    """The oracle's results on one corpus. A row is an index into the corpus."""

    def __init__(self, corpus: Corpus, data: Path) -> None:
        self._corpus = corpus
        # A change to the data or to the oracle invalidates the cached results.
        digest = xxhash.xxh3_64(msgspec.msgpack.encode(corpus.values))
        for source in (__file__, oracle.__file__):
            digest.update(Path(source).read_bytes())
        self._directory = data / "truth" / f"{corpus.name}-{digest.hexdigest()}"

    def get_queries(self) -> list[Any]:
        return self._load_or_compute("queries", lambda: make_queries(self._corpus))

    def get_matches(self, unit: str) -> list[list[int]]:
        """Return the rows that each query should find."""
        return self._load_or_compute(
            f"matches-by-{unit}",
            lambda: oracle.find_all_matches(
                self._corpus.values, self.get_queries(), oracle.TO_SET[unit]
            ),
        )

    def get_duplicates(self, unit: str) -> tuple[set[int], set[int]]:
        """Return the rows that keep-first deduplication drops, and the rows that have any match."""
        dropped, matched = self._load_or_compute(
            f"duplicates-by-{unit}",
            lambda: oracle.find_duplicates(self._corpus.values, oracle.TO_SET[unit]),
        )
        return set(dropped), set(matched)

    def _load_or_compute[Result](self, name: str, compute: Callable[[], Result]) -> Result:
        path = self._directory / f"{name}.json"
        if not path.exists():
            print(f"Computing {path}, once.", file=sys.stderr)
            self._directory.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(".part")
            temporary_path.write_bytes(msgspec.json.encode(compute()))
            temporary_path.replace(path)
        result: Result = msgspec.json.decode(path.read_bytes())
        return result
