"""Losses that are not sums of squares. A read bounds the loss from above by a simpler one, which
touches it at the factors that were read with. So whatever lowers the bound lowers the loss.
"""

import copy
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory
from slabwise.engine.runs import Run
from slabwise.engine.threads import BLOCK_ROWS, by_row_blocks
from slabwise.kernels.rows import aligned, khatri_rao, padded_width
from slabwise.kernels.sparse import add_mttkrp
from slabwise.methods.compress.dense_blocks import block_extents, blocks
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.losses.cells import SCRATCH_BYTES
from slabwise.methods.cp.mttkrp.halves import half_rows, halves, narrowed_half
from slabwise.methods.cp.mttkrp.sweeps import update_order
from slabwise.methods.cp.objective import Columns, Loss, Objective, Read, Sweep
from slabwise.store.sources import DenseSlab, DenseSource, Source, SparseSlab

_BLOCK_CELLS = 1 << 17  # a block and its model stay in the cache, yet outweigh the calls on them
_RUN_ENTRIES = 1 << 15

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A run of slices: ``(offsets, coords, values)``."""


@dataclass
class CellRows:
    """By axis, the rows that some cells have: of the ``factors``, and of the ``sums`` if wanted."""

    factors: list[np.ndarray]
    sums: list[np.ndarray | None]
    _halves: dict[Read, np.ndarray] = field(default_factory=dict)

    def cut(self, *index: Any) -> "CellRows":
        """With an index for each axis, or one for all."""
        own = index * len(self.sums) if len(index) == 1 else index
        sums = (None if s is None else s[n] for s, n in zip(self.sums, own, strict=True))
        return CellRows([f[n] for f, n in zip(self.factors, own, strict=True)], list(sums))

    def _half(self, read: Read) -> np.ndarray:
        """The Khatri-Rao product of some axes' rows. The model and the sums both need it."""
        if read not in self._halves:
            self._halves[read] = khatri_rao([self.factors[axis] for axis in read.targets])
        return self._halves[read]

    def means(self, unit: float) -> np.ndarray:
        """The model's cells."""
        left, right = map(self._half, halves(shape := tuple(map(len, self.factors))))
        left, right = (left * unit, right) if len(left) < len(right) else (left, right * unit)
        return (left @ right.T).reshape(shape)

    def mttkrps(self, cells: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each axis that is wanted: its sums, its rows, and the MTTKRP of ``cells``."""
        left, right = halves(cells.shape)
        flat = cells.reshape(math.prod(cells.shape[: len(left.targets)]), -1)
        for read, other, matrix in ((left, right, flat), (right, left, flat.T)):
            half = None
            for axis in read.targets:
                if (sums := self.sums[axis]) is not None:
                    half = matrix @ self._half(other) if half is None else half
                    yield sums, self.factors[axis], narrowed_half(half, self.factors, read, axis)

    def add_mttkrps(self, run: Entries, values: np.ndarray) -> None:
        first, *rest = self.factors
        for axis, sums in enumerate(self.sums):
            if sums is not None:
                add_mttkrp(
                    *run[:2], values, rest, first, axis - 1 if axis else None, sums, fibres=False
                )


class Majorised(Loss):
    """``null`` is the deviance of the best constant, against which the fit is measured."""

    lags = True
    name: str

    def __init__(self, norm: float = 1.0, gaps: bool = False) -> None:
        super().__init__(norm)
        self.gaps, self.null = gaps, norm

    @abstractmethod
    def deviances(self, x: np.ndarray, m: Any) -> np.ndarray:
        """Of each cell, in the data's units."""

    @abstractmethod
    def n_derived(self, rank: int) -> int:
        """The count of columns that a model derives from its own."""

    @abstractmethod
    def add_cells(self, cells: np.ndarray, own: CellRows, derived: CellRows | None) -> Any:
        """Add one model's sums for a dense block. Gives its deviance, and its sum of ``m``."""

    @abstractmethod
    def add_entries(self, run: Entries, own: CellRows, derived: CellRows | None) -> Any:
        """The same for listed cells."""

    def check(self, run: Run) -> None:
        """Refuse the first cell that no model can give."""

    def changed(self, **fields: Any) -> Self:
        vars(other := copy.copy(self)).update(fields)
        return other

    def columns(self, ranks: tuple[int, ...]) -> Columns:
        return _apart(ranks, tuple(map(self.n_derived, ranks)))

    def sweeps(
        self, source: Source, ranks: tuple[int, ...], by_row: bool, held: int
    ) -> list[Sweep]:
        """With no derived columns, one read's sums serve every axis."""
        columns, order = self.columns(ranks), update_order(source)
        ways = [[Read(tuple(order))]] * (not columns.derived) + [[Read((n,)) for n in order]]
        return [
            Sweep(
                gather,
                merge,
                functools.partial(_memory, source, columns, reads, held),
                seconds_per_cell=2e-9 + columns.width * len(order) * 1e-10,
                reads=tuple(reads),
                width=columns.width,
                sums=sums_of,
                measure=measure_of,
            )
            for reads in ways
        ]

    def unobserved(self, factor: Factor, columns: Columns) -> np.ndarray:
        if not columns.derived:
            return super().unobserved(factor, columns)
        return np.flatnonzero(factor.matrix[:, columns.derived[-1]] == 0)

    def derive(self, rows: np.ndarray, columns: Columns, sums: np.ndarray | None = None) -> None:
        for count in columns.derived[-1:]:
            rows[:, count] = 1 if sums is None else sums[:, count] > 0

    def fits(self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns) -> list[float]:
        return (1 - self.measured(factors, overlap, columns) / self.null).tolist()

    def misfits(self, factors: Sequence[Factor], overlap: np.ndarray, columns: Columns) -> list:
        return (self.measured(factors, overlap, columns) / self.norm / self.norm).tolist()

    def measured(
        self, factors: Sequence[Factor], measure: np.ndarray, columns: Columns
    ) -> np.ndarray:
        """Each model's deviance."""
        return np.maximum(measure[:, 0], 0)


@functools.lru_cache(maxsize=512)
def _apart(ranks: tuple[int, ...], derived: tuple[int, ...]) -> Columns:
    """Each model's columns are padded, as kernels take them one model at a time.

    A last column of ones, after the first model's derived ones, counts a row's observed cells.
    """
    counts = [*ranks, *(derived if any(derived) else ())]
    spaces = (padded_width(n + (place >= len(ranks))) for place, n in enumerate(counts))
    starts = list(itertools.accumulate(spaces, initial=0))
    own = [slice(start, start + n) for start, n in zip(starts, counts, strict=False)]
    more = own[len(ranks) :]
    more += [slice(first.stop, first.stop + 1) for first in more[:1]]
    return Columns(tuple(own[: len(ranks)]), starts[len(ranks)], starts[-1], tuple(more))


class BoundSums(NamedTuple):
    """The ``sums`` by axis, and a row of ``measure`` for each model."""

    sums: list[np.ndarray | None]
    measure: np.ndarray


def gather(
    slabs: Iterator[Any], factors: list[Factor], read: Read, objective: Objective, _: Any
) -> BoundSums:
    loss, columns = objective.loss, objective.columns
    assert isinstance(loss, Majorised)
    shapes = enumerate((length, columns.width) for length in objective.extents)
    sums = [aligned(shape) if axis in read.targets else None for axis, shape in shapes]
    whole, measure = CellRows([f.matrix for f in factors], sums), np.zeros((len(columns.blocks), 2))

    def padded(block: slice, more: int = 0) -> Any:
        return np.s_[:, block.start : block.start + padded_width(block.stop - block.start + more)]

    for slab in slabs:
        is_dense = isinstance(slab, DenseSlab)
        add: Any = loss.add_cells if is_dense else loss.add_entries
        for box, cells in blocks([slab], _BLOCK_CELLS) if is_dense else _runs(slab):
            part = whole.cut(*box)
            for n, block in enumerate(columns.blocks):
                derived = part.cut(padded(columns.derived[n], 1)) if columns.derived else None
                measure[n] += add(cells, part.cut(padded(block)), derived)
    return BoundSums(sums, measure)


def _runs(slab: SparseSlab) -> Iterator[tuple[Any, Entries]]:
    slices, offsets, coords, values = slab
    for start in range(0, len(values), _RUN_ENTRIES):
        stop = min(start + _RUN_ENTRIES, len(values))
        first, last = offsets.searchsorted([start, stop - 1], side="right") - 1
        box = slice(slices.start + first, slices.start + last + 1), *[slice(None)] * coords.shape[1]
        own = np.minimum(np.maximum(offsets[first : last + 2], start), stop) - start
        yield box, (own, coords[start:stop], values[start:stop].astype(np.float64, copy=False))


def merge(left: BoundSums, right: BoundSums) -> BoundSums:
    for total, more in zip(left.sums, right.sums, strict=True):
        if total is not None and more is not None:
            by_row_blocks(functools.partial(_add_rows, total, more), len(total))
    return BoundSums(left.sums, left.measure + right.measure)


def _add_rows(total: np.ndarray, more: np.ndarray, rows: slice) -> None:
    total[rows] += more[rows]


def sums_of(partial: BoundSums, factors: Any, read: Read, axis: int, objective: Any) -> Any:
    return partial.sums[axis]


def measure_of(partial: BoundSums) -> np.ndarray:
    return partial.measure


def _memory(
    source: Source, columns: Columns, reads: Sequence[Read], held: int, size: SlabSize
) -> Memory:
    extents, row_bytes, gram = source.extents, 8 * columns.width, 8 * columns.span**2
    scratch = 8 * 8 * min(_RUN_ENTRIES, size.cells) + 24 * size.extents[0]
    if isinstance(source, DenseSource):
        block = block_extents(size.extents, _BLOCK_CELLS)
        scratch = 8 * 5 * math.prod(block) + 4 * half_rows(block) * row_bytes
    scratch = max(scratch, SCRATCH_BYTES, 6 * min(max(extents), BLOCK_ROWS) * row_bytes)
    partial = max(sum(extents[axis] for axis in read.targets) for read in reads) * row_bytes
    shared = 2 * sum(extents) * row_bytes + 2 * len(extents) * gram
    return Memory(shared + held, partial, scratch + 8 * gram)
