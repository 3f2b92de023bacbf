"""Random replicas whose matrices are never stored, and the read that makes them.

A mode's matrices are runs of rows from a stack of random orthogonal matrices: the Hartley
transform, with random signs on its columns and its rows shuffled. Like Gaussian matrices they mix
every index into every row. Unlike them, any entry can be computed alone, the whole stack is applied
by FFT, and its least-squares problem is as well conditioned as can be.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.passes import Memory, Pass
from slabwise.kernels.survey import Survey
from slabwise.methods.compress.passes import Sums, core_pass, merge_sums, pieces, resurveyed
from slabwise.store.sources import Source

_MOST_STEPS = 300


class Projection:
    """The (length, width) matrices of ``count`` replicas, which share their first ``anchors``.

    A mode that is no longer than the replica is left as it is, and all of it is anchors.
    """

    def __init__(
        self, length: int, width: int, anchors: int, count: int, rng: np.random.Generator
    ) -> None:
        self.length, self.width, self.is_identity = length, width, width == length
        self.anchors = anchors = width if self.is_identity else anchors
        if self.is_identity:
            return
        n_stacked = -(-(anchors + count * (width - anchors)) // length)
        self._signs = rng.choice(np.array([-1, 1], np.int8), (n_stacked, length))
        self._waves = rng.permuted(
            np.tile(np.arange(length, dtype=np.uint64), (n_stacked, 1)), axis=1
        )
        angles = np.arange(length) * (2 * np.pi / length)
        self._table = (np.cos(angles) + np.sin(angles)) / math.sqrt(length)

    def matrix(self, replica: int, rows: slice | np.ndarray) -> np.ndarray:
        """Some rows of one replica's matrix."""
        indices = np.arange(*rows.indices(self.length)) if isinstance(rows, slice) else rows
        if self.is_identity:
            return (indices[:, None] == np.arange(self.width)).astype(np.float64)
        layers, waves = self._places(np.array(replica))
        turns = indices.astype(np.uint64)[:, None] * waves
        turns -= turns // self.length * self.length  # several times as fast as a remainder
        entries = self._table.take(turns.view(np.int64))
        entries *= self._signs[layers, indices[:, None]]
        return entries

    def spread(self, replicas: np.ndarray, values: np.ndarray) -> np.ndarray:
        """``Σ_p matrix(replicas[p]) @ values[p]``."""
        if self.is_identity:
            return values.sum(axis=0)
        stacked = np.zeros((*self._signs.shape, values.shape[2]))
        np.add.at(stacked, self._places(replicas), values)
        return self._unstacked(stacked)

    def solve(self, replicas: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The least-squares solution ``a`` of all ``matrix(replicas[p]).T @ a = values[p]``."""
        from scipy.sparse.linalg import LinearOperator, cg

        if self.is_identity:
            return values.mean(axis=0)
        shares = np.where(np.arange(self.width) < self.anchors, 1 / len(replicas), 1)
        known = np.zeros((*self._signs.shape, 1))
        known[self._places(replicas)] = 1

        def normal(column: np.ndarray) -> np.ndarray:
            return self._unstacked(known * _hartley(self._signs[:, :, None] * column[:, None]))

        operator = LinearOperator((self.length, self.length), normal, dtype=np.float64)
        right = self.spread(replicas, (values * shares)[:, :, None])
        return cg(operator, right, rtol=1e-12, maxiter=_MOST_STEPS)[0]

    def _places(self, replicas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each column of these replicas, its matrix in the stack and its frequency."""
        columns = np.arange(self.width)
        rows = columns + (columns >= self.anchors) * replicas[..., None] * (
            self.width - self.anchors
        )
        return rows // self.length, self._waves.reshape(-1)[rows]

    def _unstacked(self, stacked: np.ndarray) -> np.ndarray:
        return (self._signs[:, :, None] * _hartley(stacked)).sum(axis=0)


def projections_of(
    source: Source, widths: Sequence[int], anchors: int, count: int, rng: np.random.Generator
) -> list[Projection]:
    """By axis. They are drawn by mode, like ``widths``, so the slab mode changes no result."""
    pairs = zip(source.shape, widths, strict=True)
    by_mode = [Projection(length, width, anchors, count, rng) for length, width in pairs]
    return [by_mode[mode] for mode in source.modes]


def _hartley(stacked: np.ndarray) -> np.ndarray:
    """Along axis 1. It is symmetric and orthogonal, so is its own inverse."""
    spectrum = np.fft.fft(stacked, axis=1, norm="ortho")
    return spectrum.real - spectrum.imag


def replica_pass(source: Source, widths: tuple[int, ...], count: int, extra: Memory) -> Pass[Sums]:
    """It takes ``(projections, count, modes to survey)``. Its one array is the stack of replicas.

    ``extra`` is what the caller needs for its work on the replicas.
    """
    stacks = [length + count * width for length, width in zip(source.extents, widths, strict=True)]
    shared = 17 * sum(stacks) + 80 * max(stacks)  # the projections, and the copies of one solve
    extra = extra._replace(shared=extra.shared + shared)
    return core_pass(replica_slabs, merge_sums, source, {widths: count}, extra, makes_matrices=True)


def replica_slabs(
    slabs: Iterator[Any], projections: list[Projection], count: int, modes: tuple[int, ...] | None
) -> Sums:
    widths = tuple(projection.width for projection in projections)
    cores, found = np.zeros((count, *widths)), Survey()
    for piece in pieces(slabs, [widths]):
        found, piece = resurveyed(found, piece, modes), piece.renumbered()
        sides = list(zip(projections, piece.rows, strict=True))
        for replica, core in enumerate(cores):
            piece.add_core([projection.matrix(replica, rows) for projection, rows in sides], core)
    return Sums([cores], found)
