"""One ALS sweep, and one MTTKRP, as flows for the engine."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.engine.flow import Flow
from slabwise.methods.cp.dense_pass import narrowed
from slabwise.methods.cp.schemes import Scheme
from slabwise.methods.cp.steps import Partial, Setup, Step, joined_rows, merge
from slabwise.methods.cp.update import Factor, gram_product, updated, with_gram


def sweep(flow: Flow, factors: Sequence[Factor], scheme: Scheme, setup: Setup) -> Any:
    """Update every factor once. The result is the list of new factors, by axis."""
    current = [flow.input(factor) for factor in factors]
    for step in scheme.steps:
        partial = flow.fold(scheme.fold, merge, current, step, setup)
        if step.solves:
            current[0] = flow.call(join_rows, partial, setup)
        for axis in step.targets:
            current[axis] = flow.call(solve, partial, current, step, axis, setup)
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
    return with_gram(joined_rows(partial, setup, setup.rule.dtype))


def solve(partial: Partial, factors: list[Factor], step: Step, axis: int, setup: Setup) -> Factor:
    mttkrp = mttkrp_of(partial, factors, step, axis, setup)
    return updated(mttkrp, gram_product(factors, axis), setup.rule)


def collect(*factors: Factor) -> list[Factor]:
    return list(factors)


def fit_of(factors: Sequence[Factor], inner: float) -> float:
    """``1 - ‖X - M‖`` where ``‖X‖ = 1``, from ``inner = ⟨X, M⟩``. It costs no read."""
    return 1 - math.sqrt(max(1 - 2 * inner + float(gram_product(factors).sum()), 0))
