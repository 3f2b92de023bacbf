"""Rows of fractions: they are non-negative, and sum to 1."""

import itertools

import numpy as np

from slabwise.engine.blocks import BlockMatrix
from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.constraints.non_negative import NonNegative
from slabwise.methods.cp.systems import System

_LEAST_SCALE = 1e-6  # of what an even share of each row would give a column


class Simplex(Constraint):
    """``rows * scales`` are the fractions. Unless given, the scales are found from the columns."""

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
