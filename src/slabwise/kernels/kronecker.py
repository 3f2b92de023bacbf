"""Non-negative least squares whose Hessian is a Kronecker product, by coordinate descent."""

import functools
from typing import Any

import numpy as np

from slabwise.kernels.jit import array, compile_kernel


def descend_kronecker(
    left: np.ndarray | None, right: np.ndarray, target: np.ndarray, start: np.ndarray, sweeps: int
) -> np.ndarray:
    """Sweeps towards the ``X ≥ 0`` that minimises ``⟨X, left X right⟩ / 2 - ⟨target, X⟩``.

    With None for ``left``, the identity, these are sweeps of HALS.
    """
    x = np.array(start, np.float64, order="C")
    sides = (np.empty((0, 0)) if left is None else left, right, target)
    _kernel()(*map(np.ascontiguousarray, sides), x, sweeps)
    return x


@functools.cache
def _kernel() -> Any:
    def coordinates(left: Any, right: Any, target: Any, x: Any, sweeps: int) -> None:
        height, width = x.shape
        mixed, slope = np.empty(width), np.empty(width)
        for _ in range(sweeps):
            for i in range(height):
                own = left[i, i] if len(left) else 1.0
                for j in range(width):
                    mixed[j], slope[j] = 0.0 if len(left) else x[i, j], -target[i, j]
                for k in range(len(left)):
                    for j in range(width):
                        mixed[j] += left[i, k] * x[k, j]
                for k in range(width):
                    for j in range(width):
                        slope[j] += mixed[k] * right[k, j]
                for k in range(width):
                    if own * right[k, k] > 0:
                        change = max(-slope[k] / (own * right[k, k]), -x[i, k])
                        x[i, k] += change
                        for j in range(width):
                            slope[j] += change * own * right[k, j]

    matrix, out = array(np.float64, 2), array(np.float64, 2, writable=True)
    return compile_kernel(coordinates, (matrix, matrix, matrix, out, array(np.int64, 1).dtype))
