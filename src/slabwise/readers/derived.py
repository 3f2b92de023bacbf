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
"""For each mode, the old row that each new one is, or None if they are as they were."""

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
        shape, modes = [inner.shape[mode] for mode in order], map(order.index, inner.modes)
        super().__init__(inner, shape, inner.dtype, tuple(modes))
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
        places = {axis: np.argsort(rows[box[axis]]) for axis, rows in self._rows.items()}
        wanted = {axis: rows[box[axis]][places[axis]] for axis, rows in self._rows.items()}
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
