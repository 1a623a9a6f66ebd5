"""`lshdb.drop_duplicates` against brute force, and with each kind of table."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import lshdb
from lshdb.matching.tfidf import CosineSearcher
from tests.matching.oracle import dedupe_by_brute_force, generate_names

COLUMNS = {
    "name": ["Acme Tools Ltd", None, "Globex", "ACME tools, Ltd.", None, "acme tools ltd"],
    "year": [2001, 2002, 2003, 2009, 2005, 1990],
}


@pytest.mark.parametrize(
    ("keep", "allow_conflicts"), [("first", False), ("last", True), ("longest", False)]
)
@pytest.mark.parametrize("threshold", [0, 0.3, 0.7, 1])
def test_tfidf_duplicates_equal_brute_force(both_limits, threshold, keep, allow_conflicts):
    texts = generate_names(150, int(10 * threshold))
    texts = [text.replace("ab", "a1").replace("c", "2") for text in texts]
    sort_keys = {"first": int, "last": lambda row: -row, "longest": lambda row: -len(texts[row])}
    rows = sorted(range(150), key=sort_keys[keep])
    expected = dedupe_by_brute_force(texts, rows, threshold, allow_conflicts)
    kept, removed = lshdb.drop_duplicates(
        texts,
        keep=keep,
        threshold=threshold,
        allow_number_conflicts=allow_conflicts,
        return_removed=True,
    )
    assert [pair[:2] for pair in removed] == [pair[:2] for pair in expected]
    assert [pair.score for pair in removed] == pytest.approx(
        [pair[2] for pair in expected], abs=1e-7
    )
    dropped_rows = {pair[0] for pair in expected}
    assert len(dropped_rows) > 10
    assert kept == [text for row, text in enumerate(texts) if row not in dropped_rows]


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(("keep", "kept_row"), [("first", 0), ("max:year", 3), ("min:year", 5)])
def test_frames_keep_their_type_and_missing_rows(make_frame, keep, kept_row):
    frame = make_frame(COLUMNS)
    kept = lshdb.drop_duplicates(frame, "name", keep)
    assert type(kept) is type(frame)
    expected_years = [COLUMNS["year"][row] for row in sorted([1, 2, 4, kept_row])]
    assert np.asarray(kept["year"]).tolist() == expected_years


@pytest.mark.parametrize("keep", ["max:year", "min:year"])
def test_missing_sort_value_has_the_lowest_priority(keep):
    frame = pd.DataFrame({"name": ["a", "a"], "year": [None, 5]}, index=["x", "y"])
    assert lshdb.drop_duplicates(frame, "name", keep).index.tolist() == ["y"]


def test_records_that_differ_in_a_number_are_kept():
    for texts in (
        ["Apple iPhone 13", "Apple iPhone 14"],
        [f"Invoice {n}" for n in range(1000, 1300)],
        ["12 High Street, Leeds", "14 High Street, Leeds"],
        [f"Flat {n}, 1 Mill Lane, Great Missenden, Buckinghamshire, England" for n in (1, 2)],
        [f"Stainless steel refrigerator with ice maker and water filter, GX{n}" for n in (10, 20)],
    ):
        assert lshdb.drop_duplicates(texts) == texts


def test_number_that_only_one_text_has_is_no_conflict():
    title = "Gambling in a rigged casino: the adversarial multi-armed bandit problem"
    texts = [f"{title}, 1995", title, f"{title}, 1998"]
    assert lshdb.drop_duplicates(texts, threshold=0.6) == texts[::2]
    assert lshdb.drop_duplicates(texts, threshold=0.6, allow_number_conflicts=True) == texts[:1]


@pytest.mark.parametrize(
    "make_names", [pd.Index, np.array, lambda names: dict.fromkeys(names).keys()]
)
def test_column_names_may_be_any_collection(make_names):
    kept = lshdb.drop_duplicates(pd.DataFrame(COLUMNS), make_names(["name"]))
    assert kept.index.tolist() == [0, 1, 2, 4]


def test_long_texts_are_scored_by_jaccard():
    story = " ".join(f"word{n}" for n in range(200))
    texts = [story, None, " ".join(reversed(story.split())), story + " (reposted)", None]
    kept, removed = lshdb.drop_duplicates(texts, return_removed=True)
    assert removed == [(3, 0, 198 / 199)] and kept == [*texts[:3], None]
    assert lshdb.drop_duplicates(texts, scoring="tfidf") == [story, None, None]
    assert lshdb.drop_duplicates([], scoring="jaccard") == lshdb.drop_duplicates([]) == []


def test_dense_cluster_takes_linear_work(monkeypatch):
    search, pair_counts = CosineSearcher.search, []

    def count_pairs(*arguments):
        counts, pairs = search(*arguments)
        pair_counts.append(len(pairs.left))
        return counts, pairs

    monkeypatch.setattr(CosineSearcher, "search", count_pairs)
    unrelated = [f"{n * 7919:x} {n * 104729:o}" for n in range(1000, 2000)]
    copies = [f"the same long name{' ' * (n % 100)}{'.' * (n // 100)}" for n in range(5000)]
    kept = lshdb.drop_duplicates(unrelated + copies, threshold=0.95)
    assert kept == [*unrelated, copies[0]]
    assert sum(pair_counts) < 500 * len(copies)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "best"}, "keep must be"),
        ({"keep": "max:date"}, "no column 'date'"),
        ({"keep": "max:year"}, "cannot sort"),
        ({"scoring": "cosine"}, "scoring must be"),
        ({"threshold": -1}, "threshold"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(lshdb.Error, match=message):
        lshdb.drop_duplicates(
            [{"name": "a", "year": 1}, {"name": "b", "year": "x"}], "name", **options
        )
