"""A linear model's loss, gradient and curvature over some rows, in one trip.

The rows are taken a panel at a time. A panel is transposed, so that each of the design's columns
is a few vectors, and it stays in the cache from the margins to the QR update. Sparse rows have a
kernel of their own, for the loss and the gradient.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.rows import aligned
from slabwise.kernels.simd import (
    lane_sum,
    load_row,
    plus,
    prefetch_rows,
    splat,
    store_row,
    times,
    zeros,
)

_LANES, _VECTORS = 16, 8
_ROWS = _LANES * _VECTORS
_STRIDE = _VECTORS + 1  # with a power of two, a row's cells would all share a few cache sets
COLUMN_BYTES = 8 * _LANES * _STRIDE
"""The scratch for each of the design's columns."""
_RUN_ENTRIES = 48  # their coefficients stay in the nearest cache from the margins to the gradient
_AHEAD = 96
_U = np.uint64  # an index that needs no test for a minus sign


class Coding(NamedTuple):
    """How a row ``x`` becomes a row ``z`` of the design: a 1 if ``intercept``, numbers, dummies.

    The numbers are ``(x[j] - shifts[j]) * scales[j]``. After them in ``x`` come the codes of the
    categories: the k-th sets ``z[dummies[starts[k] + code]]`` to 1, unless that index is -1.
    """

    intercept: bool
    shifts: np.ndarray
    scales: np.ndarray
    starts: np.ndarray
    dummies: np.ndarray


def add_rows(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
    coding: Coding,
    positive: float | None,
    theta: np.ndarray,
    totals: np.ndarray,
    gradient: np.ndarray,
    factor: np.ndarray,
) -> None:
    """Add the float64 rows ``x`` to the sums. With margins ``m = Z theta``, the loss is either

    ``Σ (m - y)² / 2`` or, if ``positive`` is the ``y`` of class 1, ``Σ log(1 + exp(∓m))``.
    ``totals`` is that, and the least and the greatest ``±m``, which is positive on the right side.
    Unless it is empty, ``factor`` (q + 1, q + 1) is the R of the QR of ``[Z, m - y]``, or for the
    logistic loss of ``[√W Z, 0]``. Either way, its leading block's RᵀR is the Hessian.
    ``weights``, if any, multiply the rows' losses.
    """
    panel = aligned(((len(theta) + 2) * _STRIDE, _LANES))
    loss = (positive is not None, positive or 0.0)
    columns = panel.reshape(-1, _STRIDE * _LANES)
    weights = np.empty(0) if weights is None else weights
    _kernel()(x, y, weights, *coding, *loss, theta, panel, columns, totals, gradient, factor)


@functools.cache
def _kernel() -> Any:
    floats, indices = array(np.float64, 1), array(np.int64, 1)
    rows = (array(np.float64, ndim, "A") for ndim in (2, 1, 1))
    coding = (types.boolean, floats, floats, indices, indices)
    outputs = (array(np.float64, ndim, writable=True) for ndim in (2, 2, 1, 1, 2))
    arguments = (*rows, *coding, types.boolean, types.float64, floats, *outputs)
    return compile_kernel(_add_rows, arguments, _nrt=False)


def _add_rows(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    intercept: bool,
    shifts: np.ndarray,
    scales: np.ndarray,
    starts: np.ndarray,
    dummies: np.ndarray,
    logistic: bool,
    positive: float,
    theta: np.ndarray,
    panel: np.ndarray,
    columns: np.ndarray,
    totals: np.ndarray,
    gradient: np.ndarray,
    factor: np.ndarray,
) -> None:
    """``panel`` and ``columns`` are one memory. Column q holds the residuals, and q + 1 √W."""
    q = len(theta)
    for first in range(0, len(x), _ROWS):
        count = min(_ROWS, len(x) - first)
        _load(x, first, count, intercept, shifts, scales, starts, dummies, columns)
        _combine(panel, theta)
        if logistic:
            _log_loss(y, weights, first, count, positive, columns[q], columns[q + 1], totals)
        else:
            for row in range(count):
                columns[q, row] -= y[_U(first + row)]
            if len(weights):
                for row in range(count):
                    columns[q + 1, row] = math.sqrt(weights[_U(first + row)])
                _scale(panel, q + 1, q + 1)
            totals[0] += 0.5 * _dot(panel, q, q)
        for j in range(q):
            gradient[j] += _dot(panel, j, q)
        if len(factor):
            _scale(panel, q if logistic else 0, q + 1)
            _reflect(panel, factor, q + 1 - logistic)


