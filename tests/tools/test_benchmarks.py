"""The benchmarks' own logic: a figure is only as good as the oracle and the flags behind it."""

import random

import numpy as np
import pytest

from tools.benchmarks.harness import Targets
from tools.benchmarks.jaccard import oracle
from tools.benchmarks.matrix import timings as matrix
from tools.benchmarks.matrix.scenarios import QUERY_COUNT, SCENARIOS, generate_data


def make_overlapping_sets(seed, count):
    """Sets from so few tokens that many pairs are near the threshold, or exactly on it."""
    rng = random.Random(seed)
    return [frozenset(rng.sample(range(13), rng.randint(1, 13))) for _ in range(count)]


def is_within_threshold(first, second):
    return 5 * len(first & second) >= 4 * len(first | second)


def test_oracle_matches_all_pairs_comparison():
    values, queries = make_overlapping_sets(1, 300), make_overlapping_sets(2, 100)
    expected = [
        [row for row, value in enumerate(values) if is_within_threshold(query, value)]
        for query in queries
    ]
    assert any(5 * len(q & v) == 4 * len(q | v) for q in queries for v in values)
    assert oracle.find_all_matches(values, queries, frozenset) == expected


def test_the_oracle_drops_a_row_only_for_one_that_was_kept():
    values = make_overlapping_sets(3, 300)
    kept, dropped = [], []
    for row, value in enumerate(values):
        (dropped if any(is_within_threshold(value, values[k]) for k in kept) else kept).append(row)
    matched = [
        row
        for row, value in enumerate(values)
        if sum(is_within_threshold(value, other) for other in values) > 1
    ]
    assert oracle.find_duplicates(values, frozenset) == (dropped, matched)


def test_the_oracle_takes_each_chinese_character_for_a_word():
    assert oracle.make_word_shingles("ＵＮＯ_api，比起") == {"uno api 比", "api 比 起"}


def test_a_target_is_met_on_its_bound_and_missed_beyond_it(capsys):
    targets = Targets()
    targets.check_at_least("on", 2, 2)
    targets.check_at_least("under", 1.99, 2)
    targets.check_at_most("over", 2.01, 2)
    targets.print_results()
    verdicts = [line.split("|")[4].strip() for line in capsys.readouterr().out.splitlines()[3:]]
    assert verdicts == ["met", "**missed**", "**missed**"]


@pytest.mark.parametrize(
    ("later", "exponent", "flagged"),
    [
        (matrix.Timing(10_000, 0.002), 0, False),
        (matrix.Timing(10_000, 0.1), 0, True),
        (matrix.Timing(10_000, 0.1), 1, False),
        (matrix.Timing(10_000, 3, matrix.TIMED_OUT), 1, True),
        (matrix.Timing(10_000, 30, matrix.SKIPPED), 1, False),
    ],
)
def test_growth_is_flagged_against_the_size_of_the_job(later, exponent, flagged):
    assert matrix.exceeds_expected_growth(matrix.Timing(100, 0.001), later, exponent) == flagged


@pytest.mark.parametrize("name", SCENARIOS)
def test_synthetic_data_repeats_and_has_the_size_asked_for(name):
    first, second = (generate_data(SCENARIOS[name], 40) for _ in range(2))
    assert len(set(first.ids)) == len(first.values) == 40
    assert len(set(first.new_ids) - set(first.ids)) == len(first.new_values) == QUERY_COUNT
    np.testing.assert_equal(first.queries[:5], second.queries[:5])
