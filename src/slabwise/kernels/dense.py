"""Tuned kernels for dense slices: products whose result is only a rank wide.

BLAS copies its operands into packed panels, which costs as much as such a product itself. These
kernels read the data where it lies, once. Weights have the data's dtype, float32 or float64;
results are float64. Widths are padded, as in ``rows``.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.rows import panels
from slabwise.kernels.simd import (
    add_to_row,
    load_row,
    plus,
    prefetch_row,
    register_file,
    tile,
    times,
    zeros,
)

_ROW_DEPTH = 1024  # columns of X summed in registers; the weights for them stay in the cache
_COLUMN_DEPTH = 32  # rows of X summed in registers; enough to hide the loads and stores of the sums
_LONG_ROW = 16384  # beyond this, a band of rows and its sums do not stay in the cache
_STACK_DEPTH = 12  # long rows summed in registers: far apart, more would evict each other
_STACK_CELLS = 1 << 14  # of the sums for one block of long rows
_BAND = 64  # rows of X that share one visit to a part of the weights


def slice_products(
    x: np.ndarray, weights: np.ndarray, out: np.ndarray, *, transposed: bool, add: bool = False
) -> None:
    """``out[k] (+)= X_k W``, or ``X_kᵀ W`` if ``transposed``.

    ``x`` is (K, P, Q) and contiguous. ``weights`` is (Q, F) and ``out`` (K, P, F), or, if
    transposed, (P, F) and (K, Q, F).
    """
    if transposed and x.shape[2] > _LONG_ROW:
        for own, sums in zip(x, out, strict=True):
            stack_products([own], weights, sums, add=add)
        return
    rows = out.reshape(-1, out.shape[2])
    for columns, width in panels(rows.shape[1]):
        kernel = _products_kernel(x.dtype, width, transposed)
        kernel(x, weights[:, columns], rows[:, columns], add)


def stack_products(
    runs: Sequence[np.ndarray], weights: np.ndarray, out: np.ndarray, *, add: bool = False
) -> None:
    """``out (+)= Xᵀ W``, where X is the contiguous ``runs`` of rows, one under another.

    X is (P, Q), ``weights`` (P, F) and ``out`` (Q, F). However many runs there are, and wherever
    they lie, ``out`` is fetched from memory once.
    """
    first, length = runs[0], len(out)
    corners = ((run.ctypes.data - first.ctypes.data) // first.itemsize for run in runs)
    starts = [at + length * np.arange(len(run)) for at, run in zip(corners, runs, strict=True)]
    for columns, width in panels(out.shape[1]):
        kernel = _stack_kernel(first.dtype, width)
        kernel(first, np.concatenate(starts), weights[:, columns], out[:, columns], add)


def sum_rows(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``result[k] = Σ_p z[k, p] * weights[p]``, for float64 ``z`` (K, P, F) and weights (P, F)."""
    out = np.zeros((z.shape[0], z.shape[2]))
    _weighted_sum(z, weights, out, over_rows=True)
    return out


