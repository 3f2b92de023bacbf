"""The solvers that use only gradients. They work on columns of mean 0 and variance 1."""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.errors import InputError
from slabwise.methods.regress.exact import solve_newton
from slabwise.methods.regress.objective import Objective, Point, Solution

_MEMORY = 20  # a chosen step may rise above the last value, but not above this many
_AGREEMENT = 0.8
_MOST_RISES = 10  # of a fixed step
_SURE = 1e-5  # the share of the coefficients' size that a converged fit may still be off by


class Standardised:
    """The objective in coordinates ``phi``, in which its curvature along each axis is at most 1.

    ``moments`` are the sums of the design's columns and of their squares.
    """

    def __init__(self, objective: Objective, moments: np.ndarray) -> None:
        if not np.isfinite(moments).all():
            objective.refuse_cells()
        means, squares = moments / objective.n_rows
        self.objective, self._means = objective, means * objective.intercept
        self._means[: objective.intercept] = 0
        ridge = objective.penalty.roots / np.sqrt(objective.n_rows * objective.loss.curvature)
        self.spreads = np.hypot(np.sqrt(np.maximum(squares - self._means**2, 0)), ridge)
        varies = self.spreads > 1e-12 * abs(means + objective.offsets)
        self._weights = varies / np.where(varies, self.spreads, 1)
        self.unit = objective.loss.unit(objective.intercept)

    def change(self, phi: np.ndarray) -> np.ndarray:
        """The change of the kernel's coefficients that ``phi`` stands for."""
        theta = self.unit * self._weights * phi
        theta[0] -= self._means @ theta
        return theta

    def gradient(self, point: Point) -> np.ndarray:
        """Of the mean loss, with the target in its own unit."""
        centred = point.gradient - self._means * point.gradient[0]
        return self._weights * centred / (self.objective.n_rows * self.unit)

    def value(self, point: Point) -> float:
        return point.value / self.unit / self.unit / self.objective.n_rows

    def is_done(self, point: Point, tol: float) -> bool:
        return self.objective.separates(point) or abs(self.gradient(point)).max() < tol

    def solution(self, point: Point, history: list[float], tol: float) -> Solution:
        if self.objective.separates(point):
            return Solution(point.theta, point.value, history, runaway=point.theta)
        return Solution(point.theta, point.value, history, bool(self.is_done(point, tol)))


def solve_gd(problem: Standardised, n_iter_max: int, tol: float) -> Solution:
    """Gradient descent with the steps of Barzilai and Borwein, cut back where they overshoot.

    It takes their long step if the short one nearly agrees, or else the least of the last shorts.
    """
    objective = problem.objective
    point = objective.start()
    values, step = [point.value], 1 / (objective.loss.curvature * len(point.theta))
    shorts: deque[float] = deque(maxlen=_MEMORY // 2)
    while len(values) <= n_iter_max and not problem.is_done(point, tol):
        gradient = problem.gradient(point)
        for _ in range(60):
            trial = objective.at(point.theta - problem.change(step * gradient))
            if objective.is_no_worse(trial, max(values[-_MEMORY:])):
                point = trial
                break
            step /= 4
        values.append(point.value)
        change = gradient - problem.gradient(point)
        if (bend := gradient @ change) > 0:
            long = step * (gradient @ gradient) / bend
            shorts.append(step * bend / (change @ change))
            step = min(shorts) if shorts[-1] < _AGREEMENT * long else long
    return problem.solution(point, values[1:], tol)


def solve_fixed_step(problem: Standardised, n_iter_max: int, tol: float, step: float) -> Solution:
    objective = problem.objective
    point = objective.start()
    values, n_rises = [point.value], 0
    while len(values) <= n_iter_max and not problem.is_done(point, tol):
        point = objective.at(point.theta - problem.change(step * problem.gradient(point)))
        n_rises += not objective.is_no_worse(point, values[-1])
        values.append(point.value)
        if n_rises == _MOST_RISES or not point.is_finite:
            break
    if n_rises == _MOST_RISES or not objective.is_no_worse(point, values[0]):
        safe = 1 / (objective.loss.curvature * len(point.theta))
        raise InputError(
            f"Gradient descent diverged: with step={step:g} the loss rose in {n_rises} of "
            f"{len(values) - 1} steps. Leave step out to have it chosen, or take {safe:.2g}, "
            "which is safe."
        )
    return problem.solution(point, values[1:], tol)


def solve_lbfgs(problem: Standardised, n_iter_max: int, tol: float) -> Solution:
    """SciPy's L-BFGS.

    Its line search stalls once rounding hides the fall of the loss. It then starts again, with
    that fall worked out from the gradients, which is exact for a quadratic.
    """
    point, history = problem.objective.start(), list[float]()
    for by_gradients in (False, True):
        if len(history) < n_iter_max and not problem.is_done(point, tol):
            point = _run_lbfgs(problem, point, history, n_iter_max, tol, by_gradients)
    return problem.solution(point, history, tol)


def _run_lbfgs(
    problem: Standardised,
    start: Point,
    history: list[float],
    n_iter_max: int,
    tol: float,
    by_gradients: bool,
) -> Point:
    from scipy.optimize import minimize

    tried = accepted = start
    slope = problem.gradient(start)
    size = float(np.linalg.norm(slope)) or 1.0  # SciPy's first step has length 1

    def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal tried
        tried = problem.objective.at(start.theta + problem.change(size * x)) if x.any() else start
        gradient = problem.gradient(tried) / size
        if by_gradients:
            return (gradient + slope / size) @ x / 2, gradient
        return problem.value(tried) / size**2, gradient

    def accept(_: Any) -> None:
        nonlocal accepted
        accepted = tried
        history.append(tried.value)
        if problem.is_done(tried, tol):
            raise StopIteration

    limits = {"maxiter": n_iter_max - len(history), "maxfun": 2**30, "maxls": 12, "maxcor": 30}
    options = limits | {"gtol": 0, "ftol": 0 if by_gradients else 1e-14}
    minimize(evaluate, 0 * slope, jac=True, method="L-BFGS-B", callback=accept, options=options)
    return accepted


def examined(problem: Standardised, solution: Solution, strict: bool) -> Solution:
    """``solution`` with its Hessian, which shows what a small gradient can hide.

    That is separation, or nearly collinear columns. If ``strict``, those unsettle it too.
    """
    objective = problem.objective
    if solution.runaway is not None:
        return solution
    point = objective.at(solution.theta, with_factor=True)
    curvature = objective.curvature(point)
    solution = replace(solution, curvature=curvature)
    error = abs(curvature.newton_step(point.gradient) * problem.spreads).max()
    size = abs(solution.theta * problem.spreads)[objective.intercept :].max(initial=0)
    is_close = error <= _SURE * max(size, 1e-2 * problem.unit)
    in_doubt = objective.can_separate and point.most > 8 and (curvature.null.size or not is_close)
    if in_doubt and (runaway := solve_newton(objective, 100, 1e-8).runaway) is not None:
        return replace(solution, converged=False, runaway=runaway)
    return replace(solution, converged=solution.converged and bool(is_close or not strict))
