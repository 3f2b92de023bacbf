"""A read's arithmetic on dense slabs.

A slice is seen as a matrix, with the first few axes as its rows and the rest as its columns. One
side is *summed* away, by a product with that side's Khatri-Rao matrix. The result, ``z``, has the
*kept* side and a rank's width, and gives both the slab mode's rows and the targets' total. At
order 3 these are Algorithms 1 to 3, with one product ``X_k B`` serving two of them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.threads import on_task_threads
from slabwise.kernels.dense import add_slices, slice_products, stack_products, sum_rows
from slabwise.kernels.rows import aligned, khatri_rao
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.mttkrp.partials import SlabSums, Updater
from slabwise.methods.cp.objective import Objective, Read, Update
from slabwise.store.boxes import Box
from slabwise.store.chunks import CHUNK_BYTES
from slabwise.store.sources import DenseSlab

_Z_CELLS = 1 << 18  # z for a run of slices stays in the cache
_RUN_CELLS = 1 << 19  # and so does a run that is converted, or read twice
_SMALL_SLICE_CELLS = 1 << 16  # times the width: such a slice's whole Khatri-Rao matrix is cached
_FLAT_RUN = 32  # slices that share one visit to a total as large as a slice
_SLAB_CELLS = CHUNK_BYTES // 8
_THIN = 24  # under this depth, writing z and reading it back costs more than its product


def is_small(extents: Sequence[int], width: int) -> bool:
    """Whether slices are so small, and so many, that each is best seen as one row of a matrix."""
    cells = math.prod(extents[1:]) * width
    return len(extents) == 2 or (cells <= _SMALL_SLICE_CELLS and extents[0] >= 4 * width)


def splits(extents: Sequence[int]) -> list[int]:
    """The axes at which a slice's columns may begin, the squarest matrix first."""
    candidates = range(2, len(extents))
    return sorted(candidates, key=lambda n: max(math.prod(extents[1:n]), math.prod(extents[n:])))


