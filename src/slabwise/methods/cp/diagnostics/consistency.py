"""The read that finds the core consistency of several models at once (Bro and Kiers, 2003)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.methods.compress.dense_blocks import Block, block_cells, block_extents
from slabwise.methods.compress.passes import Piece, add_arrays, core_pass, own_rows, pieces
from slabwise.methods.cp.diagnostics import against
from slabwise.methods.cp.options import has_gaps
from slabwise.methods.surveying import surveyed
from slabwise.store.boxes import whole
from slabwise.store.sources import DenseSource, Source, SparseSlab


class Spread(NamedTuple):
    """A model's matrices by axis, with the weights spread evenly, and their pseudo-inverses."""

    matrices: list[np.ndarray]
    inverses: list[np.ndarray]

    @classmethod
    def of(cls, weights: np.ndarray, factors: Sequence[np.ndarray]) -> "Spread":
        matrices = [factor * weights ** (1 / len(factors)) for factor in factors]
        return cls(matrices, [np.ascontiguousarray(np.linalg.pinv(m).T) for m in matrices])


def _consistency_pass(source: Source, ranks: Sequence[int]) -> Pass[list[np.ndarray]]:
    """A compression, with room for the models and for their values at missing cells."""
    extents, rank = source.extents, max(ranks)
    models = 3 * sum(extents) * sum(ranks) + 4 * max(extents) * rank
    shapes = {(rank,) * len(extents): 1 for rank in ranks}
    held = Memory(8 * (models + 2 * rank ** len(extents)))
    compression = core_pass(model_cores, add_arrays, source, shapes, held)

    def memory(size: SlabSize) -> Memory:
        needs, filling = compression.memory(size), 8 * (size.cells + 6 * against.ENTRY_CELLS)
        if isinstance(source, DenseSource):
            block = block_extents(size.extents, block_cells(shapes))
            filling = 2 * against.model_block_bytes(block, rank) + math.prod(block)
        return needs._replace(scratch=needs.scratch + filling)

    return replace(compression, memory=memory)


class CoreFinder:
    """Making it plans the read, so what cannot fit the budget is refused at once."""

    def __init__(
        self, source: Source, ranks: Sequence[int], missing: str, session: Session
    ) -> None:
        self._source, self._missing, self._session = source, missing, session
        self._gaps = has_gaps(source, missing, source.survey)
        what = f"The core consistency at rank {max(ranks)}"
        self._layout = session.plan(source, [_consistency_pass(source, ranks)], what)

    def consistencies(self, models: Sequence[Any]) -> list[float]:
        """Each model is a pair: weights of 0 or more, and unit columns for each mode."""
        source, session = self._source, self._session
        unlisted = self._gaps and not isinstance(source, DenseSource)
        spreads = [Spread.of(w, [factors[n] for n in source.modes]) for w, factors in models]
        with (
            session.open(self._layout) as run,
            session.progress("Core consistency", 1) as progress,
        ):
            cores = run.reduce(self._layout.chosen, spreads, unlisted, progress=progress)
            if not all(np.isfinite(core).all() for core in cores):
                has_gaps(source, self._missing, surveyed(source, run))  # names an infinite cell
                raise InputError("The data is too far from the model's scale. Check its units.")
        for core, (matrices, inverses) in zip(cores, spreads, strict=True):
            if unlisted:  # the pass took the residuals, so the model's own core is still to add
                small = [p.T @ m for p, m in zip(inverses, matrices, strict=True)]
                core += against.model_block(small, whole(core.shape))
            core[np.diag_indices(len(core), core.ndim)] -= 1
        return [100 * (1 - float(np.vdot(core, core)) / len(core)) for core in cores]


def model_cores(slabs: Iterator[Any], spreads: list[Spread], unlisted: bool) -> list[np.ndarray]:
    """The data, compressed by each model's inverses. A missing cell has that model's value."""
    cores = [np.zeros([m.shape[1] for m in spread.matrices]) for spread in spreads]
    shapes = {core.shape: 1 for core in cores}
    if not unlisted:
        for piece in pieces(slabs, shapes):
            for spread, core in zip(spreads, cores, strict=True):
                _filled(piece, spread.matrices).add_core(own_rows(piece, spread.inverses), core)
        return cores
    for slab in slabs:
        for spread, core in zip(spreads, cores, strict=True):
            for piece in pieces([_less_model(slab, spread.matrices)], shapes):
                piece.add_core(own_rows(piece, spread.inverses), core)
    return cores


def _filled(piece: Piece, matrices: list[np.ndarray]) -> Piece:
    if not isinstance(piece, Block) or not (missing := np.isnan(piece.cells)).any():
        return piece
    cells = against.model_block(matrices, piece.rows)
    np.copyto(cells, piece.cells, where=np.logical_not(missing, out=missing))
    return piece._replace(cells=cells)


def _less_model(slab: SparseSlab, matrices: list[np.ndarray]) -> SparseSlab:
    residuals = slab.values.astype(np.float64)
    for run, _, predicted in against.model_entries(matrices, slab):
        residuals[run] -= predicted
    return slab._replace(values=residuals)