def add_slices(z: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """``out[p] += Σ_k z[k, p] * weights[k]``, for float64 ``z`` (K, P, F) and weights (K, F)."""
    _weighted_sum(z, weights, out, over_rows=False)


def _weighted_sum(z: np.ndarray, weights: np.ndarray, out: np.ndarray, *, over_rows: bool) -> None:
    rows = z.reshape(-1, z.shape[2])
    weights = weights.astype(np.float64, copy=False)
    for columns, width in panels(z.shape[2]):
        _sum_kernel(width)(rows[:, columns], weights[:, columns], out[:, columns], over_rows)


def _tile_shape(dtype: np.dtype, width: int) -> tuple[int, int]:
    """Rows and columns of the largest tile whose sums and weights all stay in registers."""
    n_registers, register_bytes = register_file()
    lanes = register_bytes // dtype.itemsize
    n_vectors = -(-width // lanes)
    n_panels = -(-n_vectors // 3)
    per_panel = -(-n_vectors // n_panels)
    n_rows = min(8, (n_registers - per_panel - 1) // per_panel)
    return n_rows, per_panel * lanes


@functools.cache
def _products_kernel(dtype: np.dtype, width: int, transposed: bool) -> Any:
    n_rows, panel = _tile_shape(dtype, width)
    half = n_rows // 2

    def by_rows(x: Any, w: Any, out: Any, add: bool) -> None:
        total, length = x.shape[0] * x.shape[1], x.shape[2]
        band = _BAND // n_rows * n_rows
        for top in range(0, total, band):
            bottom = min(top + band, total)
            for left in range(0, length, _ROW_DEPTH):
                depth, adding = min(_ROW_DEPTH, length - left), add or left > 0
                row = top
                while row < bottom:
                    ahead = (row + 2 * n_rows) * length + left * n_rows
                    walk = (row * length + left, length, 1, depth, ahead, n_rows)
                    place = (left, row, adding)
                    if row + n_rows <= bottom:
                        tile(x, walk, w, out, place, n_rows, width, panel)
                        row += n_rows
                    elif row + half <= bottom:
                        tile(x, walk, w, out, place, half, width, panel)
                        row += half
                    else:
                        tile(x, walk, w, out, place, 1, width, panel)
                        row += 1

    def by_columns(x: Any, w: Any, out: Any, add: bool) -> None:
        n_slices, height, length = x.shape
        for k in range(n_slices):
            for top in range(0, height, _COLUMN_DEPTH):
                depth, adding = min(_COLUMN_DEPTH, height - top), add or top > 0
                corner = (k * height + top) * length
                column = 0
                while column < length:
                    ahead = corner + depth * (length + column)  # the next band, front to back
                    walk = (corner + column, 1, length, depth, ahead, n_rows)
                    place = (top, k * length + column, adding)
                    if column + n_rows <= length:
                        tile(x, walk, w, out, place, n_rows, width, panel)
                        column += n_rows
                    elif column + half <= length:
                        tile(x, walk, w, out, place, half, width, panel)
                        column += half
                    else:
                        tile(x, walk, w, out, place, 1, width, panel)
                        column += 1

    out = array(np.float64, 2, "A", writable=True)
    arguments = (array(dtype, 3), array(dtype, 2, "A"), out, types.boolean)
    return compile_kernel(by_columns if transposed else by_rows, arguments, dtype, width, n_rows)


@functools.cache
def _stack_kernel(dtype: np.dtype, width: int) -> Any:
    n_rows, panel = _tile_shape(dtype, width)

    def by_blocks(x: Any, starts: Any, w: Any, out: Any, add: bool) -> None:
        height, length = len(starts), len(out)
        band = -(-height // max(round(height / _STACK_DEPTH), 1))
        # Each tile fetches as many cells of the next band as it uses, from along one row.
        step = band * n_rows
        block = step * max(_STACK_CELLS // (width * step), 1)
        for left in range(0, length, block):
            right = min(left + block, length)
            for top in range(0, height, band):
                depth, adding = min(band, height - top), add or top > 0
                row, edge = (top + band, left) if top + band < height else (0, right)
                column, along = left, 0
                while column < right:
                    ahead = starts[min(row, height - 1)] + edge + along
                    row, along = (row, along + step) if along + step < block else (row + 1, 0)
                    for coming in range(n_rows * (top == 0)):
                        prefetch_row(out, column + 2 * n_rows + coming, width)
                    walk, place = (column, 1, 0, depth, ahead, n_rows), (top, column, adding)
                    if column + n_rows <= right:
                        tile((x, starts), walk, w, out, place, n_rows, width, panel)
                        column += n_rows
                    else:
                        tile((x, starts), walk, w, out, place, 1, width, panel)
                        column += 1

    out = array(np.float64, 2, "A", writable=True)
    arguments = (array(dtype, 2), array(np.int64, 1), array(dtype, 2, "A"), out, types.boolean)
    return compile_kernel(by_blocks, arguments, dtype, width, n_rows)


@functools.cache
def _sum_kernel(width: int) -> Any:
    def weighted_sum(z: Any, weights: Any, out: Any, over_rows: bool) -> None:
        if over_rows:
            for k in range(len(out)):
                total = zeros(width)
                for p in range(len(weights)):
                    row = load_row(z, k * len(weights) + p, width)
                    total = plus(total, times(row, load_row(weights, p, width)))
                add_to_row(out, k, total)
        else:
            for k in range(len(weights)):
                weight = load_row(weights, k, width)
                for p in range(len(out)):
                    add_to_row(out, p, times(load_row(z, k * len(out) + p, width), weight))

    matrix = array(np.float64, 2, "A")
    arguments = (matrix, matrix, array(np.float64, 2, "A", writable=True), types.boolean)
    return compile_kernel(weighted_sum, arguments, width)
