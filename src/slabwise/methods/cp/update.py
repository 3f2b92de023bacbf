"""A factor as a sweep holds it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.threads import by_row_blocks
from slabwise.kernels.rows import realigned


class Factor(NamedTuple):
    """A factor in the kernels' layout, of a model of the data divided by its norm.

    Columns are not normalised between sweeps: that would cost a pass over each long factor, and
    changes no iterate. The factor that a sweep updates last has an ``overlap``: the column sums
    of the factor times the MTTKRP that it came from.
    """

    matrix: np.ndarray
    gram: np.ndarray
    overlap: np.ndarray | None = None

    def __reduce__(self) -> tuple:
        return _received, tuple(self)


def _received(matrix: np.ndarray, *rest: Any) -> Factor:
    """A factor from the network lies wherever its message did, which slows the kernels."""
    return Factor(realigned(matrix), *rest)


def with_gram(matrix: np.ndarray, span: int | None = None) -> Factor:
    """``matrix``, with the Gram matrix of its first ``span`` columns, or of all."""
    grams = by_row_blocks(lambda rows: gram_of(matrix[rows, :span]), len(matrix))
    return Factor(matrix, functools.reduce(np.add, grams))


def gram_of(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64, copy=False)
    return rows.T @ rows


def gram_product(factors: Sequence[Factor], skip: int | None = None) -> np.ndarray:
    return functools.reduce(np.multiply, (f.gram for n, f in enumerate(factors) if n != skip))


def column_lengths(factors: Sequence[Factor], rank: int) -> np.ndarray:
    """The norm of each column, as (factor, component)."""
    return np.sqrt([factor.gram.diagonal()[:rank] for factor in factors])
