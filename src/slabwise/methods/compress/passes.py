"""The read that compresses a tensor into replicas, as the engine takes it.

A *replica* is given as a (length, width) matrix for each axis, in storage order.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, P, Pass
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.kernels.survey import Survey, merge_surveys, survey
from slabwise.methods.compress import dense_blocks, sparse_trees
from slabwise.methods.surveying import refuse_non_finite, survey_of, usable_norm
from slabwise.sizes import shape_text
from slabwise.store.sources import DenseSource, Source, SparseSlab

Piece = dense_blocks.Block | sparse_trees.Tree


def core_pass(
    fold: Callable[..., P],
    merge: Callable[[P, P], P],
    source: Source,
    shapes: Mapping[tuple[int, ...], int],
    extra: Memory,
    *,
    ranges: bool = False,
    makes_matrices: bool = False,
) -> Pass[P]:
    """A pass whose fold adds ``pieces`` into cores, given as a count for each shape, by axis.

    ``extra`` is what its user holds beside them. With ``ranges``, pieces run ``add_ranges``.
    With ``makes_matrices``, a task computes the rows of the matrices that each piece needs.
    """

    def scratch_cells(size: SlabSize, widths: tuple[int, ...]) -> int:
        rows: Sequence[int]
        if isinstance(source, DenseSource):
            rows = dense_blocks.block_extents(size.extents, dense_blocks.block_cells(shapes))
            cells = dense_blocks.scratch_cells(rows, widths, ranges)
        else:
            rows = sparse_trees.tree_rows(source)
            cells = sparse_trees.scratch_cells(source, widths, ranges)
        matrices = [n * width for n, width in zip(rows, widths, strict=True)]
        return cells + makes_matrices * (sum(matrices) + 3 * max(matrices))

    def memory(size: SlabSize) -> Memory:
        scratch = max(scratch_cells(size, shape) for shape in shapes)
        cells = sum(count * math.prod(shape) for shape, count in shapes.items())
        return extra._replace(
            partial=extra.partial + 8 * cells, scratch=extra.scratch + 8 * scratch
        )

    if isinstance(source, DenseSource):
        seconds = 5e-11 * sum(count * max(min(shape), 8) for shape, count in shapes.items())
    else:
        seconds = 2e-8 + 1e-10 * sum(n * math.prod(shape[-2:]) for shape, n in shapes.items())
    return Pass(fold, merge, memory, seconds_per_cell=seconds)


def pieces(slabs: Iterable[Any], shapes: Iterable[Sequence[int]]) -> Iterator[Piece]:
    """The slabs, in pieces of a good size for results of these shapes."""
    dense: Any = functools.partial(dense_blocks.blocks, most_cells=dense_blocks.block_cells(shapes))
    for kind, run in itertools.groupby(slabs, type):  # there is one run, or none
        cut = sparse_trees.trees if kind is SparseSlab else dense
        yield from cut(run)


def resurveyed(found: Survey, piece: Piece, modes: Sequence[int] | None) -> Survey:
    """``found`` with the piece's cells too, unless ``modes`` is None. This saves a read."""
    if modes is None or not isinstance(piece, dense_blocks.Block):
        return found
    return merge_surveys(found, survey(piece.cells, piece.rows, modes))


def modes_to_survey(source: Source) -> tuple[int, ...] | None:
    return None if source.prepared().survey else source.modes


def norm_after_read(source: Source, found: Survey) -> float:
    """``found`` is what a read saw that was given `modes_to_survey`."""
    return usable_norm(source.prepared().survey or found)


def own_rows(piece: Piece, matrices: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [matrix[rows] for matrix, rows in zip(matrices, piece.rows, strict=True)]


def compress_slabs(slabs: Iterator[Any], replicas: list[list[np.ndarray]]) -> list[np.ndarray]:
    cores = [np.zeros([matrix.shape[1] for matrix in matrices]) for matrices in replicas]
    for piece in pieces(slabs, [core.shape for core in cores]):
        for matrices, core in zip(replicas, cores, strict=True):
            piece.add_core(own_rows(piece, matrices), core)
    return cores


def add_arrays(left: list[np.ndarray], right: list[np.ndarray]) -> list[np.ndarray]:
    return [np.add(a, b, out=a) for a, b in zip(left, right, strict=True)]


class Sums(NamedTuple):
    """Arrays that add up over tasks, and what was seen of the cells on the way."""

    arrays: list[np.ndarray]
    survey: Survey


def merge_sums(left: Sums, right: Sums) -> Sums:
    return Sums(add_arrays(left.arrays, right.arrays), merge_surveys(left.survey, right.survey))


def compress_source(
    source: Source, replicas: Sequence[Sequence[np.ndarray]], session: Session
) -> list[np.ndarray]:
    """Plan and run one read. Matrices are (width, length), and all is in the user's mode order."""
    refuse_non_finite(source.survey)
    shapes = [tuple(len(matrices[mode]) for mode in source.modes) for matrices in replicas]
    copies = sum(matrix.size for matrices in replicas for matrix in matrices)
    held = Memory(8 * (copies + max(map(math.prod, shapes))))
    a_pass = core_pass(compress_slabs, add_arrays, source, Counter(shapes), held)
    what = f"Compressing to {shape_text(list(map(len, replicas[0])))}"
    what += f" ({len(shapes):,} replicas)" if shapes[1:] else ""
    by_axis = [
        [np.ascontiguousarray(matrices[mode].T, np.float64) for mode in source.modes]
        for matrices in replicas
    ]
    cores = session.reduce(source, a_pass, by_axis, what=what)
    if not all(np.isfinite(core).all() for core in cores):
        refuse_non_finite(survey_of(source, session))  # names the cell, if the data is to blame
        raise InputError("The product overflows float64. Scale the data or the matrices down.")
    for n, core in enumerate(cores):
        cores[n] = np.ascontiguousarray(core.transpose(np.argsort(source.modes)))
    return cores
