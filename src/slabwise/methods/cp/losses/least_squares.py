"""``‖X - M‖²``. A row's sums are its MTTKRP, and all rows share one Gram matrix."""

import math
from collections.abc import Sequence

import numpy as np

from slabwise.methods.cp.factors import Factor, gram_product
from slabwise.methods.cp.mttkrp.sweeps import mttkrp_sweeps
from slabwise.methods.cp.objective import Columns, Loss, Sweep
from slabwise.methods.cp.systems import Gram, System
from slabwise.store.sources import Source

_LEAST_VECTOR = 32  # bytes: padding beyond a multiple of this is left out of the products


class LeastSquares(Loss):
    in_float32 = True

    def sweeps(
        self, source: Source, ranks: tuple[int, ...], by_row: bool, held: int
    ) -> list[Sweep]:
        return mttkrp_sweeps(source, self.columns(ranks), self.columns(ranks[:1]), by_row, held)

    def parts(self, cells: np.ndarray, columns: Columns) -> list[tuple[np.ndarray, slice]]:
        step = _LEAST_VECTOR // cells.itemsize
        wanted = -(-columns.blocks[0].stop // step) * step if columns.are_own else columns.width
        return [(cells, slice(wanted))]

    def system(self, sums: np.ndarray, gram: Gram, columns: Columns, model: int) -> System:
        return System(gram, sums[..., columns.blocks[model]], 1 / self.norm)

    def fits(self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns) -> list[float]:
        """``1 - ‖X - M‖`` where ``‖X‖ = 1``, from ``‖X‖² - 2⟨X, M⟩ + ‖M‖²``. It costs no read."""
        squares = self.squares(factors, overlap, columns)
        return [
            1 - math.sqrt(max(1 - 2 * overlap[block].sum() / self.norm + square, 0))
            for block, square in zip(columns.blocks, squares, strict=True)
        ]

    def squares(
        self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns
    ) -> list[float]:
        """``‖M‖²`` for each model."""
        product = gram_product(factors)
        return [product[block, block].sum() for block in columns.blocks]