@register_jitable(_nrt=False)
def _scale(panel: np.ndarray, count: int, by: int) -> None:
    """Multiply the first ``count`` columns by the column ``by``."""
    for j in range(count):
        for part in range(_VECTORS):
            at, roots = j * _STRIDE + part, load_row(panel, by * _STRIDE + part, _LANES)
            store_row(panel, at, times(load_row(panel, at, _LANES), roots))


@register_jitable(_nrt=False)
def _load(
    x: np.ndarray,
    first: int,
    count: int,
    intercept: bool,
    shifts: np.ndarray,
    scales: np.ndarray,
    starts: np.ndarray,
    dummies: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Fill the design's columns from ``count`` rows. The rest of the panel is zeros."""
    n = len(shifts)
    for j in range(intercept + n if count == _ROWS else 0, len(columns) - 2):
        for row in range(_ROWS):
            columns[_U(j), row] = 0.0
    for row in range(count if intercept else 0):
        columns[0, row] = 1.0
    by_column = x.strides[0] < x.strides[1]
    step = count if by_column else 8  # either way, memory is read in long runs
    for start in range(0, count, step):
        for j in range(n):
            shift, scale, place = shifts[j], scales[j], _U(intercept + j)
            if count - start >= 8 and not by_column:
                for row in range(8):
                    cell = x[_U(first + start + row), _U(j)]
                    columns[place, _U(start + row)] = (cell - shift) * scale
            else:
                for row in range(start, count):
                    columns[place, _U(row)] = (x[_U(first + row), _U(j)] - shift) * scale
    for k in range(len(starts)):
        for row in range(count):
            j = dummies[starts[k] + int(x[first + row, n + k])]
            if j >= 0:
                columns[j, row] = 1.0


@register_jitable(_nrt=False)
def _combine(panel: np.ndarray, theta: np.ndarray) -> None:
    """Put the margins in the column after the design's."""
    for part in range(0, _VECTORS, 2):
        low, high = zeros(_LANES), zeros(_LANES)
        for j in range(len(theta)):
            weight = splat(theta[j], _LANES)
            low = plus(low, times(weight, load_row(panel, j * _STRIDE + part, _LANES)))
            high = plus(high, times(weight, load_row(panel, j * _STRIDE + part + 1, _LANES)))
        store_row(panel, len(theta) * _STRIDE + part, low)
        store_row(panel, len(theta) * _STRIDE + part + 1, high)


@register_jitable(_nrt=False)
def _log_loss(
    y: np.ndarray,
    weights: np.ndarray,
    first: int,
    count: int,
    positive: float,
    margins: np.ndarray,
    roots: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Turn ``margins`` into residuals, and put the roots of the rows' curvatures in ``roots``."""
    for row in range(count):
        roots[row] = math.exp(-0.5 * abs(margins[row]))
    excess, wrong, least, most = 0.0, 0.0, totals[1], totals[2]
    for row in range(count):
        sign = 2.0 * (y[_U(first + row)] == positive) - 1.0
        margin, odds = sign * margins[row], roots[row] * roots[row]
        share = 1.0 / (1.0 + odds)
        margins[row] = -sign * share * max(odds, 1.0 * (margin < 0))
        roots[row] *= share
        if len(weights):
            weight = weights[_U(first + row)]
            margins[row] *= weight
            roots[row] *= math.sqrt(weight)
            wrong += weight * (0.5 * (abs(margin) - margin) + math.log1p(odds))
        else:
            excess = excess * (1.0 + odds) + odds  # Π(1 + odds) - 1, for one logarithm in all
            wrong += 0.5 * (abs(margin) - margin)
        least, most = min(least, margin), max(most, margin)
    totals[0] += wrong + math.log1p(excess)
    totals[1], totals[2] = least, most


@register_jitable(_nrt=False, forceinline=True)
def _dot(panel: np.ndarray, a: int, b: int) -> float:
    total = zeros(_LANES)
    for part in range(_VECTORS):
        left = load_row(panel, a * _STRIDE + part, _LANES)
        total = plus(total, times(left, load_row(panel, b * _STRIDE + part, _LANES)))
    return lane_sum(total)


@register_jitable(_nrt=False)
def _reflect(panel: np.ndarray, factor: np.ndarray, width: int) -> None:
    """Make ``factor`` the R of itself on top of the panel, by Householder's reflections."""
    products = factor[len(factor) - 1]  # a row that is free below the diagonal
    for j in range(width):
        squares, corner = _dot(panel, j, j), factor[j, j]
        if squares == 0:
            continue
        length = -math.copysign(math.sqrt(corner * corner + squares), corner)
        tau, inverse = (length - corner) / length, 1.0 / (corner - length)
        factor[j, j] = length
        for k in range(j + 1, width):
            change = tau * (factor[_U(j), _U(k)] + inverse * _dot(panel, j, k))
            factor[_U(j), _U(k)] -= change
            products[_U(k - 1)] = -change * inverse
        for part in range(0, _VECTORS, 4):
            at = j * _STRIDE + part
            v0, v1 = load_row(panel, at, _LANES), load_row(panel, at + 1, _LANES)
            v2, v3 = load_row(panel, at + 2, _LANES), load_row(panel, at + 3, _LANES)
            for k in range(j + 1, width):
                weight, at = splat(products[_U(k - 1)], _LANES), k * _STRIDE + part
                _add_multiple(panel, at, weight, v0)
                _add_multiple(panel, at + 1, weight, v1)
                _add_multiple(panel, at + 2, weight, v2)
                _add_multiple(panel, at + 3, weight, v3)
    for k in range(len(factor) - 1):
        products[k] = 0.0


@register_jitable(_nrt=False, forceinline=True)
def _add_multiple(panel: np.ndarray, at: int, weight: Any, vector: Any) -> None:
    store_row(panel, at, plus(load_row(panel, at, _LANES), times(weight, vector)))


def add_sparse_rows(
    z: Any,
    y: np.ndarray,
    weights: np.ndarray | None,
    positive: float | None,
    pairs: np.ndarray,
    totals: np.ndarray,
) -> None:
    """As ``add_rows`` with no factor, for the design's rows as the CSR matrix ``z``.

    ``pairs`` has a row for each column, and a last one for a column of ones. A row holds the
    coefficient and then its gradient, so that an entry waits for one cache line and not for two.
    """
    offsets, columns = (np.ascontiguousarray(each, np.int32) for each in (z.indptr, z.indices))
    rows = offsets, columns.view(np.uint32)[:, None], np.ascontiguousarray(z.data)
    weights = np.empty(0) if weights is None else weights
    loss = (positive is not None, positive or 0.0)
    _sparse_kernel()(*rows, y, weights, *loss, pairs, *np.empty((2, _ROWS)), totals)


@functools.cache
def _sparse_kernel() -> Any:
    rows = (array(np.int32, 1), array(np.uint32, 2), array(np.float64, 1))
    targets = [array(np.float64, 1, "A")] * 2
    outputs = (array(np.float64, ndim, writable=True) for ndim in (2, 1, 1, 1))
    arguments = (*rows, *targets, types.boolean, types.float64, *outputs)
    return compile_kernel(_add_sparse_rows, arguments, _nrt=False)


def _add_sparse_rows(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    logistic: bool,
    positive: float,
    pairs: np.ndarray,
    residuals: np.ndarray,
    roots: np.ndarray,
    totals: np.ndarray,
) -> None:
    first, ones = 0, len(pairs) - 1
    while first < len(y):
        count, most = 0, min(_ROWS, len(y) - first)
        while count < most and offsets[first + count] - offsets[first] < _RUN_ENTRIES:
            margin = pairs[ones, 0]
            for e in range(_U(offsets[first + count]), _U(offsets[first + count + 1])):
                margin += values[e] * pairs[columns[e, 0], 0]
            residuals[count] = margin
            count += 1
        if logistic:
            _log_loss(y, weights, first, count, positive, residuals, roots, totals)
        else:
            for row in range(count):
                error = residuals[row] - y[first + row]
                residuals[row] = error * weights[first + row] if len(weights) else error
                totals[0] += 0.5 * error * residuals[row]
        # These additions wait for nothing, so later rows' coefficients are fetched meanwhile.
        ahead = min(_AHEAD, len(values) - offsets[first + count])
        for row in range(count):
            residual = residuals[row]
            pairs[ones, 1] += residual
            for e in range(_U(offsets[first + row]), _U(offsets[first + row + 1])):
                prefetch_rows((pairs,), (0,), columns, np.int64(e) + ahead, 1)
                pairs[columns[e, 0], 1] += residual * values[e]
        first += count
