"""CP of small tensors in memory, many fits at a time: replicas, or several starts on one core.

The fits go through the loop as one stack: every array has a first axis for them. One call into
NumPy then serves them all, where a fit by itself would spend its time on calls.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.runs import HeldRun
from slabwise.kernels.chains import chain
from slabwise.methods.compress.cores import EXTRA_COLUMNS, hosvd
from slabwise.methods.cp.constraints.base import Free
from slabwise.methods.cp.factors import Factor, directions, gram_of, gram_product
from slabwise.methods.cp.loop import Problem, als
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.momentum import Stepper
from slabwise.methods.cp.mttkrp.halves import half_product, half_rows, halves, narrowed_half
from slabwise.methods.cp.objective import Columns, Read, Sweep
from slabwise.methods.cp.starts.algebraic import varied_starts
from slabwise.methods.cp.starts.newton import ROUNDING
from slabwise.methods.cp.state import Iterate
from slabwise.methods.cp.systems import System

_RIDGE = 1e-13  # keeps a singular Gram product solvable; columns have norm 1
_TOL = 1e-7  # the gain of a sweep, as a share of the squared error
_ROUNDS = ((8, 150), (3, 600), (1, 2000))  # the starts that go on, and for how many sweeps


class Fits(NamedTuple):
    """Factors (fits, length, rank), and squared errors. The last factor holds the weights."""

    factors: list[np.ndarray]
    errors: np.ndarray

    def taken(self, chosen: np.ndarray | slice) -> "Fits":
        return Fits([factor[chosen] for factor in self.factors], self.errors[chosen])

    def put(self, places: np.ndarray, others: "Fits") -> None:
        for mine, theirs in zip(
            [*self.factors, self.errors], [*others.factors, others.errors], strict=True
        ):
            mine[places] = theirs


class _Stacked(LeastSquares):
    """Least squares for each fit of a stack. The loop sees their mean as its fit."""

    def columns(self, ranks: tuple[int, ...]) -> Columns:
        return Columns((slice(0, ranks[0]),), ranks[0], ranks[0])

    def fits(self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns) -> list[float]:
        return [1 - math.sqrt(_errors(factors).mean())]


def _errors(factors: Sequence[Factor]) -> np.ndarray:
    assert factors[-1].overlap is not None
    inner = factors[-1].overlap.sum(axis=1)
    return np.maximum(1 - 2 * inner + gram_product(factors).sum(axis=(1, 2)), 0)


class _FreeStack(Free):
    by_row = False

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        gram = system.gram.matrix
        ridge = _RIDGE * np.einsum("brr->br", gram)[:, None] + np.finfo(float).tiny ** 0.5
        return np.linalg.solve(gram + ridge * np.eye(gram.shape[1]), system.sums.mT).mT


class _UnitStack(_FreeStack):
    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        return directions(super().update(system, rows))


class _StackMomentum(Stepper):
    """Each fit has its own. A sweep that raises its error is thrown away, and it starts again."""

    def __init__(self, count: int) -> None:
        self.now = Fits([], np.full(count, np.inf))
        self.before: list[np.ndarray] = []
        self.streaks, self.done = np.zeros(count), np.zeros(count, bool)

    def departure(self, state: Iterate) -> list[Factor]:
        if not self.before:
            return state.factors
        push, pairs = (
            self.streaks / (self.streaks + 3),
            zip(self.now.factors, self.before, strict=True),
        )
        return _stacked([new + push[:, None, None] * (new - old) for new, old in pairs])

    def arrival(self, before: Iterate, after: Iterate) -> Iterate:
        now, trial = self.now, Fits([f.matrix for f in after.factors], _errors(after.factors))
        if self.before:
            gains = now.errors - trial.errors
            slow = ~(gains > _TOL * now.errors + ROUNDING)
            if len(worse := np.flatnonzero(~(gains > -ROUNDING))):
                trial.put(worse, now.taken(worse))
            self.done, self.streaks = (
                slow & (self.streaks == 0),
                np.where(slow, 0, self.streaks + 1),
            )
        self.now, self.before = trial, now.factors or trial.factors
        return after

    def drop_done(self) -> None:
        going = ~self.done
        self.now, self.before = self.now.taken(going), [factor[going] for factor in self.before]
        self.streaks, self.done = self.streaks[going], self.done[going]


def fitted(tensors: np.ndarray, starts: Sequence[np.ndarray], n_sweeps: int) -> Fits:
    """ALS with momentum, on tensors of norm 1: one for each start, or one for all."""
    count, shape = len(starts[0]), tensors.shape[1:]
    result, running = Fits(list(map(np.empty_like, starts)), np.empty(count)), np.arange(count)
    states, momentum = [Iterate(_stacked(starts), starts[0].shape[2])], _StackMomentum(count)
    constraints = [*[_UnitStack()] * (len(shape) - 1), _FreeStack()]
    planned = Sweep(_half_product, np.add, reads=halves(shape), width=0, sums=_narrowed)

    def stop(state: Iterate) -> bool:
        return len(state.history) >= n_sweeps or bool(momentum.done.any())

    while len(running) and not stop(states[0]):
        problem = Problem(HeldRun([tensors]), planned, shape, 0, _Stacked(), constraints)
        als(problem, states, stop, momentum)
        result.put(running, momentum.now)
        running = running[~momentum.done]
        tensors = tensors if len(tensors) == 1 else tensors[~momentum.done]
        momentum.drop_done()
    return result


def _stacked(matrices: Sequence[np.ndarray]) -> list[Factor]:
    return [Factor(matrix, gram_of(matrix)) for matrix in matrices]


def _half_product(
    slabs: Iterator[np.ndarray], factors: list[Factor], read: Read, *_: Any
) -> np.ndarray:
    return half_product(next(slabs), [factor.matrix for factor in factors], read)


def _narrowed(half: np.ndarray, factors: list[Factor], read: Read, axis: int, _: Any) -> np.ndarray:
    return narrowed_half(half, [factor.matrix for factor in factors], read, axis)


def unit_tensors(tensors: np.ndarray, norm: float) -> tuple[np.ndarray, np.ndarray]:
    """Copies of norm 1, and the norms that they had as shares of ``norm``."""
    flat = tensors.reshape(len(tensors), -1) / norm
    sizes = np.sqrt(np.einsum("bi,bi->b", flat, flat))
    flat /= np.where(sizes > 0, sizes, 1)[:, None]
    return flat.reshape(tensors.shape), sizes


def best_fit(x: np.ndarray, rank: int, rng: np.random.Generator) -> Fits:
    """The best of several starts on one tensor of norm 1. They run on its Tucker core."""
    widths = tuple(min(length, rank + EXTRA_COLUMNS) for length in x.shape)
    if widths != x.shape:
        bases = hosvd(x, widths)
        core = chain(x, bases)
        inner = best_fit(core / (np.linalg.norm(core) or 1), rank, rng).factors
        return fitted(x[None], list(map(np.matmul, bases, inner)), _ROUNDS[0][1])
    fits = Fits(varied_starts(x, rank, _ROUNDS[0][0], rng), np.zeros(_ROUNDS[0][0]))
    x = np.ascontiguousarray(x)[None]
    for count, n_sweeps in _ROUNDS:
        fits = fitted(x, fits.taken(np.argsort(fits.errors)[:count]).factors, n_sweeps)
    return fits


def fitting_bytes(shape: Sequence[int], rank: int, count: int) -> int:
    """What ``fitted`` needs for that many fits, beside their tensors."""
    return 8 * count * rank * (3 * half_rows(shape) + 8 * sum(shape) + 4 * len(shape) * rank)


def best_fit_bytes(shape: Sequence[int], rank: int) -> int:
    widths = [min(length, rank + EXTRA_COLUMNS) for length in shape]
    starts = max(fitting_bytes(widths, rank, _ROUNDS[0][0]), fitting_bytes(shape, rank, 1))
    return 8 * (3 * math.prod(shape) + 4 * max(shape) ** 2) + starts
