"""CP of small tensors in memory, many fits at a time: replicas, or several starts on one core.

Every array has a first axis for the fits. One call into NumPy serves them all, where a fit by
itself would spend its time on calls.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabwise.kernels.chains import chain
from slabwise.kernels.rows import khatri_rao
from slabwise.methods.compress.cores import hosvd
from slabwise.methods.cp.small_starts import varied_starts

_RIDGE = 1e-13  # keeps a singular Gram product solvable; columns have norm 1
_ROUNDING = 2e-15  # of a squared error
_TOL = 1e-7  # the gain of a sweep, as a share of the squared error
_EXTRA_COLUMNS = 10
_ROUNDS = ((8, 150), (3, 600), (1, 2000))  # the starts that go on, and for how many sweeps


class Fits(NamedTuple):
    """Factors (fits, length, rank), and squared errors. The last factor holds the weights."""

    factors: list[np.ndarray]
    errors: np.ndarray

    def taken(self, chosen: np.ndarray | slice) -> "Fits":
        return Fits([factor[chosen] for factor in self.factors], self.errors[chosen])

    def put(self, places: np.ndarray, others: "Fits") -> None:
        for mine, theirs in zip(
            [*self.factors, self.errors], [*others.factors, others.errors], strict=True
        ):
            mine[places] = theirs


def fitted(tensors: np.ndarray, starts: Sequence[np.ndarray], n_sweeps: int) -> Fits:
    """ALS with momentum, on tensors of norm 1: one for each start, or one for all.

    A sweep that raises the error is thrown away, and the momentum starts again.
    """
    result = _swept(tensors, starts)
    running = np.arange(len(result.errors))
    now, before, streaks = result.taken(running), result.factors, np.zeros(len(running))
    for _ in range(n_sweeps - 1):
        push = (streaks / (streaks + 3))[:, None, None]
        ahead = [new + push * (new - old) for new, old in zip(now.factors, before, strict=True)]
        trial = _swept(tensors, ahead)
        gains = now.errors - trial.errors
        slow = ~(gains > _TOL * now.errors + _ROUNDING)
        worse = np.flatnonzero(~(gains > -_ROUNDING))
        trial.put(worse, now.taken(worse))
        done = slow & (streaks == 0)
        now, before, streaks = trial, now.factors, np.where(slow, 0, streaks + 1)
        if done.any():
            result.put(running[done], now.taken(done))
            running, now, streaks = running[~done], now.taken(~done), streaks[~done]
            before = [factor[~done] for factor in before]
            tensors = tensors if len(tensors) == 1 else tensors[~done]
        if not len(running):
            break
    result.put(running, now)
    return result


def _swept(tensors: np.ndarray, starts: Sequence[np.ndarray]) -> Fits:
    """One sweep. A product with one half of the axes serves every axis of the other half."""
    factors, shape, rank = list(starts), tensors.shape[1:], starts[0].shape[2]
    grams = [factor.mT @ factor for factor in factors]
    left, right = range(_middle(shape)), range(_middle(shape), len(shape))
    matrices = tensors.reshape(len(tensors), math.prod(shape[: left.stop]), -1)
    for kept, summed, matrix in ((left, right, matrices), (right, left, matrices.mT)):
        partial = matrix @ khatri_rao([factors[axis] for axis in summed])
        for axis in kept:
            mttkrp = _narrowed(partial, factors[kept.start : axis], factors[axis + 1 : kept.stop])
            gram = math.prod(grams[:axis] + grams[axis + 1 :], start=np.ones((1, rank, rank)))
            ridge = _RIDGE * np.einsum("brr->br", gram)[:, None] + np.finfo(float).tiny ** 0.5
            factor = np.linalg.solve(gram + ridge * np.eye(rank), mttkrp.mT).mT
            if axis < len(shape) - 1:
                factor = unit_columns(factor)
            factors[axis], grams[axis] = factor, factor.mT @ factor
    errors = 1 - 2 * (mttkrp * factor).sum(axis=(1, 2)) + (gram * grams[-1]).sum(axis=(1, 2))
    return Fits(factors, np.maximum(errors, 0))


def _middle(shape: Sequence[int]) -> int:
    return min(range(1, len(shape)), key=lambda n: max(math.prod(shape[:n]), math.prod(shape[n:])))


def _narrowed(partial: np.ndarray, before: list[np.ndarray], after: list[np.ndarray]) -> np.ndarray:
    count, _, rank = partial.shape
    if before:
        rows = khatri_rao(before)
        partial = np.einsum("bpir,bpr->bir", partial.reshape(count, rows.shape[1], -1, rank), rows)
    if after:
        rows = khatri_rao(after)
        partial = np.einsum("biqr,bqr->bir", partial.reshape(count, -1, rows.shape[1], rank), rows)
    return partial


def unit_columns(factors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("...ir,...ir->...r", factors, factors))[..., None, :]
    return factors / np.where(lengths > 0, lengths, 1)


def unit_tensors(tensors: np.ndarray, norm: float) -> tuple[np.ndarray, np.ndarray]:
    """Copies of norm 1, and the norms that they had as shares of ``norm``."""
    flat = tensors.reshape(len(tensors), -1) / norm
    sizes = np.sqrt(np.einsum("bi,bi->b", flat, flat))
    flat /= np.where(sizes > 0, sizes, 1)[:, None]
    return flat.reshape(tensors.shape), sizes


def best_fit(x: np.ndarray, rank: int, rng: np.random.Generator) -> Fits:
    """The best of several starts on one tensor of norm 1. They run on its Tucker core."""
    widths = tuple(min(length, rank + _EXTRA_COLUMNS) for length in x.shape)
    if widths != x.shape:
        bases = hosvd(x, widths)
        core = chain(x, bases)
        inner = best_fit(core / (np.linalg.norm(core) or 1), rank, rng).factors
        return fitted(x[None], list(map(np.matmul, bases, inner)), _ROUNDS[0][1])
    fits = Fits(varied_starts(x, rank, _ROUNDS[0][0], rng), np.zeros(_ROUNDS[0][0]))
    x = np.ascontiguousarray(x)[None]
    for count, n_sweeps in _ROUNDS:
        fits = fitted(x, fits.taken(np.argsort(fits.errors)[:count]).factors, n_sweeps)
    return fits


def fitting_bytes(shape: Sequence[int], rank: int, count: int) -> int:
    """What ``fitted`` needs for that many fits, beside their tensors."""
    sides = math.prod(shape[: _middle(shape)]) + math.prod(shape[_middle(shape) :])
    return 8 * count * rank * (3 * sides + 8 * sum(shape) + 4 * len(shape) * rank)


def best_fit_bytes(shape: Sequence[int], rank: int) -> int:
    widths = [min(length, rank + _EXTRA_COLUMNS) for length in shape]
    starts = max(fitting_bytes(widths, rank, _ROUNDS[0][0]), fitting_bytes(shape, rank, 1))
    return 8 * (3 * math.prod(shape) + 4 * max(shape) ** 2) + starts
