"""The passes over the rows, and the memory that they take."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.flow import Flow
from slabwise.engine.passes import Memory
from slabwise.kernels.regression import COLUMN_BYTES, Coding, add_rows
from slabwise.methods.regress.curvature import triangular
from slabwise.store.rows import RowSlab

_BLOCK_CELLS = 1 << 16  # of rows that NumPy converts or sums at a time


@dataclass(frozen=True)
class Passes:
    """The planner's view of a fit with ``width`` coefficients, and with or without a QR factor."""

    width: int
    with_factor: bool
    sample_bytes: int
    whole_slices, min_slices = False, 1

    @property
    def seconds_per_cell(self) -> float:
        return 2e-9

    def memory(self, size: SlabSize) -> Memory:
        factor = 8 * (self.width + 1) ** 2 * self.with_factor
        vectors = 1024 * self.width  # the solver's, and the coefficients' names
        blocks = 32 * max(_BLOCK_CELLS, self.width)
        return Memory(
            shared=16 * factor + vectors + 2 * self.sample_bytes,
            partial=factor + 16 * self.width,
            scratch=COLUMN_BYTES * (self.width + 3) + blocks,
        )


class Sums(NamedTuple):
    """The outputs of ``add_rows``."""

    totals: np.ndarray
    gradient: np.ndarray
    factor: np.ndarray


def build_sums(flow: Flow, *arguments: Any) -> Any:
    return flow.fold(sum_rows, merge_sums, *arguments)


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


def build_moments(flow: Flow, coding: Coding, width: int) -> Any:
    return flow.fold(sum_columns, add_moments, coding, width)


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


def add_moments(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left + right
