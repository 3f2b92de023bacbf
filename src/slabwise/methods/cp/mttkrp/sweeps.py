"""The ways to arrange a sweep's MTTKRPs as reads, and the memory that each takes."""

import functools
from collections.abc import Sequence

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory
from slabwise.engine.threads import BLOCK_ROWS
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.mttkrp import dense, sparse
from slabwise.methods.cp.mttkrp.partials import SlabSums, merge, total_rows
from slabwise.methods.cp.objective import Columns, Objective, Read, Sweep
from slabwise.store.sources import DenseSource, Source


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
        sweeps += [grouped(groups) for groups in _halves(order, extents)[:1]]
    sweeps += [grouped([[axis] for axis in order])] * by_row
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
    if axis == 0:
        return partial.joined_rows(objective.extents[0])
    if len(read.targets) == 1:
        return partial.total
    return dense.narrowed(partial.total, {n: factors[n].matrix for n in read.targets}, axis)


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
        if source.dtype == np.float32:
            scratch += sparse.carry_bytes(max(extents[1:]), source.n_cells, width)
    scratch = max(scratch, 3 * min(max(extents), BLOCK_ROWS) * row_bytes)  # a solve
    # The old factors and the new, and the slab mode's rows before and after they are joined.
    shared = 2 * (sum(extents) + extents[0]) * row_bytes
    partial = max(total_rows(read, extents) for read in reads) * row_bytes
    gram = 8 * columns.span**2  # two a factor, several in a solve
    return Memory(shared + held + 2 * len(extents) * gram, partial, scratch + 8 * gram)
