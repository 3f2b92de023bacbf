"""The solvers that use only gradients. They work on columns of mean 0 and variance 1."""

import math
from collections import deque
from dataclasses import replace

import numpy as np

from slabwise.errors import InputError
from slabwise.methods.regress.exact import solve_newton
from slabwise.methods.regress.objective import PenalisedLoss, Point, Solution, dot

_MEMORY = 20  # a chosen step may rise above the last value, but not above this many
_AGREEMENT = 0.8
_MOST_RISES = 10  # of a fixed step
_SURE = 1e-5  # within this share of the coefficients' size, one Newton step finishes a fit
_WELL_BENT = 1e-2  # the curvature under which a gradient of tol may hide a large error


class Standardised:
    """The objective in coordinates ``phi``, in which its curvature along each axis is at most 1.

    ``moments`` are the sums of the design's columns and of their squares. Unless a Hessian is to
    check the end, the tolerance shrinks with the least curvature that a step has met.
    """

    def __init__(self, objective: PenalisedLoss, moments: np.ndarray, has_hessian: bool) -> None:
        if not np.isfinite(moments).all():
            objective.refuse_cells()
        means, squares = moments / objective.total
        self.objective, self._means = objective, means * objective.intercept
        self._means[: objective.intercept] = 0
        ridge = objective.ridge[: len(means)] / math.sqrt(
            objective.total * objective.loss.curvature
        )
        self.spreads = np.hypot(np.sqrt(np.maximum(squares - self._means**2, 0)), ridge)
        varies = self.spreads > 1e-12 * abs(means + objective.offsets[0])
        self.unit = objective.loss.unit(objective.intercept)
        self._weights = varies / np.where(varies, self.spreads, 1)
        self.has_hessian, self._tightening = has_hessian, 1.0

    def change(self, phi: np.ndarray) -> np.ndarray:
        """The change of the kernels' coefficients that ``phi`` stands for."""
        theta = self.unit * self._weights * phi.reshape(-1, len(self._means))
        theta[:, 0] -= np.einsum("mj,j->m", theta, self._means)
        return theta.ravel()

    def gradient(self, point: Point) -> np.ndarray:
        """Of the mean loss, with the target in its own unit."""
        gradient = point.gradient.reshape(-1, len(self._means))
        centred = gradient - self._means * gradient[:, :1]
        return (self._weights * centred / (self.objective.total * self.unit)).ravel()

    def met(self, curvature: float) -> None:
        if not self.has_hessian and curvature > 0:
            share = curvature / (_WELL_BENT * self.objective.loss.curvature)
            self._tightening = min(self._tightening, share)

    def is_done(self, point: Point, gradient: np.ndarray, tol: float) -> bool:
        return self.objective.separates(point) or abs(gradient).max() < tol * self._tightening

    def solution(self, point: Point, history: list[float], tol: float) -> Solution:
        if self.objective.separates(point):
            return Solution(point.theta, point.value, history, runaway=point.theta)
        converged = bool(self.is_done(point, self.gradient(point), tol))
        solution = Solution(point.theta, point.value, history, converged)
        return self._examined(solution, tol) if self.has_hessian else solution

    def _examined(self, solution: Solution, tol: float) -> Solution:
        """The Hessian shows what a small gradient can hide: separation, or near collinearity.

        Even an error that is small beside the largest term may swamp a small coefficient, so a
        fit that has converged ends with Newton's step.
        """
        objective, shape = self.objective, self.objective.offsets.shape
        point = objective.at(solution.theta, with_factor=True)
        curvature = objective.curvature(point)
        step = curvature.newton_step(point.gradient)
        solution = replace(solution, curvature=curvature)
        error = abs(step.reshape(shape) * self.spreads).max()
        terms = abs(point.theta.reshape(shape) * self.spreads)[:, objective.intercept :]
        size = max(terms.max(initial=0), 1e-2 * self.unit)
        in_doubt = point.most > 8 and (curvature.null.size or error > _SURE * size)
        in_doubt = in_doubt and objective.can_separate
        if in_doubt and (runaway := solve_newton(objective, 100, 1e-8).runaway) is not None:
            return replace(solution, converged=False, runaway=runaway)
        if not (solution.converged and error <= max(_SURE, 100 * tol) * size):
            return replace(solution, converged=False)
        end = objective.at(point.theta + step)
        history = solution.history and [*solution.history[:-1], end.value]
        return replace(solution, theta=end.theta, value=end.value, history=history)


