"""The kinds of index and shapes of data that the matrix covers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from tools.benchmarks.matrix import synthetic

# How many queries, and how many values that are not stored, come with each data set.
QUERY_COUNT = 1000


@dataclass(frozen=True)
class Scenario:
    description: str
    kind: str
    draw_values: Callable[[Generator, int], Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    # For a kind that finds the nearest: the threshold within which items are duplicates.
    duplicate_threshold: float | None = None
    string_ids: bool = False
    metadata: bool = False
    max_items: int | None = None
    # Enough items that an untimed warm-up takes the paths of a large index.
    warm_up_items: int = 10_000


_draw_texts = partial(synthetic.draw_texts, words=40)
_DIM = {"dim": synthetic.DIMENSIONS}
_VECTORS = f"clustered vectors of {synthetic.DIMENSIONS} dimensions"

SCENARIOS = {
    "text": Scenario("texts of 20 to 40 words", "text", _draw_texts),
    "long-documents": Scenario(
        "texts of 2,000 to 4,000 words",
        "text",
        partial(synthetic.draw_texts, words=4000),
        max_items=10_000,
        warm_up_items=500,
    ),
    "one-line": Scenario("texts of 4 to 8 words", "text", partial(synthetic.draw_texts, words=8)),
    "non-latin": Scenario(
        "texts of 10 to 20 words in six other scripts",
        "text",
        partial(synthetic.draw_texts, words=20, alphabets=synthetic.NON_LATIN),
    ),
    "string-ids": Scenario("texts with random string ids", "text", _draw_texts, string_ids=True),
    "metadata": Scenario("texts with metadata", "text", _draw_texts, metadata=True),
    "set": Scenario("sets of 5 to 20 strings", "set", synthetic.draw_string_sets),
    "skewed-sets": Scenario(
        "sets of up to 20,000 integers, skewed in size and in frequency",
        "set",
        synthetic.draw_skewed_sets,
    ),
    "weighted": Scenario("10 weighted words", "weighted", synthetic.draw_weighted_sets),
    "cosine": Scenario(_VECTORS, "cosine", synthetic.draw_vectors, _DIM, duplicate_threshold=0.98),
    "cosine-metadata": Scenario(
        f"{_VECTORS}, with metadata",
        "cosine",
        synthetic.draw_vectors,
        _DIM,
        duplicate_threshold=0.98,
        metadata=True,
    ),
    "euclidean": Scenario(
        _VECTORS, "euclidean", synthetic.draw_vectors, _DIM, duplicate_threshold=1.5
    ),
    "learned": Scenario(
        f'{_VECTORS}, cosine, family="learned"',
        "cosine",
        synthetic.draw_vectors,
        {**_DIM, "family": "learned"},
        duplicate_threshold=0.98,
    ),
    "dot": Scenario(_VECTORS, "dot", synthetic.draw_vectors, _DIM, duplicate_threshold=110),
    "float16": Scenario(
        f"{_VECTORS}, cosine, stored as float16",
        "cosine",
        synthetic.draw_vectors,
        {**_DIM, "dtype": "float16"},
        duplicate_threshold=0.98,
    ),
    "hamming": Scenario(
        f"clustered strings of {synthetic.BITS} bits",
        "hamming",
        synthetic.draw_bit_codes,
        {"bits": synthetic.BITS},
        duplicate_threshold=8,
    ),
}


@dataclass(frozen=True)
class Data:
    """Items to store, of which one in twenty is a near copy of another, and queries for them."""

    ids: list[Any]
    values: Any
    metas: list[dict[str, Any]] | None
    stored_ids: list[Any]  # Drawn at random, with repeats.
    queries: Any  # A near copy of each of those items.
    new_ids: list[Any]
    new_values: Any
    new_metas: list[dict[str, Any]] | None


def generate_data(scenario: Scenario, count: int) -> Data:
    rng = np.random.default_rng(count)
    total = count + QUERY_COUNT
    values = scenario.draw_values(rng, total)
    for row, source in rng.integers(count, size=(count // 20, 2)).tolist():
        values[row] = synthetic.make_near_duplicate(rng, values[source])
    ids: list[Any] = (
        synthetic.draw_string_ids(rng, total) if scenario.string_ids else list(range(total))
    )
    metas = synthetic.draw_metadata(rng, total) if scenario.metadata else None
    rows = rng.integers(count, size=QUERY_COUNT).tolist()
    queries = [synthetic.make_near_duplicate(rng, values[row]) for row in rows]
    return Data(
        ids=ids[:count],
        values=values[:count],
        metas=metas and metas[:count],
        stored_ids=[ids[row] for row in rows],
        queries=np.array(queries) if isinstance(values, np.ndarray) else queries,
        new_ids=ids[count:],
        new_values=values[count:],
        new_metas=metas and metas[count:],
    )
