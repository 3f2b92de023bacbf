"""``CPModel.residuals``: how far each slice lies from the model."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.settings import Engine, open_session
from slabwise.errors import InputError
from slabwise.methods.cp.diagnostics import against
from slabwise.methods.cp.options import has_gaps
from slabwise.methods.surveying import surveyed
from slabwise.store import boxes
from slabwise.store.sources import DenseSlab, DenseSource, Source, SparseSlab

# The rows of a pass's result. Each is a sum, for every slice, over its observed or listed cells.
_ERRORS, _DATA, _COUNT, _MODEL = range(4)
_BLOCK_CELLS = 1 << 16  # a block and its model stay in the cache


def _block_extents(extents: Sequence[int]) -> tuple[int, ...]:
    return boxes.grown([1] * len(extents), extents, _BLOCK_CELLS)


def _residual_pass(source: Source, rank: int, length: int) -> Pass[np.ndarray]:
    def memory(size: SlabSize) -> Memory:
        scratch = 8 * 10 * against.ENTRY_CELLS
        if isinstance(source, DenseSource):
            block = _block_extents(size.extents)
            scratch = 5 * against.model_block_bytes(block, 0)
            scratch += against.model_block_bytes(block, rank)
        return Memory(8 * (2 * rank * sum(source.extents) + 10 * length), 8 * 4 * length, scratch)

    return Pass(residual_sums, operator.iadd, memory, seconds_per_cell=1e-8)


def slice_residuals(
    model: against.Fitted, tensor: Any, mode: int, engine: Engine | None
) -> dict[str, np.ndarray]:
    """The columns of the table that `CPModel.residuals` describes."""
    with open_session(engine) as session:
        data = against.model_input(model, model.shape, tensor, session)
        source, unit = data.source, float(model.weights[0]) or 1.0  # keeps the squares in range
        gaps, axis = has_gaps(source, model.missing, source.survey), source.modes.index(mode)
        a_pass = _residual_pass(source, model.rank, model.shape[mode])
        with (
            session.open(session.plan(source, [a_pass], "Finding the residuals")) as run,
            session.progress("Residuals", 1) as progress,
        ):
            matrices = [model.factors[n] for n in source.modes]
            matrices[axis] = matrices[axis] * (model.weights / unit)
            sums = run.reduce(a_pass, matrices, axis, unit, progress=progress)
            if not np.isfinite(sums).all():
                has_gaps(source, model.missing, surveyed(source, run))  # names an infinite cell
                raise InputError("The data is too far from the model's scale. Check its units.")
    if not isinstance(source, DenseSource) and not gaps:  # the absent cells are observed zeros
        gram = functools.reduce(np.multiply, (m.T @ m for n, m in enumerate(matrices) if n != axis))
        whole = np.einsum("ir,ir->i", matrices[axis] @ gram, matrices[axis])
        sums[_ERRORS] += np.maximum(whole - sums[_MODEL], 0)
        sums[_COUNT] = np.prod(model.shape, dtype=float) / model.shape[mode]
    errors, norms = np.sqrt(sums[[_ERRORS, _DATA]])
    fits = 1 - errors / np.where(norms > 0, norms, np.nan)
    counts = sums[_COUNT].astype(np.int64 if sums[_COUNT].max() < 2**63 else float)
    return {"residual": errors * unit, "norm": norms * unit, "fit": fits, "n_observed": counts}


def residual_sums(
    slabs: Iterator[Any], matrices: list[np.ndarray], axis: int, unit: float
) -> np.ndarray:
    sums = np.zeros((4, len(matrices[axis])))
    for slab in slabs:
        add = _add_dense if isinstance(slab, DenseSlab) else _add_sparse
        add(slab, matrices, axis, unit, sums)
    return sums


def _add_dense(
    slab: DenseSlab, matrices: list[np.ndarray], axis: int, unit: float, sums: np.ndarray
) -> None:
    axes = list(range(len(matrices)))
    for part in boxes.tiles(boxes.whole(slab.cells.shape), _block_extents(slab.cells.shape)):
        box, cells = boxes.shifted(part, slab.box), np.divide(slab.cells[part], unit, dtype=float)
        errors = against.model_block(matrices, box)
        errors -= cells
        own = sums[:, box[axis]]
        own[_COUNT] += cells.size // cells.shape[axis]
        if (missing := np.isnan(cells)).any():
            cells[missing] = errors[missing] = 0
            own[_COUNT] -= missing.sum(axis=tuple(n for n in axes if n != axis))
        own[_ERRORS] += np.einsum(errors, axes, errors, axes, [axis])
        own[_DATA] += np.einsum(cells, axes, cells, axes, [axis])


def _add_sparse(
    slab: SparseSlab, matrices: list[np.ndarray], axis: int, unit: float, sums: np.ndarray
) -> None:
    for run, indices, predicted in against.model_entries(matrices, slab):
        values = np.divide(slab.values[run], unit, dtype=np.float64)
        terms = ((values - predicted) ** 2, values**2, 1.0, predicted**2)
        for total, term in zip(sums, terms, strict=True):
            np.add.at(total, indices[axis], term)
