"""Reading a box of a source: a pass over part of the data, and a second source inside a task."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.engine.cutting import cutter_for, shared_out
from slabwise.engine.planner import Layout
from slabwise.errors import InputError
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.sources import DenseSource, Source, SparseSource

_LEAST_CELLS = 1 << 15  # smaller slabs cost more to hand out than to use


def one_pass(source: Source, layout: Layout, box: Box) -> Layout:
    """``layout`` for a single read of ``box``, which is in storage order. No slab is kept.

    A sparse source gives all of each slice that the box touches.
    """
    if box == boxes.whole(source.extents):
        return replace(layout, kept_bytes=0)
    if isinstance(source, SparseSource):
        cells = int(source.offsets[box[0].stop] - source.offsets[box[0].start])
    else:
        cells = source.n_cells // source.extents[0] * boxes.extents(box)[0]
    cutter, n_tasks = cutter_for(source), len(layout.tasks)
    size = cutter.size(min(layout.size.cells, max(cells // (2 * n_tasks), _LEAST_CELLS)), False)
    return replace(layout, tasks=shared_out(cutter.spans_in(box, size), n_tasks), kept_bytes=0)


@dataclass(frozen=True)
class BoxReader:
    """Reads boxes of a source, in parts of at most ``cells``. A task may take it as an argument."""

    source: Source
    cells: int

    @property
    def part_cells(self) -> int:
        return cutter_for(self.source).size(self.cells, False).cells

    @property
    def n_bytes(self) -> int:
        """The memory that reading takes: the part in use, the next, and the source's own."""
        source = self.source
        copies = source.read_copies + (0 if source.in_memory else 2)
        return copies * self.part_cells * source.cell_bytes + source.read_bytes

    def parts(self, box: Box) -> Iterator[Any]:
        """Slabs that cover ``box``, which is in storage order. Sparse ones cover its slices."""
        cutter = cutter_for(self.source)
        return self.source.read(cutter.spans_in(box, cutter.size(self.cells, False)))

    def check_visible(self) -> None:
        """For a task on a cluster, as workers are asked only about the source of the pass."""
        if (place := self.source.unreachable()) is not None:
            raise InputError(
                f"A worker cannot see {place}. Workers read the data themselves: put it on a "
                "shared file system or an object store. For a temporary store, name a shared "
                "folder with Engine(scratch=...) or --scratch."
            )


class SourceArray:
    """A dense source as something to slice, which maps at most ``cells`` at a time."""

    def __init__(self, source: DenseSource, cells: int) -> None:
        self._reader, self._back = BoxReader(source, cells), np.argsort(source.modes)
        self.shape, self.dtype, self.slowest_first = source.shape, source.dtype, source.modes
        if grain := source.grain or (None if source.maps_files else source.chunks):
            self.chunks = tuple(grain[axis] for axis in self._back)

    def __getitem__(self, box: Box) -> np.ndarray:
        box = tuple(box[mode] for mode in self.slowest_first)
        block = np.empty(boxes.extents(box), self.dtype)
        for part, cells in self._reader.parts(box):
            block[boxes.within(part, box)] = cells
        return block.transpose(self._back)
