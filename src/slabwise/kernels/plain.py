"""Plain twins of the tuned kernels: Algorithms 1 to 3, as the paper writes them.

Nothing in the product calls these. They say what the tuned kernels compute, and the tests hold
the two together. ``slices[k]`` is the I × J slice ``X_k``, dense or SciPy sparse, and ``a``,
``b`` and ``c`` are the I × F, J × F and K × F factors.

Ravindran, Sidiropoulos, Smith and Karypis, "Memory-efficient parallel computation of tensor and
matrix products for big tensor decomposition", 2014.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np


def algorithm_1(slices: Sequence[Any], b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Mode 0's MTTKRP: ``Σ_k X_k B diag(C[k])``."""
    return np.sum([(x @ b) * c[k] for k, x in enumerate(slices)], axis=0)


def algorithm_2(slices: Sequence[Any], a: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Mode 1's MTTKRP: ``Σ_k X_kᵀ A diag(C[k])``."""
    return np.sum([(x.T @ a) * c[k] for k, x in enumerate(slices)], axis=0)


def algorithm_3(slices: Sequence[Any], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The slab mode's MTTKRP: row k holds the column sums of ``A * (X_k B)``."""
    return np.array([(a * (x @ b)).sum(axis=0) for x in slices])
