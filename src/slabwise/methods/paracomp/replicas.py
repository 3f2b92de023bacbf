"""PARACOMP's graph: one read into replicas, a fit of each, and their alignment.

One replica, the *pilot*, is fitted from several starts. Its anchor rows then give every other
replica a start, and the order and scale that its components must take.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.flow import Flow
from slabwise.engine.passes import Memory, Pass
from slabwise.kernels.rows import khatri_rao
from slabwise.kernels.survey import Survey
from slabwise.methods.compress.passes import Sums
from slabwise.methods.compress.replicas import Projection
from slabwise.methods.cp import cores
from slabwise.methods.cp.factors import directions
from slabwise.methods.cp.starts.algebraic import random_starts
from slabwise.methods.surveying import usable_norm

_BATCH_CELLS = 1 << 19
_SWEEPS = 300
_RETRIES = 2
_FAILED = 3.0  # times the typical residual
_EXACT = 1e-6  # a residual under this share of a replica is rounding
_LEAST_MATCH = 0.8  # of a component's anchors with the pilot's


class Fitting(NamedTuple):
    """``anchors`` counts each axis's shared rows. ``known`` is the data's survey, if it has one."""

    rank: int
    anchors: tuple[int, ...]
    n_replicas: int
    seed: int
    known: Survey | None


class Pilot(NamedTuple):
    anchors: list[np.ndarray]
    residual: float
    norm: float


class Aligned(NamedTuple):
    """For each replica: factors on the pilot's scale, its norm, its fit's residual, its match."""

    factors: list[np.ndarray]
    sizes: np.ndarray
    residuals: np.ndarray
    matches: np.ndarray

    def failed(self) -> np.ndarray:
        """Noise leaves about the same residual in every replica, whatever its share of signal."""
        typical = float(np.median(self.residuals))
        return _is_poor(self.residuals, self.sizes, typical) | ~(self.matches >= _LEAST_MATCH)


def _is_poor(residuals: np.ndarray, sizes: np.ndarray, typical: float) -> np.ndarray:
    return ~(residuals <= _FAILED * typical + _EXACT * sizes)


def _batch_size(widths: Sequence[int]) -> int:
    return max(_BATCH_CELLS // math.prod(widths), 1)


def fitting_memory(widths: Sequence[int], rank: int, count: int) -> Memory:
    batch = min(_batch_size(widths), count)
    fits = 8 * 4 * batch * math.prod(widths) + cores.fitting_bytes(widths, rank, batch)
    factors = 8 * count * rank * sum(widths)
    return Memory(3 * factors, 0, max(fits, cores.best_fit_bytes(widths, rank)))


def fit_replicas(
    flow: Flow,
    replicas: Pass[Sums],
    projections: list[Projection],
    modes: tuple[int, ...] | None,
    task: Fitting,
) -> Any:
    """The result is the data's norm, and all the replicas ``Aligned``."""
    sums = flow.reduce(replicas, flow.input(projections), task.n_replicas, modes)
    pilot = flow.call(fit_pilot, sums, task)
    step = min(_batch_size([p.width for p in projections]), -(-task.n_replicas // 4))
    batches = [
        flow.call(fit_batch, flow.call(take_batch, sums, first, first + step), pilot, task, first)
        for first in range(0, task.n_replicas, step)
    ]
    return flow.call(join_batches, pilot, batches)


def fit_pilot(sums: Sums, task: Fitting) -> Pilot:
    norm = usable_norm(task.known or sums.survey)
    (replica,), (size,) = cores.unit_tensors(sums.arrays[0][:1], norm)
    fit = cores.best_fit(replica, task.rank, np.random.default_rng(task.seed))
    anchors = [f[0, :count].copy() for f, count in zip(fit.factors, task.anchors, strict=True)]
    anchors[-1] *= size
    return Pilot(anchors, size * math.sqrt(fit.errors[0]), norm)


def take_batch(sums: Sums, first: int, last: int) -> np.ndarray:
    """A step of its own, so that only this much travels to the worker that fits it."""
    return sums.arrays[0][first:last]


def fit_batch(replicas: np.ndarray, pilot: Pilot, task: Fitting, first: int) -> Aligned:
    replicas, sizes = cores.unit_tensors(replicas, pilot.norm)
    fits = cores.fitted(replicas, _anchored_starts(replicas, pilot.anchors), _SWEEPS)
    rng = np.random.default_rng([task.seed, first])
    for _ in range(_RETRIES):
        poor = np.flatnonzero(_is_poor(sizes * np.sqrt(fits.errors), sizes, pilot.residual))
        if len(poor):
            starts = random_starts(replicas.shape[1:], task.rank, len(poor), rng)
            again = cores.fitted(replicas[poor], starts, _SWEEPS)
            better = again.errors < fits.errors[poor]
            fits.put(poor[better], again.taken(better))
    factors, matches = aligned(fits.factors, pilot.anchors)
    return Aligned(factors, sizes, sizes * np.sqrt(fits.errors), matches)


def _anchored_starts(replicas: np.ndarray, anchors: list[np.ndarray]) -> list[np.ndarray]:
    """Each axis's factor, from the fibres that pass through the anchors of all the others."""
    starts = []
    for axis, width in enumerate(replicas.shape[1:]):
        others = anchors[:axis] + anchors[axis + 1 :]
        corner = (slice(None), slice(None), *(slice(len(rows)) for rows in others))
        fibres = np.moveaxis(replicas, axis + 1, 1)[corner]
        inverse = np.linalg.pinv(directions(khatri_rao(others)))
        starts.append(directions(fibres.reshape(len(replicas), width, -1) @ inverse.T))
    return starts


def aligned(
    factors: Sequence[np.ndarray], anchors: Sequence[np.ndarray]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Stacks of factors, ordered and scaled to agree with ``anchors``, and each's worst match."""
    from scipy.optimize import linear_sum_assignment

    pairs = list(zip(factors, anchors, strict=True))
    cosines = np.prod(
        [np.abs(directions(a).T @ directions(f[:, : len(a)])) for f, a in pairs],
        axis=0,
    )
    orders = np.array([linear_sum_assignment(own, maximize=True)[1] for own in cosines])
    result = []
    for stack, wanted in pairs:
        stack = np.take_along_axis(stack, orders[:, None, :], axis=2)
        own = stack[:, : len(wanted)]
        squares = np.square(own).sum(axis=1, keepdims=True)
        result.append(
            stack * (own * wanted).sum(axis=1, keepdims=True) / np.where(squares, squares, 1)
        )
    return result, np.take_along_axis(cosines, orders[:, :, None], axis=2).min(axis=(1, 2))


def join_batches(pilot: Pilot, batches: list[Aligned]) -> tuple[float, Aligned]:
    factors, *scores = zip(*batches, strict=True)
    stacks = list(map(np.concatenate, zip(*factors, strict=True)))
    return pilot.norm, Aligned(stacks, *map(np.concatenate, scores))
