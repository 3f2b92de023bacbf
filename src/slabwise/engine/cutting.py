"""Cutting a source into slabs, and sharing the slabs among tasks."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from slabwise.store import boxes
from slabwise.store.parts import PartSource
from slabwise.store.sources import DenseSource, Source, SparseSource, SparseSpan

Tasks = list[list[Any]]
"""For each task, the spans that it reads."""

_MOST_SPARSE_SLICES = 1 << 16  # bounds the per-slice scratch of a slab of near-empty slices


class SlabSize(NamedTuple):
    """The largest slab of a cut. A sparse one has the extents (slices, entries)."""

    extents: tuple[int, ...]
    cells: int
    whole_slices: bool


def shared_out(spans: list[Any], n_tasks: int) -> Tasks:
    bounds = sorted({len(spans) * task // n_tasks for task in range(n_tasks + 1)})
    return [spans[start:stop] for start, stop in itertools.pairwise(bounds)] or [[]]


class DenseCutter:
    def __init__(self, source: DenseSource) -> None:
        self._source = source
        self._grain = source.grain or (1,) * len(source.extents)
        self.largest_slice = math.prod(source.extents[1:])

    def size(self, cells: int, whole_slices: bool, min_slices: int = 1) -> SlabSize:
        """Slabs of about ``cells``, or more if whole slices or the source's grain call for it."""
        source = self._source
        if not whole_slices:
            extents = boxes.grown(self._grain, source.chunks or source.extents, cells)
            return SlabSize(extents, math.prod(extents), False)
        n_slices = max(cells // self.largest_slice, min_slices)
        if source.chunks and n_slices >= (step := source.chunks[0]):
            n_slices = -(-min_slices // step) * step  # whole chunks, and one needs no copy
        n_slices = min(max(n_slices // self._grain[0], 1) * self._grain[0], source.extents[0])
        return SlabSize((n_slices, *source.extents[1:]), n_slices * self.largest_slice, True)

    def slice_bounds(self, n_tasks: int) -> list[int]:
        length, step = self._source.extents[0], self._grain[0]
        n_grains = -(-length // step)
        return sorted(
            {min(n_grains * task // n_tasks * step, length) for task in range(n_tasks + 1)}
        )

    def imbalance(self, n_tasks: int) -> float:
        """The largest task's share of the work, if tasks take whole slices, over an even share."""
        longest = max(b - a for a, b in itertools.pairwise(self.slice_bounds(n_tasks)))
        return longest * n_tasks / self._source.extents[0]

    def spans(self, first: int, last: int, size: SlabSize) -> list[boxes.Box]:
        return self.spans_in((slice(first, last), *boxes.whole(self._source.extents[1:])), size)

    def spans_in(self, box: boxes.Box, size: SlabSize) -> list[boxes.Box]:
        source = self._source
        if source.chunks is None or size.extents[0] > source.chunks[0]:
            return list(boxes.tiles(box, size.extents))
        chunks = (source.chunks[0], *source.extents[1:]) if size.whole_slices else source.chunks
        return [
            boxes.shifted(part, tile)
            for tile in boxes.tiles(box, chunks)
            for part in boxes.tiles(boxes.whole(boxes.extents(tile)), size.extents)
        ]

    def even_tasks(self, n_tasks: int, size: SlabSize) -> Tasks:
        """Tasks of about equal work, whose slabs may be parts of slices."""
        return shared_out(self.spans(0, self._source.extents[0], size), n_tasks)


class SparseCutter:
    """As ``DenseCutter``, with work counted in entries."""

    def __init__(self, source: SparseSource) -> None:
        self._source, self._offsets = source, source.offsets
        self._chunk = source.chunk_entries or source.n_cells + 1

    @functools.cached_property
    def largest_slice(self) -> int:
        starts = range(0, len(self._offsets) - 1, _MOST_SPARSE_SLICES)
        runs = (self._offsets[start : start + _MOST_SPARSE_SLICES + 1] for start in starts)
        return max(int(np.diff(run).max()) for run in runs)

    def size(self, cells: int, whole_slices: bool, min_slices: int = 1) -> SlabSize:
        cells = min(cells, self._chunk, self._source.n_cells)
        cells = max(cells, self.largest_slice if whole_slices else 1, 1)
        n_slices = min(self._source.extents[0], _MOST_SPARSE_SLICES, max(cells // 16, 1024))
        return SlabSize((n_slices, cells), cells, whole_slices)

    def slice_bounds(self, n_tasks: int) -> list[int]:
        offsets = self._offsets
        shares = np.arange(1, n_tasks) * self._source.n_cells // n_tasks
        after = np.searchsorted(offsets, shares).clip(1, len(offsets) - 1)
        nearest = after - (shares - offsets[after - 1] < offsets[after] - shares)
        return sorted({0, *nearest.tolist(), len(offsets) - 1})

    def imbalance(self, n_tasks: int) -> float:
        longest = np.diff(self._offsets[self.slice_bounds(n_tasks)]).max()
        return float(longest * n_tasks / max(self._source.n_cells, 1))

    def spans(self, first: int, last: int, size: SlabSize) -> list[SparseSpan]:
        if not size.whole_slices:
            return self._entry_spans(int(self._offsets[first]), int(self._offsets[last]), size)
        spans = []
        while first < last:
            start = int(self._offsets[first])
            # A slice that crosses from one chunk to the next is copied, so it goes by itself.
            fitting = (
                int(np.searchsorted(self._offsets, self._reach(start, size), side="right")) - 1
            )
            end = max(min(fitting, last, first + size.extents[0]), first + 1)
            spans.append(SparseSpan(slice(first, end), slice(start, int(self._offsets[end]))))
            first = end
        return spans

    def spans_in(self, box: boxes.Box, size: SlabSize) -> list[SparseSpan]:
        """The whole of each slice that ``box`` touches."""
        return self.spans(box[0].start, box[0].stop, size)

    def even_tasks(self, n_tasks: int, size: SlabSize) -> Tasks:
        bounds = sorted({self._source.n_cells * task // n_tasks for task in range(n_tasks + 1)})
        return [self._entry_spans(*pair, size) for pair in itertools.pairwise(bounds)] or [[]]

    def _reach(self, start: int, size: SlabSize) -> int:
        return min(start + size.cells, (start // self._chunk + 1) * self._chunk)

    def _entry_spans(self, start: int, stop: int, size: SlabSize) -> list[SparseSpan]:
        spans = []
        while start < stop:
            first = self._source.span_of(start, stop).slices.start
            most = int(self._offsets[min(first + size.extents[0], len(self._offsets) - 1)])
            spans.append(self._source.span_of(start, min(stop, most, self._reach(start, size))))
            start = spans[-1].entries.stop
        return spans


class PartCutter(SparseCutter):
    """Each part is a slice and a slab, whatever the size that is asked for."""

    def __init__(self, source: Any) -> None:
        self._source, self._offsets = source, source.offsets

    def size(self, cells: int, whole_slices: bool, min_slices: int = 1) -> SlabSize:
        return SlabSize((1, self.largest_slice), self.largest_slice, True)

    def spans(self, first: int, last: int, size: SlabSize) -> list[Any]:
        return list(range(first, last))


Cutter = DenseCutter | SparseCutter


def cutter_for(source: Source) -> Cutter:
    if isinstance(source, PartSource):
        return PartCutter(source)
    if isinstance(source, SparseSource):
        return SparseCutter(source)
    assert isinstance(source, DenseSource)
    return DenseCutter(source)
