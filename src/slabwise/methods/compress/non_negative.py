"""The non-negative Tucker model nearest to an unbounded one, found in memory.

The unbounded model stands in for the data (Zhou, Cichocki, Zhao and Xie, 2015), so a sweep of
coordinate descent reads nothing. Sweeps are extrapolated, and start anew when the misfit rises.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from slabwise.kernels.chains import chain, unfolded
from slabwise.kernels.kronecker import descend_kronecker
from slabwise.methods.compress.networks import Tucker

_N_STARTS = 3
_TRIAL_SWEEPS = 40
_MOST_SWEEPS = 1000
_SETTLED = 1e-6  # the gain in fit of ten sweeps
_PASSES = 5


def nearest_non_negative(data: Tucker, ranks: Sequence[int], rng: np.random.Generator) -> Tucker:
    data = data.orthonormal()
    trials = [_swept(data, start, _TRIAL_SWEEPS) for start in _starts(data, ranks, rng)]
    return _swept(data, min(trials, key=lambda trial: trial[0])[1], _MOST_SWEEPS)[1]


def unit_columns(model: Tucker) -> Tucker:
    """The same tensor. A column of zeros becomes an even one, which the core does not use."""
    norms = [np.linalg.norm(factor, axis=0) for factor in model.factors]
    factors = [
        np.where(own > 0, factor / np.where(own > 0, own, 1), len(factor) ** -0.5)
        for factor, own in zip(model.factors, norms, strict=True)
    ]
    return Tucker(model.core * functools.reduce(np.multiply.outer, norms), factors)


def sweep_bytes(ranks: Sequence[int]) -> int:
    split = _split(ranks)
    return 2 * 8 * (math.prod(ranks[:split]) ** 2 + math.prod(ranks[split:]) ** 2)


def _split(ranks: Sequence[int]) -> int:
    """Where to unfold the core, so that the two sides of its Hessian are smallest."""
    return min(range(1, len(ranks)), key=lambda n: math.prod(ranks[:n]) + math.prod(ranks[n:]))


def _starts(data: Tucker, ranks: Sequence[int], rng: np.random.Generator) -> Iterator[Tucker]:
    """The heavier side of each singular vector, and then random factors."""
    leading = [factor[:, :rank] for factor, rank in zip(data.factors, ranks, strict=True)]
    factors = [np.maximum(own * np.sign((own * abs(own)).sum(axis=0)), 0) for own in leading]
    for _ in range(_N_STARTS):
        core, factors = unit_columns(Tucker(rng.random(ranks), factors))
        energy = np.vdot(chain(core, Tucker(core, factors).grams()), core)
        yield Tucker(core * np.linalg.norm(data.core) / math.sqrt(energy or 1), factors)
        factors = [rng.random(own.shape) ** 4 for own in leading]


def _swept(data: Tucker, model: Tucker, n_sweeps: int) -> tuple[float, Tucker]:
    errors, before, streak = [math.inf], model, 0
    for _ in range(n_sweeps):
        pairs = zip(model.arrays, before.arrays, strict=True)
        *factors, core = (np.maximum(a + streak / (streak + 3) * (a - b), 0) for a, b in pairs)
        error, moved = _sweep(data, Tucker(core, factors))
        if error <= errors[-1]:
            before, model, streak = model, moved, streak + 1
        else:
            streak = 0
        errors.append(min(error, errors[-1]))
        if len(errors) > 10 and errors[-11] - errors[-1] < _SETTLED:
            break
    return errors[-1], model


def _sweep(data: Tucker, model: Tucker) -> tuple[float, Tucker]:
    """Update each factor and then the core. Gives the distance from ``data`` too."""
    core, factors = model
    turns, grams = [a.T @ b for a, b in zip(data.factors, factors, strict=True)], model.grams()
    for axis, basis in enumerate(data.factors):
        others = chain(data.core, {n: turn for n, turn in enumerate(turns) if n != axis})
        target = basis @ (unfolded(others, axis) @ unfolded(core, axis).T)
        new = descend_kronecker(None, model.curvature(axis, grams), target, factors[axis], _PASSES)
        factors[axis], turns[axis], grams[axis] = new, basis.T @ new, new.T @ new
    split, target = _split(core.shape), chain(others, {axis: turns[axis]})
    left, right = (functools.reduce(np.kron, own) for own in (grams[:split], grams[split:]))
    target, flat = target.reshape(len(left), -1), core.reshape(len(left), -1)
    flat = descend_kronecker(left, right, target, flat, _PASSES)
    squares = np.vdot(data.core, data.core) + np.vdot(left @ flat @ right - 2 * target, flat)
    return math.sqrt(max(squares, 0)), unit_columns(Tucker(flat.reshape(core.shape), factors))
