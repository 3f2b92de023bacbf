"""One start between two sweeps, and when it may stop."""

import math
import operator
from dataclasses import dataclass

import numpy as np

from slabwise.methods.cp.factors import Factor, column_lengths, matrices_of

REVIVAL_SWEEPS = 12  # a component that has vanished gets this long to come back


@dataclass(frozen=True)
class Iterate:
    """``factors`` are by axis, and ``history`` has the fit after each sweep.

    ``penalty`` is the constraints', in units of the data's squared norm. ``unobserved`` has, by
    axis, the rows with no observed cell. ``previous`` and ``streak`` are the momentum's memory.
    ``runaways`` are the components that lie almost wholly in missing cells, and ``restarts`` counts
    how often the start was begun again on their account.

    Under a loss that lags, ``ahead`` has the update that the read of ``factors`` gave, and
    ``misfit`` is the deviance over the data's squared norm.

    ``foreseen`` has the slab mode's sums in place of its factor, and the factors that they are of.
    ``promised`` is the cost at which a search left the start, if that took the data's own slopes.
    """

    factors: list[Factor]
    rank: int
    history: tuple[float, ...] = ()
    penalty: float = 0.0
    unobserved: tuple[np.ndarray, ...] = ()
    previous: list[np.ndarray] | None = None
    streak: int = 0
    runaways: tuple[int, ...] = ()
    restarts: int = 0
    misfit: float | None = None
    ahead: list[Factor] | None = None
    foreseen: list[Factor] | None = None
    promised: float | None = None

    def foresees(self, factors: list[Factor]) -> bool:
        """Whether it has the slab mode's sums for a sweep from these very ``factors``."""
        return self.foreseen is not None and all(map(operator.is_, self.foreseen[1:], factors[1:]))

    @property
    def onward(self) -> list[Factor]:
        """The factors to go on from."""
        return self.ahead or self.factors

    @property
    def dtype(self) -> np.dtype:
        """The precision of the kernels."""
        return self.factors[0].matrix.dtype

    @property
    def matrices(self) -> list[np.ndarray]:
        return matrices_of(self.factors, self.rank)

    @property
    def cost(self) -> float:
        """What the fit minimises."""
        return self.deviance + self.penalty

    @property
    def deviance(self) -> float:
        """In units of the data's squared norm."""
        return (1 - self.history[-1]) ** 2 if self.misfit is None else self.misfit

    @property
    def changes(self) -> tuple[float, float]:
        """How far the last sweep but one moved the fit, and how far the last did."""
        earlier, previous, fit = (0.0, *self.history[-3:])[-3:]
        # A deviance is like a squared error, which near an exact fit hardly moves.
        root = math.sqrt(max(1 - previous, 0)) + math.sqrt(max(1 - fit, 0))
        # Huge counts make the constant so poor that all of a deviance may be less than tol.
        share = max(1e3 * (1 - fit), 1e-5)
        scale = 1 if self.misfit is None else min(10 * root, share, 1) or 1
        return abs(previous - earlier) / scale, abs(fit - previous) / scale

    @property
    def resolution(self) -> float:
        """The least change in fit that is not rounding. It is large where the error is small."""
        error, rounding = 1 - self.history[-1], 2 * float(np.finfo(self.dtype).eps)
        return math.sqrt(error**2 + rounding * max(1 - error**2, 0)) - error

    def is_slow(self, tol: float) -> bool:
        """Whether the fit's last change is under ``tol``, or is only rounding."""
        return self.changes[1] < max(tol, self.resolution)


def gain_of(before: float, after: float) -> float:
    """In the fit, between two costs."""
    return math.sqrt(max(before, 0)) - math.sqrt(max(after, 0))


@dataclass(frozen=True)
class Stop:
    """A start ends after ``n_iter_max`` sweeps, or once its fit has settled to within ``tol``."""

    n_iter_max: int
    tol: float

    def __call__(self, state: Iterate) -> bool:
        return len(state.history) >= self.n_iter_max or self.has_converged(state)

    def has_converged(self, state: Iterate) -> bool:
        """Whether the fit's last change is under ``tol``, or under what float64 can resolve."""
        if len(state.history) == 1 and state.promised is not None and self.tol > 0:
            return abs(gain_of(state.promised, state.cost)) < self.tol
        if not self._can_judge(state) or self.needs_float64(state):
            return False
        earlier, change = state.changes
        # From a random start, a very sparse tensor's fit begins far under tol, and then grows.
        still = change < state.resolution or (change < self.tol and change <= earlier)
        return still and (
            len(state.history) > REVIVAL_SWEEPS
            or bool(column_lengths(state.factors, state.rank).all())
        )

    def needs_float64(self, state: Iterate) -> bool:
        """Whether float32 has done what it can, but cannot show that ``tol`` is met."""
        if state.dtype == np.float64 or not self._can_judge(state):
            return False
        fell = state.history[-1] < state.history[-2] and not state.penalty
        return self.tol < state.resolution and (state.is_slow(self.tol) or fell)

    def _can_judge(self, state: Iterate) -> bool:
        """An accelerated sweep may gain little because it overshot, so only plain ones count."""
        return self.tol > 0 and len(state.history) > 1 and not state.streak
