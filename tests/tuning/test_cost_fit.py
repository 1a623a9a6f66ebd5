import numpy as np
import pytest
from scipy.optimize import lsq_linear

from lshdb.common.cost_model import Costs
from lshdb.tuning.cost_fit import (
    Timing,
    estimate_largest_eigenvalue,
    fit_costs,
    solve_regularised_least_squares,
)

SHAPES = ("tall", "wide", "repeated column", "zero column", "rank two", "no measurements")


def make_problem(shape, seed):
    """Columns of very different sizes, and negative true costs, so that bounds are active."""
    rng = np.random.default_rng(seed)
    design = rng.random(({"wide": 3, "no measurements": 0}.get(shape, 30), 7))
    if shape == "repeated column":
        design[:, 1] = design[:, 0]
    elif shape == "zero column":
        design[:, 2] = 0
    elif shape == "rank two":
        design = design[:, :2] @ rng.random((2, 7))
    prior = 10.0 ** rng.uniform(-3, 4, 7)
    design /= prior
    true_costs = prior * rng.uniform(-2 if seed % 3 else 0.5, 3, 7)
    observed = design @ true_costs + rng.normal(0, 0.05, len(design))
    return design, observed, prior, 10 ** rng.uniform(-4, 0) / prior**2, prior * (seed % 2) / 20


@pytest.mark.parametrize("shape", SHAPES)
def test_solution_matches_active_set_solver(shape):
    constrained_count = 0
    for seed in range(24):
        design, observed, prior, penalties, lower_bounds = make_problem(shape, seed)
        roots = np.sqrt(penalties)
        expected = lsq_linear(
            np.vstack([design, np.diag(roots)]) * prior,
            np.concatenate([observed, roots * prior]),
            (lower_bounds / prior, np.inf),
            method="bvls",
            tol=1e-14,
        )
        actual = solve_regularised_least_squares(design, observed, prior, penalties, lower_bounds)
        np.testing.assert_allclose(actual / prior, expected.x, atol=1e-5)
        assert (actual >= lower_bounds).all()
        constrained_count += expected.active_mask.any()
    assert 0 < constrained_count < 24 or shape == "no measurements"


@pytest.mark.parametrize("seed", range(5))
def test_power_iteration_finds_the_largest_eigenvalue(seed):
    factor = np.random.default_rng(seed).standard_normal((3, 6))
    matrix = factor.T @ factor + 0.01 * np.eye(6)
    assert estimate_largest_eigenvalue(matrix) == pytest.approx(
        np.linalg.eigvalsh(matrix)[-1], rel=1e-6
    )


PRIOR = Costs(query=10_000, buckets=60, reranked_bytes=3, unused=7)


def test_fit_recovers_true_costs_and_keeps_prior_of_unobserved_counters():
    rng = np.random.default_rng(0)
    true_costs = Costs(query=25_000, buckets=30, reranked_bytes=8)
    works = [
        {"query": 1, "buckets": 10 ** rng.uniform(1, 4), "reranked_bytes": 10 ** rng.uniform(1, 5)}
        for _ in range(60)
    ]
    timings = [
        Timing(work, true_costs.estimate_nanoseconds(work) * rng.lognormal(0, 0.05))
        for work in works
    ]
    assert fit_costs(timings, PRIOR) == pytest.approx(true_costs | {"unused": 7}, rel=0.06)


def test_few_and_contradictory_timings_still_give_positive_costs():
    assert fit_costs([], PRIOR) == pytest.approx(PRIOR)
    more_work_in_less_time = [
        Timing({"query": 1, "buckets": 10}, 30_000),
        Timing({"query": 1, "buckets": 1000}, 12_000),
    ]
    fitted = fit_costs(more_work_in_less_time, PRIOR)
    assert fitted["buckets"] == pytest.approx(PRIOR["buckets"] / 20)
    assert 10_000 < fitted["query"] < 30_000
