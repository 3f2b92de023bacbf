"""The start ``init="svd"``: each unfolding's leading left singular vectors.

They come from subspace iteration on ``X Xᵀ``, for all modes in the same reads. The slab mode needs
none, as it is updated first. Every other mode's fibres lie within slices, so the
tensor is never unfolded. Missing cells count as zeros here.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.runs import Run
from slabwise.kernels.fibres import add_dense_fibres, add_sparse_fibres
from slabwise.methods.compress.cores import EXTRA_COLUMNS
from slabwise.methods.compress.passes import add_arrays
from slabwise.methods.cp.objective import Loss
from slabwise.methods.cp.starts.base import Start, Wanted
from slabwise.readers.storing.sorting import KeyCode
from slabwise.store.sources import DenseSlab, DenseSource, Source, SparseSlab

_SHORT_MODE = 128  # the whole space of such a mode is iterated, which is exact after one read
_MOST_READS = 8
_SETTLED = 1e-5  # the change in the leading eigenvalues, as a share of the largest
_RUN_CELLS = 1 << 19
# Singular vectors of different modes can miss each other's entries. ALS would then stay at zero.
_NUDGE = 1e-10


class SvdStart(Start):
    name = "svd"

    def passes(self, source: Source, ranks: Sequence[int], loss: Loss) -> list[Pass]:
        memory = functools.partial(_memory, source, max(ranks))
        seconds = 5e-9 if isinstance(source, DenseSource) else 2e-7
        return [
            Pass(fibre_products, add_arrays, memory, whole_slices=True, seconds_per_cell=seconds)
        ]

    def chosen(self, wanted: Wanted) -> list[np.ndarray]:
        with wanted.own_run() as run:
            return singular_start(run, max(wanted.ranks), wanted.problem.loss.norm, self.rng)


def _widths(source: Source, rank: int) -> list[int]:
    return [n if n <= _SHORT_MODE else min(n, rank + EXTRA_COLUMNS) for n in source.extents[1:]]


def _memory(source: Source, rank: int, size: SlabSize) -> Memory:
    extents = source.extents
    bases = 8 * sum(n * width for n, width in zip(extents[1:], _widths(source, rank), strict=True))
    if isinstance(source, DenseSource):
        scratch = bases + 25 * min(max(_RUN_CELLS, math.prod(extents[1:])), size.cells)
    else:
        scratch = (64 + 16 * len(extents)) * size.cells
    return Memory(5 * bases + 8 * extents[0] * rank, bases, scratch)


def singular_start(run: Run, rank: int, norm: float, rng: np.random.Generator) -> list[np.ndarray]:
    """A matrix for each axis. Columns beyond a mode's length are random."""
    extents = run.layout.source.extents
    shapes = list(zip(extents[1:], _widths(run.layout.source, rank), strict=True))
    bases = [np.linalg.qr(rng.standard_normal(shape)).Q for shape in shapes]
    before = np.zeros(1)
    for _ in range(_MOST_READS):
        products = run.reduce(run.layout.chosen, bases, 1 / norm)
        spectra = [np.linalg.eigh(b.T @ p) for b, p in zip(bases, products, strict=True)]
        bases = [np.linalg.qr(products.pop(0) @ vectors[:, ::-1]).Q for _, vectors in spectra]
        leading = np.concatenate([values[::-1][:rank] for values, _ in spectra])
        exact = all(length == width for length, width in shapes)
        if exact or np.abs(leading - before).max() <= _SETTLED * leading.max():
            break
        before = leading
    matrices = [np.ones((extents[0], rank))]
    for basis in bases:
        matrix, known = rng.standard_normal((len(basis), rank)), min(basis.shape[1], rank)
        matrix[:, :known] = _NUDGE * matrix[:, :known] + basis[:, :known]
        matrices.append(matrix)
    return matrices


def fibre_products(slabs: Iterator[Any], bases: list[np.ndarray], scale: float) -> list[np.ndarray]:
    bases = [np.ascontiguousarray(basis) for basis in bases]
    products = [np.zeros(basis.shape) for basis in bases]
    for slab in slabs:
        add = _add_dense if isinstance(slab, DenseSlab) else _add_sparse
        add(slab, bases, scale, products)
    return products


def _add_dense(
    slab: DenseSlab, bases: list[np.ndarray], scale: float, products: list[np.ndarray]
) -> None:
    run = max(_RUN_CELLS // slab.cells[0].size, 1)
    for start in range(0, len(slab.cells), run):
        cells = slab.cells[start : start + run]
        if (missing := np.isnan(cells)).any():
            cells = np.where(missing, 0, cells)
        for n, (basis, product) in enumerate(zip(bases, products, strict=True)):
            add_dense_fibres(cells, n + 1, basis, scale, product)


def _add_sparse(
    slab: SparseSlab, bases: list[np.ndarray], scale: float, products: list[np.ndarray]
) -> None:
    counts = np.diff(slab.offsets)
    coords = np.column_stack(
        [np.repeat(np.arange(len(counts), dtype=np.uint32), counts), slab.coords]
    )
    extents, values = (
        [len(counts), *map(len, bases)],
        np.multiply(slab.values, scale, dtype=np.float64),
    )
    values[np.isnan(values)] = 0
    for n, (basis, product) in enumerate(zip(bases, products, strict=True)):
        keys = KeyCode(extents, [axis for axis in range(len(extents)) if axis != n + 1]).pack(
            coords
        )
        add_sparse_fibres(keys, slab.coords[:, n], values, basis, product)
