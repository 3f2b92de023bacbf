"""Algorithm 4 on sparse slabs, a tree of fibres at a time. Axes are in storage order.

The tree has a level for each axis, and a node for each distinct beginning of a coordinate, so empty
fibres and slices cost nothing. From the leaves up, a node's row is the sum over its children of
``outer(matrix[child's index], child's row)``. At order 3 these rows are ``T1`` and ``T2``.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.kernels.segments import add_row_products, in_lanes, lane_width, outer_sums
from slabwise.store.sources import Source, SparseSlab

TREE_ENTRIES = 1 << 16
_BATCH_CELLS = 1 << 17  # of the rows of one level; more if the result is larger than this


class Tree(NamedTuple):
    """Some entries. Its methods take only the ``rows`` of each axis's matrix.

    ``indices[a]`` has each node's place in ``rows[a]``. The children of node n of the level above
    are the nodes from ``bounds[a][n]`` to ``bounds[a][n + 1]``.
    """

    rows: tuple[Any, ...]
    indices: list[np.ndarray]
    bounds: list[np.ndarray]
    values: np.ndarray

    def add_core(self, matrices: Sequence[np.ndarray], core: np.ndarray) -> None:
        _Walk(self, matrices, core).run()

    def add_slices(self, matrices: Sequence[np.ndarray], out: np.ndarray) -> None:
        """``add_core`` with no matrix for the first axis. ``out`` begins at the first slice."""
        _SliceWalk(self, [np.empty(0), *matrices], out).run()

    def add_ranges(
        self,
        matrices: Sequence[np.ndarray],
        core: np.ndarray,
        guide: np.ndarray,
        ranges: Sequence[np.ndarray],
    ) -> None:
        """``add_core``, and add to each range the derivative of ``⟨core, guide⟩`` by that matrix.

        The ranges are padded, as ``kernels.segments`` describes.
        """
        _Walk(self, matrices, core, in_lanes(guide).reshape(len(guide), -1), ranges).run()

    def renumbered(self) -> "Tree":
        """The same tree, needing only those rows of the matrices that it has entries for."""
        used, places = zip(*(np.unique(i, return_inverse=True) for i in self.indices), strict=True)
        return self._replace(rows=used, indices=[place.astype(np.uint32) for place in places])


def trees(slabs: Iterable[SparseSlab]) -> Iterator[Tree]:
    """Trees of one size, whatever the slabs': each has a fixed cost for every replica."""
    parts: list[tuple[np.ndarray, ...]] = []
    room = TREE_ENTRIES
    for slices, offsets, coords, values in slabs:
        start = 0
        while start < len(values):
            stop = min(start + room, len(values))
            counts = np.diff(offsets.clip(start, stop))
            own = np.repeat(np.arange(slices.start, slices.stop, dtype=np.uint32), counts)
            parts.append((own, *coords[start:stop].T.copy(), values[start:stop].astype(np.float64)))
            start, room = stop, room - (stop - start)
            if not room:
                yield _tree(parts)
                parts, room = [], TREE_ENTRIES
    if parts:
        yield _tree(parts)


def _tree(parts: list[tuple[np.ndarray, ...]]) -> Tree:
    *columns, values = map(np.concatenate, zip(*parts, strict=True))
    begins = np.zeros(len(values) + 1, bool)  # whether a node of this level begins at an entry
    begins[[0, -1]] = True
    indices, bounds = [], []
    for column in columns:
        parents = begins.copy()
        begins[1:-1] |= column[1:] != column[:-1]
        firsts = np.flatnonzero(begins)
        indices.append(column[firsts[:-1]])
        bounds.append(np.flatnonzero(parents[firsts]))
    return Tree((slice(None),) * len(columns), indices, bounds, values[:, None])


