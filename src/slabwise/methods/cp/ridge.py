"""The penalty ``l2``, on models of the data divided by its norm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabwise.kernels.rows import aligned
from slabwise.methods.cp.update import Factor, column_lengths

_MOST = 1e30  # far beyond what leaves any component alive


def ridge_strength(l2: float, norm: float, ndim: int) -> float:
    """``l2``, once the data is divided by ``norm`` and each factor by an equal share of that."""
    if l2 == 0:
        return 0.0
    return math.exp(min(math.log(l2) + (2 / ndim - 2) * math.log(norm), math.log(_MOST)))


class Ridge(NamedTuple):
    """What a sweep adds to the diagonal of each Gram product.

    The zero model is a local minimum, and a start that explains little would fall into it. So
    in the ``first`` sweep, components shrink only as they would if each had the data's norm.
    """

    strength: float
    first: bool

    def diagonal(self, gram: np.ndarray) -> np.ndarray:
        return self.strength * (gram.diagonal() if self.first else np.ones(len(gram)))


def balanced(factors: Sequence[Factor], rank: int) -> tuple[list[Factor], float]:
    """The same model with each weight spread evenly, and its ``Σ ‖factor‖²``, now the least.

    ALS would take very many sweeps to get there by itself.
    """
    lengths = column_lengths(factors, rank)
    even = (lengths ** (1 / len(factors))).prod(axis=0)
    result = []
    for factor, length in zip(factors, lengths, strict=True):
        scale, matrix = (
            np.zeros(len(factor.gram)),
            aligned(factor.matrix.shape, factor.matrix.dtype),
        )
        np.divide(even, length, out=scale[:rank], where=length > 0)
        np.multiply(factor.matrix, scale, out=matrix, casting="same_kind")
        result.append(Factor(matrix, factor.gram * scale * scale[:, None]))
    return result, len(factors) * float(even @ even)
