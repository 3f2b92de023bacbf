"""Damped Gauss-Newton steps, which move all factors at once and so cross the swamps of ALS.

A step needs one MTTKRP of the residual for each mode. Its matrix ``JᵀJ`` needs no data at all.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from slabwise.store.matrices import squared_lengths

Matrices = list[np.ndarray]
Slopes = Callable[[Matrices], tuple[float, Matrices]]
"""A model's squared error, and for each axis the MTTKRP of its residual."""

_FIRST_DAMPING = 1e-3
_LEAST_DAMPING = 1e-13
_MOST_DAMPING = 1e4
ROUNDING = 2e-15  # of a squared error
_DOUBT = 20  # by which the gains may shrink more slowly than they last did
_CG_STEPS = 30
_CG_TOLERANCE = 1e-4  # of the squared residual


class Found(NamedTuple):
    """A model of a tensor of norm 1, its penalised squared error, and the damping to go on with."""

    matrices: Matrices
    cost: float = math.inf
    damping: float = _FIRST_DAMPING


class Surface(NamedTuple):
    """What to descend: the data, the ``share`` of its cells that is observed, and a ridge.

    ``caution`` adds a ridge in proportion to the error, so that it fades as the fit gets good. It
    keeps components from growing without end, in the gaps or by cancelling each other. ``outside``
    is the squared error that no model can remove: what a core has lost of the data.
    """

    slopes: Slopes
    share: float = 1.0
    ridge: float = 0.0
    caution: float = 0.0
    outside: float = 0.0

    def at(self, matrices: Matrices) -> tuple[float, Matrices, float]:
        """The cost, its slopes, and the ridge that holds there."""
        error, slopes = self.slopes(matrices)
        if not (self.ridge or self.caution):
            return error + self.outside, slopes, 0.0
        size = sum(float(np.vdot(matrix, matrix)) for matrix in matrices)
        strength = self.ridge + self.caution * max(error, 0)
        ridge = strength / (1 + self.caution * size)
        slopes = [slope - ridge * matrix for slope, matrix in zip(slopes, matrices, strict=True)]
        return error + self.outside + strength * size, slopes, ridge


def gauss_newton(surface: Surface, start: Found, n_steps: int, tol: float) -> Found:
    """Step until under ``tol`` of fit seems to be left. The last step is taken on trust."""
    matrices, damping, growth = evened(start.matrices), start.damping, 3
    (cost, slopes, ridge), gained = surface.at(matrices), 0.0
    for _ in range(n_steps):
        moves, promised = _step(matrices, slopes, surface.share, ridge, damping)
        if not math.isfinite(promised) or damping > _MOST_DAMPING:
            break
        trial = evened(list(map(np.add, matrices, moves)))
        left = promised * min(1, _DOUBT * promised / gained) if gained > 0 else promised
        if left < 2 * tol * math.sqrt(max(cost, 0)) + ROUNDING:
            return Found(trial, cost - promised, min(damping, _FIRST_DAMPING))
        there = surface.at(trial)
        if (ratio := (gained := cost - there[0]) / promised) > 0:
            matrices, (cost, slopes, ridge), growth = trial, there, 3
            damping = max(damping * max(1 - (2 * min(ratio, 1) - 1) ** 3, 0.2), _LEAST_DAMPING)
        else:
            damping, growth = max(damping, _FIRST_DAMPING / 1000) * growth, 2 * growth
    return Found(matrices, cost, min(damping, _FIRST_DAMPING))


def evened(matrices: Sequence[np.ndarray]) -> Matrices:
    """The same model with each weight spread evenly over the modes."""
    lengths = np.sqrt(list(map(squared_lengths, matrices)))
    scales = np.prod(lengths ** (1 / len(lengths)), axis=0) / np.where(lengths > 0, lengths, 1)
    return list(map(np.multiply, matrices, scales))


def gram_products(grams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (N, R, R) Gram matrices, the products of all but one, and of all but two (or zeros)."""
    axes, (others, distinct) = np.arange(len(grams)), _other_axes(len(grams))
    pairs = grams[others].prod(axis=2) * distinct
    return pairs[axes, axes - 1] * grams[axes - 1], pairs


@functools.cache
def _other_axes(ndim: int) -> tuple[np.ndarray, np.ndarray]:
    axes = range(ndim)
    others = [[[k for k in axes if k not in (n, m)][: ndim - 2] for m in axes] for n in axes]
    return np.array(others, int), 1 - np.eye(ndim)[:, :, None, None]


def _step(
    matrices: Matrices, slopes: Matrices, share: float, ridge: float, damping: float
) -> tuple[Matrices, float]:
    """The moves that solve ``(JᵀJ + damping) moves = slopes``, and the gain that they promise.

    Outside the span of a factor the modes do not interact, and the move is that of ALS. Inside,
    the unknowns are only rank × rank for each mode, however long it is.
    """
    ndim, rank = len(matrices), matrices[0].shape[1]
    spans, inner, targets = [], np.zeros((ndim, rank, rank)), np.zeros((ndim, rank, rank))
    for n, (matrix, slope) in enumerate(zip(matrices, slopes, strict=True)):
        span, inner[n, : len(matrix)] = np.linalg.qr(matrix)
        targets[n, : len(matrix)] = span.T @ slope
        spans.append(span)
    own, pairs = (share * product for product in gram_products(inner.mT @ inner))
    diagonals = np.einsum("nrr->nr", own)
    # What JᵀJ leaves out of the Hessian grows with this power of a component's weight.
    added = damping * (diagonals + 1e-12) ** ((ndim - 2) / (2 * ndim - 2))
    diagonals += added + ridge
    inverses = np.linalg.inv(own)

    def product(moves: np.ndarray) -> np.ndarray:
        return moves @ own + inner @ np.einsum("nmrs,mrs->nrs", pairs, moves.mT @ inner)

    coupled = _conjugate_gradients(product, targets, inverses) - targets @ inverses
    moves, promised = [], 0.0
    for n, (span, slope) in enumerate(zip(spans, slopes, strict=True)):
        moves.append(slope @ inverses[n] + span @ coupled[n, : span.shape[1]])
        promised += float(np.vdot(moves[n], slope + moves[n] * added[n]))
    return moves, promised


def _conjugate_gradients(
    product: Callable[[np.ndarray], np.ndarray], targets: np.ndarray, inverses: np.ndarray
) -> np.ndarray:
    solution, residual = np.zeros_like(targets), targets.copy()
    direction = residual @ inverses
    first = size = np.vdot(residual, direction)
    for _ in range(_CG_STEPS):
        image = product(direction)
        if not (size > _CG_TOLERANCE * first and (curvature := np.vdot(direction, image)) > 0):
            break
        solution += size / curvature * direction
        residual -= size / curvature * image
        smoothed = residual @ inverses
        size, before = np.vdot(residual, smoothed), size
        direction = smoothed + size / before * direction
    return solution
