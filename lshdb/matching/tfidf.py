"""TF-IDF vectors of texts, and exact cosine search among them."""

import re
import unicodedata
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from lshdb.common.arrays import Flags, Floats, Ints, Keys, Words
from lshdb.common.thread_pool import get_thread_count, map_ordered
from lshdb.dedupe.match_graph import find_run_starts
from lshdb.kernels.join import cosine_search, trigrams
from lshdb.kernels.join.cosine_search import Cutoffs, InvertedIndex, TfidfMatrix
from lshdb.kinds.jaccard import get_tokeniser
from lshdb.matching.texts import encode_texts, split_texts

#: The accumulators of this many texts fill a 32 KiB L1 cache.
BLOCK_SIZE = 1 << 14
QUERIES_PER_TASK = 256

# Sums of multiples of this are exact in float64, so a score does not depend on the order of terms.
_WEIGHT_PRECISION = 2.0**-30
# Model numbers, years and house numbers identify a record more than their trigrams suggest.
_NUMBER_TERM_FACTOR = 2
_UNLIMITED = 1 << 62
_ACCENTS = re.compile("[\u0300-\u036f]")
_DASHES = re.compile("[\u2010-\u2013]")


class ScoredPairs(NamedTuple):
    left: Ints
    right: Ints
    scores: Floats

    @classmethod
    def concatenate(cls, chunks: Sequence[ScoredPairs] = ()) -> ScoredPairs:
        empty = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float64)
        return cls(*map(np.concatenate, zip(empty, *chunks, strict=True)))

    def select(self, selection: Any) -> ScoredPairs:
        return ScoredPairs(self.left[selection], self.right[selection], self.scores[selection])


class TextGroups(NamedTuple):
    """The rows of one input, grouped by equal text, in the order of each group's first row.

    Group `g` has the text `text_ids[g]` and the ascending `rows[starts[g]:starts[g + 1]]`.
    """

    text_ids: Ints
    rows: Ints
    starts: Ints

    @property
    def sizes(self) -> Ints:
        return np.diff(self.starts)


class VectorizedTexts(NamedTuple):
    #: The vectors of the distinct texts of all inputs.
    matrix: TfidfMatrix
    #: For each input. A text that has no words is in no group, so it matches nothing.
    groups: list[TextGroups]
    #: For each term, whether it is a whole word that has a digit.
    is_number_term: Flags


def vectorize_texts(*inputs: Sequence[str]) -> VectorizedTexts:
    ids_by_text: dict[str, int] = {}
    id_columns = [
        np.array([ids_by_text.setdefault(text, len(ids_by_text)) for text in texts], np.int64)
        for texts in inputs
    ]
    distinct_texts = list(ids_by_text)
    del ids_by_text
    matrix, is_number_term = _build_matrix(distinct_texts)
    groups = [_group_rows(text_ids, matrix) for text_ids in id_columns]
    return VectorizedTexts(matrix, groups, is_number_term)


def _group_rows(text_ids: Ints, matrix: TfidfMatrix) -> TextGroups:
    rows = np.flatnonzero(matrix.squared_norms[text_ids])
    first_rows = np.full(len(matrix.squared_norms), len(text_ids))
    np.minimum.at(first_rows, text_ids[rows], rows)
    rows = rows[np.argsort(first_rows[text_ids[rows]], kind="stable")]
    starts = find_run_starts(text_ids[rows])
    return TextGroups(text_ids[rows[starts]], rows, np.append(starts, len(rows)))


def _remove_accents(text: str) -> str:
    """Also turn typographic dashes and apostrophes into the ASCII ones that join words."""
    text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return _DASHES.sub("-", text).replace("\u2019", "'")


