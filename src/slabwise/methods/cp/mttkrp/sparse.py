"""A read's arithmetic on sparse slabs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.kernels.rows import aligned, khatri_rao, realigned
from slabwise.kernels.sparse import (
    KEPT_BYTES,
    Carry,
    FibreSums,
    add_mttkrp,
    carry_rows,
    has_long_fibres,
)
from slabwise.kernels.tiles import tiled
from slabwise.methods.cp.factors import Factor
from slabwise.methods.cp.mttkrp.partials import SlabSums, Updater
from slabwise.methods.cp.objective import Objective, Read
from slabwise.store.sources import SparseSlab

_MOST_JOINED = 8192  # rows: a longer table falls out of the cache
_ENTRIES_A_ROW = 32  # with fewer, making and narrowing the table costs what it saves
_NEAR_BYTES = 4 << 20  # what a core can count on having of the last cache
_LEAST_ENTRIES = 100_000  # a smaller tensor would not earn back the compiling of further kernels


def scratch_bytes(n_slices: int, n_entries: int, width: int, copies: int) -> int:
    return 8 * (4 * n_slices * width + n_entries * copies) + KEPT_BYTES * n_entries


def carry_bytes(n_rows: int, n_entries: int, width: int) -> int:
    """What a float32 total and its carry take, beyond a float64 total."""
    return max(8 * width * carry_rows(n_rows, n_entries) - (3 * width - 5) * n_rows, 0)


def short_runs(extents: Sequence[int], n_entries: int) -> list[tuple[int, ...]]:
    """The axes but the slab mode, with neighbours joined while they have few cells together.

    Such a run has one table of products, so an entry fetches one row for it and one read serves it.
    """
    most = min(_MOST_JOINED, n_entries // _ENTRIES_A_ROW) if n_entries >= _LEAST_ENTRIES else 0
    runs: list[tuple[int, ...]] = [(1,)]
    for axis in range(2, len(extents)):
        if math.prod(extents[runs[-1][0] : axis + 1]) <= most:
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs


def table_rows(read: Read, extents: Sequence[int]) -> int:
    return sum(math.prod(extents[axis] for axis in run) for run in read.runs if len(run) > 1)


def wants_tiles(extents: Sequence[int], n_entries: int, width: int) -> bool:
    """Whether two factors are beyond the cache. The slab mode's must not be: tiles scatter it."""
    *_, second, longest = 0, *sorted(extents[1:])
    near = _NEAR_BYTES / (8 * width)
    return n_entries >= _LEAST_ENTRIES and extents[0] <= near < second and longest > 4 * near


def sparse_slices(
    slabs: Iterator[SparseSlab],
    factors: list[Factor],
    read: Read,
    objective: Objective,
    updater: Updater,
) -> SlabSums:
    task = _Task(factors, read, objective, updater)
    for slab in slabs:
        task.add_slab(*slab)
    return task.finished()


def in_tiles(extents: Sequence[int], slabs: Iterator[SparseSlab]) -> SparseSlab:
    """A task's slabs as one run that is not sorted, and has its slices among its ``coords``."""
    held = list(slabs)
    coords, values = tiled([slab[1:] for slab in held], extents[1:])
    slices = slice(held[0].slices.start, held[-1].slices.stop)
    return SparseSlab(slices, np.array([0, len(values)], np.int64), coords, values)


def tiled_slices(
    tiles: SparseSlab, factors: list[Factor], read: Read, objective: Objective, updater: Updater
) -> SlabSums:
    task = _Task(factors, read, objective, updater)
    task.add_tiles(*tiles)
    return task.finished()


class _Task:
    """One task's sums in one read. ``target`` is its place among the ``tables``, if it has one."""

    def __init__(
        self, factors: list[Factor], read: Read, objective: Objective, updater: Updater
    ) -> None:
        runs = read.runs or tuple((axis,) for axis in range(1, len(factors)))
        self.tables = [_table([factors[axis].matrix for axis in run]) for run in runs]
        self.target = None if read.targets == (0,) else runs.index(read.targets)
        self.slab_rows, self.objective = factors[0].matrix, objective
        self.partial = SlabSums.empty(read, objective, objective.dtype)
        self.update = updater(factors, 0, objective) if read.solves else None
        self.sums_slices = read.solves or self.target is None
        self.carry = _carry(self.partial.total, objective.n_entries)

    def add_slab(self, slices: slice, offsets: Any, coords: Any, values: Any) -> None:
        rows, parts, tables = self.slab_rows[slices], self._parts(values), self.tables
        fibres = has_long_fibres(coords, tables[-1])
        keeps = fibres and self.update is not None and self.target != len(tables) - 1
        kept = FibreSums.empty(len(values), rows.shape[1], rows.dtype) if keeps else None

        def add(target: int | None, out: np.ndarray, carry: Carry | None) -> None:
            for part, own in parts:
                run = (offsets, coords, part, [table[..., own] for table in tables], rows[:, own])
                sums = kept and kept._replace(rows=kept.rows[:, own])
                add_mttkrp(*run, target, out[:, own], fibres=fibres, carry=carry, kept=sums)

        if self.sums_slices:
            mttkrp = np.zeros((len(offsets) - 1, rows.shape[1]))  # a lone MTTKRP has no rows
            add(None, mttkrp, None)
            rows = self.partial.add_rows(slices, mttkrp, rows, self.update)
        if self.target is not None:
            add(self.target, self.partial.total, self.carry)

    def add_tiles(self, slices: slice, offsets: Any, coords: Any, values: Any) -> None:
        """To the kernel the slab mode is then one more factor, in a slice whose row is all ones."""
        rows, parts = self.slab_rows[slices], self._parts(values)
        ones = np.ones((1, rows.shape[1]), rows.dtype)

        def add(target: int, out: np.ndarray, carry: Carry | None) -> None:
            for part, own in parts:
                run = (offsets, coords, part, [table[..., own] for table in (rows, *self.tables)])
                add_mttkrp(*run, ones[:, own], target, out[:, own], fibres=False, carry=carry)

        if self.sums_slices:
            mttkrp = aligned(rows.shape, rows.dtype)
            add(0, mttkrp, carry := _carry(mttkrp, len(values)))
            if carry is not None:
                carry.settle()
            rows = self.partial.add_rows(slices, mttkrp.astype(np.float64), rows, self.update)
        if self.target is not None:
            add(self.target + 1, self.partial.total, self.carry)

    def finished(self) -> SlabSums:
        if self.carry is not None:
            self.carry.settle()
        return self.partial

    def _parts(self, values: np.ndarray) -> list[tuple[np.ndarray, slice]]:
        loss, columns, dtype = self.objective.loss, self.objective.columns, self.objective.dtype
        return loss.parts(values.astype(dtype, copy=False), columns)


def _carry(sums: np.ndarray, n_entries: int) -> Carry | None:
    return Carry(sums, n_entries) if sums.dtype == np.float32 else None


def _table(matrices: list[np.ndarray]) -> np.ndarray:
    if len(matrices) == 1:
        return matrices[0]
    return realigned(khatri_rao(matrices)).reshape(*map(len, matrices), -1)
