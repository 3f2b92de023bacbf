"""The solvers that use the QR factor: one step for least squares, and Newton's method."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from slabwise.methods.regress.curvature import HessianFactor
from slabwise.methods.regress.objective import PenalisedLoss, Point, Solution
from slabwise.methods.regress.passes import LossSums
from slabwise.store.rows import RowSlab

ROWS_A_COEFFICIENT = 128  # the least for a sample whose fit is worth starting from
SAMPLE_SHARE = 16
_GOOD_SHRINK = 1 / 8  # while the steps shrink by this much, an old Hessian is good enough
_FLAT = 1e-6  # a decrement under which steps that do not shrink are a sign of separation


def solve_qr(objective: PenalisedLoss) -> Solution:
    point = objective.start(with_factor=True)
    curvature = objective.curvature(point)
    step = curvature.least_squares_step()
    theta, residuals = point.theta + step, point.factor @ np.append(step, 1)
    value = float(residuals @ residuals) / 2 + objective.penalty(theta)
    return Solution(theta, value, [value], True, curvature)


def solve_newton(
    objective: PenalisedLoss, n_iter_max: int, tol: float, guess: Solution | None = None
) -> Solution:
    """Newton's method with halved steps, until one moves the margins by about ``tol``.

    From a sample's ``guess``, passes bring only the gradient for as long as the steps shrink fast.
    The last always brings the Hessian.
    """
    point, curvature = _first_point(objective, guess)
    history: list[float] = []
    last_decrement, last_step, rank = math.nan, np.full(1, math.inf), 0
    while True:
        if is_fresh := bool(len(point.factor)):
            curvature = objective.curvature(point)
        assert curvature is not None
        step = curvature.newton_step(point.gradient)
        decrement = math.sqrt(max(-step @ point.gradient, 0) / objective.total)
        solution = Solution(point.theta, point.value, history, False, curvature)
        if objective.separates(point):
            return replace(solution, runaway=point.theta)
        # A Gram matrix soon loses the curvature of rows that are on their way to infinity.
        if curvature.rank < rank and _runs_away(objective, last_step):
            return replace(solution, runaway=last_step)
        is_steady = np.linalg.norm(step) > np.linalg.norm(last_step) / 2
        if is_fresh and is_steady and decrement < _FLAT and _runs_away(objective, step):
            return replace(solution, runaway=step)
        if len(history) == n_iter_max:
            return solution
        # A loose tolerance can be met on the way to infinity, so such a fit goes on.
        if is_fresh and decrement < tol and not (is_steady and decrement >= _FLAT):
            history.append(point.value)
            return replace(solution, theta=point.theta + step, converged=True)
        shrink = decrement / last_decrement if last_decrement > 0 else _GOOD_SHRINK / 2
        keeps = guess is not None and shrink < _GOOD_SHRINK and decrement * shrink > tol
        point = _descend(objective, point, step, not keeps or len(history) + 1 == n_iter_max)
        history.append(point.value)
        last_decrement, last_step, rank = decrement, step, curvature.rank


def _first_point(
    objective: PenalisedLoss, guess: Solution | None
) -> tuple[Point, HessianFactor | None]:
    if guess is not None and guess.curvature is not None:
        point = objective.at(guess.theta, with_factor=guess.curvature.null.size > 0)
        null = objective.loss.null(objective.intercept) * objective.total / objective.loss.total
        if point.is_finite and point.value < 1.1 * null:
            return point, guess.curvature
    return objective.start(with_factor=True), None


def _descend(objective: PenalisedLoss, point: Point, step: np.ndarray, with_factor: bool) -> Point:
    for halvings in range(60):
        trial = objective.at(point.theta + step / 2**halvings, with_factor or halvings > 0)
        if objective.is_no_worse(trial, point.value):
            return trial
    return objective.at(point.theta, with_factor=True)


def _runs_away(objective: PenalisedLoss, step: np.ndarray) -> bool:
    """Whether ``step`` still moves some rows far to their right side. That costs a pass."""
    return objective.can_separate and objective.at(step).most > 0.25


def guess_from(
    objective: PenalisedLoss, sample: RowSlab, sums: Callable[[RowSlab, np.ndarray, bool], LossSums]
) -> Solution | None:
    """The fit of a ``sample`` of the rows, with its Hessian scaled up to all of them."""
    if len(sample.y) < ROWS_A_COEFFICIENT * objective.offsets.size:
        return None
    total = float(len(sample.y) if sample.weights is None else sample.weights.sum())
    weight = math.sqrt(total / objective.total)
    small = replace(
        objective,
        sums=lambda theta, with_factor: sums(sample, theta, with_factor),
        total=total,
        ridge=objective.ridge * weight,
    )
    smaller = sample.part(slice(None, None, SAMPLE_SHARE))
    solution = solve_newton(small, 12, 1e-2, guess_from(small, smaller, sums))
    if not solution.converged or solution.curvature is None:
        return None
    factor = solution.curvature.factor / weight
    return replace(solution, curvature=HessianFactor(factor, objective.ridge, objective.offsets))
