"""The data, cut into parts whose rows fit in a task. A part is a small tensor of its own.

Entries go by the cells of a grid over all modes, so that a row is touched by few parts: the
medium-grained scheme of Smith and Karypis (2016). A dense tensor's parts are its slabs.

In scratch space, ``parts/<part>`` holds the data, numbered by the rows that the part touches.
``routes/<axis>/<first row of a block>/<part>`` says which rows of that block those are.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.blocks import added
from slabwise.engine.flow import Flow
from slabwise.engine.runs import Run
from slabwise.engine.state import PerTask
from slabwise.kernels.rows import padded_width
from slabwise.store import boxes
from slabwise.store.location import Location
from slabwise.store.packets import read_packet, write_packet
from slabwise.store.sources import DenseSlab, DenseSource, Source, SparseSlab

_FILL = 0.87  # of a part's most entries: a cell that has a few more than its share stays whole


class Costs(NamedTuple):
    """What sets a task's memory: the ``rank``, the ``width`` of the sums, and a cell's bytes."""

    rank: int
    width: int
    cell_bytes: int

    def of_rows(self, n_rows: Sequence[int]) -> int:
        """A part's rows as they come and as the kernels take them, its sums, and a copy."""
        own = padded_width(self.rank)
        columns = self.width + own * (self.width > own)
        return 8 * ((columns + self.width) * sum(n_rows) + self.width * max(n_rows))

    def of_entries(self, n_entries: int) -> int:
        """While they are sorted and numbered, which takes more than a read of them does."""
        return (4 * self.cell_bytes + 56) * n_entries

    def most_entries(self, sides: Sequence[int], room: int) -> int:
        """In a part within a cell that has these ``sides``, wherever they lie."""

        def cost(count: int) -> int:
            return self.of_rows([min(side, count) for side in sides]) + self.of_entries(count)

        return max(bisect.bisect(range(room), room, key=cost) - 1, 1)

    @property
    def of_block_row(self) -> int:
        """The sums, a part's share of them, the old and new rows, and a solve's copies."""
        return 8 * 8 * self.width


class Grid(NamedTuple):
    """The ``sides`` of a cell, the count of cells along each axis, and the most in a part."""

    sides: tuple[int, ...]
    shape: tuple[int, ...]
    most_entries: int


