"""One read of a sweep: what it is for, and the partial result that its tasks give.

Here and in the passes, an *axis* is a mode's place in storage order. The slab mode is axis 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slabwise.engine.threads import by_row_blocks
from slabwise.kernels.rows import aligned
from slabwise.methods.cp.lineup import Lineup
from slabwise.methods.cp.ridge import Ridge
from slabwise.methods.cp.rules import Rule, Solver
from slabwise.methods.cp.update import Factor, gram_product


class Step(NamedTuple):
    """A read that yields the MTTKRPs of the axes ``targets``, in the order of their updates.

    With several targets, the read sums over every other axis only, and each MTTKRP is then taken
    from that sum. With ``solves``, the read also updates the slab mode: a slice's MTTKRP row needs
    no other slice, so it is solved at once, and the new row is used for the targets.
    """

    targets: tuple[int, ...]
    solves: bool = False


class Setup(NamedTuple):
    """What a sweep is handed. ``dtype`` is the kernels' precision, and ``norm`` the data's.

    ``rules`` has one for each axis. An MTTKRP by itself needs only the first three fields, and
    in float32 on sparse data the count of entries.
    """

    extents: tuple[int, ...]
    lineup: Lineup
    dtype: np.dtype
    norm: float = 1.0
    rules: tuple[Rule, ...] = ()
    ridge: Ridge | None = None
    n_entries: int = 0

    @property
    def width(self) -> int:
        return self.lineup.width

    def solver(self, factors: Sequence[Factor], axis: int) -> Solver:
        gram = gram_product(factors, axis)
        ridge = None if self.ridge is None else self.ridge.diagonal(gram)
        return self.lineup.solver(self.rules[axis], gram, ridge, self.norm, self.dtype)


class Partial(NamedTuple):
    """Runs of slab-mode ``rows``, each with its place, and the ``total`` for the other targets."""

    rows: list[tuple[slice, np.ndarray]]
    total: np.ndarray


def total_rows(step: Step, extents: Sequence[int]) -> int:
    return 0 if step.targets == (0,) else math.prod(extents[axis] for axis in step.targets)


def begin(
    step: Step, factors: Sequence[Factor], setup: Setup, dtype: DTypeLike = np.float64
) -> tuple[Partial, Solver | None]:
    """A task's empty partial, and the slab mode's solver if the step wants one."""
    partial = Partial([], aligned((total_rows(step, setup.extents), setup.width), dtype))
    return partial, setup.solver(factors, 0) if step.solves else None


def solved_rows(mttkrp: np.ndarray, old: np.ndarray, solve: Solver, setup: Setup) -> np.ndarray:
    return solve(mttkrp, old).astype(setup.dtype, copy=False)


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
