"""Where a fit starts: the user's factors, random ones, or singular vectors."""

import hashlib
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import check_dtype, check_random_state
from slabwise.errors import InputError
from slabwise.kernels.rows import padded
from slabwise.methods.cp.update import Factor, with_gram

_NAMED = ("random", "svd")


@dataclass(frozen=True)
class Start:
    """``init`` and ``random_state``, checked. ``matrices`` is set if the user gave them."""

    name: str
    rng: np.random.Generator
    seed: int | None
    matrices: list[np.ndarray] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """What a checkpoint must agree on."""
        if self.matrices is None:
            return {"init": self.name, "random_state": self.seed}
        digest = hashlib.sha256()
        for matrix in self.matrices:
            digest.update(np.ascontiguousarray(matrix, np.float64).data)
        return {"init": f"factors {digest.hexdigest()[:12]}"}


def check_start(init: Any, random_state: Any, shape: Sequence[int], rank: int) -> Start:
    rng = check_random_state(random_state)
    seed = int(random_state) if isinstance(random_state, numbers.Integral) else None
    if isinstance(init, str):
        if init not in _NAMED:
            raise InputError(
                f'init="{init:.60}" is unknown. Use "random", "svd", a model, or a list of factors.'
            )
        return Start(init, rng, seed)
    matrices = check_factors(_factors_of(init), shape, rank, "init")
    for mode, matrix in enumerate(matrices):
        if not matrix.any():
            raise InputError(f"init's factor {mode} is all zeros, which ALS cannot leave. Fill it.")
    return Start("given", rng, seed, matrices)


def _factors_of(init: Any) -> Any:
    """The matrices of a model of ours, TensorLy's or pyttb's, or of a (weights, factors) pair.

    Weights do not matter, as the first update replaces a whole factor.
    """
    for name in ("factors", "factor_matrices"):
        if hasattr(init, name):
            return getattr(init, name)
    pair = isinstance(init, list | tuple) and len(init) == 2 and isinstance(init[1], list | tuple)
    return init[1] if pair and all(getattr(item, "ndim", 0) == 2 for item in init[1]) else init


def check_factors(
    factors: Any, shape: Sequence[int], rank: int | None, name: str, unused: int | None = None
) -> list[np.ndarray]:
    """A finite (length, rank) matrix for each mode. The ``unused`` mode's comes back empty."""
    if not isinstance(factors, list | tuple) or len(factors) != len(shape):
        found = (
            f"has {len(factors)}" if isinstance(factors, list | tuple) else f"is {factors!r:.60}"
        )
        raise InputError(
            f"{name} must be a list of {len(shape)} matrices, one for each mode, but it {found}."
        )
    matrices = {}
    for mode, length in enumerate(shape):
        if mode != unused:
            matrices[mode] = _check_matrix(factors[mode], length, rank, f"{name}'s matrix {mode}")
            rank = matrices[mode].shape[1]
    return [matrices.get(mode, np.empty((0, rank or 0), np.float32)) for mode in range(len(shape))]


def _check_matrix(given: Any, length: int, rank: int | None, name: str) -> np.ndarray:
    try:
        matrix = np.asarray(given)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths. Make it a matrix.") from error
    if matrix.ndim != 2 or matrix.shape != (length, rank or matrix.shape[1] or None):
        raise InputError(
            f"{name} has the shape {matrix.shape}, but must have ({length}, {rank or 'rank'}): "
            "the mode's length, by the rank."
        )
    check_dtype(matrix.dtype, name)
    if not np.isfinite(matrix).all():
        raise InputError(f"{name} holds NaN or infinity. Replace those entries.")
    return matrix


def as_factor(matrix: np.ndarray, dtype: np.dtype) -> Factor:
    """A copy with columns of norm 1, which keeps the first products in range."""
    columns = padded(matrix, np.float64)
    peaks = np.maximum(columns.max(axis=0), -columns.min(axis=0))
    columns /= np.where(peaks > 0, peaks, 1)
    columns /= np.where(peaks > 0, np.sqrt(np.einsum("ir,ir->r", columns, columns)), 1)
    return with_gram(columns if dtype == columns.dtype else padded(columns, dtype))
