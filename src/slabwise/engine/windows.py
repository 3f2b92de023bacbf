"""Reading boxes of a source without a pass, such as those of a second source inside a task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.engine.cutting import cutter_for
from slabwise.engine.workspace import out_of_reach
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.sources import DenseSource, Source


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
            raise out_of_reach(f"A worker cannot see {place}")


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
