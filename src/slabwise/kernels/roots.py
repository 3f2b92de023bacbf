"""Polar factors from many small Gram matrices, by Jacobi rotations of several at a time.

LAPACK spends most of its time on calls at this size, and cannot use vector registers across them.
So each matrix has a lane of the scratch space: entry (p, q) of the matrices that begin at row ``a``
is row ``a + p * rank + q``.
"""

import functools
from typing import Any

import numpy as np
from numba.extending import register_jitable

from slabwise.kernels.jit import array, compile_kernel
from slabwise.kernels.rows import aligned
from slabwise.kernels.simd import lane_sum, load_row, minus, plus, store_row, times, zeros

_LANES = 16
_MOST_SWEEPS = 30
_DIAGONAL = 1e-28  # the squares off the diagonal, of a matrix whose trace is 1
_NOTHING = 1e-14  # an eigenvalue under this share of the trace counts as 0
_helper = register_jitable(error_model="numpy", fastmath={"contract"}, _nrt=False)


def polar_mixes(
    grams: np.ndarray, loadings: np.ndarray, h: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each ``grams[k] = ZᵀZ`` and ``D = diag(loadings[k])``, where ``P`` is the polar factor
    of ``Z D Hᵀ``: the ``M`` for which ``P = Z M``, and the diagonal of ``Zᵀ P H``."""
    mixes, diagonals = np.empty(grams.shape), np.empty(loadings.shape)
    _kernel()(grams, loadings, h, mixes, diagonals, aligned((5 * h.size + 3, _LANES)))
    return mixes, diagonals


@_helper
def _multiply(work: Any, rank: int, left: Any, right: Any, out: int) -> None:
    """``left`` and ``right`` are a first row, and the steps to the next row and column."""
    for p in range(rank):
        for q in range(rank):
            total = zeros(_LANES)
            for r in range(rank):
                a = load_row(work, left[0] + p * left[1] + r * left[2], _LANES)
                b = load_row(work, right[0] + r * right[1] + q * right[2], _LANES)
                total = plus(total, times(a, b))
            store_row(work, out + p * rank + q, total)


@_helper
def _rotate(work: Any, rank: int, p: int, q: int) -> None:
    """Clear entry (p, q) of the matrices at row 0, and turn the eigenvectors that follow them."""
    pp, qq, pq = np.uint64(p * rank + p), np.uint64(q * rank + q), np.uint64(p * rank + q)
    cos, sin = np.uint64(len(work) - 2), np.uint64(len(work) - 1)
    for k in range(_LANES):
        gap, twice = work[qq, k] - work[pp, k], 2 * work[pq, k]
        root = np.sqrt(gap * gap + twice * twice) + 1e-150
        tan = twice / (gap + (root if gap >= 0 else -root))
        work[sin, k] = tan if abs(twice) > 1e-30 else 0.0  # no slow subnormal numbers
    for k in range(_LANES):
        work[cos, k] = 1 / np.sqrt(1 + work[sin, k] ** 2)
    c = load_row(work, cos, _LANES)
    s = times(c, load_row(work, sin, _LANES))
    for i in range(3 * rank):
        a, b = (i * rank + p, i * rank + q)
        if i >= 2 * rank:
            a, b = (p - 2) * rank + i, (q - 2) * rank + i
        x, y = load_row(work, a, _LANES), load_row(work, b, _LANES)
        store_row(work, a, minus(times(c, x), times(s, y)))
        store_row(work, b, plus(times(s, x), times(c, y)))


@_helper
def _invert_roots(work: Any, rank: int) -> None:
    """The matrices at row 0 become the roots of their pseudo-inverses. Identities must follow."""
    size, scale = rank * rank, len(work) - 3
    for k in range(_LANES):
        trace = 0.0
        for r in range(rank):
            trace += work[r * rank + r, k]
        work[scale, k] = 1 / trace if trace > 0 else 0.0
    for n in range(size):
        store_row(work, n, times(load_row(work, n, _LANES), load_row(work, scale, _LANES)))
    for _ in range(_MOST_SWEEPS):
        off = zeros(_LANES)
        for p in range(rank):
            for q in range(p):
                entry = load_row(work, p * rank + q, _LANES)
                off = plus(off, times(entry, entry))
        if not lane_sum(off) > _DIAGONAL:
            break
        for p in range(rank):
            for q in range(p):
                _rotate(work, rank, p, q)
    for r in range(rank):
        own = r * rank + r
        for k in range(_LANES):
            value = work[own, k]
            work[own, k] = np.sqrt(np.sqrt(work[scale, k] / value)) if value > _NOTHING else 0.0
        for n in range(size + r, 2 * size, rank):
            store_row(work, n, times(load_row(work, n, _LANES), load_row(work, own, _LANES)))
    _multiply(work, rank, (size, rank, 1), (size, 1, rank), 0)


@functools.cache
def _kernel() -> Any:
    def polar(grams: Any, loadings: Any, h: Any, mixes: Any, diagonals: Any, work: Any) -> None:
        """With ``W = D Hᵀ``, the mix is ``W (Wᵀ G W)^(-1/2)``."""
        rank, size = len(h), h.size
        root, vectors, g, w, gw = 0, size, 2 * size, 3 * size, 4 * size
        for top in range(0, len(grams), _LANES):
            count = min(_LANES, len(grams) - top)
            for p in range(rank):
                for q in range(rank):
                    n = p * rank + q
                    for k in range(_LANES):
                        own = top + min(k, count - 1)
                        work[g + n, k], work[vectors + n, k] = grams[own, p, q], p == q
                        work[w + n, k] = loadings[own, p] * h[q, p]
            _multiply(work, rank, (g, rank, 1), (w, rank, 1), gw)
            _multiply(work, rank, (w, 1, rank), (gw, rank, 1), root)
            _invert_roots(work, rank)
            _multiply(work, rank, (w, rank, 1), (root, rank, 1), vectors)
            _multiply(work, rank, (gw, rank, 1), (root, rank, 1), g)
            for k in range(count):
                for p in range(rank):
                    total = 0.0
                    for q in range(rank):
                        mixes[top + k, p, q] = work[vectors + p * rank + q, k]
                        total += work[g + p * rank + q, k] * h[q, p]
                    diagonals[top + k, p] = total

    matrix, out = array(np.float64, 2, "A"), array(np.float64, 2, writable=True)
    arguments = (array(np.float64, 3), matrix, matrix, array(np.float64, 3, writable=True))
    return compile_kernel(polar, (*arguments, out, out), _nrt=False, fastmath={"contract"})
