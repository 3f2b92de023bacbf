"""A step's arithmetic on sparse slabs."""

from collections.abc import Iterator

import numpy as np

from slabwise.kernels.sparse import Carry, add_mttkrp, carry_rows, has_long_fibres
from slabwise.methods.cp.steps import Partial, Setup, Step, begin, solved_rows
from slabwise.methods.cp.update import Factor
from slabwise.store.sources import SparseSlab


def scratch_bytes(n_slices: int, n_entries: int, width: int, copies: int) -> int:
    return 8 * (4 * n_slices * width + n_entries * copies)


def carry_bytes(n_rows: int, n_entries: int, width: int) -> int:
    """What a float32 total and its carry take, beyond a float64 total."""
    return max(8 * width * carry_rows(n_rows, n_entries) - (3 * width - 5) * n_rows, 0)


def sparse_slices(
    slabs: Iterator[SparseSlab], factors: list[Factor], step: Step, setup: Setup
) -> Partial:
    partial, solve = begin(step, factors, setup, setup.dtype)
    carry = Carry(partial.total, setup.n_entries) if setup.dtype == np.float32 else None
    (target,) = step.targets
    for slices, offsets, coords, values in slabs:
        runs = [
            ((offsets, coords, part, [f.matrix[:, columns] for f in factors[1:]]), columns)
            for part, columns in setup.lineup.parts(values.astype(setup.dtype, copy=False))
        ]
        rows, fibres = factors[0].matrix[slices], has_long_fibres(coords)
        if step.solves or target == 0:
            mttkrp = np.zeros((len(offsets) - 1, setup.width))
            for run, columns in runs:
                add_mttkrp(*run, None, None, mttkrp[:, columns], fibres=fibres)
            rows = mttkrp if solve is None else solved_rows(mttkrp, rows, solve, setup)
            partial.rows.append((slices, rows))
        if target > 0:
            for run, columns in runs:
                total = partial.total[:, columns]
                add_mttkrp(*run, rows[:, columns], target - 1, total, fibres=fibres, carry=carry)
        del runs, run
    if carry is not None:
        carry.settle()
    return partial
