"""Poisson counts of mean ``m``, and 0/1 cells that say whether such a count is above 0.

Both are fitted by EM. A read shares each count among the components, so zeros add nothing to it.
What they add to the loss is ``2 m``, whose sum is a product of the factors' column sums.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from slabwise.engine.runs import Run
from slabwise.errors import InputError
from slabwise.kernels.gaps import split_gaps
from slabwise.kernels.losses import add_shares, weigh_counts
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.losses.cells import FAULTS, TALLY
from slabwise.methods.cp.losses.majorised import CellRows, Entries, Majorised
from slabwise.methods.cp.objective import Columns
from slabwise.methods.cp.systems import CountSystem, Gram

_TINY = float(np.finfo(float).tiny)
_CONSTANT = 1e-13  # of the data's sum: a deviance under this is rounding


class Counts(Majorised):
    """With gaps, a copy of the model's columns gathers what each row is exposed to."""

    binary = stores_all = is_saturated = False
    allowed: str

    @abstractmethod
    def refuses(self, x: np.ndarray, m: Any = None) -> np.ndarray:
        """Which cells no model can give."""

    @abstractmethod
    def expected(self, m: Any) -> Any:
        """A cell's mean."""

    @abstractmethod
    def constant(self, mean: float) -> float:
        """The ``m`` that has this mean."""

    def against(self, run: Run) -> Self:
        n_seen, total, n_refused = run.reduce(TALLY, 0.0, self._census)
        if n_refused:
            self.check(run)
        n_cells = n_seen if self.gaps else math.prod(run.layout.source.shape)
        if self.binary and total == n_cells:
            return self.changed(null=float(total), is_saturated=True)
        best = self.constant(float(total / n_cells))
        null = float(run.reduce(TALLY, best, self.deviance) + 2 * best * (n_cells - n_seen))
        null = null if null > _CONSTANT * total else float(total)
        return self.changed(null=null, stores_all=n_seen == n_cells)

    def check(self, run: Run) -> None:
        for cell, value in run.reduce(FAULTS, 0.0, self.refuses, run.layout.source.modes):
            raise InputError(f'Cell {cell} is {value:g}, but loss="{self.name}" {self.allowed}')

    def _census(self, x: np.ndarray, _: Any) -> np.ndarray:
        return np.array([len(x), x.sum(), np.count_nonzero(self.refuses(x))])

    def deviance(self, x: np.ndarray, m: Any) -> float:
        return self.deviances(x, m).sum()

    def n_derived(self, rank: int) -> int:
        return rank * self.gaps

    def derive(self, rows: np.ndarray, columns: Columns, sums: np.ndarray | None = None) -> None:
        for block, copy in zip(columns.blocks, columns.derived, strict=False):
            rows[:, copy] = rows[:, block]
        super().derive(rows, columns, sums)

    def add_cells(self, cells: np.ndarray, own: CellRows, derived: CellRows | None) -> Any:
        means = own.means(self.norm)
        if derived is not None:
            cells, observed = split_gaps(cells)
            means *= observed
            for sums, _, product in derived.mttkrps(observed):
                sums += product
        measure = weigh_counts(cells, means, self.norm, binary=self.binary)
        for sums, rows, product in own.mttkrps(means):
            sums += rows * product
        return measure

    def add_entries(self, run: Entries, own: CellRows, derived: CellRows | None) -> Any:
        means = add_shares(run, own.factors, own.sums, self.norm, binary=self.binary)
        if derived is not None:
            derived.add_mttkrps(run, np.ones(len(means)))
        return weigh_counts(run[2], means, self.norm, binary=self.binary)

    def exposure(self, factors: Sequence[Factor], axis: int | None) -> np.ndarray | None:
        others = (_column_sums(f.matrix) for n, f in enumerate(factors) if n != axis)
        return None if self.gaps else functools.reduce(np.multiply, others)

    def system(self, sums: np.ndarray, gram: Gram, columns: Columns, model: int) -> CountSystem:
        exposure = sums[:, columns.derived[model]] if self.gaps else gram.exposure
        return CountSystem(gram, sums[:, columns.blocks[model]], 1 / self.norm, exposure)

    def measured(
        self, factors: Sequence[Factor], measure: np.ndarray, columns: Columns
    ) -> np.ndarray:
        stored = super().measured(factors, measure, columns)
        if self.stores_all or (totals := self.exposure(factors, None)) is None:
            return stored
        everywhere = np.array([self.norm * totals[block].sum() for block in columns.blocks])
        return stored + 2 * np.maximum(everywhere - measure[:, 1], 0)


def _column_sums(matrix: Any) -> np.ndarray:
    """Blocks know theirs. NumPy's own sum down so few columns is ten times as slow as a product."""
    return np.ones(len(matrix)) @ matrix if isinstance(matrix, np.ndarray) else matrix.sum(axis=0)


class Poisson(Counts):
    name = "poisson"
    allowed = 'needs counts of 0 or more. Mend the cell, or use loss="gaussian" or "huber".'

    def refuses(self, x: np.ndarray, m: Any = None) -> np.ndarray:
        return x < 0

    def expected(self, m: Any) -> Any:
        return m

    def constant(self, mean: float) -> float:
        return mean

    def deviances(self, x: np.ndarray, m: Any) -> np.ndarray:
        """``2 (x log(x / m) - x + m)``."""
        terms = np.fmax(x / m, _TINY)
        np.log(terms, out=terms)
        terms *= x
        terms += m - x
        return 2 * terms


class Bernoulli(Counts):
    name, binary = "bernoulli", True
    allowed = 'needs cells of 0 or 1. Mend the cell, or use loss="poisson" for counts.'

    def refuses(self, x: np.ndarray, m: Any = None) -> np.ndarray:
        return (x != 0) & (x != 1)

    def expected(self, m: Any) -> Any:
        return -np.expm1(-m)

    def constant(self, mean: float) -> float:
        return -math.log1p(-mean)

    def deviances(self, x: np.ndarray, m: Any) -> np.ndarray:
        """``-2 log P(x)``, where ``P(1) = 1 - exp(-m)``."""
        return 2 * np.where(x > 0, -np.log(self.expected(m)), m)
