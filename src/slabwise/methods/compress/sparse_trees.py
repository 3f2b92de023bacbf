"""Algorithm 4 on sparse slabs, a tree of fibres at a time. Axes are in storage order.

The tree has a level for each axis, and a node for each distinct beginning of a coordinate, so empty
fibres and slices cost nothing. From the leaves up, a node's row is the sum over its children of
``outer(matrix[child's index], child's row)``. At order 3 these rows are ``T1`` and ``T2``.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.kernels.segments import add_row_products, in_lanes, lane_width, outer_sums
from slabwise.store.sources import SparseSlab

TREE_ENTRIES = 1 << 17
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
        rows = tuple(found + side.start for found, side in zip(used, self.rows, strict=True))
        return self._replace(rows=rows, indices=[place.astype(np.uint32) for place in places])


def trees(slab: SparseSlab) -> Iterator[Tree]:
    rows = (slab.slices, *[slice(0, None)] * slab.coords.shape[1])
    for start in range(0, len(slab.values), TREE_ENTRIES):
        part = slice(start, start + TREE_ENTRIES)
        coords, values = slab.coords[part], slab.values[part].astype(np.float64)
        offsets = slab.offsets.clip(start, start + len(values)) - start
        slices = np.flatnonzero(offsets[1:] > offsets[:-1])
        begins = np.zeros(len(values) + 1, bool)  # whether a node of this level begins at an entry
        begins[offsets] = True
        indices, bounds = [slices.astype(np.uint32)], [np.array([0, len(slices)])]
        for column in coords.T:
            parents = begins.copy()
            begins[1:-1] |= column[1:] != column[:-1]
            firsts = np.flatnonzero(begins)
            indices.append(column[firsts[:-1]])
            bounds.append(np.flatnonzero(parents[firsts]))
        yield Tree(rows, indices, bounds, values[:, None])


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


def _batch_cells(widths: Sequence[int]) -> int:
    return max(_BATCH_CELLS, math.prod(widths[:-1]) * lane_width(widths[-1]))


def scratch_cells(
    size: Sequence[int], extents: Sequence[int], widths: Sequence[int], copies: int
) -> int:
    """Two trees, ``copies`` of a batch at each level, and the padded matrix of the leaves."""
    n_slices, n_entries = size[0], min(size[1], TREE_ENTRIES)
    tree = (3 + 2 * len(widths)) * n_entries + 3 * n_slices
    padding = max(lane_width(width) / width for width in widths) if copies > 1 else 0
    batches = int((copies * len(widths) + padding) * _batch_cells(widths))
    leaves = 2 * min(extents[-1], n_entries) * lane_width(widths[-1])
    return 2 * tree + batches + n_slices * widths[0] + leaves
