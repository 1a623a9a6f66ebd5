"""Fitting the cost model to timings, by least squares with the default costs as a prior."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lshdb.common.arrays import Floats
from lshdb.common.cost_model import Costs

# Doubling a cost is then penalised like a 10% error in one timing.
_PRIOR_WEIGHT = 0.01
# Planners divide by costs, and no work is free: the lower bound is this fraction of the prior.
_MIN_PRIOR_FRACTION = 0.05
_MAX_ITERATIONS = 100_000


class Timing(NamedTuple):
    counts: Mapping[str, float]
    nanoseconds: float


def fit_costs(timings: Sequence[Timing], prior: Costs) -> Costs:
    """Fit costs to `timings`, with residuals and deviations from `prior` both taken as ratios."""
    names = [name for name, cost in prior.items() if cost > 0]
    defaults = prior.to_array(names)
    relative_counts = [[counts.get(name, 0) / time for name in names] for counts, time in timings]
    design = np.reshape(relative_counts, (len(timings), len(names)))
    penalties = _PRIOR_WEIGHT / defaults**2
    fitted = solve_regularised_least_squares(
        design, np.ones(len(timings)), defaults, penalties, _MIN_PRIOR_FRACTION * defaults
    )
    return Costs(prior | dict(zip(names, fitted.tolist(), strict=True)))


def solve_regularised_least_squares(
    design: Floats, observed: Floats, prior: Floats, penalties: Floats, lower_bounds: Floats
) -> Floats:
    """Return the θ ≥ `lower_bounds` minimising ‖observed − design θ‖² + Σ penalties (θ − prior)².

    Penalties are positive, so there is one such θ even with fewer measurements than unknowns.
    """
    hessian = design.T @ design + np.diag(penalties)
    target = design.T @ observed + penalties * prior
    # Counts differ by many orders of magnitude. In these units the diagonal is all ones.
    scale = 1 / np.sqrt(np.diag(hessian))
    hessian = hessian * np.outer(scale, scale)
    target = target * scale
    scaled_bounds = lower_bounds / scale
    solution = np.linalg.solve(hessian, target).astype(np.float64)
    if (solution < scaled_bounds).any():
        solution = _run_projected_gradient_descent(
            hessian, target, scaled_bounds, np.maximum(solution, scaled_bounds)
        )
    return np.maximum(solution * scale, lower_bounds)


def estimate_largest_eigenvalue(matrix: Floats) -> float:
    """Estimate λ_max of a symmetric positive definite `matrix` from below, by power iteration."""
    vector = np.random.default_rng(0).standard_normal(len(matrix))
    value = 0.0
    for _ in range(1000):
        vector = matrix @ (vector / np.linalg.norm(vector))
        previous, value = value, float(np.linalg.norm(vector))
        if abs(value - previous) <= 1e-12 * value:
            break
    return value


def _run_projected_gradient_descent(
    hessian: Floats, target: Floats, scaled_bounds: Floats, start: Floats
) -> Floats:
    """Projected gradient descent with steps of 1/λ_max.

    With Nesterov momentum and adaptive restart, the iteration count grows with the square root of
    the condition number, which correlated counters make large.
    """
    step = 1 / estimate_largest_eigenvalue(hessian)
    point = lookahead = start
    momentum_steps = 0
    for _ in range(_MAX_ITERATIONS):
        next_point = np.maximum(lookahead - step * (hessian @ lookahead - target), scaled_bounds)
        gradient_step, displacement = next_point - lookahead, next_point - point
        if gradient_step @ gradient_step <= 1e-28 * (next_point @ next_point):
            return next_point
        momentum_steps = momentum_steps + 1 if gradient_step @ displacement > 0 else 0
        point = next_point
        lookahead = next_point + momentum_steps / (momentum_steps + 3) * displacement
    return point
