"""Models that a start tries out: made to obey the constraints, grown, and swept."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.blocks import BlockMatrix, by_blocks, widened
from slabwise.engine.progress import Progress
from slabwise.methods.cp.constraints.base import projected, started
from slabwise.methods.cp.constraints.penalties import penalty_of
from slabwise.methods.cp.diagnostics.against import Kruskal
from slabwise.methods.cp.factors import FLOAT64, as_factor, directions
from slabwise.methods.cp.loop import Problem, als
from slabwise.methods.cp.losses.cells import TALLY
from slabwise.methods.cp.losses.majorised import Majorised
from slabwise.methods.cp.momentum import Momentum
from slabwise.methods.cp.repairs import Reviving
from slabwise.methods.cp.starts.newton import Matrices, evened
from slabwise.methods.cp.starts.worth import grams_of, worths
from slabwise.methods.cp.state import Iterate, Stop
from slabwise.store.matrices import squared_lengths

_HARDLY_SEEN = 0.3
_DOUBLED = 0.02  # of its own squared norm: what such a component is worth
_PLATEAU_SWEEPS = 30
_PLATEAU_GAIN, _LEAST_GAIN = 300, 1e-5  # times tol, and in all


def within(problem: Problem, matrices: Sequence[np.ndarray], dtype: np.dtype = FLOAT64) -> Iterate:
    """A model brought within the constraints. Each component takes the signs that lose least."""
    constraints, matrices = problem.constraints, evened(matrices)
    if all(constraint.is_free for constraint in constraints):  # trying signs would copy each thrice
        factors = [as_factor(matrix, dtype) for matrix in matrices]
        return Iterate(factors, matrices[0].shape[1], penalty=penalty_of(factors, constraints))
    pairs = list(zip(constraints, matrices, strict=True))
    sides = np.array([[squared_lengths(projected(c, m * s)) for s in (1, -1)] for c, m in pairs])
    signs = np.where(sides[:, 0] >= sides[:, 1], 1, -1)
    signs[np.abs(sides[:, 0] - sides[:, 1]).argmin(0), np.arange(signs.shape[1])] *= signs.prod(0)
    factors = [
        as_factor(projected(c, m * s), dtype) for (c, m), s in zip(pairs, signs, strict=True)
    ]
    return Iterate(factors, signs.shape[1], penalty=penalty_of(factors, constraints))


def drawn(problem: Problem, count: int, rng: np.random.Generator) -> Matrices:
    """Random components of weight 0, which the first update gives their size."""
    columns = [directions(problem.drawn(rng.standard_normal, (n, count))) for n in problem.extents]
    matrices = list(map(started, problem.constraints, columns))
    return [1e-9 * matrices[0], *matrices[1:]]


def beside(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Matrices:
    return [_beside(*pair) for pair in zip(first, second, strict=True)]


def _beside(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if not isinstance(left, BlockMatrix):
        return np.hstack([left, right]) if left.size else right
    return by_blocks(_ending_in, widened(left, left.shape[1] + right.shape[1]), right)


def _ending_in(rows: np.ndarray, last: np.ndarray) -> np.ndarray:
    rows[:, rows.shape[1] - last.shape[1] :] = last
    return rows


def as_seen(problem: Problem, matrices: Matrices) -> Matrices:
    """With the components that lie mostly in the gaps ``shrunk``, at a read for each."""
    if not (isinstance(problem.loss, Majorised) and problem.loss.gaps):
        return matrices
    squares, shares = grams_of(matrices).prod(axis=0).diagonal(), np.ones(matrices[0].shape[1])
    count = problem.run.layout.source.n_observed("unlisted")
    for n in np.flatnonzero(squares):
        component = Kruskal(np.ones(1), [matrix[:, [n]] for matrix in matrices])
        seen = problem.reduce(TALLY, component, _squares)
        shares[n] = max(seen / squares[n], 1e-12) * math.prod(problem.extents) / count
    return shrunk(matrices, shares)


def shrunk(matrices: Matrices, shares: np.ndarray) -> Matrices:
    """With each component that lies mostly in the gaps shrunk to what the data sees of it.

    The ``shares`` are of what it would see of a component that is spread evenly.
    """
    return [matrices[0] * np.where(shares < _HARDLY_SEEN, np.sqrt(shares), 1), *matrices[1:]]


def _squares(_: np.ndarray, m: np.ndarray) -> np.ndarray:
    return m @ m


def swept(
    problem: Problem,
    states: Sequence[Iterate],
    stop: Stop,
    progress: Progress | None = None,
    threads: int = 1,
) -> list[Iterate]:
    """``states`` after their sweeps, the best first."""
    states = [replace(state, history=(), previous=None, streak=0) for state in states]
    stepper = Reviving(Momentum(stop.tol, problem.constraints, threads), problem.constraints)
    als(problem, states, stop, stepper, progress=progress)
    return sorted(states, key=lambda state: state.cost)


def is_plateau(problem: Problem, state: Iterate, tol: float) -> bool:
    """Whether a fit that has settled would gain much from more sweeps after all.

    That happens where a component nearly doubles others, so only then are they tried.
    """
    grams = grams_of(state.matrices)
    if (worths(grams)[0] >= _DOUBLED * grams.prod(axis=0).diagonal()).all():
        return False
    least = math.sqrt(state.cost) - max(_PLATEAU_GAIN * tol, _LEAST_GAIN)
    states, last = [replace(state, previous=None)], len(state.history) + _PLATEAU_SWEEPS

    def has_left(state: Iterate) -> bool:
        return math.sqrt(state.cost) < least

    def stop(state: Iterate) -> bool:
        return least < 0 or has_left(state) or len(state.history) >= last

    als(problem, states, stop, Momentum(-1, problem.constraints))
    return has_left(states[0])
