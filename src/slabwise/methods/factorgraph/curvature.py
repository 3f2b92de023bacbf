"""Solving with ``scale * X'X + l2 I``, which puts features of any size on one footing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg

_MOST_EXACT = 1024
_N_DIRECTIONS = 16
_RUN_CELLS = 1 << 19
_JITTER = 1e-12  # of the diagonal, for features that repeat each other when l2 is 0


def curvature_bytes(n_features: int) -> int:
    width = 6 * n_features if n_features <= _MOST_EXACT else 6 * _N_DIRECTIONS
    return 8 * n_features * width + 24 * _RUN_CELLS


class Curvature:
    """With many features, X'X is its strongest few directions and a diagonal above the rest."""

    def __init__(self, features: Any, l2: float) -> None:
        self._l2, self._exact = l2, features.shape[1] <= _MOST_EXACT
        self._factors: dict[float, Any] = {}
        self.squares = sum(np.asarray((run * run).sum(axis=0)) for run in _runs(features))
        self._norms = np.sqrt(np.where(self.squares > 0, self.squares, 1))[:, None]
        if self._exact:
            grams = (run.T @ run for run in _runs(features))
            self._gram = sum(
                each if isinstance(each, np.ndarray) else each.toarray() for each in grams
            )
            self._gram /= self._norms * self._norms.T
        else:
            self._rest, self._directions = _strongest(features, self._norms)

    def solve(self, scale: float, right: np.ndarray) -> np.ndarray:
        """``scale`` should take few values, as each is factorised."""
        if not len(right):
            return right
        if scale not in self._factors:
            kept = {1.0: self._factors[1.0]} if 1.0 in self._factors else {}
            self._factors = kept | {scale: self._factorise(scale)}
        diagonal, factor = self._factors[scale]
        right = right / self._norms
        if self._exact:
            return scipy.linalg.cho_solve(factor, right, check_finite=False) / self._norms
        inner = scipy.linalg.cho_solve(factor, self._directions.T @ (right / diagonal))
        return (right - self._directions @ inner) / (diagonal * self._norms)  # Woodbury's identity

    def _factorise(self, scale: float) -> tuple[np.ndarray, Any]:
        diagonal = self._l2 / self._norms**2 + _JITTER
        if self._exact:
            return diagonal, scipy.linalg.cho_factor(scale * self._gram + np.diag(diagonal[:, 0]))
        diagonal += scale * self._rest
        inner = np.eye(_N_DIRECTIONS) / scale + self._directions.T @ (self._directions / diagonal)
        return diagonal, scipy.linalg.cho_factor(inner)


def _runs(features: Any) -> Iterator[Any]:
    """The rows in float64, a few at a time."""
    step = max(_RUN_CELLS * features.shape[0] // max(features.size, 1), 1)
    for start in range(0, features.shape[0], step):
        yield features[start : start + step].astype(np.float64, copy=False)


def _strongest(features: Any, norms: np.ndarray) -> tuple[float, np.ndarray]:
    """For columns of norm 1, a number r and a matrix W such that X'X is about ``r I + W W'``."""
    basis = np.random.default_rng(0).standard_normal((len(norms), _N_DIRECTIONS))
    for _ in range(6):
        basis = np.linalg.qr(basis)[0]
        scaled, before = basis / norms, basis
        basis = sum(run.T @ (run @ scaled) for run in _runs(features)) / norms
    values, rotation = np.linalg.eigh(before.T @ basis)
    rest = max(values[0], 1)
    return rest, before @ rotation * np.sqrt((values - rest).clip(0))
