"""Compiled loops for ``y[o, j] = Σ_k x[o, k, j] v[k]``.

A core draws most from memory when it reads a few long streams, each front to back, so the loops
read four that lie far apart. That for tiny slices gains nothing by it, and reads one. The loops see
``x`` and ``y`` as flat, and a "row" that they load is any run of cells.
"""

import functools
from typing import Any

import numpy as np
from numba import types

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.simd import lane_sum, load_row, plus, splat, store_row, times

_LANES = 32  # the most sums that a stream keeps in registers; a loop is compiled for each count
_STEP = 16  # cells at a time, where the sums lie in the result
_TINY = 7  # LLVM vectorises well across slices of up to this many cells
_BAND = 4096  # columns of the result that stay in the cache while the rows go by
_LONG_ROW = 1024  # shorter rows end before the processor has learnt to prefetch them
_LARGE_SLICE = 8192  # a quarter of so many cells is a long stream, however short the rows


def times_vector(x: np.ndarray, v: np.ndarray, y: np.ndarray, box: tuple[slice, ...]) -> None:
    """Set the part of ``y`` that belongs to ``box`` of ``x``. All are contiguous, of one dtype."""
    _, n, width = (side.stop - side.start for side in box)
    inner = x.shape[2]
    if n == len(v) and n * inner <= _TINY and inner <= 2:
        kernel = _tiny_kernel(x.dtype, n, inner)
    elif inner == 1:
        kernel = _dots_kernel(x.dtype, n % _LANES)
    elif width == inner <= _LANES:
        kernel = _narrow_kernel(x.dtype, inner)
    elif width > _LONG_ROW or n * width >= _LARGE_SLICE:
        kernel = _large_slices_kernel(x.dtype)
    else:
        kernel = _small_slices_kernel(x.dtype)
    bounds = tuple(end for side in box for end in (side.start, side.stop))
    kernel(x.reshape(-1), v, y.reshape(-1), inner, bounds)


def _compiled(function: Any, dtype: np.dtype, *variant: int) -> Any:
    flat, bounds = array(dtype, 1), types.UniTuple(types.int64, 6)
    arguments = (flat, flat, array(dtype, 1, writable=True), types.int64, bounds)
    return compile_kernel(function, arguments, dtype, *variant)


@functools.cache
def _tiny_kernel(dtype: np.dtype, n: int, width: int) -> Any:
    def tiny(x: Any, v: Any, y: Any, _: int, bounds: Any) -> None:
        cells, sums = x[bounds[0] * n * width :], y[bounds[0] * width :]
        for o in range(bounds[1] - bounds[0]):
            for j in range(width):
                total = cells[np.uint64(o * n * width + j)] * v[0]
                for k in range(1, n):
                    total += cells[np.uint64((o * n + k) * width + j)] * v[k]
                sums[np.uint64(o * width + j)] = total

    return _compiled(tiny, dtype, n, width)


@functools.cache
def _dots_kernel(dtype: np.dtype, rest: int) -> Any:
    zero, tail = dtype.type(0), max(rest, 1)

    def dots(x: Any, v: Any, y: Any, _: int, bounds: Any) -> None:
        top, bottom, first, last = bounds[:4]
        n, end, apart = len(v), last - rest, (bottom - top + 3) // 4
        for a in range(top, top + apart):
            b, c = min(a + apart, bottom - 1), min(a + 2 * apart, bottom - 1)
            d = min(a + 3 * apart, bottom - 1)
            sums = (zero, zero, zero, zero)
            if first < end:
                p = q = r = s = splat(zero, _LANES)
                for k in range(first, end, _LANES):
                    w = load_row(v, k, _LANES)
                    p = plus(p, times(load_row(x, a * n + k, _LANES), w))
                    q = plus(q, times(load_row(x, b * n + k, _LANES), w))
                    r = plus(r, times(load_row(x, c * n + k, _LANES), w))
                    s = plus(s, times(load_row(x, d * n + k, _LANES), w))
                sums = (lane_sum(p), lane_sum(q), lane_sum(r), lane_sum(s))
            for stream in range(4):
                o, total = (a, b, c, d)[stream], sums[stream]
                if rest:
                    total += lane_sum(times(load_row(x, o * n + end, tail), load_row(v, end, tail)))
                y[np.uint64(o)] = total

    return _compiled(dots, dtype, rest)


