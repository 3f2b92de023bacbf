"""Dense sources whose cells are worked out from another source's, a slab at a time."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from slabwise.engine.windows import BoxReader
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.sources import DenseSlab, DenseSource, Source

Rows = Sequence[np.ndarray | None]
"""For each mode, the old row that each new one is, or None if they are as they were.

Some may be left out. A row that is -1 has NaN if it is dense, and no entries if it is sparse.
"""

_TRIP_CELLS = 1 << 15  # reading this many unwanted cells costs no more than another read


class DerivedSource(DenseSource):
    """It is cut as ``inner`` is, and can be read wherever ``inner`` can."""

    def __init__(
        self, inner: Source, shape: Sequence[int], dtype: np.dtype, modes: Sequence[int]
    ) -> None:
        super().__init__(shape, dtype, modes)
        self.inner = inner
        self.in_memory, self.private = inner.in_memory, inner.private
        self.read_bytes, self.read_copies = inner.read_bytes, inner.read_copies
        self.least_budget, self.held_bytes = inner.least_budget, inner.held_bytes
        if isinstance(inner, DenseSource):
            self.grain, self.chunks, self.contiguous = inner.grain, inner.chunks, inner.contiguous
            self.grid_starts = inner.grid_starts

    def prepared(self) -> Self:
        if (inner := self.inner.prepared()) is self.inner:
            return self
        ready = copy.copy(self)
        ready.inner = inner
        return ready

    def check_identity(self) -> None:
        self.inner.check_identity()

    def unreachable(self) -> str | None:
        return self.inner.unreachable()


class RearrangedSource(DerivedSource):
    """``inner.transpose(order)``, and then ``rows`` of each mode."""

    def __init__(self, inner: DenseSource, order: Sequence[int], rows: Rows) -> None:
        shape = [inner.shape[m] if r is None else len(r) for m, r in zip(order, rows, strict=True)]
        self._has_gaps = any(own is not None and own.min() < 0 for own in rows)
        dtype = np.result_type(inner.dtype, np.float32) if self._has_gaps else inner.dtype
        super().__init__(inner, shape, dtype, tuple(map(order.index, inner.modes)))
        if self.extents != inner.extents:
            self.grain = self.grain and tuple(map(min, self.grain, self.extents))
            self.chunks = self.chunks and tuple(map(min, self.chunks, self.extents))
            self.grid_starts = (0,)
        self._rows = {
            axis: own for axis, mode in enumerate(self.modes) if (own := rows[mode]) is not None
        }
        self.maps_files = inner.maps_files and not self._rows
        if self._rows:
            self.read_copies, self.contiguous = inner.read_copies + 4, True
            self.held_bytes += sum(3 * own.nbytes for own in self._rows.values())

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        if not self._rows:
            return self.inner.read(spans)
        return (DenseSlab(box, self._gathered(box)) for box in spans)

    def _gathered(self, box: Box) -> np.ndarray:
        block = np.empty(boxes.extents(box), self.dtype)
        if self._has_gaps:
            block.fill(np.nan)
        places = {axis: np.argsort(rows[box[axis]]) for axis, rows in self._rows.items()}
        places = {axis: own[self._rows[axis][box[axis]][own] >= 0] for axis, own in places.items()}
        wanted = {axis: rows[box[axis]][places[axis]] for axis, rows in self._rows.items()}
        if not all(map(len, wanted.values())):
            return block
        reader, front = BoxReader(self.inner, block.size), list(wanted)
        for region in _regions(box, wanted):
            for part, cells in reader.parts(region):
                sides = list(boxes.within(part, box))
                picks, targets = [], []
                for axis, rows in wanted.items():
                    run = slice(*rows.searchsorted([part[axis].start, part[axis].stop]))
                    picks.append(rows[run] - part[axis].start)
                    targets.append(places[axis][run])
                    sides[axis] = slice(None)
                into, cells = (_leading(a, front) for a in (block[tuple(sides)], cells))
                into[np.ix_(*targets)] = cells[np.ix_(*picks)]
        return block


class DensifiedSource(DerivedSource):
    """A sparse source, with ``fill`` in the cells that it does not list."""

    def __init__(self, inner: Source, fill: float) -> None:
        super().__init__(inner, inner.shape, np.result_type(inner.dtype, np.float32), inner.modes)
        self.in_memory, self.private = False, inner.private or inner.in_memory
        self._fill = fill
        self.read_bytes = BoxReader(inner, _TRIP_CELLS).n_bytes + 24 * len(self.shape) * _TRIP_CELLS
        self.read_copies = 0

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        for box in spans:
            cells = np.full(boxes.extents(box), self._fill, self.dtype)
            for slices, offsets, coords, values in BoxReader(self.inner, _TRIP_CELLS).parts(box):
                own = np.repeat(np.arange(slices.start, slices.stop), np.diff(offsets))
                places = np.column_stack([own, coords]) - [side.start for side in box]
                inside = ((places >= 0) & (places < cells.shape)).all(axis=1)
                cells[tuple(places[inside].T)] = values[inside]
            yield DenseSlab(box, cells)


def _leading(array: np.ndarray, axes: list[int]) -> Any:
    return np.moveaxis(array, axes, range(len(axes)))


def _regions(box: Box, wanted: dict[int, np.ndarray]) -> Iterator[Box]:
    """Boxes that hold the ``wanted`` rows, which ascend, and leave out long runs of slices."""
    sides = list(box)
    for axis, rows in wanted.items():
        sides[axis] = slice(int(rows[0]), int(rows[-1]) + 1)
    if 0 not in wanted:
        yield tuple(sides)
        return
    longest_gap = 1 + _TRIP_CELLS // int(np.prod(boxes.extents(tuple(sides[1:]))))
    for run in np.split(wanted[0], np.flatnonzero(np.diff(wanted[0]) > longest_gap) + 1):
        yield (slice(int(run[0]), int(run[-1]) + 1), *sides[1:])
