"""The sets that a factor may be kept in."""

import itertools
from typing import Any

import numpy as np

from slabwise.engine.blocks import BlockMatrix
from slabwise.kernels.peaks import nearest_peak
from slabwise.methods.cp.constraints.base import Constraint, Free
from slabwise.methods.cp.systems import System

_HALS_PASSES = 10  # a fixed count, so that no cut of the data shows in the result
_PROCRUSTES_STEPS = 5
_LEAST_SCALE = 1e-6  # of what an even share of each row would give a column


class NonNegative(Constraint):
    """No entry is below zero."""

    is_entrywise = True

    def project(self, rows: np.ndarray) -> np.ndarray:
        return np.maximum(rows, 0, out=rows)

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        """The same HALS, compiled."""
        rows = rows.astype(np.float64)
        system.descend(rows, _HALS_PASSES)
        return rows

    def start(self, columns: np.ndarray) -> np.ndarray:
        return np.abs(columns, out=columns)


class Fixed(Constraint):
    """Columns that keep the directions which the start gave them.

    ``for_new`` is what holds for rows that are projected into the mode.
    """

    is_fixed = True

    def __init__(self, for_new: Constraint | None = None) -> None:
        self._for_new = for_new or Free()

    def project(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def start(self, columns: np.ndarray) -> np.ndarray:
        return columns

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        return rows

    def beyond(
        self, now: np.ndarray, earlier: np.ndarray, share: Any, out: np.ndarray
    ) -> np.ndarray:
        return now

    def for_rows(self, fitted: np.ndarray | None = None) -> Constraint:
        return self._for_new


class Unimodal(Constraint):
    """Non-negative columns that rise to one peak, and then fall."""

    by_row = False

    def project(self, rows: np.ndarray) -> np.ndarray:
        for column in rows.T:
            column[:] = nearest_peak(column, np.ones(len(rows)))
        return rows

    def best_column(
        self, old: np.ndarray, slope: np.ndarray, curvature: np.ndarray, size: float
    ) -> np.ndarray:
        if not curvature.any():
            return np.zeros(len(old))
        # A row with no observed cell follows its neighbours.
        weights = np.where(curvature > 0, curvature, 1e-6 * curvature[curvature > 0].min())
        return nearest_peak(old + slope / weights, np.broadcast_to(weights, old.shape))

    def for_rows(self, fitted: np.ndarray | None = None) -> Constraint:
        return NonNegative()


class Orthogonal(Constraint):
    """Columns at right angles to each other, of any lengths."""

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
        for _ in range(_PROCRUSTES_STEPS):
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


class Simplex(Constraint):
    """Rows of fractions: they are non-negative, and sum to 1.

    ``rows * scales`` are the fractions. Unless given, the scales are found from the columns.
    """

    def __init__(self, scales: np.ndarray | None = None) -> None:
        self._scales, self.by_row = scales, scales is not None

    def project(self, rows: np.ndarray) -> np.ndarray:
        np.maximum(rows, 0, out=rows)
        if (live := rows.any(axis=0) | self.by_row).any():
            scales = self._scales_of(rows)[live]
            rows[:, live] = _fractions(rows[:, live] * scales) / scales
        return rows

    def start(self, columns: np.ndarray) -> np.ndarray:
        return self.project(np.abs(columns))

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        """For each pair of components in turn, each row's best shift from one to the other."""
        scales = self._scales_of(rows)
        shares, targets = _fractions(rows * scales), system.targets / scales
        for up, down in list(itertools.combinations(range(len(scales)), 2)) * system.n_passes:
            change = (system.column(up) / scales[up] - system.column(down) / scales[down]) / scales
            slope = targets[:, up] - targets[:, down] - np.vecdot(shares, change)
            curvature = change[:, up] - change[:, down]
            best = slope / np.where(curvature > 0, curvature, np.inf)
            shift = best.clip(-shares[:, up], shares[:, down])
            shares[:, up] += shift
            shares[:, down] -= shift
        return shares / scales

    def for_rows(self, fitted: np.ndarray | None = None) -> Constraint:
        return NonNegative() if fitted is None else Simplex(self._scales_of(fitted))

    def presented(self, units: np.ndarray) -> np.ndarray:
        units *= self._scales_of(units)
        return units / np.maximum(units.sum(axis=1, keepdims=True), 1e-200)

    def _scales_of(self, rows: np.ndarray) -> np.ndarray:
        """Those that bring the rows' sums nearest to 1, and of these the most even."""
        if self._scales is not None:
            return self._scales
        if isinstance(rows, BlockMatrix):
            return _scales_of_blocks(rows)
        totals, used = rows.sum(axis=0), rows[rows.any(axis=1)]
        even = max(len(used), 1) / len(totals) / np.where(totals > 0, totals, totals.max() or 1)
        if not len(used):
            return even
        used *= even
        scales = 1 + np.linalg.lstsq(used, 1 - used.sum(axis=1))[0]
        if scales.min() < _LEAST_SCALE:
            from scipy.optimize import linprog

            # With fewer rows than columns many are exact: take that whose least is greatest.
            costs, sums = [0] * len(even) + [-1], np.column_stack([used, used.sum(axis=1)])
            is_short = len(used) < len(even)
            found = linprog(costs, A_eq=sums, b_eq=np.ones(len(used))).x if is_short else None
            scales = scales if found is None else found[:-1] + found[-1]
        return even * np.where(scales < _LEAST_SCALE, 0.01, scales)


def _scales_of_blocks(rows: BlockMatrix) -> np.ndarray:
    """The same, by the normal equations."""
    totals = rows.sum(axis=0)
    even = len(rows) / len(totals) / np.where(totals > 0, totals, totals.max() or 1)
    gram = rows.gram * even * even[:, None]
    scales = 1 + np.linalg.lstsq(gram, totals * even - gram.sum(axis=1))[0]
    return even * np.where(scales < _LEAST_SCALE, 0.01, scales)


def _fractions(rows: np.ndarray) -> np.ndarray:
    """The nearest point of the simplex to each row."""
    excess = np.sort(rows, axis=1)[:, ::-1].cumsum(axis=1) - 1
    return np.maximum(rows - (excess / np.arange(1, rows.shape[1] + 1)).max(axis=1)[:, None], 0)
