"""From a loss to a constraint: for each row ``a`` of a factor, minimise ``a G aᵀ - 2 a·m``."""

import functools
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from slabwise.kernels.solving import descend, descend_each, solve_each

_WELL_CONDITIONED = 1e-5  # the least ratio of eigenvalues at which an explicit inverse is accurate


class Gram:
    """The other factors' Gram product, and a ``ridge`` for its diagonal. One update shares it.

    ``dtype`` is the precision of the sums that it will be solved against. ``pays`` says which
    components are liable to a constraint's charges, and ``exposure`` is that of the loss.
    """

    def __init__(
        self,
        product: np.ndarray,
        ridge: np.ndarray | None,
        dtype: np.dtype,
        pays: Any = True,
        exposure: Any = None,
    ) -> None:
        self.product, self.dtype, self._pays, self.exposure = product, dtype, pays, exposure
        self.ridge = np.zeros(product.shape[-1]) if ridge is None else ridge
        self.matrix = product if ridge is None else product + np.diag(ridge)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """For each component that pays, the product of its lengths in the other modes."""
        return np.sqrt(self.product.diagonal()) * self._pays

    @functools.cached_property
    def inverse(self) -> list[np.ndarray]:
        """Matrices whose product is the pseudo-inverse."""
        lengths = np.sqrt(self.matrix.diagonal())
        scale = 1 / np.where(lengths > 0, lengths, np.inf)
        scales = scale[:, None] * scale
        cosines = self.matrix * scales
        with suppress(np.linalg.LinAlgError):
            inverse = np.linalg.inv(cosines)
            if np.abs(inverse).max() * len(inverse) * _WELL_CONDITIONED < 1:
                return [inverse * scales]
        values, vectors = np.linalg.eigh(cosines)
        # Under this cut-off a direction holds only the rounding errors of the MTTKRP.
        values[values <= values[-1] * max(np.finfo(self.dtype).eps, 1e-14)] = np.inf
        root = vectors * scale[:, None] / np.sqrt(values)
        return [root, root.T]  # applied in two halves, it still gives an accurate model


@dataclass
class System:
    """Rows that share ``G``. The rows ``m`` are ``sums * scale``."""

    gram: Gram
    sums: np.ndarray
    scale: float
    n_passes: ClassVar[int] = 3
    """Over the columns, by a constraint that takes one at a time."""

    @functools.cached_property
    def targets(self) -> np.ndarray:
        return self.sums * self.scale

    def solved(self) -> np.ndarray:
        """The best rows, ``m G†``."""
        first, *rest = self.gram.inverse
        return functools.reduce(np.matmul, rest, self.sums @ (first * self.scale))

    def descend(self, rows: np.ndarray, passes: int) -> None:
        """Coordinate descent within ``rows ≥ 0``, in place."""
        descend(self.gram.matrix, self.targets, rows, passes)

    def column(self, r: int) -> np.ndarray:
        """Column r of ``G``: (1, rank), or (rows, rank) if each row has its own."""
        return self.gram.matrix[None, r]


@dataclass
class RowSystem(System):
    """Rows that each have a ``G`` of their own: ``packed``, as in ``kernels.gaps``, and a ridge."""

    packed: np.ndarray

    def solved(self) -> np.ndarray:
        rows, typical = np.empty(self.sums.shape), self.gram.product.diagonal().copy()
        solve_each(self.packed, self.gram.ridge, self.targets, rows, typical)
        return rows

    def descend(self, rows: np.ndarray, passes: int) -> None:
        descend_each(self.packed, self.gram.ridge, self.targets, rows, passes)

    def column(self, r: int) -> np.ndarray:
        others = np.arange(self.sums.shape[1])
        high, low = np.maximum(others, r), np.minimum(others, r)
        return self.packed[:, high * (high + 1) // 2 + low] + self.gram.ridge * (others == r)


@dataclass
class DiagonalSystem(System):
    """Rows whose ``G`` has only a diagonal: their own ``curvatures``, and a ridge."""

    curvatures: np.ndarray
    n_passes: ClassVar[int] = 1

    def column(self, r: int) -> np.ndarray:
        column = np.zeros(self.curvatures.shape)
        column[:, r] = self.curvatures[:, r] + self.gram.ridge[r]
        return column


@dataclass
class CountSystem(System):
    """No quadratic: minimise ``2 scale Σ (exposure a - sums log a)``, and the ridge."""

    exposure: np.ndarray
