"""Where a fit starts: the user's factors, random ones, or singular vectors."""

import hashlib
import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.checks import check_dtype, check_random_state
from slabwise.errors import InputError
from slabwise.kernels.rows import padded
from slabwise.methods.cp.update import Factor, with_gram

_NAMED = ("random", "svd", "sketch")
_LEAST_SHARE = 1e-30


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
                f'init="{init:.60}" is unknown. Use "random", "svd", "sketch", a model, or a '
                "list of factors."
            )
        return Start(init, rng, seed)
    matrices = check_factors(split_model(init)[1], shape, rank, "init")
    for mode, matrix in enumerate(matrices):
        if not matrix.any():
            raise InputError(f"init's factor {mode} is all zeros, which ALS cannot leave. Fill it.")
    return Start("given", rng, seed, _weighted(matrices, init))


def _weighted(matrices: list[np.ndarray], init: Any) -> list[np.ndarray]:
    """With a model's relative weights multiplied in. Only a non-negative update looks at them."""
    weights = split_model(init)[0]
    if np.shape(weights) != matrices[0].shape[1:] or not np.isfinite(weights).all():
        return matrices
    shares = np.abs(weights) / (np.abs(weights).max() or 1)
    return [matrices[0] * np.maximum(shares, _LEAST_SHARE), *matrices[1:]]


def split_model(model: Any) -> tuple[Any, Any]:
    """The weights, if any, and the matrices of a model, unchecked.

    It may be ours, TensorLy's or pyttb's, a (weights, factors) pair, or just a list of matrices.
    """
    for name in ("factors", "factor_matrices"):
        if hasattr(model, name):
            return getattr(model, "weights", None), getattr(model, name)
    pair = (
        isinstance(model, list | tuple) and len(model) == 2 and isinstance(model[1], list | tuple)
    )
    if pair and all(map(_is_matrix, model[1])):
        return model[0], model[1]
    return None, model


def _is_matrix(item: Any) -> bool:
    nested = isinstance(item, list | tuple) and all(isinstance(row, list | tuple) for row in item)
    return nested or getattr(item, "ndim", 0) == 2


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
    columns = unit_columns(matrix)[0]
    return with_gram(columns if dtype == columns.dtype else padded(columns, dtype))


def unit_columns(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A padded copy with columns of norm 1, and the logarithms of the norms that they had."""
    columns = padded(matrix, np.float64)
    peaks = np.maximum(columns.max(axis=0), -columns.min(axis=0))
    columns /= np.where(peaks > 0, peaks, 1)
    lengths = np.where(peaks > 0, np.sqrt(np.einsum("ir,ir->r", columns, columns)), 1)
    columns /= lengths
    return columns, np.log(np.where(peaks > 0, peaks, _LEAST_SHARE)) + np.log(lengths)


def first_factors(
    matrices: Sequence[np.ndarray], bounded: Sequence[bool], dtype: np.dtype
) -> list[Factor]:
    """A start from a matrix for each axis, made non-negative along the ``bounded`` ones.

    The slab mode's factor holds the components' relative sizes, and the others unit columns.
    """
    units, logs = zip(*map(unit_columns, matrices), strict=True)
    sizes, rank = np.sum(logs, axis=0), matrices[0].shape[1]
    units[0][:, :rank] *= np.exp(sizes[:rank] - sizes[:rank].max())
    for columns in itertools.compress(units, bounded):
        np.abs(columns, out=columns)
    return [with_gram(u if dtype == u.dtype else padded(u, dtype)) for u in units]


def redrawn(factors: list[Factor], dead: Any, bounded: Sequence[bool], seed: int) -> list[Factor]:
    """With fresh directions for the components ``dead``, which are zero until the next update."""
    if not len(dead):
        return factors
    rng, result = np.random.default_rng(seed), []
    for axis, factor in enumerate(factors):
        matrix = padded(factor.matrix, factor.matrix.dtype)
        draws = rng.standard_normal((len(matrix), len(dead))) / np.sqrt(len(matrix))
        matrix[:, dead] = 0 if axis == 0 else np.abs(draws) if bounded[axis] else draws
        result.append(with_gram(matrix))
    return result
