"""`lshdb.drop_duplicates`, and keep-first deduplication by the join's score."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lshdb.api import database
from lshdb.common.arrays import Flags, Ints
from lshdb.common.results import Duplicate
from lshdb.common.spec import check_number
from lshdb.dedupe.match_graph import BestMatches, Edges, apply_keep_first
from lshdb.errors import InvalidTypeError, InvalidValueError
from lshdb.matching.tables import Columns, Table, format_cell

if TYPE_CHECKING:
    from lshdb.matching.tfidf import VectorizedTexts

DEFAULT_TFIDF_THRESHOLD = 0.8
#: Texts up to this mean number of characters are scored by TF-IDF, unless `scoring` is given.
MAX_SHORT_TEXT_LENGTH = 500

#: The limits on the queries of one step, and on the pairs that it returns.
MAX_QUERIES_PER_STEP = 1 << 14
MAX_PAIRS_PER_STEP = 1 << 20
_MAX_UNUSED_PAIRS_PER_QUERY = 256
# A query needs only the later groups, so the index is rebuilt when under this fraction are left.
_REINDEX_FRACTION = 0.75
_MAX_CACHED_NUMBER_SETS = 1 << 18


def drop_duplicates(
    data: Any,
    on: Columns | None = None,
    keep: str = "first",
    *,
    threshold: float | None = None,
    scoring: Literal["tfidf", "jaccard"] | None = None,
    allow_number_conflicts: bool = False,
    return_removed: bool = False,
) -> Any:
    """Return `data` without its near-duplicate rows, in the same type and order.

    `data` and `on` are as in `join`. `keep` selects the row that stays: "first", "last", "longest",
    "max:COLUMN" or "min:COLUMN". A row is dropped only if a kept row scores at least `threshold`
    against it. A row whose compared cells are all missing is kept.

    `scoring="tfidf"` is the score of `join`, and `"jaccard"` compares three-word shingles as a
    text index does. The default is "tfidf" if the texts average at most 500 characters, and
    `threshold` defaults to 0.8. With "tfidf", two texts are not duplicates if each has a word with
    a digit that the other lacks, such as a model number, unless `allow_number_conflicts` is true.

    With `return_removed`, return `(kept, removed)`, where `removed` is a list of
    `Duplicate(dropped, kept, score)` with 0-based row numbers.
    """
    if scoring not in (None, "tfidf", "jaccard"):
        raise InvalidValueError(f"scoring must be 'tfidf' or 'jaccard', not {scoring!r}")
    if threshold is not None:
        threshold = check_number("threshold", threshold, 0, 1)
    table = Table(data, "data")
    texts = table.read_texts(on, "on")
    rows = np.array(
        [row for row in _order_rows(table, texts, keep) if texts[row].strip()], np.int64
    )
    texts = [texts[row] for row in rows.tolist()]
    if scoring is None:
        is_short = sum(map(len, texts)) <= MAX_SHORT_TEXT_LENGTH * len(texts)
        scoring = "tfidf" if is_short else "jaccard"
    if scoring == "tfidf":
        edges = find_tfidf_duplicates(texts, threshold, allow_number_conflicts)
    else:
        edges = _find_jaccard_duplicates(texts, threshold)
    edges = Edges(rows[edges.later], rows[edges.earlier], edges.scores)
    kept = table.take_rows(np.delete(np.arange(len(table)), edges.later))
    if not return_removed:
        return kept
    columns = (column.tolist() for column in edges.select(np.argsort(edges.later)))
    return kept, list(map(Duplicate._make, zip(*columns, strict=True)))


def _order_rows(table: Table, texts: Sequence[str], keep: str) -> Sequence[int]:
    """Return the rows in the order of their priority. Ties keep the input order."""
    rows = range(len(texts))
    match str(keep).split(":", 1):
        case ["first"]:
            return rows
        case ["last"]:
            return rows[::-1]
        case ["longest"]:
            return sorted(rows, key=lambda row: -len(texts[row]))
        case ["max" | "min" as extreme, column_name]:
            cells = table.read_column(column_name)
            has_value = [bool(format_cell(cell)) for cell in cells]
            present_rows = [row for row in rows if has_value[row]]
            try:
                present_rows.sort(key=cells.__getitem__, reverse=extreme == "max")
            except TypeError as error:
                raise InvalidTypeError(f"keep={keep!r} cannot sort the column: {error}") from None
            return present_rows + [row for row in rows if not has_value[row]]
    raise InvalidValueError(
        f"keep must be 'first', 'last', 'longest', 'max:COLUMN' or 'min:COLUMN', not {keep!r}"
    )


def _find_jaccard_duplicates(texts: Sequence[str], threshold: float | None) -> Edges:
    options: dict[str, Any] = {} if threshold is None else {"threshold": threshold}
    with (
        tempfile.TemporaryDirectory(prefix="lshdb-") as directory,
        database.open(Path(directory, "input.lsh"), create=True) as db,
    ):
        index = db.create_index("input", "text", **options)
        index.insert_many(range(len(texts)), texts)
        duplicates = np.array(list(index.duplicates()), np.float64).reshape(-1, 3)
    dropped, kept, scores = duplicates.T
    return Edges(dropped.astype(np.int64), kept.astype(np.int64), scores)


def _make_number_filter(vectors: VectorizedTexts) -> Callable[[Edges], Flags]:
    """Return a function that flags the edges where one group has every number of the other."""
    matrix, [groups], is_number_term = vectors

    @functools.lru_cache(_MAX_CACHED_NUMBER_SETS)
    def extract_numbers(group: int) -> frozenset[int]:
        text_id = groups.text_ids[group]
        # A repeated number has a second feature, so "1 1" conflicts with "1 2".
        features = matrix.features[matrix.starts[text_id] : matrix.starts[text_id + 1]]
        return frozenset(features[is_number_term[features // 2]].tolist())

    def flag_compatible_edges(edges: Edges) -> Flags:
        later, earlier = (map(extract_numbers, column.tolist()) for column in edges[:2])
        flags = [a <= b or b <= a for a, b in zip(later, earlier, strict=True)]
        return np.array(flags, np.bool_)

    return flag_compatible_edges


def find_tfidf_duplicates(
    texts: Sequence[str], threshold: float | None = None, allow_number_conflicts: bool = False
) -> Edges:
    """Return an edge from each row that keep-first drops to its best kept match, by row.

    All copies of a dropped text get the match of the first copy.
    """
    from lshdb.matching import tfidf

    matrix, [groups], _ = vectors = tfidf.vectorize_texts(texts)
    flag_compatible_edges = _make_number_filter(vectors)
    threshold = DEFAULT_TFIDF_THRESHOLD if threshold is None else threshold
    group_count = len(groups.text_ids)
    best_matches = BestMatches(group_count, is_distance=False)
    is_dropped = np.zeros(group_count, np.bool_)
    # Each kept group searches for the later groups that it drops, and dropped groups never search.
    # A step's queries may drop each other, so the step size shrinks while many of them do.
    next_group, step_size, indexed_count = 0, 1, 0
    searcher = None
    while next_group < group_count:
        if searcher is None or group_count - next_group < _REINDEX_FRACTION * indexed_count:
            searcher, indexed_count = None, group_count - next_group  # Frees the old index first.
            later_groups = np.arange(next_group, group_count)
            searcher = tfidf.CosineSearcher(matrix, groups, groups, threshold, later_groups)
        step_end = min(next_group + MAX_QUERIES_PER_STEP, group_count)
        queries = next_group + np.flatnonzero(~is_dropped[next_group:step_end])[:step_size]
        k_values = np.full(len(queries), group_count)
        counts, pairs = searcher.search(queries, k_values, MAX_PAIRS_PER_STEP)
        edges = Edges(pairs.right, pairs.left, pairs.scores).select(pairs.right > pairs.left)
        if not allow_number_conflicts:
            edges = edges.select(flag_compatible_edges(edges))
        edges = edges.sort_by_rank(is_distance=False)
        best_matches.add_edges(edges.select(apply_keep_first(*edges[:2], is_dropped)))
        unused_pair_count = int(counts[is_dropped[queries[: len(counts)]]].sum())
        is_wasteful = unused_pair_count > _MAX_UNUSED_PAIRS_PER_QUERY * len(counts)
        step_size = max(1, step_size // 4) if is_wasteful else min(2 * step_size, group_count)
        step_end = int(queries[len(counts) - 1]) + 1 if len(queries) else step_end
        searcher.cutoffs.scores[next_group:step_end] = np.inf
        next_group = step_end
    return _expand_groups(best_matches.get_edges(), groups.rows, groups.starts)


def _expand_groups(group_edges: Edges, rows: Ints, starts: Ints) -> Edges:
    """Map edges between groups of equal texts to rows. A kept group keeps only its first row."""
    kept_rows, scores = rows[starts[:-1]], np.ones(len(starts) - 1)
    kept_rows[group_edges.later] = kept_rows[group_edges.earlier]
    scores[group_edges.later] = group_edges.scores
    edges = Edges(rows, np.repeat(kept_rows, np.diff(starts)), np.repeat(scores, np.diff(starts)))
    edges = edges.select(edges.later != edges.earlier)
    return edges.select(np.argsort(edges.later))
