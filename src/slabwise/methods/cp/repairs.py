"""What the loop is handed to keep a start on course: more precision, and fresh components."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.engine.blocks import by_blocks, drawn_beside
from slabwise.kernels.rows import padded
from slabwise.methods.cp.constraints.base import Constraint, started
from slabwise.methods.cp.factors import (
    FLOAT64,
    Factor,
    balanced,
    column_lengths,
    gram_product,
    with_gram,
)
from slabwise.methods.cp.loop import Problem, turns
from slabwise.methods.cp.momentum import Stepper
from slabwise.methods.cp.state import REVIVAL_SWEEPS, Iterate, Stop

_RESTART_SWEEPS = range(20, 150)  # earlier, a runaway may yet return; later, too much would be lost
_MOST_RESTARTS = 3


@dataclass(frozen=True)
class Precision:
    """Moves all starts to float64 once float32 can take one of them no further."""

    problem: Problem
    stop: Stop

    def __call__(self, states: list[Iterate], running: list[int]) -> None:
        if any(self.stop.needs_float64(states[n]) for n in running):
            states[:] = self.in_float64(states)

    def in_float64(self, states: Sequence[Iterate]) -> list[Iterate]:
        """``states`` with their last fits worked out again, which takes a read."""
        if states[0].dtype == FLOAT64:
            return list(states)
        problem, results = self.problem, []
        for turn in turns([state.rank for state in states], problem.loss, problem.sweep):
            own = [
                [f._replace(matrix=padded(f.matrix, FLOAT64)) for f in state.factors]
                for state in states[turn]
            ]
            objective = problem.objective([state.rank for state in states[turn]])
            factors = objective.joined(own)
            overlap = problem.overlap(factors, objective)
            fits = problem.loss.fits(factors, overlap, objective.columns)
            results += [
                replace(state, factors=wide, history=(*state.history[:-1], fit), previous=None)
                for state, wide, fit in zip(states[turn], own, fits, strict=True)
            ]
        return results


@dataclass(frozen=True)
class Restarts:
    """A runaway grows for ever and explains nothing. The other components make a new start."""

    constraints: Sequence[Constraint]

    def __call__(self, states: list[Iterate], running: list[int]) -> None:
        for n in running:
            state = states[n]
            due = state.restarts < _MOST_RESTARTS and len(state.history) in _RESTART_SWEEPS
            if due and state.runaways and not state.penalty:
                factors = balanced(
                    state.factors, state.rank, [c.is_fixed for c in self.constraints]
                )
                factors = redrawn(factors, list(state.runaways), self.constraints, state.restarts)
                states[n] = Iterate(factors, state.rank, restarts=state.restarts + 1)


@dataclass(frozen=True)
class Reviving(Stepper):
    """ALS never brings back a component that a bound has set to zero, so it is drawn afresh."""

    inner: Stepper
    constraints: Sequence[Constraint]

    def departure(self, state: Iterate) -> list[Factor]:
        factors, n_iter = self.inner.departure(state), len(state.history)
        is_clustering = any(c.is_exclusive for c in self.constraints)
        is_over = n_iter >= REVIVAL_SWEEPS and (is_clustering or self._pays)
        if is_over or all(c.signed for c in self.constraints):
            return factors
        dead = np.flatnonzero(~column_lengths(factors, state.rank).all(axis=0))
        if len(dead) and is_clustering and not any(c.is_fixed for c in self.constraints):
            return _split(factors, dead[0], self.constraints, seed=n_iter)
        return redrawn(factors, dead, self.constraints, seed=n_iter)

    def arrival(self, before: Iterate, after: Iterate) -> Iterate:
        return self.inner.arrival(before, after)

    @property
    def _pays(self) -> bool:
        """Under a penalty a zero may be meant, and stays once the first sweeps are over."""
        one = np.eye(1)
        terms = (term for c in self.constraints for term in (c.ridge(one, False), c.charges(one)))
        return any(term is not None for term in terms)


def redrawn(
    factors: list[Factor], dead: Any, constraints: Sequence[Constraint], seed: int
) -> list[Factor]:
    """With fresh directions for the components ``dead``, which are zero until the next update."""
    if not len(dead):
        return factors
    rng, result = np.random.default_rng(seed), []
    first = [constraint.is_fixed for constraint in constraints].index(False)
    for axis, (factor, constraint) in enumerate(zip(factors, constraints, strict=True)):
        matrix = factor.matrix
        draws = drawn_beside(matrix, rng.standard_normal, len(dead)) / np.sqrt(len(matrix))
        fresh = started(constraint, draws) if axis > first else 0
        columns = [] if constraint.is_fixed else dead
        result.append(with_gram(by_blocks(_with_columns, matrix, columns, fresh)))
    return result


def _split(
    factors: list[Factor], dead: int, constraints: Sequence[Constraint], seed: int
) -> list[Factor]:
    """An empty cluster takes half of the largest one's rows, as it would win none by chance."""
    rng, result = np.random.default_rng(seed), []
    largest = int(gram_product(factors).diagonal().argmax())
    for factor, constraint in zip(factors, constraints, strict=True):
        draws = drawn_beside(factor.matrix, rng.random, 1)
        matrix = by_blocks(_shared, factor.matrix, draws, largest, dead, constraint.is_exclusive)
        result.append(with_gram(matrix))
    return result


def _shared(rows: np.ndarray, draws: np.ndarray, old: int, new: int, halved: bool) -> np.ndarray:
    """Unless it is ``halved``, a column is copied, with just enough noise to break ties."""
    rows = padded(rows, rows.dtype)
    rows[:, new] = rows[:, old] * (draws[:, 0] < 0.5 if halved else 1 + 1e-5 * (draws[:, 0] - 0.5))
    rows[:, old] -= halved * rows[:, new]
    return rows


def _with_columns(rows: np.ndarray, columns: Any, values: Any) -> np.ndarray:
    rows = padded(rows, rows.dtype)
    if len(columns):
        rows[:, columns] = values
    return rows
