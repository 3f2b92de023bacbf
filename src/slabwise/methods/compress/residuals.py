"""One read that sets a CP model, a Tucker model or a tensor train against data, slice by slice."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from slabwise.checks import check_choice
from slabwise.engine.cutting import SlabSize
from slabwise.engine.passes import Memory, Pass
from slabwise.engine.session import Session
from slabwise.engine.workspace import OverBudgetError
from slabwise.errors import InputError
from slabwise.lookup import match_labels, match_modes
from slabwise.methods.compress import dense_blocks
from slabwise.methods.compress.sparse_trees import entry_runs
from slabwise.methods.surveying import survey_of
from slabwise.readers.describing import refuse_infinite
from slabwise.readers.opening import Opened, rearranged
from slabwise.sizes import shape_text
from slabwise.store.labels import Labels
from slabwise.store.sources import DenseSlab, DenseSource, Source

# The rows of the pass's result. Each is a sum, for every slice, over its observed or listed cells.
_ERRORS, _DATA, _COUNT, _MODEL = range(4)
_SIDES = ("the data", "the model")


class CellModel(Protocol):
    """The arrays of a model, and the tensor that they stand for."""

    @property
    def arrays(self) -> list[np.ndarray]: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def cells(self, box: Sequence[slice]) -> np.ndarray:
        """A region, in float64."""

    def entries(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        """The cells at a list of coordinates, given by mode."""

    def slice_energies(self, mode: int, unit: float) -> np.ndarray:
        """The sum of squares of each slice, in squares of ``unit``."""


class TensorNetwork(CellModel, Protocol):
    def smaller(self) -> tuple[np.ndarray, np.ndarray]:
        """The sizes of cuts of this model, and the share of its energy that each leaves out."""


def lists_gaps(source: Source, missing: Any) -> bool:
    """Whether the cells that a sparse tensor does not list are missing."""
    if check_choice("missing", missing, ("nan", "unlisted")) == "nan":
        return False
    if isinstance(source, DenseSource):
        raise InputError(
            'missing="unlisted" is for sparse tensors. In a dense one, put NaN in the missing '
            "cells, and leave the option out."
        )
    return True


def matched(
    data: Opened, shape: Sequence[int], names: Sequence[str], labels: Labels, session: Session
) -> Source:
    """The data, with its modes and labels in a model's order."""
    order, given = match_modes(data.mode_names, names, _SIDES), data.labels
    rows = [match_labels(given[n], labels[m], names[m], _SIDES) for m, n in enumerate(order)]
    if tuple(data.shape[n] for n in order) != tuple(shape):
        raise InputError(
            f"The data has the shape {shape_text(data.shape)}, but the model has "
            f"{shape_text(shape)}. Pass the tensor that was compressed."
        )
    if list(order) == sorted(order) and all(own is None for own in rows):
        return data.source
    return rearranged(data.source, order, rows, session)


def slice_residuals(
    network: CellModel,
    source: Source,
    mode: int,
    missing: Any,
    session: Session,
    most_cells: int = 1 << 22,
) -> dict[str, np.ndarray]:
    """The columns of the table that ``residuals`` describes."""
    has_zeros = not lists_gaps(source, missing) and not isinstance(source, DenseSource)
    # A rough scale of the model keeps the squares in range.
    peaks = [float(np.abs(array.flat[:4096]).max()) or 1.0 for array in network.arrays]
    unit = max(peaks, key=lambda peak: abs(math.log(peak)))
    length, held = source.shape[mode], sum(array.size for array in network.arrays)

    def in_blocks(block: int) -> np.ndarray:
        def memory(size: SlabSize) -> Memory:
            shared = 3 * held if session.on_cluster or has_zeros else 0
            return Memory(8 * (shared + 10 * length), 8 * 4 * length, 8 * 6 * block)

        a_pass: Pass[Any] = Pass(residual_sums, np.add, memory, seconds_per_cell=1e-8)
        arguments = (network, source.modes, mode, unit, block)
        return session.reduce(source, a_pass, *arguments, what="Finding the residuals")

    try:
        sums = in_blocks(min(max(session.memory // (512 * session.threads), 1 << 12), most_cells))
    except OverBudgetError:  # a refusal must name a budget that does not grow with the budget
        sums = in_blocks(min(1 << 12, most_cells))
    if not np.isfinite(sums).all():
        refuse_infinite(survey_of(source, session).infinite)
        raise InputError("The data is too far from the model's scale. Check its units.")
    if has_zeros:
        sums[_ERRORS] += np.maximum(network.slice_energies(mode, unit) - sums[_MODEL], 0)
        sums[_COUNT] = float(math.prod(source.shape) // length)
    residuals, norms = np.sqrt(sums[[_ERRORS, _DATA]])
    errors = residuals / np.where(norms > 0, norms, np.nan)
    counts = sums[_COUNT].astype(np.int64 if sums[_COUNT].max() < 2**63 else float)
    columns = {"residual": residuals * unit, "norm": norms * unit}
    return columns | {"error": errors, "fit": 1 - errors, "n_observed": counts}


def residual_sums(
    slabs: Iterator[Any],
    network: CellModel,
    modes: Sequence[int],
    mode: int,
    unit: float,
    block: int,
) -> np.ndarray:
    sums, back = np.zeros((4, network.shape[mode])), np.argsort(modes)
    axes, axis = list(range(len(modes))), back[mode]
    for slab in slabs:
        if not isinstance(slab, DenseSlab):
            for indices, values in entry_runs(slab, block // (8 + 2 * len(modes))):
                values, model = values / unit, network.entries([indices[n] for n in back]) / unit
                terms = ((values - model) ** 2, values**2, 1.0, model**2)
                for total, term in zip(sums, terms, strict=True):
                    np.add.at(total, indices[axis], term)
            continue
        for box, cells in dense_blocks.blocks([slab], block):
            errors = (cells - network.cells([box[n] for n in back]).transpose(modes)) / unit
            cells, own = cells / unit, sums[:, box[axis]]
            own[_COUNT] += cells.size // cells.shape[axis]
            if (gaps := np.isnan(cells)).any():
                cells[gaps] = errors[gaps] = 0
                own[_COUNT] -= gaps.sum(axis=tuple(n for n in axes if n != axis))
            own[_ERRORS] += np.einsum(errors, axes, errors, axes, [axis])
            own[_DATA] += np.einsum(cells, axes, cells, axes, [axis])
    return sums
