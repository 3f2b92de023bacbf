"""A factor, and the rule that updates it from its MTTKRP."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.site import by_row_blocks
from slabwise.kernels.rows import aligned, realigned

Solver = Callable[[np.ndarray], np.ndarray]
_WELL_CONDITIONED = 1e-5  # the least ratio of eigenvalues at which an explicit inverse is accurate


class Factor(NamedTuple):
    """A factor in the kernels' layout, of a model of the data divided by its norm.

    Columns are not normalised between sweeps: that would cost a pass over each long factor, and
    changes no iterate. ``inner`` is the sum of the factor times the MTTKRP that it came from.
    """

    matrix: np.ndarray
    gram: np.ndarray
    inner: float = 0.0

    def __reduce__(self) -> tuple:
        return _received, tuple(self)


def _received(matrix: np.ndarray, *rest: Any) -> Factor:
    """A factor from the network lies wherever its message did, which slows the kernels."""
    return Factor(realigned(matrix), *rest)


def with_gram(matrix: np.ndarray) -> Factor:
    grams = by_row_blocks(lambda rows: _gram(matrix[rows]), len(matrix))
    return Factor(matrix, functools.reduce(np.add, grams))


def _gram(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64, copy=False)
    return rows.T @ rows


def gram_product(factors: Sequence[Factor], skip: int | None = None) -> np.ndarray:
    return functools.reduce(np.multiply, (f.gram for n, f in enumerate(factors) if n != skip))


class LeastSquares(NamedTuple):
    """The plain ALS rule, ``rows = M G† / norm``. It treats each row by itself."""

    rank: int
    norm: float
    dtype: np.dtype

    def solver(self, gram: np.ndarray) -> Solver:
        """The function from rows of the MTTKRP to rows of the factor, for the Gram product."""
        rank, lengths = self.rank, np.sqrt(gram.diagonal()[: self.rank])
        scale = np.divide(1, lengths, out=np.zeros(rank), where=lengths > 0)
        values, vectors = np.linalg.eigh(gram[:rank, :rank] * scale * scale[:, None])
        # Under this cut-off a direction holds only the rounding errors of the MTTKRP.
        usable = values > values[-1] * max(np.finfo(self.dtype).eps, 1e-14)
        root = np.zeros((len(gram), usable.sum()))
        root[:rank] = vectors[:, usable] * scale[:, None] / np.sqrt(values[usable])
        # Applied in two halves, a near-singular inverse still gives an accurate model.
        halves = [root @ root.T] if values[0] > values[-1] * _WELL_CONDITIONED else [root, root.T]
        return lambda rows: functools.reduce(np.matmul, halves, rows * (1 / self.norm))


def updated(mttkrp: np.ndarray, gram: np.ndarray, rule: LeastSquares) -> Factor:
    solve, matrix = rule.solver(gram), aligned(mttkrp.shape, rule.dtype, zero=False)

    def update_block(rows: slice) -> tuple[np.ndarray, float]:
        matrix[rows] = solve(mttkrp[rows])
        return _gram(matrix[rows]), np.vdot(mttkrp[rows], matrix[rows]) / rule.norm

    grams, inners = zip(*by_row_blocks(update_block, len(matrix)), strict=True)
    return Factor(matrix, functools.reduce(np.add, grams), float(sum(inners)))