def grid_for(source: Source, costs: Costs, room: int, n_threads: int) -> Grid:
    """The longest side is cut, until an even share of the entries makes one part."""
    counts, share = [1] * len(source.extents), math.ceil(source.n_cells / n_threads / _FILL)
    while True:
        sides = tuple(-(-n // count) for n, count in zip(source.extents, counts, strict=True))
        most = min(costs.most_entries(sides, room), max(share, 1))
        if source.n_cells <= math.ceil(_FILL * most) * math.prod(counts) or max(sides) == 1:
            return Grid(sides, tuple(counts), most)
        longest = sides.index(max(sides))
        counts[longest] += 1 + counts[longest] // 16


class DataPart(NamedTuple):
    """``pieces`` has, by axis, a row (first row, count touched) for each block that it touches."""

    number: int
    slab: Any
    pieces: list[np.ndarray]

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(int(own[:, 1].sum()) for own in self.pieces)

    def places(self, axis: int) -> Iterator[tuple[int, slice]]:
        """Each block, and where its rows lie among the part's."""
        start = 0
        for block, count in self.pieces[axis].tolist():
            yield block, slice(start, start := start + count)


def read_part(place: Location, part: int, ndim: int) -> DataPart:
    arrays = read_packet(place, f"parts/{part}")
    pieces, data = arrays[:ndim], arrays[ndim:]
    if len(data) == 1:
        return DataPart(part, DenseSlab(boxes.whole(data[0].shape), data[0]), pieces)
    return DataPart(part, SparseSlab(slice(0, len(data[0]) - 1), *data), pieces)


def routes_of(place: Location, axis: int, block: int) -> Iterator[tuple[int, np.ndarray]]:
    """The parts that touch a block, always in one order, each with those rows."""
    for name in place.child(f"routes/{axis}/{block}").names() or ():
        yield int(name), read_packet(place, f"routes/{axis}/{block}/{name}")[0]


def cut_parts(
    run: Run, place: Location, steps: Sequence[int], costs: Costs, room: int
) -> tuple[int, np.ndarray]:
    """One read. ``steps`` are the rows in a block, by axis, and a part may take ``room`` bytes.

    Gives the count of parts, and by axis the rows that they touch in all.
    """
    layout, source = run.layout, run.layout.source
    firsts = list(itertools.accumulate(map(len, layout.tasks), initial=0))

    def read(flow: Flow, fold: Any, *args: Any) -> Any:
        return flow.tree(added, flow.each(fold, PerTask(firsts[:-1]), place, *args))

    if isinstance(source, DenseSource):
        return firsts[-1], run.compute(read, copy_slabs, tuple(steps))
    grid = grid_for(source, costs, room, layout.threads * layout.workers)
    counts, cells, n_parts = run.compute(read, sort_into_cells, grid), [], 0
    for cell in np.flatnonzero(counts).tolist():
        own = -(-int(counts[cell]) // grid.most_entries)
        cells.append((cell, n_parts, -(-int(counts[cell]) // own)))
        n_parts += -(-int(counts[cell]) // cells[-1][2])
    touched = run.each_of(join_cell, cells, added, place, tuple(steps))
    place.child("cells").remove()
    return n_parts, touched


def copy_slabs(
    slabs: Iterator[DenseSlab], first: int, place: Location, steps: Sequence[int]
) -> np.ndarray:
    total = np.zeros(len(steps), np.int64)
    for part, (box, cells) in enumerate(slabs, first):
        touched = [np.arange(side.start, side.stop) for side in box]
        total += _write_part(place, part, touched, steps, cells)
    return total


def sort_into_cells(
    slabs: Iterator[SparseSlab], first: int, place: Location, grid: Grid
) -> np.ndarray:
    """Leave each slab's entries in ``cells/<cell>``, in order. Gives the count in each cell."""
    total = np.zeros(math.prod(grid.shape), np.int64)
    for number, (slices, offsets, coords, values) in enumerate(slabs, first):
        indices = np.arange(slices.start, slices.stop, dtype=np.uint32).repeat(np.diff(offsets))
        columns, cells = [indices, *coords.T], np.zeros(len(values), np.uint32)
        for column, side, count in zip(columns, grid.sides, grid.shape, strict=True):
            if count > 1:
                cells = cells * count + column // side
        counts = np.bincount(cells, minlength=len(total))
        order = np.argsort(cells.astype(np.min_scalar_type(len(total))), kind="stable")
        used = np.flatnonzero(counts)
        for cell, own in zip(used, np.split(order, np.cumsum(counts[used])), strict=False):
            write_packet(place, f"cells/{cell}/{number:09}", *(a[own] for a in (*columns, values)))
        total += counts
    return total


def join_cell(cell: tuple[int, int, int], place: Location, steps: Sequence[int]) -> np.ndarray:
    """``cell`` is its number, that of its first part, and the entries in each."""
    number, first, size = cell
    total = np.zeros(len(steps), np.int64)
    for part, (slices, *columns, values) in enumerate(_runs(place, number, size), first):
        starts = np.flatnonzero(np.concatenate([[True], slices[1:] != slices[:-1]]))
        touched, coords = [slices[starts]], np.empty((len(values), len(columns)), np.uint32)
        for axis, column in enumerate(columns):
            rows, coords[:, axis] = np.unique(column, return_inverse=True)
            touched.append(rows)
        offsets = np.append(starts, len(values)).astype(np.int64)
        total += _write_part(place, part, touched, steps, offsets, coords, values)
    return total


def _runs(place: Location, cell: int, size: int) -> Iterator[list[np.ndarray]]:
    """A cell's entries, ``size`` at a time: the indices along each axis, and the values."""
    held: list[list[np.ndarray]] = []
    count = 0

    def taken() -> list[np.ndarray]:
        joined = list(map(np.concatenate, zip(*held, strict=True)))
        held.clear()
        return joined

    for name in place.child(f"cells/{cell}").names() or ():
        arrays = read_packet(place, f"cells/{cell}/{name}")
        while len(arrays[0]):
            held.append([array[: size - count] for array in arrays])
            arrays = [array[size - count :] for array in arrays]
            if not (count := (count + len(held[-1][0])) % size):
                yield taken()
    if held:
        yield taken()


def _write_part(
    place: Location, part: int, touched: Sequence[np.ndarray], steps: Sequence[int], *data: Any
) -> list[int]:
    pieces = []
    for axis, (rows, step) in enumerate(zip(touched, steps, strict=True)):
        by_block = np.split(rows, np.flatnonzero(np.diff(rows // step)) + 1)
        pieces.append(np.array([(own[0] // step * step, len(own)) for own in by_block], np.int64))
        for first, own in zip(pieces[-1][:, 0].tolist(), by_block, strict=True):
            write_packet(place, f"routes/{axis}/{first}/{part}", (own - first).astype(np.uint32))
    write_packet(place, f"parts/{part}", *pieces, *data)
    return list(map(len, touched))
