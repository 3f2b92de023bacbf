"""A sparse result: its entries are listed, and then sorted and summed as any sparse input is."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.workspace import Workspace
from slabwise.errors import InputError
from slabwise.methods.algebra.terms import Operand, Update
from slabwise.readers.inputs import Batch
from slabwise.readers.objects import entries_per_batch
from slabwise.readers.routing import stored_batches
from slabwise.readers.storing.sorting import SortedEntries
from slabwise.sizes import bytes_text, shape_text
from slabwise.store.sources import Source, SparseSource

_SORTING_BYTES = 2 << 20
_MANY_SLICES = "Reading a sparse tensor of so many slices"


def _sparse_sources(update: Update) -> list[Source]:
    return [operand.source for operand in update.operands if operand.is_sparse]


def _held_bytes(update: Update) -> int:
    """The operands' offsets, which grow with their slices, and room to read and check them."""
    held = [source.held_bytes for source in _sparse_sources(update)]
    return sum(held) + max(held) // 4


def listing_workspace(update: Update, session: Session) -> Workspace:
    """What the budget leaves for the result, beside the operands."""
    held, labels = _held_bytes(update), 2 * session.held  # which are read, and written again
    if held + labels <= _SORTING_BYTES // 8:
        return session
    what = _MANY_SLICES if held > labels else "Copying the labels"
    session.require(2 * held + labels + _SORTING_BYTES, what)
    return session.with_memory(session.memory - held - labels)


def least_entries(update: Update) -> int:
    """The count of the product's entries, if no two can fall together, and otherwise 0."""
    operands = [factor.operand for factor in update.product.factors]
    known = update.alpha and all(operand.is_sparse for operand in operands)
    return math.prod(operand.source.n_cells for operand in operands) if known else 0


def result_batches(update: Update, workspace: Workspace) -> Iterator[Batch]:
    """The terms of a result whose tensors are all sparse, unsorted and with duplicates."""
    product = update.product
    step = entries_per_batch(2 * len(product.lengths), workspace)
    for coords, values in _product_batches(update, step) if update.alpha else ():
        yield coords, update.alpha * values
    for coords, values in _batches(update.addend, step) if update.addend else ():
        yield coords, update.beta * values


def _batches(operand: Operand, step: int) -> Iterator[Batch]:
    assert isinstance(operand.source, SparseSource)
    for coords, values in stored_batches(operand.source, step):
        yield coords, values.astype(np.float64)


def _product_batches(update: Update, step: int) -> Iterator[Batch]:
    product = update.product
    (driver, indices), partners = product.driver, product.partners
    for coords, values in _batches(driver, step):
        if partners and partners[0].operand.is_sparse:
            other, more = partners[0]
            columns = [(*indices, *more).index(index) for index in product.result]
            yield from _pairs((coords, values), other, columns, step)
            continue
        for vector, (index,) in partners:
            assert vector.array is not None
            values *= vector.array[coords[:, indices.index(index)]]
        kept = values != 0 if partners else slice(None)
        yield coords[kept][:, [indices.index(index) for index in product.result]], values[kept]


def _pairs(batch: Batch, other: Operand, columns: list[int], step: int) -> Iterator[Batch]:
    """Each entry of ``batch`` times each of ``other``."""
    for coords, values in _batches(other, step):
        n_pairs = len(batch[1]) * len(values)
        for start in range(0, n_pairs, step):
            left, right = np.divmod(np.arange(start, min(start + step, n_pairs)), len(values))
            both = np.concatenate([batch[0][left], coords[right]], axis=1)
            yield both[:, columns], batch[1][left] * values[right]


def as_coo(update: Update, session: Session) -> Any:
    """The result as a ``sparse.COO``. It may take three quarters of the budget."""
    from sparse import COO

    product, dtype = update.product, update.dtype
    shape, ndim = product.shape, len(product.shape)
    if math.prod(shape) >= 2**63:
        raise InputError(
            f"A sparse.COO cannot have the shape {shape}: it counts cells in 63 bits. "
            "Write the result to a store, with out=path."
        )

    held = _held_bytes(update)

    def require_room(nnz: int) -> None:
        n_bytes = nnz * (8 * ndim + dtype.itemsize)
        what = (
            f"Keeping the sparse {shape_text(shape)} result ({bytes_text(n_bytes)}) in memory, "
            "and not in a store given as out=path,"
        )
        what = _MANY_SLICES if held > n_bytes + _SORTING_BYTES else what
        session.require(held + max(n_bytes * 4 // 3, n_bytes + _SORTING_BYTES), what)

    if held + _SORTING_BYTES > session.memory:  # name a budget that does for any result
        require_room(max(sum(s.n_cells for s in _sparse_sources(update)), least_entries(update)))
    require_room(least_entries(update))
    workspace = session.with_memory(max((session.memory - held) // 4, _SORTING_BYTES))
    entries = SortedEntries(result_batches(update, workspace), shape, range(ndim), workspace)
    nnz = sum(entries.parts(lambda _, sums: len(sums)))
    require_room(nnz)
    coords, values, start = np.empty((ndim, nnz), np.intp), np.empty(nnz, dtype), 0
    for part, sums in entries.parts(lambda *part: part):
        run = slice(start, start + len(sums))
        coords[:, run], values[run], start = part.T, sums, run.stop
    return COO(coords, values, shape, has_duplicates=False, sorted=True)
