"""Huber's loss: a residual ``r`` costs ``r²`` up to ``delta``, and ``2 delta |r| - delta²`` beyond.

Least squares with the weights ``min(1, delta / |r|)`` bounds it. Each row then has a Gram matrix of
its own, which the read gathers from the pairs of columns, as in ``kernels.gaps``.
"""

import functools
import math
from typing import Any, Self

import numpy as np

from slabwise.engine.runs import Run
from slabwise.kernels.gaps import fill_pairs
from slabwise.kernels.losses import add_shares, weigh_residuals
from slabwise.methods.compress.residuals import CellModel
from slabwise.methods.cp.loop import Problem
from slabwise.methods.cp.losses.cells import TALLY
from slabwise.methods.cp.losses.majorised import CellRows, Entries, Majorised
from slabwise.methods.cp.objective import Columns
from slabwise.methods.cp.systems import Gram, RowSystem

_OCTAVES, _BINS = 100, 8  # of the histogram of residuals: down from 4 norms, and in each octave
PER_DEVIATION = 1.345  # on normal noise, this delta keeps 95% of least squares' efficiency
_PER_MEDIAN = PER_DEVIATION / 0.6745


class Huber(Majorised):
    """A ``delta`` of 0 has yet to be found."""

    name = "huber"
    far = math.inf
    """In deltas: where a residual begins to cost only as its logarithm does."""

    def __init__(self, norm: float = 1.0, gaps: bool = False, delta: float = 0.0) -> None:
        super().__init__(norm, gaps)
        self.delta = delta

    def deviances(self, x: np.ndarray, m: Any) -> np.ndarray:
        sizes = np.abs(x - m)
        inner = np.minimum(sizes, self.delta)
        return inner * (2 * sizes - inner)

    def against(self, run: Run) -> Self:
        """The best constant is where the clipped residuals sum to 0."""
        from scipy.optimize import brentq

        if not self.delta:
            return self
        at = functools.cache(lambda constant: run.reduce(TALLY, float(constant), self._at_constant))
        near, far = 0.0, math.copysign(self.delta_from(run, 0.0), at(0.0)[0])
        while at(near)[0] * at(far)[0] > 0:
            near, far = far, 4 * far
        best = brentq(lambda c: at(c)[0], near, far, xtol=1e-7 * self.delta, rtol=1e-12)
        null, of_zero = float(at(best)[1]), float(at(0.0)[1])
        return self.changed(null=null if null > 1e-13 * of_zero else of_zero)

    def _at_constant(self, x: np.ndarray, m: float) -> np.ndarray:
        return np.array([(x - m).clip(-self.delta, self.delta).sum(), self.deviances(x, m).sum()])

    def delta_from(self, run: Run | Problem, model: CellModel | float, n_fitted: int = 0) -> float:
        """The ``delta`` for noise of the median size of a model's residuals.

        Cells of 0 are left out, as they are often padding. So are the least ``n_fitted`` residuals,
        as a model with so many numbers can pass through so many cells.
        """
        below = np.cumsum(run.reduce(TALLY, model, self._histogram))
        middle = (below[-1] + min(n_fitted, below[-1] / 2)) / 2
        place = int(below.searchsorted(middle))
        before = below[place - 1] if place else 0
        octaves = (place + (middle - before) / (below[place] - before)) / _BINS - _OCTAVES
        return float(_PER_MEDIAN * 4 * self.norm * 2**octaves)

    def _histogram(self, x: np.ndarray, m: Any) -> np.ndarray:
        places = _BINS * (np.log2(np.abs(x - m)[x != 0] / (4 * self.norm)) + _OCTAVES)
        places = np.fmin(np.fmax(places, 0), _BINS * _OCTAVES - 1)
        return np.bincount(places.astype(np.intp), minlength=_BINS * _OCTAVES)

    def excess_of(self, run: Run | Problem, model: CellModel) -> float:
        """How many times too large a model is: a median, which no outlier moves."""
        below = np.cumsum(run.reduce(TALLY, model, _ratios))
        return 2.0 ** (_OCTAVES - int(below.searchsorted(below[-1] / 2))) if below[-1] else 1.0

    def n_derived(self, rank: int) -> int:
        return rank * (rank + 1) // 2

    def derive(self, rows: np.ndarray, columns: Columns, sums: np.ndarray | None = None) -> None:
        for block, pairs in zip(columns.blocks, columns.derived, strict=False):
            fill_pairs(rows, np.array([block.start, block.stop]), rows[:, pairs])
        super().derive(rows, columns, sums)

    def add_cells(self, cells: np.ndarray, own: CellRows, derived: CellRows | None) -> Any:
        assert derived is not None
        means = own.means(self.norm)
        deviance, weights = weigh_residuals(cells, means, self.delta, self.far * self.delta)
        for sums, _, product in (*own.mttkrps(means), *derived.mttkrps(weights)):
            sums += product
        return deviance, 0.0

    def add_entries(self, run: Entries, own: CellRows, derived: CellRows | None) -> Any:
        assert derived is not None
        means = add_shares(run, own.factors, [None] * len(own.sums), self.norm)
        deviance, weights = weigh_residuals(run[2], means, self.delta, self.far * self.delta)
        own.add_mttkrps(run, means)
        derived.add_mttkrps(run, weights)
        return deviance, 0.0

    def system(self, sums: np.ndarray, gram: Gram, columns: Columns, model: int) -> RowSystem:
        block, pairs = columns.blocks[model], columns.derived[model]
        return RowSystem(gram, sums[:, block], 1 / self.norm, sums[:, pairs])


class Redescending(Huber):
    """For a search's sweeps. Huber's own loss pays a spare component so well for one large outlier
    that it would stay."""

    far = 4.0


def _ratios(x: np.ndarray, m: np.ndarray) -> np.ndarray:
    """The sum of ``|m|`` in each octave of ``|x / m|``, up to 1."""
    kept = (x != 0) & (m != 0)
    places = (np.frexp(x[kept] / m[kept])[1] + _OCTAVES).clip(0, _OCTAVES)
    return np.bincount(places, np.abs(m[kept]), _OCTAVES + 1)
