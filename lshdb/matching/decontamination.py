"""Finds the texts that contain an item of a benchmark, verbatim or lightly edited."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from lshdb import kernels
from lshdb.common.arrays import Floats, Ints, Words
from lshdb.common.spec import check_number
from lshdb.common.thread_pool import map_ordered
from lshdb.errors import InvalidTypeError, InvalidValueError
from lshdb.matching.tables import Columns, Table, format_cell
from lshdb.matching.texts import encode_texts

DEFAULT_CONTAMINATION_THRESHOLD = 0.8
#: Below this, an item may have no unedited pair of words left to be found by.
MIN_CONTAMINATION_THRESHOLD = 0.6
#: An item with fewer words must occur without any edit.
MIN_EDITABLE_WORDS = 10

#: Texts are scanned in chunks of about this many characters.
CHUNK_CHARACTERS = 1 << 20

# From this threshold on, every item has more disjoint trigrams than permitted edits.
_MIN_TRIGRAM_THRESHOLD = 0.75
_MAX_REQUIRED_HITS = 4
_FILTER_BITS_PER_SEED = 64
_TEXT_OVERHEAD = 64


class Contamination(NamedTuple):
    """The corpus's `row` contains the benchmark's `item`; both are 0-based row numbers."""

    row: int
    item: int
    score: float


class Decontaminator:
    """An in-memory index of a benchmark's items, for scanning any number of texts.

    `benchmark` and `on` are as in `join`. A text's score for an item is `1 - edits / words`:
    `words` is the item's length, and `edits` is the lowest number of word insertions, deletions and
    substitutions that turn a passage of the text into the item. The search is exact. An item of
    under 10 words must occur without edits, and an item of under 3 must be the whole text.
    """

    def __init__(
        self, benchmark: Any, on: Columns | None = None, threshold: float | None = None
    ) -> None:
        self.threshold = check_number(
            "threshold",
            DEFAULT_CONTAMINATION_THRESHOLD if threshold is None else threshold,
            MIN_CONTAMINATION_THRESHOLD,
            1,
        )
        texts = Table(benchmark, "benchmark").read_texts(on, "on")
        rows_by_text: dict[str, int] = {}
        for row, text in enumerate(texts):
            if text.strip():
                rows_by_text.setdefault(text, row)
        if not rows_by_text:
            raise InvalidValueError("the benchmark has no item with any text")
        self._item_rows = np.fromiter(rows_by_text.values(), np.int64)
        self._index = _build_seed_index(*_hash_words(list(rows_by_text)), self.threshold)

    def scan(self, texts: Iterable[str | None]) -> Iterator[Contamination]:
        """Yield the best item of each text that contains one, reading `texts` once and lazily."""
        _check_text_iterable(texts, "texts")
        for matches in self.scan_batches(_iter_chunks(texts)):
            yield from matches

    def scan_batches(self, batches: Iterable[Sequence[str]]) -> Iterator[list[Contamination]]:
        """Like `scan`, with one list of results for each batch. Rows count across batches."""
        start_row = 0
        with closing(map_ordered(self._scan_chunk, batches)) as results:
            for items, scores in results:
                rows = np.flatnonzero(items >= 0)
                columns = start_row + rows, self._item_rows[items[rows]], scores[rows]
                yield list(
                    map(Contamination, *(column.tolist() for column in columns), strict=True)
                )
                start_row += len(items)

    def _scan_chunk(self, texts: Sequence[str]) -> tuple[Ints, Floats]:
        _check_text_iterable(texts, "each batch")
        texts = [text if type(text) is str else format_cell(text) for text in texts]
        return kernels.join.passage_search.find_best_items(self._index, *_hash_words(texts))


def decontaminate(
    corpus: Any,
    benchmark: Any,
    on: Columns | None = None,
    *,
    benchmark_on: Columns | None = None,
    threshold: float | None = None,
    return_removed: bool = False,
) -> Any:
    """Return `corpus` without the rows that contain an item of `benchmark`.

    Both are lists, tables or columns, as in `join`. `on` names the corpus's columns and
    `benchmark_on` the benchmark's. `threshold` (default 0.8) is the lowest score of
    `Decontaminator`, which also scans a corpus that is larger than memory. With `return_removed`,
    return `(kept, removed)`, where `removed` is a list of `Contamination(row, item, score)`.
    """
    items = Table(benchmark, "benchmark").read_texts(benchmark_on, "benchmark_on")
    table = Table(corpus, "corpus")
    removed = list(Decontaminator(items, threshold=threshold).scan(table.read_texts(on, "on")))
    kept = table.take_rows(np.delete(np.arange(len(table)), [row for row, _, _ in removed]))
    return (kept, removed) if return_removed else kept


def _check_text_iterable(texts: object, name: str) -> None:
    """Refuse the iterables that yield characters, keys or columns, in which no item would match."""
    if isinstance(texts, str | bytes | Mapping) or hasattr(type(texts), "columns"):
        raise InvalidTypeError(
            f"{name} must be an iterable of texts, not {type(texts).__name__}; put a single text "
            "in a list, or pass one column of a table"
        )


def _iter_chunks(texts: Iterable[Any]) -> Iterator[list[str]]:
    chunk, character_count = [], 0
    for text in texts:
        chunk.append(text if type(text) is str else format_cell(text))
        character_count += len(chunk[-1]) + _TEXT_OVERHEAD
        if character_count >= CHUNK_CHARACTERS:
            yield chunk
            chunk, character_count = [], 0
    if chunk:
        yield chunk


def _hash_words(texts: Sequence[str]) -> tuple[Words, Ints]:
    from lshdb.kernels.sets.features import extract_batch_features
    from lshdb.kinds.jaccard import get_tokeniser

    return extract_batch_features(*encode_texts(texts), get_tokeniser("word:1"))


def _build_seed_index(
    words: Words, starts: Ints, threshold: float
) -> kernels.join.passage_search.SeedIndex:
    """Index, of each item's disjoint n-grams, those that are rarest in the benchmark."""
    passage_search = kernels.join.passage_search
    seed_length = 3 if threshold >= _MIN_TRIGRAM_THRESHOLD else 2
    word_counts = np.diff(starts)
    max_edits = ((1 - threshold) * word_counts + 1e-9).astype(np.int64)
    max_edits[word_counts < MIN_EDITABLE_WORDS] = 0
    ngram_counts = np.maximum(1, word_counts // seed_length)
    required_hits = np.minimum(ngram_counts - max_edits, _MAX_REQUIRED_HITS)

    items = np.repeat(np.arange(len(word_counts)), word_counts)
    offsets = np.arange(len(words)) - starts[items]
    lengths = np.minimum(seed_length, word_counts[items] - offsets)
    hashes = passage_search.hash_ngrams(words, np.arange(len(words)), lengths)
    _, distinct_indices, frequencies = np.unique(hashes, return_inverse=True, return_counts=True)
    seeds = np.flatnonzero(
        (offsets % seed_length == 0) & ((lengths == seed_length) | (offsets == 0))
    )
    seeds = seeds[np.lexsort((frequencies[distinct_indices[seeds]], items[seeds]))]
    ranks = np.arange(len(seeds)) - np.repeat(ngram_counts.cumsum() - ngram_counts, ngram_counts)
    seeds = seeds[ranks < (max_edits + required_hits)[items[seeds]]]
    seeds = seeds[np.argsort(hashes[seeds], kind="stable")]

    filter_shift = 64 - (_FILTER_BITS_PER_SEED * len(seeds)).bit_length()
    bits = hashes[seeds] >> np.uint64(filter_shift)
    seed_filter = np.zeros(1 << (64 - filter_shift - 6), np.uint64)
    np.bitwise_or.at(seed_filter, bits >> np.uint64(6), np.uint64(1) << (bits & np.uint64(63)))
    return passage_search.SeedIndex(
        words,
        starts,
        max_edits,
        required_hits,
        seed_length,
        hashes[seeds],
        items[seeds],
        offsets[seeds],
        seed_filter,
        filter_shift,
    )
