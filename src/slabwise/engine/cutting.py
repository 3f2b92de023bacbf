"""Cutting a source into slabs, and sharing the slabs among tasks.

A long run of spans is worked out as it is read, so a plan does not grow with the number of slabs.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.limits import check_dense_cells
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.parts import PartSource
from slabwise.store.sources import DenseSource, Source, SparseSource, SparseSpan

Spans = Sequence[Any]
Tasks = list[Spans]
"""For each task, the spans that it reads."""

_MOST_SPARSE_SLICES = 1 << 16  # bounds the per-slice scratch of a slab of near-empty slices
_MOST_LISTED = 256  # spans of one task


class SlabSize(NamedTuple):
    """The largest slab of a cut. A sparse one has the extents (slices, entries)."""

    extents: tuple[int, ...]
    cells: int
    whole_slices: bool


def shared_out(spans: Spans, n_tasks: int) -> Tasks:
    bounds = sorted({len(spans) * task // n_tasks for task in range(n_tasks + 1)})
    return [spans[start:stop] for start, stop in itertools.pairwise(bounds)] or [[]]


def split_tasks(source: Source, tasks: Tasks, n_pieces: int) -> Tasks:
    """The same cells, with each task in up to ``n_pieces``. No slab grows, and no slice is cut."""
    cutter, pieces = cutter_for(source), []
    for spans in tasks:
        if len(spans) < 4 * n_pieces:
            spans = [part for span in spans for part in cutter.split(span, n_pieces)]
        pieces += shared_out(spans, n_pieces)
    return pieces


def _even_bounds(side: slice, n_parts: int, step: int = 1) -> list[int]:
    """Bounds of up to ``n_parts`` even parts of ``side``, in whole steps from its start."""
    n_steps = -(-(side.stop - side.start) // step)
    starts = (side.start + n_steps * part // n_parts * step for part in range(n_parts + 1))
    return sorted({min(start, side.stop) for start in starts})


class _Axis:
    """One side of a box, cut where a chunk ends, and within a chunk at every ``step``."""

    def __init__(self, side: slice, origin: int, chunk: int, step: int) -> None:
        self._side, self._chunk, self._step = side, chunk, step
        self._start = side.start - (side.start - origin) % chunk
        self._in_first, self._in_each = self._pieces_in(0), -(-chunk // step)
        last = (side.stop - 1 - self._start) // chunk
        self.n_pieces = self._pieces_before(last) + self._pieces_in(last)

    def chunk_of(self, piece: int) -> tuple[slice, int, int]:
        """The chunk that holds a piece, the count of pieces before it, and the count in it."""
        number = max((piece - self._in_first) // self._in_each + 1, 0)
        return self._cut(number), self._pieces_before(number), self._pieces_in(number)

    def piece_of(self, chunk: slice, number: int) -> slice:
        start = chunk.start + number * self._step
        return slice(start, min(start + self._step, chunk.stop))

    def _cut(self, number: int) -> slice:
        start = self._start + number * self._chunk
        return slice(max(start, self._side.start), min(start + self._chunk, self._side.stop))

    def _pieces_in(self, number: int) -> int:
        chunk = self._cut(number)
        return -(-(chunk.stop - chunk.start) // self._step)

    def _pieces_before(self, number: int) -> int:
        return number and self._in_first + (number - 1) * self._in_each


class _DenseSpans(Sequence[Box]):
    """The boxes of some grids, chunk by chunk, each worked out from its number."""

    def __init__(self, grids: list[list[_Axis]], numbers: range | None = None) -> None:
        counts = (math.prod(axis.n_pieces for axis in grid) for grid in grids)
        self._grids, self._firsts = grids, [0, *itertools.accumulate(counts)]
        self._numbers = range(self._firsts[-1]) if numbers is None else numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Box]:
        return map(self._box, self._numbers)

    def __getitem__(self, which: Any) -> Any:
        numbers = self._numbers[which]
        if isinstance(numbers, int):
            return self._box(numbers)
        if len(numbers) > _MOST_LISTED:
            return _DenseSpans(self._grids, numbers)
        return list(map(self._box, numbers))

    def _box(self, number: int) -> Box:
        which = bisect.bisect_right(self._firsts, number) - 1
        grid, number = self._grids[which], number - self._firsts[which]
        chunks, count = [], self._firsts[which + 1] - self._firsts[which]
        for axis in grid:  # narrows ``count`` boxes down to those of one chunk
            across = count // axis.n_pieces
            chunk, before, within = axis.chunk_of(number // across)
            number, count = number - before * across, within * across
            chunks.append((axis, chunk, within))
        sides = []
        for axis, chunk, within in reversed(chunks):
            number, piece = divmod(number, within)
            sides.append(axis.piece_of(chunk, piece))
        return tuple(reversed(sides))


class DenseCutter:
    def __init__(self, source: DenseSource) -> None:
        check_dense_cells(source.shape)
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
        return _even_bounds(slice(0, self._source.extents[0]), n_tasks, self._grain[0])

    def imbalance(self, n_tasks: int) -> float:
        """The largest task's share of the work, if tasks take whole slices, over an even share."""
        longest = max(b - a for a, b in itertools.pairwise(self.slice_bounds(n_tasks)))
        return longest * n_tasks / self._source.extents[0]

    def spans(self, first: int, last: int, size: SlabSize) -> Spans:
        return self.spans_in((slice(first, last), *boxes.whole(self._source.extents[1:])), size)

    def spans_in(self, box: Box, size: SlabSize) -> Spans:
        source, (first, last) = self._source, (box[0].start, box[0].stop)
        if not all(boxes.extents(box)):
            return []
        chunks, starts = source.chunks, source.grid_starts
        if chunks is None or size.extents[0] > chunks[0]:
            chunks, starts = size.extents, (0,)
        elif size.whole_slices:
            chunks = (chunks[0], *source.extents[1:])
        origins = starts[bisect.bisect_right(starts, first) - 1 : bisect.bisect_left(starts, last)]
        others = list(map(_Axis, box[1:], [0] * len(box), chunks[1:], size.extents[1:]))
        grids = [
            [_Axis(slice(max(origin, first), stop), origin, chunks[0], size.extents[0]), *others]
            for origin, stop in itertools.pairwise([*origins, last])
        ]
        return _DenseSpans(grids)[:]

    def even_tasks(self, n_tasks: int, size: SlabSize) -> Tasks:
        """Tasks of about equal work, whose slabs may be parts of slices."""
        return shared_out(self.spans(0, self._source.extents[0], size), n_tasks)

    def split(self, span: Box, n_pieces: int) -> Spans:
        bounds = _even_bounds(span[0], n_pieces, self._grain[0])
        return [(slice(*pair), *span[1:]) for pair in itertools.pairwise(bounds)]

    def cells_in(self, box: Box) -> int:
        """Of the slices that ``box`` touches."""
        return (box[0].stop - box[0].start) * self.largest_slice


