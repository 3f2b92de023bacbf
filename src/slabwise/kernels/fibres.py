"""``X X' B`` for one unfolding ``X`` of a slab, which is a sum over the slab's fibres."""

import functools
import math
from typing import Any

import numpy as np

from slabwise.kernels.jit import array, compile_kernel

_LONG_ROW = 32  # under this, a product for each matrix costs more than transposing the slab


def add_dense_fibres(
    cells: np.ndarray, axis: int, basis: np.ndarray, scale: float, out: np.ndarray
) -> None:
    """``out += Σ f fᵀ basis`` over the fibres f of ``scale * cells`` along ``axis``."""
    length, width = basis.shape
    after = math.prod(cells.shape[axis + 1 :])
    if after >= max(width, _LONG_ROW):  # a stack of matrices whose columns are the fibres
        stack = np.ascontiguousarray(cells, np.float64).reshape(-1, length, after)
        products = stack.mT @ (scale * basis)
        products *= scale
        out += (stack @ products).sum(axis=0)
    else:
        fibres = np.ascontiguousarray(np.moveaxis(cells, axis, -1), np.float64).reshape(-1, length)
        products = fibres @ (scale * basis)
        products *= scale
        out += fibres.T @ products


def add_sparse_fibres(
    keys: np.ndarray, indices: np.ndarray, values: np.ndarray, basis: np.ndarray, out: np.ndarray
) -> None:
    """The same for entries. Those with equal ``keys`` are a fibre, and lie at ``indices`` in it."""
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    ends = np.append(np.flatnonzero(keys[1:] != keys[:-1]) + 1, len(keys))
    _fibres_kernel()(ends, indices[order], values[order], basis, out)


@functools.cache
def _fibres_kernel() -> Any:
    def add_fibres(ends: Any, indices: Any, values: Any, basis: Any, out: Any) -> None:
        product, start = np.empty(basis.shape[1]), 0
        for end in ends:
            for column in range(len(product)):
                product[column] = 0
            for e in range(start, end):
                for column in range(len(product)):
                    product[column] += values[e] * basis[indices[e], column]
            for e in range(start, end):
                for column in range(len(product)):
                    out[indices[e], column] += values[e] * product[column]
            start = end

    vectors = (array(np.int64, 1), array(np.uint32, 1), array(np.float64, 1))
    matrices = (array(np.float64, 2), array(np.float64, 2, writable=True))
    return compile_kernel(add_fibres, (*vectors, *matrices))
