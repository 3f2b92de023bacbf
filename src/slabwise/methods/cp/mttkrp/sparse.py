"""A read's arithmetic on sparse slabs."""

from collections.abc import Iterator

import numpy as np

from slabwise.kernels.sparse import Carry, add_mttkrp, carry_rows, has_long_fibres
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.mttkrp.partials import SlabSums, Updater
from slabwise.methods.cp.objective import Objective, Read
from slabwise.store.sources import SparseSlab


def scratch_bytes(n_slices: int, n_entries: int, width: int, copies: int) -> int:
    return 8 * (4 * n_slices * width + n_entries * copies)


def carry_bytes(n_rows: int, n_entries: int, width: int) -> int:
    """What a float32 total and its carry take, beyond a float64 total."""
    return max(8 * width * carry_rows(n_rows, n_entries) - (3 * width - 5) * n_rows, 0)


def sparse_slices(
    slabs: Iterator[SparseSlab],
    factors: list[Factor],
    read: Read,
    objective: Objective,
    updater: Updater,
) -> SlabSums:
    (target,), dtype = read.targets, objective.dtype
    partial = SlabSums.empty(read, objective, dtype)
    update = updater(factors, 0, objective) if read.solves else None
    carry = Carry(partial.total, objective.n_entries) if dtype == np.float32 else None
    for slices, offsets, coords, values in slabs:
        runs = [
            ((offsets, coords, part, [f.matrix[:, columns] for f in factors[1:]]), columns)
            for part, columns in objective.loss.parts(
                values.astype(dtype, copy=False), objective.columns
            )
        ]
        rows, fibres = factors[0].matrix[slices], has_long_fibres(coords)
        if read.solves or target == 0:
            mttkrp = np.zeros((len(offsets) - 1, objective.columns.width))
            for run, columns in runs:
                add_mttkrp(*run, None, None, mttkrp[:, columns], fibres=fibres)
            rows = partial.add_rows(slices, mttkrp, rows, update)
        if target > 0:
            for run, columns in runs:
                total = partial.total[:, columns]
                add_mttkrp(*run, rows[:, columns], target - 1, total, fibres=fibres, carry=carry)
        del runs, run
    if carry is not None:
        carry.settle()
    return partial
