"""The columns of a sweep's factors. Models that stand side by side share each read."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from slabwise.kernels.gaps import fill_pairs, split_gaps
from slabwise.kernels.rows import aligned, padded_width
from slabwise.methods.cp.rules import RowGrams, Rule, Solver
from slabwise.methods.cp.update import Factor, gram_product

_LEAST_VECTOR = 32  # bytes: padding beyond a multiple of this is left out of the products
_HARDLY_SEEN = 0.1  # of what the observed cells would hold of a component that is spread evenly
_NEGLIGIBLE = 1e-6  # of the data's squared norm


def _blocks(counts: Sequence[int], first: int = 0) -> list[slice]:
    bounds = itertools.accumulate(counts, initial=first)
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


class Lineup:
    """Models of complete data. Model n has the columns ``blocks[n]``, all within ``span``."""

    has_gaps = False

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks, self.blocks = tuple(ranks), _blocks(ranks)
        self.width = self.span = self._padded(sum(ranks))

    def _padded(self, n_columns: int) -> int:
        """A lineup narrows as its models finish. Coarse steps leave few widths to compile."""
        coarse = len(self.ranks) > 1 and n_columns > 8
        return -(-n_columns // 16) * 16 if coarse else padded_width(n_columns)

    @property
    def copies(self) -> bool:
        """Whether the lineup's factors are other arrays than its models' own."""
        return self.has_gaps or len(self.ranks) > 1

    def joined(self, factors: Sequence[Factor]) -> Factor:
        """One factor of the lineup, from that of each model."""
        if not self.copies:
            return factors[0]
        matrix = aligned((len(factors[0].matrix), self.width), factors[0].matrix.dtype)
        gram = np.zeros((self.span, self.span))
        for factor, rank, block in zip(factors, self.ranks, self.blocks, strict=True):
            matrix[:, block], gram[block, block] = (
                factor.matrix[:, :rank],
                factor.gram[:rank, :rank],
            )
        return Factor(matrix, gram)

    def parted(self, factor: Factor, model: int) -> Factor:
        """One model's share of a factor of the lineup."""
        if not self.copies:
            return factor
        rank, block = self.ranks[model], self.blocks[model]
        matrix = np.zeros((len(factor.matrix), padded_width(rank)), factor.matrix.dtype)
        gram = np.zeros((padded_width(rank),) * 2)
        matrix[:, :rank], gram[:rank, :rank] = factor.matrix[:, block], factor.gram[block, block]
        return Factor(matrix, gram)

    def parts(self, cells: np.ndarray) -> list[tuple[np.ndarray, slice]]:
        """What a pass multiplies by the factors, and by which of their columns."""
        lanes = _LEAST_VECTOR // cells.itemsize
        wanted = self.width if self.copies else -(-self.ranks[0] // lanes) * lanes
        return [(cells, slice(wanted))]

    def solver(
        self, rule: Rule, gram: np.ndarray, ridge: np.ndarray | None, norm: float, dtype: np.dtype
    ) -> Solver:
        solve = rule.shared(gram if ridge is None else gram + np.diag(ridge), self.blocks, dtype)
        return lambda mttkrp, old: solve(mttkrp * (1 / norm), old)

    def squares(self, factors: Sequence[Factor], overlap: np.ndarray) -> list[float]:
        """``‖M‖²`` over the observed cells, for each model."""
        product = gram_product(factors)
        return [product[block, block].sum() for block in self.blocks]

    def unobserved(self, factor: Factor) -> np.ndarray:
        """The rows of an updated factor that have no observed cell."""
        return np.empty(0, np.int64)

    def runaways(self, factors: Sequence[Factor], overlap: np.ndarray) -> list[tuple[int, ...]]:
        """For each model, the components that the observed cells hardly see."""
        return [()] * len(self.ranks)


class GappedLineup(Lineup):
    """Models of data with missing cells, by exact normal equations for each row.

    Behind the models' columns come their pairs, as in ``kernels.gaps``, so that the same pass
    gives each row its Gram matrix. A last column of ones counts the row's observed cells.
    """

    has_gaps = True

    def __init__(self, ranks: Sequence[int]) -> None:
        super().__init__(ranks)
        self._pairs = _blocks([rank * (rank + 1) // 2 for rank in ranks], self.span)
        self._bounds, self._count = np.cumsum([0, *ranks]), self._pairs[-1].stop
        self.width = self.span + self._padded(self._count + 1 - self.span)

    def joined(self, factors: Sequence[Factor]) -> Factor:
        factor = super().joined(factors)
        self._complete(factor.matrix, 1.0)
        return factor

    def _complete(self, rows: np.ndarray, observed: float | np.ndarray) -> None:
        fill_pairs(rows, self._bounds, rows[:, self.span :])
        rows[:, self._count] = observed

    def parts(self, cells: np.ndarray) -> list[tuple[np.ndarray, slice]]:
        filled, observed = split_gaps(cells)
        return [(filled, slice(self.span)), (observed, slice(self.span, None))]

    def solver(
        self, rule: Rule, gram: np.ndarray, ridge: np.ndarray | None, norm: float, dtype: np.dtype
    ) -> Solver:
        scales, added = gram.diagonal().copy(), np.zeros(self.span) if ridge is None else ridge

        def solve(mttkrp: np.ndarray, old: np.ndarray) -> np.ndarray:
            rows, targets = old.copy(), mttkrp[:, : self.span] * (1 / norm)
            for block, pairs in zip(self.blocks, self._pairs, strict=True):
                grams = RowGrams(mttkrp[:, pairs], added[block], scales[block])
                rule.each(grams, targets[:, block], rows[:, block])
            self._complete(rows, mttkrp[:, self._count] > 0)
            return rows

        return solve

    def squares(self, factors: Sequence[Factor], overlap: np.ndarray) -> list[float]:
        return [
            overlap[pairs] @ _multiplicities(rank)
            for rank, pairs in zip(self.ranks, self._pairs, strict=True)
        ]

    def unobserved(self, factor: Factor) -> np.ndarray:
        return np.flatnonzero(factor.matrix[:, self._count] == 0)

    def runaways(self, factors: Sequence[Factor], overlap: np.ndarray) -> list[tuple[int, ...]]:
        share = overlap[self._count] / math.prod(len(factor.matrix) for factor in factors)
        squares, found = gram_product(factors).diagonal(), []
        for rank, block, pairs in zip(self.ranks, self.blocks, self._pairs, strict=True):
            seen = overlap[pairs][_multiplicities(rank) == 1]
            hidden = (seen < _HARDLY_SEEN * share * squares[block]) & (squares[block] > _NEGLIGIBLE)
            found.append(tuple(np.flatnonzero(hidden).tolist()))
        return found


@functools.cache
def _multiplicities(rank: int) -> np.ndarray:
    """How often each packed pair stands in a symmetric matrix."""
    return 2.0 - np.equal(*np.tril_indices(rank))
