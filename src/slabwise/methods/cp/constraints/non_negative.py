"""Factors with no entry below zero."""

import numpy as np

from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.systems import System

_PASSES = 10  # a fixed count, so that no cut of the data shows in the result


class NonNegative(Constraint):
    is_entrywise = True

    def project(self, rows: np.ndarray) -> np.ndarray:
        return np.maximum(rows, 0, out=rows)

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        """The same HALS, compiled."""
        rows = rows.astype(np.float64)
        system.descend(rows, _PASSES)
        return rows

    def start(self, columns: np.ndarray) -> np.ndarray:
        return np.abs(columns, out=columns)
