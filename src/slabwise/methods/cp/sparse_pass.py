"""A step's arithmetic on sparse slabs."""

from collections.abc import Iterator

import numpy as np

from slabwise.kernels.sparse import add_mttkrp, has_long_fibres
from slabwise.methods.cp.steps import Partial, Setup, Step, begin, solved_rows
from slabwise.methods.cp.update import Factor
from slabwise.store.sources import SparseSlab


def scratch_bytes(n_slices: int, n_entries: int, width: int, converts: bool) -> int:
    return 8 * (4 * n_slices * width + n_entries * converts)


def sparse_slices(
    slabs: Iterator[SparseSlab], factors: list[Factor], step: Step, setup: Setup
) -> Partial:
    partial, solve = begin(step, factors, setup)
    (target,), others = step.targets, [factor.matrix for factor in factors[1:]]
    for slices, offsets, coords, values in slabs:
        run = (offsets, coords, values.astype(setup.rule.dtype, copy=False), others)
        rows, fibres = factors[0].matrix[slices], has_long_fibres(coords)
        if step.solves or target == 0:
            rows = np.zeros((len(offsets) - 1, setup.width))
            add_mttkrp(*run, None, None, rows, fibres=fibres)
            rows = rows if solve is None else solved_rows(rows, solve, setup)
            partial.rows.append((slices, rows))
        if target > 0:
            add_mttkrp(*run, rows, target - 1, partial.total, fibres=fibres)
        del run
    return partial
