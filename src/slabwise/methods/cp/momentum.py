"""Where each sweep starts: at the last model, or beyond it, in the direction that it came from.

The latter is Nesterov's momentum with restarts. It takes no read of its own: the sweep's fit shows
whether the step was good, and a sweep that lowers it is thrown away.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slabwise.engine.blocks import BlockMatrix
from slabwise.engine.threads import row_blocks, spread
from slabwise.kernels.rows import aligned
from slabwise.methods.cp.constraints.base import Constraint, obeying
from slabwise.methods.cp.factors import Factor, gram_of, with_gram
from slabwise.methods.cp.state import Iterate

_CRAWLING = 0.4  # where each gain is under this share of the last, plain sweeps are quicker


class Stepper:
    """Each sweep starts where the last one ended."""

    def departure(self, state: Iterate) -> list[Factor]:
        """The factors that the next sweep starts from."""
        return state.onward

    def arrival(self, before: Iterate, after: Iterate) -> Iterate:
        """What to keep of that sweep."""
        return after


@dataclass(frozen=True)
class Momentum(Stepper):
    """Once a sweep changes the fit by less than ``tol``, plain sweeps show whether that is all.

    With a ``tol`` below 0 it never lets up.
    """

    tol: float
    constraints: Sequence[Constraint]
    threads: int = 1

    def departure(self, state: Iterate) -> list[Factor]:
        if not self._leaps(state):
            return state.onward
        return self.beyond(state, (state.streak + 1) / (state.streak + 3))

    def arrival(self, before: Iterate, after: Iterate) -> Iterate:
        leapt = self._leaps(before)
        if leapt and not after.cost <= before.cost:
            history = (*before.history, before.history[-1])
            return replace(before, history=history, previous=None, streak=1)
        # A start has no direction yet, and the slab mode, being updated first, needs none.
        # Under a loss that lags it does, as its old rows enter the read.
        moved = before.ahead or before.factors[1:]
        previous = [factor.matrix for factor in moved] if before.history else None
        return replace(after, previous=previous, streak=before.streak + 1 if leapt else 0)

    def beyond(self, state: Iterate, share: float) -> list[Factor]:
        """The factors, moved on by that share of their last move."""
        factors, previous = state.onward, state.previous or ()
        first = len(factors) - len(previous)
        axes = zip(factors[first:], previous, self.constraints[first:], strict=True)
        return factors[:first] + [self._moved(*axis, share) for axis in axes]

    def _leaps(self, state: Iterate) -> bool:
        if state.previous is None or (self.tol >= 0 and state.is_slow(self.tol)):
            return False
        earlier, change = state.changes
        return state.streak > 0 or change > _CRAWLING * earlier

    def _moved(
        self, factor: Factor, earlier: np.ndarray, constraint: Constraint, share: float
    ) -> Factor:
        now = factor.matrix
        if isinstance(now, BlockMatrix):
            return with_gram(obeying(constraint, _beyond, now, earlier, share))
        matrix = aligned(now.shape, now.dtype, zero=False)
        blocks = row_blocks(len(now)) if constraint.by_row else [slice(None)]

        def move(rows: slice) -> np.ndarray:
            block = matrix[rows]
            if (allowed := constraint.beyond(now[rows], earlier[rows], share, block)) is not block:
                block[...] = allowed
            return gram_of(block)

        grams = spread(move, blocks, min(self.threads, len(blocks)))
        return Factor(matrix, functools.reduce(np.add, grams))


def _beyond(
    now: np.ndarray, constraint: Constraint, earlier: np.ndarray, share: float
) -> np.ndarray:
    return constraint.beyond(now, earlier, share, np.empty_like(now))
