"""Columns that keep the directions which the start gave them."""

from typing import Any

import numpy as np

from slabwise.methods.cp.constraints.base import Constraint, Free
from slabwise.methods.cp.systems import System


class Fixed(Constraint):
    """``for_new`` is what holds for rows that are projected into the mode."""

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
