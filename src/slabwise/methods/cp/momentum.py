"""Acceleration: a sweep starts beyond the last model, in the direction that it came from.

This is Nesterov's momentum with restarts. It takes no read of its own: the sweep's fit shows
whether the step was good, and a sweep that lowers it is thrown away.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slabwise.engine.threads import row_blocks, spread
from slabwise.kernels.rows import aligned
from slabwise.methods.cp.state import State
from slabwise.methods.cp.update import Factor, gram_of

_CRAWLING = 0.4  # where each gain is under this share of the last, plain sweeps are quicker


class Plain:
    """Each sweep starts where the last one ended."""

    def departure(self, state: State) -> list[Factor]:
        return state.factors

    def arrival(self, before: State, after: State) -> State:
        return after


@dataclass(frozen=True)
class Momentum:
    """Once a sweep changes the fit by less than ``tol``, plain sweeps show whether that is all.

    ``bounded`` says which axes are non-negative.
    """

    tol: float
    bounded: Sequence[bool]
    threads: int

    def _leaps(self, state: State) -> bool:
        if state.previous is None or state.is_slow(self.tol):
            return False
        earlier, previous, fit = [0.0, *state.history[-3:]][-3:]
        return state.streak > 0 or abs(fit - previous) > _CRAWLING * abs(previous - earlier)

    def departure(self, state: State) -> list[Factor]:
        if state.previous is None or not self._leaps(state):
            return state.factors
        share = (state.streak + 1) / (state.streak + 3)
        axes = zip(state.factors[1:], state.previous, self.bounded[1:], strict=True)
        return state.factors[:1] + [self._beyond(*axis, share) for axis in axes]

    def _beyond(self, factor: Factor, earlier: np.ndarray, bounded: bool, share: float) -> Factor:
        now = factor.matrix
        matrix, blocks = aligned(now.shape, now.dtype, zero=False), row_blocks(len(now))

        def move(rows: slice) -> np.ndarray:
            block = np.subtract(now[rows], earlier[rows], out=matrix[rows])
            block *= share
            block += now[rows]
            return gram_of(np.maximum(block, 0, out=block) if bounded else block)

        grams = spread(move, blocks, min(self.threads, len(blocks)))
        return Factor(matrix, functools.reduce(np.add, grams))

    def arrival(self, before: State, after: State) -> State:
        leapt = self._leaps(before)
        if leapt and not after.loss <= before.loss:
            history = [*before.history, before.history[-1]]
            return replace(before, history=history, previous=None, streak=1)
        # A start has no direction yet, and the slab mode, being updated first, needs none.
        previous = [factor.matrix for factor in before.factors[1:]] if before.history else None
        return replace(after, previous=previous, streak=before.streak + 1 if leapt else 0)
