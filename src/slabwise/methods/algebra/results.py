"""``out``: checking it, and sending an update by the route that suits its operands and result."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.session import Session
from slabwise.errors import InputError
from slabwise.limits import check_shape
from slabwise.methods.algebra.direct import directly
from slabwise.methods.algebra.listed import as_coo, least_entries, listing_workspace, result_batches
from slabwise.methods.algebra.panels import Panels
from slabwise.methods.algebra.terms import IndexedOperand, Operand, Product, Update
from slabwise.readers.describing import distinct_names
from slabwise.readers.inputs import DenseInput, SparseInput
from slabwise.readers.storing.saving import write_input
from slabwise.store import boxes
from slabwise.store.header import find_header
from slabwise.store.labels import Labels, default_names
from slabwise.store.location import locate
from slabwise.store.tensor import Tensor
from slabwise.store.writing import check_destination, check_space

_FEW_CELLS = 1 << 16


def deliver(
    update: Update, out: Any, overwrite: bool, session: Session, *, sparse: bool = False
) -> Any:
    """Work out ``update``. If it has a ``beta`` and no addend, that is what ``out`` holds.

    ``sparse`` is whether the product is sparse, so that the result may be.
    """
    shape = update.product.shape
    out = out.path if isinstance(out, Tensor) else out
    stored = isinstance(out, str | os.PathLike)
    if stored:
        _check_path(out, shape, overwrite, needed=bool(update.beta and not update.addend))
    elif out is not None:
        _check_array(out, shape)
    if update.beta and not update.addend:
        update = replace(update, addend=_earlier(out, update, sparse, session))
    sparse = sparse and (update.addend is None or update.addend.is_sparse)
    with np.errstate(all="ignore"):
        if stored:
            return _to_store(update, out, overwrite, sparse, session)
        if out is not None:
            return _to_array(update, out, session)
        if sparse and shape:
            return _to_coo(update, session)
        result = _to_array(update, None, session)
        return result if shape else float(result)


def _check_array(out: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray | np.matrix):
        raise InputError(
            f"out must be a plain NumPy array of shape {shape}, or the path of a store, but it is "
            f"a {type(out).__name__}."
        )
    _check_out_shape(out.shape, shape)
    if out.dtype.kind != "f":
        raise InputError(
            f"out has dtype {out.dtype}, which cannot hold the result. Pass an array of floats."
        )
    if not out.flags.writeable:
        raise InputError("out is read-only. Pass an array that can be written to.")


def _check_out_shape(found: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if found != shape:
        raise InputError(
            f"out has shape {found}, but the result has shape {shape}. Pass an out of that shape."
        )


def _check_path(path: Any, shape: tuple[int, ...], overwrite: bool, *, needed: bool) -> None:
    if len(shape) < 2:
        raise InputError(
            f"The result has shape {shape}, and a store needs at least 2 modes. "
            "Leave out= out, or pass an array."
        )
    check_shape(shape)
    if needed and find_header(locate(path)) is None:
        raise InputError(f"beta needs an out that exists, and {path} is no store. Pass beta=0.")
    check_destination(path, overwrite)


def _earlier(out: Any, update: Update, sparse: bool, session: Session) -> Operand:
    shape = update.product.shape
    if out is None:
        raise InputError(
            f"beta scales what out holds, but no out is given. "
            f"Pass one of shape {shape}, or beta=0."
        )
    addend = Operand(out, session)
    if addend.array is None and addend.ndim == len(shape):
        addend.follow(*_description(update), ("out", "the result"), session)
    _check_out_shape(addend.shape, shape)
    if addend.is_sparse and not sparse:
        raise InputError(
            f"The store {out} is sparse, and adding a dense result would fill it. "
            "Write the result to another path, with beta=0."
        )
    return addend


def _to_array(update: Update, out: np.ndarray | None, session: Session) -> np.ndarray:
    if (result := directly(update, out, session)) is not None:
        return result
    if update.addend and update.addend.is_sparse:  # only a driver is read as entries
        out = _to_array(Update(Product.of(update.addend), update.beta), out, session)
        update = replace(update, beta=1.0, addend=Operand(out, session))
    keeps = out is None or update.overlaps(out)
    panels = Panels(update, session, keeps=keeps, writes=False)
    result = panels.new_array() if out is None or keeps else out
    with session.progress("Multiplying", -(-result.size // panels.size.cells)) as progress:
        panels.fill(result, boxes.whole(result.shape), progress)
    if out is not None and keeps:
        out[...] = result
    return result if out is None else out


def _to_coo(update: Update, session: Session) -> Any:
    """Where many entries fall into few cells, summing them in place is quicker than sorting."""
    from sparse import COO

    product = update.product
    n_entries, n_cells = product.driver.operand.source.n_cells, math.prod(product.shape)
    sums = len(product.result) < len(product.lengths)
    room = session.memory // 16 // (8 * len(product.shape) + 24)
    if sums and n_cells <= min(max(2 * n_entries, _FEW_CELLS), room):
        return COO.from_numpy(_to_array(update, None, session) + 0.0)  # COO would list -0.0
    return as_coo(update, session)


def _to_store(update: Update, path: Any, overwrite: bool, sparse: bool, session: Session) -> Tensor:
    product, (names, labels) = update.product, _description(update)
    if sparse:
        check_space(path, least_entries(update) * (4 * len(names) - 4 + update.dtype.itemsize))
        workspace = listing_workspace(update, session)
        batches = result_batches(update, workspace)
        data = SparseInput(product.shape, batches, update.dtype, names, labels, counting=True)
        first = product.order[0]  # a mode that was not the slab mode may be too long for one
        mode = product.result.index(first) if first == product.driver.stored[0] else None
        return write_input(data, path, workspace, slab_mode=mode, overwrite=overwrite)
    panels = Panels(update, session, keeps=False, writes=True)
    cells = DenseInput(panels, names, labels)
    workspace = session.with_memory(panels.size.writer_bytes)
    return write_input(cells, path, workspace, slab_mode=panels.slab_mode, overwrite=overwrite)


def _description(update: Update) -> tuple[tuple[str, ...], Labels]:
    """Each mode keeps the name and the labels of the first operand that has them."""
    product = update.product
    addend = [IndexedOperand(update.addend, product.result)] if update.addend else []
    names: dict[int, str] = {}
    labels: dict[int, np.ndarray] = {}
    for operand, indices in [*addend, *product.factors]:
        unnamed = default_names(operand.ndim)
        for index, name, own in zip(indices, operand.mode_names, operand.labels, strict=True):
            if name not in unnamed:
                names.setdefault(index, name)
            if own is not None:
                labels.setdefault(index, own)
    inherited = (names.get(i) or names.get(product.renamed.get(i, i)) for i in product.result)
    return distinct_names(inherited), tuple(labels.get(index) for index in product.result)
