"""One read of a sweep: what it is for, and the partial result that its tasks give.

Here and in the passes, an *axis* is a mode's place in storage order. The slab mode is axis 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabwise.engine.site import by_row_blocks
from slabwise.kernels.rows import aligned
from slabwise.methods.cp.update import Factor, LeastSquares, Solver, gram_product


class Step(NamedTuple):
    """A read that yields the MTTKRPs of the axes ``targets``, in the order of their updates.

    With several targets, the read sums over every other axis only, and each MTTKRP is then taken
    from that sum. With ``solves``, the read also updates the slab mode: a slice's MTTKRP row needs
    no other slice, so it is solved at once, and the new row is used for the targets.
    """

    targets: tuple[int, ...]
    solves: bool = False


class Setup(NamedTuple):
    """What stays the same from sweep to sweep. ``rule.dtype`` is the kernels' precision."""

    extents: tuple[int, ...]
    width: int
    rule: LeastSquares


class Partial(NamedTuple):
    """Runs of slab-mode ``rows``, each with its place, and the ``total`` for the other targets."""

    rows: list[tuple[slice, np.ndarray]]
    total: np.ndarray


def total_rows(step: Step, extents: Sequence[int]) -> int:
    return 0 if step.targets == (0,) else math.prod(extents[axis] for axis in step.targets)


def begin(step: Step, factors: Sequence[Factor], setup: Setup) -> tuple[Partial, Solver | None]:
    """A task's empty partial, and the slab mode's solver if the step wants one."""
    partial = Partial([], aligned((total_rows(step, setup.extents), setup.width)))
    return partial, setup.rule.solver(gram_product(factors, 0)) if step.solves else None


def solved_rows(mttkrp: np.ndarray, solve: Solver, setup: Setup) -> np.ndarray:
    return solve(mttkrp).astype(setup.rule.dtype, copy=False)


def merge(left: Partial, right: Partial) -> Partial:
    total = left.total
    by_row_blocks(lambda rows: np.add(total[rows], right.total[rows], total[rows]), len(total))
    return Partial(left.rows + right.rows, total)


def joined_rows(partial: Partial, setup: Setup, dtype: np.dtype) -> np.ndarray:
    """The slab mode's rows as one matrix. Those from the parts of a cut slice add up."""
    matrix = aligned((setup.extents[0], setup.width), dtype)
    for place, rows in partial.rows:
        matrix[place] += rows
    return matrix
