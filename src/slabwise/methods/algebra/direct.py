"""Arrays in memory, taken whole: no plan, no graph, and no copy of anything large."""

import math

import numpy as np

from slabwise.engine.session import Session
from slabwise.engine.threads import threads_for
from slabwise.methods.algebra.blocks import SUM_CELLS, IndexedArray, Pairing, is_ready, weighted_sum
from slabwise.methods.algebra.terms import IndexedOperand, Update
from slabwise.store.borrowed import modes_by_stride
from slabwise.store.mapping import shared_map

_MOST_COPIED = 1 << 20  # cells; a pass converts or transposes anything larger a slab at a time
_TRIFLE_BYTES = 1 << 16  # fits any budget


def directly(update: Update, out: np.ndarray | None, session: Session) -> np.ndarray | None:
    """The result, or None if it takes a pass: for a store, a large copy, or a tight budget."""
    product, addend, dtype = update.product, update.addend, update.dtype
    if any(operand.array is None for operand in update.operands) or shared_map(out) is not None:
        return None
    block, *partners = map(_block, (product.driver, *product.partners))
    first = Pairing(block, partners[0]) if partners else None
    overlaps = out is not None and update.overlaps(out)
    into = None
    if first and len(partners) == 1 and out is not None and not (addend or overlaps):
        into = IndexedArray(out, product.result).arranged(first.indices)
        into = into if is_ready(into, dtype) else None
    new = out is None or overlaps or (first is not None and into is None)
    if not _fits(update, first, new, session):
        return None
    for partner in partners:
        pairing = first or Pairing(block, partner)
        block, first = pairing.multiply(dtype, session.threads, into), None
    value = block.arranged(product.result)
    terms = [(update.alpha, value)]
    if addend and addend.array is not None:
        terms.append((update.beta, addend.array))
    if partners and (out is None or into is not None):
        if update.alpha != 1:
            weighted_sum(value, terms, dtype, session.threads)
        return value if out is None else out
    result = np.empty_like(value, dtype) if out is None or (overlaps and not partners) else out
    weighted_sum(result, terms, dtype, session.threads)
    if out is not None and result is not out:
        out[...] = result
    return result if out is None else out


def _block(factor: IndexedOperand) -> IndexedArray:
    assert factor.operand.array is not None
    modes = modes_by_stride(factor.operand.array)
    return IndexedArray(
        factor.operand.array.transpose(modes), tuple(factor.indices[m] for m in modes)
    )


def _fits(update: Update, first: Pairing | None, new: bool, session: Session) -> bool:
    """``new`` is whether an array of the result's size is made."""
    product = update.product
    copied, size = first.copied_cells(update.dtype) if first else 0, math.prod(product.shape)
    cells = copied + size * new
    if first and len(product.partners) > 1:  # each further vector's input, and its result
        cells += 2 * math.prod(first.shape)
    largest = max(size, math.prod(product.driver.operand.shape))
    scratch = min(16 * SUM_CELLS * threads_for(largest, session.threads), 2 * largest)
    needed = (cells + scratch) * update.dtype.itemsize
    return copied <= _MOST_COPIED and needed <= max(session.memory, _TRIFLE_BYTES)