def solve_gd(problem: Standardised, n_iter_max: int, tol: float) -> Solution:
    """Gradient descent with the steps of Barzilai and Borwein, cut back where they overshoot.

    It takes their long step if the short one nearly agrees, or else the least of the last shorts.
    """
    objective = problem.objective
    point = objective.start()
    values, step = [point.value], 1 / (objective.loss.curvature * len(point.theta))
    gradient, shorts = problem.gradient(point), deque[float](maxlen=_MEMORY // 2)
    while len(values) <= n_iter_max and not problem.is_done(point, gradient, tol):
        for _ in range(60):
            trial = objective.at(point.theta - problem.change(step * gradient))
            if objective.is_no_worse(trial, max(values[-_MEMORY:])):
                point = trial
                break
            step /= 4
        values.append(point.value)
        before, gradient = gradient, problem.gradient(point)
        change = before - gradient
        if (bend := dot(before, change)) > 0 and (squares := dot(change, change)):
            long = step * dot(before, before) / bend
            shorts.append(step * bend / squares)
            step = min(shorts) if shorts[-1] < _AGREEMENT * long else long
            problem.met(1 / long if long else 0)
    return problem.solution(point, values[1:], tol)


def solve_fixed_step(problem: Standardised, n_iter_max: int, tol: float, step: float) -> Solution:
    objective = problem.objective
    point = objective.start()
    values, n_rises, gradient = [point.value], 0, problem.gradient(point)
    while len(values) <= n_iter_max and not problem.is_done(point, gradient, tol):
        point = objective.at(point.theta - problem.change(step * gradient))
        n_rises += not objective.is_no_worse(point, values[-1])
        values.append(point.value)
        gradient = problem.gradient(point)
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
    """L-BFGS, with line searches that go by the slope, since rounding hides the loss's last falls.

    SciPy's stalls there, and on wide sparse data its own step takes longer than a pass.
    """
    objective, history = problem.objective, list[float]()
    point, scale = objective.start(), 1 / objective.loss.curvature
    gradient = problem.gradient(point)
    search, n_pairs = (_along_parabola, 1) if objective.loss.classes is None else (_along_line, 5)
    n_pairs = 30 if len(gradient) < 10**4 else n_pairs  # of a wide fit, they cost as much as a pass
    pairs = deque[tuple[np.ndarray, np.ndarray, float]](maxlen=n_pairs)
    while len(history) < n_iter_max and not problem.is_done(point, gradient, tol):
        direction, amounts = -gradient, []
        for step, change, bend in reversed(pairs):
            amounts.append(dot(step, direction) / bend)
            direction -= amounts[-1] * change
        direction *= scale
        for step, change, bend in pairs:
            direction += (amounts.pop() - dot(change, direction) / bend) * step
        if (found := search(problem, point, problem.change(direction))) is None:
            break
        (length, point), before = found, gradient
        gradient = problem.gradient(point)
        history.append(point.value)
        step, change = length * direction, gradient - before
        if (bend := dot(step, change)) > 1e-150:
            pairs.append((step, change, bend))
            scale = bend / dot(change, change)
            problem.met(bend / dot(step, step))
    return problem.solution(point, history, tol)


def _along_parabola(
    problem: Standardised, point: Point, step: np.ndarray
) -> tuple[float, Point] | None:
    """The length to the lowest point, and that point. With it L-BFGS is conjugate gradients.

    The gradient is linear, so it needs no second pass, unless extrapolating would grow its errors.
    """
    objective, slope = problem.objective, dot(point.gradient, step)
    trial = objective.at(point.theta + step)
    change = trial.gradient - point.gradient
    if not slope < 0 < (bend := dot(change, step)):
        return None
    length = -slope / bend
    theta, value = point.theta + length * step, trial.value - bend * (1 - length) ** 2 / 2
    if length > 2 or not 1e-6 * trial.value < value:
        end = objective.at(theta)
    else:
        end = trial._replace(theta=theta, value=value, gradient=point.gradient + length * change)
    return (length, end) if objective.is_no_worse(end, point.value) else None


def _along_line(
    problem: Standardised, point: Point, step: np.ndarray
) -> tuple[float, Point] | None:
    """A length at which the slope has flattened, and its point, by secants inside a bracket."""
    objective, first = problem.objective, dot(point.gradient, step)
    low, length, high = 0.0, 1.0, math.inf
    for _ in range(20 if first < 0 else 0):
        trial = objective.at(point.theta + length * step)
        slope, is_lower = dot(trial.gradient, step), objective.is_no_worse(trial, point.value)
        if is_lower and (abs(slope) <= -0.9 * first or objective.separates(trial)):
            return length, trial
        low, high = (length, high) if is_lower and slope < 0 else (low, length)
        secant = length * first / (first - slope) if slope > first else math.inf
        if high == math.inf:
            length = min(secant, 100 * length)
        else:
            length = secant if low + (high - low) / 100 < secant < high else (low + high) / 2
    return None