def _build_matrix(texts: list[str]) -> tuple[TfidfMatrix, Flags]:
    tokeniser = get_tokeniser("char:3")

    def extract_features(chunk: slice) -> tuple[Keys, Ints, Words]:
        plain_texts = [text if text.isascii() else _remove_accents(text) for text in texts[chunk]]
        return trigrams.extract_trigram_features(*encode_texts(plain_texts), tokeniser)

    with closing(map_ordered(extract_features, split_texts(texts))) as results:
        chunks = list(results)
    vocabulary = np.unique(
        np.concatenate([np.empty(0, np.uint64), *(chunk[2] for chunk in chunks)])
    )
    starts = np.concatenate([[0], *(np.diff(chunk[1]) for chunk in chunks)]).cumsum()
    features, end = np.empty(starts[-1], np.uint32), starts[-1]
    document_frequencies = np.zeros(len(vocabulary), np.int64)
    while chunks:  # Each chunk is freed once it is copied.
        local_features, _, term_hashes = chunks.pop()
        term_ids = vocabulary.searchsorted(term_hashes)
        global_features = (2 * term_ids[:, np.newaxis] + (0, 1)).astype(np.uint32).reshape(-1)
        features[end - len(local_features) : end] = global_features[local_features]
        counts = np.bincount(local_features, minlength=len(global_features))
        document_frequencies[term_ids] += counts[::2]
        end -= len(local_features)
    idfs = np.log((1 + np.count_nonzero(np.diff(starts))) / (1 + document_frequencies)) + 1
    is_number_term = vocabulary & trigrams.NUMBER_TERM_BIT != 0
    idfs[is_number_term] *= _NUMBER_TERM_FACTOR
    weights = np.rint(idfs**2 / _WEIGHT_PRECISION) * _WEIGHT_PRECISION
    squared_norms = cosine_search.compute_squared_norms(features, starts, weights)
    return TfidfMatrix(features, starts, weights, squared_norms), is_number_term


class CosineSearcher:
    """Searches the groups of `right` for the groups of `left`. Pairs hold group numbers.

    Only `indexed_groups` are searched. Raising `cutoffs` excludes pairs from later searches.
    """

    def __init__(
        self,
        matrix: TfidfMatrix,
        left: TextGroups,
        right: TextGroups,
        threshold: float,
        indexed_groups: Ints | None = None,
    ) -> None:
        self._matrix, self._query_text_ids, self._threshold = matrix, left.text_ids, threshold
        group_count = len(right.text_ids)
        labels = np.arange(group_count) if indexed_groups is None else indexed_groups
        labels = labels[np.argsort(matrix.squared_norms[right.text_ids[labels]], kind="stable")]
        text_ids = right.text_ids[labels]
        list_starts = np.zeros(2 * len(matrix.term_weights) + 1, np.int64)
        # Unlike numba, numpy requests huge pages, which make random reads faster.
        postings = np.empty(np.diff(matrix.starts)[text_ids].sum() + len(list_starts), np.uint32)
        cosine_search.build_posting_lists(matrix, text_ids, postings, list_starts)
        norms = np.sqrt(matrix.squared_norms[text_ids])
        self._index = InvertedIndex(postings, list_starts, text_ids, labels, norms)
        # A vocabulary may have millions of terms, so tasks reuse their weight buffers.
        self._free_buffers: deque[Floats] = deque()
        self.cutoffs = Cutoffs(np.zeros(group_count), np.zeros(group_count, np.int64))

    def search(
        self, queries: Ints, k_values: Ints, max_pairs: int = _UNLIMITED
    ) -> tuple[Ints, ScoredPairs]:
        """Return the match count of each of `queries`, and each one's best `k_values` pairs.

        The search may stop once it has `max_pairs` pairs, and then returns fewer counts.
        """
        task_size = max(1, min(QUERIES_PER_TASK, len(queries) // (2 * get_thread_count())))

        def search_chunk(start: int) -> tuple[Ints, ScoredPairs]:
            labels, chunk_k_values = queries[start:][:task_size], k_values[start:][:task_size]
            try:
                feature_weights = self._free_buffers.pop()
            except IndexError:
                feature_weights = np.zeros(2 * len(self._matrix.term_weights))
            counts, matches, scores = cosine_search.search_texts(
                self._matrix,
                self._index,
                self.cutoffs,
                self._query_text_ids[labels],
                labels,
                chunk_k_values,
                self._threshold,
                BLOCK_SIZE,
                max_pairs,
                feature_weights,
            )
            self._free_buffers.append(feature_weights)
            return counts, ScoredPairs(np.repeat(labels[: len(counts)], counts), matches, scores)

        all_counts, all_pairs, pair_count = [np.empty(0, np.int64)], [], 0
        with closing(map_ordered(search_chunk, range(0, len(queries), task_size))) as results:
            # The loop must not end in `if`; see `common.guard`.
            while pair_count <= max_pairs and (result := next(results, None)):
                counts, pairs = result
                all_counts.append(counts)
                all_pairs.append(pairs)
                pair_count += len(pairs.left)
        return np.concatenate(all_counts), ScoredPairs.concatenate(all_pairs)
