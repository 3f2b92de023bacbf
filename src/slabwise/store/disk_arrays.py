"""An array in a spill file, read and written a box at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.spill import SpillFile


@dataclass(frozen=True)
class DiskArray:
    """Cells in C order. Unlike a memory map's, they add nothing to the process's memory."""

    file: SpillFile
    shape: tuple[int, ...]
    dtype: np.dtype

    def reshape(self, shape: Sequence[int]) -> "DiskArray":
        return replace(self, shape=tuple(shape))

    def __getitem__(self, box: Box) -> np.ndarray:
        block = np.empty(boxes.extents(box), self.dtype)
        for position, run in self._runs(box, block):
            run[:] = self.file.read(position, len(run), self.dtype)
        return block

    def __setitem__(self, box: Box, block: np.ndarray) -> None:
        for position, run in self._runs(box, np.ascontiguousarray(block, self.dtype)):
            self.file.write(position, run)

    def _runs(self, box: Box, block: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each part of ``block`` that is contiguous in the file, with its position there."""
        cut = max((n for n, length in enumerate(block.shape) if length < self.shape[n]), default=0)
        starts = np.zeros(1, np.int64)
        for axis, side in enumerate(box):
            indices = np.arange(side.start, side.stop if axis < cut else side.start + 1)
            starts = np.add.outer(starts * self.shape[axis], indices).ravel()
        runs = block.reshape(-1, math.prod(block.shape[cut:]))
        return zip(map(int, starts * self.dtype.itemsize), runs, strict=True)

    def mapped(self) -> np.ndarray:
        """A read-only map, which outlives the spill file's owner. The space is freed with it."""
        return self.file.mapped(self.dtype, self.shape)
