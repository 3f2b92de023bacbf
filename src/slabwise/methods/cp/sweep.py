"""One ALS sweep, and one MTTKRP, as flows for the engine."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.engine.flow import Flow
from slabwise.engine.threads import by_row_blocks
from slabwise.kernels.rows import aligned
from slabwise.methods.cp.dense_pass import narrowed
from slabwise.methods.cp.schemes import Scheme
from slabwise.methods.cp.steps import Partial, Setup, Step, joined_rows, merge
from slabwise.methods.cp.update import Factor, gram_of, with_gram


def sweep(flow: Flow, factors: Sequence[Factor], scheme: Scheme, setup: Setup) -> Any:
    """Update every factor once. The result is the list of new factors, by axis."""
    current = [flow.input(factor) for factor in factors]
    for step in scheme.steps:
        partial = flow.fold(scheme.fold, merge, current, step, setup)
        if step.solves:
            current[0] = flow.call(join_rows, partial, setup)
        for axis in step.targets:
            last = axis == scheme.steps[-1].targets[-1]
            current[axis] = flow.call(solve, partial, current, step, axis, setup, last)
    return flow.call(collect, *current)


def one_mttkrp(
    flow: Flow, factors: Sequence[Factor], scheme: Scheme, step: Step, setup: Setup
) -> Any:
    current = [flow.input(factor) for factor in factors]
    partial = flow.fold(scheme.fold, merge, current, step, setup)
    return flow.call(mttkrp_of, partial, [], step, step.targets[0], setup)


def mttkrp_of(
    partial: Partial, factors: list[Factor], step: Step, axis: int, setup: Setup
) -> np.ndarray:
    if axis == 0:
        return joined_rows(partial, setup, np.dtype(np.float64))
    if len(step.targets) == 1:
        return partial.total
    return narrowed(partial.total, {n: factors[n].matrix for n in step.targets}, axis)


def join_rows(partial: Partial, setup: Setup) -> Factor:
    return with_gram(joined_rows(partial, setup, setup.dtype), setup.lineup.span)


def solve(
    partial: Partial, factors: list[Factor], step: Step, axis: int, setup: Setup, last: bool
) -> Factor:
    mttkrp, old = mttkrp_of(partial, factors, step, axis, setup), factors[axis].matrix
    solver, matrix = setup.solver(factors, axis), aligned(mttkrp.shape, setup.dtype, zero=False)

    def update_block(rows: slice) -> tuple[np.ndarray, Any]:
        targets = mttkrp[rows].astype(np.float64, copy=False)
        matrix[rows] = solver(targets, old[rows])
        overlap = overlap_of(targets, matrix[rows]) if last else 0
        return gram_of(matrix[rows, : setup.lineup.span]), overlap

    grams, overlaps = zip(*by_row_blocks(update_block, len(matrix)), strict=True)
    overlap = functools.reduce(np.add, overlaps) if last else None
    return Factor(matrix, functools.reduce(np.add, grams), overlap)


def collect(*factors: Factor) -> list[Factor]:
    return list(factors)


def overlap_of(mttkrp: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ir,ir->r", mttkrp, matrix.astype(np.float64, copy=False))


def fits_of(factors: Sequence[Factor], overlap: np.ndarray, setup: Setup) -> list[float]:
    """Each model's ``1 - ‖X - M‖`` where ``‖X‖ = 1``, from ``⟨X, M⟩``. It costs no read."""
    squares = setup.lineup.squares(factors, overlap)
    return [
        1 - math.sqrt(max(1 - 2 * overlap[block].sum() / setup.norm + square, 0))
        for block, square in zip(setup.lineup.blocks, squares, strict=True)
    ]
