"""A fitted model set against data: its cells, and its factors and options as the loop has them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.methods.cp.fitted import Fitted
from slabwise.methods.cp.mttkrp.halves import model_cells
from slabwise.methods.cp.options import FitOptions, has_zeros
from slabwise.readers.derived import DensifiedSource
from slabwise.store.matrices import column_products, largest_rows
from slabwise.store.sources import Source

_ENTRY_CELLS = 1 << 17  # of the rows that are gathered for a run of entries


def options_of(model: Fitted) -> FitOptions:
    """What the model was fitted under, for its loss and its constraints."""
    named = dict.fromkeys(model.non_negative, ("non_negative",)) | model.constraints
    return FitOptions(
        named=named, l2=model.l2, missing=model.missing, loss_name=model.loss, delta=model.delta
    )


def as_visited(model: Fitted, source: Source) -> Source:
    """Huber's loss must visit the zeros of sparse data too."""
    must_visit = model.delta and has_zeros(source, model.missing)
    return DensifiedSource(source.prepared(), 0.0) if must_visit else source


def even_shares(model: Fitted, norm: float) -> np.ndarray:
    """Each column's length in the loop, which fits the data divided by ``norm``."""
    return (model.weights / norm) ** (1 / len(model.shape))


class Kruskal(NamedTuple):
    """A `CellModel`: weights, and a matrix for each mode."""

    weights: np.ndarray
    factors: Sequence[np.ndarray]

    @classmethod
    def of_loop(cls, matrices: Sequence[np.ndarray], norm: float) -> "Kruskal":
        """In the data's units, from matrices that fit the data divided by ``norm``."""
        return cls(np.full(matrices[0].shape[1], norm), matrices)

    def by_axis(self, source: Source) -> "Kruskal":
        """With its modes in the order of the source's slabs."""
        return Kruskal(self.weights, [self.factors[mode] for mode in source.modes])

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.weights, *self.factors]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.factors))

    def cells(self, box: Sequence[Any]) -> np.ndarray:
        first, *rest = (factor[side] for factor, side in zip(self.factors, box, strict=True))
        return model_cells([first * self.weights, *rest])

    def entries(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        values, step = np.empty(len(indices[0])), max(_ENTRY_CELLS // len(self.weights), 1)
        for start in range(0, len(values), step):
            run, pairs = slice(start, start + step), zip(self.factors, indices, strict=True)
            rows = (factor.take(own[run], axis=0) for factor, own in pairs)
            values[run] = functools.reduce(np.multiply, rows) @ self.weights
        return values

    def slice_energies(self, mode: int, unit: float) -> np.ndarray:
        grams = (column_products(factor) for n, factor in enumerate(self.factors) if n != mode)
        rows = self.factors[mode] * (self.weights / unit)
        return np.einsum("ir,ir->i", rows @ functools.reduce(np.multiply, grams), rows)

    def peak(self) -> float:
        """The largest cell in size that a climb finds from the peak of each component."""
        at = [largest_rows(factor, 1)[0] for factor in self.factors]
        for mode, factor in [*enumerate(self.factors)] * 2:
            rows = (other[at[n]] for n, other in enumerate(self.factors) if n != mode)
            others = (functools.reduce(np.multiply, rows) * self.weights).T
            at[mode] = largest_rows(factor, 1, others)[0]
        return float(np.abs(self.entries(at)).max())


def with_rows(model: Fitted, mode: int, loadings: np.ndarray) -> Kruskal:
    """The model of slices with these ``loadings``, of which NaN count as 0."""
    factors = [*model.factors[:mode], np.nan_to_num(loadings), *model.factors[mode + 1 :]]
    return Kruskal(model.weights, factors)
