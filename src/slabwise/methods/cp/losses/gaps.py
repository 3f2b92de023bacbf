"""Least squares over the observed cells, by exact normal equations for each row.

Behind the models' columns come their pairs, as in ``kernels.gaps``, so that the same read gives
each row its Gram matrix. A last column of ones counts the row's observed cells.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from slabwise.kernels.gaps import fill_pairs, split_gaps
from slabwise.methods.cp.factors import Factor, gram_product
from slabwise.methods.cp.losses.least_squares import LeastSquares
from slabwise.methods.cp.objective import Columns, side_by_side
from slabwise.methods.cp.systems import Gram, RowSystem

_HARDLY_SEEN = 0.1  # of what the observed cells would hold of a component that is spread evenly
_NEGLIGIBLE = 1e-6  # of the data's squared norm


class WithGaps(LeastSquares):
    in_float32, gaps = False, True

    def columns(self, ranks: tuple[int, ...]) -> Columns:
        return side_by_side(ranks, (*(rank * (rank + 1) // 2 for rank in ranks), 1))

    def derive(self, rows: np.ndarray, columns: Columns, sums: np.ndarray | None = None) -> None:
        bounds, count = np.array([0, *(b.stop for b in columns.blocks)]), columns.derived[-1]
        fill_pairs(rows, bounds, rows[:, columns.span :])
        rows[:, count] = 1 if sums is None else sums[:, count] > 0

    def parts(self, cells: np.ndarray, columns: Columns) -> list[tuple[np.ndarray, slice]]:
        filled, observed = split_gaps(cells)
        return [(filled, slice(columns.span)), (observed, slice(columns.span, None))]

    def system(self, sums: np.ndarray, gram: Gram, columns: Columns, model: int) -> RowSystem:
        block, pairs = columns.blocks[model], columns.derived[model]
        return RowSystem(gram, sums[:, block], 1 / self.norm, sums[:, pairs])

    def squares(
        self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns
    ) -> list[float]:
        return [
            overlap[pairs] @ _multiplicities(block.stop - block.start)
            for block, pairs in zip(columns.blocks, columns.derived, strict=False)
        ]

    def unobserved(self, factor: Factor, columns: Columns) -> np.ndarray:
        return np.flatnonzero(factor.matrix[:, columns.derived[-1]] == 0)

    def runaways(
        self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns
    ) -> list[tuple[int, ...]]:
        share = overlap[columns.derived[-1].start] / math.prod(len(f.matrix) for f in factors)
        squares, found = gram_product(factors).diagonal(), []
        for block, pairs in zip(columns.blocks, columns.derived, strict=False):
            seen = overlap[pairs][_multiplicities(block.stop - block.start) == 1]
            hidden = (seen < _HARDLY_SEEN * share * squares[block]) & (squares[block] > _NEGLIGIBLE)
            found.append(tuple(np.flatnonzero(hidden).tolist()))
        return found


@functools.cache
def _multiplicities(rank: int) -> np.ndarray:
    """How often each packed pair stands in a symmetric matrix."""
    return 2.0 - np.equal(*np.tril_indices(rank))
