"""Sums of outer products over segments of a list: one level of a sparse tensor's fibre tree.

Segment s holds the items from ``bounds[s]`` to ``bounds[s + 1]``. Item r stands for the rows
``a[a_rows[r]]`` and ``b[b_rows[r]]``. All numbers are float64 and all indices uint32. Widths are
not compiled in, but those that are marked as padded must be multiples of ``LANES``.
"""

import functools
from typing import Any

import numpy as np

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.rows import aligned
from slabwise.kernels.simd import add_to_row, load_row, plus, splat, times, zeros

LANES = 8
_DEPTH = 128  # items summed in registers; their rows stay in the cache from tile to tile


def lane_width(width: int) -> int:
    return -(-width // LANES) * LANES


def in_lanes(values: np.ndarray) -> np.ndarray:
    """``values`` in C order, with the last axis padded. It is copied only if need be."""
    width = values.shape[-1]
    if width == lane_width(width):
        return np.ascontiguousarray(values, np.float64)
    result = aligned((*values.shape[:-1], lane_width(width)))
    result[..., :width] = values
    return result


def outer_sums(
    bounds: np.ndarray, a: np.ndarray, a_rows: np.ndarray, b: np.ndarray, b_rows: np.ndarray
) -> np.ndarray:
    """``result[s] = Σ_r outer(a[a_rows[r]], b[b_rows[r]])``, where ``b`` is padded."""
    result = aligned((len(bounds) - 1, a.shape[1], b.shape[1]))
    vectors = (b.reshape(-1, LANES), b_rows, result.reshape(-1, LANES))
    _sums_kernel()(bounds, a, a_rows, *vectors, b.shape[1] // LANES)
    return result


def add_row_products(
    bounds: np.ndarray,
    a: np.ndarray,
    a_rows: np.ndarray,
    matrices: np.ndarray,
    out: np.ndarray,
    out_rows: np.ndarray,
) -> None:
    """``out[out_rows[r]] += a[a_rows[r]] @ matrices[s]``, where those two are padded."""
    vectors = (matrices.reshape(-1, LANES), out_rows, out.reshape(-1, LANES))
    _products_kernel()(bounds, a, a_rows, *vectors, out.shape[1] // LANES)


def _compiled(function: Any) -> Any:
    matrix, rows = array(np.float64, 2), array(np.uint32, 1)
    out = array(np.float64, 2, writable=True)
    integer = array(np.int64, 1)
    return compile_kernel(function, (integer, matrix, rows, matrix, rows, out, integer.dtype))


@functools.cache
def _sums_kernel() -> Any:
    def sums(bounds: Any, a: Any, a_rows: Any, b: Any, b_rows: Any, out: Any, step: int) -> None:
        height = a.shape[1]
        tiled = height // 4 * 4
        for s in range(len(bounds) - 1):
            for first in range(bounds[s], bounds[s + 1], _DEPTH):
                last = min(first + _DEPTH, bounds[s + 1])
                for i in range(0, tiled, 4):
                    for v in range(step):
                        t0 = t1 = t2 = t3 = zeros(LANES)
                        for r in range(np.uint64(first), np.uint64(last)):
                            row, vector = a_rows[r], load_row(b, b_rows[r] * step + v, LANES)
                            t0 = plus(t0, times(splat(a[row, np.uint64(i)], LANES), vector))
                            t1 = plus(t1, times(splat(a[row, np.uint64(i + 1)], LANES), vector))
                            t2 = plus(t2, times(splat(a[row, np.uint64(i + 2)], LANES), vector))
                            t3 = plus(t3, times(splat(a[row, np.uint64(i + 3)], LANES), vector))
                        place = (s * height + i) * step + v
                        add_to_row(out, place, t0)
                        add_to_row(out, place + step, t1)
                        add_to_row(out, place + 2 * step, t2)
                        add_to_row(out, place + 3 * step, t3)
                for i in range(tiled, height):
                    for v in range(step):
                        t0 = zeros(LANES)
                        for r in range(np.uint64(first), np.uint64(last)):
                            row, vector = a_rows[r], load_row(b, b_rows[r] * step + v, LANES)
                            t0 = plus(t0, times(splat(a[row, np.uint64(i)], LANES), vector))
                        add_to_row(out, (s * height + i) * step + v, t0)

    return _compiled(sums)


@functools.cache
def _products_kernel() -> Any:
    def products(bounds: Any, a: Any, a_rows: Any, m: Any, rows: Any, out: Any, step: int) -> None:
        height = a.shape[1]
        for s in range(len(bounds) - 1):
            last = bounds[s + 1] - 1
            for r in range(bounds[s], last + 1, 4):  # a short last group repeats its last item
                r0, r1 = a_rows[r], a_rows[min(r + 1, last)]
                r2, r3 = a_rows[min(r + 2, last)], a_rows[min(r + 3, last)]
                for v in range(step):
                    t0 = t1 = t2 = t3 = zeros(LANES)
                    for i in range(height):
                        vector = load_row(m, (s * height + i) * step + v, LANES)
                        t0 = plus(t0, times(splat(a[r0, np.uint64(i)], LANES), vector))
                        t1 = plus(t1, times(splat(a[r1, np.uint64(i)], LANES), vector))
                        t2 = plus(t2, times(splat(a[r2, np.uint64(i)], LANES), vector))
                        t3 = plus(t3, times(splat(a[r3, np.uint64(i)], LANES), vector))
                    add_to_row(out, rows[r] * step + v, t0)
                    if r + 1 <= last:
                        add_to_row(out, rows[r + 1] * step + v, t1)
                    if r + 2 <= last:
                        add_to_row(out, rows[r + 2] * step + v, t2)
                    if r + 3 <= last:
                        add_to_row(out, rows[r + 3] * step + v, t3)

    return _compiled(products)