@functools.cache
def _narrow_kernel(dtype: np.dtype, width: int) -> Any:
    zero = dtype.type(0)

    def narrow(x: Any, v: Any, y: Any, _: int, bounds: Any) -> None:
        def added(sums: Any, o: int, k: int) -> Any:
            row = load_row(x, (o * len(v) + k) * width, width)
            return plus(sums, times(row, splat(v[np.uint64(k)], width)))

        top, bottom, first, last = bounds[:4]
        apart, step = (bottom - top) // 4, (last - first) // 4
        for o in range(top, top + apart):
            p = q = r = s = splat(zero, width)
            for k in range(first, last):
                p, q = added(p, o, k), added(q, o + apart, k)
                r, s = added(r, o + 2 * apart, k), added(s, o + 3 * apart, k)
            store_row(y, o * width, p)
            store_row(y, (o + apart) * width, q)
            store_row(y, (o + 2 * apart) * width, r)
            store_row(y, (o + 3 * apart) * width, s)
        for o in range(top + 4 * apart, bottom):
            p = q = r = s = splat(zero, width)
            for k in range(first, first + step):
                p, q = added(p, o, k), added(q, o, k + step)
                r, s = added(r, o, k + 2 * step), added(s, o, k + 3 * step)
            for k in range(first + 4 * step, last):
                p = added(p, o, k)
            store_row(y, o * width, plus(plus(p, q), plus(r, s)))

    return _compiled(narrow, dtype, width)


@functools.cache
def _small_slices_kernel(dtype: np.dtype) -> Any:
    """Each stream is a run of whole slices, and has sums of its own."""
    zero = dtype.type(0)

    def small_slices(x: Any, v: Any, y: Any, inner: int, bounds: Any) -> None:
        def add(streams: range, k: int, j: int, width: int) -> None:
            weight = splat(v[np.uint64(k)], width)
            for stream in range(4):
                o = streams.start + stream * streams.step
                if o < streams.stop:
                    at = o * inner + j
                    sums = splat(zero, width) if k == bounds[2] else load_row(y, at, width)
                    row = load_row(x, (o * len(v) + k) * inner + j, width)
                    store_row(y, at, plus(sums, times(row, weight)))

        top, bottom, first, last, left, right = bounds
        apart = (bottom - top + 3) // 4
        fours, ones = right - (right - left) % _STEP, right - (right - left) % 4
        for corner in range(top, top + apart):
            streams = range(corner, bottom, apart)
            for k in range(first, last):
                for j in range(left, fours, _STEP):
                    add(streams, k, j, _STEP)
                for j in range(fours, ones, 4):
                    add(streams, k, j, 4)
                for j in range(ones, right):
                    add(streams, k, j, 1)

    return _compiled(small_slices, dtype)


@functools.cache
def _large_slices_kernel(dtype: np.dtype) -> Any:
    """Each stream is a run of one slice's rows, and all four go into the same sums."""
    zero = dtype.type(0)

    def large_slices(x: Any, v: Any, y: Any, inner: int, bounds: Any) -> None:
        def add(o: int, streams: range, j: int, width: int) -> None:
            fresh = streams.start == bounds[2]
            sums = splat(zero, width) if fresh else load_row(y, o * inner + j, width)
            for stream in range(4):
                k = streams.start + stream * streams.step
                if k < streams.stop:
                    row = load_row(x, (o * len(v) + k) * inner + j, width)
                    sums = plus(sums, times(row, splat(v[np.uint64(k)], width)))
            store_row(y, o * inner + j, sums)

        top, bottom, first, last, left, right = bounds
        apart = (last - first + 3) // 4
        for o in range(top, bottom):
            for start in range(left, right, _BAND):
                stop = min(start + _BAND, right)
                fours, ones = stop - (stop - start) % _STEP, stop - (stop - start) % 4
                for corner in range(first, first + apart):
                    streams = range(corner, last, apart)
                    for j in range(start, fours, _STEP):
                        add(o, streams, j, _STEP)
                    for j in range(fours, ones, 4):
                        add(o, streams, j, 4)
                    for j in range(ones, stop):
                        add(o, streams, j, 1)

    return _compiled(large_slices, dtype)
