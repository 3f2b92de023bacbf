"""Non-negative columns that rise to one peak, and then fall."""

import numpy as np

from slabwise.kernels.peaks import nearest_peak
from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.constraints.non_negative import NonNegative


class Unimodal(Constraint):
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
