"""A source whose slices are those of other sources: an appended store, or a choice of slices."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.kernels.survey import Survey, merge_surveys, survey
from slabwise.store import boxes
from slabwise.store.boxes import Box
from slabwise.store.sources import DenseSlab, DenseSource, Source, SparseSource

_SHORT_BYTES = 2 << 20  # shorter runs are copied into one slab, since each slab has a fixed cost
_NEAR_ENTRIES = 1 << 14  # runs that start this near each other are fetched by one read


class Runs(NamedTuple):
    """Rows ``bounds[n]`` to ``bounds[n + 1]`` are those of ``parts[n]``, from ``firsts[n]`` on."""

    parts: np.ndarray
    firsts: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, parts: np.ndarray, firsts: np.ndarray, bounds: np.ndarray) -> "Runs":
        """From a run for each slice. Those that follow each other in a part are made one."""
        breaks = (parts[1:] != parts[:-1]) | (np.diff(firsts) != np.diff(bounds[:-1]))
        starts = np.flatnonzero(np.append(True, breaks))
        return cls(parts[starts], firsts[starts], np.append(bounds[starts], bounds[-1]))

    def number_of(self, row: int) -> int:
        return int(self.bounds.searchsorted(row, "right")) - 1

    def within(self, rows: slice) -> Iterator[tuple[int, slice, slice]]:
        """For each run: its part, its rows in that part, and its place in ``rows``."""
        low, high = self.number_of(rows.start), self.number_of(rows.stop - 1) + 1
        sides = (self.parts[low:high], self.firsts[low:high], self.bounds[low:high])
        for part, first, start, stop in zip(
            *(side.tolist() for side in sides),
            self.bounds[low + 1 : high + 1].tolist(),
            strict=True,
        ):
            shift, start, stop = first - start, max(start, rows.start), min(stop, rows.stop)
            if start < stop:
                place = slice(start - rows.start, stop - rows.start)
                yield part, slice(start + shift, stop + shift), place

    def reaches(self, n_parts: int) -> tuple[np.ndarray, np.ndarray]:
        """For each part, the first row that it gives and the end of its last run."""
        starts, stops = np.full(n_parts, self.bounds[-1]), np.zeros(n_parts, np.int64)
        np.minimum.at(starts, self.parts, self.bounds[:-1])
        np.maximum.at(stops, self.parts, self.bounds[1:])
        return starts, stops


class _Readers:
    """Keeps a read of each part open while it has rows to come, as it may hold a download."""

    def __init__(self, reads: Sequence[Callable[[Any], Iterator[Any]]], stops: np.ndarray) -> None:
        self._reads, self._stops = reads, stops
        self._open: dict[int, tuple[deque[Any], Iterator[Any]]] = {}

    def read(self, part: int, span: Any, row: int) -> Any:
        """``span`` of a part, once the whole has been read up to ``row``."""
        self._open = {n: pair for n, pair in self._open.items() if self._stops[n] > row}
        if part not in self._open:
            asked: deque[Any] = deque()
            self._open[part] = asked, self._reads[part](iter(asked.popleft, None))
        asked, answers = self._open[part]
        asked.append(span)
        return next(answers)


class _Joined(Source):
    parts: Sequence[Any]

    def _join(self, parts: Sequence[Any], runs: Runs) -> None:
        self.parts, self.runs = parts, runs
        self.in_memory = all(part.in_memory for part in parts)
        self.private = any(part.private for part in parts)
        self.maps_files = any(part.maps_files for part in parts)
        self.held_bytes = sum(part.held_bytes for part in parts) + 6 * runs.bounds.nbytes
        widens = any(part.dtype != self.dtype for part in parts)
        copies = widens or (self.in_memory and len(runs.parts) > 1)
        self.read_copies = max(part.read_copies for part in parts) + copies
        if (own := np.array([part.read_bytes for part in parts])).any():
            starts, stops = runs.reaches(len(parts))
            self.read_bytes = max(int(own[(starts <= at) & (at < stops)].sum()) for at in starts)

    def check_identity(self) -> None:
        self.parts[-1].check_identity()

    def unreachable(self) -> str | None:
        return self.parts[-1].unreachable()

    def verify(self) -> None:
        for part in self.parts:
            part.verify()


class JoinedDense(_Joined, DenseSource):
    """``runs`` of the slices of ``parts``, which differ in nothing else but the dtype."""

    chunks: tuple[int, ...]

    def __init__(self, parts: Sequence[DenseSource], runs: Runs, dtype: np.dtype) -> None:
        largest = max(parts, key=lambda part: part.n_cells)
        shape = list(largest.shape)
        shape[largest.slab_mode] = runs.bounds[-1]
        super().__init__(shape, dtype, largest.modes)
        self._join(parts, runs)
        self.contiguous = all(part.contiguous for part in parts)
        if largest.grain:
            self.grain = tuple(map(min, largest.grain, self.extents))
        if largest.chunks:
            short = _SHORT_BYTES // (math.prod(self.extents[1:]) * self.cell_bytes)
            longest = max(short, *(part.chunks[0] for part in parts if part.chunks))
            self.chunks = (min(longest, self.extents[0]), *largest.chunks[1:])
            self.grid_starts = self._chunk_starts(short)

    def _chunk_starts(self, short: int) -> list[int]:
        """Where the chunks of the long runs start, and the stretches of short runs."""
        starts = {0}
        for number, rows, place in self.runs.within(slice(0, self.extents[0])):
            if place.stop - place.start > short:
                part, shift = self.parts[number], place.start - rows.start
                grids = itertools.pairwise([*part.grid_starts, part.extents[0]])
                own = (at for grid in grids for at in range(*grid, part.chunks[0]))
                starts |= {at + shift for at in own if rows.start < at < rows.stop}
                starts |= {place.start, place.stop}
        return sorted(starts - {self.extents[0]})

    def read(self, spans: Iterable[Box]) -> Iterator[DenseSlab]:
        readers = _Readers([p.read for p in self.parts], self.runs.reaches(len(self.parts))[1])
        return (DenseSlab(box, self._cells(box, readers)) for box in spans)

    def _cells(self, box: Box, readers: _Readers) -> np.ndarray:
        runs, start = list(self.runs.within(box[0])), box[0].start
        if len(runs) == 1:
            part, rows, _ = runs[0]
            return readers.read(part, (rows, *box[1:]), start).cells.astype(self.dtype, copy=False)
        cells = np.empty(boxes.extents(box), self.dtype)
        for part, rows, place in runs:
            cells[place] = readers.read(part, (rows, *box[1:]), start + place.start).cells
        return cells


class JoinedSparse(_Joined, SparseSource):
    """``runs`` of the entries of ``parts``, whose modes may be shorter than ``shape``'s."""

    def __init__(
        self,
        parts: Sequence[SparseSource],
        runs: Runs,
        dtype: np.dtype,
        shape: Sequence[int],
        offsets: np.ndarray,
    ) -> None:
        super().__init__(shape, dtype, parts[0].slab_mode)
        self._join(parts, runs)
        self._offsets, self.held_bytes = offsets, self.held_bytes + offsets.nbytes
        short = _SHORT_BYTES // self.cell_bytes
        self._long = np.flatnonzero(np.diff(runs.bounds) > short)
        self.chunk_entries = max(short, *(part.chunk_entries or part.n_cells for part in parts))

    @property
    def offsets(self) -> np.ndarray:
        return self._offsets

    @property
    def n_cells(self) -> int:
        return int(self.runs.bounds[-1])

    def chunk_end(self, entry: int) -> int:
        runs, number = self.runs, self.runs.number_of(entry)
        if (at := self._long.searchsorted(number)) == len(self._long):
            return self.n_cells
        if self._long[at] > number:
            return int(runs.bounds[self._long[at]])
        shift = int(runs.firsts[number] - runs.bounds[number])
        end = self.parts[runs.parts[number]].chunk_end(entry + shift) - shift
        return min(end, int(runs.bounds[number + 1]))

    def read_entries(self, runs: Iterable[slice]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        reads = [part.read_entries for part in self.parts]
        readers = _Readers(reads, self.runs.reaches(len(reads))[1])
        return (self._gathered(run, readers) for run in runs)

    def _gathered(self, wanted: slice, readers: _Readers) -> tuple[np.ndarray, np.ndarray]:
        runs = list(self.runs.within(wanted)) if wanted.stop > wanted.start else []
        if len(runs) == 1:
            coords, values = readers.read(*runs[0][:2], wanted.start)
            return coords, values.astype(self.dtype, copy=False)
        values = np.empty(wanted.stop - wanted.start, self.dtype)
        coords = np.empty((len(values), len(self.shape) - 1), np.uint32)
        runs.sort(key=lambda run: run[0])
        groups = itertools.groupby(runs, lambda run: (run[0], run[1].start // _NEAR_ENTRIES))
        for (part, _), group in groups:
            near = list(group)
            first = near[0][1].start
            found = readers.read(part, slice(first, near[-1][1].stop), wanted.start)
            for _, rows, place in near:
                own = slice(rows.start - first, rows.stop - first)
                coords[place], values[place] = found[0][own], found[1][own]
        return coords, values


def some_slices(source: Source, indices: Any) -> Any:
    """The slices at ``indices``, which ascend, numbered from 0. There is at least one.

    A sparse source is read once here, for their survey.
    """
    source, places = source.prepared(), np.asarray(indices, np.int64)
    parts = np.zeros(len(places), np.int32)
    if isinstance(source, DenseSource):
        runs = Runs.of(parts, places, np.arange(len(places) + 1))
        return JoinedDense([source], runs, source.dtype)
    assert isinstance(source, SparseSource)
    shape = [len(places) if mode == source.slab_mode else n for mode, n in enumerate(source.shape)]
    firsts = source.offsets[places]
    offsets = np.append(0, np.cumsum(source.offsets[places + 1] - firsts))
    chosen = JoinedSparse([source], Runs.of(parts, firsts, offsets), source.dtype, shape, offsets)
    chosen.survey = survey_entries(chosen)
    return chosen


def survey_entries(source: SparseSource) -> Survey:
    runs = (run for (run,) in boxes.tiles((slice(0, source.n_cells),), [2 * _NEAR_ENTRIES]))
    parts = (values for _, values in source.read_entries(runs))
    surveys = (survey(values, [slice(0, len(values))], [0]) for values in parts)
    return functools.reduce(merge_surveys, surveys, Survey(total=0.0))