class _SparseSpans(Sequence[SparseSpan]):
    """The spans that ``walk()`` yields. Each depends on the one before, so indexing is slow."""

    def __init__(self, walk: Callable[[], Iterator[SparseSpan]]) -> None:
        self._walk = walk

    @functools.cached_property
    def _count(self) -> int:
        return sum(1 for _ in self)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[SparseSpan]:
        return self._walk()

    def __getitem__(self, which: Any) -> Any:
        numbers = range(len(self))[which]
        if isinstance(numbers, int):
            return next(itertools.islice(self, numbers, None))
        return _walked(lambda: itertools.islice(self, numbers.start, numbers.stop, numbers.step))

    def __reduce__(self) -> tuple:
        return list, (list(iter(self)),)  # the walk needs the offsets, which are far larger


def _walked(walk: Callable[[], Iterator[SparseSpan]]) -> Spans:
    spans = list(itertools.islice(walk(), _MOST_LISTED + 1))
    return spans if len(spans) <= _MOST_LISTED else _SparseSpans(walk)


class SparseCutter:
    """As ``DenseCutter``, with work counted in entries."""

    def __init__(self, source: SparseSource) -> None:
        self._source = source

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return self._source.offsets

    @functools.cached_property
    def largest_slice(self) -> int:
        starts = range(0, len(self._offsets) - 1, _MOST_SPARSE_SLICES)
        runs = (self._offsets[start : start + _MOST_SPARSE_SLICES + 1] for start in starts)
        return max(int(np.diff(run).max()) for run in runs)

    def size(self, cells: int, whole_slices: bool, min_slices: int = 1) -> SlabSize:
        cells = min(cells, self._source.chunk_entries or cells, self._source.n_cells)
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

    def spans(self, first: int, last: int, size: SlabSize) -> Spans:
        if size.whole_slices:
            return _walked(lambda: self._slice_spans(first, last, size))
        start, stop = int(self._offsets[first]), int(self._offsets[last])
        return _walked(lambda: self._entry_spans(start, stop, size))

    def spans_in(self, box: Box, size: SlabSize) -> Spans:
        """The whole of each slice that ``box`` touches."""
        return self.spans(box[0].start, box[0].stop, size)

    def even_tasks(self, n_tasks: int, size: SlabSize) -> Tasks:
        pairs = itertools.pairwise(_even_bounds(slice(0, self._source.n_cells), n_tasks))
        tasks = [_walked(functools.partial(self._entry_spans, *pair, size)) for pair in pairs]
        return tasks or [[]]

    def split(self, span: SparseSpan, n_pieces: int) -> Spans:
        bounds = _even_bounds(span.slices, n_pieces)
        entries = self._offsets[bounds].clip(span.entries.start, span.entries.stop).tolist()
        sides = (map(slice, each, each[1:]) for each in (bounds, entries))
        return list(map(SparseSpan, *sides))

    def cells_in(self, box: Box) -> int:
        return int(self._offsets[box[0].stop] - self._offsets[box[0].start])

    def _reach(self, start: int, size: SlabSize) -> int:
        return min(start + size.cells, self._source.chunk_end(start))

    def _slice_spans(self, first: int, last: int, size: SlabSize) -> Iterator[SparseSpan]:
        while first < last:
            start = int(self._offsets[first])
            # A slice that crosses from one chunk to the next is copied, so it goes by itself.
            fitting = int(np.searchsorted(self._offsets, self._reach(start, size), "right")) - 1
            end = max(min(fitting, last, first + size.extents[0]), first + 1)
            yield SparseSpan(slice(first, end), slice(start, int(self._offsets[end])))
            first = end

    def _entry_spans(self, start: int, stop: int, size: SlabSize) -> Iterator[SparseSpan]:
        while start < stop:
            first = self._source.span_of(start, stop).slices.start
            most = int(self._offsets[min(first + size.extents[0], len(self._offsets) - 1)])
            span = self._source.span_of(start, min(stop, most, self._reach(start, size)))
            yield span
            start = span.entries.stop


class PartCutter(SparseCutter):
    """Each part is a slice and a slab, whatever the size that is asked for."""

    def size(self, cells: int, whole_slices: bool, min_slices: int = 1) -> SlabSize:
        return SlabSize((1, self.largest_slice), self.largest_slice, True)

    def spans(self, first: int, last: int, size: SlabSize) -> Spans:
        return list(range(first, last))

    def split(self, span: Any, n_pieces: int) -> Spans:
        return [span]


def cutter_for(source: Source) -> DenseCutter | SparseCutter:
    if isinstance(source, DenseSource):
        return DenseCutter(source)
    cutter: Any = PartCutter if isinstance(source, PartSource) else SparseCutter
    return cutter(source)
