"""A read's arithmetic on sparse slabs."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from slabwise.kernels.rows import khatri_rao, realigned
from slabwise.kernels.sparse import (
    KEPT_BYTES,
    Carry,
    FibreSums,
    add_mttkrp,
    carry_rows,
    has_long_fibres,
)
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.mttkrp.partials import SlabSums, Updater
from slabwise.methods.cp.objective import Objective, Read
from slabwise.store.sources import SparseSlab

_MOST_JOINED = 8192  # rows: a longer table falls out of the cache
_ENTRIES_A_ROW = 32  # with fewer, making and narrowing the table costs what it saves
_LEAST_ENTRIES = 100_000  # a smaller tensor would not earn back the compiling of further kernels


def scratch_bytes(n_slices: int, n_entries: int, width: int, copies: int) -> int:
    return 8 * (4 * n_slices * width + n_entries * copies) + KEPT_BYTES * n_entries


def carry_bytes(n_rows: int, n_entries: int, width: int) -> int:
    """What a float32 total and its carry take, beyond a float64 total."""
    return max(8 * width * carry_rows(n_rows, n_entries) - (3 * width - 5) * n_rows, 0)


def short_runs(extents: Sequence[int], n_entries: int) -> list[tuple[int, ...]]:
    """The axes but the slab mode, with neighbours joined while they have few cells together.

    Such a run has one table of products, so an entry fetches one row for it and one read serves it.
    """
    most = min(_MOST_JOINED, n_entries // _ENTRIES_A_ROW) if n_entries >= _LEAST_ENTRIES else 0
    runs = [(1,)]
    for axis in range(2, len(extents)):
        if math.prod(extents[runs[-1][0] : axis + 1]) <= most:
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs


def table_rows(read: Read, extents: Sequence[int]) -> int:
    return sum(math.prod(extents[axis] for axis in run) for run in read.runs if len(run) > 1)


def _table(matrices: list[np.ndarray]) -> np.ndarray:
    if len(matrices) == 1:
        return matrices[0]
    return realigned(khatri_rao(matrices)).reshape(*map(len, matrices), -1)


def sparse_slices(
    slabs: Iterator[SparseSlab],
    factors: list[Factor],
    read: Read,
    objective: Objective,
    updater: Updater,
) -> SlabSums:
    dtype, width = objective.dtype, objective.columns.width
    runs = read.runs or [(axis,) for axis in range(1, len(factors))]
    tables = [_table([factors[axis].matrix for axis in run]) for run in runs]
    target = None if read.targets == (0,) else runs.index(read.targets)
    partial = SlabSums.empty(read, objective, dtype)
    update = updater(factors, 0, objective) if read.solves else None
    carry = Carry(partial.total, objective.n_entries) if dtype == np.float32 else None
    for slices, offsets, coords, values in slabs:
        rows, fibres, parts = factors[0].matrix[slices], has_long_fibres(coords, tables[-1]), []
        keeps = fibres and read.solves and target != len(runs) - 1
        kept = FibreSums.empty(len(values) * keeps, width, dtype)
        for part, own in objective.loss.parts(values.astype(dtype, copy=False), objective.columns):
            run = (offsets, coords, part, [table[..., own] for table in tables])
            sums = kept._replace(rows=kept.rows[:, own])
            parts.append((functools.partial(add_mttkrp, *run, fibres=fibres, kept=sums), own))
        if read.solves or target is None:
            mttkrp = np.zeros((len(offsets) - 1, width))
            for add, own in parts:
                add(None, None, mttkrp[:, own])
            rows = partial.add_rows(slices, mttkrp, rows, update)
        if target is not None:
            for add, own in parts:
                add(rows[:, own], target, partial.total[:, own], carry=carry)
        del parts, add, run, part, kept, sums
    if carry is not None:
        carry.settle()
    return partial
