"""Kernels for data with missing cells.

Row i of a factor has a Gram matrix of its own, ``G_i = Σ w wᵀ`` over its observed cells, where
``w`` is the product of the other factors' rows. Entry (r, s) of ``G_i`` is therefore an MTTKRP: of
the 0/1 tensor of observed cells, with the *pairs* ``A[:, r] * A[:, s]`` as factors. Pairs are
packed as the rows of a lower triangle. ``bounds`` marks off the columns of separate models.
"""

import functools
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel


def split_gaps(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Contiguous float64 ``cells`` with 0 for NaN, and 1 where they are observed."""
    filled, observed = np.empty((2, *cells.shape))
    _split_kernel()(cells.reshape(-1), filled.reshape(-1), observed.reshape(-1))
    return filled, observed


def blend_observed(cells: np.ndarray, model: np.ndarray, a: float, b: float, c: float) -> None:
    """``model = a * cells + b * model`` where a cell is observed, and ``c * model`` where not.

    Both are contiguous float64.
    """
    _blend_kernel()(cells.reshape(-1), model.reshape(-1), a, b, c)


def fill_pairs(rows: np.ndarray, bounds: np.ndarray, pairs: np.ndarray) -> None:
    """``pairs[i] = rows[i, r] * rows[i, s]`` for s ≤ r, model after model."""
    _pairs_kernel()(rows, bounds, pairs)


@functools.cache
def _split_kernel() -> Any:
    def split(cells: Any, filled: Any, observed: Any) -> None:
        for n in range(len(cells)):
            seen = cells[n] == cells[n]
            filled[n] = cells[n] if seen else 0.0
            observed[n] = 1.0 if seen else 0.0

    out = array(np.float64, 1, writable=True)
    return compile_kernel(split, (array(np.float64, 1), out, out))


@functools.cache
def _blend_kernel() -> Any:
    def blend(cells: Any, model: Any, a: float, b: float, c: float) -> None:
        for n in range(len(cells)):
            cell, value = cells[n], model[n]
            model[n] = a * cell + b * value if cell == cell else c * value

    arrays = array(np.float64, 1), array(np.float64, 1, writable=True)
    return compile_kernel(blend, (*arrays, *[types.float64] * 3))


@functools.cache
def _pairs_kernel() -> Any:
    def multiply_pairs(rows: Any, bounds: Any, pairs: Any) -> None:
        for i in range(len(rows)):
            place = 0
            for model in range(len(bounds) - 1):
                for r in range(bounds[model], bounds[model + 1]):
                    for s in range(bounds[model], r + 1):
                        pairs[i, place] = rows[i, r] * rows[i, s]
                        place += 1

    out = array(np.float64, 2, "A", writable=True)
    return compile_kernel(multiply_pairs, (array(np.float64, 2, "A"), array(np.int64, 1), out))
