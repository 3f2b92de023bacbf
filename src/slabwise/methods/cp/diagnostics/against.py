"""A fitted model set against data: the checks that they belong together, and the model's cells."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.kernels.rows import khatri_rao
from slabwise.methods.preprocessing import as_fitted
from slabwise.readers.opening import Opened, open_input
from slabwise.sizes import shape_text
from slabwise.store.labels import Labels
from slabwise.store.sources import SparseSlab

ENTRY_CELLS = 1 << 17  # of the rows that are gathered for a run of entries


class Fitted(Protocol):
    """What is used here of a ``CPModel``, whose methods call these modules."""

    @property
    def weights(self) -> np.ndarray: ...
    @property
    def factors(self) -> list[np.ndarray]: ...
    @property
    def rank(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def labels(self) -> Labels: ...
    @property
    def non_negative(self) -> tuple[int, ...]: ...
    @property
    def l2(self) -> float: ...
    @property
    def missing(self) -> str: ...


def model_input(
    model: Any, shape: Sequence[int], tensor: Any, session: Session, free: int | None = None
) -> Opened:
    """``tensor``, checked against the model, and centred and scaled as the model's data was."""
    data, preprocessing = open_input(tensor, session), getattr(model, "preprocessing", None)
    data = data if preprocessing is None else data.unprocessed()
    check_same_modes(data, shape, getattr(model, "labels", None), free)
    return data if preprocessing is None else as_fitted(data, preprocessing, session, free)


def check_same_modes(
    data: Opened, shape: Sequence[int], labels: Any = None, free: int | None = None
) -> None:
    """Refuse data whose modes, but for ``free``, are not those of a model."""
    theirs = data.source.shape
    shared = [mode for mode in range(len(shape)) if mode != free]
    if len(theirs) != len(shape) or any(theirs[mode] != shape[mode] for mode in shared):
        wanted = " × ".join("any" if n == free else f"{m:,}" for n, m in enumerate(shape))
        raise InputError(
            f"The data has the shape {shape_text(theirs)}, but the model needs {wanted}. "
            "Pass data with the model's modes, in its order."
        )
    given = data.read_labels()
    for mode in shared if labels else ():
        ours, found = labels[mode], given[mode]
        if ours is not None and found is not None and (differs := ours != found).any():
            row = differs.argmax()
            raise InputError(
                f'Row {row} of mode "{data.mode_names[mode]}" is "{found[row]}" in the data, '
                f'but "{ours[row]}" in the model. Give the data the model\'s labels, in '
                "its order."
            )


def _split(extents: Sequence[int]) -> tuple[int, int]:
    """The fewest rows of two Khatri-Rao matrices that make a block, and where they part."""
    return min((math.prod(extents[:n]) + math.prod(extents[n:]), n) for n in range(1, len(extents)))


def model_block(matrices: Sequence[np.ndarray], box: Sequence[slice]) -> np.ndarray:
    """The cells of ``box``, of a model whose matrices hold its weights."""
    own = [matrix[side] for matrix, side in zip(matrices, box, strict=True)]
    extents = list(map(len, own))
    split = _split(extents)[1]
    return (khatri_rao(own[:split]) @ khatri_rao(own[split:]).T).reshape(extents)


def model_block_bytes(extents: Sequence[int], rank: int) -> int:
    return 8 * (math.prod(extents) + 2 * rank * _split(extents)[0])


def model_entries(
    matrices: Sequence[np.ndarray], slab: SparseSlab
) -> Iterator[tuple[slice, list[np.ndarray], np.ndarray]]:
    """Runs of a slab's entries, with their indices along each axis and the model's values."""
    step = max(ENTRY_CELLS // matrices[0].shape[1], 1)
    for start in range(0, len(slab.values), step):
        run = slice(start, min(start + step, len(slab.values)))
        slices = np.searchsorted(slab.offsets, np.arange(run.start, run.stop), side="right") - 1
        indices = [slices + slab.slices.start, *slab.coords[run].T]
        terms = matrices[0].take(indices[0], axis=0)
        for matrix, rows in zip(matrices[1:], indices[1:], strict=True):
            terms *= matrix.take(rows, axis=0)
        yield run, indices, terms @ np.ones(terms.shape[1])
