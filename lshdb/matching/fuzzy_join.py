"""`lshdb.join` and its result."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from lshdb.common.arrays import Floats, Ints
from lshdb.common.spec import check_integer, check_number
from lshdb.errors import InvalidValueError
from lshdb.matching.tables import Columns, Table

DEFAULT_JOIN_THRESHOLD = 0.4

type JoinType = Literal["inner", "left"]


class JoinResult:
    """The matches of `lshdb.join`, by left row and then best first.

    `left` and `right` are arrays of 0-based row numbers, and `scores` has each pair's score.
    Iterating yields the tuples `(left_row, right_row, score)`.
    """

    def __init__(
        self, left: Ints, right: Ints, scores: Floats, threshold: float, tables: Sequence[Table]
    ) -> None:
        self.left, self.right, self.scores, self.threshold = left, right, scores, threshold
        self._left_table, self._right_table = tables

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[tuple[int, int, float]]:
        return zip(self.left.tolist(), self.right.tolist(), self.scores.tolist(), strict=True)

    def __repr__(self) -> str:
        return (
            f"<JoinResult: {len(self):,} matches between {len(self._left_table):,} and "
            f"{len(self._right_table):,} rows, threshold {self.threshold:g}>"
        )

    def to_frame(self, how: JoinType = "inner", *, suffix: str = "_right") -> Any:
        """Return the joined rows: the left columns, the right columns and `score`.

        The result is the left input's kind of frame, or else the right's. Two lists give a list
        of dicts. With `how="left"`, an unmatched left row gets nulls. A column whose name is
        already in use gets `suffix`.
        """
        if how not in ("inner", "left"):
            raise InvalidValueError(f"how must be 'inner' or 'left', not {how!r}")
        if not suffix:
            raise InvalidValueError("suffix must not be empty")
        left, right = self._left_table, self._right_table
        names = name_joined_columns(left.column_names, right.column_names, suffix)
        unmatched_rows = np.delete(
            np.arange(len(left)), self.left if how == "left" else slice(None)
        )
        left_rows = np.concatenate((self.left, unmatched_rows))
        order = np.argsort(left_rows, kind="stable")
        if left.frame is None and right.frame is None:
            padding = [None] * len(unmatched_rows)
            columns = [
                *_take_cells(left, left_rows),
                *(cells + padding for cells in _take_cells(right, self.right)),
                self.scores.tolist() + padding,
            ]
            records = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
            return [records[index] for index in order.tolist()]
        return self._build_frame(names, left_rows, order)

    def _build_frame(self, names: list[Any], left_rows: Ints, order: Ints) -> Any:
        """`left_rows` are the matched rows followed by the unmatched ones, which `order` sorts."""
        import narwhals

        left, right = self._left_table, self._right_table
        backend = (right if left.frame is None else left).frame.implementation

        def take_frame(table: Table, rows: Ints, new_names: list[Any]) -> Any:
            if table.frame is None or table.frame.implementation is not backend:
                columns = dict(zip(new_names, _take_cells(table, rows), strict=True))
                return narwhals.from_dict(columns, backend=backend)
            renamed = table.frame[rows].rename(
                dict(zip(table.column_names, new_names, strict=True))
            )
            return narwhals.maybe_reset_index(renamed)

        left_count = len(left.column_names)
        left_frame = take_frame(left, left_rows[order], names[:left_count])
        right_frame = take_frame(right, self.right, names[left_count:-1]).with_columns(
            narwhals.new_series(names[-1], self.scores, backend=backend)
        )
        if unmatched_count := len(left_rows) - len(self):
            nulls = narwhals.from_dict(
                {names[-1]: [None] * unmatched_count},
                {names[-1]: narwhals.Float64()},
                backend=backend,
            )
            right_frame = narwhals.concat([right_frame, nulls], how="diagonal")[order]
        frames = [left_frame, narwhals.maybe_reset_index(right_frame)]
        return narwhals.concat(frames, how="horizontal").to_native()


def _take_cells(table: Table, rows: Ints) -> list[list[Any]]:
    row_list = rows.tolist()
    return [
        [cells[row] for row in row_list] for cells in map(table.read_column, table.column_names)
    ]


def name_joined_columns(
    left_names: Iterable[Any], right_names: Iterable[Any], suffix: str = "_right"
) -> list[Any]:
    """Return distinct names for the left columns, the right columns and the score."""
    names = list(left_names)
    for name in right_names:
        while name in names:
            name = f"{name}{suffix}"
        names.append(name)
    score_name = "score"
    while score_name in names:
        score_name = f"match_{score_name}"
    return [*names, score_name]


def join(
    left: Any,
    right: Any,
    on: Columns | None = None,
    threshold: float | None = None,
    k: int | None = 1,
    one_to_one: bool | None = None,
    *,
    left_on: Columns | None = None,
    right_on: Columns | None = None,
) -> JoinResult:
    """Match the rows of two tables by the similarity of their texts.

    `left` and `right` are lists of texts or of dicts, or pandas, polars or Arrow tables or columns.
    `on` names the columns to compare; `left_on` and `right_on` override it for one side. A row
    whose cells in those columns are all missing matches nothing.

    The score is the exact cosine similarity of TF-IDF vectors of character trigrams, and a match
    scores at least `threshold` (default 0.4). With `one_to_one`, the default when `k` is 1, the
    best pair of unmatched rows is matched repeatedly. Otherwise each left row gets its `k` best
    matches, or all of them if `k` is None.
    """
    from lshdb.matching import assignment, tfidf

    threshold = check_number(
        "threshold", DEFAULT_JOIN_THRESHOLD if threshold is None else threshold, 0, 1
    )
    k = None if k is None else check_integer("k", k, 1)
    if one_to_one and k != 1:
        raise InvalidValueError(f"a one-to-one join needs k=1; pass one_to_one=False with k={k}")
    tables = Table(left, "left"), Table(right, "right")
    left_texts = tables[0].read_texts(on if left_on is None else left_on, "on")
    right_texts = tables[1].read_texts(on if right_on is None else right_on, "on")
    matrix, (left_groups, right_groups), _ = tfidf.vectorize_texts(left_texts, right_texts)
    if k == 1 if one_to_one is None else one_to_one:
        pairs = assignment.find_one_to_one(matrix, left_groups, right_groups, threshold)
    else:
        k = min(k or len(right_texts), len(right_texts)) or 1
        pairs = assignment.find_top_k(matrix, left_groups, right_groups, threshold, k)
    return JoinResult(*pairs, threshold, tables)
