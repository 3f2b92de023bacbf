"""The penalties ``l2``, ``l1`` and ``smooth``, and what one mode's means for the other modes.

The last two are on the factor as it would be if it held the weights, so no scaling can evade them.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from slabwise.engine.blocks import column_sizes
from slabwise.methods.cp.constraints.base import Constraint, Layer
from slabwise.methods.cp.factors import Factor, gram_product
from slabwise.methods.cp.systems import System

_ADMM_STEPS = 4
_MOST_RIDGE = 1e30  # far beyond what leaves any component alive


def ridge_strength(l2: float, norm: float, ndim: int) -> float:
    """``l2``, once the data is divided by ``norm`` and each factor by an equal share of that."""
    if l2 == 0:
        return 0.0
    return math.exp(min(math.log(l2) + (2 / ndim - 2) * math.log(norm), math.log(_MOST_RIDGE)))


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


class L1(Layer):
    """``strength ‖column‖₁``. The inner constraint is free, or non-negative."""

    def best_column(
        self, old: np.ndarray, slope: np.ndarray, curvature: np.ndarray, size: float
    ) -> np.ndarray:
        threshold = self.strength * size / 2
        if not self.signed:
            return self.inner.best_column(old, slope - threshold, curvature, size)
        pull = slope + curvature * old
        return (pull - pull.clip(-threshold, threshold)) / np.where(
            curvature > 0, curvature, np.inf
        )

    def charges(self, columns: np.ndarray) -> np.ndarray:
        return np.outer([self.strength, 0], column_sizes(columns))

    def slope(self, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self.strength * sizes / 2 * np.sign(rows)


class Smooth(Layer):
    """``strength ‖D column‖²``, where ``D`` takes second differences: Whittaker's smoother."""

    by_row = False

    def best_column(
        self, old: np.ndarray, slope: np.ndarray, curvature: np.ndarray, size: float
    ) -> np.ndarray:
        """A banded solve. Within another constraint, a few steps of ADMM, if they gain."""
        from scipy.linalg.lapack import dpbtrf, dpbtrs

        stiffness = self.strength * size**2
        if not (stiffness and curvature.any()):
            return self.inner.best_column(old, slope, curvature, size)
        curvature = np.broadcast_to(curvature, old.shape)
        typical = curvature[curvature > 0].min()
        bands = stiffness * _bands(len(old))
        tie = np.full(len(old), 1e-12 * typical + 1e-14 * stiffness)
        tie += 0 if self.inner.is_free else np.sqrt(curvature * (curvature + stiffness)) + typical
        bands[0] += curvature + tie
        root, downhill = dpbtrf(bands, lower=1)[0], slope - stiffness * _bent(old)
        if self.inner.is_free:
            return old + dpbtrs(root, downhill, lower=1)[0]
        plain = self.inner.best_column(old, downhill, curvature + 16 * stiffness, size)
        new, dual = old, downhill / tie
        for _ in range(_ADMM_STEPS):
            wanted = old + dpbtrs(root, downhill + tie * (new - old - dual), lower=1)[0] + dual
            new = self.inner.best_column(new, tie * (wanted - new), tie, size)
            dual = wanted - new
        trials = np.stack([new, plain], axis=1)
        moves = trials - old[:, None]
        costs = curvature @ moves**2 - 2 * slope @ moves + [size, size**2] @ self.charges(trials)
        return trials[:, costs.argmin()]

    def for_rows(self, fitted: np.ndarray | None = None) -> Constraint:
        return self.inner.for_rows(fitted)

    def charges(self, columns: np.ndarray) -> np.ndarray:
        own = np.outer([0, self.strength], np.square(np.diff(columns, 2, axis=0)).sum(axis=0))
        return own if (inner := self.inner.charges(columns)) is None else own + inner

    def slope(self, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self.strength * sizes**2 * _bent(rows) + self.inner.slope(rows, sizes)


def _bent(columns: np.ndarray) -> np.ndarray:
    """``Dᵀ D columns``."""
    padded = np.zeros((len(columns) + 2, *columns.shape[1:]))
    padded[2:-2] = columns[2:] - 2 * columns[1:-1] + columns[:-2]
    return padded[2:] - 2 * padded[1:-1] + padded[:-2]


def _bands(length: int) -> np.ndarray:
    """``Dᵀ D``, as LAPACK holds a lower band."""
    bands, count = np.zeros((3, length + 2)), max(length - 2, 0)
    for first, entries in enumerate([(1, -2, 1), (4, -2, 0), (1, 0, 0)]):
        bands[:, first : first + count] += np.array(entries)[:, None]
    return bands[:, :length]


def penalty_of(factors: Sequence[Factor], constraints: Sequence[Constraint]) -> float:
    """All that the constraints add to one model's loss."""
    total = sum(c.penalty(factor) for c, factor in zip(constraints, factors, strict=True))
    if (rates := _rates(factors, constraints)) is not None:
        weights = _weights(factors)
        total += float(rates[0] @ weights + rates[1] @ weights**2)
    return total


def coupling(
    factors: Sequence[Factor], constraints: Sequence[Constraint], axis: int, first: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """For an update of ``axis``, under any charges: which components pay them, and the ridge that
    bounds those of the other axes, as a share of the Gram product's diagonal.

    A start that explains little would be shrunk to nothing, so it pays only once it has its size.
    """
    if _rates([Factor(f.matrix[:0], f.gram) for f in factors], constraints) is None:
        return None
    weights = _weights(factors)
    unfitted = min(constraint.unfitted for constraint in constraints)
    pays = ((weights == 0) | (weights > unfitted)) & (not first)
    if (rates := _rates(factors, constraints, skip=axis)) is None:
        return pays, np.zeros(len(weights))
    return pays, pays * (rates[0] / np.where(weights > 0, 2 * weights, np.inf) + rates[1])


def slopes(factors: Sequence[Factor], constraints: Sequence[Constraint]) -> Iterator[np.ndarray]:
    """For each axis, half the gradient of ``penalty_of``."""
    for axis, (factor, constraint) in enumerate(zip(factors, constraints, strict=True)):
        squares = gram_product(factors, axis).diagonal()
        shares = (coupling(factors, constraints, axis, False) or (0, 0))[1]
        yield constraint.slope(factor.matrix, np.sqrt(squares)) + shares * squares * factor.matrix


def _weights(factors: Sequence[Factor]) -> np.ndarray:
    return np.sqrt([factor.gram.diagonal() for factor in factors]).prod(axis=0)


def _rates(
    factors: Sequence[Factor], constraints: Sequence[Constraint], skip: int | None = None
) -> np.ndarray | None:
    """The charges of unit columns, summed over the axes."""
    found = []
    for axis, (factor, constraint) in enumerate(zip(factors, constraints, strict=True)):
        own = factor.matrix[..., : factor.gram.shape[-1]]
        if axis != skip and (charges := constraint.charges(own)) is not None:
            squares = np.where(factor.gram.diagonal() > 0, factor.gram.diagonal(), np.inf)
            found.append(charges / [np.sqrt(squares), squares])
    return np.sum(found, axis=0) if found else None