def is_thin(extents: Sequence[int]) -> bool:
    """Whether a slice has a side so short that it, too, is best seen as one row of a matrix.

    That visits a total as large as a slice, so pays only if a slab holds several slices.
    """
    split, cells = splits(extents)[0], math.prod(extents[1:])
    side = min(math.prod(extents[1:split]), math.prod(extents[split:]))
    return side < _THIN and 6 * side <= min(extents[0], _SLAB_CELLS // cells)


class _View(NamedTuple):
    """How a slab is taken: the sides of a slice, and the slices in a run."""

    kept: range
    summed: range
    flat: bool  # the total has every axis of a slice, so comes from the slab itself, not from z
    run: int

    @classmethod
    def of(cls, extents: Sequence[int], read: Read, width: int, converts: bool) -> "_View":
        ndim, low, high = len(extents), min(read.targets), max(read.targets)
        flat = low > 0 and len(read.targets) == ndim - 1
        if low == 0 or flat:
            as_row = is_small(extents, width) or (flat and is_thin(extents))
            split = 1 if as_row else splits(extents)[0]
            keeps_rows = math.prod(extents[1:split]) <= math.prod(extents[split:])
        else:
            is_free = low == high and not read.foresees  # to keep further axes beside its target
            split = splits(extents)[0] if is_free else high + 1 if low == 1 else low
            keeps_rows = low < split
        kept, summed = (range(1, split), range(split, ndim))[:: 1 if keeps_rows else -1]
        run = _Z_CELLS // (width * math.prod(extents[axis] for axis in kept))
        if flat or converts:
            run = min(run, _RUN_CELLS // math.prod(extents[1:]))
        return cls(kept, summed, flat, min(max(run, _FLAT_RUN if flat else 1), extents[0]))


def scratch_bytes(extents: Sequence[int], read: Read, width: int, copies: int) -> int:
    """``copies`` counts those that are made of a run, to convert it or to split off its gaps."""
    view = _View.of(extents, read, width, copies > 0)
    kept, summed = (math.prod(extents[axis] for axis in side) for side in (view.kept, view.summed))
    weights = 2 * summed * (len(view.summed) > 1) + 3 * kept
    run = view.run * math.prod(extents[1:]) * copies
    return 8 * (width * (view.run * (kept + 4) + weights) + run)


def dense_slices(
    slabs: Iterator[DenseSlab],
    factors: list[Factor],
    read: Read,
    objective: Objective,
    updater: Updater,
) -> SlabSums:
    partial = SlabSums.empty(read, objective)
    update = updater(factors, 0, objective) if read.solves else None
    key, reader = None, None
    for box, cells in slabs:
        columns = objective.columns
        copies = cells.dtype != objective.dtype or not cells.flags.c_contiguous
        view = _View.of(cells.shape, read, columns.width, copies or bool(columns.derived))
        if reader is None or key != (view, box[1:]):
            key, reader = (view, box[1:]), None  # frees the last one's memory first
            reader = _SlabReader(view, box, factors, read, objective)
        reader.add(box, cells, partial, update)
    return partial


class _SlabReader:
    """The weights and the room that serve all slabs with one view, of one part of their slices."""

    def __init__(
        self, view: _View, box: Box, factors: list[Factor], read: Read, objective: Objective
    ) -> None:
        self.view, self.read, self.objective = view, read, objective
        self.slab_factor, width = factors[0].matrix, objective.columns.width
        self.kept = {axis: factors[axis].matrix[box[axis]] for axis in view.kept}
        self.weights = khatri_rao([factors[axis].matrix[box[axis]] for axis in view.summed])
        self.wants_rows = read.solves or read.targets == (0,)
        if self.wants_rows:
            self.kept_weights = khatri_rao([*self.kept.values()] or [np.ones((1, width))])
        self.z_shape = math.prod(box[axis].stop - box[axis].start for axis in view.kept), width
        self.buffer = aligned((0 if read.foresees else view.run, *self.z_shape))

    def add(self, box: Box, cells: np.ndarray, partial: SlabSums, update: Update | None) -> None:
        view, read, objective, target = self.view, self.read, self.objective, self.read.targets[0]
        n_kept, transposed = self.z_shape[0], view.kept.start > view.summed.start
        # Where the kept side has more axes than the one target, they are summed away slab by slab.
        narrows = target > 0 and len(read.targets) < len(view.kept)
        total = partial.total[box[target]] if len(read.targets) == 1 else partial.total
        sums = aligned(self.z_shape) if narrows else total
        if read.foresees:
            partial.rows.append((box[0], whole := aligned((len(cells), *self.z_shape))))
        for start in range(0, len(cells), view.run):
            run = np.require(cells[start : start + view.run], objective.dtype, ("C", "A"))
            parts = objective.loss.parts(run, objective.columns)
            place = slice(box[0].start + start, box[0].start + start + len(run))
            rows, z = self.slab_factor[place], (whole[start:] if read.foresees else self.buffer)
            z = z[: len(run)]
            if self.wants_rows or not view.flat:
                shape = (len(z), -1, n_kept) if transposed else (len(z), n_kept, -1)
                _products(parts, shape, self.weights, z, transposed=transposed)
            if self.wants_rows:
                rows = partial.add_rows(place, sum_rows(z, self.kept_weights), rows, update)
            if view.flat:
                _products(parts, (1, len(z), -1), rows, sums[None], transposed=True, add=True)
            elif target > 0:
                add_slices(z, rows, sums)
            del run, parts
        if narrows:
            total += narrowed(sums, self.kept, target)


def stacked_slices(
    slabs: Iterator[DenseSlab], factors: list[Factor], read: Read, objective: Objective, *more: Any
) -> SlabSums:
    """``Σ_k X_k ∘ C[k]`` of all a task's slabs at once, so that the total is visited once."""
    held = list(slabs)
    runs = [slab.cells for slab in held]
    if not all(
        x.dtype == objective.dtype and x.flags.c_contiguous and x.flags.aligned for x in runs
    ):
        return dense_slices(iter(held), factors, read, objective, *more)
    partial = SlabSums.empty(read, objective)
    rows = factors[0].matrix[held[0].box[0].start : held[-1].box[0].stop]
    ((_, columns),) = objective.loss.parts(runs[0], objective.columns)
    stack_products(
        [x.reshape(len(x), -1) for x in runs], rows[:, columns], partial.total[:, columns]
    )
    return partial


def foreseen_sums(partial: SlabSums, matrices: list[np.ndarray]) -> np.ndarray:
    """The slab mode's MTTKRP, from each slab's z and the kept side's new ``matrices``."""
    weights = khatri_rao(matrices)
    return np.concatenate(on_task_threads(lambda own: sum_rows(own[1], weights), partial.rows))


def _products(
    parts: list[tuple[np.ndarray, slice]],
    shape: tuple[int, ...],
    weights: np.ndarray,
    out: np.ndarray,
    **how: bool,
) -> None:
    for x, columns in parts:
        slice_products(x.reshape(shape), weights[:, columns], out[..., columns], **how)


def narrowed(total: np.ndarray, matrices: dict[int, np.ndarray], target: int) -> np.ndarray:
    """One axis's MTTKRP, from a ``total`` that still has all the axes of ``matrices``."""
    width = total.shape[1]
    if before := [matrices[axis] for axis in sorted(matrices) if axis < target]:
        weights = khatri_rao(before)
        whole, total = total, np.zeros((len(total) // len(weights), width))
        add_slices(whole.reshape(len(weights), -1, width), weights, total)
    if after := [matrices[axis] for axis in sorted(matrices) if axis > target]:
        weights = khatri_rao(after)
        total = sum_rows(total.reshape(-1, len(weights), width), weights)
    return total
