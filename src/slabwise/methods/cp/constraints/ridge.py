"""The penalty ``l2``, on models of the data divided by its norm."""

import math

import numpy as np

from slabwise.methods.cp.constraints.base import Constraint
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.systems import System

_MOST = 1e30  # far beyond what leaves any component alive


def ridge_strength(l2: float, norm: float, ndim: int) -> float:
    """``l2``, once the data is divided by ``norm`` and each factor by an equal share of that."""
    if l2 == 0:
        return 0.0
    return math.exp(min(math.log(l2) + (2 / ndim - 2) * math.log(norm), math.log(_MOST)))


class Ridge(Constraint):
    """Another constraint, and ``strength ‖column‖²`` for each column."""

    def __init__(self, inner: Constraint, strength: float | np.ndarray) -> None:
        self.inner, self.strength = inner, strength
        self.by_row, self.signed, self.is_free = inner.by_row, inner.signed, inner.is_free

    def project(self, rows: np.ndarray) -> np.ndarray:
        return self.inner.project(rows)

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        return self.inner.update(system, rows)

    def start(self, columns: np.ndarray) -> np.ndarray:
        return self.inner.start(columns)

    def ridge(self, gram: np.ndarray, first: bool) -> np.ndarray:
        """The zero model is a local minimum, and a start that explains little would fall into it.

        So at first, components shrink only as they would if each had the data's norm.
        """
        return self.strength * (gram.diagonal() if first else np.ones(len(gram)))

    def penalty(self, factor: Factor) -> float:
        return float((self.strength * factor.gram.diagonal()).sum()) + self.inner.penalty(factor)

    def slope(self, rows: np.ndarray) -> np.ndarray:
        return self.strength * rows + self.inner.slope(rows)
