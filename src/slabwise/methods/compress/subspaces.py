"""Randomised bases for every mode at once, improved by each read. Axes are in storage order.

With a basis ``Q_m`` for each axis and a small tensor ``G``, the *guide*, one read gives the core
``X ×_m Q_mᵀ`` and, for every axis n, the *range* ``(X ×_{m≠n} Q_mᵀ)_(n) G_(n)ᵀ``. With a random
guide that is a sketch of the unfolding. With the last core as the guide it is a power step. A range
is only as large as its basis, and is a sum over cells, so slices may be cut.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.passes import Memory, Pass
from slabwise.engine.progress import Progress
from slabwise.engine.runs import Run
from slabwise.kernels.chains import chain
from slabwise.kernels.rows import aligned
from slabwise.kernels.segments import lane_width
from slabwise.kernels.survey import Survey
from slabwise.methods.compress.cores import leading_vectors
from slabwise.methods.compress.passes import (
    Sums,
    add_arrays,
    compress_slabs,
    core_pass,
    merge_sums,
    modes_to_survey,
    norm_after_read,
    own_rows,
    pieces,
    resurveyed,
)
from slabwise.store.sources import Source

_CORE_CELLS = 1 << 20  # extra columns give way where they would make the core larger than this
_LEAST_EXTRA = 2
_CORES = Pass(compress_slabs, add_arrays)


def oversampled(extents: Sequence[int], ranks: Sequence[int], extra: int) -> tuple[int, ...]:
    """The widths of bases from which to take models of these ranks."""
    while True:
        widths = tuple(min(rank + extra, n) for rank, n in zip(ranks, extents, strict=True))
        if extra <= _LEAST_EXTRA or math.prod(widths) <= max(_CORE_CELLS, 2 * math.prod(ranks)):
            return widths
        extra -= 1


def subspace_pass(source: Source, widths: tuple[int, ...], held: int = 0) -> Pass[Sums]:
    """``held`` counts the bytes that the caller needs for its work on the core."""
    sizes = [8 * n * lane_width(width) for n, width in zip(source.extents, widths, strict=True)]
    # The bases and a model's factors; a QR factorisation's copies; the guide and cores in turn.
    shared = 2 * sum(sizes) + 5 * max(sizes) + 8 * 6 * math.prod(widths) + held
    extra = Memory(shared, sum(sizes))
    return core_pass(range_slabs, merge_sums, source, {widths: 1}, extra, ranges=True)


class Subspaces:
    """Orthonormal ``bases``. After ``read``, ``core`` is the data in them, over its ``norm``.

    ``run`` was planned for the ``subspace_pass`` of these ``widths``. Unless the norm is given, the
    first read finds it, and refuses cells that are not finite.
    """

    def __init__(
        self, run: Run, widths: tuple[int, ...], rng: np.random.Generator, norm: float = 0
    ) -> None:
        self._run, self._source, self._rng, self._widths = run, run.layout.source, rng, widths
        self.bases = list(map(self._random_basis, self._source.extents, widths))
        self.core, self.norm = np.empty(0), norm
        self._guide, self._n_steps = self._random_guide(), 0
        self._ranges: list[np.ndarray] = []

    @property
    def is_whole(self) -> bool:
        """Whether the bases span every mode, so that no read can improve them."""
        return self._widths == self._source.extents

    def read(self, progress: Progress, *more: Any, last: bool = False) -> None:
        """The ``last`` read leaves out the ranges, which are half of the work or more.

        ``more`` are for a pass that takes further arguments than ``range_slabs`` does.
        """
        source = self._source
        if last and self.norm:
            (core,) = self._run.reduce(_CORES, [self.bases], progress=progress)
        else:
            modes = None if self.norm else modes_to_survey(source)
            a_pass = self._run.layout.chosen
            sums = self._run.reduce(
                a_pass, self.bases, self._guide, modes, *more, progress=progress
            )
            core, *self._ranges = sums.arrays
            if not self.norm:
                self.norm = norm_after_read(source, sums.survey)
        self.core = core / self.norm

    def step(self) -> None:
        """Move each basis to its range."""
        turns = [self._replace(axis, self._take_range()) for axis in range(len(self.bases))]
        # A core in random bases says next to nothing about the data.
        self._guide = _unit(chain(self.core, turns)) if self._n_steps else self._random_guide()
        self._n_steps += 1

    def step_keeping(self, core: np.ndarray, factors: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Keep a Tucker model of ``self.core``, and add what each range has most of beside it.

        So the next model can be no worse. Returns the model's factors in the new bases.
        """
        moved = []
        for axis, factor in enumerate(factors):
            kept, rest = self.bases[axis] @ factor, self._take_range()
            rest = rest - kept @ (kept.T @ rest)
            rest = rest @ leading_vectors(rest.T, rest.shape[1] - kept.shape[1])
            moved.append(self._replace(axis, np.hstack([kept, rest])).T @ factor)
        self._guide = _unit(chain(core, [factor.T for factor in moved]))
        return moved

    def _take_range(self) -> np.ndarray:
        width = self._widths[-len(self._ranges)]
        return self._ranges.pop(0)[:, :width] / self.norm

    def _replace(self, axis: int, columns: np.ndarray) -> np.ndarray:
        """Make a basis of ``columns``. Returns the matrix from the old coordinates to the new."""
        old, self.bases[axis] = self.bases[axis], np.ascontiguousarray(np.linalg.qr(columns).Q)
        return old.T @ self.bases[axis]

    def _random_basis(self, length: int, width: int) -> np.ndarray:
        return np.ascontiguousarray(np.linalg.qr(self._rng.standard_normal((length, width))).Q)

    def _random_guide(self) -> np.ndarray:
        return _unit(self._rng.standard_normal(self._widths))


def _unit(guide: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(guide / (np.linalg.norm(guide) or 1))


def range_slabs(
    slabs: Iterator[Any], bases: list[np.ndarray], guide: np.ndarray, modes: tuple[int, ...] | None
) -> Sums:
    core, found = np.zeros(guide.shape), Survey()
    ranges = [aligned((len(basis), lane_width(basis.shape[1]))) for basis in bases]
    for piece in pieces(slabs, [guide.shape]):
        found = resurveyed(found, piece, modes)
        piece.add_ranges(own_rows(piece, bases), core, guide, own_rows(piece, ranges))
    return Sums([core, *ranges], found)