class _Walk:
    """One trip up a tree, in batches of nodes. With a guide, each batch then comes back down."""

    def __init__(
        self,
        tree: Tree,
        matrices: Sequence[np.ndarray],
        core: np.ndarray,
        guide: np.ndarray | None = None,
        ranges: Sequence[np.ndarray] = (),
    ) -> None:
        self._tree, self._core, self._guide, self._ranges = tree, core, guide, ranges
        self._matrices = list(map(np.ascontiguousarray, matrices))
        self._batch_cells = _batch_cells(core.shape)
        self._count = np.arange(len(tree.values), dtype=np.uint32)

    def run(self) -> None:
        tree, axis = self._tree, self._core.ndim - 1
        leaves, matrix = tree.indices[axis], self._matrices[axis]
        places, width = leaves, matrix.shape[1]
        if len(matrix) > len(leaves) and width != lane_width(width):  # pad the smaller of the two
            matrix, places = matrix[leaves], self._count
        matrix = in_lanes(matrix)
        for parent, bounds in self._batches(axis, 0, len(leaves), matrix.shape[1]):
            sums = outer_sums(bounds, tree.values, self._count, matrix, places)
            slopes = self._climb(axis - 1, parent, sums[:, 0])
            if slopes is not None:
                add_row_products(
                    bounds, tree.values, self._count, slopes, self._ranges[axis], leaves
                )

    def _batches(
        self, axis: int, first: int, count: int, width: int
    ) -> Iterator[tuple[int, np.ndarray]]:
        """For runs of the parents of some nodes: the first parent, and bounds among those nodes."""
        bounds, step = self._tree.bounds[axis], max(self._batch_cells // width, 1)
        low, high = bounds.searchsorted([first + 1, first + count]).tolist()
        for parent in range(low - 1, high, step):
            own = bounds[parent : min(parent + step, high) + 1] - first
            own[0], own[-1] = max(own[0], 0), min(own[-1], count)
            yield parent, own

    def _climb(self, axis: int, first: int, rows: np.ndarray) -> np.ndarray | None:
        """Take the rows of nodes from ``first`` on to the root. Gives the derivative by them."""
        indices, matrix = self._tree.indices[axis][first : first + len(rows)], self._matrices[axis]
        if axis == 0:
            return self._arrive(indices, rows)
        count, width = self._count, matrix.shape[1] * rows.shape[1]
        result = None if self._guide is None else np.zeros(rows.shape)
        for parent, bounds in self._batches(axis, first, len(rows), width):
            sums = outer_sums(bounds, matrix, indices, rows, count)
            slopes = self._climb(axis - 1, parent, sums.reshape(len(sums), width))
            if slopes is not None and result is not None:
                slopes = slopes.reshape(sums.shape)
                add_row_products(bounds, matrix, indices, slopes, result, count)
                flipped = in_lanes(slopes.transpose(0, 2, 1))
                add_row_products(bounds, rows, count, flipped, self._ranges[axis], indices)
        return result

    def _arrive(self, slices: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
        core, weights = self._core, self._matrices[0][slices]
        core += (weights.T @ rows).reshape(*core.shape[:-1], -1)[..., : core.shape[-1]]
        if self._guide is None:
            return None
        self._ranges[0][slices, : len(core)] += rows @ self._guide.T
        return weights @ self._guide


class _SliceWalk(_Walk):
    def _arrive(self, slices: np.ndarray, rows: np.ndarray) -> None:
        out = self._core
        own = rows.reshape(len(rows), *out.shape[1:-1], -1)[..., : out.shape[-1]]
        out[slices - self._tree.indices[0][0]] += own


def entry_runs(slab: SparseSlab, most: int) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """Runs of entries: their int64 indices along each axis, and their values in float64."""
    for start in range(0, len(slab.values), most):
        run = slice(start, min(start + most, len(slab.values)))
        slices = np.searchsorted(slab.offsets, np.arange(run.start, run.stop), side="right") - 1
        others = np.array(slab.coords[run].T, np.int64, order="C")
        yield [slices + slab.slices.start, *others], slab.values[run].astype(np.float64)


def _batch_cells(widths: Sequence[int]) -> int:
    return max(_BATCH_CELLS, math.prod(widths[:-1]) * lane_width(widths[-1]))


def tree_rows(source: Source) -> list[int]:
    """For each axis, the most indices that a tree can have."""
    return [min(length, source.n_cells, TREE_ENTRIES) for length in source.extents]


def scratch_cells(source: Source, widths: Sequence[int], ranges: bool) -> int:
    """Two trees, a few batches at each level, and copies of the first and last axes' rows."""
    n_entries, rows = min(source.n_cells, TREE_ENTRIES), tree_rows(source)
    copies = 2 * len(widths)
    if ranges:
        copies += len(widths) + max(lane_width(width) // width + 1 for width in widths)
    ends = 3 * rows[0] * widths[0] + 2 * rows[-1] * lane_width(widths[-1])
    return (6 + 4 * len(widths)) * n_entries + copies * _batch_cells(widths) + ends
