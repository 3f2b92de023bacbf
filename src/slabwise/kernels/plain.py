"""Plain twins of the tuned kernels: Algorithms 1 to 3 and implicit ALS, as papers write them.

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


def implicit_system(
    fixed: np.ndarray, rated: np.ndarray, values: np.ndarray, alpha: float, l2: float
) -> tuple[np.ndarray, np.ndarray]:
    """One row's ``A`` and ``b`` in implicit-feedback ALS (Hu, Koren and Volinsky, 2008)."""
    y, confidence = fixed[rated], 1 + alpha * values
    a = fixed.T @ fixed + (y.T * (confidence - 1)) @ y + l2 * len(rated) * np.eye(fixed.shape[1])
    return a, (confidence * (values > 0)) @ y


def conjugate_gradient(a: np.ndarray, b: np.ndarray, x: np.ndarray, n_steps: int) -> np.ndarray:
    """Steps from ``x`` towards the solution of ``A x = b``."""
    residual = direction = b - a @ x
    for _ in range(n_steps):
        size = residual @ residual
        length = size / (direction @ a @ direction)
        x, residual = x + length * direction, residual - length * (a @ direction)
        direction = residual + (residual @ residual) / size * direction
    return x
