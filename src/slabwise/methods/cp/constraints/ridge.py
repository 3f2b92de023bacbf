"""The penalty ``l2``, on models of the data divided by its norm."""

import math

import numpy as np

from slabwise.methods.cp.constraints.base import Constraint, Layer
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.systems import System

_MOST = 1e30  # far beyond what leaves any component alive


def ridge_strength(l2: float, norm: float, ndim: int) -> float:
    """``l2``, once the data is divided by ``norm`` and each factor by an equal share of that."""
    if l2 == 0:
        return 0.0
    return math.exp(min(math.log(l2) + (2 / ndim - 2) * math.log(norm), math.log(_MOST)))


class Ridge(Layer):
    """``strength ‖column‖²`` for each column."""

    def __init__(self, inner: Constraint, strength: float) -> None:
        super().__init__(inner, strength)
        self.is_free = inner.is_free

    def update(self, system: System, rows: np.ndarray) -> np.ndarray:
        return self.inner.update(system, rows)

    def ridge(self, gram: np.ndarray, first: bool) -> np.ndarray:
        """The zero model is a local minimum, and a start that explains little would fall into it.

        So at first, components shrink only as they would if each had the data's norm.
        """
        return self.strength * (gram.diagonal() if first else np.ones(len(gram)))

    def penalty(self, factor: Factor) -> float:
        return float((self.strength * factor.gram.diagonal()).sum()) + self.inner.penalty(factor)

    def slope(self, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self.strength * rows + self.inner.slope(rows, sizes)
