"""Columns at right angles to each other, of any lengths."""

import numpy as np

from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.constraints.non_negative import NonNegative
from slabwise.methods.cp.systems import System

_STEPS = 5


class Orthogonal(Constraint):
    by_row, signed = False, True

    def project(self, rows: np.ndarray) -> np.ndarray:
        return _nearest(rows, np.linalg.norm(rows, axis=0), np.ones(rows.shape[1]))

    def start(self, columns: np.ndarray) -> np.ndarray:
        return self.project(columns)

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        """Procrustes steps. Within the set, what all rows share off the diagonal has no effect, and
        the rest of each row's matrix is bounded by one diagonal."""
        rank, lengths = rows.shape[1], np.sqrt(system.gram.matrix.diagonal())
        lengths = np.where(lengths > 0, lengths, np.inf)

        def column(r: int) -> np.ndarray:
            own = system.column(r)
            return own - own.mean(axis=0) * (np.arange(rank) != r)

        bounds = np.array([(np.abs(column(r)) @ (1 / lengths)).max() for r in range(rank)])
        bounds = np.where(np.isfinite(lengths), lengths, 0) * bounds
        for _ in range(_STEPS):
            products = np.stack([np.vecdot(rows, column(r)) for r in range(rank)], axis=1)
            targets, now = system.targets - products + rows * bounds, np.linalg.norm(rows, axis=0)
            fresh = np.linalg.norm(targets, axis=0) / np.where(bounds > 0, bounds, np.inf)
            rows = _nearest(targets, np.where(now > 0, now, fresh), bounds)
        return rows

    def presented(self, units: np.ndarray) -> np.ndarray:
        return units


def _nearest(targets: np.ndarray, lengths: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Lowers ``Σ bounds ‖a‖² - 2 a·target``: the best directions at ``lengths``, then lengths."""
    left, _, right = np.linalg.svd(targets * lengths, full_matrices=False)
    units = left @ right
    return units * ((units * targets).sum(axis=0) / np.where(bounds > 0, bounds, np.inf))


class Disjoint(Constraint):
    """Orthogonal and non-negative: each row belongs to one component, as in a clustering."""

    is_exclusive = True

    def project(self, rows: np.ndarray) -> np.ndarray:
        return _only(rows, rows)

    def start(self, columns: np.ndarray) -> np.ndarray:
        return self.project(np.abs(columns))

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        diagonal = np.stack([system.column(r)[:, r] for r in range(rows.shape[1])], axis=1)
        best = system.targets / np.where(diagonal > 0, diagonal, np.inf)
        return _only(best, best * np.abs(system.targets))

    def for_rows(self, fitted: np.ndarray | None = None) -> Constraint:
        return NonNegative() if fitted is None else self

    def presented(self, units: np.ndarray) -> np.ndarray:
        return units


def _only(rows: np.ndarray, gains: np.ndarray) -> np.ndarray:
    return np.maximum(rows, 0) * (np.arange(rows.shape[1]) == gains.argmax(axis=1)[:, None])
