"""``Constraint``, the absence of one, and one that adds to another."""

from collections.abc import Callable
from typing import Any

import numpy as np

from slabwise.engine.blocks import by_blocks, is_cut
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.systems import System
from slabwise.store.matrices import squared_lengths


class Constraint:
    """A set that a factor must lie in. A new one needs only ``project``.

    The loop and the model rescale columns at will, so the set must not depend on their lengths.
    """

    by_row = True
    """Whether it can take a block of rows at a time. If not, it is handed whole columns."""
    signed = False
    """Whether a column may change sign. If not, it may also be driven to zero, and be redrawn."""
    is_free = False
    """Whether it allows every matrix, and adds no penalty but a ridge."""
    is_entrywise = False
    """Whether it bounds or charges each entry by itself."""
    is_fixed = False
    """Whether the columns must keep the directions that they have."""
    is_exclusive = False
    """Whether a row belongs to one component, so that a new one must take rows from another."""
    unfitted = 1e-6
    """A component with less weight was just drawn, and has yet to find its size."""

    def project(self, rows: np.ndarray) -> np.ndarray:
        """The nearest matrix in the set. It may overwrite ``rows``."""
        raise NotImplementedError

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        """New rows that do no worse in ``system`` than ``rows``, which must stay as they are.

        This is HALS: each column in turn moves to its best value.
        """
        rows = rows.astype(np.float64)
        for r in list(range(rows.shape[1])) * system.n_passes:
            gram = system.column(r)
            slope = system.targets[:, r] - np.vecdot(rows, gram)
            rows[:, r] = self.best_column(rows[:, r], slope, gram[:, r], system.gram.sizes[r])
        return rows

    def best_column(
        self, old: np.ndarray, slope: np.ndarray, curvature: np.ndarray, size: float
    ) -> np.ndarray:
        """Lower ``Σ curvature (new - old)² - 2 slope (new - old)``, and the ``charges``.

        ``size`` is the product of this component's lengths in the other modes.
        """
        curvature = curvature if self.by_row else curvature.max()
        return self.project((old + slope / np.where(curvature > 0, curvature, np.inf))[:, None]).T[
            0
        ]

    def start(self, columns: np.ndarray) -> np.ndarray:
        """Columns in the set, from a start whose signs mean nothing. It may overwrite them."""
        kept, flipped = self.project(columns.copy()), self.project(-columns)
        return np.where(np.square(kept).sum(0) >= np.square(flipped).sum(0), kept, flipped)

    def beyond(
        self, now: np.ndarray, earlier: np.ndarray, share: Any, out: np.ndarray
    ) -> np.ndarray:
        """Rows in the set, moved on by that share of their last move. It may use ``out``."""
        np.subtract(now, earlier, out=out)
        out *= share
        out += now
        return self.project(out)

    def for_rows(self, fitted: np.ndarray | None = None) -> "Constraint":
        """What it says of a row by itself, such as a new one beside those that were ``fitted``."""
        return self if self.by_row else Free()

    def presented(self, units: np.ndarray) -> np.ndarray:
        """The model's factor, from columns of length 1 or 0. It may overwrite them."""
        units[np.abs(units[:, 0]).argmax(), ~units.any(axis=0)] = 1  # weight 0, yet a unit column
        return units

    def ridge(self, gram: np.ndarray, first: bool) -> np.ndarray | None:
        """What it adds to the diagonal of a Gram product, in the ``first`` sweep or later."""
        return None

    def penalty(self, factor: Factor) -> float:
        """What that adds to the loss."""
        return 0.0

    def charges(self, columns: np.ndarray) -> np.ndarray | None:
        """Rows ``a`` and ``b``: each component adds ``a size + b size²`` to the loss.

        So the penalty is on the columns as they would be if they held the weights.
        """
        return None

    def slope(self, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray | float:
        """Half the gradient of ``penalty`` and ``charges``."""
        return 0.0


class Free(Constraint):
    """Plain ALS."""

    signed = is_free = is_entrywise = True

    def project(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def start(self, columns: np.ndarray) -> np.ndarray:
        return columns

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        return system.solved()


class Layer(Constraint):
    """Adds something of this ``strength`` to an ``inner`` constraint, and leaves the rest to it."""

    def __init__(self, inner: Constraint, strength: float) -> None:
        self.inner, self.strength = inner, strength
        self.by_row, self.signed = self.by_row and inner.by_row, inner.signed
        self.is_fixed, self.is_entrywise = inner.is_fixed, self.by_row and inner.is_entrywise
        self.is_exclusive, self.unfitted = inner.is_exclusive, min(self.unfitted, inner.unfitted)

    def project(self, rows: np.ndarray) -> np.ndarray:
        return self.inner.project(rows)

    def start(self, columns: np.ndarray) -> np.ndarray:
        return self.inner.start(columns)

    def beyond(
        self, now: np.ndarray, earlier: np.ndarray, share: Any, out: np.ndarray
    ) -> np.ndarray:
        return self.inner.beyond(now, earlier, share, out)

    def for_rows(self, fitted: np.ndarray | None = None) -> Constraint:
        return type(self)(self.inner.for_rows(fitted), self.strength)

    def presented(self, units: np.ndarray) -> np.ndarray:
        return self.inner.presented(units)

    def charges(self, columns: np.ndarray) -> np.ndarray | None:
        return self.inner.charges(columns)

    def slope(self, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray | float:
        return self.inner.slope(rows, sizes)


def presented(
    units: np.ndarray, lengths: np.ndarray, constraint: Constraint
) -> tuple[np.ndarray, np.ndarray]:
    """A model's factor, and its share of the weights, from columns that had these ``lengths``."""
    matrix, before = units, squared_lengths(units)
    if not is_cut(units):
        matrix = by_blocks(constraint.presented, units)
    elif not constraint.by_row:
        matrix = by_blocks(constraint.for_rows(units).presented, units)
    elif not before.all():
        matrix = by_blocks(_filled, units, range(len(units)), constraint, before == 0)
    after = squared_lengths(matrix)
    return matrix, lengths * np.sqrt(before / np.where(after > 0, after, 1))


def _filled(rows: np.ndarray, places: range, constraint: Constraint, dead: Any) -> np.ndarray:
    if places.start == 0:
        rows[:, dead] = constraint.presented(rows.copy())[:, dead]
    return rows


def obeying(
    constraint: Constraint, step: Callable[..., np.ndarray], matrix: Any, *args: Any
) -> Any:
    """``step(rows, constraint, *args)``, which gives rows in the set, for an array or for blocks.

    Where the set depends on all the blocks, they first obey what it says of a row by itself.
    """
    if constraint.by_row or not is_cut(matrix):
        return by_blocks(step, matrix, constraint, *args)
    loose = by_blocks(step, matrix, constraint.for_rows(), *args)
    live = np.flatnonzero(squared_lengths(loose))
    return by_blocks(_projected, loose, constraint.for_rows(loose[:, live]), live)


def started(constraint: Constraint, matrix: Any, rank: int | None = None) -> Any:
    """``constraint.start`` of the first ``rank`` columns. It overwrites an array."""
    return matrix if constraint.is_free else obeying(constraint, _started, matrix, rank)


def projected(constraint: Constraint, matrix: Any) -> Any:
    """``constraint.project``. It overwrites an array."""
    return matrix if constraint.is_free else obeying(constraint, _projected, matrix, slice(None))


def _started(rows: np.ndarray, constraint: Constraint, rank: int | None) -> np.ndarray:
    rows[:, :rank] = constraint.start(rows[:, :rank])
    return rows


def _projected(rows: np.ndarray, constraint: Constraint, columns: Any) -> np.ndarray:
    rows[:, columns] = constraint.project(rows[:, columns])
    return rows
