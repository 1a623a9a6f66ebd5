"""`lshdb.join` against brute force, and with each kind of table."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import lshdb
from lshdb.matching.tfidf import CosineSearcher
from tests.matching.oracle import generate_names, join_by_brute_force

FRAME_TYPES = {
    "pandas": (
        lambda columns: pd.DataFrame(columns).set_index(np.arange(7, 10)[::-1]),
        pd.DataFrame,
    ),
    "polars": (pl.DataFrame, pl.DataFrame),
    "arrow": (pa.table, pa.Table),
    "arrow batch": (pa.record_batch, pa.Table),
    "dicts": (lambda columns: pa.table(columns).to_pylist(), list),
}
LEFT = {"name": ["Acme Tools", None, "Globex"], "city": ["Berlin", None, "Paris"], "id": [1, 2, 3]}
RIGHT = {"firm": ["Globex SA", None, "ACME tools"], "town": ["Paris", None, None], "id": [7, 8, 9]}


def convert_to_records(frame):
    if isinstance(frame, list):
        return frame
    return (
        pa.Table.from_pandas(frame) if isinstance(frame, pd.DataFrame) else pa.table(frame)
    ).to_pylist()


def get_pairs(result):
    return [(left_row, right_row) for left_row, right_row, _ in result]


@pytest.mark.parametrize(("k", "one_to_one"), [(1, True), (1, False), (3, False), (None, False)])
@pytest.mark.parametrize("threshold", [0, 0.4, 0.75, 1])
def test_join_equals_brute_force(both_limits, threshold, k, one_to_one):
    seed = int(100 * threshold)
    left, right = generate_names(70, seed), generate_names(250, seed + 1)
    expected = join_by_brute_force(left, right, threshold, k, one_to_one)
    result = lshdb.join(left, right, threshold=threshold, k=k, one_to_one=one_to_one)
    assert len(expected) > 10
    assert get_pairs(result) == get_pairs(expected)
    assert result.scores == pytest.approx([score for *_, score in expected], abs=1e-7)


def test_threshold_is_inclusive():
    left, right = generate_names(40, 1), generate_names(40, 2)
    scores = lshdb.join(left, right, threshold=0, k=None).scores
    for threshold in np.unique(scores)[::10]:
        assert len(lshdb.join(left, right, threshold=threshold, k=None)) == sum(scores >= threshold)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("PS-LX350H", "pslx350h"),
        ("I.B.M.", "ibm"),
        ("José Müller", "MULLER, Jose"),
        ("O\u2019Brien", "O'Brien"),
        ("\uff21\uff22\uff23", "abc"),
        (1234.0, "1234"),
    ],
)
def test_spelling_variants_score_one(a, b):
    assert list(lshdb.join([a], ["other", b])) == [(0, 1, 1.0)]


def test_equal_text_wins_a_tie():
    for options in {}, {"one_to_one": False}, {"k": 2}:
        assert get_pairs(lshdb.join(["a to b"], ["b to a", "A to B", "a to b"], **options))[0] == (
            0,
            2,
        )


def test_chinese_names_match_with_one_changed_character():
    left, right = ["北京大学图书馆", "上海交通大学"], ["上海交通大學", "广州塔", "北京大学图书室"]
    assert get_pairs(lshdb.join(left, right)) == [(0, 2), (1, 0)]


def test_large_vocabulary_and_long_texts():
    texts = ["".join(map(chr, range(0x4E00 + 900 * n, 0x4E00 + 900 * n + 3000))) for n in range(5)]
    assert get_pairs(lshdb.join(texts, [f"{text} x" for text in texts])) == [
        (n, n) for n in range(5)
    ]


def test_missing_cells_never_match():
    missing = [None, "", "  ", "-", float("nan"), pd.NA, pd.NaT]
    assert not lshdb.join(missing, missing, threshold=0)
    assert not lshdb.join(pd.Series(["a", None], dtype="string"), pd.Series([None], dtype="string"))
    assert (
        not lshdb.join([], ["a"]) and not lshdb.join(["a"], [], k=None) and not lshdb.join([], [])
    )


@pytest.mark.parametrize("right_type", ["same", "polars", "dicts"])
@pytest.mark.parametrize("left_type", FRAME_TYPES)
def test_to_frame_returns_the_callers_type(left_type, right_type):
    make_left, expected_type = FRAME_TYPES[left_type]
    make_right = FRAME_TYPES.get(right_type, [make_left])[0]
    result = lshdb.join(
        make_left(LEFT), make_right(RIGHT), ["name", "city"], right_on=("firm", "town")
    )
    assert get_pairs(result) == [(0, 2), (2, 0)]
    frame = result.to_frame("left")
    assert type(frame) is (
        pl.DataFrame if (left_type, right_type) == ("dicts", "polars") else expected_type
    )
    records = convert_to_records(frame)
    assert list(records[0]) == ["name", "city", "id", "firm", "town", "id_right", "score"]
    assert [(record["id"], record["id_right"]) for record in records] == [(1, 9), (2, None), (3, 7)]
    assert [record["score"] for record in records] == [result.scores[0], None, result.scores[1]]
    assert convert_to_records(result.to_frame()) == records[::2]

    empty_result = lshdb.join(make_left(LEFT), make_right(RIGHT), "id")
    assert len(empty_result.to_frame()) == 0
    assert [record["id"] for record in convert_to_records(empty_result.to_frame("left"))] == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("make_column", [tuple, iter, np.array, pd.Series, pl.Series, pa.array])
def test_columns_are_accepted(make_column):
    result = lshdb.join(make_column(["red fox", "blue whale"]), make_column(["Blue Whale"]))
    assert convert_to_records(result.to_frame()) == [
        {"text": "blue whale", "text_right": "Blue Whale", "score": 1.0}
    ]


def test_existing_score_column_is_preserved():
    records = [{"name": "a", "score": 5, "name_right": "x"}]
    [record] = lshdb.join(records, records, "name").to_frame()
    assert len(record) == 7 and (record["score"], record["match_score"]) == (5, 1.0)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((pl.DataFrame(LEFT), ["a"]), {}, r"left has the columns .*pass on="),
        ((["a"], pl.DataFrame(RIGHT), "name"), {}, "right has no column 'name'; its columns are"),
        ((pl.DataFrame(LEFT), ["a"], []), {}, "at least one column"),
        ((pl.LazyFrame(LEFT), ["a"], "name"), {}, "collect"),
        (("left.csv", ["a"]), {}, "left must be a list"),
        (([{"a": "x"}, "y"], ["a"]), {}, "row 1 is 'y'"),
        ((["a"], ["a"]), {"threshold": 80}, "threshold"),
        ((["a"], ["a"]), {"k": 0}, "k must"),
        ((["a"], ["a"]), {"k": 2, "one_to_one": True}, "one_to_one=False"),
    ],
)
def test_invalid_arguments_raise(arguments, options, message):
    with pytest.raises(lshdb.Error, match=message):
        lshdb.join(*arguments, **options)


def test_repeated_texts_are_searched_once(monkeypatch):
    search, query_counts = CosineSearcher.search, []

    def count_queries(searcher, queries, *arguments):
        query_counts.append(len(queries))
        return search(searcher, queries, *arguments)

    monkeypatch.setattr(CosineSearcher, "search", count_queries)
    result = lshdb.join(["acme inc"] * 50_000, ["acme inc."] * 40_000)
    assert get_pairs(result) == [(row, row) for row in range(40_000)]
    assert sum(query_counts) <= 2
