"""From the best free model of a tensor in memory to the best one within the constraints."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.runs import HeldRun
from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.losses.gaps import WithGaps
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.mttkrp.halves import half_product, halves, narrowed_half
from slabwise.methods.cp.objective import Columns, Objective, Read, Sweep
from slabwise.methods.cp.starts.newton import Matrices
from slabwise.methods.cp.starts.search import CLEAR, TOL, WORTHWHILE, HeldTensor
from slabwise.methods.cp.starts.trials import beside, drawn, swept, within
from slabwise.methods.cp.starts.worth import grams_of, pruned, worths
from slabwise.methods.cp.state import Stop, gain_of

RIVALS = 3
_BRIEF, _WHOLE = Stop(25, WORTHWHILE), Stop(300, 3 * TOL)


def constrained(
    tensor: HeldTensor,
    free: Matrices,
    clear: bool,
    constraints: Sequence[Constraint],
    rng: np.random.Generator,
) -> Matrices:
    """If ``free`` was ``clear`` and nearly obeys the constraints, it is all that is needed.

    Otherwise it races random starts, and the winner tries out spare components.
    """
    problem, rank = _problem(tensor, constraints), free[0].shape[1]
    (best,) = swept(problem, [within(problem, free)], _WHOLE if clear else _BRIEF)
    lost = best.cost - tensor.surface._replace(caution=0).at(tensor.inside(free))[0]
    if clear and CLEAR * lost < worths(grams_of(free))[0].min():
        return best.matrices
    rivals = [within(problem, drawn(problem, rank, rng)) for _ in range(RIVALS)]
    best, failures = swept(problem, swept(problem, [best, *rivals], _BRIEF)[:2], _WHOLE)[0], 0
    for _ in range(rank + 4):
        grown = beside(best.matrices, drawn(problem, 1 + rank // 4 + failures, rng))
        (trial,) = swept(problem, [within(problem, grown)], Stop(40, WORTHWHILE / 10))
        (trial,) = swept(problem, [within(problem, pruned(trial.matrices, rank))], _WHOLE)
        failures = 0 if gain_of(best.cost, trial.cost) > WORTHWHILE else failures + 1
        best = min(best, trial, key=lambda state: state.cost)
        if failures == 2:
            break
    return best.matrices


class _Filled(LeastSquares):
    """For data whose gaps were filled, so that its squared norm is above 1 by an ``excess``."""

    def __init__(self, excess: float) -> None:
        super().__init__()
        self._excess = excess

    def squares(
        self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns
    ) -> list[float]:
        return [own + self._excess for own in super().squares(factors, overlap, columns)]


def _problem(tensor: HeldTensor, constraints: Sequence[Constraint]) -> Problem:
    """The loop holds factors of the data's lengths, which is where the constraints apply."""
    cells, bases = tensor.cells, tensor.bases
    excess = max(float(np.nansum(np.square(cells))), tensor.total) - 1
    loss = _Filled(excess) if tensor.share == 1 else WithGaps()

    def fold(
        slabs: Iterator, factors: list[Factor], read: Read, objective: Objective, _: Any
    ) -> np.ndarray:
        matrices = tensor.inside([factor.matrix for factor in factors])
        half = np.zeros((math.prod(cells.shape[n] for n in read.targets), objective.columns.width))
        for part, own in loss.parts(cells, objective.columns):
            half[:, own] = half_product(part, [matrix[:, own] for matrix in matrices], read)
        return half

    def sums(half: np.ndarray, factors: list[Factor], read: Read, axis: int, _: Any) -> np.ndarray:
        rows = narrowed_half(half, tensor.inside([f.matrix for f in factors]), read, axis)
        return rows if bases is None else bases[axis] @ rows

    planned = Sweep(fold, np.add, reads=halves(cells.shape), width=512, sums=sums)
    extents = cells.shape if bases is None else tuple(map(len, bases))
    return Problem(HeldRun([]), planned, extents, cells.size, loss, constraints)
