"""Tuned kernels for the ALS of recommenders. ``plain`` has their twins.

A run of rows is ``(offsets, coords, values)`` as in ``sparse``, with one column of coordinates.
With Y the ``fixed`` factor, row x of ``out`` with n ratings r_i solves ``A x = b``::

    A = YᵀY + Σ_i α r_i y_i y_iᵀ + λ n I        b = Σ_{r_i > 0} (1 + α r_i) y_i

For explicit ratings only the listed ones count, and the penalties are vectors::

    A = Σ_i y_i y_iᵀ + diag(λ_0 + λ n)        b = Σ_i r_i y_i

Factors have the values' dtype and a padded width, as in ``rows``. ``gram`` is YᵀY, in float64.
"""

import functools
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.rows import aligned, padded
from slabwise.kernels.simd import (
    add_to_row,
    lane_sum,
    load_row,
    plus,
    prefetch_rows,
    splat,
    store_row,
    times,
    zeros,
)

RatedRows = tuple[np.ndarray, np.ndarray, np.ndarray]

CG_STEPS = 3
_AHEAD = 12  # entries between the prefetch of a row and its use
_CACHED_ENTRIES = 128  # the rows for this many ratings stay in the cache from step to step
_PANEL = 32  # rows of Y that are added to A at a time
_RIGID = 1e60  # a penalty that leaves a column no freedom
_SINGULAR = 1e-12  # a pivot this small beside its diagonal is rounding error


def solve_cg(
    run: RatedRows, fixed: np.ndarray, gram: np.ndarray, alpha: float, l2: float, out: np.ndarray
) -> None:
    """Improve each row of ``out`` by ``CG_STEPS`` conjugate-gradient steps. A is never formed."""
    work = aligned((1, out.shape[1]), out.dtype)
    _cg_kernel(out.dtype, out.shape[1])(run, fixed, padded(gram, out.dtype), alpha, l2, work, out)


def solve_exact(
    run: RatedRows, fixed: np.ndarray, gram: np.ndarray, alpha: float, l2: float, out: np.ndarray
) -> None:
    """Solve for each row of ``out`` by Cholesky, in float64. A singular A gets some solution."""
    _solve_exactly(run, fixed, gram, alpha, np.full(out.shape[1], l2), -1, out)


def solve_explicit(
    run: RatedRows,
    fixed: np.ndarray,
    flat: np.ndarray,
    l2: np.ndarray,
    pinned: int,
    out: np.ndarray,
) -> None:
    """As `solve_exact`, with ``flat`` as λ_0, and the column ``pinned`` of ``out`` held at 1."""
    gram = np.diag(flat)
    gram[pinned, pinned] = _RIGID
    _solve_exactly(run, fixed, gram, 0.0, l2, pinned, out)
    out[:, pinned] = 1


def _solve_exactly(
    run: RatedRows, fixed: Any, gram: Any, alpha: float, l2: Any, pinned: int, out: np.ndarray
) -> None:
    work = aligned((out.shape[1] + _PANEL + 1, out.shape[1]))
    kernel = _exact_kernel(out.dtype, out.shape[1])
    kernel(run, fixed, padded(gram, float), alpha, l2, pinned, work, out)


SOLVERS = {"cg": solve_cg, "exact": solve_exact}


def rated_loss(run: RatedRows, fixed: np.ndarray, alpha: float, rows: np.ndarray) -> float:
    """``Σ c (p − s)² − s²`` over the ratings, with s = xᵀy: what they add to ``Σ_all s²``."""
    return _loss_kernel(rows.dtype, rows.shape[1])(run, fixed, alpha, False, rows)


def squared_errors(run: RatedRows, fixed: np.ndarray, rows: np.ndarray) -> float:
    """``Σ (r − xᵀy)²`` over the ratings."""
    return _loss_kernel(rows.dtype, rows.shape[1])(run, fixed, 0.0, True, rows)


def _run_type(dtype: np.dtype) -> Any:
    return types.Tuple((array(np.int64, 1), array(np.uint32, 2), array(dtype, 1)))


def _solver_arguments(dtype: np.dtype, working: Any, *settings: Any) -> tuple:
    matrices = array(dtype, 2), array(working, 2)
    results = array(working, 2, writable=True), array(dtype, 2, writable=True)
    return _run_type(dtype), *matrices, types.float64, *settings, *results


