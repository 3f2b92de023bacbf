"""The rules that update a factor from its MTTKRP. Each treats every row by itself.

``shared`` is for complete data, where all rows have one Gram matrix, and ``blocks`` are the
columns of separate models. ``each`` is for one model and data with gaps: see ``kernels.gaps``.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from slabwise.kernels.solving import descend, descend_each, solve_each

Solver = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From rows of the MTTKRP and the same rows of the old factor, to rows of the new one."""

_WELL_CONDITIONED = 1e-5  # the least ratio of eigenvalues at which an explicit inverse is accurate


class RowGrams(NamedTuple):
    """Each row's Gram matrix is ``packed[i] + diag(ridge)``. ``scales`` is a typical diagonal."""

    packed: np.ndarray
    ridge: np.ndarray
    scales: np.ndarray


class LeastSquares(NamedTuple):
    """The plain ALS rule, ``rows = M G†``."""

    def shared(self, gram: np.ndarray, blocks: Sequence[slice], dtype: np.dtype) -> Solver:
        lengths = np.sqrt(gram.diagonal())
        scale = np.divide(1, lengths, out=np.zeros(len(gram)), where=lengths > 0)
        gram, root, accurate = gram * scale * scale[:, None], np.zeros(gram.shape), True
        # Under this cut-off a direction holds only the rounding errors of the MTTKRP.
        cutoff = max(np.finfo(dtype).eps, 1e-14)
        for block in blocks:
            values, vectors = np.linalg.eigh(gram[block, block])
            accurate &= values[0] > values[-1] * _WELL_CONDITIONED
            values[values <= values[-1] * cutoff] = np.inf
            root[block, block] = vectors * scale[block, None] / np.sqrt(values)
        # Applied in two halves, a near-singular inverse still gives an accurate model.
        halves = [root @ root.T] if accurate else [root, root.T]
        return lambda targets, _: functools.reduce(np.matmul, halves, targets)

    def each(self, grams: RowGrams, targets: np.ndarray, rows: np.ndarray) -> None:
        solve_each(grams.packed, grams.ridge, targets, rows, grams.scales)


class NonNegative(NamedTuple):
    """HALS from the old rows. The ``passes`` are a fixed count, so no cut of the data shows."""

    passes: int = 10

    def shared(self, gram: np.ndarray, blocks: Sequence[slice], dtype: np.dtype) -> Solver:
        def solve(targets: np.ndarray, old: np.ndarray) -> np.ndarray:
            rows = old.astype(np.float64)
            for block in blocks:
                descend(gram[block, block], targets[:, block], rows[:, block], self.passes)
            return rows

        return solve

    def each(self, grams: RowGrams, targets: np.ndarray, rows: np.ndarray) -> None:
        descend_each(grams.packed, grams.ridge, targets, rows, self.passes)


Rule = LeastSquares | NonNegative
