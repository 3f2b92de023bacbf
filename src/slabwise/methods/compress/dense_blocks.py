"""Algorithm 4 on dense slabs, a block at a time. Axes are in storage order."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slabwise.kernels.chains import along, chain, cheapest_order, largest_step, unfolded
from slabwise.kernels.rows import padded_width
from slabwise.store import boxes
from slabwise.store.sources import DenseSlab

_BLOCK_CELLS = 1 << 21  # a smaller block spends more on calls than it gains from the cache
_CELLS_PER_RESULT_CELL = 4  # each block visits the whole result, so must be larger than that


class Block(NamedTuple):
    """Some cells in float64. Its methods take only the ``rows`` of each axis's matrix."""

    rows: boxes.Box
    cells: np.ndarray

    def renumbered(self) -> "Block":
        return self

    def add_core(self, matrices: Sequence[np.ndarray], core: np.ndarray) -> None:
        core += chain(self.cells, matrices)

    def add_ranges(
        self,
        matrices: Sequence[np.ndarray],
        core: np.ndarray,
        guide: np.ndarray,
        ranges: Sequence[np.ndarray],
    ) -> None:
        """``add_core``, and add to each range the derivative of ``⟨core, guide⟩`` by that matrix.

        An axis that is shorter in the block than in the core is applied to the guide instead.
        """
        lengths = self.cells.shape
        order = cheapest_order(lengths, dict(enumerate(core.shape)))
        shrinking = [axis for axis in order if core.shape[axis] < lengths[axis]]
        growing = {axis: matrices[axis] for axis in order[len(shrinking) :]}
        done, spread = self.cells, chain(guide, {n: m.T for n, m in growing.items()})
        for place, axis in enumerate(shrinking):
            others = chain(done, {n: matrices[n] for n in shrinking[place + 1 :]})
            ranges[axis][:, : core.shape[axis]] += unfolded(others, axis) @ unfolded(spread, axis).T
            done = along(done, matrices[axis], axis)
        for axis in growing:
            spread = chain(guide, {n: m.T for n, m in growing.items() if n != axis})
            ranges[axis][:, : core.shape[axis]] += unfolded(done, axis) @ unfolded(spread, axis).T
        core += chain(done, growing)


def block_cells(shapes: Iterable[Sequence[int]]) -> int:
    """The size of a block, for results of these shapes."""
    return max(_BLOCK_CELLS, _CELLS_PER_RESULT_CELL * max(map(math.prod, shapes)))


def block_extents(extents: Sequence[int], cells: int) -> tuple[int, ...]:
    return boxes.grown([1] * len(extents), extents, cells)


def blocks(slabs: Iterable[DenseSlab], most_cells: int) -> Iterator[Block]:
    for box, cells in slabs:
        for part in boxes.tiles(boxes.whole(cells.shape), block_extents(cells.shape, most_cells)):
            yield Block(boxes.shifted(part, box), np.require(cells[part], np.float64, ("C", "A")))


def scratch_cells(block: Sequence[int], widths: Sequence[int], ranges: bool) -> int:
    """Two converted blocks, a few of the largest step, and the matrices' rows for a block."""
    copies = 4 if ranges else 2
    step = largest_step(block, widths)
    padding = max(padded_width(width) / width for width in widths)
    rows = sum(n * padded_width(width) for n, width in zip(block, widths, strict=True))
    return 2 * math.prod(block) + int((copies + padding) * step) + 3 * rows
