"""Factors under a loss for counts. EM moves an entry by a ratio, so a zero would stay for ever."""

from typing import Any

import numpy as np

from slabwise.kernels.losses import floored_rows, scale_beyond
from slabwise.methods.cp.constraints.base import Constraint, Layer
from slabwise.methods.cp.systems import CountSystem, DiagonalSystem, System

_LEAST = 1e-10  # of a column's largest entry, within a constraint that ties entries together
_FOR_ZERO = 1e-4  # of a column's mean: what a start has in place of a zero
_STEPS = (1.0, 0.9, 0.5, 0.2, 0.05, 0.01)


class Positive(Layer):
    """Keeps the entries of a non-negative ``inner`` constraint above 0, but for empty rows.

    Each has at least ``strength`` of one count, or of its row's counts if they are fewer.
    """

    unfitted = 0.0  # one step of EM gives a component its size, however small a penalty makes that

    def __init__(self, inner: Constraint, strength: float = 1e-12) -> None:
        super().__init__(inner, strength)

    def start(self, columns: np.ndarray) -> np.ndarray:
        columns = self.inner.start(np.abs(columns))
        means = columns.mean(axis=0)
        fill = _FOR_ZERO * np.where(means > 0, means, means.max() or 1)
        if self.is_entrywise:
            return np.where(columns > 0, columns, fill)
        return self._lifted(columns + fill * ~columns.all(axis=0))

    def beyond(
        self, now: np.ndarray, earlier: np.ndarray, share: Any, out: np.ndarray
    ) -> np.ndarray:
        scale_beyond(now, earlier, share, out)
        return out if self.is_entrywise else self._lifted(out)

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        assert isinstance(system, CountSystem)
        return self._best(system) if self.is_entrywise else self._searched(system, rows)

    def _best(self, system: CountSystem) -> np.ndarray:
        """Each entry by itself, where the slope is 0."""
        gram, slope, ones = system.gram, system.exposure, np.ones(len(system.gram.ridge))
        if (charges := self.charges(ones[None])) is not None:
            slope = slope + charges[0] * gram.sizes / (2 * system.scale)
        if slope.ndim == 1 and not gram.ridge.any():
            return floored_rows(system.sums, self.strength, system.scale, _inverse(slope))
        shares = floored_rows(system.sums, self.strength, system.scale, ones)
        if gram.ridge.any():
            slope = (slope + np.sqrt(slope**2 + 4 * gram.ridge / system.scale * shares)) / 2
        return shares * _inverse(slope)

    def _searched(self, system: CountSystem, rows: np.ndarray) -> np.ndarray:
        """A step on the quadratic whose free minimum is EM's, shortened until it gains."""
        gram, exposure = system.gram, np.broadcast_to(system.exposure, rows.shape)
        rows = rows if rows.all() else self.start(rows)

        def cost(own: np.ndarray) -> float:
            total = 2 * system.scale * (exposure * own - system.sums * np.log(own / rows)).sum()
            if (charges := self.charges(own)) is not None:
                total += charges[0] @ gram.sizes + charges[1] @ gram.sizes**2
            return total + np.square(own).sum(axis=0) @ gram.ridge

        per_row = system.scale / rows
        quadratic = DiagonalSystem(gram, system.sums * per_row, 1.0, exposure * per_row)
        change, least = self.inner.update(quadratic, rows) - rows, cost(rows)
        trials = (self._lifted(rows + step * change) for step in _STEPS)
        return next((trial for trial in trials if cost(trial) < least), rows)

    def _lifted(self, columns: np.ndarray) -> np.ndarray:
        columns = self.inner.project(columns)
        return np.maximum(columns, _LEAST * columns.max(axis=0))


def _inverse(slopes: np.ndarray) -> np.ndarray:
    return 1 / np.where(slopes > 0, slopes, np.inf)