@functools.cache
def _cg_kernel(dtype: np.dtype, width: int) -> Any:
    real, tiny, settled = dtype.type, np.finfo(dtype).tiny, (4 * np.finfo(dtype).eps) ** 2

    def cg(run: Any, fixed: Any, gram: Any, alpha: Any, l2: Any, work: Any, out: Any) -> None:
        offsets, coords, values = run
        last, weight, zero = len(values) - 1, real(alpha), splat(real(0), width)
        for k in range(len(offsets) - 1):
            start, stop = offsets[k], offsets[k + 1]
            x = load_row(out, k, width) if stop > start else zero
            # Step 0 finds the gradient A x − b, and each later one A times the direction.
            direction, gradient, size, floor = x, zero, real(0), real(0)
            for step in range(CG_STEPS + 1):
                store_row(work, 0, direction)
                product = times(splat(real(l2 * (stop - start)), width), direction)
                for j in range(width):
                    product = plus(
                        product, times(splat(work[0, j], width), load_row(gram, j, width))
                    )
                if step == 0:  # a gradient below this is rounding error, and may point anywhere
                    floor = lane_sum(times(product, product)) * settled
                far, pull = step == 0 or stop - start > _CACHED_ENTRIES, real(step == 0)
                for e in range(start, stop):
                    if far:
                        prefetch_rows((fixed,), (0,), coords, min(e + _AHEAD, last), width)
                    y = load_row(fixed, coords[np.uint64(e), 0], width)
                    value = values[np.uint64(e)]
                    target = pull * (real(value > 0) + weight * value)
                    scale = weight * value * lane_sum(times(y, direction)) - target
                    product = plus(product, times(splat(scale, width), y))
                if step == 0:
                    gradient = direction = product
                    size = lane_sum(times(gradient, gradient))
                    floor = max(floor, size * settled, tiny)
                else:
                    curvature = lane_sum(times(direction, product))
                    if curvature <= tiny:
                        break
                    length = splat(-size / curvature, width)
                    x = plus(x, times(length, direction))
                    gradient = plus(gradient, times(length, product))
                    size, before = lane_sum(times(gradient, gradient)), size
                    direction = plus(gradient, times(splat(size / before, width), direction))
                if size < floor:
                    break
            store_row(out, k, x)

    return compile_kernel(cg, _solver_arguments(dtype, dtype, types.float64), dtype, width)


@functools.cache
def _exact_kernel(dtype: np.dtype, width: int) -> Any:
    def exact(
        run: Any, fixed: Any, gram: Any, alpha: Any, l2: Any, pinned: int, work: Any, out: Any
    ) -> None:
        offsets, coords, values = run
        last, one, b = len(values) - 1, splat(1.0, width), width + _PANEL
        for k in range(len(offsets) - 1):  # work holds A, then a panel of Y, then b
            start, stop = offsets[k], offsets[k + 1]
            for j in range(width):
                store_row(work, j, load_row(gram, j, width))
                work[j, j] += l2[j] * (stop - start)
            store_row(work, b, zeros(width))
            for first in range(start, stop, _PANEL):
                count = min(_PANEL, stop - first)
                for e in range(first, first + count):
                    prefetch_rows((fixed,), (0,), coords, min(e + _PANEL, last), width)
                    y, extra = times(one, load_row(fixed, coords[e, 0], width)), alpha * values[e]
                    target = (values[e] > 0) + extra
                    if pinned >= 0:
                        extra, target = 1.0, np.float64(values[e]) - fixed[coords[e, 0], pinned]
                    add_to_row(work, b, times(splat(target, width), y))
                    store_row(work, width + e - first, times(splat(np.sqrt(extra), width), y))
                for j in range(width):
                    row = load_row(work, j, width)
                    for i in range(width, width + count):
                        row = plus(row, times(splat(work[i, j], width), load_row(work, i, width)))
                    store_row(work, j, row)
            for j in range(width):  # A = UᵀU row by row, and b becomes the z of Uᵀz = b
                row, z, pivot = load_row(work, j, width), work[b, j], work[j, j]
                for i in range(j):
                    u = work[i, j]
                    row = plus(row, times(splat(-u, width), load_row(work, i, width)))
                    z, pivot = z - u * work[b, i], pivot - u * u
                scale = 0.0 if pivot <= _SINGULAR * work[j, j] else 1 / np.sqrt(pivot)
                store_row(work, j, times(splat(scale, width), row))
                work[j, j], work[b, j] = scale, z * scale
            for j in range(width - 1, -1, -1):  # U x = z, with the diagonal kept inverted
                out[k, j] = x = work[b, j] * work[j, j]
                for i in range(j):
                    work[b, i] -= work[i, j] * x

    arguments = _solver_arguments(dtype, np.float64, array(np.float64, 1), types.int64)
    return compile_kernel(exact, arguments, dtype, width)


@functools.cache
def _loss_kernel(dtype: np.dtype, width: int) -> Any:
    def loss(run: Any, fixed: Any, alpha: Any, explicit: bool, rows: Any) -> Any:
        offsets, coords, values = run
        last, total = len(values) - 1, 0.0
        for k in range(len(offsets) - 1):
            x, terms = times(splat(1.0, width), load_row(rows, k, width)), 0.0
            for e in range(offsets[k], offsets[k + 1]):
                prefetch_rows((fixed,), (0,), coords, min(e + _AHEAD, last), width)
                score = lane_sum(times(x, load_row(fixed, coords[np.uint64(e), 0], width)))
                value = values[np.uint64(e)]
                if explicit:
                    terms += (value - score) ** 2
                else:
                    terms += (1 + alpha * value) * ((value > 0) - score) ** 2 - score * score
            total += terms
        return total

    arguments = (_run_type(dtype), array(dtype, 2), types.float64, types.boolean, array(dtype, 2))
    return compile_kernel(loss, arguments, dtype, width)
