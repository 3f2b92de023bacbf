"""The Tucker model of a small tensor in memory."""

from collections.abc import Sequence

import numpy as np

from slabwise.kernels.chains import along, chain, unfolded

EXTRA_COLUMNS = 10  # of a basis, beyond the rank that is wanted of it
_MOST_SWEEPS = 30
_SETTLED = 1e-9  # the gain of a sweep, as a share of the core's norm


def leading_vectors(matrix: np.ndarray, count: int) -> np.ndarray:
    """Left singular vectors of a short, wide matrix. Beyond its rank, any orthonormal ones."""
    return np.linalg.eigh(matrix @ matrix.T)[1][:, ::-1][:, :count]


def peak_signs(factor: np.ndarray) -> np.ndarray:
    """The sign of each column's largest entry in size."""
    return np.where(factor.max(axis=0) >= -factor.min(axis=0), 1.0, -1.0)


def hosvd(x: np.ndarray, ranks: Sequence[int]) -> list[np.ndarray]:
    """Orthonormal factors, each from ``x`` as those before it have truncated it."""
    factors = []
    for axis, rank in enumerate(ranks):
        factors.append(leading_vectors(unfolded(x, axis), rank))
        x = along(x, factors[-1], axis)
    return factors


def hooi(x: np.ndarray, start: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The core and the factors that orthogonal iteration reaches from the factors ``start``."""
    factors, before = list(start), 0.0
    for _ in range(_MOST_SWEEPS):
        for axis in range(x.ndim):
            others = chain(x, {n: factor for n, factor in enumerate(factors) if n != axis})
            factors[axis] = leading_vectors(unfolded(others, axis), factors[axis].shape[1])
        core = along(others, factors[-1], x.ndim - 1)
        if (norm := float(np.linalg.norm(core))) <= before * (1 + _SETTLED):
            break
        before = norm
    return core, factors
