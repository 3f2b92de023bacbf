"""The passes over the rows, and the memory that they take."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from slabwise.engine.passes import Memory, Pass
from slabwise.kernels.regression import COLUMN_BYTES, Coding, add_rows
from slabwise.methods.regress.curvature import triangular
from slabwise.store.rows import RowSlab

_BLOCK_CELLS = 1 << 16  # of rows that NumPy converts or sums at a time


class Sums(NamedTuple):
    """The outputs of ``add_rows``."""

    totals: np.ndarray
    gradient: np.ndarray
    factor: np.ndarray


def sums_pass(width: int, with_factor: bool, sample_bytes: int) -> Pass[Sums]:
    """The pass of a fit with ``width`` coefficients, with or without room for a QR factor."""
    factor = 8 * (width + 1) ** 2 * with_factor
    vectors = 1024 * width  # the solver's, and the coefficients' names
    memory = Memory(
        shared=16 * factor + vectors + 2 * sample_bytes,
        partial=factor + 16 * width,
        scratch=COLUMN_BYTES * (width + 3) + 32 * max(_BLOCK_CELLS, width),
    )
    return Pass(sum_rows, merge_sums, lambda _: memory, seconds_per_cell=2e-9)


def sum_rows(
    slabs: Iterable[RowSlab],
    coding: Coding,
    positive: float | None,
    theta: np.ndarray,
    with_factor: bool,
) -> Sums:
    side = (len(theta) + 1) * with_factor
    sums = Sums(np.array([0, math.inf, -math.inf]), np.zeros(len(theta)), np.zeros((side, side)))
    for slab in slabs:
        x_is_ready = slab.x.dtype == np.float64 and slab.x.flags.aligned
        for x, y in _blocks(slab, _BLOCK_CELLS * (slab.x.shape[1] if x_is_ready else 1)):
            add_rows(x, y, coding, positive, theta, *sums)
    return sums


def _blocks(slab: RowSlab, cells: int) -> Iterator[RowSlab]:
    step = max(cells // slab.x.shape[1], 1)
    for start in range(0, len(slab.y), step):
        yield RowSlab(
            *(np.require(part[start : start + step], np.float64, ["A", "E"]) for part in slab)
        )


def merge_sums(left: Sums, right: Sums) -> Sums:
    (loss, least, most), (more, low, high) = left.totals, right.totals
    totals = np.array([loss + more, min(least, low), max(most, high)])
    factor = left.factor
    if len(factor):
        factor = triangular(np.vstack([factor, right.factor]))
    return Sums(totals, left.gradient + right.gradient, factor)


def sum_columns(slabs: Iterable[RowSlab], coding: Coding, width: int) -> np.ndarray:
    """The sums of the design's columns, and of their squares, as two rows."""
    sums, n = np.zeros((2, width)), len(coding.shifts)
    for x, _ in (block for slab in slabs for block in _blocks(slab, _BLOCK_CELLS)):
        z = (x[:, :n] - coding.shifts) * coding.scales
        sums[:, : coding.intercept] += len(x)
        sums[:, coding.intercept :][:, :n] += np.ones(len(z)) @ z, np.einsum("ij,ij->j", z, z)
        if len(coding.starts):
            places = coding.dummies[x[:, n:].astype(np.int64) + coding.starts]
            sums += np.bincount(places[places >= 0], minlength=width)
    return sums


MOMENTS = Pass(sum_columns, np.add)
