"""The ways to arrange a sweep's MTTKRPs as reads, and the memory that each takes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Prepared
from slabwise.engine.threads import BLOCK_ROWS
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.mttkrp import dense, sparse
from slabwise.methods.cp.mttkrp.partials import SlabSums, merge, total_rows
from slabwise.methods.cp.objective import Columns, Objective, Read, Sweep
from slabwise.store.sources import DenseSource, Source

_PAIRED_CELLS = 1 << 23  # in a smaller tensor, the steps that a pair adds cost as much as a read
_PAIRED_DEPTH = 96  # and so does storing a product that sums over fewer cells than this


def mttkrp_sweeps(
    source: Source, columns: Columns, alone: Columns, by_row: bool, held: int
) -> list[Sweep]:
    """The fastest first. The last needs no whole slices, and the least memory.

    Models side by side get the sweeps, and so the reads, of one that has the columns ``alone``.
    """
    order, extents = update_order(source)[1:], source.extents

    def grouped(groups: Sequence[Sequence[int]], min_slices: int = 1) -> Sweep:
        reads = [Read(tuple(group), solves=n == 0) for n, group in enumerate(groups)]
        return sweep_of(source, columns, reads, held, min_slices)

    sweeps = []
    if by_row and isinstance(source, DenseSource) and len(order) > 1:
        if dense.is_small(extents, alone.width) or dense.is_thin(extents):
            sweeps.append(grouped([order]))
        else:  # one read pays only if enough slices share each visit to its large total
            sweeps += [grouped([order], n) for n in (16, 8, 4) if 4 * n >= alone.width]
        for groups in _halves(order, extents)[:1]:
            sweeps += [*_paired(source, columns, groups, held), grouped(groups)]
    elif by_row and len(runs := tuple(sparse.short_runs(extents, source.n_cells))) < len(order):
        reads = [Read(run, solves=run == runs[0], runs=runs) for run in runs]
        sweeps.append(sweep_of(source, columns, reads, held))
    sweeps += [grouped([[axis] for axis in order])] * by_row
    is_sparse = not isinstance(source, DenseSource)
    if by_row and is_sparse and sparse.wants_tiles(extents, source.n_cells, alone.width):
        sweeps.insert(0, _tiled(source, columns, sweeps[0]))
    return [*sweeps, sweep_of(source, columns, [Read((axis,)) for axis in [0, *order]], held)]


def update_order(source: Source) -> list[int]:
    """The axes as ALS takes them: the slab mode, then the other modes ascending."""
    return [0, *sorted(range(1, len(source.modes)), key=source.modes.__getitem__)]


def _halves(order: list[int], extents: Sequence[int]) -> list[list[list[int]]]:
    """The ways to update all of one side of a slice, and then all of the other."""
    found = []
    for split in dense.splits(extents):
        rows, columns = (
            [axis for axis in order if (axis < split) == side] for side in (True, False)
        )
        found += [pair for pair in ([rows, columns], [columns, rows]) if pair[0] + pair[1] == order]
    return found


def _paired(
    source: DenseSource, columns: Columns, groups: list[list[int]], held: int
) -> list[Sweep]:
    """Three reads for two sweeps, where that pays (Ma and Solomonik, 2021).

    Each product then serves two updates. At order 3, with K the slab mode, ``X B`` serves K and A,
    ``Xᵀ A`` serves B and the next K, and ``Σ_k X_k ∘ K[k]`` serves the next A and B.
    """
    summed, kept = (math.prod(source.extents[axis] for axis in group) for group in groups)
    as_it_lies = source.contiguous and source.dtype in (np.float32, np.float64)
    if (
        not as_it_lies
        or columns.derived
        or summed < _PAIRED_DEPTH
        or source.n_cells < _PAIRED_CELLS
    ):
        return []
    left, right = map(tuple, groups)
    reads = [Read(left, solves=True), Read(right), Read(right, foresees=True), Read(left + right)]
    products = 8 * source.extents[0] * (kept + 4) * columns.width
    every = sweep_of(source, columns, reads, held + products)
    first = replace(every, reads=(reads[0], reads[2]))
    second = replace(every, reads=(reads[3],), fold=dense.stacked_slices)
    return [replace(every, reads=tuple(reads[:2]), pair=(first, second), at_hand=_PAIRED_DEPTH)]


def _tiled(source: Source, columns: Columns, plain: Sweep) -> Sweep:
    """The same reads, from a copy of each task's entries that is made in the first."""
    extents, n_entries = source.extents, source.n_cells

    def memory(size: SlabSize) -> Memory:
        copies = (source.dtype != np.float64) + 2 * bool(columns.derived)
        scratch = sparse.scratch_bytes(2 * extents[0], n_entries, columns.width, copies)
        return plain.memory(size)._replace(state=n_entries * (source.cell_bytes + 4) + scratch)

    fold = Prepared(functools.partial(sparse.in_tiles, extents), sparse.tiled_slices)
    return replace(plain, fold=fold, memory=memory, at_hand=1)


def sweep_of(
    source: Source, columns: Columns, reads: Sequence[Read], held: int = 0, min_slices: int = 1
) -> Sweep:
    is_dense = isinstance(source, DenseSource)
    per_cell = 4e-11 if is_dense else 1.5e-10 * (len(source.shape) - 1)
    per_cell += 2e-9 * sum(source.shape) / max(source.n_cells, 1)
    return Sweep(
        dense.dense_slices if is_dense else sparse.sparse_slices,
        merge,
        functools.partial(_memory, source, columns, reads, held),
        whole_slices=reads[0].solves,
        min_slices=min_slices,
        seconds_per_cell=max(columns.width, 8) * per_cell,
        reads=tuple(reads),
        width=columns.width,
        sums=mttkrp_of,
    )


def mttkrp_of(
    partial: SlabSums, factors: list[Factor], read: Read, axis: int, objective: Objective
) -> np.ndarray:
    if axis == 0 and read.foresees:
        return dense.foreseen_sums(partial, [factors[n].matrix for n in sorted(read.targets)])
    if axis == 0:
        return partial.joined_rows(objective.extents[0])
    if len(read.targets) == 1:
        return partial.total
    total = partial.total.astype(np.float64, copy=False)
    return dense.narrowed(total, {n: factors[n].matrix for n in read.targets}, axis)


def _memory(
    source: Source, columns: Columns, reads: Sequence[Read], held: int, size: SlabSize
) -> Memory:
    width, row_bytes, extents = columns.width, 8 * columns.width, source.extents
    converts = source.dtype != np.float64  # float32 too, as its last read is in float64
    parts = 2 * bool(columns.derived)
    if isinstance(source, DenseSource):
        copies = (converts or not source.contiguous) + parts
        scratch = max(dense.scratch_bytes(size.extents, read, width, copies) for read in reads)
    else:
        scratch = sparse.scratch_bytes(size.extents[0], size.cells, width, converts + parts)
        scratch += 2 * sparse.table_rows(reads[0], extents) * row_bytes
        if source.dtype == np.float32:
            longest = max(*extents[1:], sparse.table_rows(reads[0], extents))
            scratch += sparse.carry_bytes(longest, source.n_cells, width)
    scratch = max(scratch, 3 * min(max(extents), BLOCK_ROWS) * row_bytes)  # a solve
    # The old factors and the new, and the slab mode's rows before and after they are joined.
    shared = 2 * (sum(extents) + extents[0]) * row_bytes
    partial = max(total_rows(read, extents) for read in reads) * row_bytes
    gram = 8 * columns.span**2  # two a factor, several in a solve
    return Memory(shared + held + 2 * len(extents) * gram, partial, scratch + 8 * gram)
