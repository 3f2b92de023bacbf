"""The read that compresses a tensor into replicas, as the engine takes it.

A *replica* is given as a (length, width) matrix for each axis, in storage order.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.flow import Flow
from slabwise.engine.planner import Needs
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.methods.compress import dense_blocks, sparse_trees
from slabwise.methods.surveying import finite_norm, refuse_non_finite
from slabwise.sizes import shape_text
from slabwise.store.sources import DenseSlab, DenseSource, Source

Piece = dense_blocks.Block | sparse_trees.Tree


@dataclass(frozen=True)
class CompressWay:
    """A read into results of these ``shapes``, by axis.

    ``extra`` is what its user holds beside them. With ``ranges``, pieces run ``add_ranges``.
    """

    source: Source
    shapes: Sequence[tuple[int, ...]]
    extra: Needs
    ranges: bool = False
    whole_slices = False
    min_slices = 1

    @property
    def seconds_per_cell(self) -> float:
        if isinstance(self.source, DenseSource):
            return 5e-11 * sum(max(min(shape), 8) for shape in self.shapes)
        return 2e-8 + 1e-10 * sum(math.prod(shape[-2:]) for shape in self.shapes)

    def needs(self, size: SlabSize) -> Needs:
        cells = list(map(math.prod, self.shapes))
        largest, copies = max(cells), 4 if self.ranges else 2
        if isinstance(self.source, DenseSource):
            scratch = max(
                dense_blocks.scratch_cells(size.extents, shape, largest, copies)
                for shape in set(self.shapes)
            )
        else:
            scratch = max(
                sparse_trees.scratch_cells(size.extents, self.source.extents, shape, copies - 1)
                for shape in set(self.shapes)
            )
        shared, partial, own = self.extra
        return Needs(shared, partial + 8 * sum(cells), own + 8 * scratch)


def pieces(slabs: Iterable[Any], result_cells: int) -> Iterator[Piece]:
    """The slabs, in pieces that are small enough to serve every replica from the cache."""
    for slab in slabs:
        if isinstance(slab, DenseSlab):
            yield from dense_blocks.blocks(slab, result_cells)
        else:
            yield from sparse_trees.trees(slab)


def own_rows(piece: Piece, matrices: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [matrix[rows] for matrix, rows in zip(matrices, piece.rows, strict=True)]


def compress_slabs(slabs: Iterator[Any], replicas: list[list[np.ndarray]]) -> list[np.ndarray]:
    cores = [np.zeros([matrix.shape[1] for matrix in matrices]) for matrices in replicas]
    for piece in pieces(slabs, max(core.size for core in cores)):
        for matrices, core in zip(replicas, cores, strict=True):
            piece.add_core(own_rows(piece, matrices), core)
    return cores


def add_arrays(left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
    return [np.add(a, b, out=a) for a, b in zip(left, right, strict=True)]


def compress_pass(flow: Flow, replicas: list[list[np.ndarray]]) -> Any:
    return flow.fold(compress_slabs, add_arrays, flow.input(replicas))


def compress_source(
    source: Source, replicas: Sequence[Sequence[np.ndarray]], session: Session
) -> list[np.ndarray]:
    """Plan and run one read. Matrices are (width, length), and all is in the user's mode order."""
    if source.survey is not None:
        refuse_non_finite(source.survey)
    shapes = [tuple(len(matrices[mode]) for mode in source.modes) for matrices in replicas]
    copies = sum(matrix.size for matrices in replicas for matrix in matrices)
    way = CompressWay(source, shapes, Needs(8 * (copies + max(map(math.prod, shapes))), 0, 0))
    what = f"Compressing to {shape_text(list(map(len, replicas[0])))}"
    layout = session.plan(
        source, [way], f"{what} ({len(shapes):,} replicas)" if shapes[1:] else what
    )
    with session.job(source, layout) as job, session.progress("Compressing", 1) as progress:
        by_axis = [
            [np.ascontiguousarray(matrices[mode].T, np.float64) for mode in source.modes]
            for matrices in replicas
        ]
        cores = job.run(compress_pass, by_axis, progress=progress)
        if not all(np.isfinite(core).all() for core in cores):
            finite_norm(source, job)  # names the cell, if the data is to blame
            raise InputError("The product overflows float64. Scale the data or the matrices down.")
    for n, core in enumerate(cores):
        cores[n] = np.ascontiguousarray(core.transpose(np.argsort(source.modes)))
    return cores
